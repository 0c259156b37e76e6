"""Load labelled scores from a table or from images, and calibrate them."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from demur_calibration.attempt_log import AttemptLog
from demur_calibration.calibrate import calibrate_table
from demur_calibration.certificate import Certificate
from demur_calibration.dataset import require_unit
from demur_calibration.demonstration import iter_model_demonstration_datasets
from demur_calibration.options import CalibrationOptions
from demur_calibration.tables.column_mapping import STANDARD_MAPPING, ColumnMapping
from demur_calibration.tables.image_manifest import ProgressCallback, read_existing_images
from demur_calibration.tables.score_table import ScoreTable, to_score_table
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE, Model

if TYPE_CHECKING:
    from demur_scoring.file_scorer import FileScorer


class LabelledScores(NamedTuple):
    """A score table, and its model if that is known."""

    table: ScoreTable
    model: Model | None


def load_scores(
    path: Path,
    model: Model | None,
    labels: tuple[str, str] | None,
    columns: ColumnMapping = STANDARD_MAPPING,
) -> LabelledScores:
    """Read the score table at `path`.

    Args:
        model: The model of the scores. If None, the bundled model is returned when the table
            holds its fingerprint.
        labels: The class names, used if `model` is None.
        columns: The table's own names of the score columns.

    Raises:
        BadInput: The table is invalid.
    """
    table = to_score_table(path, model.labels if model else labels, columns)
    if table.model and not model:
        bundled_model = Model.load(BUNDLED_MODEL_DIRECTORY)
        if table.model == bundled_model.fingerprint:
            return LabelledScores(table, bundled_model)
    return LabelledScores(table, model)


def score_for_calibration(
    path: Path,
    scorer: FileScorer,
    options: CalibrationOptions,
    on_progress: ProgressCallback | None = None,
) -> LabelledScores:
    """Score the labelled images at `path`, under an out-of-distribution check fitted on a part.

    Raises:
        BadInput: The label table is invalid, a file does not exist, or the unit is not stated.
    """
    from demur_service.pipelines.ood_fitting import score_with_fitted_check  # Loads the decoders.

    validate_labels = partial(require_unit, group_by=options.group_by, unit=options.unit)
    images = read_existing_images(path, scorer.model.labels, validate_labels)
    table = score_with_fitted_check(images, scorer, options, on_progress)
    return LabelledScores(table, scorer.model)


def calibrate_model_scores(
    scores: LabelledScores,
    options: CalibrationOptions,
    attempt_log: AttemptLog,
    labels: tuple[str, str] | None = None,
    source_model: Model | None = None,
) -> Certificate:
    """Certify `scores`, and record the attempt in `attempt_log`.

    The result is a demonstration if `scores` overlap the data of a demonstration certificate in
    the model's directory.

    Args:
        labels: The class names, used if `scores` has no model.
        source_model: The model from which that of `scores` was derived. Its directory is checked
            instead.

    Raises:
        BadInput: The table or `options` are invalid.
        NotCertifiable: The data do not support the targets.
    """
    source_model = source_model or scores.model
    demonstration_datasets = (
        iter_model_demonstration_datasets(source_model.directory / CERTIFICATE_FILE, attempt_log)
        if source_model
        else ()
    )
    return calibrate_table(
        scores.table, options, scores.model, attempt_log, labels, demonstration_datasets
    )
