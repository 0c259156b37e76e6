"""ThrottleMiddleware, on a stopped clock that records each delay instead of sleeping."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from demur_core.errors import QueueFullError
from demur_service.api import middleware
from demur_service.api.route_options import RouteOptions
from demur_service.api.route_table import RouteSpec
from demur_service.inference.batcher import ScoringQueue
from demur_service.shared_state import SharedWorkerState


class Harness:
    def __init__(self):
        self.now_s = 100.0
        self.events = []
        self.shared_state = SharedWorkerState(2)
        self.queue = ScoringQueue(1, self.shared_state)
        runtime = SimpleNamespace(scoring_queue=self.queue)
        self.app = middleware.ThrottleMiddleware(self.handle_request, runtime)

    async def handle_request(self, scope, _receive, _send):
        self.events.append("handled")
        if scope["is_rejected"]:
            raise QueueFullError("images")

    async def record_sleep(self, delay_s):
        self.events.append(round(1000 * delay_s))

    def send_requests(self, count, key_id="flood", body="json", is_rejected=False):
        """Return the events of these requests: `handled`, or a delay in milliseconds."""
        key = key_id and SimpleNamespace(id=key_id)
        state = {"key": key, "route": RouteSpec("/", RouteOptions(body=body))}

        async def send_all():
            for _ in range(count):
                with pytest.raises(QueueFullError) if is_rejected else contextlib.nullcontext():
                    await self.app({"state": state, "is_rejected": is_rejected}, None, None)

        self.events = []
        asyncio.run(send_all())
        return self.events


@pytest.fixture
def harness(monkeypatch):
    harness = Harness()
    monkeypatch.setattr(middleware, "time", SimpleNamespace(monotonic=lambda: harness.now_s))
    monkeypatch.setattr(middleware, "asyncio", SimpleNamespace(sleep=harness.record_sleep))
    return harness


def test_key_is_not_delayed_unless_another_key_sends_images(harness):
    harness.queue.activity.record_key("flood")
    assert harness.send_requests(3) == ["handled"] * 3
    assert harness.send_requests(3, body="image", is_rejected=True) == ["handled"] * 3


def test_requests_without_images_are_spaced_for_each_key(harness):
    harness.queue.activity.record_key("other")
    assert harness.send_requests(3) == ["handled", 4, "handled", 8, "handled"]
    assert harness.send_requests(1, key_id="third") == ["handled"]
    assert harness.send_requests(2, key_id=None) == ["handled"] * 2
    harness.now_s += 1
    assert harness.send_requests(1) == ["handled"]


@pytest.mark.parametrize("body", ["image", "batch"])
def test_image_requests_are_delayed_only_after_rejection(harness, body):
    harness.queue.activity.record_key("other")
    assert harness.send_requests(3, body=body) == ["handled"] * 3
    events = harness.send_requests(3, body=body, is_rejected=True)
    assert events == ["handled", "handled", 4, "handled", 8]


def test_key_is_delayed_while_another_key_uses_another_worker(harness):
    other_worker = ScoringQueue(1, harness.shared_state)
    other_worker.activity.record_key("flood")
    assert harness.send_requests(2) == ["handled"] * 2
    other_worker.activity.record_key("other")
    harness.queue.activity.record_key("flood")
    assert harness.send_requests(2) == ["handled", 4, "handled"]


def test_delay_is_capped_at_two_seconds(harness):
    harness.queue.activity.record_key("other")
    delays_ms = [event for event in harness.send_requests(600) if event != "handled"]
    assert max(delays_ms) == delays_ms[-1] == 2000
