"""The results that the paper reports, and the corresponding results of this implementation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.reproduction.splits import DELTA, Split
from demur_calibration.baselines import bisection, grid
from demur_calibration.baselines.bounds import FailureBound, compute_proposition_bound
from demur_calibration.metrics import METRICS
from demur_calibration.sample import Sample
from demur_calibration.search.method import Method
from demur_calibration.targets import PolicySpec, Target, parse_targets
from demur_calibration.validation import Floats


@dataclass(frozen=True)
class PublishedResult:
    """The threshold, the coverage, or both, that the paper reports for `targets` on `table`."""

    table: str
    targets: str
    method: str
    threshold: float | None = None
    coverage: float | None = None


PUBLISHED_RESULTS = [
    PublishedResult("he-cnn-sr", "risk<=0.05", "dichotomy", threshold=0.852),
    PublishedResult("he-cnn-sr", "fpr<=0.05", "grid", threshold=0.931),
    PublishedResult(
        "he-cnn-sr", "sensitivity>=0.985 fp<=0.035", "grid", threshold=0.91, coverage=0.75
    ),
    PublishedResult("he-cnn-sr", "fp<=0.01", "dichotomy", coverage=0.35),
    PublishedResult("cifar-cnn-sr", "fnr<=0.14", "grid", coverage=0.4),
    PublishedResult("cifar-cnn-sr", "fp<=0.04 fnr<=0.13", "grid", threshold=0.89),
]


@dataclass(frozen=True)
class MethodResults:
    """One method's thresholds and test coverage, for each split on which it found a policy."""

    negative: Floats
    positive: Floats
    test_coverage: Floats


def evaluate_method(method_name: str, targets: str, splits: Sequence[Split]) -> MethodResults:
    """Calibrate and test on each split. As in the paper, each of `targets` gets a whole δ."""
    spec = PolicySpec(parse_targets(targets))
    method = Method(method_name, DELTA * len(spec.targets), seed=0)
    rows = []
    for split in splits:
        if policy := method.find_policy(split.calibration, spec, "image"):
            pair = (policy.thresholds.negative, policy.thresholds.positive)
            coverage = METRICS["coverage"].compute_rate(split.test.count_cells(*pair))
            rows.append((*pair, float(coverage)))
    return MethodResults(*np.array(rows).reshape(-1, 3).T)


@dataclass(frozen=True)
class BoundVariants:
    """A bound under three interpretations of the paper. The arrays have one value per split."""

    as_printed: Floats
    undivided: Floats
    undivided_all_rows: float


def compute_bound_variants(
    target: Target,
    thresholds: Floats,
    sample: Sample,
    splits: Sequence[Split],
    point_count: int,
    bound: FailureBound = compute_proposition_bound,
) -> BoundVariants:
    """Return the best bound among `thresholds`, with δ divided by `point_count` and undivided."""

    def compute_best_bound(data: Sample, delta: float) -> float:
        counts = data.count_cells(thresholds, thresholds)
        failure_bound = float(bound(target.metric, counts, delta).min())
        return 1 - failure_bound if target.metric.higher_is_better else failure_bound

    return BoundVariants(
        np.array([compute_best_bound(split.calibration, DELTA / point_count) for split in splits]),
        np.array([compute_best_bound(split.calibration, DELTA) for split in splits]),
        compute_best_bound(sample, DELTA),
    )


def compute_published_bounds(
    result: PublishedResult, sample: Sample, splits: Sequence[Split]
) -> dict[Target, BoundVariants]:
    """Return each target's bounds at the published threshold, or else at the published coverage."""
    threshold = result.threshold or np.quantile(sample.confidence, 1 - (result.coverage or 1))
    point_count = grid.GRID_POINTS if result.method == "grid" else 2**bisection.STEP_COUNT - 1
    return {
        target: compute_bound_variants(target, np.array([threshold]), sample, splits, point_count)
        for target in parse_targets(result.targets)
    }
