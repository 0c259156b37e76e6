"""The rows of the review queue that were sampled for audit, as monitors and exports read them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import sqlalchemy as sa

from demur_service.storage.labels import LabelRecord, count_rows, parse_label_record
from demur_service.storage.monitor_runs import MonitorRun, RunKey, match_run_of_row
from demur_service.storage.schema import audit, format_timestamp, guarantees, reviews

_MAX_SEQUENCE = 2**62
_SELECT_MEMBERS = sa.select(*reviews.c[*RunKey._fields, "unit", "image"]).where(
    reviews.c.unit.in_(sa.bindparam("units", expanding=True)),
    reviews.c.image.in_(sa.bindparam("images", expanding=True)),
)


@dataclass(frozen=True, slots=True)
class SampledImage:
    """A row of `reviews`; `schema.reviews` describes the fields."""

    id: str
    at: str
    image: str
    unit: str
    unit_start: int
    unit_end: str
    y_pred: int | None
    confidence: float | None
    label: LabelRecord | None
    was_unknown: bool

    @property
    def is_grouped(self) -> bool:
        return self.unit != self.image


class UnitMember(NamedTuple):
    """What the repeats of an image within one unit of one policy have in common."""

    deployment: str
    certificate: str
    policy: str
    unit: str
    image: str


class Backlog(NamedTuple):
    """The sampled images that a monitor has not observed."""

    waiting_count: int
    unlabelled_count: int
    unlabelled_since: str | None
    next_image: SampledImage | None


def _match_next_units(table: sa.FromClause, run: MonitorRun | None) -> sa.ColumnElement[bool]:
    """The condition for the sampled images that `run` has not observed.

    If `run` is None, it is the row of `guarantees` in an enclosing query. A unit that began on a
    drifted stream is never observed: it must not suspend the policy for other keys.
    """
    is_of_run = run.key.match(table) if run else match_run_of_row(table)
    position = run.position if run else guarantees.c.position
    return is_of_run & (table.c.unit_start > position) & ~table.c.began_drifted


def _match_labelled_prefix(run: MonitorRun | None) -> sa.ColumnElement[bool]:
    """The condition for a run's next units, up to the first that lacks a label.

    No unit is skipped, because errors are often labelled sooner, or later, than the rest.
    """
    unlabelled = reviews.alias("unlabelled")
    first_unlabelled = (
        sa.select(unlabelled.c.unit_start)
        .where(_match_next_units(unlabelled, run), unlabelled.c.finding.is_(None))
        .order_by(unlabelled.c.unit_start)
        .limit(1)
        .correlate(guarantees)
        .scalar_subquery()
    )
    limit = sa.func.coalesce(first_unlabelled, sa.literal(_MAX_SEQUENCE, sa.BigInteger))
    return _match_next_units(reviews, run) & (reviews.c.unit_start < limit)


_RUNS_WITH_LABELS = guarantees.select().where(
    guarantees.c.suspension.is_(None),
    sa.select(reviews.c.unit_start)
    .where(_match_labelled_prefix(None))
    .order_by(reviews.c.unit_start)
    .limit(1)
    .scalar_subquery()
    .is_not(None),
)


def list_runs_with_labels(connection: sa.Connection) -> list[MonitorRun]:
    """The runs that are not suspended and whose next unit is labelled."""
    return list(map(MonitorRun.from_row, connection.execute(_RUNS_WITH_LABELS)))


@contextmanager
def open_labelled_units(
    connection: sa.Connection, run: MonitorRun
) -> Iterator[Iterator[list[SampledImage]]]:
    """Stream the images of each next unit of `run`, up to the first unit that lacks a label."""
    query = reviews.select().where(_match_labelled_prefix(run))
    query = query.order_by(reviews.c.unit_start).execution_options(yield_per=200)
    with connection.execute(query) as rows:
        units = groupby(map(_parse_row, rows), lambda image: image.unit_start)
        yield (list(images) for _, images in units)


def get_backlog(connection: sa.Connection, run: MonitorRun) -> Backlog:
    """The sampled images that `run` has not observed."""
    is_waiting = _match_next_units(reviews, run)
    waiting = sa.select(reviews.c.unit_start).where(is_waiting).order_by(reviews.c.unit_start)
    unlabelled = waiting.where(reviews.c.finding.is_(None))
    next_row = connection.execute(waiting.with_only_columns(reviews).limit(1)).first()
    return Backlog(
        waiting_count=count_rows(connection, waiting),
        unlabelled_count=count_rows(connection, unlabelled),
        unlabelled_since=connection.scalar(unlabelled.with_only_columns(reviews.c.at).limit(1)),
        next_image=_parse_row(next_row) if next_row else None,
    )


def find_members(
    connection: sa.Connection, images_by_unit: Mapping[str, Sequence[str]]
) -> set[UnitMember]:
    """The stored members, under any policy, that match `images_by_unit`, and possibly others."""
    if not images_by_unit:
        return set()
    # Stored units first, because the database looks up every pair of a unit and an image.
    stored = sa.select(reviews.c.unit).where(reviews.c.unit.in_(images_by_unit)).distinct()
    units = list(connection.scalars(stored))
    parameters = {"units": units, "images": [i for unit in units for i in images_by_unit[unit]]}
    return set(map(UnitMember._make, connection.execute(_SELECT_MEMBERS, parameters)))


def iter_sampled_images(
    connection: sa.Connection,
    deployment: str,
    certificate_ids: Collection[str],
    since: str,
    until: str,
) -> Iterator[tuple[SampledImage, str]]:
    """Yield each image of the closed units that began in [`since`, `until`), and its audit body.

    They are in the order of units.
    """
    first = reviews.alias("first")
    query = (
        sa.select(reviews, audit.c.body)
        .join_from(reviews, first, first.c.sequence == reviews.c.unit_start)
        .join(audit, audit.c.sequence == reviews.c.sequence)
        .where(reviews.c.unit_start.is_not(None), reviews.c.certificate.in_(certificate_ids))
        .where(reviews.c.deployment == deployment)
        .where(first.c.at >= since, first.c.at < until, first.c.unit_end < format_timestamp())
        .order_by(reviews.c.unit_start, reviews.c.sequence)
        .execution_options(yield_per=200)
    )
    with connection.execute(query) as rows:
        for row in rows:
            yield _parse_row(row), row.body


def _parse_row(row: sa.Row[Any]) -> SampledImage:
    return SampledImage(
        id=row.id,
        at=row.at,
        image=row.image,
        unit=row.unit,
        unit_start=row.unit_start,
        unit_end=row.unit_end,
        y_pred=row.y_pred,
        confidence=row.confidence,
        label=parse_label_record(row.finding),
        was_unknown=row.was_unknown,
    )
