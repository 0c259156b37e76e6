import itertools
import math

import numpy as np
import pytest
from scipy import stats

from demur_calibration.baselines.bounds import (
    binary_loss_bound,
    compute_hoeffding_bound,
    compute_proposition_bound,
)
from demur_calibration.metrics import METRICS
from demur_core.errors import BadInput

COUNTS = np.array(
    [3000, 90, 20, 1500, 250, 140]
)  # TN, FP, FN, TP, and the abstentions of each class.


def test_binary_loss_bound_inverts_binomial_cdf():
    bound = binary_loss_bound([1] * 7 + [0] * 193, 0.01)
    assert stats.binom.cdf(7, 200, bound) == pytest.approx(0.01)
    assert binary_loss_bound([0] * 59, 0.05) == pytest.approx(1 - 0.05 ** (1 / 59))
    assert binary_loss_bound([], 0.05) == binary_loss_bound([True, True], 0.05) == 1


@pytest.mark.parametrize(("loss", "delta"), [([0.5], 0.1), ([0], 0), ([0], math.nan)])
def test_binary_loss_bound_rejects_invalid_loss_or_delta(loss, delta):
    with pytest.raises(BadInput):
        binary_loss_bound(loss, delta)


@pytest.mark.parametrize(
    ("name", "errors", "trials"),
    [
        ("fpr", 90, 3090),
        ("specificity", 90, 3090),
        ("fnr", 20, 1520),
        ("sensitivity", 20, 1520),
        ("ppv", 90, 1590),
        ("npv", 20, 3020),
    ],
)
def test_proposition_2_matches_published_formula(name, errors, trials):
    accepted_count, row_count, delta = 4610, 5000, 0.005
    numerator = stats.beta.ppf(1 - delta / 2, errors + 1, accepted_count - errors)
    denominator = (trials - math.sqrt(row_count * math.log(2 / delta) / 2)) / accepted_count
    assert compute_proposition_bound(METRICS[name], COUNTS, delta) == pytest.approx(
        numerator / denominator
    )


def test_equation_11_matches_published_formula():
    expected = 90 / 3090 + math.sqrt(2 * math.log(200) / 3090)
    assert compute_hoeffding_bound(METRICS["fpr"], COUNTS, 0.005) == pytest.approx(expected)


@pytest.mark.parametrize("bound", [compute_proposition_bound, compute_hoeffding_bound])
@pytest.mark.parametrize("counts", [[400, 50, 1, 4, 40, 5], [0, 0, 0, 0, 9, 9]])
def test_non_positive_denominator_gives_trivial_bound(bound, counts):
    assert bound(METRICS["fnr"], np.array(counts), 0.005) == 1


@pytest.mark.parametrize("bound", [compute_proposition_bound, compute_hoeffding_bound])
def test_bounds_hold_under_exact_enumeration(bound):
    row_count, delta = 14, 0.3
    separators = np.array(list(itertools.combinations(range(row_count + 5), 5)))
    tables = np.diff(separators, axis=1, prepend=-1, append=row_count + 5) - 1
    populations = np.random.default_rng(0).dirichlet([0.7] * 6, size=25)
    probabilities = np.array(
        [stats.multinomial.pmf(tables, row_count, cells) for cells in populations]
    )
    for metric in METRICS.values():
        true_rates = metric.count_failures(populations) / metric.count_trials(populations)
        is_violated = bound(metric, tables, delta) < true_rates[:, None]
        assert (probabilities * is_violated).sum(axis=1).max() <= delta
