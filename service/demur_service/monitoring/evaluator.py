"""Feeds each monitor its sampled units in order, and suspends a policy on an alarm."""

from collections.abc import Sequence
from datetime import datetime

from demur_calibration.monitoring.sampling_unit import AuditedImage, Unit
from demur_calibration.monitoring.sequential_test import Monitor
from demur_calibration.policy import Policy
from demur_service.logging_config import log
from demur_service.monitoring.sampling import CertificateGetter
from demur_service.storage import audit_samples, image_groups, monitor_runs
from demur_service.storage.audit_samples import SampledImage
from demur_service.storage.database import Database
from demur_service.storage.image_groups import ImageGroup
from demur_service.storage.monitor_runs import MONITOR_ACTOR, MonitorRun

_BATCH_UNIT_COUNT = 500


def advance_monitors(
    database: Database, get_certificate: CertificateGetter, complete_until: str
) -> bool:
    """Advance every run by one batch of labelled units.

    Args:
        database: The service's database.
        get_certificate: Returns a registered certificate by its id.
        complete_until: A time up to which all decisions have been consumed.

    Returns:
        Whether no run can go further.
    """
    with database.read() as connection:
        runs = audit_samples.list_runs_with_labels(connection)
    finished = [
        _advance_run(
            database,
            run,
            get_certificate(run.key.certificate).policies[run.key.policy],
            complete_until,
        )
        for run in runs
    ]
    return all(finished)


def get_blocked_until(monitor: Monitor, image: SampledImage, open_group: ImageGroup | None) -> str:
    """A time before which `monitor` must not observe the unit of `image`.

    `open_group` is the run's earliest open group. Even if that is not sampled, its final size
    decides whether later bets on images are valid.
    """
    if monitor.needs_group_sizes and open_group and open_group.first_sequence < image.unit_start:
        return max(image.unit_end, open_group.ends_at)
    return image.unit_end


def _advance_run(database: Database, run: MonitorRun, policy: Policy, complete_until: str) -> bool:
    monitor = run.load_monitor(policy)
    position, unit_count = run.position, 0
    with database.read() as connection:
        open_group = image_groups.find_first_open_group(connection, run, complete_until)
        with audit_samples.open_labelled_units(connection, run) as units:
            for images in units:
                if get_blocked_until(monitor, images[0], open_group) > complete_until:
                    break
                started_at = datetime.fromisoformat(min(image.at for image in images))
                monitor.observe(_build_unit(images, policy), started_at.timestamp())
                position, unit_count = images[0].unit_start, unit_count + 1
                if monitor.has_alarm or unit_count == _BATCH_UNIT_COUNT:
                    break
    if not unit_count:
        return True
    with database.write() as connection:
        if not monitor_runs.save_monitor(connection, run, monitor, position):
            return False
        if monitor.has_alarm:
            cause = f"The audited images contradict {monitor.max_e_value_hypothesis}."
            monitor_runs.suspend_policy(connection, run.key, MONITOR_ACTOR, cause)
            log.error(
                "the policy %s is suspended in the deployment %s. %s",
                run.key.policy,
                run.key.deployment,
                cause,
            )
    return unit_count < _BATCH_UNIT_COUNT


def _build_unit(images: Sequence[SampledImage], policy: Policy) -> Unit:
    return Unit([_build_image(image, policy) for image in images], images[0].is_grouped)


def _build_image(image: SampledImage, policy: Policy) -> AuditedImage:
    assert image.label is not None
    y_pred, confidence = image.y_pred, image.confidence
    is_accepted = (
        y_pred is not None
        and confidence is not None
        and policy.thresholds.accepts_one(y_pred, confidence)
    )
    subgroups = {f"{column}={value}" for column, value in image.label.subgroups.items()}
    accepted_class = y_pred if is_accepted else None
    return AuditedImage(accepted_class, image.label.truth, subgroups, image.was_unknown)
