"""The Poisson-binomial bound on a mean of rates: its level, computed exactly, and its power."""

import numpy as np
import pytest
from scipy import stats

from demur_calibration.stats.confidence_bounds import (
    compute_max_betting_bound,
    compute_mean_upper_bound,
    compute_upper_bound,
)
from demur_calibration.stats.poisson_binomial import (
    compute_poisson_binomial_bound,
    compute_poisson_binomial_cdf,
)

RATE_COUNT = 24


def compute_worst_miscoverage(compute_bound, delta):
    """Return the highest exact probability of a false bound, over distributions on two rates."""
    counts, probabilities = np.arange(RATE_COUNT + 1), np.linspace(0.002, 0.998, 500)[:, None]
    pmf, miscoverages = stats.binom.pmf(counts, RATE_COUNT, probabilities), []
    for low, high in [(0, 1), (0, 0.9), (0, 0.5), (0.02, 1), (0.1, 1), (0.3, 0.8), (0.6, 1)]:
        samples = np.where(np.arange(RATE_COUNT) < counts[:, None], high, low).astype(float)
        bounds = np.array([compute_bound(rates, delta) for rates in samples])
        miscoverages.append((pmf * (bounds < low + probabilities * (high - low))).sum(axis=1).max())
    return max(miscoverages)


@pytest.mark.parametrize("delta", [0.005, 0.2, 0.5])
@pytest.mark.parametrize(
    "compute_bound", [compute_poisson_binomial_bound, compute_max_betting_bound]
)
def test_exact_miscoverage_is_at_most_delta(compute_bound, delta):
    assert 0.9 * delta < compute_worst_miscoverage(compute_bound, delta) <= delta


def test_enumeration_detects_binomial_bound_on_rounded_sum():
    def compute_rounded_bound(rates, delta):
        return compute_upper_bound(np.floor(rates.sum()), len(rates), delta)

    assert compute_worst_miscoverage(compute_rounded_bound, 0.005) > 0.005


@pytest.mark.parametrize("size", [1, 7, 64, 500])
def test_cdf_equals_scipy(size):
    probabilities = np.random.default_rng(size).beta(0.5, 4, size)
    cdf = compute_poisson_binomial_cdf(probabilities, min(size, 60))
    expected = np.cumsum(stats.poisson_binom.pmf(np.arange(min(size, 60) + 1), probabilities))
    np.testing.assert_allclose(cdf, expected, rtol=1e-9)


@pytest.mark.parametrize(("failures", "trials"), [(0, 0), (0, 104), (3, 120), (100, 900), (5, 5)])
def test_binary_rates_give_clopper_pearson(failures, trials):
    rates = (np.arange(trials) < failures).astype(float)
    expected = compute_upper_bound(failures, trials, 0.005)
    assert compute_poisson_binomial_bound(rates, 0.005) == pytest.approx(expected)


@pytest.mark.parametrize("size", [30, 300, 5000])
@pytest.mark.parametrize("shape", [0.02, 0.5, 20])
def test_bound_is_tighter_than_mixture_of_bets(size, shape):
    rates = np.random.default_rng(0).beta(shape, 9 * shape, size)
    bound = compute_poisson_binomial_bound(rates, 0.005)
    assert rates.mean() < bound < compute_mean_upper_bound(rates, 0.005)
