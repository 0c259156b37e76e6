"""Appendix E.3: the average distance between bounds and test curves (ADBC)."""

from dataclasses import dataclass

import numpy as np

from benchmarks.reproduction.splits import DELTA, SPLIT_COUNT, Split
from demur_calibration.baselines.bounds import compute_proposition_bound
from demur_calibration.metrics import METRICS
from demur_calibration.sample import Sample
from demur_calibration.validation import Floats

THRESHOLD_COUNT = 30
# Sensitivity and specificity have the distances of fnr and fpr.
METRIC_NAMES = ("risk", "fp", "fn", "fpr", "fnr", "ppv")
FACTORS = {
    "delta": (0.0001, 0.001, 0.005, 0.02, 0.1),
    "rows": (0.1, 0.25, 0.5, 0.75, 1.0),
    "prevalence": (0.1, 0.2, 0.3, 0.4, 0.5),
}


@dataclass(frozen=True)
class Series:
    """ADBC by a factor's value and by metric: the mean over splits, and its 95% margin."""

    mean: Floats
    margin: Floats


def measure_tightness(sample: Sample) -> dict[str, Series]:
    """Return the ADBC series of each factor, with the other factors at their defaults."""
    thresholds = np.linspace(sample.confidence.min(), sample.confidence.max(), THRESHOLD_COUNT)
    series = {}
    for factor, values in FACTORS.items():
        distances = np.array(
            [
                [_compute_adbc(sample, thresholds, seed, **{factor: value}) for value in values]
                for seed in range(SPLIT_COUNT)
            ]
        )
        margin = 1.96 * distances.std(axis=0, ddof=1) / np.sqrt(SPLIT_COUNT)
        series[factor] = Series(distances.mean(axis=0), margin)
    return series


def _compute_adbc(
    sample: Sample,
    thresholds: Floats,
    seed: int,
    delta: float = DELTA,
    rows: float = 1,
    prevalence: float | None = None,
) -> list[float]:
    split = Split.from_sample(
        _subsample_to_prevalence(sample, prevalence, seed) if prevalence else sample, seed
    )
    calibration = split.calibration.select_rows(np.arange(int(rows * len(split.calibration))))
    calibration_counts, test_counts = (
        part.count_cells(thresholds, thresholds) for part in (calibration, split.test)
    )
    distances = []
    for metric in (METRICS[name] for name in METRIC_NAMES):
        failure_bounds = compute_proposition_bound(
            metric, calibration_counts, delta / THRESHOLD_COUNT
        )
        bounds = 1 - failure_bounds if metric.higher_is_better else failure_bounds
        distances.append(float(np.nanmean(np.abs(bounds - metric.compute_rate(test_counts)))))
    return distances


def _subsample_to_prevalence(sample: Sample, prevalence: float, seed: int) -> Sample:
    """Return a subsample whose size is the same for every prevalence in `FACTORS`."""
    rows_by_class = [np.flatnonzero(sample.y_true == label) for label in (0, 1)]
    prevalences = FACTORS["prevalence"]
    size = min(
        len(rows_by_class[0]) / (1 - min(prevalences)), len(rows_by_class[1]) / max(prevalences)
    )
    rng = np.random.default_rng([seed, 1])
    parts = [
        rng.choice(rows, int(fraction * size), replace=False)
        for rows, fraction in zip(rows_by_class, (1 - prevalence, prevalence), strict=True)
    ]
    return sample.select_rows(np.concatenate(parts))
