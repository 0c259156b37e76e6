"""The pixels of queued images, stored for a limited time outside the audit log and backups."""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from demur_core.errors import NotFoundError
from demur_service.limits import MIB
from demur_service.schemas.reviews import ImageCounts
from demur_service.storage.database import Database
from demur_service.storage.monitoring_settings import load_settings
from demur_service.storage.schema import format_timestamp, review_images

# SQLite overwrites what it deletes, and decisions wait for the write lock meanwhile.
_MAX_DELETION_BYTES = 4 * MIB
_MAX_DELETION_ROWS = 200


def match_unexpired(keep_images_s: int) -> sa.ColumnElement[bool]:
    """Expiry follows the current setting, so lowering it also applies to the stored images."""
    oldest = datetime.now(UTC) - timedelta(seconds=keep_images_s)
    return review_images.c.stored_at > format_timestamp(oldest)


def insert_image(database: Database, decision_id: str, png: bytes) -> None:
    """Store a decision's image. Raises DiskFullError if that would use the disk reserve."""
    database.check_disk_reserve(len(png))
    with database.transaction() as connection:
        row = {"id": decision_id, "stored_at": format_timestamp(), "png": png}
        connection.execute(review_images.insert(), row)


def get_image(database: Database, decision_id: str) -> bytes:
    """A decision's stored PNG. Raises NotFoundError if there is none, or it has expired."""
    query = sa.select(review_images.c.png).where(review_images.c.id == decision_id)
    with database.read() as connection:
        is_unexpired = match_unexpired(load_settings(connection).keep_images_s)
        png: bytes | None = connection.scalar(query.where(is_unexpired))
    if png is None:
        raise NotFoundError(
            "No image is stored for this decision, or it has expired.", code="unknown_image"
        )
    return png


def count_images(connection: sa.Connection, keep_images_s: int) -> ImageCounts:
    """The unexpired images, and how many of them are older than `keep_images_s`."""
    is_unexpired = match_unexpired(load_settings(connection).keep_images_s)
    query = sa.select(sa.func.count(), sa.func.count().filter(~match_unexpired(keep_images_s)))
    stored, expiring = connection.execute(query.where(is_unexpired)).one()
    return ImageCounts(stored=stored, expiring=expiring)


def delete_expired_images(database: Database) -> None:
    """Delete the expired images in short transactions, then remove their bytes from the disk."""
    has_deleted = False
    while ids := _list_expired_ids(database):
        with database.transaction() as connection:
            connection.execute(review_images.delete().where(review_images.c.id.in_(ids)))
        database.schedule_log_truncation()
        has_deleted = True
    if has_deleted and not database.is_sqlite:
        # Autovacuum would wait until a fifth of the table is dead.
        with database.read() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            connection.exec_driver_sql(f"VACUUM (SKIP_LOCKED) {review_images.name}")


def _list_expired_ids(database: Database) -> list[str]:
    """The oldest expired images, as many as one transaction may delete."""
    query = sa.select(review_images.c.id, sa.func.length(review_images.c.png))
    query = query.order_by(review_images.c.stored_at).limit(_MAX_DELETION_ROWS)
    with database.read() as connection:
        is_unexpired = match_unexpired(load_settings(connection).keep_images_s)
        rows = connection.execute(query.where(~is_unexpired)).all()
    ids, total_bytes = [], 0
    for decision_id, size_bytes in rows:
        ids.append(decision_id)
        total_bytes += size_bytes
        if total_bytes >= _MAX_DELETION_BYTES:
            break
    return ids
