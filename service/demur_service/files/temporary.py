"""Locked temporary directories, which can be deleted safely after their process is killed."""

import contextlib
import fcntl
import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "demur-scratch-"
_LOCK_FILE = "lock"
_DELETE_AT_EOF_SCRIPT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"


@contextlib.contextmanager
def create_locked_directory(parent: Path, owner: str = "") -> Iterator[Path]:
    """Yield a private directory, locked for as long as this process or a fork of it lives.

    Args:
        parent: Created if missing.
        owner: The id of the API key against whose disk quota the directory's files count.
    """
    parent.mkdir(mode=0o700, exist_ok=True)
    prefix = f"{_PREFIX}{hashlib.sha256(owner.encode()).hexdigest()[:16]}."
    with tempfile.TemporaryDirectory(None, prefix, parent, ignore_cleanup_errors=True) as name:
        directory = Path(name).resolve()
        with (directory / "unlocked").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (directory / "unlocked").rename(directory / _LOCK_FILE)
            yield directory


@contextlib.contextmanager
def create_self_deleting_directory(parent: Path) -> Iterator[Path]:
    """Yield a locked directory for a command, which has no supervisor to clean up after it.

    A child process deletes the directory if this one is killed. What a power failure leaves is
    deleted by the next call with the same `parent`.
    """
    remove_abandoned_directories(parent)
    with create_locked_directory(parent) as directory:
        command = [sys.executable, "-I", "-S", "-c", _DELETE_AT_EOF_SCRIPT, str(directory)]
        # Its own session, so that a signal to this process group does not reach it.
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
            yield directory


def remove_abandoned_directories(parent: Path) -> None:
    """Delete the locked directories in `parent` whose process has ended."""
    for directory in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (directory / _LOCK_FILE).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)


def measure_owner_usage_bytes(directory: Path) -> int:
    """Return the size of the top-level files in all locked directories of `directory`'s owner.

    It reads the file system, so it covers every worker, and a killed one leaves no stale count.
    """
    size_bytes = 0
    for path in directory.parent.glob(f"{directory.stem}.*/*"):
        with contextlib.suppress(FileNotFoundError):  # Its job has just ended.
            size_bytes += path.stat().st_size
    return size_bytes
