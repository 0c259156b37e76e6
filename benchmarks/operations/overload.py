"""Load of ten times the capacity: the latency of 429s and of probes, and memory growth.

    python -m benchmarks.operations.overload [--seconds 60]

The worker runs on one core, and the clients on another. The load is open-loop at a fixed rate, and
each latency is measured from the time at which its request was scheduled.
"""

import asyncio
import itertools
import os
import resource
import tempfile
import time
from collections import defaultdict

import click
import numpy as np
import uvloop

from benchmarks.operations.harness import TILES, get_processes, read_private_memory_mib
from tests.support.server import Server

_PROBE_PATHS = ("/healthz", "/readyz", "/metrics")


class LoadGenerator:
    """Uses raw streams: no HTTP client sends thousands of requests per second from one core."""

    def __init__(self, server: Server) -> None:
        self.latencies_s: dict[str, list[float]] = defaultdict(list)
        self._port = server.http.base_url.port
        self._idle_connections: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._header_lines = f"Host: demur\r\nAuthorization: Bearer {server.admin_key}\r\n"
        head = f"POST /v1/predict HTTP/1.1\r\n{self._header_lines}"
        self._requests = itertools.cycle(
            f"{head}Content-Length: {len(tile)}\r\n\r\n".encode() + tile for _, tile in TILES
        )

    async def send_prediction(self, scheduled_at: float) -> None:
        streams = self._idle_connections.pop() if self._idle_connections else await self._connect()
        await self._send_request(streams, next(self._requests), "/v1/predict", scheduled_at)
        self._idle_connections.append(streams)

    async def send_probe(self, path: str) -> None:
        """Send the probe on a new connection, as an orchestrator does."""
        scheduled_at, streams = time.monotonic(), await self._connect()
        request = f"GET {path} HTTP/1.1\r\n{self._header_lines}\r\n".encode()
        await self._send_request(streams, request, path, scheduled_at)
        streams[1].close()

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection("127.0.0.1", self._port)

    async def _send_request(
        self, streams: tuple, request: bytes, path: str, scheduled_at: float
    ) -> None:
        reader, writer = streams
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        self.latencies_s[f"{path} {head[9:12].decode()}"].append(time.monotonic() - scheduled_at)


async def _measure_capacity(
    server: Server, duration_s: float = 5, connection_count: int = 32
) -> float:
    generator, started_at = LoadGenerator(server), time.monotonic()

    async def send_until_deadline() -> None:
        while time.monotonic() < started_at + duration_s:
            await generator.send_prediction(time.monotonic())

    await asyncio.gather(*(send_until_deadline() for _ in range(connection_count)))
    return len(generator.latencies_s["/v1/predict 200"]) / (time.monotonic() - started_at)


async def _measure_overload(server: Server, rate: float, duration_s: int) -> None:
    generator, started_at = LoadGenerator(server), time.monotonic()
    *_, worker = get_processes(server).values()
    memory_mib = [read_private_memory_mib(worker)]

    async def send_probes() -> None:
        for tick in range(1, 10 * duration_s + 1):
            await asyncio.sleep(started_at + tick / 10 - time.monotonic())
            await generator.send_probe(_PROBE_PATHS[tick % len(_PROBE_PATHS)])
            if tick % duration_s == 0:
                memory_mib.append(read_private_memory_mib(worker))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(send_probes())
        for index in range(round(rate * duration_s)):
            scheduled_at = started_at + index / rate
            while (remaining_s := scheduled_at - time.monotonic()) > 0:
                await asyncio.sleep(max(remaining_s, 0.001))
            tasks.create_task(generator.send_prediction(scheduled_at))
    for outcome, latencies_s in sorted(generator.latencies_s.items()):
        p50, p99, maximum = 1000 * np.percentile(latencies_s, [50, 99, 100])
        click.echo(
            f"{outcome:16} {len(latencies_s):7} ({len(latencies_s) / duration_s:5.0f} a second)  "
            f"p50 {p50:6.1f} ms  p99 {p99:6.1f} ms  max {maximum:6.1f} ms"
        )
    click.echo(f"The worker's MiB, in ten steps: {' '.join(f'{m:.1f}' for m in memory_mib)}")


@click.command(help=__doc__)
@click.option("--seconds", "duration_s", default=60, show_default=True)
@click.option("--factor", default=10.0, show_default=True)
def main(duration_s: int, factor: float) -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    server_cpu, client_cpu, *_ = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [server_cpu])
    with tempfile.TemporaryDirectory() as directory, Server(directory) as server:
        os.sched_setaffinity(0, [client_cpu])
        capacity = uvloop.run(_measure_capacity(server))
        click.echo(f"Capacity {capacity:.0f} a second; sending {factor * capacity:.0f} a second")
        uvloop.run(_measure_overload(server, factor * capacity, duration_s))


if __name__ == "__main__":
    main()
