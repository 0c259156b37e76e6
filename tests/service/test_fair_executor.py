"""Order, limits and cancellation. Each batch blocks until the test releases it."""

import asyncio
import threading
from collections import defaultdict

import pytest
from starlette.requests import ClientDisconnect

from demur_service.fair_executor import (
    FairScheduler,
    KeyActivity,
    Requester,
    Workload,
    current_requester,
)

MILLION = 1_000_000


class Harness:
    """An item is a name, whose first letter is its key."""

    def __init__(self, max_threads):
        self.scheduler = FairScheduler("test", max_threads, KeyActivity())
        self.disconnected = defaultdict(asyncio.get_running_loop().create_future)
        self._loop = asyncio.get_running_loop()
        self._started = asyncio.Queue()
        self._release_events = {}
        self._tasks = []

    def process(self, names):
        release_event = self._release_events[names[0]] = threading.Event()
        self._loop.call_soon_threadsafe(self._started.put_nowait, " ".join(names))
        release_event.wait()
        if "fails" in names[0]:
            raise ValueError(names[0])
        return [name.upper() for name in names]

    async def submit_items(self, workload, *names):
        current_requester.set(Requester(names[0][0], self.disconnected[names[0]]))
        self._tasks.append(asyncio.create_task(self.scheduler.map_items(workload, names)))
        await asyncio.sleep(0)
        return self._tasks[-1]

    async def wait_for_starts(self, count=1):
        return sorted([await asyncio.wait_for(self._started.get(), 30) for _ in range(count)])

    def release(self, name):
        self._release_events[name].set()

    async def run_in_sequence(self, batch_count):
        order = []
        for _ in range(batch_count):
            order += await self.wait_for_starts()
            self.release(order[-1].split()[0])
        return order


def run_with_harness(max_threads):
    def decorate(test):
        async def run_test():
            await test(Harness(max_threads))

        return lambda: asyncio.run(run_test())

    return decorate


@run_with_harness(max_threads=1)
async def test_keys_alternate_and_each_keeps_its_order(harness):
    workload = Workload(harness.process)
    flood = await harness.submit_items(workload, "a1", "a2", "a3", "a4")
    await harness.submit_items(workload, "b1")
    last = await harness.submit_items(workload, "b2")
    assert await harness.run_in_sequence(6) == ["a1", "b1", "a2", "b2", "a3", "a4"]
    assert (await flood, await last) == (["A1", "A2", "A3", "A4"], ["B2"])


@run_with_harness(max_threads=1)
async def test_single_item_starts_at_once_and_queued_items_are_batched(harness):
    workload = Workload(harness.process, batch_size=4)
    tasks = [await harness.submit_items(workload, f"a{index}") for index in range(7)]
    assert await harness.run_in_sequence(3) == ["a0", "a1 a2 a3 a4", "a5 a6"]
    assert await asyncio.gather(*tasks) == [[f"A{index}"] for index in range(7)]


@run_with_harness(max_threads=1)
async def test_keys_get_equal_pixels(harness):
    def build_workload(pixel_count):
        return Workload(harness.process, get_pixel_count=lambda _: pixel_count)

    await harness.submit_items(build_workload(7 * MILLION), "a1", "a2")
    await harness.submit_items(build_workload(2 * MILLION), "b1", "b2", "b3", "b4", "b5")
    assert await harness.run_in_sequence(7) == ["a1", "b1", "b2", "b3", "b4", "a2", "b5"]


@run_with_harness(max_threads=3)
async def test_flooding_key_leaves_a_thread_free_and_then_releases_its_second_thread(harness):
    workload = Workload(harness.process, max_threads_per_key=2)
    await harness.submit_items(workload, "a1", "a2", "a3")
    assert await harness.wait_for_starts(2) == ["a1", "a2"]
    other = await harness.submit_items(workload, "b1")
    assert await harness.run_in_sequence(1) == ["b1"]
    await other
    harness.release("a1")
    await harness.submit_items(workload, "b2", "b3")
    assert await harness.run_in_sequence(2) == ["b2", "b3"]
    harness.release("a2")
    assert await harness.run_in_sequence(1) == ["a3"]


@run_with_harness(max_threads=8)
async def test_pixel_budget_holds_and_starves_no_large_image(harness):
    def build_workload(pixel_count):
        return Workload(harness.process, 1, 8, lambda _: pixel_count)

    await harness.submit_items(
        build_workload(15 * MILLION), "a1", "a2"
    )  # a2 is over its key's budget.
    await harness.submit_items(build_workload(25 * MILLION), "b1")  # Over the worker's budget.
    await harness.submit_items(build_workload(11 * MILLION), "c1")  # Fits, but would delay b1.
    small = await harness.submit_items(Workload(harness.process), "d1")
    assert await harness.wait_for_starts(2) == ["a1", "d1"]
    harness.release("d1")
    await small
    harness.release("a1")
    assert await harness.run_in_sequence(1) == ["b1"]
    assert sorted(await harness.run_in_sequence(2)) == ["a2", "c1"]


@run_with_harness(max_threads=1)
async def test_disconnection_drops_items_that_have_not_started(harness):
    workload = Workload(harness.process)
    running, queued = (
        await harness.submit_items(workload, "a1", "a2"),
        await harness.submit_items(workload, "a3"),
    )
    unaffected = await harness.submit_items(workload, "a4")
    for name, task in [("a1", running), ("a3", queued)]:
        harness.disconnected[name].set_result(None)
        with pytest.raises(ClientDisconnect):
            await task
    with pytest.raises(ClientDisconnect):
        await (await harness.submit_items(workload, "a3"))
    assert await harness.run_in_sequence(2) == ["a1", "a4"]
    assert await unaffected == ["A4"]


@run_with_harness(max_threads=1)
async def test_exception_fails_only_its_own_job(harness):
    workload = Workload(harness.process)
    failing, following = (
        await harness.submit_items(workload, "a-fails"),
        await harness.submit_items(workload, "a2"),
    )
    await harness.run_in_sequence(2)
    with pytest.raises(ValueError, match="a-fails"):
        await failing
    assert await following == ["A2"]
