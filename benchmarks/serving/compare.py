"""Requests per second of demur, with authentication, input checks and audit log, and of baselines.

    python -m benchmarks.serving.compare DATA [--scenario small-cnn-150] [--baseline mosec_torch]

DATA contains kather-2016/labelled.csv and its tiles. wrk must be installed, and shares the CPUs
with each server. Each baseline is measured in each of its configurations, and the fastest is kept.
The servers are then measured in interleaved rounds, and the median round of each is printed.

compare_gpu.py is the comparison on a GPU.

requirements.txt lists the baselines. BentoML's pins conflict with FastAPI's, so install it in a
separate environment and pass `--baseline bentoml_torch=PYTHON`.
"""

import json
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.engine_rate import measure_engine_rate
from benchmarks.serving import baselines
from benchmarks.serving.load import LoadResult, run_server
from benchmarks.serving.scenarios import CPU_SCENARIOS, Scenario, prepare_scenario

BASELINE_NAMES = [
    module.name for module in pkgutil.iter_modules(baselines.__path__) if module.name[0] != "_"
]
_WARM_UP_S = 1
_COLUMNS = ["scenario", "server", "req/s", "range", "fp32 ÷ this", "int8 ÷ this"]
_COLUMNS += ["p50 ms", "p99 ms", "1-connection p50 ms", "MiB", "ready s"]


@dataclass(frozen=True)
class ServerUnderTest:
    name: str
    command: Sequence[object]
    route: str


@dataclass(frozen=True)
class RoundResult:
    concurrent: LoadResult
    sequential: LoadResult
    memory_mib: float
    ready_s: float

    @property
    def rate(self) -> float:
        return self.concurrent.requests_per_s


@dataclass(frozen=True)
class Benchmark:
    scenario: Scenario
    connection_count: int
    duration_s: int

    def list_demur_servers(self) -> list[ServerUnderTest]:
        command = [Path(sys.executable).with_name("demur"), "serve", "--device=cpu", "--model"]
        return [
            ServerUnderTest(
                f"demur {model.config.precision}", [*command, model.directory], "/v1/predict"
            )
            for model in (self.scenario.model, self.scenario.int8_model)
        ]

    def tune_baseline(self, baseline: str) -> ServerUnderTest:
        """Return the fastest configuration of `baseline`, which is NAME or NAME=PYTHON."""
        name, _, python = baseline.partition("=")
        command = [python or sys.executable, "-m", baselines.__name__, name]
        metadata = json.loads(subprocess.check_output(command).splitlines()[-1])
        servers = [
            ServerUnderTest(
                f"{name} ({', '.join(f'{key} {value}' for key, value in config.items())})",
                [*command, self.scenario.model.directory, json.dumps(config)],
                metadata["route"],
            )
            for config in metadata["configs"]
        ]
        if len(servers) == 1:
            return servers[0]
        return max(servers, key=lambda server: self.measure_round(server).rate)

    def measure_round(self, server: ServerUnderTest) -> RoundResult:
        tile_list = self.scenario.tile_list
        with run_server(server.command, server.route, tile_list) as running:
            running.measure_load(tile_list, self.connection_count, _WARM_UP_S)
            result = RoundResult(
                concurrent=running.measure_load(tile_list, self.connection_count, self.duration_s),
                sequential=running.measure_load(tile_list, 1, max(1, self.duration_s // 4)),
                memory_mib=running.measure_memory_mib(),
                ready_s=running.ready_s,
            )
        click.echo(f"{server.name}: {result.rate:.1f} req/s", err=True)
        return result


def _print_row(*cells: object) -> None:
    click.echo(f"| {' | '.join(map(str, cells))} |")


def _compare_servers(
    scenario_name: str, benchmark: Benchmark, baseline_names: Sequence[str], round_count: int
) -> None:
    demur_servers = benchmark.list_demur_servers()
    servers = [*demur_servers, *map(benchmark.tune_baseline, baseline_names)]
    results_by_server: dict[str, list[RoundResult]] = {server.name: [] for server in servers}
    engine_rates = []
    for _ in range(round_count):
        engine_rates.append(measure_engine_rate(benchmark.scenario.model))
        for server in servers:
            results_by_server[server.name].append(benchmark.measure_round(server))
    demur_rates = [
        statistics.median_low(result.rate for result in results_by_server[server.name])
        for server in demur_servers
    ]

    def format_rates(rates: Sequence[float]) -> list[str]:
        rate = statistics.median_low(rates)
        ratios = [f"{demur_rate / rate:.2f}" for demur_rate in demur_rates]
        return [f"{rate:.0f}", f"{min(rates):.0f}–{max(rates):.0f}", *ratios]

    for server_name, results in results_by_server.items():
        measurements = [
            (
                result.concurrent.p50_ms,
                result.concurrent.p99_ms,
                result.sequential.p50_ms,
                result.memory_mib,
                result.ready_s,
            )
            for result in results
        ]
        medians = [f"{statistics.median(values):.1f}" for values in zip(*measurements, strict=True)]
        rate_cells = format_rates([result.rate for result in results])
        _print_row(scenario_name, server_name, *rate_cells, *medians)
    _print_row(scenario_name, "bare fp32 engine", *format_rates(engine_rates), *[""] * 5)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--scenario",
    "scenario_names",
    multiple=True,
    default=CPU_SCENARIOS,
    help="A scenario's name, or a model directory.",
)
@click.option(
    "--baseline",
    "baseline_names",
    multiple=True,
    default=["fastapi_torch"],
    help=f"One of {', '.join(BASELINE_NAMES)}.",
)
@click.option("--format", "formats", multiple=True, default=["png", "jpeg"])
@click.option("--connections", "connection_count", default=16, type=click.IntRange(1, 1000))
@click.option("--seconds", "duration_s", default=5, type=click.IntRange(1, 600))
@click.option("--rounds", "round_count", default=3, type=click.IntRange(1, 100))
def main(
    data_directory: Path,
    scenario_names: Sequence[str],
    baseline_names: Sequence[str],
    formats: Sequence[str],
    connection_count: int,
    duration_s: int,
    round_count: int,
) -> None:
    os.environ[baselines.DEVICE_VARIABLE] = "cpu"
    _print_row(*_COLUMNS)
    _print_row(*["---"] * len(_COLUMNS))
    for name in scenario_names:
        with tempfile.TemporaryDirectory() as directory:
            scenario = prepare_scenario(name, data_directory, list(formats), Path(directory))
            benchmark = Benchmark(scenario, connection_count, duration_s)
            _compare_servers(name, benchmark, baseline_names, round_count)


if __name__ == "__main__":
    main()
