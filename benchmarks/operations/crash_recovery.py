"""SIGKILL of a worker and of the whole service under load: recovery time and lost decisions.

python -m benchmarks.operations.crash_recovery [--rounds 5]
"""

import os
import random
import signal
import tempfile
import time

import click
import httpx

from benchmarks.operations.harness import format_durations, read_logged_ids
from tests.support.background_load import run_background_load
from tests.support.postgres import Postgres
from tests.support.server import Server, wait_until


def _measure_recovery(backend_name: str, database_url: str | None, round_count: int) -> None:
    decision_ids, worker_restart_times_s, service_start_times_s = set(), [], []
    with tempfile.TemporaryDirectory() as directory:
        server = Server(directory, workers=2, database_url=database_url)
        for _ in range(round_count):
            started_at = time.monotonic()
            with server:
                service_start_times_s.append(time.monotonic() - started_at)
                with run_background_load(server.url, server.admin_key, client_count=16) as load:
                    time.sleep(random.uniform(1, 1.5))
                    worker_restart_times_s.append(_measure_worker_restart_s(server))
                    time.sleep(random.uniform(0.2, 0.7))
                    server.kill()
            decision_ids |= {decision["id"] for decision in load.decisions}
        lost_ids = decision_ids - set(read_logged_ids(server))
    click.echo(
        f"{backend_name}: {len(decision_ids)} decisions, {len(lost_ids)} of them not in the log"
    )
    click.echo(f"  A new worker runs after: {format_durations(worker_restart_times_s)}")
    click.echo(f"  A restart takes: {format_durations(service_start_times_s[1:])}")


def _measure_worker_restart_s(server: Server) -> float:
    started_at = time.monotonic()
    os.kill(random.choice(server.worker_pids), signal.SIGKILL)

    def has_restarted() -> bool:
        try:
            return "demur_worker_starts_total 3.0" in server.http.get("/metrics").text
        except httpx.TransportError:  # This connection belonged to the killed worker.
            return False

    wait_until(has_restarted)
    return time.monotonic() - started_at


@click.command(help=__doc__)
@click.option("--rounds", "round_count", default=5, show_default=True)
def main(round_count: int) -> None:
    _measure_recovery("SQLite", None, round_count)
    with Postgres() as postgres:
        _measure_recovery("PostgreSQL", postgres.create_schema_url(), round_count)


if __name__ == "__main__":
    main()
