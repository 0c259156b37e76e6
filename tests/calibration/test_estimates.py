import numpy as np
import pytest
from scipy import stats

from demur_calibration.estimates import ConfusionCounts
from demur_calibration.metrics import METRICS

COUNTS = np.array([700, 20, 10, 190, 80, 50])
TRIAL_COUNT = 300


def count_miscoverages(all_counts, metric, true_rate, prevalence=None):
    estimates = (counts.estimate_rate(METRICS[metric], 0.1, prevalence) for counts in all_counts)
    return sum(not estimate.low <= true_rate <= estimate.high for estimate in estimates)


def test_iid_interval_is_clopper_pearson():
    estimate = ConfusionCounts(COUNTS, None).estimate_rate(METRICS["ppv"], 0.05)
    assert (estimate.value, estimate.events, estimate.trials) == (190 / 210, 190, 210)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(190, 210).proportion_ci())


@pytest.mark.parametrize("name", [n for n, m in METRICS.items() if m.depends_on_prevalence])
def test_stated_prevalence_reweights_the_classes(name):
    reweighted = COUNTS * np.where([0, 0, 1, 1, 0, 1], 0.05 / 250, 0.95 / 800)
    true_rate = METRICS[name].compute_rate(reweighted)
    assert ConfusionCounts(COUNTS, None).compute_rate(METRICS[name], 0.05) == pytest.approx(
        true_rate
    )
    tables = np.random.default_rng(0).multinomial(400, COUNTS / COUNTS.sum(), TRIAL_COUNT)
    assert (
        count_miscoverages(
            (ConfusionCounts(table, None) for table in tables), name, true_rate, 0.05
        )
        <= 0.1 * TRIAL_COUNT
    )


def test_grouped_rate_weights_each_group_equally():
    patients = np.array([[0, 0, 90, 10, 0, 0], [0, 0, 0, 1, 0, 0], [5, 0, 0, 0, 0, 3]])
    estimate = ConfusionCounts(patients.sum(axis=0), patients).estimate_rate(METRICS["fnr"], 0.05)
    assert (estimate.value, estimate.events, estimate.trials) == (0.45, 90, 101)


def test_grouped_interval_covers_under_correlation_and_iid_does_not():
    error_counts = 30 * (np.random.default_rng(0).random((TRIAL_COUNT, 60)) < 0.2)
    samples = np.zeros((TRIAL_COUNT, 60, 6), dtype=int)
    samples[..., 2], samples[..., 3] = error_counts, 30 - error_counts
    assert (
        count_miscoverages(
            (ConfusionCounts(tables.sum(axis=0), tables) for tables in samples), "fnr", 0.2
        )
        <= 0.1 * TRIAL_COUNT
    )
    assert (
        count_miscoverages(
            (ConfusionCounts(tables.sum(axis=0), None) for tables in samples), "fnr", 0.2
        )
        > 0.5 * TRIAL_COUNT
    )


@pytest.mark.parametrize("prevalence", [None, 0.1])
@pytest.mark.parametrize("group_counts", [None, np.array([[0, 0, 0, 0, 5, 0]])])
def test_zero_trials_give_no_value_and_unit_interval(group_counts, prevalence):
    counts = ConfusionCounts(np.array([0, 0, 0, 0, 5, 0]), group_counts)
    estimate = counts.estimate_rate(METRICS["ppv"], 0.05, prevalence)
    assert (estimate.value, estimate.low, estimate.high) == (None, 0, 1)
