"""Starting one server on loopback, and measuring it under load with wrk."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

API_KEY = "the-key-of-the-benchmark"
_START_TIMEOUT_S = 120


@dataclass(frozen=True)
class LoadResult:
    requests_per_s: float
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True)
class RunningServer:
    url: str
    pid: int
    ready_s: float

    def measure_load(self, tile_list: Path, connection_count: int, duration_s: int) -> LoadResult:
        script = Path(__file__).with_name("post_tiles.lua")
        options = [
            "-t1",
            f"-c{connection_count}",
            f"-d{duration_s}s",
            "--timeout=60s",
            f"-s{script}",
        ]
        output = subprocess.check_output(["wrk", *options, self.url, "--", tile_list, API_KEY])
        metrics = json.loads(output.splitlines()[-1])
        if failures := metrics.pop("failures"):
            raise RuntimeError(f"{failures} requests failed, so the measurement is invalid")
        self.post_image(read_first_tile(tile_list))  # Waits for wrk's unfinished requests.
        return LoadResult(**metrics)

    def post_image(self, image: bytes) -> dict[str, object]:
        headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "image/png"}
        response = httpx.post(self.url, content=image, headers=headers, timeout=60, trust_env=False)
        return dict(response.raise_for_status().json())

    def measure_memory_mib(self) -> float:
        """Return the total PSS of its processes, which counts a shared page once."""
        root = psutil.Process(self.pid)
        processes = [root, *root.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in processes) / 2**20


def read_first_tile(tile_list: Path) -> bytes:
    return Path(tile_list.read_text().partition("\n")[0]).read_bytes()


@contextmanager
def run_server(command: Sequence[object], route: str, tile_list: Path) -> Iterator[RunningServer]:
    """Start `command --port PORT`, wait until it answers an image, and stop it on exit."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("DEMUR_")
    }
    with tempfile.TemporaryDirectory() as home_directory, tempfile.TemporaryFile("w+") as output:
        started_at = time.monotonic()
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            env=environment | {"DEMUR_HOME": home_directory, "DEMUR_ADMIN_KEY": API_KEY},
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            url = f"http://127.0.0.1:{port}{route}"
            while not _is_ready(RunningServer(url, process.pid, 0), tile_list):
                if process.poll() is not None or time.monotonic() > started_at + _START_TIMEOUT_S:
                    output.seek(0)
                    raise RuntimeError(f"the server did not start:\n{output.read()}")
                time.sleep(0.1)
            yield RunningServer(url, process.pid, time.monotonic() - started_at)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_ready(server: RunningServer, tile_list: Path) -> bool:
    url = httpx.URL(server.url)
    with suppress(OSError, httpx.HTTPError):
        socket.create_connection((url.host, url.port)).close()  # Far cheaper than a new client.
        return bool(server.post_image(read_first_tile(tile_list)))
    return False
