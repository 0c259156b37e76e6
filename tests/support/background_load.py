"""Clients that send predictions continuously while a test changes or disrupts the service."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from tests.support.models import make_tile_png
from tests.support.server import make_auth_headers, wait_until


@dataclass
class BackgroundLoad:
    decisions: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    def wait_for_decisions(self, count=30):
        expected_count = len(self.decisions) + count
        wait_until(lambda: len(self.decisions) >= expected_count, description="decisions")


@contextmanager
def run_background_load(url, key, client_count=4):
    load, stop_event = BackgroundLoad(), threading.Event()

    def send_requests(image):
        with httpx.Client(
            base_url=url, headers=make_auth_headers(key), timeout=60, trust_env=False
        ) as http:
            while not stop_event.is_set():
                try:
                    response = http.post("/v1/predict", content=image)
                    load.decisions.append(response.raise_for_status().json())
                except httpx.HTTPError as error:
                    load.failures.append(error)
                    stop_event.wait(0.05)

    threads = [
        threading.Thread(target=send_requests, args=(make_tile_png(1, seed),))
        for seed in range(client_count)
    ]
    for thread in threads:
        thread.start()
    try:
        load.wait_for_decisions()
        yield load
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
