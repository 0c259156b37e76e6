"""Running protocol codecs off the event loop, and resolving futures from other threads."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from demur_service.fair_executor import FairScheduler, KeyActivity, Workload

# Not the default executor, on which health checks and database calls depend. Codecs hold the GIL,
# so more threads would not help; a key may use one of the two.
_CODEC_SCHEDULER = FairScheduler("codec", 2, KeyActivity())
_CALL_WORKLOAD: Workload[Callable[[], Any], Any] = Workload(
    lambda calls: [call() for call in calls]
)


async def run_in_codec_thread[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Return `function(*arguments)`, computed in a thread on behalf of `current_requester`.

    Raises:
        ClientDisconnect: The connection has closed.
    """
    results = await _CODEC_SCHEDULER.map_items(_CALL_WORKLOAD, [lambda: function(*arguments)])
    result: Result = results[0]
    return result


async def run_in_codec_thread_if[*Arguments, Result](
    is_slow: bool, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Like `run_in_codec_thread` if `is_slow`; a fast call costs less than two thread switches."""
    return await run_in_codec_thread(function, *arguments) if is_slow else function(*arguments)


def resolve_futures_threadsafe[T](
    outcomes: Sequence[tuple[asyncio.Future[T], T | Exception]],
) -> None:
    """Set each future's result or exception from another thread, with one wake-up of the loop."""
    outcomes[0][0].get_loop().call_soon_threadsafe(_resolve_futures, outcomes)


def _resolve_futures[T](outcomes: Sequence[tuple[asyncio.Future[T], T | Exception]]) -> None:
    for future, outcome in outcomes:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
