"""Expiring result files. They are stored in the database, the only state that replicas share."""

import itertools
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import IO

import sqlalchemy as sa

from demur_core.errors import DemurError, NotFoundError
from demur_service.limits import MIB
from demur_service.storage.database import Database
from demur_service.storage.schema import format_timestamp, jobs, results

_CLEANUP_INTERVAL_S = 3
_BATCH_ROW_COUNT = 500
_BATCH_BYTES = 8 * MIB


def make_unknown_file_error() -> DemurError:
    """Return the error for a result that is missing or has expired."""
    return NotFoundError("There is no such result. It may have expired.", code="unknown_file")


class BlobStore:
    """Blobs by namespace and name, which expire `retention_hours` after they are stored.

    Each is written in chunks, one per transaction, so that no write delays decisions for long.
    """

    def __init__(self, database: Database, retention_hours: float) -> None:
        self._database = database
        self._retention = timedelta(hours=retention_hours)
        self._next_cleanup_at = 0.0

    def put_file(self, namespace: str, name: str, file: IO[bytes]) -> None:
        """Store `file`. Raises DiskFullError if that would use the disk reserve."""
        expires_at = self._compute_expiry()
        for chunk_index in itertools.count():
            content = file.read(MIB)
            row = _build_row(namespace, name, chunk_index, content, expires_at)
            self._database.check_disk_reserve(len(content))
            with self._database.transaction() as connection:
                connection.execute(results.insert(), row)
            if len(content) < MIB:
                return

    def put_small_blobs(self, contents: Mapping[tuple[str, str], bytes]) -> None:
        """Store `contents`, keyed by (namespace, name), in one transaction, replacing any."""
        expires_at = self._compute_expiry()
        rows = [_build_row(*key, 0, content, expires_at) for key, content in contents.items()]
        is_replaced = sa.tuple_(results.c.folder, results.c.name).in_(list(contents))
        with self._database.write() as connection:
            connection.execute(results.delete().where(is_replaced))
            connection.execute(results.insert(), rows)

    def list_names(self, namespace: str) -> list[str]:
        """Return the sorted names of the unexpired blobs in `namespace`."""
        query = sa.select(results.c.name).where(results.c.folder == namespace, _is_unexpired())
        with self._database.read() as connection:
            return sorted(connection.scalars(query.distinct()))

    def get_expiry_times(self, namespaces: Sequence[str]) -> dict[str, str]:
        """Return the earliest expiry in each of `namespaces` that has no expired blob."""
        first_expiry = sa.func.min(results.c.expires_at)
        query = sa.select(results.c.folder, first_expiry).where(results.c.folder.in_(namespaces))
        with self._database.read() as connection:
            rows = connection.execute(
                query.group_by(results.c.folder).having(first_expiry > format_timestamp())
            )
            return dict(rows.all())

    def iter_chunks(self, namespace: str, name: str) -> Iterator[bytes]:
        """Yield a blob's content. Raises NotFoundError if it is missing or deleted meanwhile."""
        is_this_blob = (results.c.folder == namespace) & (results.c.name == name)
        with self._database.read() as connection:
            chunk_count = connection.scalar(sa.select(sa.func.count()).where(is_this_blob))
        for chunk_index in range(chunk_count or 1):
            query = sa.select(results.c.content).where(is_this_blob, results.c.part == chunk_index)
            with self._database.read() as connection:
                content = connection.scalar(query)
            if content is None:
                raise make_unknown_file_error()
            yield zlib.decompress(content)

    def delete_namespace(self, namespace: str) -> None:
        """Delete all blobs in `namespace`."""
        while self._delete_batch(results.c.folder == namespace):
            pass

    def delete_expired(self) -> None:
        """Delete one batch of expired results, and expired job errors. It may be called often."""
        if time.monotonic() >= self._next_cleanup_at and not self._delete_batch(~_is_unexpired()):
            self._next_cleanup_at = time.monotonic() + _CLEANUP_INTERVAL_S
            self._delete_expired_job_errors()
        self._database.truncate_log_if_scheduled()

    def _delete_batch(self, condition: sa.ColumnElement[bool]) -> bool:
        """Return whether any row matched. Bounded, as SQLite overwrites rows under its lock."""
        primary_key = (results.c.folder, results.c.name, results.c.part)
        query = sa.select(*primary_key, sa.func.length(results.c.content)).where(condition)
        with self._database.read() as connection:
            rows = connection.execute(query.limit(_BATCH_ROW_COUNT)).all()
        batch, batch_bytes = [], 0
        for *key, size_bytes in rows:
            if batch_bytes < _BATCH_BYTES:
                batch.append(tuple(key))
                batch_bytes += size_bytes
        if batch:
            # With `condition` again: an expired report may have been stored again meanwhile.
            deletion = results.delete().where(sa.tuple_(*primary_key).in_(batch), condition)
            with self._database.transaction() as connection:
                connection.execute(deletion)
            self._database.schedule_log_truncation()
        return bool(batch)

    def _delete_expired_job_errors(self) -> None:
        """An error may quote file names and cells, so it is retained no longer than a result."""
        ended_before = jobs.c.heard_at < format_timestamp(datetime.now(UTC) - self._retention)
        is_expired = sa.and_(jobs.c.status == "failed", jobs.c.error.is_not(None), ended_before)
        with self._database.read() as connection:
            has_expired = connection.scalar(sa.select(sa.exists().where(is_expired)))
        if has_expired:
            with self._database.transaction() as connection:
                connection.execute(jobs.update().where(is_expired).values(error=None))
            self._database.schedule_log_truncation()

    def _compute_expiry(self) -> str:
        return format_timestamp(datetime.now(UTC) + self._retention)


def _is_unexpired() -> sa.ColumnElement[bool]:
    return results.c.expires_at > format_timestamp()


def _build_row(
    namespace: str, name: str, chunk_index: int, content: bytes, expires_at: str
) -> dict[str, object]:
    compressed = zlib.compress(content, 1)
    return {
        "folder": namespace,
        "name": name,
        "part": chunk_index,
        "expires_at": expires_at,
        "content": compressed,
    }
