"""The pilot split: a random subset of the groups fixes the path on which the rest are tested."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from demur_calibration.metrics import (
    CELLS_BY_PREDICTED_CLASS,
    ERROR_CELL_BY_PREDICTED_CLASS,
    Cell,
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
    meets_min_class_coverage,
)
from demur_calibration.search.group_counts import GroupBounds
from demur_calibration.targets import Target
from demur_calibration.thresholds import ACCEPT_ALL, Thresholds
from demur_calibration.validation import Bools, Floats

PILOT_FRACTION = 0.08
MAX_PILOT_GROUPS = 2000
SMOOTHED_RATE_WEIGHT = 2


@dataclass(frozen=True)
class Pilot:
    """A path of threshold pairs planned on the pilot groups, and the groups left to test it on."""

    test_sample: Sample
    path: Floats
    """Non-increasing (negative, positive) thresholds, with shape (points, 2)."""
    has_min_class_coverage: Bools
    """Whether each point meets the minimum class coverage on the pilot groups."""
    slack: Floats
    """The slack expected on `test_sample`, with shape (points, constraints)."""

    @classmethod
    def from_sample(
        cls, sample: Sample, targets: Sequence[Target], delta: float, seed: int
    ) -> Self:
        """Split the groups of `sample` by `seed`, and plan a test of `targets` at `delta`."""
        assert sample.groups is not None
        group_count = sample.unit_count
        pilot_size = min(int(np.ceil(PILOT_FRACTION * group_count)), MAX_PILOT_GROUPS)
        is_pilot = (_create_rng(sample, seed).permutation(group_count) < pilot_size)[sample.groups]
        pilot = sample.select_rows(is_pilot)
        size_ratio = max(group_count - pilot_size, 1) / pilot_size
        mean_bound = partial(_approximate_mean_bound, size_ratio=size_ratio)
        constraints = build_constraints(pilot, targets)
        path = _plan_path(GroupBounds(constraints, mean_bound), pilot, targets, delta)
        bounds, slack = GroupBounds(constraints, mean_bound), []
        for point in path:
            bounds.set_thresholds(*point)
            slack.append([bounds.compute_slack(constraint, delta) for constraint in constraints])
        has_min_class_coverage = meets_min_class_coverage(pilot, *path.T)
        return cls(sample.select_rows(~is_pilot), path, has_min_class_coverage, np.array(slack))


def _create_rng(sample: Sample, seed: int) -> np.random.Generator:
    """Seed with the data too, or the pilot would always be the same ranks of the sorted ids."""
    tables = sample.count_cells_by_unit(Thresholds(negative=ACCEPT_ALL, positive=ACCEPT_ALL))
    # Adding 0.0 normalises -0.0.
    content = np.concatenate([tables.ravel(), *sample.sorted_confidences]) + 0.0
    return np.random.default_rng([seed, *hashlib.sha256(content.astype("<f8").tobytes()).digest()])


def _plan_path(
    bounds: GroupBounds, pilot: Sample, targets: Sequence[Target], delta: float
) -> Floats:
    candidates = build_candidates(pilot, targets, CandidateThresholds.from_pilot)
    negative, positive = (each.thresholds for each in candidates)
    error_constraints = [each for each in bounds.constraints if each.is_error_constraint]
    expected_tables = [
        _compute_expected_tables(pilot, index, candidates[index]) for index in (0, 1)
    ]

    def get_binding_target(row: int, column: int) -> Target:
        bounds.set_thresholds(negative[row], positive[column])
        table = expected_tables[0][row] + expected_tables[1][column]

        def compute_bound_to_tolerance_ratio(constraint: Constraint) -> float:
            # The pilot has few errors, so the smoothed rate is added to reduce the variance.
            metric = constraint.metric
            smoothed_rate = metric.count_failures(table) / (metric.count_trials(table) + 1e-9)
            bound = bounds.compute_bound(constraint, delta) + SMOOTHED_RATE_WEIGHT * smoothed_rate
            return float(bound) / constraint.target.tolerance

        return max(error_constraints, key=compute_bound_to_tolerance_ratio).target

    rows, columns = build_threshold_path(candidates, get_binding_target)
    return np.stack([negative[rows], positive[columns]], axis=-1)


def _compute_expected_tables(
    pilot: Sample, predicted_class: int, candidates: CandidateThresholds
) -> Floats:
    """Return one predicted class's cells at each threshold, under the smoothed error rates."""
    cells = CELLS_BY_PREDICTED_CLASS[predicted_class]
    accepted = sum_cells(pilot.count_cells(candidates.thresholds, candidates.thresholds), cells)
    errors = np.cumsum(np.diff(accepted, prepend=0) * np.minimum(candidates.error_rates, 0.6))
    tables = np.zeros((len(accepted), len(Cell)))
    for cell in cells:
        is_error = cell == ERROR_CELL_BY_PREDICTED_CLASS[predicted_class]
        tables[:, cell] = errors if is_error else accepted - errors
    return tables


def _approximate_mean_bound(rates: Floats, delta: float, size_ratio: float) -> float:
    """Approximate the betting bound on `size_ratio` times as many rates. Only for planning."""
    log_term = np.log(2 / delta) / (size_ratio * (len(rates) + 0.5))
    if not len(rates):
        return float(1 + log_term)
    mean = rates.mean()
    return float(mean + np.sqrt(2 * rates.var() * log_term) + log_term * (1 - mean) * 0.7)
