"""Draws a site sample from unlabelled images or scores."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from demur_calibration.dataset import SUBDIRECTORY_COLUMN
from demur_calibration.site_design import SiteDesign
from demur_calibration.site_sample import SiteSample, draw_units, set_column
from demur_calibration.tables.column_mapping import STANDARD_MAPPING, ColumnMapping
from demur_calibration.tables.column_text import normalize_column_name
from demur_calibration.tables.image_manifest import (
    LabelledImages,
    ProgressCallback,
    iter_image_paths,
)
from demur_calibration.tables.readers import read_table
from demur_calibration.tables.score_table import ScoreTable, read_score_cells
from demur_calibration.tables.table import Table
from demur_core.errors import BadInput

if TYPE_CHECKING:
    from demur_scoring.file_scorer import FileScorer


def sample_score_table(
    path: Path,
    design: SiteDesign,
    labels: tuple[str, str] | None,
    id_column: str | None,
    columns: ColumnMapping = STANDARD_MAPPING,
) -> SiteSample:
    """Draw from the score table at `path`. A `y_true` column is ignored.

    Args:
        labels: The class names, if `y_pred` uses names.
        id_column: Helps to find the header, as `id` and `path` do.
        columns: The table's own names of the score columns.

    Raises:
        BadInput: The table is invalid, or does not fit `design`.
    """
    id_columns = dict.fromkeys(["id", "path", normalize_column_name(id_column or "id")])
    cells = columns.rename_columns(read_score_cells(path, columns, id_columns), labels)
    source = draw_units(cells, design)
    source = set_column(source, "y_true", pl.lit(labels[0] if labels else "0"))
    return SiteSample.from_scores(design, ScoreTable.from_table(source, labels))


def sample_images(
    path: Path, design: SiteDesign, scorer: FileScorer, on_progress: ProgressCallback | None = None
) -> SiteSample:
    """Draw from the images in the directory `path`, or in a table with a `path` column.

    Only the drawn images are opened. Their paths become absolute.

    Raises:
        BadInput: The table is invalid, an image does not exist, or they do not fit `design`.
    """
    if path.is_dir():
        source, root = _list_directory(path, design), path
    else:
        source, root = read_table(path, ["path"]), path.parent
    source = draw_units(source, design)
    names = source.get_required_column("path").tolist()
    paths = [(root / name.replace("\\", "/")).absolute() for name in names]
    source = set_column(source, "path", pl.Series(list(map(str, paths))))
    return score_site_images(source, paths, design, scorer, on_progress)


def score_site_images(
    source: Table,
    paths: list[Path],
    design: SiteDesign,
    scorer: FileScorer,
    on_progress: ProgressCallback | None = None,
) -> SiteSample:
    """Score the drawn `paths`, under an out-of-distribution check fitted on a part of them.

    `source` has a row for each path, with its group and its other columns.
    """
    from demur_service.pipelines.ood_fitting import score_with_fitted_check  # Loads the decoders.

    negative, positive = scorer.model.labels
    images = LabelledImages(paths, np.zeros(len(paths), np.int64), (negative, positive), source)
    table = score_with_fitted_check(images, scorer, design.options, on_progress)
    return SiteSample.from_scores(design, table)


def _list_directory(directory: Path, design: SiteDesign) -> Table:
    names = sorted(iter_image_paths(str(directory)))
    if not names:
        raise BadInput(f"no image was found in {directory}")
    try:
        frame = pl.DataFrame({"path": names})
    except UnicodeEncodeError:
        raise BadInput("An image's file name is not valid UTF-8. Rename the file.") from None
    table = replace(Table.from_cells(["path"], frame), is_directory_listing=True)
    if design.options.group_by != SUBDIRECTORY_COLUMN:
        return table
    subdirectories = frame["path"].str.extract("^([^/]+)/")
    hint = "`group_by=subdirectory` needs every image in a directory, as in PATIENT/IMAGE."
    table.raise_for_invalid_rows("path", subdirectories.is_null(), hint)
    return set_column(table, SUBDIRECTORY_COLUMN, subdirectories)
