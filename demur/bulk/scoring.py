"""Scores of labelled images: the workflow of `demur score`, and `demur.score`."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from demur.bulk.checkpoint import open_checkpoint
from demur.bulk.inputs import ImageInput, ImageSources, check_output_path, list_inputs
from demur.bulk.local_scores import (
    CertificateSource,
    LocalScores,
    ModelSource,
    load_certificate,
    load_model,
)
from demur_calibration.dataset import PATIENT_COLUMN
from demur_calibration.evaluation_data import check_same_model
from demur_calibration.tables.image_manifest import (
    LabelledImages,
    build_score_table,
    read_existing_images,
)
from demur_calibration.tables.score_table import ScoreTable, get_group_index_levels
from demur_calibration.tables.table import Table
from demur_calibration.tables.writers import check_row_count
from demur_calibration.validation import encode_group_ids, to_array, to_class_array
from demur_core.errors import BadInput


class ScoringResult(NamedTuple):
    """A score table, and the number of its rows that an interrupted run had computed."""

    table: ScoreTable
    resumed_count: int


def run_scoring(
    images: ImageSources,
    model: ModelSource | None,
    certificate: CertificateSource | None,
    device: str,
    output_path: Path | None,
    y_true: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> ScoringResult:
    """Do the work of `score`, and call `on_progress` with the number scored and the total."""
    certificate = None if certificate is None else load_certificate(certificate)
    if certificate and not (certificate.model or model):
        raise BadInput("the certificate names no model: give `model`")
    model = load_model(model)
    if certificate:
        check_same_model(certificate, model.fingerprint)
    if y_true is not None:
        inputs = list(list_inputs(images))
        labelled = _label_inputs(inputs, y_true, groups, model.labels)
    elif isinstance(images, str | os.PathLike) and groups is None:
        if not Path(images).exists():
            raise BadInput(f"{os.fspath(images)!r} does not exist.")
        check_output_path(output_path, [ImageInput(os.fspath(images))])
        labelled = read_existing_images(Path(images), model.labels)
        inputs = [ImageInput(os.fspath(path)) for path in labelled.paths]
    else:
        raise BadInput("give y_true, with one label for each image")
    if output_path:
        check_row_count(len(inputs), output_path)
        check_output_path(output_path, inputs)
    source = LocalScores(model, device, certificate.ood_check if certificate else None)
    with open_checkpoint(source, output_path) as checkpoint:
        with closing(checkpoint.iter_results(inputs, on_progress)) as results:
            scores = [result for _, result in results]
        table = build_score_table(labelled, model, scores, source.ood_check)
        if output_path:
            table.write(output_path)
    return ScoringResult(table, checkpoint.resumed_count)


def _label_inputs(
    inputs: Sequence[ImageInput],
    y_true: ArrayLike,
    groups: ArrayLike | None,
    labels: tuple[str, str],
) -> LabelledImages:
    if not inputs:
        raise BadInput("images is empty")
    classes = to_class_array(y_true, "y_true", np.empty(len(inputs)), labels)
    # The column `path` is there even if empty: a bound on this table then needs its unit stated.
    columns = {
        "path": pl.Series([image.path for image in inputs], dtype=pl.String),
        "label": pl.Series(labels).gather(classes),
    }
    if groups is None:
        groups = get_group_index_levels(y_true).get(PATIENT_COLUMN)
    if groups is not None:
        encode_group_ids(groups, "groups", classes)  # Raises for a missing id, before any scoring.
        columns[PATIENT_COLUMN] = pl.Series(to_array(groups, "groups").astype(str))
    table = Table.from_cells(list(columns), pl.DataFrame(columns))
    return LabelledImages([], classes, labels, table)


def score(
    images: ImageSources,
    y_true: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    model: ModelSource | None = None,
    certificate: CertificateSource | None = None,
    device: str = "auto",
    out: str | os.PathLike[str] | None = None,
) -> ScoreTable:
    """Score labelled images for `demur.calibrate` or `demur.evaluate`, as `demur score` does.

    Args:
        images: A table of `path,label`, or a directory with one subdirectory per label. With
            `y_true`: anything that `demur.predict` takes.
        y_true: The class of each image, as 0 and 1 or as the model's labels.
        groups: With `y_true`: each image's patient id, which becomes the column `patient`.
            Default: a pandas index of that name on `y_true`.
        model: A model directory. Default: the bundled model.
        certificate: A Certificate or its file, whose out-of-distribution check is applied.
        device: `auto`, `cpu` or `cuda`.
        out: A table to write. An interrupted call with the same `out` is resumed.

    Returns:
        One row for each image, in order. Its `reason_counts` says why images have no score.

    Raises:
        BadInput: An argument or a label is invalid, or a file does not exist.
    """
    output_path = None if out is None else Path(out)
    return run_scoring(images, model, certificate, device, output_path, y_true, groups).table
