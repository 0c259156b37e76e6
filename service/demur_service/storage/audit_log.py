"""The audit log: an append-only hash chain of decisions, labels and admin actions."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from demur_core.errors import BadInput, CheckFailed
from demur_core.ids import generate_id
from demur_service.storage.database import Database, get_driver_cursor
from demur_service.storage.schema import audit, format_timestamp, state

GENESIS_HASH = "0" * 64

# Raw SQL: every prediction waits for these statements, and SQLAlchemy would double their cost.
_LOCK_HEAD_SQL = "UPDATE state SET id = id RETURNING audit_length, audit_hash"
_UPDATE_HEAD_SQL = "UPDATE state SET audit_length = {0}, audit_hash = {0}"
_INSERT_SQL = (
    "INSERT INTO audit (sequence, id, at, kind, actor, idempotency, body, hash) "
    "VALUES ({0}, {0}, {0}, {0}, {0}, {0}, {0}, {0})"
)
_SELECT_BY_IDEMPOTENCY = audit.select().where(
    audit.c.idempotency.in_(sa.bindparam("keys", expanding=True))
)


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """An event to append. Of entries with equal `idempotency`, only the first is stored."""

    id: str
    kind: str
    actor: str
    body: str  # A JSON object on one line.
    idempotency: str | None = None


class AuditRecord(NamedTuple):
    """A row of the log, in the order of the table's columns."""

    sequence: int
    id: str
    at: str
    kind: str
    actor: str
    idempotency: str | None
    body: str
    hash: str

    def to_json(self) -> str:
        """Return one JSON line that ends with `body` verbatim, so that `hash` can be verified."""
        fields = self._asdict()
        body = fields.pop("body")
        return f'{json.dumps(fields)[:-1]}, "body": {body}}}'


@dataclass(frozen=True)
class AuditHead:
    """The log's length and last hash. A copy stored elsewhere detects a rewritten chain."""

    length: int
    hash: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `LENGTH:HASH`. Raises BadInput for any other `text`."""
        if not (match := re.fullmatch(r"(\d{1,19}):([0-9a-f]{64})", text.strip())):
            raise BadInput(
                "a head must have the form LENGTH:HASH, as `demur audit verify` prints it"
            )
        return cls(int(match[1]), match[2])

    def __str__(self) -> str:
        return f"{self.length}:{self.hash}"


def compute_chain_hash(previous_hash: str, fields: Sequence[object]) -> str:
    """Return the SHA-256 of `previous_hash` and a record's other `fields`, one per line.

    Stored logs depend on this exact format.
    """
    lines = [previous_hash, *("" if field is None else str(field) for field in fields)]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def lock_head(connection: sa.Connection) -> AuditHead:
    """Take the global write lock in the transaction of `connection`, and return the head."""
    cursor, _ = get_driver_cursor(connection)
    cursor.execute(_LOCK_HEAD_SQL)
    return AuditHead(*cursor.fetchall()[0])


def append_entries(connection: sa.Connection, entries: Sequence[AuditEntry]) -> list[AuditRecord]:
    """Take the write lock and append `entries` in the transaction of `connection`.

    Returns:
        One record per entry. For a repeated `idempotency`, it is the earlier record.
    """
    cursor, placeholder = get_driver_cursor(connection)
    head = lock_head(connection)
    length, last_hash = head.length, head.hash
    records_by_idempotency: dict[str | None, AuditRecord] = {}
    if keys := [entry.idempotency for entry in entries if entry.idempotency]:
        rows = connection.execute(_SELECT_BY_IDEMPOTENCY, {"keys": keys})
        records_by_idempotency = {row.idempotency: AuditRecord(*row) for row in rows}
    at = format_timestamp()
    records, new_records = [], []
    for entry in entries:
        record = records_by_idempotency.get(entry.idempotency)
        if record is None:
            length += 1
            fields = (length, entry.id, at, entry.kind, entry.actor, entry.idempotency, entry.body)
            last_hash = compute_chain_hash(last_hash, fields)
            record = AuditRecord(*fields, last_hash)
            new_records.append(record)
            if entry.idempotency:
                records_by_idempotency[entry.idempotency] = record
        records.append(record)
    if new_records:
        cursor.executemany(_INSERT_SQL.format(placeholder), new_records)
        cursor.execute(_UPDATE_HEAD_SQL.format(placeholder), (length, last_hash))
    return records


def record_event(connection: sa.Connection, kind: str, actor: str, **details: Any) -> None:
    """Append a record with the body `details`, in the transaction that performs the action."""
    append_entries(connection, [AuditEntry(generate_id(), kind, actor, json.dumps(details))])


def find_record(database: Database, record_id: str) -> AuditRecord | None:
    """Return the record with `record_id`, or None."""
    with database.read() as connection:
        row = connection.execute(audit.select().where(audit.c.id == record_id)).first()
    return AuditRecord(*row) if row else None


def read_head(connection: sa.Connection) -> AuditHead:
    """Return the stored head, without verifying it."""
    return AuditHead(*connection.execute(sa.select(state.c.audit_length, state.c.audit_hash)).one())


def iter_records(
    connection: sa.Connection, after: int | None = None, kind: str | None = None
) -> Iterator[AuditRecord]:
    """Stream the records in order, optionally only those of `kind` and past sequence `after`."""
    query = audit.select().order_by(audit.c.sequence)
    if after is not None:
        query = query.where(audit.c.sequence > after)
    if kind:
        query = query.where(audit.c.kind == kind)
    with connection.execute(query.execution_options(yield_per=2000)) as rows:
        yield from map(AuditRecord._make, rows)


def verify_chain(
    database: Database,
    expected_head: AuditHead | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> AuditHead:
    """Recompute the hash chain, and return its head.

    Args:
        database: Read in one snapshot, so it may be in use.
        expected_head: An earlier head, which the chain must contain.
        on_progress: Called periodically with the verified and the total record count.

    Raises:
        CheckFailed: A record is missing or changed; the message names the first.
    """
    with database.snapshot() as connection:
        stored_head = read_head(connection)
        length, last_hash = 0, GENESIS_HASH
        for record in iter_records(connection):
            length += 1
            if record.sequence != length:
                raise CheckFailed(f"audit record {length} is missing")
            last_hash = compute_chain_hash(last_hash, record[:-1])
            if record.hash != last_hash:
                raise CheckFailed(f"audit record {length} was changed")
            if expected_head and expected_head.length == length and expected_head.hash != last_hash:
                raise CheckFailed(f"the audit log was rewritten at or before record {length}")
            if on_progress and length % 10_000 == 0:
                on_progress(length, stored_head.length)
    expected_length = max(stored_head.length, expected_head.length if expected_head else 0)
    if length != expected_length:
        raise CheckFailed(f"the audit log has {length} records, but had {expected_length}")
    if last_hash != stored_head.hash:
        raise CheckFailed("the end of the audit log was rewritten")
    return stored_head
