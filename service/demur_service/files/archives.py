"""Safe extraction of untrusted zip archives."""

import os
import stat
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import IO, Any, cast

from demur_core.errors import BadInput, DemurError, LimitExceededError
from demur_service.files.disk_reserve import check_disk_reserve
from demur_service.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_EXPANSION, MAX_ARCHIVE_FILES, MIB

_PARSE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,  # Encrypted, or of a newer zip version.
    UnicodeError,
    FileExistsError,  # These three: one name is both a file and a directory.
    NotADirectoryError,
    IsADirectoryError,
)
_MAX_NAME_BYTES = 255
_MAX_DEPTH = 12
_MAX_MEAN_ENTRY_BYTES = 320
_ENTRY_SIGNATURE = b"PK\x01\x02"
_CHUNK_BYTES = 256 * 1024


def extract_zip(
    archive: IO[bytes],
    directory: Path,
    max_bytes: int = MAX_ARCHIVE_BYTES,
    max_files: int = MAX_ARCHIVE_FILES,
    respect_disk_reserve: bool = True,
) -> Path:
    """Extract a zip into `directory`.

    Args:
        archive: A seekable zip file.
        directory: Created if missing. After an error, the caller deletes what was extracted.
        max_bytes: The limit on the extracted size.
        max_files: The limit on the number of entries.
        respect_disk_reserve: False only for files that predictions depend on.

    Returns:
        `directory`, or the single subdirectory that wraps the whole content.

    Raises:
        LimitExceededError: The archive is over `max_bytes` or `max_files`.
        BadInput: The archive is damaged or unsafe.
        DiskFullError: Its content would take over half of the space above the disk reserve.
    """
    compressed_bytes = archive.seek(0, os.SEEK_END)
    max_bytes = min(max_bytes, max(64 * MIB, MAX_ARCHIVE_EXPANSION * compressed_bytes))
    try:
        with zipfile.ZipFile(
            cast(IO[bytes], _CentralDirectoryGuard(archive, max_files))
        ) as zip_file:
            members = [member for member in zip_file.infolist() if not _is_os_metadata(member)]
            size_bytes = _check_size(members, max_bytes)
            for member in members:
                _check_member(member)
            directory.mkdir(parents=True, exist_ok=True)

            def check_space(size_bytes: int) -> None:
                if respect_disk_reserve:
                    check_disk_reserve(directory, size_bytes)

            check_space(2 * size_bytes)  # As for uploads, half remains for other keys.
            for member in members:
                _extract_member(zip_file, member, directory, check_space)
    except _PARSE_ERRORS as error:
        raise _make_archive_error("is not a zip file, or is damaged or encrypted") from error
    first_entry, *other_entries = directory.iterdir()
    return first_entry if first_entry.is_dir() and not other_entries else directory


class _CentralDirectoryGuard:
    """A file proxy that bounds the central directory before zipfile loads it.

    zipfile fetches the directory with one `read`, and builds an object for each entry in it. It
    ignores the stated entry count, so the entries' signatures are counted instead.
    """

    def __init__(self, file: IO[bytes], max_files: int) -> None:
        self._file = file
        self._max_files = max_files

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size_bytes: int = -1) -> bytes:
        start = self._file.tell()
        # Larger than any other read of zipfile's: those are of headers, or of one chunk.
        if size_bytes > _CHUNK_BYTES:
            self._check_directory(size_bytes)
            self._file.seek(start)
        return self._file.read(size_bytes)

    def _check_directory(self, size_bytes: int) -> None:
        max_bytes = self._max_files * _MAX_MEAN_ENTRY_BYTES
        entry_count = 0
        for _ in range(0, min(size_bytes, max_bytes), _CHUNK_BYTES):
            entry_count += self._file.read(_CHUNK_BYTES).count(_ENTRY_SIGNATURE)
            if entry_count > self._max_files:
                raise _make_archive_error(
                    f"holds more than {self._max_files:,} files", LimitExceededError
                )
        if size_bytes > max_bytes:
            raise _make_archive_error(
                f"has a central directory of more than {max_bytes:,} bytes", LimitExceededError
            )


def _extract_member(
    archive: zipfile.ZipFile,
    member: zipfile.ZipInfo,
    directory: Path,
    check_space: Callable[[int], None],
) -> None:
    """Check space per entry and chunk: others write too, and a tiny file takes a block."""
    path = directory / member.filename
    check_space(0)
    (path if member.is_dir() else path.parent).mkdir(parents=True, exist_ok=True)
    if not member.is_dir():
        with archive.open(member) as source, path.open("wb") as target:
            while chunk := source.read(_CHUNK_BYTES):
                check_space(len(chunk))
                target.write(chunk)


def _is_os_metadata(member: zipfile.ZipInfo) -> bool:
    return member.filename.startswith("__MACOSX/") or member.filename.endswith(".DS_Store")


def _check_size(members: list[zipfile.ZipInfo], max_bytes: int) -> int:
    if not members:
        raise _make_archive_error("is empty")
    # zipfile never reads more than a member's stated size, so the stated sizes can be trusted.
    size_bytes = sum(member.file_size for member in members)
    if size_bytes > max_bytes:
        raise _make_archive_error(
            f"would expand to more than {max_bytes // MIB:,} MiB", LimitExceededError
        )
    return size_bytes


def _check_member(member: zipfile.ZipInfo) -> None:
    path = PureWindowsPath(member.filename)  # It knows both separators, and drives.
    if path.anchor or not path.parts or ".." in path.parts:
        raise _make_archive_error("has a path that leads outside it")
    if len(path.parts) > _MAX_DEPTH or any(
        len(part.encode()) > _MAX_NAME_BYTES for part in path.parts
    ):
        raise _make_archive_error(
            f"has a name over {_MAX_NAME_BYTES} bytes or {_MAX_DEPTH} levels deep"
        )
    if stat.S_ISLNK(member.external_attr >> 16):
        raise _make_archive_error("holds a symbolic link")
    # zipfile inflates the other methods in memory without any bound.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise _make_archive_error("uses a compression other than deflate")


def _make_archive_error(reason: str, error_type: type[BadInput] = BadInput) -> DemurError:
    return error_type(f"The archive {reason}.", code="bad_archive")
