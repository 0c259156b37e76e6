"""Requests per second of demur in fp16 on a GPU, of a tuned mosec, and of the bare network.

    python -m benchmarks.serving.compare_gpu DATA [--scenario resnet50-224 ...]

demur has authentication, input checks and the audit log on; mosec has none. wrk shares the CPUs
with each server. Each result is the median round, and mosec's is from its fastest configuration.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.serving import baselines
from benchmarks.serving.baselines import mosec_cuda_graphs
from benchmarks.serving.baselines._cuda_graphs import BATCH_SIZES, GraphedNetwork
from benchmarks.serving.load import LoadResult, run_server
from benchmarks.serving.scenarios import GPU_SCENARIOS, prepare_fp16_scenario
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.file_scorer import FileScorer
from demur_scoring.model.artifact import Model

CONNECTION_COUNTS = (16, 512)
_FILE_COUNT = 20_000


def measure_server(
    command: Sequence[object], route: str, tile_list: Path, duration_s: int, round_count: int
) -> dict[int, LoadResult]:
    """Return the median round at each number of connections."""
    medians = {}
    with run_server(command, route, tile_list) as server:
        server.measure_load(tile_list, max(CONNECTION_COUNTS), 1)
        for count in CONNECTION_COUNTS:
            results = [
                server.measure_load(tile_list, count, duration_s) for _ in range(round_count)
            ]
            results.sort(key=lambda load: load.requests_per_s)
            medians[count] = results[(round_count - 1) // 2]
            rates = [round(load.requests_per_s) for load in results]
            click.echo(f"{command[-1]}, {count} connections: {rates}", err=True)
    return medians


def measure_file_rate(model: Model, tile_list: Path, device: str) -> float:
    """Return the images per second of `demur score`'s scorer, from its first result to its last."""
    tiles = [Path(line) for line in tile_list.read_text().splitlines()]
    progress: list[tuple[int, float]] = []
    FileScorer(model, device).score_files(
        tiles * (_FILE_COUNT // len(tiles)),
        lambda scored_count, _: progress.append((scored_count, time.perf_counter())),
    )
    (first_count, started_at), (last_count, finished_at) = progress[0], progress[-1]
    return (last_count - first_count) / (finished_at - started_at)


def measure_scenario(
    model: Model, tile_list: Path, duration_s: int, round_count: int
) -> dict[str, dict[int, LoadResult]]:
    """Return the results of demur, and of mosec's fastest configuration, by connection count."""
    demur_command = [Path(sys.executable).with_name("demur"), "serve", "--device=cuda", "--model"]
    options = (tile_list, duration_s, round_count)
    demur = measure_server([*demur_command, model.directory], "/v1/predict", *options)
    mosec_command = [sys.executable, "-m", baselines.__name__, "mosec_cuda_graphs", model.directory]
    results_by_config = [
        measure_server([*mosec_command, json.dumps(config)], mosec_cuda_graphs.ROUTE, *options)
        for config in mosec_cuda_graphs.list_configs(get_available_cpu_count())
    ]
    mosec = {
        count: max(
            (results[count] for results in results_by_config), key=lambda load: load.requests_per_s
        )
        for count in CONNECTION_COUNTS
    }
    return {"demur": demur, "mosec": mosec}


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--scenario",
    "scenario_names",
    multiple=True,
    default=GPU_SCENARIOS,
    type=click.Choice(GPU_SCENARIOS),
)
@click.option("--seconds", "duration_s", default=2, type=click.IntRange(1, 600))
@click.option("--rounds", "round_count", default=3, type=click.IntRange(1, 100))
def main(
    data_directory: Path, scenario_names: Sequence[str], duration_s: int, round_count: int
) -> None:
    os.environ[baselines.DEVICE_VARIABLE] = "cuda"
    for name in scenario_names:
        with tempfile.TemporaryDirectory() as directory:
            model, tile_list = prepare_fp16_scenario(name, data_directory, Path(directory))
            bare_rate = GraphedNetwork(model, "cuda", BATCH_SIZES[-1]).measure_rate()
            click.echo(f"{name}, bare fp16 network: {bare_rate:.0f}/s")
            click.echo(f"{name}, files: {measure_file_rate(model, tile_list, 'cuda'):.0f}/s")
            results_by_server = measure_scenario(model, tile_list, duration_s, round_count)
            for server, results in results_by_server.items():
                for count, load in results.items():
                    click.echo(
                        f"{name}, {server}, {count} connections: {load.requests_per_s:.0f}/s, "
                        f"p50 {load.p50_ms:.1f} ms, p99 {load.p99_ms:.1f} ms"
                    )


if __name__ == "__main__":
    main()
