"""Each policy's monitoring run in each deployment, and its suspension."""

import functools
import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from demur_calibration.certificate import Certificate
from demur_calibration.monitoring.inheritance import inherits_suspension
from demur_calibration.monitoring.scope import TrafficScope
from demur_calibration.monitoring.sequential_test import Monitor, MonitorState
from demur_calibration.policy import Policy
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.schemas.monitoring import (
    MAX_HISTORY_EVENTS,
    GuaranteeEvent,
    PolicyReference,
    Suspension,
)
from demur_service.storage import audit_log, schema
from demur_service.storage.monitoring_settings import load_settings
from demur_service.storage.schema import certificates, format_timestamp, guarantees, state

MONITOR_ACTOR = "monitor"

# Statuses are polled, and a certificate's image fingerprints make it slow to parse.
_parse_certificate = functools.lru_cache(16)(Certificate.parse)


class RunKey(NamedTuple):
    """A policy of a certificate in a deployment. Each field is a column of the same name."""

    deployment: str
    certificate: str
    policy: str

    @classmethod
    def from_row(cls, row: sa.Row[Any]) -> Self:
        return cls(row.deployment, row.certificate, row.policy)

    def match(self, table: sa.FromClause) -> sa.ColumnElement[bool]:
        """The condition for the rows of `table` that have this key."""
        return sa.and_(*(table.c[name] == value for name, value in self._asdict().items()))


def match_run_of_row(table: sa.FromClause) -> sa.ColumnElement[bool]:
    """The condition that joins each row of `table` to its run in `guarantees`."""
    return sa.and_(*(table.c[name] == guarantees.c[name] for name in RunKey._fields))


@dataclass(frozen=True, slots=True)
class MonitorRun:
    """A snapshot of a policy's row of `guarantees`; `schema.guarantees` describes the fields."""

    key: RunKey
    version: int
    started_after: int
    position: int
    is_suspended: bool
    state_json: str
    scope_json: str

    @classmethod
    def from_row(cls, row: sa.Row[Any]) -> Self:
        return cls(
            key=RunKey.from_row(row),
            version=row.version,
            started_after=row.started_after,
            position=row.position,
            is_suspended=row.suspension is not None,
            state_json=row.state,
            scope_json=row.scope,
        )

    def load_monitor(self, policy: Policy) -> Monitor:
        """The stored monitor. `policy` is the certificate's policy of this run."""
        scope = TrafficScope.model_validate_json(self.scope_json)
        return Monitor(policy, MonitorState.model_validate_json(self.state_json), scope)


def get_run(connection: sa.Connection, key: RunKey) -> MonitorRun:
    """The policy's run. If none is stored, the one that would start now."""
    return _find_run(connection, key) or MonitorRun(
        key=key,
        version=0,
        started_after=0,
        position=0,
        is_suspended=False,
        state_json=_build_initial_state(connection).model_dump_json(),
        scope_json=TrafficScope().model_dump_json(),
    )


def ensure_run(connection: sa.Connection, key: RunKey) -> MonitorRun:
    """Return the policy's run, starting the first if needed. The caller holds the write lock."""
    if run := _find_run(connection, key):
        return run
    row = key._asdict() | {"version": 0}
    connection.execute(guarantees.insert(), row | _build_run(connection, started_after=0))
    return get_run(connection, key)


def save_monitor(
    connection: sa.Connection, run: MonitorRun, monitor: Monitor, position: int
) -> bool:
    """Store `monitor`, which has observed the units up to `position`.

    Returns:
        False, with nothing stored, if the row has changed since `run` was read.
    """
    update = (
        guarantees.update()
        .where(run.key.match(guarantees), guarantees.c.version == run.version)
        .values(state=monitor.state.model_dump_json(), scope=monitor.scope.model_dump_json())
        .values(position=position, version=run.version + 1)
    )
    return bool(connection.execute(update).rowcount)


def reset_run_after_correction(connection: sa.Connection, key: RunKey, unit_start: int) -> None:
    """Recompute the run from its start if it has observed the unit whose label changed.

    A suspension, and the evidence for it, stay.
    """
    run = guarantees.c
    update = guarantees.update().where(key.match(guarantees), run.suspension.is_(None))
    connection.execute(update.values(version=run.version + 1))  # A worker may be reading the unit.
    observed = update.where(run.started_after < unit_start, run.position >= unit_start)
    connection.execute(observed.values(position=run.started_after, state=run.first_state))


def suspend_policy(connection: sa.Connection, key: RunKey, actor: str, cause: str) -> None:
    """Suspend a policy, notify every worker and record it, unless it is suspended already."""
    ensure_run(connection, key)
    suspension = Suspension.model_validate(
        {"at": format_timestamp(), "actor": actor, "cause": cause}
    )
    update = (
        guarantees.update()
        .where(key.match(guarantees), guarantees.c.suspension.is_(None))
        .values(suspension=suspension.model_dump_json(), version=guarantees.c.version + 1)
    )
    if connection.execute(update).rowcount:
        connection.execute(state.update().values(revision=state.c.revision + 1))
        audit_log.record_event(
            connection, "guarantee.suspended", actor, **key._asdict(), cause=cause
        )


def start_new_run(connection: sa.Connection, key: RunKey, actor: str, note: str) -> None:
    """Lift any suspension or pause. The new run counts only units that begin from now on."""
    run = ensure_run(connection, key)
    values = _build_run(connection, started_after=audit_log.read_head(connection).length)
    update = guarantees.update().where(key.match(guarantees))
    connection.execute(
        update.values(
            **values, suspension=None, resumed_at=format_timestamp(), version=run.version + 1
        )
    )
    audit_log.record_event(connection, "guarantee.resumed", actor, **key._asdict(), note=note)


def copy_suspensions(
    connection: sa.Connection, deployment: str, certificate_id: str, actor: str
) -> None:
    """Suspend in `deployment` each policy of the certificate that is suspended in another.

    Call it when the certificate is first activated there: a new name must not lift a suspension.
    """
    sources = sa.select(guarantees.c.deployment).where(
        guarantees.c.suspension.is_not(None), guarantees.c.deployment != deployment
    )
    for source in connection.scalars(sources.distinct().order_by(guarantees.c.deployment)).all():
        for policy, suspension in get_suspensions(connection, source, certificate_id).items():
            cause = f"It was suspended in `{source}` when activated here: {suspension.cause}"
            suspend_policy(connection, RunKey(deployment, certificate_id, policy), actor, cause)


def get_suspensions(
    connection: sa.Connection, deployment: str, certificate_id: str
) -> dict[str, Suspension]:
    """The suspensions of a registered certificate's policies, inherited ones included.

    A policy inherits only a suspension in `deployment` that is later than its own last resumption.
    """
    columns = guarantees.c["certificate", "policy", "suspension"]
    query = sa.select(*columns, certificates.c.document).join_from(guarantees, certificates)
    is_in_deployment = guarantees.c.deployment == deployment
    query = query.where(is_in_deployment, guarantees.c.suspension.is_not(None)).order_by(*columns)
    if not (sources := connection.execute(query).all()):
        return {}
    document = sa.select(certificates.c.document).where(certificates.c.id == certificate_id)
    certificate = _parse_certificate(connection.execute(document).scalar_one())
    resumed = sa.select(guarantees.c.policy, guarantees.c.resumed_at).where(
        is_in_deployment,
        guarantees.c.certificate == certificate_id,
        guarantees.c.resumed_at.is_not(None),
    )
    resumed_at = {name: datetime.fromisoformat(at) for name, at in connection.execute(resumed)}
    own, inherited = {}, {}
    for source in sources:
        suspension = Suspension.model_validate_json(source.suspension)
        if source.certificate == certificate_id:
            own[source.policy] = suspension
        source_certificate = _parse_certificate(source.document)
        source_policy = source_certificate.policies[source.policy]
        reference = PolicyReference(certificate=source.certificate, policy=source.policy)
        for name, policy in certificate.policies.items():
            is_lifted = name in resumed_at and resumed_at[name] > suspension.at
            if not is_lifted and inherits_suspension(
                certificate, policy, source_certificate, source_policy
            ):
                inherited[name] = suspension.model_copy(update={"inherited_from": reference})
    return inherited | own


def get_suspended_policies(
    connection: sa.Connection, deployment: str, certificate: str
) -> frozenset[str]:
    """The names of a registered certificate's policies that are suspended in `deployment`."""
    return frozenset(get_suspensions(connection, deployment, certificate))


def get_history(connection: sa.Connection, key: RunKey) -> list[GuaranteeEvent]:
    """The policy's latest suspensions and resumptions, newest first."""
    log = schema.audit.c
    query = sa.select(log.at, log.actor, log.kind, log.body).where(
        sa.text(schema.IS_GUARANTEE_EVENT), log.body.contains(key.certificate)
    )
    events = []
    for at, actor, kind, body in connection.execute(query.order_by(log.sequence.desc())).all():
        details = json.loads(body)
        deployment = details.get("deployment", DEFAULT_DEPLOYMENT)  # Absent in revision 0001.
        if (deployment, details["certificate"], details["policy"]) == key:
            note = details.get("note") or details["cause"]
            action = kind.removeprefix("guarantee.")
            events.append(GuaranteeEvent(at=at, actor=actor, action=action, note=note))
    return events[:MAX_HISTORY_EVENTS]


def _find_run(connection: sa.Connection, key: RunKey) -> MonitorRun | None:
    row = connection.execute(guarantees.select().where(key.match(guarantees))).first()
    return MonitorRun.from_row(row) if row else None


def _build_initial_state(connection: sa.Connection) -> MonitorState:
    settings = load_settings(connection)
    return MonitorState(level=settings.false_alarm_level, largest_group=settings.largest_group)


def _build_run(connection: sa.Connection, started_after: int) -> dict[str, object]:
    initial_state = _build_initial_state(connection).model_dump_json()
    return {
        "started_after": started_after,
        "position": started_after,
        "first_state": initial_state,
        "state": initial_state,
        "scope": TrafficScope().model_dump_json(),
    }
