"""Per-group confusion tables under moving thresholds, and bounds on the groups' mean rates."""

from collections.abc import Callable

import numpy as np

from demur_calibration.metrics import CellSet, get_abstention_cells, get_accepted_cells, sum_cells
from demur_calibration.sample import Sample
from demur_calibration.search.constraints import Constraint, combine_cell_bounds
from demur_calibration.thresholds import Thresholds
from demur_calibration.validation import Floats

# (the groups' rates, δ) -> an upper bound on their true mean
MeanBound = Callable[[Floats, float], float]


class GroupConfusionCounts:
    """Each group's confusion table, initially with no row accepted.

    A move updates only the rows between the previous thresholds and the new ones.
    """

    def __init__(self, sample: Sample) -> None:
        assert sample.groups is not None
        self._sample, self._groups = sample, sample.groups
        reject_all = Thresholds(negative=np.finfo(float).max, positive=np.finfo(float).max)
        self._tables = np.asfortranarray(sample.count_cells_by_unit(reject_all))
        order = np.argsort(-sample.confidence)
        # Each of these lists is indexed by predicted class.
        self._sorted_rows = [order[sample.y_pred[order] == index] for index in (0, 1)]
        self._negated_confidences = [-sample.confidence[rows] for rows in self._sorted_rows]
        self._accepted_counts = [0, 0]

    def set_thresholds(self, negative: float, positive: float) -> None:
        """Update the tables to these thresholds."""
        for y_pred, threshold in enumerate((negative, positive)):
            end = int(np.searchsorted(self._negated_confidences[y_pred], -threshold, side="right"))
            start = self._accepted_counts[y_pred]
            rows = self._sorted_rows[y_pred][min(start, end) : max(start, end)]
            sign = 1 if end > start else -1
            groups, y_true = self._groups[rows], self._sample.y_true[rows]
            np.add.at(self._tables, (groups, get_accepted_cells(y_true, y_pred)), sign)
            np.subtract.at(self._tables, (groups, get_abstention_cells(y_true)), sign)
            self._accepted_counts[y_pred] = end

    def compute_rates(self, cells: CellSet, denominator_cells: CellSet) -> Floats:
        """Return the rate of `cells` in each group whose denominator is not 0."""
        trials = sum_cells(self._tables, denominator_cells)
        has_trials = trials > 0
        return np.asarray(sum_cells(self._tables, cells)[has_trials] / trials[has_trials])


class GroupBounds:
    """Upper bounds on each constraint's mean per-group failure rate, at moving thresholds."""

    def __init__(self, constraints: list[Constraint], mean_bound: MeanBound) -> None:
        self.constraints, self._mean_bound = constraints, mean_bound
        samples = dict.fromkeys(constraint.sample for constraint in constraints)
        self._counts_by_sample = {sample: GroupConfusionCounts(sample) for sample in samples}

    def set_thresholds(self, negative: float, positive: float) -> None:
        """Move to these thresholds."""
        for counts in self._counts_by_sample.values():
            counts.set_thresholds(negative, positive)

    def compute_bound(self, constraint: Constraint, delta: float) -> float:
        """Return the bound at the current thresholds, with error probability `delta`."""

        def compute_rate_bound(cells: CellSet, denominator: CellSet, alpha: float) -> Floats:
            rates = self._counts_by_sample[constraint.sample].compute_rates(cells, denominator)
            return np.asarray(self._mean_bound(rates, alpha))

        if constraint.target.prevalence:
            return float(combine_cell_bounds(constraint.target, compute_rate_bound, delta))
        metric = constraint.metric
        return float(compute_rate_bound(metric.failure_cells, metric.denominator_cells, delta))

    def compute_slack(self, constraint: Constraint, delta: float) -> float:
        """Return 1 − bound / tolerance, which is negative if the constraint does not pass."""
        return 1 - self.compute_bound(constraint, delta) / constraint.target.tolerance
