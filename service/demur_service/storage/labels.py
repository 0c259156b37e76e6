"""The labels of queued images. The audit log has every label; `reviews` has those that count."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel

from demur_service.schemas.reviews import MAX_ROW_COUNT
from demur_service.storage.monitor_runs import RunKey
from demur_service.storage.schema import reviews

IS_UNKNOWN = reviews.c.finding.contains('"truth":null')
"""True for the rows of `reviews` whose label is `unknown`."""

_UPDATE_ROW = reviews.update().where(reviews.c.sequence == sa.bindparam("row_sequence"))


class LabelRecord(BaseModel):
    """The body of a feedback record in the audit log. Its field names are stored."""

    decision: str
    sequence: int
    """The decision's sequence in the audit log."""
    label: str
    truth: int | None
    """The class index, or None for `unknown`."""
    subgroups: dict[str, str]
    by_client: bool

    def agrees_with(self, other: LabelRecord) -> bool:
        """Whether the two are the same input to the monitor."""
        return (self.truth, self.subgroups) == (other.truth, other.subgroups)


@dataclass(slots=True, kw_only=True)
class LabelState:
    """The labels of one queued image. `schema.reviews` describes the fields."""

    sequence: int
    run_key: RunKey
    unit_start: int | None
    label: LabelRecord | None
    labelled_by: str | None
    labelled_at: str | None
    ignored_key: str | None
    ignored_label: LabelRecord | None
    withdrawn_count: int
    was_unknown: bool


class LabelCounts(NamedTuple):
    ignored: int
    withdrawn: int


def parse_label_record(document: str | None) -> LabelRecord | None:
    """The value of a nullable label column."""
    return LabelRecord.model_validate_json(document) if document else None


def load_label_states(
    connection: sa.Connection, sequences: Collection[int]
) -> dict[int, LabelState]:
    """The state of each of `sequences` that is queued, by sequence."""
    rows = connection.execute(reviews.select().where(reviews.c.sequence.in_(sequences)))
    return {
        row.sequence: LabelState(
            sequence=row.sequence,
            run_key=RunKey.from_row(row),
            unit_start=row.unit_start,
            label=parse_label_record(row.finding),
            labelled_by=row.labelled_by,
            labelled_at=row.labelled_at,
            ignored_key=row.ignored_key,
            ignored_label=parse_label_record(row.ignored_finding),
            withdrawn_count=row.withdrawn_count,
            was_unknown=row.was_unknown,
        )
        for row in rows
    }


def save_label_states(connection: sa.Connection, states: Sequence[LabelState]) -> None:
    """Store `states`. The caller has held the write lock since it loaded them."""
    rows = [
        {
            "row_sequence": state.sequence,
            "finding": state.label and state.label.model_dump_json(),
            "labelled_by": state.labelled_by,
            "labelled_at": state.labelled_at,
            "ignored_key": state.ignored_key,
            "ignored_finding": state.ignored_label and state.ignored_label.model_dump_json(),
            "withdrawn_count": state.withdrawn_count,
            "was_unknown": state.was_unknown,
        }
        for state in states
    ]
    if rows:
        connection.execute(_UPDATE_ROW, rows)


def count_discarded_labels(connection: sa.Connection, run_key: RunKey) -> LabelCounts:
    """The policy's ignored and withdrawn labels, over all its runs."""
    query = sa.select(reviews.c.sequence).where(run_key.match(reviews))
    withdrawn = query.with_only_columns(sa.func.sum(reviews.c.withdrawn_count))
    return LabelCounts(
        ignored=count_rows(connection, query.where(reviews.c.ignored_key.is_not(None))),
        # A literal 0, so that SQLite uses the partial index.
        withdrawn=connection.scalar(withdrawn.where(sa.text("withdrawn_count > 0"))) or 0,
    )


def count_rows(connection: sa.Connection, query: sa.Select[Any]) -> int:
    """The number of rows of `query`, up to MAX_ROW_COUNT."""
    limited = query.limit(MAX_ROW_COUNT).subquery()
    return connection.execute(sa.select(sa.func.count()).select_from(limited)).scalar_one()
