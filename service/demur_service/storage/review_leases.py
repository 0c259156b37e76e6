"""Leases on queued images, so that concurrent reviewers get different ones."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from demur_service.schemas.reviews import LeaseRequest
from demur_service.storage.database import Database
from demur_service.storage.reviews import match_decision_id, select_unlabelled
from demur_service.storage.schema import format_timestamp, review_leases, reviews
from demur_service.storage.site_samples import IS_AWAITED

# Long enough to examine an image in an external viewer, while the console's tab is not polling.
LEASE_DURATION = timedelta(minutes=10)


class ReviewLease(NamedTuple):
    decision_id: str
    expires_at: datetime


def acquire_lease(
    database: Database, deployment: str | None, key_id: str, request: LeaseRequest
) -> ReviewLease | None:
    """Replace a session's lease by one on `request.prefer`, or else on the oldest available image.

    Unless `deployment` is None, only its images are available. Those that a site sample needs
    come first.

    Returns:
        The new lease, or None if no image is available.
    """
    holder, expires_at = _format_holder(key_id, request.session), datetime.now(UTC) + LEASE_DURATION
    is_expired = review_leases.c.expires_at <= format_timestamp()
    available = (
        select_unlabelled(deployment, request.drawn_only)
        .with_only_columns(reviews.c.sequence, reviews.c.id)
        .where(reviews.c.id.not_in(request.skip))
        .where(reviews.c.sequence.not_in(sa.select(review_leases.c.sequence)))
        .limit(1)
    )
    with database.write() as connection:
        connection.execute(
            review_leases.delete().where(is_expired | (review_leases.c.holder == holder))
        )
        row = None
        if request.prefer:
            row = connection.execute(available.where(match_decision_id(request.prefer))).first()
        row = row or connection.execute(available.where(IS_AWAITED)).first()
        row = row or connection.execute(available).first()
        if row is None:
            return None
        values = {"sequence": row.sequence, "expires_at": format_timestamp(expires_at)}
        connection.execute(review_leases.insert(), values | {"holder": holder})
    return ReviewLease(row.id, expires_at)


def release_lease(database: Database, key_id: str, session: str) -> None:
    """Make a session's image available to others. Without a lease it does nothing."""
    is_held = review_leases.c.holder == _format_holder(key_id, session)
    with database.write() as connection:
        connection.execute(review_leases.delete().where(is_held))


def _format_holder(key_id: str, session: str) -> str:
    return f"{key_id}/{session}"
