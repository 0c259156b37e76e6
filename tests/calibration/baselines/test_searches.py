import numpy as np
import pytest
from scipy import stats

from demur_calibration.baselines import bisection, grid
from demur_calibration.baselines.bounds import compute_proposition_bound
from demur_calibration.baselines.grid import threshold_bounds
from demur_calibration.baselines.simulation import simulate_scores
from demur_calibration.sample import Sample
from demur_calibration.targets import Prevalence, parse_targets
from demur_core.errors import BadInput

SEARCHES = pytest.mark.parametrize(
    "search",
    [bisection.search_thresholds, grid.search_thresholds, grid.search_hoeffding_thresholds],
)
DELTA, TRIAL_COUNT = 0.2, 300
MAX_FALSE_CERTIFICATES = stats.binom.ppf(0.999, TRIAL_COUNT, DELTA)


def make_uninformative_sample(seed):
    """The error rate is 20.2% at every threshold, so any pass of a 20% target is false."""
    rng = np.random.default_rng(seed)
    y_true = rng.integers(2, size=1500)
    return Sample.from_arrays(
        y_true, y_true ^ (rng.random(1500) < 0.202), rng.uniform(0.5, 1, 1500)
    )


def count_false_certificates(search, target_text):
    targets = parse_targets(target_text)
    return sum(
        search(make_uninformative_sample(seed), targets, DELTA) is not None
        for seed in range(TRIAL_COUNT)
    )


def make_block_sample(*blocks, kind="softmax"):
    """Each block is (row count, error count, confidence)."""
    is_error = np.concatenate(
        [np.arange(row_count) < error_count for row_count, error_count, _ in blocks]
    )
    confidence = np.concatenate([np.full(row_count, value) for row_count, _, value in blocks])
    y_true = np.arange(len(is_error)) % 2
    return Sample.from_arrays(y_true, y_true ^ is_error, confidence, kind)


@SEARCHES
@pytest.mark.parametrize("target_text", ["risk<=0.2", "fp<=0.1", "ppv>=0.8", "fnr<=0.2,fpr<=0.2"])
def test_false_certificate_rate_is_at_most_delta(search, target_text):
    assert count_false_certificates(search, target_text) <= MAX_FALSE_CERTIFICATES


def test_simulation_detects_missing_bonferroni_correction():
    def search_without_correction(sample, targets, delta):
        def compute_bound(metric, counts, _):
            return compute_proposition_bound(metric, counts, delta)

        return grid.compute_grid_bounds(
            sample, targets, delta, bound=compute_bound
        ).get_lowest_admissible()

    assert count_false_certificates(search_without_correction, "risk<=0.2") > MAX_FALSE_CERTIFICATES


@SEARCHES
@pytest.mark.parametrize("kind", ["softmax", "mc-dropout", "margin", "score"])
def test_error_free_model_gets_full_coverage(search, kind):
    sample = make_block_sample((20_000, 0, -0.069 if kind == "mc-dropout" else 0.5), kind=kind)
    thresholds = search(sample, parse_targets("risk<=0.1,npv>=0.9,coverage>=0.9,miss<=0.1"), 0.005)
    assert thresholds.negative == thresholds.positive == -np.inf


@SEARCHES
@pytest.mark.parametrize(("kind", "low", "high"), [("margin", 1.5, 4), ("score", -3, -1)])
def test_threshold_separates_errors_for_unbounded_kinds(search, kind, low, high):
    sample = make_block_sample((9000, 4000, low), (9000, 0, high), kind=kind)
    assert low < search(sample, parse_targets("risk<=0.1"), 0.005).positive <= high


def test_bisection_returns_lowest_passing_midpoint():
    sample = make_block_sample((1000, 500, 0.745), (1000, 0, 0.99))
    assert bisection.search_thresholds(sample, parse_targets("risk<=0.05"), 0.005).positive == 0.75


@pytest.mark.parametrize("top_block", [(20, 0, 0.9), (20, 1, 0.9), (0, 0, 0.9)])
def test_bisection_descends_when_too_few_rows_are_accepted(top_block):
    sample = make_block_sample((500, 250, 0.55), (1000, 0, 0.7), top_block)
    assert (
        0.55
        < bisection.search_thresholds(sample, parse_targets("risk<=0.05"), 0.005).positive
        < 0.56
    )


def test_grid_passes_when_higher_thresholds_accept_no_rows():
    sample = make_block_sample((500, 250, 0.55), (1000, 0, 0.7))
    assert grid.search_thresholds(
        sample, parse_targets("risk<=0.05"), 0.005
    ).positive == pytest.approx(54 / 98)


def test_threshold_bounds_divides_delta_among_targets():
    scores = simulate_scores(50_000, seed=0)
    arrays = (scores.y_true, scores.y_pred, np.maximum(scores.confidence, 0.5))
    joint = threshold_bounds(*arrays, ["fp<=0.04", "sensitivity>=0.9"], delta=0.01)
    parts = [
        threshold_bounds(*arrays, target_text, 0.005)
        for target_text in ("fp<=0.04", "sensitivity>=0.9")
    ]
    assert joint.bounds["fp"].tolist() == parts[0].bounds["fp"].tolist()
    assert joint.admissible.tolist() == (parts[0].admissible & parts[1].admissible).tolist()
    assert 1 < joint.admissible.sum() < 50
    assert joint.get_lowest_admissible().negative == joint.thresholds[joint.admissible].min()


@SEARCHES
def test_baselines_reject_groups_subgroups_and_prevalence(search):
    arrays, targets = ([0, 1], [0, 1], [0.9, 0.9]), parse_targets("ppv>=0.5")
    with pytest.raises(BadInput, match="groups"):
        search(Sample.from_arrays(*arrays, groups=[1, 2]), targets, 0.1)
    with pytest.raises(BadInput, match="subgroups"):
        search(Sample.from_arrays(*arrays, subgroups={"site": [1, 2]}), targets, 0.1)
    with pytest.raises(BadInput, match="prevalence"):
        search(Sample.from_arrays(*arrays), parse_targets("ppv>=0.5", Prevalence(0.1, 0.1)), 0.1)
