"""Metrics as functions of coverage, along a sweep through a policy's thresholds."""

from dataclasses import dataclass

import numpy as np

from demur_calibration.estimates import ConfusionCounts
from demur_calibration.metrics import METRICS, Metric
from demur_calibration.sample import Sample
from demur_calibration.thresholds import ACCEPT_ALL, Thresholds
from demur_calibration.validation import Floats

_POINT_COUNT = 24
_MIN_RELATIVE_COVERAGE = 0.1  # As a fraction of the policy's coverage.


def build_threshold_sweep(policy_thresholds: Thresholds, sample: Sample) -> list[Thresholds]:
    """Return threshold pairs from high ones, through `policy_thresholds`, to accepting everything.

    Each predicted class's coverage changes linearly on either side of the policy.
    """
    coverage = float(policy_thresholds.accepts(sample.y_pred, sample.confidence).mean())
    higher_count = int(np.clip(round(_POINT_COUNT * coverage), 4, _POINT_COUNT - 4))
    steps = np.r_[
        np.linspace(_MIN_RELATIVE_COVERAGE, 1, higher_count),
        np.linspace(1, 2, _POINT_COUNT - higher_count + 1)[1:],
    ]
    negative, positive = (
        _build_class_sweep(policy_thresholds.get_threshold(y_pred), sample, y_pred, steps)
        for y_pred in (0, 1)
    )
    pairs = zip(negative.tolist(), positive.tolist(), strict=True)
    return list(dict.fromkeys(Thresholds(negative=n, positive=p) for n, p in pairs))


def _build_class_sweep(threshold: float, sample: Sample, y_pred: int, steps: Floats) -> Floats:
    confidence = sample.confidence[(sample.y_pred == y_pred) & ~np.isnan(sample.confidence)]
    if confidence.size == 0:
        return np.full(len(steps), threshold)
    coverages = np.interp(steps, [0, 1, 2], [0, np.mean(confidence >= threshold), 1])
    sweep = np.quantile(confidence, 1 - coverages, method="lower")
    sweep = np.where(steps < 1, np.maximum(sweep, threshold), np.minimum(sweep, threshold))
    return np.select([steps == 1, steps == 2], [threshold, ACCEPT_ALL], sweep)


@dataclass(frozen=True, eq=False)
class Curve:
    """One metric and its confidence limits along a sweep; NaN where its denominator is empty."""

    coverage: Floats
    value: Floats
    low: Floats
    high: Floats


@dataclass(frozen=True, eq=False)
class ThresholdSweep:
    """One sample's confusion counts at each threshold pair of a sweep."""

    counts_by_point: list[ConfusionCounts]

    @classmethod
    def from_sample(cls, sample: Sample, sweep: list[Thresholds]) -> ThresholdSweep:
        """Count `sample` at each threshold pair of `sweep`."""
        return cls([ConfusionCounts.from_sample(sample, thresholds) for thresholds in sweep])

    def compute_curve(self, metric: Metric, alpha: float, prevalence: float | None = None) -> Curve:
        """Return `metric` at `prevalence`, with pointwise intervals of miscoverage `alpha`."""
        points = [
            counts.estimate_rate(metric, alpha, prevalence) for counts in self.counts_by_point
        ]
        value, low, high = np.array([(p.value, p.low, p.high) for p in points], dtype=float).T
        coverage = np.array(
            [counts.compute_rate(METRICS["coverage"]) for counts in self.counts_by_point]
        )
        has_limits = ~np.isnan(value) & self.counts_by_point[0].has_intervals
        return Curve(coverage, value, *np.where(has_limits, [low, high], np.nan))
