"""A bound among images, tested on grouped data. Each simulation has a negative control."""

import math

import numpy as np
import pytest
from scipy import stats

import demur
from demur_calibration.estimates import ConfusionCounts
from demur_calibration.metrics import METRICS, Cell
from demur_calibration.stats import confidence_bounds
from tests.support.score_tables import calibrate_for_targets, sample_score_table

RUN_COUNT = 150
ALPHA = 0.05
MAX_MISS_COUNT = stats.binom.ppf(0.999, RUN_COUNT, ALPHA / 2)


@pytest.fixture(scope="module")
def certificate():
    """Certifies risk<=0.1 by image, and accepts every prediction."""
    return calibrate_for_targets(sample_score_table(0, error=0.01), "risk<=0.1")


def make_table(sizes, error_counts):
    patients = np.repeat(np.arange(len(sizes)), sizes)
    index_in_group = np.arange(len(patients)) - np.searchsorted(patients, patients)
    return {
        "y_true": (index_in_group < np.asarray(error_counts)[patients]).astype(int),
        "y_pred": np.zeros_like(patients),
        "confidence": np.random.default_rng(0).uniform(0.6, 1, len(patients)),
        "patient": patients,
    }


def get_check(evaluation):
    [check] = evaluation.policies["default"].checks
    return check


def count_miscoverage(group_types, probabilities, group_count, make_counts):
    """Count the runs whose interval lies above the true risk, and those where it lies below."""
    sizes, error_counts = np.array(group_types).T
    true_risk = np.dot(probabilities, error_counts) / np.dot(probabilities, sizes)
    group_counts = np.zeros((len(sizes), len(Cell)), int)
    group_counts[:, Cell.FN], group_counts[:, Cell.TN] = error_counts, sizes - error_counts
    samples = np.random.default_rng(0).choice(
        group_counts, (RUN_COUNT, group_count), p=probabilities
    )
    estimates = [make_counts(sample).estimate_rate(METRICS["risk"], ALPHA) for sample in samples]
    return sum(estimate.low > true_risk for estimate in estimates), sum(
        estimate.high < true_risk for estimate in estimates
    )


def make_counts_factory(max_group_size):
    return lambda groups: ConfusionCounts(groups.sum(axis=0), groups, max_group_size)


def test_level_holds_under_perfect_within_group_correlation():
    population = ([(100, 0), (100, 100)], [0.9, 0.1], 30)
    assert max(count_miscoverage(*population, make_counts_factory(100))) <= MAX_MISS_COUNT
    ignoring_groups = count_miscoverage(
        *population, lambda groups: ConfusionCounts(groups.sum(axis=0), None)
    )
    assert min(ignoring_groups) > MAX_MISS_COUNT


@pytest.mark.parametrize("group_types", [[(5, 3), (200, 0)], [(5, 0), (200, 120)]])
def test_level_holds_when_group_size_predicts_errors(group_types):
    population = (group_types, [0.9, 0.1], 200)
    assert max(count_miscoverage(*population, make_counts_factory(200))) <= MAX_MISS_COUNT
    averaging_group_rates = count_miscoverage(*population, make_counts_factory(None))
    assert max(averaging_group_rates) > MAX_MISS_COUNT


@pytest.mark.parametrize(
    "group_types", [[(8, 4), (12, 6), (20_000, 0)], [(8, 0), (12, 0), (20_000, 10_000)]]
)
def test_largest_observed_size_is_not_a_valid_limit(group_types):
    population = (group_types, [0.498, 0.498, 0.004], 100)
    for limit in (20_000, math.inf):
        assert max(count_miscoverage(*population, make_counts_factory(limit))) <= MAX_MISS_COUNT
    using_observed_size = count_miscoverage(
        *population, lambda groups: make_counts_factory(groups.sum(axis=1).max())(groups)
    )
    assert max(using_observed_size) > MAX_MISS_COUNT


def test_for_equal_sizes_the_ratio_bound_is_the_mean_bound():
    events = np.random.default_rng(0).binomial(20, 0.1, 50)
    bound = confidence_bounds.compute_ratio_upper_bound(events, np.full(50, 20), 20, 0.01)
    assert bound == pytest.approx(confidence_bounds.compute_mean_upper_bound(events / 20, 0.01))


@pytest.mark.parametrize(
    ("error_counts", "expected"),
    [([0] * 60, "supported"), ([0] * 25 + [100] * 5, "consistent"), ([50] * 30, "contradicted")],
)
def test_groups_of_equal_size_are_tested(certificate, error_counts, expected):
    evaluation = demur.evaluate(certificate, make_table([100] * len(error_counts), error_counts))
    assert (get_check(evaluation).verdict, evaluation.max_group_size) == (expected, 100)
    assert "none has more than 100 images" in str(evaluation)


def test_groups_of_one_get_the_binomial_interval(certificate):
    table = make_table([1] * 200, [1] * 15 + [0] * 185)
    grouped, ungrouped = (demur.evaluate(certificate, table, unit=unit) for unit in (None, "image"))
    assert get_check(grouped) == get_check(ungrouped)


def test_groups_of_unequal_size_need_a_limit(certificate):
    table = make_table([10, 30] * 40, [0, 20] * 40)
    evaluation = demur.evaluate(certificate, table)
    check = get_check(evaluation)
    assert (check.verdict, check.estimate.value) == ("inconclusive", 0.5)
    assert (evaluation.inconclusive, evaluation.contradicted) == (True, False)
    assert "--max-group-size" in str(evaluation)
    assert "test on held-out data is inconclusive" in demur.render_report(certificate, [table])
    assert demur.evaluate(certificate, table, max_group_size=40).contradicted
    with pytest.raises(demur.BadInput, match="a group has 30 images"):
        demur.evaluate(certificate, table, max_group_size=29)


def test_grouped_certificate_rejects_unit_image():
    certificate = calibrate_for_targets(sample_score_table(0, patient=np.arange(600)), "risk<=0.2")
    with pytest.raises(demur.BadInput, match="average patient's rate"):
        demur.evaluate(certificate, sample_score_table(1, patient=np.arange(600)), unit="image")
