"""The state of the drift test on each API key's stream, shared by all workers and replicas."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from demur_calibration.drift_reference import DriftReference
from demur_calibration.monitoring.drift_test import DriftState, DriftTest, Observation
from demur_service.storage.audit_log import lock_head, record_event
from demur_service.storage.database import get_driver_cursor
from demur_service.storage.monitor_runs import MONITOR_ACTOR
from demur_service.storage.schema import drift_states, format_timestamp, keys

# Raw SQL, as in the audit log: every prediction waits for these statements.
_WHERE_SQL = " WHERE deployment = {0} AND key_id = {0} AND certificate = {0}"
_SELECT_SQL = "SELECT state FROM drift_states" + _WHERE_SQL
_UPSERT_SQL = (
    "INSERT INTO drift_states (deployment, key_id, certificate, state) VALUES ({0}, {0}, {0}, {0}) "
    "ON CONFLICT (deployment, key_id, certificate) DO UPDATE SET state = excluded.state"
)


class StreamKey(NamedTuple):
    """The images that one API key sends to one deployment under one certificate."""

    deployment: str
    key_id: str
    certificate: str


class StreamUpdate(NamedTuple):
    """Whether a stream was drifted before some images, and whether it was at any time since."""

    was_drifted: bool
    is_drifted: bool


class StoredStream(NamedTuple):
    """A stream's row, with the name of its key. `DEMUR_ADMIN_KEY` has no name."""

    key_id: str
    key_name: str | None
    state: DriftState
    drifted_since: str | None


class StreamUpdater:
    """Updates streams in the transaction of `connection`. Call `store` before its commit."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._tests: dict[StreamKey, tuple[DriftTest, str | None]] = {}

    def observe(
        self, stream: StreamKey, reference: DriftReference, observations: Iterable[Observation]
    ) -> StreamUpdate:
        """Take the write lock, add `observations`, and record each transition in the audit log."""
        if stream not in self._tests:
            if not self._tests:
                lock_head(self._connection)
            stored = _read_state_json(self._connection, stream)
            state = DriftState.model_validate_json(stored) if stored else None
            self._tests[stream] = DriftTest(reference, state), stored
        test = self._tests[stream][0]
        was_drifted = is_drifted = previous = test.state.is_drifted
        for observation in observations:
            if test.observe(observation) != previous:
                previous, is_drifted = not previous, True
                kind = "drift.detected" if previous else "drift.recovered"
                _store_transition(self._connection, stream, test.state, kind, MONITOR_ACTOR)
                self._tests[stream] = test, None
        return StreamUpdate(was_drifted, is_drifted)

    def store(self) -> None:
        """Write the states that have changed."""
        for stream, (test, stored) in self._tests.items():
            if (state_json := test.state.model_dump_json()) != stored:
                _write_state_json(self._connection, stream, state_json)


def find_state(connection: sa.Connection, stream: StreamKey) -> DriftState | None:
    """Return None if `stream` has had no image, or its certificate has no drift reference."""
    stored = _read_state_json(connection, stream)
    return DriftState.model_validate_json(stored) if stored else None


def list_streams(
    connection: sa.Connection, deployment: str, certificate: str
) -> list[StoredStream]:
    """Return the streams of the keys that can still use `deployment`, ordered by key id."""
    columns = keys.c.name, drift_states.c.state, drift_states.c.drifted_since
    query = _select_key_ids(deployment, certificate).add_columns(*columns)
    return [
        StoredStream(key_id, name, DriftState.model_validate_json(state), drifted_since)
        for key_id, name, state, drifted_since in connection.execute(query)
    ]


def list_drifted_key_ids(connection: sa.Connection, deployment: str, certificate: str) -> list[str]:
    """Return the ids of the drifted keys among those of `list_streams`."""
    is_drifted = drift_states.c.drifted_since.is_not(None)
    return list(connection.scalars(_select_key_ids(deployment, certificate).where(is_drifted)))


def _select_key_ids(deployment: str, certificate: str) -> sa.Select[Any]:
    return (
        sa.select(drift_states.c.key_id)
        .outerjoin_from(drift_states, keys, keys.c.id == drift_states.c.key_id)
        .where(drift_states.c.deployment == deployment, drift_states.c.certificate == certificate)
        # A key that can no longer send here never recovers, and would raise the alert forever.
        .where(keys.c.revoked_at.is_(None))
        .where(keys.c.expires_at.is_(None) | (keys.c.expires_at > format_timestamp()))
        .where(keys.c.deployment.is_(None) | (keys.c.deployment == deployment))
        .order_by(drift_states.c.key_id)
    )


def reset_stream(connection: sa.Connection, stream: StreamKey, actor: str, note: str) -> bool:
    """Restart the test of a drifted `stream`, under the write lock. False if it is not drifted."""
    state = find_state(connection, stream)
    if not (state and state.is_drifted):
        return False
    state = DriftState(sums=[0.0] * len(state.sums), recovery_count=state.recovery_count + 1)
    _store_transition(connection, stream, state, "drift.reset", actor, note=note)
    return True


def _store_transition(
    connection: sa.Connection,
    stream: StreamKey,
    state: DriftState,
    kind: str,
    actor: str,
    **details: str,
) -> None:
    _write_state_json(connection, stream, state.model_dump_json())
    conditions = [drift_states.c[name] == value for name, value in stream._asdict().items()]
    drifted_since = format_timestamp() if state.is_drifted else None
    connection.execute(drift_states.update().where(*conditions).values(drifted_since=drifted_since))
    deployment, key_id, certificate = stream
    record_event(
        connection,
        kind,
        actor,
        deployment=deployment,
        key=key_id,
        certificate=certificate,
        **details,
    )


def _read_state_json(connection: sa.Connection, stream: StreamKey) -> str | None:
    cursor, placeholder = get_driver_cursor(connection)
    cursor.execute(_SELECT_SQL.format(placeholder), stream)
    rows = cursor.fetchall()
    return rows[0][0] if rows else None


def _write_state_json(connection: sa.Connection, stream: StreamKey, state_json: str) -> None:
    cursor, placeholder = get_driver_cursor(connection)
    cursor.execute(_UPSERT_SQL.format(placeholder), (*stream, state_json))
