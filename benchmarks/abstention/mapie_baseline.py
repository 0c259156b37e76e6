"""MAPIE's Learn-then-Test, tuned: Holm correction, selective risks, a 40 × 40 logarithmic grid."""

import warnings
from collections.abc import Sequence

import numpy as np
from mapie.risk_control import BinaryClassificationController, BinaryRisk

from demur_calibration.metrics import Metric
from demur_calibration.sample import Sample
from demur_calibration.search.constraints import meets_min_class_coverage
from demur_calibration.targets import Target
from demur_calibration.thresholds import Thresholds
from demur_calibration.validation import Floats, Ints

GRID_POINTS = 40
# Each grid starts at full coverage, and is densest where confidences of its kind concentrate.
GRIDS = {
    "softmax": 1 - np.geomspace(0.5, 1e-3, GRID_POINTS),
    "mc-dropout": -np.geomspace(0.1, 1e-5, GRID_POINTS),
    "margin": np.geomspace(0.1, 6.1, GRID_POINTS) - 0.1,
}


def search_thresholds(sample: Sample, targets: Sequence[Target], delta: float) -> Thresholds | None:
    grid = GRIDS[sample.kind.name]
    pairs = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2)
    # A pair with no trials gives MAPIE a p-value of NaN, after which no pair passes.
    counts = sample.count_cells(*pairs.T)
    pairs = pairs[np.all([target.metric.count_trials(counts) > 0 for target in targets], axis=0)]
    if not len(pairs):
        return None
    controller = BinaryClassificationController(
        _predict,
        [_build_risk(target.metric) for target in targets],
        [target.level for target in targets],
        confidence_level=1 - delta,
        best_predict_param_choice="abstention_rate",
        list_predict_params=pairs,
        fwer_method="bonferroni_holm",
    )
    with warnings.catch_warnings(action="ignore"):
        controller.calibrate(np.stack([sample.y_pred, sample.confidence], axis=-1), sample.y_true)
    # MAPIE has no minimum class coverage, so it is applied before selecting the best pair.
    valid_pairs = np.reshape(controller.valid_predict_params, (-1, 2))
    valid_pairs = valid_pairs[meets_min_class_coverage(sample, *valid_pairs.T)]
    if not len(valid_pairs):
        return None
    negative, positive = valid_pairs[
        sample.count_cells(*valid_pairs.T)[:, :4].sum(axis=-1).argmax()
    ]
    return Thresholds(negative=negative, positive=positive)


def _predict(scores: Floats, negative: float, positive: float) -> Floats:
    y_pred, confidence = scores.T
    return np.where(confidence >= np.where(y_pred, positive, negative), y_pred, np.nan)


def _build_risk(metric: Metric) -> BinaryRisk:
    def is_in_cells(cells: Sequence[int], y_true: Ints, y_pred: Floats) -> Floats:
        cell = 2 * y_true + y_pred
        return np.logical_or.reduce([cell == expected for expected in cells])

    return BinaryRisk(
        lambda y_true, y_pred: is_in_cells(sorted(metric.numerator_cells), y_true, y_pred),
        lambda y_true, y_pred: is_in_cells(sorted(metric.denominator_cells), y_true, y_pred),
        metric.higher_is_better,
    )
