"""Which client keys' labels count. A client sees the model's answer, so by default none does."""

import sqlalchemy as sa

from demur_core.errors import NotFoundError
from demur_service.schemas.reviews import MAX_ROW_COUNT, LabelSource
from demur_service.storage import monitor_runs
from demur_service.storage.audit_log import record_event
from demur_service.storage.database import Database
from demur_service.storage.labels import IS_UNKNOWN
from demur_service.storage.monitor_runs import RunKey
from demur_service.storage.reviews import IN_CURRENT_RUN
from demur_service.storage.schema import format_timestamp, keys, reviews, trusted_keys

# The value of `reviews.was_unknown` once the current label is replaced or removed.
_WAS_UNKNOWN = reviews.c.was_unknown | sa.func.coalesce(IS_UNKNOWN, False)


def get_trusted_key_ids(connection: sa.Connection) -> frozenset[str]:
    """The ids of the client keys whose labels count."""
    return frozenset(connection.scalars(sa.select(trusted_keys.c.key_id)))


def list_label_sources(connection: sa.Connection) -> list[LabelSource]:
    """Every client key, oldest first."""

    def count_labels(key_column: sa.Column[str]) -> sa.ScalarSelect[int]:
        rows = sa.select(key_column).where(key_column == keys.c.id).limit(MAX_ROW_COUNT)
        limited = rows.correlate(keys).subquery()
        return sa.select(sa.func.count()).select_from(limited).scalar_subquery()

    query = sa.select(
        keys.c.id.label("key"),
        keys.c.name,
        keys.c.revoked_at.is_not(None).label("revoked"),
        keys.c.id.in_(sa.select(trusted_keys.c.key_id)).label("trusted"),
        count_labels(reviews.c.labelled_by).label("counted_labels"),
        count_labels(reviews.c.ignored_key).label("ignored_labels"),
    )
    rows = connection.execute(query.where(keys.c.role == "client").order_by(keys.c.number))
    return [LabelSource.model_validate(row._asdict()) for row in rows]


def set_key_trust(database: Database, key_id: str, trusted: bool, actor: str) -> None:
    """Count all labels of a client key, past and future, or withdraw them all.

    Monitors that have seen a changed label are replayed; a suspension stays. Raises NotFoundError
    if `key_id` is not a client key.
    """
    with database.write() as connection:
        is_client = sa.exists().where(keys.c.id == key_id, keys.c.role == "client")
        if not connection.scalar(sa.select(is_client)):
            raise NotFoundError("There is no client key with this id.", code="unknown_key")
        connection.execute(trusted_keys.delete().where(trusted_keys.c.key_id == key_id))
        if trusted:
            connection.execute(trusted_keys.insert(), {"key_id": key_id})
            _count_ignored_labels(connection, key_id)
        else:
            _withdraw_labels(connection, key_id)
        record_event(connection, "key.trust_changed", actor, key=key_id, trusted=trusted)


def _count_ignored_labels(connection: sa.Connection, key_id: str) -> None:
    is_ignored, is_counted = reviews.c.ignored_key == key_id, reviews.c.labelled_by == key_id
    _replay_monitors(connection, is_ignored & is_counted)
    connection.execute(
        reviews.update()
        .where(is_ignored, reviews.c.finding.is_(None) | is_counted)
        .values(was_unknown=_WAS_UNKNOWN)
        .values(
            finding=reviews.c.ignored_finding, labelled_by=key_id, labelled_at=format_timestamp()
        )
    )
    connection.execute(
        reviews.update().where(is_ignored).values(ignored_key=None, ignored_finding=None)
    )


def _withdraw_labels(connection: sa.Connection, key_id: str) -> None:
    is_counted = reviews.c.labelled_by == key_id
    _replay_monitors(connection, is_counted)
    latest_finding = sa.func.coalesce(reviews.c.ignored_finding, reviews.c.finding)
    connection.execute(
        reviews.update()
        .where(is_counted)
        .values(ignored_key=key_id, ignored_finding=latest_finding)
        .values(finding=None, labelled_by=None, labelled_at=None)
        .values(withdrawn_count=reviews.c.withdrawn_count + 1, was_unknown=_WAS_UNKNOWN)
    )


def _replay_monitors(connection: sa.Connection, is_changed: sa.ColumnElement[bool]) -> None:
    """Replay each current run that has seen a row for which `is_changed` holds."""
    scope = reviews.c[RunKey._fields]
    query = sa.select(*scope, sa.func.min(reviews.c.unit_start)).where(is_changed, IN_CURRENT_RUN)
    for *run_key, unit_start in connection.execute(query.group_by(*scope)).all():
        monitor_runs.reset_run_after_correction(connection, RunKey(*run_key), unit_start)
