"""Point estimates and confidence intervals of a metric at fixed thresholds."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from demur_calibration.metrics import CellSet, Metric, sum_cells
from demur_calibration.sample import Sample
from demur_calibration.search.constraints import RateBound, combine_cell_bounds
from demur_calibration.stats import confidence_bounds
from demur_calibration.targets import Prevalence, Target
from demur_calibration.thresholds import Thresholds
from demur_calibration.validation import Floats, Ints
from demur_core.base_model import FrozenModel


class Estimate(FrozenModel):
    """An observed rate, and a confidence interval for the true rate."""

    value: float | None
    """For grouped data, the mean of the groups' rates. None if the denominator is 0."""
    low: float
    high: float
    events: int
    trials: int
    """`events` and `trials` are unweighted row counts, whatever the unit and the prevalence."""


@dataclass(frozen=True, eq=False)
class ConfusionCounts:
    """The confusion table of a sample at one pair of thresholds, and that of each group."""

    counts: Ints
    group_counts: Ints | None
    max_group_size: float | None = None
    """As in `Sample`. If set, a rate is a ratio of totals, not the mean of the groups' rates."""

    @classmethod
    def from_sample(cls, sample: Sample, thresholds: Thresholds) -> Self:
        """Count the cells of `sample` at `thresholds`."""
        group_counts = None if sample.groups is None else sample.count_cells_by_unit(thresholds)
        counts = sample.count_cells(thresholds.negative, thresholds.positive)
        return cls(counts, group_counts, sample.max_group_size)

    @property
    def has_intervals(self) -> bool:
        """False if group sizes are unbounded: no interval narrower than [0, 1] is then valid."""
        return self.max_group_size != math.inf

    def compute_rate(self, metric: Metric, prevalence: float | None = None) -> float:
        """Return the observed rate, reweighted to `prevalence` if given; NaN with no trials."""
        return _evaluate_rate(
            metric, metric.numerator_cells, prevalence, self._compute_mean_rate, 0
        )

    def estimate_rate(
        self, metric: Metric, alpha: float, prevalence: float | None = None
    ) -> Estimate:
        """Return the observed rate with a two-sided confidence interval.

        Args:
            metric: The metric to estimate.
            alpha: The miscoverage probability. Each side of the interval gets half.
            prevalence: The positive-class fraction to reweight to, if any.
        """
        complement_bound, upper_bound = (
            _evaluate_rate(metric, cells, prevalence, self._compute_upper_bound, alpha / 2)
            for cells in (metric.denominator_cells - metric.numerator_cells, metric.numerator_cells)
        )
        value = self.compute_rate(metric, prevalence)
        return Estimate(
            value=None if np.isnan(value) else value,
            low=1 - complement_bound,
            high=upper_bound,
            events=int(metric.count_events(self.counts)),
            trials=int(metric.count_trials(self.counts)),
        )

    def _compute_rates(self, cells: CellSet, denominator: CellSet) -> Floats:
        """Return the rate of each group that has trials, or the single pooled rate."""
        if self.group_counts is None or self.max_group_size:
            tables = self.counts[None]
        else:
            tables = self.group_counts
        events, trials = sum_cells(tables, cells), sum_cells(tables, denominator)
        return np.asarray(events[trials > 0] / trials[trials > 0])

    def _compute_mean_rate(self, cells: CellSet, denominator: CellSet, _delta: float) -> Floats:
        rates = self._compute_rates(cells, denominator)
        return np.asarray(rates.mean() if rates.size else np.nan)

    def _compute_upper_bound(self, cells: CellSet, denominator: CellSet, delta: float) -> Floats:
        if self.group_counts is None or self.max_group_size == 1:
            events, trials = sum_cells(self.counts, cells), sum_cells(self.counts, denominator)
            return confidence_bounds.compute_upper_bound(events, trials, delta)
        if self.max_group_size is None:
            rates = self._compute_rates(cells, denominator)
            return np.asarray(confidence_bounds.compute_mean_upper_bound(rates, delta))
        if not self.has_intervals:
            return np.asarray(1.0)
        events = sum_cells(self.group_counts, cells)
        trials = sum_cells(self.group_counts, denominator)
        max_trials = int(self.max_group_size)
        return np.asarray(
            confidence_bounds.compute_ratio_upper_bound(events, trials, max_trials, delta)
        )


def _evaluate_rate(
    metric: Metric, cells: CellSet, prevalence: float | None, rate_function: RateBound, delta: float
) -> float:
    """Apply `rate_function` to `cells` among the metric's trials; per class at a `prevalence`."""
    if prevalence is None:
        return float(rate_function(cells, metric.denominator_cells, delta))
    failure_metric = replace(metric, numerator_cells=cells, higher_is_better=False)
    target = Target(failure_metric, 1, Prevalence(prevalence, prevalence))
    with np.errstate(invalid="ignore"):
        return float(combine_cell_bounds(target, rate_function, delta))
