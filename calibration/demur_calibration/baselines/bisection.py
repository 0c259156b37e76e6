"""Algorithm 1 of the paper: bisection over the confidence range.

δ is divided over every reachable midpoint, so validity depends neither on the midpoints visited
nor on the monotonicity of the bound.
"""

from collections.abc import Sequence

import numpy as np

from demur_calibration.baselines.bounds import compute_proposition_bound
from demur_calibration.baselines.grid import GridBounds, build_grid_thresholds
from demur_calibration.sample import Sample
from demur_calibration.targets import Target
from demur_calibration.thresholds import Thresholds
from demur_calibration.validation import Bools

STEP_COUNT = 6  # K₁


def search_thresholds(sample: Sample, targets: Sequence[Target], delta: float) -> Thresholds | None:
    """Return the lowest visited midpoint that passes every target, or None if none does.

    Raises:
        BadInput: As `GridBounds.from_sample`.
    """
    midpoints = build_grid_thresholds(np.arange(1, 2**STEP_COUNT) / 2**STEP_COUNT, sample.kind)
    grid = GridBounds.from_sample(midpoints, sample, targets, delta)
    has_too_few_rows = np.any([_has_too_few_rows(grid, target) for target in targets], axis=0)
    should_descend = grid.admissible | has_too_few_rows
    low, high, visited = -1, len(midpoints), []
    for _ in range(STEP_COUNT):
        middle = (low + high) // 2
        visited.append(middle)
        low, high = (low, middle) if should_descend[middle] else (middle, high)
    return grid.get_lowest_admissible(visited)


def _has_too_few_rows(grid: GridBounds, target: Target) -> Bools:
    """Return where `target` would not pass even with no errors, so only a lower threshold helps."""
    metric = target.metric
    if not metric.is_error_rate:
        return ~grid.meets_target(target)
    error_free_counts = grid.counts.copy()
    error_free_counts[:, sorted(metric.failure_cells)] = 0
    error_free_counts[:, min(metric.success_cells)] += metric.count_failures(grid.counts)
    bounds = compute_proposition_bound(metric, error_free_counts, grid.delta_per_bound)
    return bounds > target.tolerance
