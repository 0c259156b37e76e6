"""One-sided confidence bounds: exact for a binomial rate, and by betting for a bounded mean.

Each bound is wrong with probability at most `delta`. The binomial functions broadcast.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from demur_calibration.validation import Floats, Ints

# A mixture of constant betting fractions. Large ones have most power where the rates are near 0,
# as patients' error rates usually are; small ones suit large samples close to the target.
BETTING_FRACTIONS = np.array([0.999, 0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.05, 0.02])
MIXTURE_WEIGHTS = np.array([0.40, 0.15, 0.13, 0.11, 0.08, 0.06, 0.04, 0.02, 0.01])
# The fractions of which the best is selected: evenly spaced log odds, and nearly 1.
_DENSE_BETTING_FRACTIONS = special.expit([*np.arange(-6, 4, 0.3), 7])
_ROOT_TOLERANCE = 1e-9


def compute_p_value(failures: ArrayLike, trials: ArrayLike, rate: ArrayLike) -> Floats:
    """Return P(Binomial(`trials`, `rate`) ≤ `failures`), which is 1 if `trials` is 0."""
    successes = np.subtract(trials, failures)
    tail = special.betainc(np.maximum(successes, 1), np.add(failures, 1), np.subtract(1, rate))
    return np.where(successes > 0, tail, 1.0)


def compute_upper_bound(events: ArrayLike, trials: ArrayLike, delta: ArrayLike) -> Floats:
    """Return the Clopper–Pearson upper bound on the event rate; 1 if `trials` is 0."""
    non_events = np.subtract(trials, events)
    bound = special.betainccinv(np.add(events, 1), np.maximum(non_events, 1), delta)
    return np.where(non_events > 0, bound, 1.0)


def compute_lower_bound(events: ArrayLike, trials: ArrayLike, delta: ArrayLike) -> Floats:
    """Return the Clopper–Pearson lower bound on the event rate; 0 if `trials` is 0."""
    return 1 - compute_upper_bound(np.subtract(trials, events), trials, delta)


def compute_min_trials(rate: float, delta: float) -> int:
    """Return the smallest trial count whose upper bound, with no failures, is at most `rate`."""
    return int(np.ceil(np.log(delta) / np.log1p(-rate)))


def compute_mean_upper_bound(rates: Floats, delta: float) -> float:
    """Return an upper bound on the mean of independent `rates` in [0, 1]; 1 if there are none."""
    distinct_rates, multiplicities = np.unique(rates, return_counts=True)
    return _invert_wealth(distinct_rates, BETTING_FRACTIONS[:, None], multiplicities, delta)


def compute_max_betting_bound(rates: Floats, delta: float) -> float:
    """Like `compute_mean_upper_bound`, with the best fraction in hindsight and not a mixture.

    It needs identically distributed `rates` (Lemma 3, docs/guarantees.md).
    """
    distinct_rates, multiplicities = np.unique(rates, return_counts=True)
    fractions = _DENSE_BETTING_FRACTIONS[:, None]
    return _invert_wealth(distinct_rates, fractions, multiplicities, delta, np.max)


def compute_ratio_upper_bound(events: Ints, trials: Ints, max_trials: int, delta: float) -> float:
    """Return an upper bound on E[events] / E[trials], over independent groups.

    Args:
        events: Each group's event count.
        trials: Each group's trial count, which may be 0 and may correlate with `events`.
        max_trials: A limit on `trials` that holds for every group of the population.
        delta: The maximum probability that the true ratio exceeds the result.
    """
    # Each pair is encoded as one integer, because np.unique is much slower on rows.
    base = int(trials.max(initial=0)) + 1
    pairs, multiplicities = np.unique((trials * base + events)[trials > 0], return_counts=True)
    trial_counts, event_counts = np.divmod(pairs, base)
    betting_fractions = BETTING_FRACTIONS[:, None] * (trial_counts / max_trials)
    return _invert_wealth(event_counts / trial_counts, betting_fractions, multiplicities, delta)


def _mix_log_wealth(log_wealth: Floats) -> float:
    return float(np.logaddexp.reduce(log_wealth + np.log(MIXTURE_WEIGHTS)))


def _invert_wealth(
    rates: Floats,
    betting_fractions: Floats,
    multiplicities: Ints,
    delta: float,
    combine_log_wealth: Callable[[Floats], float] = _mix_log_wealth,
) -> float:
    """Return the hypothesised mean at which the combined wealth reaches 1 / `delta`."""
    from scipy import optimize  # Slow to import, and the service and most commands do not need it.

    def compute_excess_log_wealth(mean: float) -> float:
        factors = 1 - betting_fractions + betting_fractions * (1 - rates) / (1 - mean)
        log_wealth = np.dot(np.log(factors), multiplicities)
        return float(combine_log_wealth(log_wealth) + np.log(delta))

    max_mean = 1 - _ROOT_TOLERANCE
    if compute_excess_log_wealth(max_mean) <= 0:
        return 1.0
    root: float = optimize.brentq(compute_excess_log_wealth, 0, max_mean, xtol=_ROOT_TOLERANCE / 2)
    return root + _ROOT_TOLERANCE
