"""Throughput of each bulk interface in images/s, and as a fraction of the bare engine's.

    python -m benchmarks.interfaces.rates DATA [--row small-cnn-150]

The engine is timed before and after each interface, and the median round is printed. Start-up time
and tiles that an input check rejects are excluded.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import httpx

from benchmarks.engine_rate import measure_engine_rate
from benchmarks.interfaces.mosaic_slide import write_mosaic_slide
from benchmarks.serving.scenarios import CPU_SCENARIOS, Scenario, prepare_scenario
from demur_calibration.certificate import Certificate
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.file_scorer import FileScorer
from demur_scoring.scorer import Scorer
from demur_service.pipelines.slide import predict_slide
from tests.support.server import Server

_DURATION_S = 3
_BATCH_SIZE = 64


def measure_interfaces(
    scenario: Scenario, data_directory: Path, directory: Path, round_count: int
) -> list[str]:
    model, cpu_count = scenario.model, get_available_cpu_count()
    engine_rate = measure_engine_rate(model, duration_s=1)
    image_count = max(2 * cpu_count * _BATCH_SIZE, int(_DURATION_S * engine_rate))
    tile_paths = list(map(Path, scenario.tile_list.read_text().splitlines()))
    paths = [tile_paths[index % len(tile_paths)] for index in range(image_count)]
    slide_path, side_px = directory / "a.svs", int(image_count**0.5) * model.preprocessing.size_px
    write_mosaic_slide(slide_path, data_directory, side_px)
    certificate = Certificate.load(model.directory / "certificate.json")
    file_scorer, scorer = FileScorer(model, "cpu"), Scorer(model, "cpu", cpu_count)

    def score_files() -> int:
        return len(file_scorer.score_files(paths))

    def score_slide() -> int:
        result = predict_slide(slide_path, scorer, certificate, "default")
        result.save(Path(tempfile.mkdtemp(dir=directory)))
        return result.tiles["confidence"].count()

    def measure_throughput(workload: Callable[[], int]) -> str:
        rounds, rate_before = [], measure_engine_rate(model, duration_s=1)
        for _ in range(round_count):
            start_time = time.perf_counter()
            rate = workload() / (time.perf_counter() - start_time)
            rate_after = measure_engine_rate(model, duration_s=1)
            rounds.append((2 * rate / (rate_before + rate_after), rate))
            rate_before = rate_after
        fraction, rate = statistics.median_low(rounds)
        return f"{rate:.0f} ({fraction:.0%})"

    with Server(directory, model=model.directory, workers=None) as server:
        post_batches = _make_batch_workload(server, paths[:_BATCH_SIZE], image_count // _BATCH_SIZE)
        return list(map(measure_throughput, [score_files, score_slide, post_batches]))


def _make_batch_workload(
    server: Server, paths: Sequence[Path], request_count: int
) -> Callable[[], int]:
    """Two clients per CPU. The body is encoded once, since they share the server's CPUs."""
    form = httpx.Request("POST", "/", files=[("file", path.read_bytes()) for path in paths])
    request = {"content": form.read(), "headers": {"Content-Type": form.headers["Content-Type"]}}

    def post_batch(_: int) -> int:
        server.http.post("/v1/predict/batch", **request).raise_for_status()
        return len(paths)

    def post_batches() -> int:
        with ThreadPoolExecutor(2 * get_available_cpu_count()) as pool:
            return sum(pool.map(post_batch, range(request_count)))

    return post_batches


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--row", "names", multiple=True, default=CPU_SCENARIOS)
@click.option("--format", "formats", multiple=True, default=["png", "jpeg"], show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(data: Path, names: Sequence[str], formats: Sequence[str], rounds: int) -> None:
    click.echo("| row | demur score | demur slide | batch route |")
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            scenario = prepare_scenario(name, data, list(formats), Path(directory))
            cells = measure_interfaces(scenario, data, Path(directory), rounds)
            click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
