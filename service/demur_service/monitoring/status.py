"""The status of each guarantee of a certificate."""

import time
from datetime import datetime

from demur_calibration.certificate import Certificate
from demur_calibration.monitoring.drift import measure_drift
from demur_calibration.monitoring.drift_test import DriftTest
from demur_service.monitoring.evaluator import get_blocked_until
from demur_service.schemas.monitoring import GuaranteeStatus, GuaranteeStatusList, StreamStatus
from demur_service.storage import (
    audit_samples,
    counters,
    drift_states,
    image_groups,
    labels,
    monitor_runs,
)
from demur_service.storage.database import Connection
from demur_service.storage.monitor_runs import RunKey
from demur_service.storage.schema import format_timestamp


def list_guarantee_statuses(
    connection: Connection, deployment: str, certificate: Certificate
) -> GuaranteeStatusList:
    """The status of every policy of a registered certificate in `deployment`."""
    statuses = [
        get_guarantee_status(connection, deployment, certificate, name)
        for name in certificate.policies
    ]
    return GuaranteeStatusList(
        deployment=deployment,
        certificate=certificate.id,
        guarantees=statuses,
        has_drift_test=certificate.data.drift_reference is not None,
        streams=list_stream_statuses(connection, deployment, certificate),
    )


def list_stream_statuses(
    connection: Connection, deployment: str, certificate: Certificate
) -> list[StreamStatus]:
    """The drift status of each key that has sent images under `certificate`."""
    if not (reference := certificate.data.drift_reference):
        return []
    return [
        StreamStatus(
            key=stream.key_id,
            name=stream.key_name,
            status="drifted" if stream.state.is_drifted else "active",
            drifted_since=stream.drifted_since,
            evidence=DriftTest(reference, stream.state).evidence,
        )
        for stream in drift_states.list_streams(connection, deployment, certificate.id)
    ]


def get_guarantee_status(
    connection: Connection, deployment: str, certificate: Certificate, policy: str
) -> GuaranteeStatus:
    """The status of the policy named `policy` of a registered certificate in `deployment`."""
    run = monitor_runs.get_run(connection, RunKey(deployment, certificate.id, policy))
    monitor = run.load_monitor(certificate.policies[policy])
    suspension = monitor_runs.get_suspensions(connection, deployment, certificate.id).get(policy)
    backlog = audit_samples.get_backlog(connection, run)
    now, next_unit_at, blocked_until = format_timestamp(), time.time(), ""
    if backlog.next_image:
        # A pause lasts until the monitor has passed the units that began in it.
        next_unit_at = datetime.fromisoformat(backlog.next_image.at).timestamp()
        open_group = image_groups.find_first_open_group(connection, run, now)
        blocked_until = get_blocked_until(monitor, backlog.next_image, open_group)
    pauses = monitor.get_pauses(next_unit_at)
    label_counts = labels.count_discarded_labels(connection, run.key)
    series = counters.format_series_name(run.key)
    return GuaranteeStatus(
        policy=policy,
        status="suspended" if suspension else "active",
        suspension=suspension,
        history=monitor_runs.get_history(connection, run.key),
        monitoring="paused" if pauses else "running",
        pauses=pauses,
        evidence=monitor.e_value,
        alarm_at=monitor.alarm_threshold,
        units=monitor.state.unit_count,
        waiting_cases=backlog.waiting_count,
        unlabelled_cases=backlog.unlabelled_count,
        unlabelled_since=backlog.unlabelled_since,
        group_open_until=blocked_until if blocked_until > now else None,
        unknown_cases=monitor.state.unknown_count,
        ungrouped_cases=monitor.state.ungrouped_count,
        ignored_labels=label_counts.ignored,
        withdrawn_labels=label_counts.withdrawn,
        largest_group=monitor.state.largest_group,
        size_limit=monitor.size_limit,
        max_group_size=monitor.scope.max_group_size,
        max_group_key=monitor.scope.max_group_key_id,
        targets=monitor.get_target_statuses(next_unit_at),
        drift=measure_drift(certificate, policy, counters.get_recent_counts(connection, series)),
        drifted_keys=drift_states.list_drifted_key_ids(connection, deployment, certificate.id),
    )
