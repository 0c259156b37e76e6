"""The search for independent rows: a simultaneous test of all pairs of candidate thresholds.

It needs no preset grid, no data split and no seed (Theorems 1 to 3, docs/guarantees.md).
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from demur_calibration.metrics import (
    ACCEPTED_CELLS,
    ALL_CELLS,
    CELLS_BY_PREDICTED_CLASS,
    NEGATIVE_CELLS,
    POSITIVE_CELLS,
    CellSet,
    sum_cells,
)
from demur_calibration.sample import Sample
from demur_calibration.search.candidates import (
    CandidateThresholds,
    build_candidates,
    build_threshold_path,
)
from demur_calibration.search.constraints import (
    Constraint,
    build_constraints,
    combine_cell_bounds,
    get_constrained_classes,
    meets_min_class_coverage,
)
from demur_calibration.stats.confidence_bounds import compute_p_value
from demur_calibration.stats.sequential_boundaries import (
    compute_success_boundary,
    compute_upper_band,
)
from demur_calibration.targets import Target
from demur_calibration.thresholds import ACCEPT_ALL, Thresholds
from demur_calibration.validation import Bools, Floats, Ints

_STRATA = (*CELLS_BY_PREDICTED_CLASS, NEGATIVE_CELLS, POSITIVE_CELLS, ALL_CELLS)


def search_thresholds(sample: Sample, targets: Sequence[Target], delta: float) -> Thresholds | None:
    """Return the pair with the highest coverage that passes every target, or None if none does.

    The probability of returning a pair that violates any target is at most `delta`.
    """
    grid = ThresholdGrid(sample, targets)
    # Constraints that are all monotone in one threshold need no multiplicity correction.
    are_all_monotone = all(
        grid.is_monotone(constraint) and constraint.is_error_constraint
        for constraint in grid.constraints
    )
    total_weight = 1 if are_all_monotone else sum(each.weight for each in grid.constraints)
    is_feasible = grid.meets_min_class_coverage()
    for constraint in grid.constraints:
        is_feasible &= grid.test_constraint(constraint, delta * constraint.weight / total_weight)
    if not is_feasible.any():
        return None
    return grid.argmax_thresholds(np.where(is_feasible, grid.count_accepted(), -1))


class ThresholdGrid:
    """All pairs of candidate thresholds for `targets` on `sample`.

    Results broadcast to one row per negative threshold and one column per positive threshold.
    """

    def __init__(self, sample: Sample, targets: Sequence[Target]) -> None:
        self.sample = sample
        self.constraints = build_constraints(sample, targets)
        self._candidates = build_candidates(sample, targets, CandidateThresholds.from_sample)
        self._negative, self._positive = (each.thresholds for each in self._candidates)
        self._threshold_dependent_cells = {
            cell
            for predicted_class, is_constrained in enumerate(get_constrained_classes(targets))
            if is_constrained
            for cell in CELLS_BY_PREDICTED_CLASS[predicted_class]
        }

    def meets_min_class_coverage(self) -> Bools:
        """Return whether each pair accepts enough of both predicted classes."""
        return meets_min_class_coverage(self.sample, self._negative[:, None], self._positive)

    def count_accepted(self) -> Ints:
        """Return the number of rows that each pair accepts."""
        return np.add(
            *(self._count_cells(self.sample, cells) for cells in CELLS_BY_PREDICTED_CLASS)
        )

    def argmax_thresholds(self, objective: Floats | Ints) -> Thresholds:
        """Return the pair that maximises `objective`. Ties go to the lowest thresholds."""
        flat_index = np.flatnonzero(objective == objective.max())[-1]
        row, column = np.unravel_index(flat_index, objective.shape)
        return Thresholds(negative=self._negative[row], positive=self._positive[column])

    def is_monotone(self, constraint: Constraint) -> bool:
        """Return whether the true rate is monotone in the thresholds, in every population."""
        metric = constraint.metric
        if constraint.target.prevalence:
            return False
        has_fixed_trials = not metric.denominator_cells <= ACCEPTED_CELLS
        return has_fixed_trials or metric.success_cells.isdisjoint(self._threshold_dependent_cells)

    def test_constraint(self, constraint: Constraint, delta: float) -> Bools:
        """Return whether each pair passes, with a family-wise error rate of at most `delta`."""
        metric, sample, tolerance = (
            constraint.metric,
            constraint.sample,
            constraint.target.tolerance,
        )
        if constraint.target.prevalence:
            return self.compute_bounds(constraint, delta) <= tolerance
        size = _get_stratum_size(sample, metric.denominator_cells)
        if metric.is_error_rate:
            failures = self._count_cells(sample, metric.failure_cells, round_up=True)
        else:
            failures = size - self._count_cells(sample, ACCEPTED_CELLS)
        if not metric.denominator_cells <= ACCEPTED_CELLS:
            return failures < _find_critical_failure_count(size, 0, size, tolerance, delta)
        successes = self._count_cells(sample, metric.success_cells)
        if self.is_monotone(constraint):
            return failures < _find_critical_failure_count(
                successes.item(), 1, size, tolerance, delta
            )
        boundary = compute_success_boundary(size, tolerance, delta)
        return successes >= boundary.take(failures, mode="clip")

    def compute_bounds(self, constraint: Constraint, delta: float) -> Floats:
        """Return upper bounds on the failure rate that hold at all pairs simultaneously.

        They do not depend on the target's level. Any is wrong with probability at most `delta`.
        """
        sample = constraint.sample

        def compute_rate_bound(cells: CellSet, denominator: CellSet, alpha: float) -> Floats:
            size = _get_stratum_size(sample, denominator)
            if cells <= ACCEPTED_CELLS:
                counts = self._count_cells(sample, cells)
            else:
                counts = size - self._count_cells(sample, denominator - cells)
            return compute_upper_band(counts, size, alpha)

        return combine_cell_bounds(constraint.target, compute_rate_bound, delta)

    def _count_cells(self, sample: Sample, cells: CellSet, round_up: bool = False) -> Ints:
        """Return the number of rows in `cells` at each pair.

        Cells of both predicted classes are nested only along the path. They are counted at the
        last path point that accepts a subset of what the pair accepts, or with `round_up` at the
        first that accepts a superset.
        """
        if cells <= CELLS_BY_PREDICTED_CLASS[0]:
            return sum_cells(sample.count_cells(self._negative[:, None], np.inf), cells)
        if cells <= CELLS_BY_PREDICTED_CLASS[1]:
            return sum_cells(sample.count_cells(np.inf, self._positive[None, :]), cells)
        rows, columns = self._path
        path_counts = sum_cells(
            sample.count_cells(self._negative[rows], self._positive[columns]), cells
        )
        offset = 0 if round_up else 1
        row_counts, column_counts = (
            path_counts[np.searchsorted(indices, np.arange(indices[-1] + 1) + offset) - offset]
            for indices in (rows, columns)
        )
        combine = np.maximum if round_up else np.minimum
        return np.asarray(combine(row_counts[:, None], column_counts))

    @cached_property
    def _path(self) -> Ints:
        # Lemma 1: a turn may depend only on accepted rows, so no class total may be used here.
        constraints = [each for each in self.constraints if each.is_error_constraint]
        tolerances = np.array([constraint.target.tolerance for constraint in constraints])
        counts = [self._count_failures_and_trials(constraints, index) for index in (0, 1)]

        def get_binding_target(row: int, column: int) -> Target:
            if len(constraints) == 1:
                return constraints[0].target
            failures, trials = counts[0][row] + counts[1][column]
            evidence = np.sqrt(tolerances * trials) - np.sqrt(failures)
            return constraints[int(evidence.argmin())].target

        return build_threshold_path(self._candidates, get_binding_target)

    def _count_failures_and_trials(
        self, constraints: Sequence[Constraint], predicted_class: int
    ) -> Ints:
        """Return one predicted class's counts, with shape (thresholds, 2, constraints)."""
        thresholds = self._candidates[predicted_class].thresholds
        class_cells = CELLS_BY_PREDICTED_CLASS[predicted_class]
        counts = np.zeros((len(thresholds), 2, len(constraints)), dtype=np.int64)
        for index, constraint in enumerate(constraints):
            tables = constraint.sample.count_cells(thresholds, thresholds)
            counts[:, 0, index] = sum_cells(tables, constraint.metric.failure_cells & class_cells)
            counts[:, 1, index] = sum_cells(
                tables, constraint.metric.denominator_cells & class_cells
            )
        return counts


def _get_stratum_size(sample: Sample, cells: CellSet) -> int:
    """Return the size of the predicted or true class that contains `cells`, or else of `sample`."""
    stratum = next(stratum for stratum in _STRATA if cells <= stratum)
    return int(sum_cells(sample.count_cells(ACCEPT_ALL, ACCEPT_ALL), stratum))


def _find_critical_failure_count(
    base_trials: int, trials_per_failure: int, max_failures: int, tolerance: float, delta: float
) -> int:
    """Return the lowest failure count at which the exact binomial test does not pass."""

    def exceeds_delta(failures: int) -> bool:
        trials = base_trials + trials_per_failure * failures
        return bool(compute_p_value(failures, trials, tolerance) > delta)

    return bisect_left(range(max_failures + 1), True, key=exceeds_delta)
