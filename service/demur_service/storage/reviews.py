"""The review queue: abstentions, and images that were sampled for audit.

A `deployment` parameter restricts a query to the rows of that deployment, unless it is None.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from demur_service.storage.labels import IS_UNKNOWN, LabelRecord, count_rows, parse_label_record
from demur_service.storage.monitor_runs import match_run_of_row
from demur_service.storage.monitoring_settings import load_settings
from demur_service.storage.review_images import match_unexpired
from demur_service.storage.schema import audit, guarantees, review_images, reviews

_RUN_START = sa.select(guarantees.c.started_after).where(match_run_of_row(reviews))
IN_CURRENT_RUN = reviews.c.unit_start.is_not(None) & (
    reviews.c.unit_start > _RUN_START.scalar_subquery()
)
"""True for the rows of `reviews` that were sampled since their policy was last resumed."""


class NewReview(NamedTuple):
    """A row to be queued. Fields with a default are for sampled images; see `schema.reviews`."""

    sequence: int
    id: str
    at: str
    deployment: str
    certificate: str
    policy: str
    reference: str | None
    image: str | None = None
    unit: str | None = None
    unit_start: int | None = None
    unit_end: str | None = None
    y_pred: int | None = None
    confidence: float | None = None
    began_drifted: bool = False


@dataclass(frozen=True, slots=True)
class Review:
    """A queued image, without the model's answer."""

    sequence: int
    id: str
    at: str
    deployment: str
    certificate: str
    reference: str | None
    label: LabelRecord | None
    has_image: bool


def insert_reviews(connection: sa.Connection, new_reviews: Sequence[NewReview]) -> None:
    """Queue `new_reviews`."""
    rows = [each._asdict() | {"reference": json.dumps(each.reference)} for each in new_reviews]
    if rows:
        connection.execute(reviews.insert(), rows)


def select_unlabelled(deployment: str | None, sampled_only: bool) -> sa.Select[Any]:
    """The unlabelled rows, oldest first. `sampled_only` keeps those that a monitor waits for."""
    query = (
        _select_reviews(deployment).where(reviews.c.finding.is_(None)).order_by(reviews.c.sequence)
    )
    return query.where(IN_CURRENT_RUN) if sampled_only else query


def match_decision_id(decision_id: str) -> sa.ColumnElement[bool]:
    """The condition for one decision's row. It uses the audit log, where ids are indexed."""
    sequence = sa.select(audit.c.sequence).where(audit.c.id == decision_id)
    return reviews.c.sequence == sequence.scalar_subquery()


def count_unlabelled(connection: sa.Connection, deployment: str | None, sampled_only: bool) -> int:
    """The length of the queue, up to MAX_ROW_COUNT."""
    query = select_unlabelled(deployment, sampled_only).with_only_columns(reviews.c.sequence)
    return count_rows(connection, query)


def list_unlabelled(
    connection: sa.Connection, deployment: str | None, sampled_only: bool, after: int, limit: int
) -> list[Review]:
    """The first `limit` unlabelled images with a sequence above `after`."""
    query = select_unlabelled(deployment, sampled_only).where(reviews.c.sequence > after)
    return _read_reviews(connection, query.limit(limit))


def list_labelled_by(
    connection: sa.Connection, deployment: str | None, key_id: str, limit: int
) -> list[Review]:
    """The images whose current label is from `key_id`, most recently labelled first."""
    query = _select_reviews(deployment).where(reviews.c.labelled_by == key_id)
    return _read_reviews(connection, query.order_by(reviews.c.labelled_at.desc()).limit(limit))


def list_unknown(connection: sa.Connection, deployment: str | None, limit: int) -> list[Review]:
    """The sampled images whose label is `unknown`, newest first."""
    query = _select_reviews(deployment).where(reviews.c.unit_start.is_not(None), IS_UNKNOWN)
    return _read_reviews(connection, query.order_by(reviews.c.sequence.desc()).limit(limit))


def find_review(
    connection: sa.Connection, deployment: str | None, decision_id: str
) -> Review | None:
    """One image, labelled or not; None if it was never queued."""
    query = _select_reviews(deployment).where(match_decision_id(decision_id))
    return next(iter(_read_reviews(connection, query)), None)


def _select_reviews(deployment: str | None) -> sa.Select[Any]:
    query = reviews.select()
    return query if deployment is None else query.where(reviews.c.deployment == deployment)


def _read_reviews(connection: sa.Connection, query: sa.Select[Any]) -> list[Review]:
    is_unexpired = match_unexpired(load_settings(connection).keep_images_s)
    has_image = sa.exists().where(review_images.c.id == reviews.c.id, is_unexpired)
    return [
        Review(
            sequence=row.sequence,
            id=row.id,
            at=row.at,
            deployment=row.deployment,
            certificate=row.certificate,
            reference=json.loads(row.reference),
            label=parse_label_record(row.finding),
            has_image=row.has_image,
        )
        for row in connection.execute(query.add_columns(has_image.label("has_image")))
    ]
