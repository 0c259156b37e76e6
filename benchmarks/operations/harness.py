"""Shared by the operations benchmarks: sample tiles, and measurements of a running service."""

import json
import statistics
from pathlib import Path

import psutil

from tests.support.server import Server

MIB = 2**20
TILES = [
    (path.parent.name, path.read_bytes())
    for path in sorted((Path(__file__).parents[2] / "samples").glob("*/*.jpg"))
]
"""Pairs of a true label and JPEG bytes."""


def get_processes(server: Server) -> dict[str, psutil.Process]:
    workers = {f"worker {pid}": psutil.Process(pid) for pid in server.worker_pids}
    return {"supervisor": psutil.Process(server.process.pid), **workers}


def read_private_memory_mib(process: psutil.Process) -> float:
    """Return the anonymous memory, which unlike RSS or PSS is independent of the page cache."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def read_logged_ids(server: Server) -> list[str]:
    """Verify the audit log, and return the ids of its decisions."""
    server.run_command("audit", "verify").check_returncode()
    lines = server.run_command("audit", "export", "--kind", "decision").stdout.splitlines()
    return [json.loads(line)["id"] for line in lines]


def format_durations(durations_s: list[float]) -> str:
    median, maximum = 1000 * statistics.median(durations_s), 1000 * max(durations_s)
    return f"median {median:.0f} ms, max {maximum:.0f} ms, n = {len(durations_s)}"
