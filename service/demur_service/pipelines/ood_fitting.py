"""Scoring calibration images under an out-of-distribution check fitted on a withheld part."""

from collections.abc import Sequence

import numpy as np

from demur_calibration.dataset import get_group_column, read_group_indices
from demur_calibration.options import CalibrationOptions
from demur_calibration.tables.image_manifest import (
    LabelledImages,
    ProgressCallback,
    build_score_table,
)
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.validation import Ints
from demur_calibration.withholding import (
    encode_withheld_rows,
    select_withheld_rows,
)
from demur_core.constants import MIN_IMAGE_COUNT_TO_WITHHOLD, MIN_UNIT_COUNT_TO_WITHHOLD
from demur_core.ood_check import OodCheck
from demur_scoring.file_scorer import FileScore, FileScorer
from demur_scoring.input_checks.ood_detector import OodDetector
from demur_scoring.input_checks.ood_fit import (
    MAX_OOD_FIT_IMAGE_COUNT,
    REJECTED_FRACTION,
    fit_ood_check,
)
from demur_scoring.scorer import apply_ood_detector

_CHUNK_SIZE = 4096  # Bounds the memory of the whitened embeddings.


def score_with_fitted_check(
    images: LabelledImages,
    scorer: FileScorer,
    options: CalibrationOptions,
    on_progress: ProgressCallback | None = None,
) -> ScoreTable:
    """Score `images`, and fit a check on a random part of their units.

    Returns:
        A table of all the images. Its `ood_check` lists the part that calibration will exclude.
        With no embedding, too few images or `strictest_site`, it has the model's own checks.
    """
    column = get_group_column(images.source, options.group_by, options.unit)
    groups = read_group_indices(images.source, column) if column else None
    is_large_enough = len(images.paths) >= MIN_IMAGE_COUNT_TO_WITHHOLD and (
        groups is None or groups.max() + 1 >= MIN_UNIT_COUNT_TO_WITHHOLD
    )
    # A check fitted on the calibration sites would make an unseen site not exchangeable with them.
    if is_large_enough and not options.strictest_site and scorer.scorer.embedding_width:
        scores = scorer.with_embeddings().score_files(images.paths, on_progress)
        table = build_score_table(images, scorer.model, scores)
        if check := _fit_withheld_part(table, scores, groups, scorer, options.seed):
            check = check.model_copy(update={"withheld_by": column})
            detector = OodDetector.from_check(check)
            checked_scores = [
                score
                for start in range(0, len(scores), _CHUNK_SIZE)
                for score in apply_ood_detector(detector, scores[start : start + _CHUNK_SIZE])
            ]
            return build_score_table(images, scorer.model, checked_scores, check)
    scores = scorer.score_files(images.paths, on_progress)
    return build_score_table(images, scorer.model, scores, scorer.ood_check)


def _fit_withheld_part(
    table: ScoreTable,
    scores: Sequence[FileScore],
    groups: Ints | None,
    scorer: FileScorer,
    seed: int,
) -> OodCheck | None:
    """Return None if too few withheld images pass the pixel checks."""
    rows = select_withheld_rows(table, groups, seed)
    has_embedding = np.array([scores[row].embedding is not None for row in rows], np.bool_)
    fitted_rows = rows[has_embedding][:MAX_OOD_FIT_IMAGE_COUNT]
    embeddings = np.array([scores[row].embedding for row in fitted_rows], np.float32)
    embeddings = embeddings.reshape(-1, scorer.scorer.embedding_width)
    check = fit_ood_check(
        embeddings,
        scorer.scorer.compute_reference_embedding(),
        "calibration",
        None if groups is None else groups[fitted_rows],
    )
    if check is None:
        return None
    model_check = scorer.model.config.ood_check
    # A check fitted on more images is more sensitive, so it is kept if it suits this site.
    if model_check and model_check.image_count > check.image_count:
        distances = OodDetector.from_check(model_check).compute_distances(embeddings)
        if np.mean(distances > 1) <= 2 * REJECTED_FRACTION:
            check = model_check
    withheld = encode_withheld_rows(table, groups, rows, fitted_rows)
    return check.model_copy(update={"source": "calibration", "withheld": withheld})
