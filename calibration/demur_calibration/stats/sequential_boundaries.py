"""Exact alpha-spending boundaries and simultaneous bands (Theorems 1 and 3, docs/guarantees.md)."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from demur_calibration.validation import Floats, Ints

LOOK_COUNT = 200
BAND_LOOK_COUNT = 600
# The exponent of the spending function: nearly linear, and slightly faster in the early trials.
SPENDING_POWER = 0.75
# Smaller probabilities are truncated. The reserved part of δ far exceeds them and the rounding.
_MIN_PROBABILITY = 1e-24
_RESERVED_DELTA_FRACTION = 1e-6


@dataclass(frozen=True)
class _CountDistribution:
    """The probabilities of the counts `min_count`, `min_count + 1`, and so on."""

    min_count: int
    probabilities: Floats

    @property
    def counts(self) -> Ints:
        return self.min_count + np.arange(len(self.probabilities))

    def convolve(self, other: _CountDistribution) -> _CountDistribution:
        probabilities = np.convolve(self.probabilities, other.probabilities)
        first, last = np.flatnonzero(probabilities > _MIN_PROBABILITY)[[0, -1]]
        min_count = self.min_count + other.min_count + first
        return _CountDistribution(min_count, probabilities[first : last + 1])


@lru_cache(maxsize=256)
def compute_success_boundary(max_trials: int, tolerance: float, delta: float) -> Ints:
    """Compute the boundary of a sequential test that the failure rate is at most `tolerance`.

    Args:
        max_trials: The trial count at the last look.
        tolerance: The failure rate under the null hypothesis.
        delta: The maximum probability, at that rate, of reaching the boundary at any look.

    Returns:
        At index k, the success count that passes with k failures. The last element is unreachable,
        and applies to every larger k. The array is cached: do not modify it.
    """
    look_fractions = np.linspace(0, 1, LOOK_COUNT + 1) ** 2
    looks = np.unique(np.ceil(max_trials * look_fractions).astype(np.int64))
    steps = np.diff(looks)
    increments = {step: _build_binomial(step, tolerance) for step in set(steps.tolist())}
    budgets = delta * (looks[1:] / max(max_trials, 1)) ** SPENDING_POWER
    max_failures = _spend_alpha([increments[step] for step in steps], budgets)
    # The proof requires both counts to be non-decreasing from look to look.
    successes = np.maximum.accumulate(looks[1:] - np.maximum(max_failures, 0))
    max_failures = np.where(max_failures < 0, -1, looks[1:] - successes)
    first_looks = np.searchsorted(max_failures, np.arange(max_failures.max(initial=-1) + 1))
    return np.append(successes[first_looks], max_trials + 1)


def compute_upper_band(counts: Ints, size: int, delta: float) -> Floats:
    """Compute simultaneous upper bounds on the probabilities of nested sets.

    Args:
        counts: The number of observations in each set.
        size: The total number of observations.
        delta: The maximum probability that any of the bounds is wrong.
    """
    if not size:
        return np.ones(counts.shape)
    fractions, max_counts = _compute_band_boundary(size, delta)
    return fractions[np.searchsorted(max_counts, counts)]


@lru_cache(maxsize=256)
def _compute_band_boundary(size: int, delta: float) -> tuple[Floats, Ints]:
    """Return candidate upper bounds, and the highest count for which each is valid."""
    # The candidates are densest near 0 and 1, where a small step is a large relative change.
    start = min(1 / size, 0.25) ** 0.25
    lower_half = np.linspace(start, 1, BAND_LOOK_COUNT // 2, endpoint=False) ** 4 / 2
    fractions = np.concatenate([lower_half, [0.5], 1 - lower_half[::-1]])
    # Uniform points are a Poisson process conditioned on a total of `size` points.
    increments = [_build_poisson(size * step) for step in np.diff(fractions, prepend=0)]
    log_odds = special.logit(fractions)
    budgets = delta * (log_odds - log_odds[0]) / (log_odds[-1] - log_odds[0])
    max_counts = _spend_alpha(increments, budgets, condition=(size, size * (1 - fractions)))
    return np.append(fractions, 1), max_counts


def _spend_alpha(
    increments: Iterable[_CountDistribution],
    budgets: Floats,
    condition: tuple[int, Floats] | None = None,
) -> Ints:
    """Return the highest lower boundary whose crossing probability stays within `budgets`.

    Args:
        increments: The distribution of the count's increase before each look.
        budgets: The cumulative crossing probability allowed at each look.
        condition: For a Poisson process conditioned on its total: that total, and the mean
            count that remains after each look.

    Returns:
        The highest count that crosses at each look, or -1 if none does.
    """
    uncrossed = _CountDistribution(0, np.ones(1))
    alpha_spent, max_count, boundary = 0.0, -1, []
    for look, increment in enumerate(increments):
        uncrossed = uncrossed.convolve(increment)
        probabilities = uncrossed.probabilities
        if condition:
            total, remaining_means = condition
            log_remaining = _compute_poisson_log_pmf(
                total - uncrossed.counts, remaining_means[look]
            )
            log_total = _compute_poisson_log_pmf(np.array(total), total)
            probabilities = probabilities * np.exp(log_remaining - log_total)
        cumulative = np.cumsum(probabilities[:-1])
        available = budgets[look] * (1 - _RESERVED_DELTA_FRACTION) - alpha_spent
        if cutoff := int(np.searchsorted(cumulative, available)):
            alpha_spent += cumulative[cutoff - 1]
            uncrossed = _CountDistribution(
                uncrossed.min_count + cutoff, uncrossed.probabilities[cutoff:]
            )
            max_count = uncrossed.min_count - 1
        boundary.append(max_count)
    return np.array(boundary, dtype=np.int64)


def _get_truncated_support(mean: float, max_count: float) -> Ints:
    radius = 11 * mean**0.5 + 40  # By Bernstein's inequality, the tails beyond are negligible.
    return np.arange(int(max(mean - radius, 0)), int(min(mean + radius, max_count)) + 1)


def _build_binomial(trials: int, rate: float) -> _CountDistribution:
    counts = _get_truncated_support(trials * rate, trials)
    log_coefficients = -np.log1p(trials) - special.betaln(counts + 1, trials - counts + 1)
    log_pmf = log_coefficients + counts * np.log(rate) + (trials - counts) * np.log1p(-rate)
    return _CountDistribution(int(counts[0]), np.exp(log_pmf))


def _build_poisson(mean: float) -> _CountDistribution:
    counts = _get_truncated_support(mean, np.inf)
    return _CountDistribution(int(counts[0]), np.exp(_compute_poisson_log_pmf(counts, mean)))


def _compute_poisson_log_pmf(counts: Ints, mean: float) -> Floats:
    return np.asarray(counts * np.log(mean) - mean - special.gammaln(counts + 1))
