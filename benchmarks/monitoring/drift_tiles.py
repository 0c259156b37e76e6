"""The drift test of the bundled certificate on real tiles, in the orders most likely to fire it.

python -m benchmarks.monitoring.drift_tiles KATHER_DIRECTORY

The directory holds tiles.csv, with the columns path, label, tissue and slide. Each stream draws
100,000 tiles with replacement from those that the model was not trained on.
"""

from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import polars as pl

from demur_calibration.certificate import Certificate
from demur_calibration.monitoring.drift_test import RUN_IMAGE_COUNT, DriftTest, Observation
from demur_scoring.file_scorer import FileScorer
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE, Model

_SLIDE_TILE_COUNT = 1000


def iter_streams(tiles: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield each stream's name and rows. Only a grouped stream has the column `group`."""

    def draw_tiles(pool: pl.DataFrame) -> pl.DataFrame:
        return pool.sample(RUN_IMAGE_COUNT, with_replacement=True, shuffle=True, seed=0)

    population = tiles.drop_nulls("label")
    stream = draw_tiles(population)
    yield "Random order", stream
    for label in population["label"].unique().sort():
        yield f"Only {label}", draw_tiles(population.filter(label=label))
    yield "Sorted by tissue", stream.sort("tissue", maintain_order=True)
    yield "Sorted by slide, without `group`", stream.sort("slide", maintain_order=True)
    cells = population.sort("slide", "tissue")
    repeated = pl.concat([cells] * (RUN_IMAGE_COUNT // cells.height + 1)).head(RUN_IMAGE_COUNT)
    yield "Each slide's own tiles by tissue, without `group`", repeated
    groups = pl.int_range(pl.len()).over("slide") // _SLIDE_TILE_COUNT
    grouped = stream.with_columns(group=pl.format("{}-{}", groups, "slide"))
    yield "Slides sorted by tissue, with `group`", grouped.sort("group", "tissue")
    yield "Only glass", draw_tiles(tiles.filter(tissue="empty"))


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
def main(directory: Path) -> None:
    model = Model.load(BUNDLED_MODEL_DIRECTORY)
    certificate = Certificate.load(BUNDLED_MODEL_DIRECTORY / CERTIFICATE_FILE)
    assert certificate.data.drift_reference
    assert model.training_hashes
    tiles = pl.read_csv(directory / "tiles.csv").with_row_index()
    scorer = FileScorer(model, "cpu", certificate.ood_check)
    scores = scorer.score_files([directory / path for path in tiles["path"]])
    tiles = tiles.filter(np.array([s.image_hash not in model.training_hashes for s in scores]))
    click.echo("| Stream | Fired | Largest evidence (1 fires) |\n| --- | --- | --- |")
    for name, stream in iter_streams(tiles):
        test, has_fired, max_evidence = DriftTest(certificate.data.drift_reference), False, 0.0
        for row in stream.iter_rows(named=True):
            has_fired |= test.observe(Observation(scores[row["index"]], row.get("group")))
            max_evidence = max(max_evidence, test.evidence)
        click.echo(f"| {name} | {'Yes' if has_fired else 'No'} | {max_evidence:.2f} |")


if __name__ == "__main__":
    main()
