"""Model archives of any size, stored in parts: neither database holds a value of gigabytes.

`models.archive` is the first part, and the whole archive of a small model or of revision 0001. The
other parts belong to an upload, which is invisible until a transaction gives it a fingerprint.
"""

import io
import os
import zipfile
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, cast

import sqlalchemy as sa

from demur_core.errors import StorageUnavailableError
from demur_core.ids import generate_id
from demur_service.limits import MIB
from demur_service.storage.database import Database
from demur_service.storage.schema import format_timestamp, model_parts, model_uploads, models

PART_BYTES = MIB
"""One transaction writes or deletes one part, so that no decision waits long for the database."""

UPLOAD_IDLE_TIMEOUT = timedelta(minutes=5)


class ArchiveUpload:
    """A write-only file that stores its content part by part.

    Attributes:
        first_part: The value for `models.archive`.
    """

    def __init__(self, database: Database, respect_disk_reserve: bool) -> None:
        self.first_part = b""
        self._database = database
        self._respect_disk_reserve = respect_disk_reserve
        self._id = generate_id()
        self._buffer = bytearray()
        self._size_bytes = 0
        self._has_row = False

    def write(self, data: Buffer) -> int:
        self._buffer += data
        while len(self._buffer) >= PART_BYTES:
            self._store_part()
        return memoryview(data).nbytes

    def flush(self) -> None:
        """Store the remaining bytes."""
        if self._buffer:
            self._store_part()

    def publish(self, connection: sa.Connection, fingerprint: str) -> None:
        """Make the parts those of the model `fingerprint`, in place of any earlier ones."""
        connection.execute(model_uploads.delete().where(model_uploads.c.fingerprint == fingerprint))
        if self._has_row:
            self._update_row(connection, fingerprint=fingerprint)

    def discard_unless_published(self) -> None:
        """Leave the parts to `delete_abandoned_parts`."""
        if self._has_row:
            is_pending = (model_uploads.c.id == self._id) & model_uploads.c.fingerprint.is_(None)
            with self._database.transaction() as connection:
                connection.execute(model_uploads.delete().where(is_pending))

    def _store_part(self) -> None:
        content, start = bytes(self._buffer[:PART_BYTES]), self._size_bytes
        del self._buffer[:PART_BYTES]
        self._size_bytes += len(content)
        if start == 0:
            self.first_part = content
            return
        if self._respect_disk_reserve:
            self._database.check_disk_reserve(len(content))
        with self._database.transaction() as connection:
            if self._has_row:
                self._update_row(connection)
            else:
                connection.execute(model_uploads.insert(), {"id": self._id, **self._get_progress()})
            part = {"upload": self._id, "start": start, "content": content}
            connection.execute(model_parts.insert(), part)
        self._has_row = True

    def _get_progress(self) -> dict[str, object]:
        return {"size_bytes": self._size_bytes, "updated_at": format_timestamp()}

    def _update_row(self, connection: sa.Connection, **values: str) -> None:
        update = model_uploads.update().where(model_uploads.c.id == self._id)
        if not connection.execute(update, self._get_progress() | values).rowcount:
            raise StorageUnavailableError("the model's registration stalled; register it again")


@contextmanager
def upload_archive(
    database: Database, paths: Iterable[Path], respect_disk_reserve: bool
) -> Iterator[ArchiveUpload]:
    """Store a zip of `paths`, and yield it. It is deleted unless the block publishes it.

    Raises:
        DiskFullError: With `respect_disk_reserve`, a part would use the reserve.
    """
    upload = ArchiveUpload(database, respect_disk_reserve)
    try:
        with zipfile.ZipFile(cast(IO[bytes], upload), "w", strict_timestamps=False) as archive:
            for path in paths:
                archive.write(path, path.name)
        upload.flush()
        yield upload
    finally:
        with suppress(StorageUnavailableError):  # The upload then expires.
            upload.discard_unless_published()
            delete_abandoned_parts(database)


def delete_abandoned_parts(database: Database) -> None:
    """Delete the parts of failed and replaced uploads, and of those whose process was killed."""
    deadline = format_timestamp(datetime.now(UTC) - UPLOAD_IDLE_TIMEOUT)
    is_expired = model_uploads.c.fingerprint.is_(None) & (model_uploads.c.updated_at < deadline)
    with database.read() as connection:
        has_expired = connection.scalar(sa.select(sa.exists().where(is_expired)))
    if has_expired:
        with database.transaction() as connection:
            connection.execute(model_uploads.delete().where(is_expired))
    key = (model_parts.c.upload, model_parts.c.start)
    has_upload = sa.exists().where(model_uploads.c.id == model_parts.c.upload)
    with database.read() as connection:
        orphans = connection.execute(sa.select(*key).where(~has_upload)).all()
    for upload_id, start in orphans:
        with database.transaction() as connection:
            connection.execute(model_parts.delete().where(key[0] == upload_id, key[1] == start))


class _ArchiveReader(io.RawIOBase):
    """A seekable file that holds one part in memory, and no connection between reads."""

    def __init__(self, database: Database, fingerprint: str) -> None:
        self._database = database
        with database.read() as connection:
            query = sa.select(models.c.archive).where(models.c.fingerprint == fingerprint)
            self._first_part: bytes = connection.execute(query).scalar_one()
            upload = None
            if sa.inspect(connection).has_table(model_uploads.name):  # Not in revision 0001.
                is_this_model = model_uploads.c.fingerprint == fingerprint
                upload = connection.execute(model_uploads.select().where(is_this_model)).first()
        self._upload_id = upload.id if upload else None
        self._size_bytes: int = upload.size_bytes if upload else len(self._first_part)
        self._position = self._part_start = 0
        self._part = self._first_part

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size_bytes}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        if not 0 <= self._position - self._part_start < len(self._part):
            self._part_start, self._part = self._read_part()
        target = memoryview(buffer)
        # Empty past the end, and where a part is missing: the archive then appears truncated.
        data = memoryview(self._part)[self._position - self._part_start :][: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_part(self) -> tuple[int, bytes]:
        """Return the offset and content of the last part that starts at or before the position."""
        if self._upload_id is None:
            return 0, self._first_part
        query = (
            sa.select(model_parts.c.start, model_parts.c.content)
            .where(model_parts.c.upload == self._upload_id, model_parts.c.start <= self._position)
            .order_by(model_parts.c.start.desc())
        )
        with self._database.read() as connection:
            part = connection.execute(query.limit(1)).first()
        return (part.start, part.content) if part else (0, self._first_part)


def open_archive(database: Database, fingerprint: str) -> IO[bytes]:
    """Return the zip of the registered model `fingerprint`, as a seekable file."""
    return io.BufferedReader(_ArchiveReader(database, fingerprint))
