"""The search for independent groups under monotone targets (Theorem 5, docs/guarantees.md)."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from demur_calibration.sample import Sample
from demur_calibration.search.candidates import CandidateThresholds, build_candidates
from demur_calibration.search.constraints import (
    COVERAGE_WEIGHT,
    build_constraints,
    meets_min_class_coverage,
)
from demur_calibration.search.group_counts import GroupBounds, MeanBound
from demur_calibration.targets import Target, are_monotone
from demur_calibration.thresholds import Thresholds


def supports_targets(targets: Sequence[Target]) -> bool:
    """Return whether `targets`, other than `coverage`, are monotone in the same threshold."""
    return are_monotone(target for target in targets if target.metric.is_error_rate)


def allocate_delta(targets: Sequence[Target], delta: float) -> dict[Target, float]:
    """Return each target's δ. Those that worsen in the same direction need not divide it."""
    weights = {target: 1 if target.metric.is_error_rate else COVERAGE_WEIGHT for target in targets}
    total_weight = sum(set(weights.values()))
    return {target: delta * weight / total_weight for target, weight in weights.items()}


def search_thresholds(
    sample: Sample, targets: Sequence[Target], delta: float, mean_bound: MeanBound
) -> Thresholds | None:
    """Return the lowest thresholds that pass every target on all groups, or None if none do.

    `targets` must satisfy `supports_targets`.
    """
    candidates = build_candidates(sample, targets, CandidateThresholds.from_sample)
    path = np.stack(np.broadcast_arrays(*(each.thresholds for each in candidates)), axis=-1)
    bounds = GroupBounds(build_constraints(sample, targets), mean_bound)
    deltas = allocate_delta(targets, delta)

    def has_failure(index: int, is_error_constraint: bool = True) -> bool:
        bounds.set_thresholds(*path[index])
        return any(
            bounds.compute_slack(constraint, deltas[constraint.target]) < 0
            for constraint in bounds.constraints
            if constraint.is_error_constraint == is_error_constraint
        )

    # Bisection has always tested the index before its result, unless the result is 0.
    index = bisect_left(range(len(path)), True, key=has_failure) - 1
    if index < 0 or has_failure(index, is_error_constraint=False):
        return None
    negative, positive = path[index]
    if not meets_min_class_coverage(sample, negative, positive):
        return None
    return Thresholds(negative=negative, positive=positive)
