"""The position up to which monitoring has consumed the audit log."""

import time
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from demur_service.storage.schema import audit, watch

_POSITION = sa.select(watch.c.position)
_RECORDS = sa.select(*audit.c["sequence", "at", "kind", "actor", "body"]).order_by(audit.c.sequence)
_NEXT_RECORDS = _RECORDS.where(audit.c.sequence > sa.bindparam("after")).limit(
    sa.bindparam("limit")
)
_ADVANCE_POSITION = watch.update().where(watch.c.position == sa.bindparam("previous"))


class PendingRecord(NamedTuple):
    """A record of the audit log that has not been consumed."""

    sequence: int
    at: str
    kind: str
    actor: str
    body: str


def get_position(connection: sa.Connection) -> int:
    """The sequence of the last record that was consumed."""
    position: int = connection.execute(_POSITION).scalar_one()
    return position


def list_records_after(connection: sa.Connection, position: int, limit: int) -> list[PendingRecord]:
    """The first `limit` records with a sequence above `position`."""
    rows = connection.execute(_NEXT_RECORDS, {"after": position, "limit": limit})
    return list(map(PendingRecord._make, rows))


def list_pending_records(
    connection: sa.Connection, kind: str, before_sequence: int
) -> list[PendingRecord]:
    """The records of one `kind` between the position and `before_sequence`, in order."""
    query = _RECORDS.where(
        audit.c.sequence > _POSITION.scalar_subquery(),
        audit.c.sequence < before_sequence,
        audit.c.kind == kind,
    )
    return list(map(PendingRecord._make, connection.execute(query)))


def advance_position(connection: sa.Connection, previous: int, position: int) -> bool:
    """Compare and swap. False if another worker has moved the position from `previous`."""
    values = {"previous": previous, "position": position}
    return bool(connection.execute(_ADVANCE_POSITION, values).rowcount)


def get_lag_s(connection: sa.Connection) -> float:
    """The age of the oldest record that has not been consumed; 0 if there is none."""
    is_next = audit.c.sequence == _POSITION.scalar_subquery() + 1
    at = connection.scalar(sa.select(audit.c.at).where(is_next))
    return time.time() - datetime.fromisoformat(at).timestamp() if at else 0
