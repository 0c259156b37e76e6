"""The search for independent groups: a fixed-sequence test (Theorem 4, docs/guarantees.md)."""

import math
from collections.abc import Sequence

import numpy as np

from demur_calibration.sample import Sample
from demur_calibration.search.constraints import build_constraints, meets_min_class_coverage
from demur_calibration.search.group_counts import GroupBounds, MeanBound
from demur_calibration.search.pilot import PILOT_FRACTION, Pilot
from demur_calibration.stats.confidence_bounds import compute_min_trials
from demur_calibration.targets import Target
from demur_calibration.thresholds import Thresholds
from demur_calibration.validation import Floats

# The start points are these quantiles of a softmax over the expected slack along the path.
START_QUANTILES = (0.4, 0.85)
SLACK_TEMPERATURE = 0.4
# Each start point's fraction of δ. They must sum to 1.
START_WEIGHTS = (0.7, 0.3)


def search_thresholds(
    sample: Sample, targets: Sequence[Target], delta: float, seed: int, mean_bound: MeanBound
) -> Thresholds | None:
    """Return the last point of the pilot's path that passes every target, or None if none does.

    Each start point adds its fraction of `delta`. A point that passes carries the available δ
    over to the next point; one that fails resets it to 0. `seed` selects the pilot groups.
    """
    pilot = Pilot.from_sample(sample, targets, delta, seed)
    bounds = GroupBounds(build_constraints(pilot.test_sample, targets), mean_bound)
    thresholds, available_delta = None, 0.0
    for (negative, positive), weight in zip(pilot.path, _allocate_delta(pilot), strict=True):
        available_delta += weight * delta
        if not available_delta:
            continue
        bounds.set_thresholds(negative, positive)
        if any(bounds.compute_slack(each, available_delta) < 0 for each in bounds.constraints):
            available_delta = 0
        elif meets_min_class_coverage(sample, negative, positive):
            thresholds = Thresholds(negative=negative, positive=positive)
    return thresholds


def compute_min_group_count(tolerance: float, delta: float) -> int:
    """Return the groups needed, on average over pilots, to pass a start point with no failure."""
    test_count = compute_min_trials(tolerance, max(START_WEIGHTS) * delta)
    return math.ceil(test_count / (1 - PILOT_FRACTION))


def _allocate_delta(pilot: Pilot) -> Floats:
    """Return each path point's fraction of δ, which is 0 except at the start points."""
    slack = pilot.slack.min(axis=1) - 1e3 * ~pilot.has_min_class_coverage
    cumulative_weights = np.cumsum(np.exp((slack - slack.max()) / SLACK_TEMPERATURE))
    starts = np.searchsorted(cumulative_weights, cumulative_weights[-1] * np.array(START_QUANTILES))
    return np.bincount(starts, START_WEIGHTS, minlength=len(slack)).astype(np.float64)
