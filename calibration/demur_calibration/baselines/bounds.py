"""The paper's bounds at a fixed threshold. docs/paper-methods.md has the proofs.

Each is an upper bound on a metric's failure rate, and is wrong with probability at most `delta`.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from demur_calibration.metrics import ACCEPTED_CELLS, Metric, sum_cells
from demur_calibration.stats.confidence_bounds import compute_upper_bound
from demur_calibration.validation import Floats, Ints, to_class_array
from demur_core.errors import BadInput

# (metric, confusion tables, δ) -> one bound for each table
FailureBound = Callable[[Metric, Ints, float], Floats]


def check_delta(delta: float) -> None:
    """Raise BadInput unless `delta` is strictly between 0 and 1."""
    if not 0 < delta < 1:
        raise BadInput(f"delta must be above 0 and below 1, not {delta}")


def binary_loss_bound(loss: ArrayLike, delta: float) -> float:
    """Return an upper confidence bound on the mean of a binary loss (Proposition A1).

    Args:
        loss: 0 or 1 for each i.i.d. sample.
        delta: The maximum probability that the true mean exceeds the result.

    Raises:
        BadInput: A loss is neither 0 nor 1, or `delta` is not between 0 and 1.
    """
    check_delta(delta)
    losses = to_class_array(loss, "loss")
    return float(compute_upper_bound(losses.sum(), losses.size, delta))


def compute_proposition_bound(metric: Metric, counts: Ints, delta: float) -> Floats:
    """Apply Proposition 2 if the trials are only some of the accepted rows, else Proposition 1."""
    failures, trials = metric.count_failures(counts), metric.count_trials(counts)
    if not metric.denominator_cells < ACCEPTED_CELLS:
        return compute_upper_bound(failures, trials, delta)
    accepted = sum_cells(counts, ACCEPTED_CELLS)
    numerator = accepted * compute_upper_bound(failures, accepted, delta / 2)
    denominator = trials - np.sqrt(counts.sum(axis=-1) * np.log(2 / delta) / 2)
    return _compute_clipped_ratio(numerator, denominator)


def compute_hoeffding_bound(metric: Metric, counts: Ints, delta: float) -> Floats:
    """Apply Equation 11: the observed failure rate plus √(2 ln(1/δ) / trials)."""
    trials = metric.count_trials(counts)
    slack = np.sqrt(2 * np.log(1 / delta) * trials)
    return _compute_clipped_ratio(metric.count_failures(counts) + slack, trials)


def _compute_clipped_ratio(numerator: Floats, denominator: Floats) -> Floats:
    """Return the ratio clipped to 1, and 1 where `denominator` is not positive."""
    is_below_one = numerator < denominator
    return np.where(is_below_one, numerator / np.where(is_below_one, denominator, 1), 1.0)
