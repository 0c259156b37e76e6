"""The search for the tightest bound on one metric, subject to a minimum coverage."""

from dataclasses import dataclass

import numpy as np

from demur_calibration.metrics import Metric
from demur_calibration.sample import Sample
from demur_calibration.search.constraints import (
    COVERAGE_WEIGHT,
    build_constraints,
    meets_min_class_coverage,
)
from demur_calibration.search.group_counts import GroupBounds, MeanBound
from demur_calibration.search.iid import ThresholdGrid
from demur_calibration.search.pilot import Pilot
from demur_calibration.targets import Target
from demur_calibration.thresholds import Thresholds

CANDIDATE_COUNT = 6
SIGNIFICANT_DIGITS = 3
# The objective's tolerance while the path is planned. The validity of the bound is unaffected.
_NOMINAL_TOLERANCE = 0.05
# The first candidate lies slightly before the pilot expects the coverage target to pass.
_MIN_COVERAGE_SLACK = -0.15


@dataclass(frozen=True)
class BestBound:
    """A pair of thresholds, and the tightest target that is certified there."""

    thresholds: Thresholds
    target: Target


def search_best_bound(
    sample: Sample,
    metric: Metric,
    coverage_target: Target,
    delta: float,
    seed: int,
    mean_bound: MeanBound,
) -> BestBound | None:
    """Minimise the bound on the failure rate of `metric`, subject to `coverage_target`.

    Args:
        sample: The calibration data.
        metric: The error metric to bound.
        coverage_target: The minimum coverage. Its prevalence applies to `metric` too.
        delta: The maximum probability that the bound or the coverage target is violated.
        seed: Selects the pilot, if `sample` has groups.
        mean_bound: Bounds the mean of the groups' rates, if `sample` has groups.

    Returns:
        None if no pair passes the coverage target with a bound below 1.
    """
    objective = Target(metric, 0.5).with_tolerance(_NOMINAL_TOLERANCE)
    objective = objective.with_prevalence(coverage_target.prevalence)
    population_delta = delta / (1 + len(sample.subgroups))
    deltas = {
        coverage_target: population_delta * COVERAGE_WEIGHT,
        objective: population_delta * (1 - COVERAGE_WEIGHT),
    }
    if sample.groups is None:
        bound, thresholds = _search_iid(sample, objective, deltas)
    else:
        bound, thresholds = _search_grouped(sample, objective, deltas, seed, mean_bound)
    target = objective.with_rounded_tolerance(bound, SIGNIFICANT_DIGITS)
    return BestBound(thresholds, target) if target.tolerance < 1 else None


def _search_iid(
    sample: Sample, objective: Target, deltas: dict[Target, float]
) -> tuple[float, Thresholds]:
    grid = ThresholdGrid(sample, list(deltas))
    # An infeasible pair gets the trivial bound 1.
    bounds = np.where(grid.meets_min_class_coverage(), 0.0, 1.0)
    for constraint in grid.constraints:
        delta = deltas[constraint.target]
        if constraint.target == objective:
            bounds = np.maximum(bounds, grid.compute_bounds(constraint, delta))
        else:
            bounds = np.where(grid.test_constraint(constraint, delta), bounds, 1)
    return bounds.min(), grid.argmax_thresholds(-bounds)


def _search_grouped(
    sample: Sample, objective: Target, deltas: dict[Target, float], seed: int, mean_bound: MeanBound
) -> tuple[float, Thresholds]:
    targets = list(deltas)
    pilot = Pilot.from_sample(sample, targets, deltas[objective], seed)
    bounds = GroupBounds(build_constraints(pilot.test_sample, targets), mean_bound)
    is_coverage = np.array([constraint.target != objective for constraint in bounds.constraints])
    is_nearly_feasible = pilot.slack[:, is_coverage].min(axis=1) > _MIN_COVERAGE_SLACK
    start = int(np.argmax(is_nearly_feasible & pilot.has_min_class_coverage))
    offsets = np.linspace(0, 1, CANDIDATE_COUNT) ** 2 * (len(pilot.path) - 1 - start)
    results = []
    for negative, positive in pilot.path[start + offsets.round().astype(np.int64)]:
        bounds.set_thresholds(negative, positive)
        bound = 0.0 if meets_min_class_coverage(sample, negative, positive) else 1.0
        for constraint in bounds.constraints:
            delta = deltas[constraint.target]
            if constraint.target == objective:
                bound = max(bound, bounds.compute_bound(constraint, delta / CANDIDATE_COUNT))
            elif bounds.compute_slack(constraint, delta) < 0:
                bound = max(bound, 1)
        results.append((bound, Thresholds(negative=negative, positive=positive)))
    return min(reversed(results), key=lambda result: result[0])
