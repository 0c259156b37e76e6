"""The SQLite file in a home directory: atomic creation, and detection of its loss."""

import os
from pathlib import Path

from demur_core.errors import BadInput

DATABASE_FILE = "demur.db"
WRITE_AHEAD_LOG_FILE = f"{DATABASE_FILE}-wal"
_MARKER_FILE = "initialized"
# Homes of database revision 0001 have `start.lock` and no marker.
_USED_HOME_FILES = (_MARKER_FILE, "start.lock", WRITE_AHEAD_LOG_FILE, DATABASE_FILE)


def has_content(path: Path) -> bool:
    """Return whether `path` exists and is not empty. SQLite treats an empty file as new."""
    try:
        return path.stat().st_size > 0
    except FileNotFoundError:
        return False


def has_database(home: Path) -> bool:
    """Return True if `home` has a database file, False if it never had one.

    Raises:
        BadInput: The file is empty, or is missing from a home that was used.
    """
    # In this order, because another process may be creating the database concurrently.
    was_used = any((home / name).exists() for name in _USED_HOME_FILES)
    if has_content(home / DATABASE_FILE):
        return True
    if was_used:
        raise make_lost_database_error(home)
    return False


def make_lost_database_error(home: Path) -> BadInput:
    """Return the error for a used `home` whose database is empty or missing."""
    return BadInput(
        f"{home / DATABASE_FILE} is empty or missing, but this home was used before. A new "
        "database would lack its keys, suspensions and audit log. Restore a backup with "
        "`demur backup restore`, set DEMUR_DATABASE_URL if the state is in PostgreSQL, or start "
        "a new service in an empty --home"
    )


def mark_initialized(home: Path) -> None:
    """Record that `home` has a database, so that its loss is detected."""
    if not (home / _MARKER_FILE).exists():
        (home / _MARKER_FILE).write_text(
            f"This directory is a demur home with a {DATABASE_FILE}.\n"
        )


def move_database_file(source: Path, target: Path) -> None:
    """Rename a closed SQLite file. Even after a power failure, `target` is complete or absent."""
    # Closing checkpoints and deletes the log, but reports no failure to do so.
    if has_content(Path(f"{source}-wal")):
        raise OSError(f"{target} could not be written completely; is the disk full?")
    _sync_path(source)
    source.replace(target)
    _sync_path(target.parent)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
