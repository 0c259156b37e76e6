"""The constraints of a search: each target on each population, and the minimum class coverage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from demur_calibration.metrics import (
    ACCEPTED_CELLS,
    ALL_CELLS,
    CELLS_BY_PREDICTED_CLASS,
    ERROR_CELL_BY_PREDICTED_CLASS,
    NEGATIVE_CELLS,
    POSITIVE_CELLS,
    CellSet,
    Metric,
    sum_cells,
)
from demur_calibration.sample import Sample
from demur_calibration.targets import Target
from demur_calibration.thresholds import ACCEPT_ALL
from demur_calibration.validation import Bools, Floats

# Without this minimum, a policy could meet `fpr` or `fnr` trivially by rejecting one class.
MIN_CLASS_COVERAGE = 0.05
# A coverage target is tested on every row, so a small part of δ costs it little power.
COVERAGE_WEIGHT = 0.1

# (numerator cells, denominator cells, δ) -> an upper bound on the true rate
RateBound = Callable[[CellSet, CellSet, float], Floats]


@dataclass(frozen=True)
class Constraint:
    """One target on one population: the whole sample, or a subgroup."""

    target: Target
    sample: Sample

    @property
    def metric(self) -> Metric:
        return self.target.metric

    @property
    def weight(self) -> float:
        """Its allocation of δ, relative to the other constraints."""
        return 1 if self.is_error_constraint else COVERAGE_WEIGHT

    @property
    def is_error_constraint(self) -> bool:
        """False for `coverage`, which either threshold improves and so cannot direct the path."""
        return self.metric.is_error_rate


def build_constraints(sample: Sample, targets: Sequence[Target]) -> list[Constraint]:
    """Return each target on the whole sample, followed by each target on each subgroup."""
    populations = [sample, *(sample.select_rows(mask) for mask in sample.subgroups.values())]
    return [Constraint(target, population) for population in populations for target in targets]


def get_constrained_classes(targets: Sequence[Target]) -> list[bool]:
    """Return, for each predicted class, whether its errors are failures of any target.

    All predictions of an unconstrained class are accepted.
    """
    return [
        any(error_cell in target.metric.failure_cells for target in targets)
        for error_cell in ERROR_CELL_BY_PREDICTED_CLASS
    ]


def meets_min_class_coverage(sample: Sample, negative: ArrayLike, positive: ArrayLike) -> Bools:
    """Return whether each threshold pair accepts `MIN_CLASS_COVERAGE` of both predicted classes.

    The arguments are those of `Sample.count_cells`.
    """
    total_counts = sample.count_cells(ACCEPT_ALL, ACCEPT_ALL)
    is_covered = []
    for cells, threshold in zip(CELLS_BY_PREDICTED_CLASS, (negative, positive), strict=True):
        accepted_count = sum_cells(sample.count_cells(threshold, threshold), cells)
        min_count = max(MIN_CLASS_COVERAGE * int(sum_cells(total_counts, cells)), 1)
        is_covered.append(accepted_count >= min_count)
    return np.asarray(is_covered[0] & is_covered[1])


def combine_cell_bounds(target: Target, rate_bound: RateBound, delta: float) -> Floats:
    """Bound the failure rate of `target` from above, from one bound on each accepted cell.

    Args:
        target: If it has a prevalence range, the result holds over the whole range.
        rate_bound: Bounds the rate of a set of cells within a true class, or among all rows.
        delta: The total error probability, which is divided among the cells.
    """
    metric = target.metric
    # The failures of `coverage` and the successes of `miss` are complements, and need no bound.
    failure_cells, success_cells = (
        cells if cells <= ACCEPTED_CELLS else frozenset()
        for cells in (metric.failure_cells, metric.success_cells)
    )
    # Failures are rarer than successes, so their bounds gain more from δ and get twice as much.
    success_delta = delta / (2 * len(failure_cells) + len(success_cells))
    is_class_conditional = target.prevalence or not metric.depends_on_prevalence
    cell_bounds = {}
    for cell in failure_cells | success_cells:
        class_cells = POSITIVE_CELLS if cell in POSITIVE_CELLS else NEGATIVE_CELLS
        denominator = class_cells if is_class_conditional else ALL_CELLS
        if cell in failure_cells:
            cell_bounds[cell] = rate_bound(frozenset({cell}), denominator, 2 * success_delta)
        else:
            cell_bounds[cell] = 1 - rate_bound(denominator - {cell}, denominator, success_delta)

    def compute_failure_rate(negative_weight: float, positive_weight: float) -> Floats:
        failures, successes = (
            sum(
                (positive_weight if cell in POSITIVE_CELLS else negative_weight) * cell_bounds[cell]
                for cell in sorted(cells)
            )
            for cells in (failure_cells, success_cells)
        )
        if failure_cells and success_cells:
            return np.asarray(failures / (failures + successes))
        return np.asarray(failures if failure_cells else 1 - successes)

    if not target.prevalence:
        return compute_failure_rate(1, 1)
    low, high = target.prevalence.low, target.prevalence.high
    return np.maximum(compute_failure_rate(1 - low, low), compute_failure_rate(1 - high, high))
