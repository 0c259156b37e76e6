"""A low-latency lock for SQLite writers. SQLite's busy handler sleeps for up to 0.1 s."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from demur_core.errors import StorageUnavailableError

# A blocking flock has no timeout, so a frozen writer would hang the others.
_POLL_INTERVAL_S = 0.0002


@contextmanager
def acquire_writer_lock(directory: Path, timeout_s: float) -> Iterator[None]:
    """Hold an exclusive flock on `directory`. It affects only latency, not correctness.

    `filelock` would add 0.15 ms to every commit.

    Raises:
        StorageUnavailableError: The lock is still held after `timeout_s`.
    """
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        deadline = time.monotonic() + timeout_s
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise StorageUnavailableError(
                    f"the database cannot be used: another writer held its lock for {timeout_s} s"
                )
            time.sleep(_POLL_INTERVAL_S)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
