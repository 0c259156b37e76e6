import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from demur_calibration.stats.sequential_boundaries import (
    compute_success_boundary,
    compute_upper_band,
)


def compute_crossing_probability(boundary, trials, rate):
    """An independent trial-by-trial recursion."""
    uncrossed, probability = np.zeros(trials + 1), 0.0
    uncrossed[0] = 1
    failures = np.arange(trials + 1)
    for trial in range(1, trials + 1):
        uncrossed = uncrossed * (1 - rate) + np.roll(uncrossed, 1) * rate
        has_crossed = trial - failures >= boundary.take(failures, mode="clip")
        probability += uncrossed[has_crossed].sum()
        uncrossed[has_crossed] = 0
    return probability


@settings(max_examples=60)
@given(st.integers(0, 700), st.floats(0.002, 0.95), st.floats(1e-6, 0.5))
def test_crossing_probability_at_tolerance_is_at_most_delta(trials, tolerance, delta):
    boundary = compute_success_boundary(trials, tolerance, delta)
    assert compute_crossing_probability(boundary, trials, tolerance) <= delta
    assert (np.diff(boundary) >= 0).all()
    assert (boundary[:-1] + np.arange(len(boundary) - 1) <= trials).all()


def test_boundary_spends_nearly_all_of_delta():
    assert (
        compute_crossing_probability(compute_success_boundary(3000, 0.05, 0.005), 3000, 0.05)
        > 0.0045
    )


def test_zero_failures_need_same_trials_as_exact_test():
    assert compute_success_boundary(59, 0.05, 0.05).tolist() == [59, 60]
    assert compute_success_boundary(58, 0.05, 0.05).tolist() == [59]


@pytest.mark.parametrize("size", [3, 7, 60, 900])
def test_band_covers_all_order_statistics_simultaneously(size):
    points = np.sort(np.random.default_rng(size).random((4000, size)), axis=1)
    band = compute_upper_band(np.arange(size), size, 0.1)
    crossings = (points > band).any(axis=1).sum()
    assert 0.07 * 4000 < crossings <= stats.binom.ppf(0.995, 4000, 0.1)
