"""An upper bound on a mean of rates that extends Clopper–Pearson (Lemma 3, docs/guarantees.md)."""

import math

import numpy as np

from demur_calibration.stats.confidence_bounds import compute_max_betting_bound, compute_upper_bound
from demur_calibration.validation import Floats

# The exact statistic costs time in proportion to the sum of the rates.
MAX_EXACT_RATE_SUM = 100
# Counts further above the sum of the rates hardly ever give the lowest bound.
_EXTRA_COUNTS = 2
# Far above the underflow limit, so that every probability used has full precision.
_MIN_PROBABILITY = 1e-100


def compute_poisson_binomial_bound(rates: Floats, delta: float) -> float:
    """Return an upper bound on the mean of i.i.d. `rates` in [0, 1]; 1 if there are none.

    It is below the mean with probability at most `delta`. If every rate is 0 or 1, and their sum
    is at most `MAX_EXACT_RATE_SUM`, it is the Clopper–Pearson bound.
    """
    rate_sum = rates.sum()
    if rate_sum > MAX_EXACT_RATE_SUM:
        return compute_max_betting_bound(rates, delta)
    cdf = compute_poisson_binomial_cdf(rates[rates > 0], math.ceil(rate_sum) + _EXTRA_COUNTS)
    counts = np.flatnonzero(cdf > _MIN_PROBABILITY)
    return float(compute_upper_bound(counts, len(rates), delta * cdf[counts]).min())


def compute_poisson_binomial_cdf(probabilities: Floats, max_count: int) -> Floats:
    """Return P(at most k events) for k from 0, up to `max_count` or until it reaches 1.

    The events are independent, with `probabilities`. Direct convolution keeps the relative
    precision of the lower tail, and blocks of √n events reduce it to 2√n array operations.
    """
    block_size = math.isqrt(len(probabilities)) + 1
    blocks = np.zeros((block_size, block_size))
    blocks.flat[: len(probabilities)] = probabilities
    block_pmfs = np.zeros((block_size, min(block_size, max_count) + 1))
    block_pmfs[:, 0] = 1
    for column in blocks.T[:, :, None]:
        shifted = block_pmfs[:, :-1] * column
        block_pmfs *= 1 - column
        block_pmfs[:, 1:] += shifted
    pmf = np.ones(1)
    for block_pmf in block_pmfs:
        pmf = np.convolve(pmf, block_pmf)[: max_count + 1]
    return np.minimum(np.cumsum(pmf), 1)
