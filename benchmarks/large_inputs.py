"""Seconds and peak memory of commands and routes, on a small input and on a very large one.

    python -m benchmarks.large_inputs DATA [--part tables|images|slides|audit]

Requires GNU time, and about 25 GB of temporary space for the audit part. Images are scored by a
32 px network, so that the overhead dominates. Slides are built from DATA's tiles and scored by the
bundled model.
"""

import os
import subprocess
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from benchmarks.interfaces.mosaic_slide import write_mosaic_slide
from demur_calibration.decision import decide
from demur_core.ids import generate_id
from demur_core.score import Score
from demur_service.monitoring.log_consumer import consume_audit_batch
from demur_service.schemas.decisions import DECISION_KIND, DecisionAuditRecord
from demur_service.settings import Settings
from demur_service.storage import audit_log as audit
from demur_service.storage.database import Database
from tests.support.certified import make_certified_model
from tests.support.models import make_tile_png, write_labelled_directory
from tests.support.score_tables import make_score_csv
from tests.support.server import DEMUR_EXECUTABLE, Server, build_environment

_APPEND_BATCH_SIZE = 10_000


def time_command(arguments: str, directory: Path) -> None:
    start_time = time.perf_counter()
    redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # getrusage would count the memory that the child inherits from this process at fork.
    command = ["time", "--format=%M", "--output=peak", DEMUR_EXECUTABLE, *arguments.split()]
    subprocess.run(
        command, cwd=directory, env=build_environment(home="home"), check=True, **redirects
    )
    seconds, peak_mib = (
        time.perf_counter() - start_time,
        int((directory / "peak").read_text()) / 1024,
    )
    click.echo(f"  {seconds:7.2f} s {peak_mib:5.0f} MiB  demur {arguments}")


def benchmark_tables(row_count: int, directory: Path) -> None:
    for seed, name in enumerate(("scores.csv", "fresh.csv")):
        (directory / name).write_bytes(make_score_csv(row_count, seed=seed))
    for arguments in (
        "--help",
        "calibrate --scores scores.csv --target fnr<=0.03 --target fpr<=0.03 --out c.json",
        "verify c.json --scores scores.csv",
        "evaluate c.json --scores fresh.csv",
        "report c.json --scores scores.csv --out report.html",
        "plan --scores scores.csv --target fnr<=0.03",
    ):
        time_command(arguments, directory)


def benchmark_images(image_count: int, directory: Path) -> None:
    make_certified_model(directory)
    write_labelled_directory(directory / "tiles", image_count)
    time_command("score --images tiles --model model --out scores.csv", directory)
    arguments = (
        "calibrate --images tiles --model model --unit image --target fnr<=0.05 --out c.json"
    )
    time_command(arguments, directory)


def benchmark_slides(data_directory: Path, side_px: int, directory: Path) -> None:
    write_mosaic_slide(directory / "a.svs", data_directory, side_px)
    time_command("slide a.svs --out map", directory)


def benchmark_audit_log(record_count: int, directory: Path) -> None:
    certified = make_certified_model(directory)
    with Server(directory, **certified.settings) as server:
        first_id = server.http.post("/v1/predict", content=make_tile_png(1)).json()["id"]
    _add_decisions(record_count, server.home, certified.certificate)
    start_time = time.perf_counter()
    with Server(directory, **certified.settings) as server:
        click.echo(
            f"  {time.perf_counter() - start_time:7.2f} s            demur serve, until ready"
        )
        for path, image in (
            ("/v1/predict", make_tile_png(1, 1)),
            (f"/v1/decisions/{first_id}", None),
            ("/v1/reviews", None),
            ("/v1/admin/guarantees", None),
            ("/v1/admin/watch/series", None),
            ("/v1/admin/watch/scores?unlabelled_as_wrong=true", None),
        ):
            response = server.http.request("POST" if image else "GET", path, content=image)
            seconds = response.raise_for_status().elapsed.total_seconds()
            click.echo(f"  {seconds:7.3f} s            {path}")
    for arguments in ("audit verify", "audit export", "backup create copy"):
        time_command(arguments, directory)


def _add_decisions(count: int, home: Path, certificate) -> None:
    """Append `count` unlabelled decisions to the audit log, 5% of them abstentions."""
    templates = [
        DecisionAuditRecord(
            response=decide(Score(1, confidence), certificate).model_copy(update={"id": "<id>"}),
            y_pred=1,
            image_sha256="<image>",
            group_hash=None,
            request_id="0" * 16,
        ).model_dump_json()
        for confidence in [0.6] + [0.99] * 19
    ]

    def make_entry(index: int) -> audit.AuditEntry:
        body = templates[index % len(templates)].replace("<id>", id := generate_id())
        return audit.AuditEntry(
            id, DECISION_KIND, "key", body.replace("<image>", os.urandom(32).hex())
        )

    with closing(Database.open(Settings(home=home))) as database:
        for _ in range(count // _APPEND_BATCH_SIZE):
            with database.transaction() as connection:
                audit.append_entries(connection, list(map(make_entry, range(_APPEND_BATCH_SIZE))))
            while not consume_audit_batch(database, lambda _: certificate):
                pass


SIZES = {
    "tables": (10_000, 1_000_000),
    "images": (1000, 100_000),
    "slides": (5000, 50_000),
    "audit": (100_000, 10_000_000),
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--part", "parts", multiple=True, default=list(SIZES), type=click.Choice(SIZES))
def main(data: Path, parts: tuple[str, ...]) -> None:
    benchmarks = {
        "tables": benchmark_tables,
        "images": benchmark_images,
        "slides": partial(benchmark_slides, data),
        "audit": benchmark_audit_log,
    }
    for part in parts:
        for size in SIZES[part]:
            click.echo(f"{part}: {size:,}")
            with tempfile.TemporaryDirectory() as directory:
                benchmarks[part](size, Path(directory))


if __name__ == "__main__":
    main()
