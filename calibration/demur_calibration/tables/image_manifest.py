"""Labelled images, from a `path,label` table or a class directory, and their score table."""

import os
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from demur_calibration.class_labels import build_class_index_map, normalize_label
from demur_calibration.tables.column_parsers import parse_class_column
from demur_calibration.tables.column_text import format_values
from demur_calibration.tables.readers import read_table
from demur_calibration.tables.score_table import STANDARD_COLUMNS, ScoreTable
from demur_calibration.tables.table import Table
from demur_core.errors import BadInput
from demur_core.ood_check import OodCheck, is_calibration_check

LABEL_COLUMNS = ("path", "label")
# Metadata and notes that are stored beside images. Any other file is read as an image.
IGNORED_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "dicomdir", "license", "readme"}
IGNORED_FILE_SUFFIXES = (
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".xlsx",
    ".parquet",
    ".json",
    ".geojson",
    ".xml",
)


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Image files with their true classes; `labels` names the negative and the positive one."""

    paths: list[Path]
    y_true: NDArray[np.int64]
    labels: tuple[str, str]
    source: Table

    @property
    def columns(self) -> tuple[str, ...]:
        """The normalised names of the columns other than `path` and `label`."""
        return tuple(name for name in self.source.column_names if name not in LABEL_COLUMNS)

    def get_required_column(self, name: str) -> NDArray[np.str_]:
        """Return a column of the label table. Raises BadInput for an empty cell."""
        return self.source.get_required_column(name)


def read_labelled_images(path: str | Path, labels: Sequence[str] | None = None) -> LabelledImages:
    """List labelled images, in the table's order or sorted by path. No image is opened.

    Args:
        path: A table of `path,label`, or a directory with a subdirectory for each label.
        labels: The names of the negative and the positive class, if known.

    Raises:
        BadInput: The table is invalid, or an image has no known label.
    """
    path = Path(path)
    if path.is_dir():
        table = _list_class_directory(path, labels)
        paths = [path / name for name in table.get_cells("path")]
    else:
        table = read_table(path, LABEL_COLUMNS)
        paths = resolve_image_paths(table, path)
    y_true = parse_class_column(table, "label", labels)
    negative, positive = labels or ("negative", "positive")
    return LabelledImages(paths, y_true, (negative, positive), table)


def read_image_paths(path: Path) -> list[Path]:
    """List the images under a directory, or in a table of `path,label`, whatever their labels.

    Raises:
        BadInput: The table is invalid, or the directory has no image.
    """
    if not path.is_dir():
        return resolve_image_paths(read_table(path, LABEL_COLUMNS), path)
    if not (names := sorted(iter_image_paths(str(path)))):
        raise BadInput(f"No image was found in {path}.")
    return [path / name for name in names]


def resolve_image_paths(table: Table, table_path: Path) -> list[Path]:
    """Return the column `path`, which is relative to `table_path`. Raises BadInput if empty."""
    names = table.get_required_column("path").tolist()
    return [table_path.parent / name.replace("\\", "/") for name in names]


def _is_ignored(name: str) -> bool:
    name = name.lower()
    return (
        name.startswith(".") or name in IGNORED_FILE_NAMES or name.endswith(IGNORED_FILE_SUFFIXES)
    )


def iter_image_paths(directory: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the relative path of each file below `directory`, except metadata and notes."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        raise BadInput("A symbolic link in the image directory points to a parent directory.")
    with os.scandir(directory) as entries:
        for entry in entries:
            if _is_ignored(entry.name):
                continue
            if entry.is_dir():
                nested_paths = iter_image_paths(entry.path, ancestors | {real_path})
                yield from (f"{entry.name}/{name}" for name in nested_paths)
            else:
                yield entry.name


def _list_class_directory(directory: Path, labels: Sequence[str] | None) -> Table:
    names = sorted(iter_image_paths(str(directory)))
    unlabelled = [name for name in names if "/" not in name]
    if unlabelled or not names:
        raise BadInput(
            (
                f"No label for {format_values(unlabelled, 3)}. "
                if unlabelled
                else "No image was found. "
            )
            + "Put every image in a subdirectory named for its label, or give a path,label table."
        )
    row_labels = [name.partition("/")[0] for name in names]
    subdirectories = sorted(set(row_labels))
    index_by_label = build_class_index_map(labels)
    if any(normalize_label(label) not in index_by_label for label in subdirectories):
        hint = (
            "it is not clear which is the positive label. Name the two labels, negative first"
            if labels is None
            else f"the labels are {format_values(labels)}. Rename or remove the others"
        )
        raise BadInput(f"The subdirectories are {format_values(subdirectories)}, but {hint}.")
    try:
        table = Table.from_cells(LABEL_COLUMNS, pl.DataFrame({"path": names, "label": row_labels}))
    except UnicodeEncodeError:
        raise BadInput("An image's file name is not valid UTF-8. Rename the file.") from None
    return replace(table, is_directory_listing=True)


ProgressCallback = Callable[[int, int], object]
TableValidator = Callable[[Table], object]


class ScoringModel(Protocol):
    """The attributes of a model that calibration uses."""

    @property
    def fingerprint(self) -> str: ...
    @property
    def labels(self) -> Sequence[str]: ...
    @property
    def kind(self) -> str: ...
    @property
    def training_hashes(self) -> Set[str] | None: ...


class ImageScore(Protocol):
    """The score of one image file."""

    @property
    def y_pred(self) -> int: ...
    @property
    def confidence(self) -> float: ...
    @property
    def reason(self) -> str | None: ...
    @property
    def image_hash(self) -> str | None: ...
    @property
    def ood_distance(self) -> float | None: ...


class ImageScorer(Protocol):
    """Scores image files with one model."""

    @property
    def model(self) -> ScoringModel: ...
    @property
    def ood_check(self) -> OodCheck | None: ...
    def score_files(
        self, paths: Sequence[Path], on_progress: ProgressCallback | None = None
    ) -> Sequence[ImageScore]: ...


def score_labelled_images(
    path: str | Path,
    scorer: ImageScorer,
    on_progress: ProgressCallback | None = None,
    validate_labels: TableValidator | None = None,
) -> ScoreTable:
    """Score every image, and return a table in input order that keeps the input's columns.

    An input column with a standard column's name is kept as `input_NAME`.

    Args:
        path: As in `read_labelled_images`.
        scorer: Scores the files.
        on_progress: Called with the number of scored images and the total.
        validate_labels: Called with the label table before any image is scored.

    Raises:
        BadInput: The label table is invalid, or a file does not exist.
    """
    images = read_existing_images(path, scorer.model.labels, validate_labels)
    scores = scorer.score_files(images.paths, on_progress)
    return build_score_table(images, scorer.model, scores, scorer.ood_check)


def read_existing_images(
    path: str | Path, labels: Sequence[str], validate_labels: TableValidator | None = None
) -> LabelledImages:
    """Call `read_labelled_images` and `validate_labels`. Raises BadInput for a missing file."""
    images = read_labelled_images(path, labels)
    if validate_labels:
        validate_labels(images.source)
    images.source.raise_for_invalid_rows(
        "path",
        np.array([not image_path.is_file() for image_path in images.paths]),
        "That file does not exist. Paths in a table are relative to that table.",
    )
    return images


def build_score_table(
    images: LabelledImages,
    model: ScoringModel,
    scores: Sequence[ImageScore],
    ood_check: OodCheck | None = None,
) -> ScoreTable:
    """Return the table of the `scores` that `model` gave `images` under `ood_check`."""
    column_names = images.source.column_names
    renamed = {
        column_names[name]: images.source.make_unique_name(name)
        for name in STANDARD_COLUMNS
        if name in column_names
    }
    frame = images.source.frame.rename(renamed).with_columns(
        y_true=pl.Series(images.y_true),
        y_pred=pl.Series([score.y_pred for score in scores], dtype=pl.Int64),
        confidence=pl.Series([score.confidence for score in scores], dtype=pl.Float64),
        model=pl.lit(model.fingerprint),
        kind=pl.lit(str(model.kind)),
        image_hash=pl.Series([score.image_hash for score in scores], dtype=pl.String),
        reason=pl.Series([score.reason for score in scores], dtype=pl.String),
    )
    if model.training_hashes is not None:
        # Calibration can then reject training images without the model.
        trained_on = pl.col("image_hash").is_in(list(model.training_hashes))
        frame = frame.with_columns(trained_on=trained_on)
    if ood_check:
        distances = pl.Series([score.ood_distance for score in scores], dtype=pl.Float64)
        frame = frame.with_columns(ood_check=pl.lit(ood_check.id), ood_distance=distances)
    table = ScoreTable.from_table(replace(images.source, frame=frame))
    return (
        replace(table, ood_check=ood_check) if is_calibration_check(table.ood_check_id) else table
    )
