"""A thread pool that shares its threads fairly between API keys."""

import asyncio
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect

from demur_scoring.images.header import MAX_SMALL_IMAGE_PIXELS
from demur_scoring.images.image import MAX_IMAGE_PIXELS
from demur_service.limits import MAX_DECODING_PIXELS
from demur_service.shared_state import SharedWorkerState

_ACTIVITY_WINDOW_S = 10


@dataclass(frozen=True, slots=True)
class Requester:
    """The API key of a request, and a future that is done once its connection has closed."""

    key_id: str
    disconnected: asyncio.Future[None]


current_requester: ContextVar[Requester] = ContextVar("current_requester")


class KeyActivity:
    """Which API keys have recently submitted work.

    Args:
        shared_state: Makes the keys of the replica's other workers count, which share its cores.
    """

    def __init__(self, shared_state: SharedWorkerState | None = None) -> None:
        self._recent_keys = shared_state.recent_keys if shared_state else None
        self._last_seen_at: dict[str, float] = {}  # Oldest first.

    def record_key(self, key_id: str) -> None:
        """Mark `key_id` as active now."""
        self._last_seen_at.pop(key_id, None)
        self._last_seen_at[key_id] = time.monotonic()
        if recent := self._recent_keys:
            if recent[0] != (key_hash := hash(key_id)):  # Forked workers share the hash seed.
                recent[2], recent[3], recent[0] = recent[0], recent[1], key_hash
            recent[1] = time.monotonic_ns()

    def count_other_keys(self, key_id: str) -> int:
        """Return how many keys other than `key_id` were active in the last few seconds.

        Those that only other workers have seen count as one at most.
        """
        last_seen_at, cutoff = self._last_seen_at, time.monotonic() - _ACTIVITY_WINDOW_S
        while last_seen_at and last_seen_at[oldest := next(iter(last_seen_at))] < cutoff:
            del last_seen_at[oldest]
        local_count = len(last_seen_at) - (key_id in last_seen_at)
        if local_count or not (recent := self._recent_keys):
            return local_count
        other_seen_at_ns = recent[3] if recent[0] == hash(key_id) else recent[1]
        return int(other_seen_at_ns > max(cutoff * 1e9, 0))


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Workload[Item, Result]:
    """How items are processed. Queued items of one key and one workload are batched together."""

    process: Callable[[list[Item]], Sequence[Result]]
    """Runs in a thread, and returns one result for each item. An exception fails its callers."""
    batch_size: int = 1
    max_threads_per_key: int = 1
    """Divided by the number of active keys, but never below 1."""
    get_pixel_count: Callable[[Item], int] | None = None
    """For large images, with `batch_size` 1: their pixels count against MAX_DECODING_PIXELS."""


@dataclass(slots=True, eq=False)
class _Job:
    workload: Workload[Any, Any]
    items: Sequence[Any]
    results: list[Any]
    future: asyncio.Future[None]
    started_count: int = 0
    finished_count: int = 0

    def abort(self, _disconnected: object) -> None:
        if not self.future.done():
            self.future.set_exception(ClientDisconnect())


@dataclass(slots=True, eq=False)
class _KeyQueue:
    jobs: deque[_Job] = field(default_factory=deque)
    virtual_time: float = 0
    thread_count: int = 0
    pixel_count: int = 0


@dataclass(slots=True)
class _Batch:
    key_queue: _KeyQueue
    workload: Workload[Any, Any]
    pixel_count: int
    positions: list[tuple[_Job, int]]
    """The job of each item, and the item's index in it."""


class FairScheduler:
    """Start-time fair queuing over keys, with a cost in pixels. Each key's jobs start in order.

    Only the event loop touches the queues, so there is no lock. Threads start on demand, which
    lets a scheduler be created before a fork.

    Args:
        name: The name of the threads.
        max_threads: More than any workload's `max_threads_per_key`, so that a key whose work
            is slow never occupies every thread.
        activity: Shared between schedulers that compete for the same cores.
    """

    def __init__(self, name: str, max_threads: int, activity: KeyActivity) -> None:
        self._name = name
        self._max_threads = max_threads
        self._activity = activity
        self._queues: defaultdict[str, _KeyQueue] = defaultdict(_KeyQueue)
        self._backlogged: dict[str, _KeyQueue] = {}
        self._virtual_time = 0.0
        self._thread_count = self._busy_thread_count = self._pixel_count = 0
        self._batches: queue.SimpleQueue[_Batch] = queue.SimpleQueue()

    async def map_items[Item, Result](
        self, workload: Workload[Item, Result], items: Sequence[Item]
    ) -> list[Result]:
        """Process `items` (at least one) for `current_requester`, and return the results in order.

        Raises:
            ClientDisconnect: The connection closed. Items that had not started never run.
        """
        requester = current_requester.get()
        if requester.disconnected.done():
            raise ClientDisconnect
        self._activity.record_key(requester.key_id)
        job = _Job(workload, items, [None] * len(items), asyncio.get_running_loop().create_future())
        key_queue = self._backlogged[requester.key_id] = self._queues[requester.key_id]
        key_queue.virtual_time = max(key_queue.virtual_time, self._virtual_time)
        key_queue.jobs.append(job)
        requester.disconnected.add_done_callback(job.abort)
        try:
            self._dispatch_batches()
            await job.future
        finally:
            requester.disconnected.remove_done_callback(job.abort)
            if job.started_count < len(items):
                key_queue.jobs.remove(job)
                if not key_queue.jobs:
                    del self._backlogged[requester.key_id]
                self._dispatch_batches()
        return job.results

    def _dispatch_batches(self) -> None:
        while self._busy_thread_count < self._max_threads and (batch := self._dequeue_batch()):
            self._add_usage(batch, 1)
            if self._thread_count < self._busy_thread_count:
                threading.Thread(target=self._run_batches, name=self._name, daemon=True).start()
                self._thread_count += 1
            self._batches.put(batch)

    def _add_usage(self, batch: _Batch, sign: int) -> None:
        self._busy_thread_count += sign
        self._pixel_count += sign * batch.pixel_count
        batch.key_queue.thread_count += sign
        batch.key_queue.pixel_count += sign * batch.pixel_count

    def _dequeue_batch(self) -> _Batch | None:
        """Return a batch of the key with the lowest virtual time that is within its limits."""
        free_pixel_count = MAX_DECODING_PIXELS - self._pixel_count
        for key_id, key_queue in sorted(self._backlogged.items(), key=_get_virtual_time):
            job = key_queue.jobs[0]
            workload = job.workload
            if key_queue.thread_count:
                key_count = 1 + self._activity.count_other_keys(key_id)
                if key_queue.thread_count >= workload.max_threads_per_key // key_count:
                    continue
            get_pixel_count = workload.get_pixel_count
            pixel_count = get_pixel_count(job.items[job.started_count]) if get_pixel_count else 0
            if key_queue.pixel_count and key_queue.pixel_count + pixel_count > MAX_IMAGE_PIXELS:
                continue
            if pixel_count > free_pixel_count:
                free_pixel_count = 0  # Reserved: smaller images must not starve this one.
                continue
            positions = _dequeue_positions(key_queue.jobs)
            if not key_queue.jobs:
                del self._backlogged[key_id]
            self._virtual_time = max(self._virtual_time, key_queue.virtual_time)
            key_queue.virtual_time += max(len(positions), pixel_count / MAX_SMALL_IMAGE_PIXELS)
            return _Batch(key_queue, workload, pixel_count, positions)
        return None

    def _run_batches(self) -> None:
        while True:
            self._run_batch(self._batches.get())

    def _run_batch(self, batch: _Batch) -> None:
        results: Sequence[Any] | Exception
        try:
            results = batch.workload.process([job.items[index] for job, index in batch.positions])
        except Exception as error:
            results = error
        loop = batch.positions[0][0].future.get_loop()
        if not loop.is_closed():
            loop.call_soon_threadsafe(self._finish_batch, batch, results)

    def _finish_batch(self, batch: _Batch, results: Sequence[Any] | Exception) -> None:
        self._add_usage(batch, -1)
        for result_index, (job, index) in enumerate(batch.positions):
            if job.future.done():
                continue
            if isinstance(results, Exception):
                job.future.set_exception(results)
                continue
            job.results[index] = results[result_index]
            job.finished_count += 1
            if job.finished_count == len(job.items):
                job.future.set_result(None)
        self._dispatch_batches()


def _get_virtual_time(entry: tuple[str, _KeyQueue]) -> float:
    return entry[1].virtual_time


def _dequeue_positions(jobs: deque[_Job]) -> list[tuple[_Job, int]]:
    """Remove up to a batch of the first job's workload from `jobs`. It never waits for more."""
    workload = jobs[0].workload
    positions: list[tuple[_Job, int]] = []
    while jobs and jobs[0].workload is workload and len(positions) < workload.batch_size:
        job = jobs[0]
        positions.append((job, job.started_count))
        job.started_count += 1
        if job.started_count == len(job.items):
            jobs.popleft()
    return positions
