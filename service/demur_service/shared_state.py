"""Counters in memory that the supervisor and its workers share."""

import mmap

NO_REVISION = 0
_RATE_LIMIT_SLOT_COUNT = 1 << 16


class SharedWorkerState:
    """Create it before the fork. It has no lock, because a killed worker could leave one held.

    Attributes:
        revisions: By worker slot, the database revision that it has loaded, or NO_REVISION.
        closed_connection_counts: By worker slot, the connections that it has closed.
        theoretical_arrival_times_ns: By API key, when its rate limit's bucket is full again (GCRA).
        recent_keys: The hash and the time, in monotonic ns, of the last key that sent images,
            followed by those of the last different key.
    """

    def __init__(self, worker_count: int) -> None:
        self.revisions = _allocate_shared_integers(worker_count)
        self.closed_connection_counts = _allocate_shared_integers(worker_count)
        self.theoretical_arrival_times_ns = _allocate_shared_integers(_RATE_LIMIT_SLOT_COUNT)
        self.recent_keys = _allocate_shared_integers(4)


def _allocate_shared_integers(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")
