"""Workflows that create a model: split, train or quantise, certify, evaluate. They need torch."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from demur_calibration.attempt_log import AttemptLog
from demur_calibration.certificate import Certificate
from demur_calibration.dataset import (
    SUBDIRECTORY_COLUMN,
    extract_subdirectories,
    get_group_column,
    read_group_indices,
    require_unit,
)
from demur_calibration.evaluation import evaluate
from demur_calibration.evaluation_result import Evaluation
from demur_calibration.options import CalibrationOptions
from demur_calibration.tables.image_manifest import (
    LabelledImages,
    read_labelled_images,
    score_labelled_images,
)
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.tables.writers import write_table
from demur_core.errors import BadInput
from demur_scoring.engines.factory import resolve_device
from demur_scoring.export.quantization import (
    convert_to_fp16,
    quantize_model,
    sample_range_estimation_images,
)
from demur_scoring.file_scorer import FileScorer
from demur_scoring.images.scan import (
    collect_image_hashes,
    remove_cross_split_duplicates,
    scan_image_files,
)
from demur_scoring.model.artifact import CERTIFICATE_FILE, Model
from demur_scoring.training.config import TrainingConfig
from demur_scoring.training.dataset import SPLIT_FRACTIONS, split_rows
from demur_scoring.training.train import CHECKPOINT_FILE, TEMPORARY_CHECKPOINT_FILE, train_model
from demur_service.pipelines.calibration import (
    LabelledScores,
    calibrate_model_scores,
    score_for_calibration,
)

_SPLITS_DIRECTORY = "parts"
_SCORE_FILES = {"calibration": "scores.csv", "test": "test-scores.csv"}
_RANGE_ESTIMATION_FRACTION = 0.1


@dataclass(frozen=True)
class TrainingResult:
    """A trained model. Without targets it has no certificate and no evaluation."""

    model: Model
    certificate: Certificate | None = None
    evaluation: Evaluation | None = None


@dataclass(frozen=True)
class NewModelPipeline:
    """Writes a model with its splits, score tables and certificate.

    The output of the finished steps is kept if a later step fails.

    Attributes:
        output_directory: Must be empty, apart from the files of an interrupted run.
        attempt_log: Records the calibration attempt.
        log: Receives a message after each step.
        show_progress: Given a title, opens a context with an `on_progress(done, total)` callback.
    """

    output_directory: Path
    attempt_log: AttemptLog
    log: Callable[[str], None]
    show_progress: Callable[[str], AbstractContextManager[Callable[[int, int], None]]]

    def train_and_certify(
        self,
        images: LabelledImages,
        unit_indices: NDArray[np.int64],
        config: TrainingConfig,
        options: CalibrationOptions | None,
        device: str,
    ) -> TrainingResult:
        """Split `images` in three, then train, certify and evaluate on one split each.

        Args:
            unit_indices: From `get_unit_indices`. No unit is divided between splits.
            options: If None, the run ends after scoring the calibration split.

        Raises:
            BadInput: The output directory is in use, a split is empty, or an input is invalid.
            NotCertifiable: The calibration split does not support the targets.
        """
        self._require_empty_output(CHECKPOINT_FILE, TEMPORARY_CHECKPOINT_FILE)
        if options:
            require_unit(images.source, options.group_by, options.unit)
        files = scan_image_files(images.paths)
        splits = remove_cross_split_duplicates(
            split_rows(unit_indices, list(SPLIT_FRACTIONS.values()), config.seed), files
        )
        for name, rows in zip(SPLIT_FRACTIONS, splits, strict=True):
            self._write_split(images, name, rows)
            self.log(f"The {name} split has {len(rows):,} images.")
        training_rows = splits[0]
        model = train_model(
            [files[row] for row in training_rows],
            images.y_true[training_rows],
            unit_indices[training_rows],
            images.labels,
            config,
            self.output_directory,
            device,
        )
        calibration_table = self._score_split(model, "calibration", device)
        self.log(f"Wrote the model and its scores.csv to {self.output_directory}")
        if options is None:
            return TrainingResult(model)
        certificate = self._certify_model(model, calibration_table, options)
        test_table = self._score_split(model, "test", device)
        evaluation = evaluate(
            certificate, test_table, group_by=options.group_by, unit=options.unit, model=model
        )
        return TrainingResult(model, certificate, evaluation)

    def quantize_and_certify(
        self,
        source_model: Model,
        images_path: Path,
        precision: str,
        options: CalibrationOptions,
        range_images_path: Path | None = None,
    ) -> Certificate:
        """Convert `source_model` to a lower precision, and certify the new model.

        Args:
            images_path: Labelled held-out images.
            precision: `int8`, converted on the CPU, or `fp16`, converted on a GPU.
            range_images_path: Labelled images for int8 range estimation. Default: a tenth of the
                units of `images_path`. Images used for range estimation are not calibrated on.

        Raises:
            BadInput: The output directory is in use, or an input is invalid.
            NotCertifiable: The remaining images do not support the targets.
        """
        self._require_empty_output()
        is_int8 = precision == "int8"
        device = resolve_device("cpu" if is_int8 else "cuda")
        images = read_labelled_images(images_path, source_model.labels)
        require_unit(images.source, options.group_by, options.unit)
        unit_indices = get_unit_indices(images, options.group_by, options.unit, options.subgroup)
        fraction = _RANGE_ESTIMATION_FRACTION if is_int8 and not range_images_path else 0
        range_rows, held_out_rows = split_rows(unit_indices, [fraction, 1 - fraction], options.seed)
        range_paths = (
            read_labelled_images(range_images_path, source_model.labels).paths
            if range_images_path
            else [images.paths[row] for row in range_rows]
        )
        range_files = scan_image_files(sample_range_estimation_images(range_paths, options.seed))
        range_hashes, files = collect_image_hashes(range_files), scan_image_files(images.paths)
        rows = [row for row in held_out_rows if files[row].content_hash not in range_hashes]
        self._write_split(images, "calibration", rows)
        model = (
            quantize_model(source_model, range_files, self.output_directory)
            if is_int8
            else convert_to_fp16(source_model, self.output_directory, device)
        )
        self.log(
            f"Wrote the model to {self.output_directory}; "
            f"{len(rows):,} images remain for calibration."
        )
        with self.show_progress("Scoring") as on_progress:
            split_path = self.output_directory / _SPLITS_DIRECTORY / "calibration.csv"
            scorer = FileScorer(model, device)
            table = score_for_calibration(split_path, scorer, options, on_progress).table
        table.write(self.output_directory / _SCORE_FILES["calibration"])
        return self._certify_model(model, table, options, source_model)

    def _require_empty_output(self, *resumable_files: str) -> None:
        """Never overwrite the user's files, but let an interrupted run resume."""
        directory, allowed_names = self.output_directory, {_SPLITS_DIRECTORY, *resumable_files}
        if directory.exists() and {path.name for path in directory.iterdir()} - allowed_names:
            raise BadInput(f"the output directory {directory} is not empty: choose another")

    def _write_split(self, images: LabelledImages, name: str, rows: Sequence[int]) -> None:
        """Write `rows` of the label table, with paths relative to the new file."""
        if not rows:
            raise BadInput(f"the {name} split would be empty: give more images or patients")
        directory = (self.output_directory / _SPLITS_DIRECTORY).resolve()
        paths = [os.path.relpath(images.paths[row].resolve(), directory) for row in rows]
        path_column = pl.Series(images.source.column_names["path"], paths)
        frame = images.source.frame
        subdirectories = extract_subdirectories(images.source)
        if SUBDIRECTORY_COLUMN not in images.source and (subdirectories != "").all():
            # The rewritten paths may pass through other directories that are named like a label.
            frame = frame.with_columns(subdirectories)
        write_table(frame[rows].with_columns(path_column), directory / f"{name}.csv")

    def _score_split(self, model: Model, name: str, device: str) -> ScoreTable:
        split_path = self.output_directory / _SPLITS_DIRECTORY / f"{name}.csv"
        scorer = FileScorer(model, device)
        with self.show_progress("Scoring") as on_progress:
            table = score_labelled_images(split_path, scorer, on_progress)
        table.write(self.output_directory / _SCORE_FILES[name])
        return table

    def _certify_model(
        self,
        model: Model,
        table: ScoreTable,
        options: CalibrationOptions,
        source_model: Model | None = None,
    ) -> Certificate:
        certificate = calibrate_model_scores(
            LabelledScores(table, model), options, self.attempt_log, source_model=source_model
        )
        certificate.save(path := self.output_directory / CERTIFICATE_FILE)
        self.log(f"Wrote {path}")
        return certificate


def get_unit_indices(
    images: LabelledImages, group_by: str | None, unit: str | None, subgroups: Sequence[str]
) -> NDArray[np.int64]:
    """Return the index of each row's unit of independence: its group, or else the row itself.

    Raises:
        BadInput: The column `group_by`, or one of `subgroups`, is missing or has invalid values.
            Calibration would report that only after hours of training.
    """
    for subgroup in subgroups:
        images.get_required_column(subgroup)
    if column := get_group_column(images.source, group_by, unit):
        return read_group_indices(images.source, column)
    return np.arange(len(images.paths))
