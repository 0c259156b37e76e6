"""Soak test: the memory of each process during a long run of valid and invalid requests.

python -m benchmarks.operations.soak [--minutes 30] [--rate 15]
"""

import statistics
import tempfile
import time

import click

from benchmarks.operations.harness import get_processes, read_logged_ids, read_private_memory_mib
from benchmarks.operations.request_mix import RequestGenerator
from tests.support.server import Server

_SAMPLE_COUNT = 30


@click.command(help=__doc__)
@click.option("--minutes", default=30.0, show_default=True)
@click.option("--rate", default=15.0, show_default=True, help="Maximum scenarios per second.")
def main(minutes: float, rate: float) -> None:
    with tempfile.TemporaryDirectory() as directory, Server(directory, workers=2) as server:
        generator, server_processes = RequestGenerator(server), get_processes(server)
        click.echo(
            f"minute, scenarios, then MiB/open files/threads of: {', '.join(server_processes)}"
        )
        started_at, scenario_count, samples = time.monotonic(), 0, []
        for sample_index in range(1, _SAMPLE_COUNT + 1):
            minute = minutes * sample_index / _SAMPLE_COUNT
            while time.monotonic() < started_at + 60 * minute:
                generator.run_random_scenario()
                scenario_count += 1
                time.sleep(max(0, started_at + scenario_count / rate - time.monotonic()))
            samples.append(
                (scenario_count, *map(read_private_memory_mib, server_processes.values()))
            )
            cells = (
                f"{read_private_memory_mib(process):8.1f}/{process.num_fds()}/{process.num_threads()}"
                for process in server_processes.values()
            )
            click.echo(f"{minute:5.1f} {scenario_count:8} {' '.join(cells)}")

        counts, *memories = zip(*samples[_SAMPLE_COUNT // 2 :], strict=True)
        for name, memory in zip(server_processes, memories, strict=True):
            slope = 10_000 * statistics.linear_regression(counts, memory).slope
            click.echo(f"{name}, second half: {slope:+.2f} MiB for each 10,000 scenarios")
        click.echo(
            f"{generator.decision_count} decisions, {len(read_logged_ids(server))} in the log"
        )
        click.echo(f"{server.output.count('Traceback')} tracebacks")


if __name__ == "__main__":
    main()
