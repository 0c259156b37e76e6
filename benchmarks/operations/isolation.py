"""One key's latency while another key floods the service, relative to its latency when idle.

    python -m benchmarks.operations.isolation [--seconds 20] [--workers 1] [--flood NAME]

The measured key sends one tile at a time. The flood runs in a process of its own, and each of its
connections sends again as soon as it has a response, ignoring Retry-After. The exit status is 1
if a p99 is over three times the idle p99.
"""

import asyncio
import io
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import click
import httpx
import numpy as np
import uvloop
from PIL import Image

from benchmarks.operations.harness import TILES
from tests.support.server import Server

_MAX_P99_RATIO = 3
_WARM_UP_S = 2
_MEAN_INTERVAL_S = 0.01
_LARGE_SIDE_PX = 5000
# The bundled model's field of view, so that an image which states this scale is really scored.
_LARGE_DPI = 25_400 * _LARGE_SIDE_PX / (150 * 0.495)


@dataclass(frozen=True)
class Flood:
    connection_count: int
    path: str
    build_body: Callable[[], dict]
    """Returns the body as keyword arguments of httpx.Request."""


def _encode_large_image(image_format: str, **options: object) -> dict:
    file = io.BytesIO()
    Image.new("RGB", (_LARGE_SIDE_PX,) * 2, (200, 120, 180)).save(file, image_format, **options)
    return {"content": file.getvalue()}


def _build_batch(image_count: int) -> dict:
    tiles = itertools.islice(itertools.cycle(TILES), image_count)
    return {"files": [("file", tile) for _, tile in tiles]}


def _encode_scored_image() -> dict:
    return _encode_large_image("PNG", dpi=(_LARGE_DPI,) * 2)


FLOODS = {
    "large-rejected": Flood(8, "/v1/predict", lambda: _encode_large_image("JPEG2000")),
    "large-scored": Flood(8, "/v1/predict", _encode_scored_image),
    "previews": Flood(8, "/v1/previews", _encode_scored_image),
    "small": Flood(64, "/v1/predict", lambda: {"content": TILES[0][1]}),
    "small-over-queue": Flood(400, "/v1/predict", lambda: {"content": TILES[0][1]}),
    "invalid": Flood(64, "/v1/feedback", lambda: {"json": {}}),
    "batches": Flood(8, "/v1/predict/batch", lambda: _build_batch(256)),
}


def _serialize_request(path: str, key: str, body: dict) -> bytes:
    headers = {"Authorization": f"Bearer {key}"}
    request = httpx.Request("POST", f"http://127.0.0.1{path}", headers=headers, **body)
    fields = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    return f"POST {path} HTTP/1.1\r\n{fields}\r\n".encode() + request.read()


async def _send_request(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes
) -> int:
    """Return the response's status. An HTTP client would cost more CPU than the service."""
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    return int(head[9:12])


def _run_flood(port: int, request: bytes, connection_count: int, deadline: float) -> Counter[int]:
    statuses: Counter[int] = Counter()

    async def send_until_deadline() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while True:
            statuses[await _send_request(reader, writer, request)] += 1

    async def run_connections() -> None:
        tasks = [asyncio.create_task(send_until_deadline()) for _ in range(connection_count)]
        failed, _ = await asyncio.wait(tasks, timeout=deadline - time.monotonic())
        for task in failed:
            task.result()

    uvloop.run(run_connections())
    return statuses


async def _measure_latencies_ms(port: int, key: str, duration_s: float) -> list[float]:
    """The latencies of the requests after the warm-up, all of which must succeed."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    requests = [_serialize_request("/v1/predict", key, {"content": tile}) for _, tile in TILES]
    start, rng, latencies_ms = time.monotonic() + _WARM_UP_S, random.Random(0), []
    while (sent_at := time.monotonic()) < start + duration_s:
        status = await _send_request(reader, writer, rng.choice(requests))
        if status != 200:
            raise click.ClickException(f"the measured key got status {status}")
        if sent_at >= start:
            latencies_ms.append(1000 * (time.monotonic() - sent_at))
        await asyncio.sleep(rng.expovariate(1 / _MEAN_INTERVAL_S))
    writer.close()
    return latencies_ms


def _create_key(server: Server, name: str) -> str:
    return server.http.post("/v1/admin/keys", json={"name": name}).raise_for_status().json()["key"]


@click.command(help=__doc__)
@click.option("--seconds", "duration_s", default=20.0, show_default=True)
@click.option("--workers", "worker_count", default=1, show_default=True)
@click.option("--flood", "flood_names", type=click.Choice(list(FLOODS)), multiple=True)
def main(duration_s: float, worker_count: int, flood_names: tuple[str, ...]) -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(directory, workers=worker_count) as server,
    ):
        port = server.http.base_url.port
        measured_key, flood_key = _create_key(server, "measured"), _create_key(server, "flood")

        def measure_percentiles_ms() -> list[float]:
            latencies_ms = uvloop.run(_measure_latencies_ms(port, measured_key, duration_s))
            return list(np.percentile(latencies_ms, [50, 99]))

        idle_p50_ms, idle_p99_ms = measure_percentiles_ms()
        click.echo(f"{'idle':17} p50 {idle_p50_ms:7.1f} ms  p99 {idle_p99_ms:7.1f} ms")
        ratios = []
        for name in flood_names or FLOODS:
            flood = FLOODS[name]
            request = _serialize_request(flood.path, flood_key, flood.build_body())
            deadline = time.monotonic() + _WARM_UP_S + duration_s + 0.2
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                statuses = pool.submit(_run_flood, port, request, flood.connection_count, deadline)
                p50_ms, p99_ms = measure_percentiles_ms()
            ratios.append(p99_ms / idle_p99_ms)
            click.echo(
                f"{name:17} p50 {p50_ms:7.1f} ms  p99 {p99_ms:7.1f} ms  {ratios[-1]:5.1f} × idle  "
                f"flood's responses by status: {dict(statuses.result())}"
            )
        click.echo(f"Peak memory of a worker: {server.get_peak_memory_mib():.0f} MiB")
    sys.exit(int(max(ratios) > _MAX_P99_RATIO))


if __name__ == "__main__":
    main()
