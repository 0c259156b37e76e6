"""Algorithm 2 of the paper: Bonferroni-corrected bounds on a fixed grid of thresholds.

The grid depends on the confidence kind, never on the data.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from demur_calibration.baselines.bounds import (
    FailureBound,
    check_delta,
    compute_hoeffding_bound,
    compute_proposition_bound,
)
from demur_calibration.metrics import METRICS
from demur_calibration.sample import Sample
from demur_calibration.targets import Target, parse_targets
from demur_calibration.thresholds import ACCEPT_ALL, Thresholds
from demur_calibration.validation import Bools, Floats, Ints
from demur_core.constants import DEFAULT_DELTA
from demur_core.errors import BadInput
from demur_core.score import ConfidenceKind

GRID_POINTS = 50  # K₂
MAX_GRID_POINTS = 100_000
PAPER_RANGES = {"softmax": (0.5, 1.0), "mc-dropout": (-0.05, 0.0)}
BOUND_FUNCTIONS = {"grid": compute_proposition_bound, "hoeffding": compute_hoeffding_bound}
# An unbounded kind is spaced evenly in softsign(x) = x / (1 + |x|), up to x = ±99.
_MAX_SOFTSIGN = 0.99


@dataclass(frozen=True, eq=False)
class GridBounds:
    """Bounds at ascending thresholds. The probability that any of them is wrong is at most δ."""

    targets: tuple[Target, ...]
    thresholds: Floats
    counts: Ints
    bounds: dict[str, Floats]
    """By metric name: upper bounds, or lower bounds where higher is better."""
    delta_per_bound: float

    @classmethod
    def from_sample(
        cls,
        thresholds: Floats,
        sample: Sample,
        targets: Sequence[Target],
        delta: float,
        bound: FailureBound = compute_proposition_bound,
    ) -> Self:
        """Divide `delta` over `targets` and `thresholds`, which must not depend on `sample`.

        Raises:
            BadInput: `delta` is invalid, or groups, subgroups or a prevalence are given.
        """
        check_delta(delta)
        _check_supported(sample, targets)
        counts = sample.count_cells(thresholds, thresholds)
        delta_per_bound = delta / (len(thresholds) * len(targets))
        bounds = {}
        for metric in (target.metric for target in targets):
            failure_bounds = bound(metric, counts, delta_per_bound)
            bounds[metric.name] = 1 - failure_bounds if metric.higher_is_better else failure_bounds
        return cls(tuple(targets), thresholds, counts, bounds, delta_per_bound)

    @property
    def coverage(self) -> Floats:
        """The observed coverage at each threshold: an estimate, not a bound."""
        return METRICS["coverage"].compute_rate(self.counts)

    @property
    def admissible(self) -> Bools:
        """Whether each threshold meets every target."""
        return np.asarray(np.all([self.meets_target(target) for target in self.targets], axis=0))

    def meets_target(self, target: Target) -> Bools:
        """Return whether the bound at each threshold meets `target`."""
        bounds = self.bounds[target.metric.name]
        return bounds >= target.level if target.metric.higher_is_better else bounds <= target.level

    def get_lowest_admissible(self, indices: Sequence[int] | None = None) -> Thresholds | None:
        """Return the lowest admissible threshold, among `indices` if given, or None."""
        admissible_indices = np.flatnonzero(self.admissible)
        if indices is not None:
            admissible_indices = np.intersect1d(admissible_indices, indices)
        if admissible_indices.size == 0:
            return None
        threshold = float(self.thresholds[admissible_indices[0]])
        return Thresholds(negative=threshold, positive=threshold)


def build_grid_thresholds(positions: Floats, kind: ConfidenceKind) -> Floats:
    """Map ascending `positions` in [0, 1] to thresholds of `kind`. The first accepts every row."""
    if kind.name in PAPER_RANGES:
        thresholds = np.interp(positions, [0, 1], PAPER_RANGES[kind.name])
    else:
        min_softsign = -_MAX_SOFTSIGN if kind.minimum < 0 else 0
        softsign = np.interp(positions, [0, 1], [min_softsign, _MAX_SOFTSIGN])
        thresholds = softsign / (1 - np.abs(softsign))
    return np.concatenate([[ACCEPT_ALL], thresholds[1:]])


def compute_grid_bounds(
    sample: Sample,
    targets: Sequence[Target],
    delta: float,
    points: int = GRID_POINTS,
    bound: FailureBound = compute_proposition_bound,
) -> GridBounds:
    """Return the bounds at `points` evenly spaced thresholds.

    Raises:
        BadInput: `points` is out of range, or as `GridBounds.from_sample`.
    """
    if not 1 <= points <= MAX_GRID_POINTS:
        raise BadInput(f"points must be from 1 to {MAX_GRID_POINTS:,}, not {points}")
    thresholds = build_grid_thresholds(np.linspace(0, 1, points), sample.kind)
    return GridBounds.from_sample(thresholds, sample, targets, delta, bound)


def search_thresholds(sample: Sample, targets: Sequence[Target], delta: float) -> Thresholds | None:
    """Return the lowest grid threshold that passes by Propositions 1 and 2, or None."""
    return compute_grid_bounds(sample, targets, delta).get_lowest_admissible()


def search_hoeffding_thresholds(
    sample: Sample, targets: Sequence[Target], delta: float
) -> Thresholds | None:
    """Return the lowest grid threshold that passes by Equation 11, or None."""
    grid = compute_grid_bounds(sample, targets, delta, bound=compute_hoeffding_bound)
    return grid.get_lowest_admissible()


def threshold_bounds(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    confidence: ArrayLike,
    targets: str | Iterable[str],
    delta: float = DEFAULT_DELTA,
    kind: str = "softmax",
    method: str = "grid",
    points: int = GRID_POINTS,
) -> GridBounds:
    """Bound the metrics of `targets` at every threshold of the paper's grid.

    Args:
        y_true: True classes of i.i.d. samples, 0 or 1.
        y_pred: Predicted classes, 0 or 1.
        confidence: Confidences of the predicted classes.
        targets: Targets such as `fnr<=0.02`.
        delta: The maximum probability that any bound is wrong.
        kind: The confidence kind, which sets the grid's range.
        method: `grid` (Propositions 1 and 2) or `hoeffding` (Equation 11).
        points: The number of thresholds.

    Returns:
        The thresholds, their bounds, and which of them meet every target.

    Raises:
        BadInput: An argument is invalid.
    """
    if method not in BOUND_FUNCTIONS:
        raise BadInput(f"method must be one of {', '.join(BOUND_FUNCTIONS)}, not {method!r}")
    sample = Sample.from_arrays(y_true, y_pred, confidence, kind)
    bound = BOUND_FUNCTIONS[method]
    return compute_grid_bounds(sample, parse_targets(targets), delta, points, bound)


def _check_supported(sample: Sample, targets: Sequence[Target]) -> None:
    for is_requested, limitation in [
        (sample.groups is not None, "assume independent rows, so they cannot use groups"),
        (bool(sample.subgroups), "do not certify subgroups"),
        (any(target.prevalence for target in targets), "do not certify at a stated prevalence"),
    ]:
        if is_requested:
            raise BadInput(f"the paper's methods {limitation}: use the method demur")
