"""Seeded simulations of each guarantee on adversarial populations, with negative controls."""

import numpy as np
import pytest
from scipy import stats

from demur_calibration.sample import Sample
from demur_calibration.search import iid
from tests.support.populations import (
    Population,
    count_false_policies,
    count_false_trials,
    get_max_false_policy_count,
    try_certify,
)

TRIAL_COUNT = 250
FLAT = Population.from_error_rates(0.1005, 0.1005)
TIED = Population.from_error_rates(0.1005, 0.1005, levels=4)
INVERTED = Population.from_error_rates(lambda c: 0.09 + 0.025 * c, lambda c: 0.09 + 0.025 * c)
OSCILLATING = Population.from_error_rates(*[lambda c: 0.1005 + 0.05 * np.sin(60 * c)] * 2)
RARE_POSITIVES = Population.from_error_rates(0.0025, 0.3, predicted_positive=0.03)
# `fpr` holds everywhere, so `fnr` is tested along the whole curve where it is barely false.
ONLY_FALSE_NEGATIVES = Population.from_error_rates(0.12, 0.0)
FLAT_PPV = Population.from_error_rates(0.02, 0.3)


@pytest.mark.parametrize(
    ("population", "size", "targets"),
    [
        (FLAT, 1500, "risk<=0.1"),
        (FLAT, 1500, "ppv>=0.9"),
        (FLAT, 1500, "fpr<=0.1"),
        (FLAT, 1500, "fn<=0.05"),
        (FLAT, 1500, "miss<=0.05"),
        (FLAT, 1500, "fnr<=0.1 fpr<=0.1"),
        (FLAT, 1500, "fp<=0.04 coverage>=0.85"),
        (FLAT, 60, "risk<=0.1"),
        (FLAT, 60, "npv>=0.9"),
        (TIED, 400, "risk<=0.1"),
        (TIED, 400, "sensitivity>=0.93"),
        (INVERTED, 1500, "risk<=0.1"),
        (OSCILLATING, 1500, "npv>=0.9"),
        (RARE_POSITIVES, 2000, "fnr<=0.1"),
        (RARE_POSITIVES, 2000, "ppv>=0.7001"),
        (ONLY_FALSE_NEGATIVES, 1500, "fnr<=0.08 fpr<=0.2"),
    ],
)
def test_false_policy_rate_is_at_most_delta(population, size, targets):
    assert count_false_policies(
        population, size, TRIAL_COUNT, targets=targets
    ) <= get_max_false_policy_count(TRIAL_COUNT)


@pytest.mark.parametrize("targets", ["risk<=0.1", "ppv>=0.9"])
def test_simulation_detects_pointwise_tests(monkeypatch, targets):
    def compute_pointwise_boundary(size, tolerance, delta):
        trials = np.arange(size + 1)
        max_failures = np.maximum.accumulate(np.ceil(stats.binom.ppf(delta, trials, tolerance)) - 1)
        failures = np.arange(max_failures.max() + 1)
        return np.append(np.searchsorted(max_failures, failures) - failures, size + 1)

    monkeypatch.setattr(iid, "compute_success_boundary", compute_pointwise_boundary)
    assert count_false_policies(
        FLAT, 1500, TRIAL_COUNT, targets=targets
    ) > get_max_false_policy_count(TRIAL_COUNT)


def run_coverage_trial(rng):
    """50.1% of the rows have no score, so any policy for coverage>=0.5 is false."""
    y_true, y_pred, confidence = FLAT.draw_sample(rng, 600)
    confidence[rng.random(600) < 0.501] = np.nan
    return try_certify(y_true, y_pred, confidence, targets="coverage>=0.5")


def test_false_coverage_target_passes_at_most_at_rate_delta():
    assert count_false_trials(run_coverage_trial, TRIAL_COUNT) <= get_max_false_policy_count(
        TRIAL_COUNT
    )


def test_simulation_detects_use_of_observed_rate(monkeypatch):
    monkeypatch.setattr(
        iid, "compute_p_value", lambda failures, trials, rate: failures > rate * trials
    )
    assert count_false_trials(run_coverage_trial, TRIAL_COUNT) > get_max_false_policy_count(
        TRIAL_COUNT
    )
    for targets in ("fpr<=0.05", "miss<=0.05"):
        assert count_false_policies(
            FLAT, 600, TRIAL_COUNT, targets=targets
        ) > get_max_false_policy_count(TRIAL_COUNT)


def make_subgroup_trial(targets):
    """A small site violates the target at every threshold; the pooled population meets it."""
    small_site, large_site = (
        Population.from_error_rates(0.1005, 0.1005),
        Population.from_error_rates(0.01, 0.01),
    )

    def run_trial(rng):
        is_small_site = rng.random(1500) < 0.25
        array_pairs = zip(
            small_site.draw_sample(rng, 1500), large_site.draw_sample(rng, 1500), strict=True
        )
        arrays = [np.where(is_small_site, *pair) for pair in array_pairs]
        policy = try_certify(*arrays, targets=targets, subgroups={"site": is_small_site})
        return policy and small_site.violates_policy(policy)

    return run_trial


@pytest.mark.parametrize("targets", ["risk<=0.1", "fnr<=0.08"])
def test_targets_hold_in_each_subgroup(targets):
    assert count_false_trials(
        make_subgroup_trial(targets), TRIAL_COUNT
    ) <= get_max_false_policy_count(TRIAL_COUNT)


def test_simulation_detects_ignored_subgroups(monkeypatch):
    search = iid.search_thresholds

    def search_pooled(sample, targets, delta):
        pooled_sample = Sample(sample.y_true, sample.y_pred, sample.confidence, sample.kind)
        return search(pooled_sample, targets, delta)

    monkeypatch.setattr(iid, "search_thresholds", search_pooled)
    assert count_false_trials(make_subgroup_trial("risk<=0.1"), 50) > get_max_false_policy_count(50)


# At a prevalence of 10%, the PPV of FLAT_PPV is 31.6%.
PREVALENCE_OPTIONS = {"targets": "ppv>=0.32", "prevalence": (0.1, 0.5)}
BEST_BOUND_OPTIONS = {"targets": "coverage>=0.2", "best": "risk"}


@pytest.mark.parametrize(
    ("population", "options"),
    [
        (FLAT_PPV, PREVALENCE_OPTIONS),
        (FLAT, {"targets": "risk<=0.1", "prevalence": 0.3}),
        (FLAT, BEST_BOUND_OPTIONS),
        (TIED, {"targets": "coverage>=0.6", "best": "fnr"}),
    ],
)
def test_band_false_policy_rate_is_at_most_delta(population, options):
    assert count_false_policies(population, 800, 60, **options) <= get_max_false_policy_count(60)


@pytest.mark.parametrize(
    ("population", "options"), [(FLAT_PPV, PREVALENCE_OPTIONS), (FLAT, BEST_BOUND_OPTIONS)]
)
def test_simulation_detects_observed_rates_instead_of_bands(monkeypatch, population, options):
    monkeypatch.setattr(
        iid, "compute_upper_band", lambda counts, size, _: (counts + 0.5) / (size + 1)
    )
    assert count_false_policies(population, 800, 60, **options) > get_max_false_policy_count(60)


def test_stated_prevalence_lowers_certifiable_ppv():
    arrays = FLAT_PPV.draw_sample(np.random.default_rng(0), 5000)
    assert try_certify(*arrays, targets="ppv>=0.6")
    assert not try_certify(*arrays, targets="ppv>=0.6", prevalence="10%")
    assert try_certify(*arrays, targets="ppv>=0.25", prevalence="10%")
