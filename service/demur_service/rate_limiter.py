"""Per-key rate limits, by the generic cell rate algorithm, shared between a replica's workers."""

import math
import time

from demur_core.errors import TooManyRequestsError
from demur_service.schemas.api_keys import ApiKey
from demur_service.shared_state import SharedWorkerState

_MINUTE_NS = 60 * 10**9


class RateLimiter:
    """A request, or each image of a batch, costs one token. A key may burst a minute's tokens."""

    def __init__(self, shared_state: SharedWorkerState) -> None:
        self._arrival_times_ns = shared_state.theoretical_arrival_times_ns

    def consume_request(self, key: ApiKey) -> None:
        """Take one token, or raise TooManyRequestsError."""
        if key.rate_per_minute and (wait_ns := self._compute_wait_ns(key, 1)) > 0:
            detail = f"This key is limited to {key.rate_per_minute} requests a minute."
            raise TooManyRequestsError(
                detail, code="rate_limited", retry_after_s=math.ceil(wait_ns / 1e9)
            )
        self._take_tokens(key, 1)

    def consume_batch(self, key: ApiKey, image_count: int) -> None:
        """Take the `image_count - 1` further tokens of a batch, or raise TooManyRequestsError.

        A rejected batch takes no further token. Its Retry-After is when the batch, or the largest
        that the key may send, would be accepted.
        """
        rate = key.rate_per_minute
        if rate and (image_count > rate or self._compute_wait_ns(key, image_count - 1) > 0):
            retry_after_s = math.ceil(self._compute_wait_ns(key, min(image_count, rate)) / 1e9)
            detail = f"This key is limited to {rate} images a minute; the batch has {image_count}."
            code = "rate_limited"
            if image_count > rate:
                code, detail = "batch_exceeds_rate_limit", f"{detail} Send smaller batches."
            raise TooManyRequestsError(detail, code=code, retry_after_s=max(1, retry_after_s))
        self._take_tokens(key, image_count - 1)

    def _compute_wait_ns(self, key: ApiKey, token_count: int) -> int:
        backlog_ns = max(0, self._arrival_times_ns[self._get_slot(key)] - time.monotonic_ns())
        return backlog_ns + token_count * _get_interval_ns(key) - _MINUTE_NS

    def _take_tokens(self, key: ApiKey, token_count: int) -> None:
        if key.rate_per_minute:
            slot = self._get_slot(key)
            start_ns = max(self._arrival_times_ns[slot], time.monotonic_ns())
            self._arrival_times_ns[slot] = start_ns + token_count * _get_interval_ns(key)

    def _get_slot(self, key: ApiKey) -> int:
        return key.number % len(self._arrival_times_ns)


def _get_interval_ns(key: ApiKey) -> int:
    assert key.rate_per_minute
    return _MINUTE_NS // key.rate_per_minute
