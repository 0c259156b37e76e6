"""Seeded simulations of each guarantee on correlated tiles, with negative controls."""

import numpy as np
import pytest

from demur_calibration.sample import Sample
from demur_calibration.search import grouped, method
from demur_calibration.search.pilot import Pilot
from demur_calibration.stats.confidence_bounds import compute_mean_upper_bound
from demur_calibration.stats.poisson_binomial import compute_poisson_binomial_bound
from demur_calibration.targets import parse_targets
from tests.support.populations import (
    DELTA,
    count_false_trials,
    get_max_false_policy_count,
    try_certify,
)

TRIAL_COUNT = 100
PATIENT_COUNT, TILES_PER_PATIENT = 250, 8
PATIENT_ERROR_RATE = 0.1005


def draw_correlated_tiles(rng):
    """A patient's tiles are identical, and errors are independent of confidence."""
    y_true = rng.integers(2, size=PATIENT_COUNT)
    y_pred = y_true ^ (rng.random(PATIENT_COUNT) < PATIENT_ERROR_RATE)
    patients = np.repeat(np.arange(PATIENT_COUNT), TILES_PER_PATIENT)
    return (y_true[patients], y_pred[patients], rng.random(PATIENT_COUNT)[patients]), patients


def count_false_grouped_policies(is_grouped=True, **options):
    def run_trial(rng):
        arrays, patients = draw_correlated_tiles(rng)
        policy = try_certify(*arrays, groups=patients if is_grouped else None, **options)
        return policy and any(
            target.tolerance < PATIENT_ERROR_RATE
            for target in policy.targets
            if target.tolerance < 0.5
        )

    return count_false_trials(run_trial, TRIAL_COUNT)


REQUESTS = [
    {"targets": "risk<=0.1"},
    {"targets": "ppv>=0.9", "prevalence": 0.5},
    {"targets": "coverage>=0.2", "best": "risk"},
]


@pytest.mark.parametrize("options", [*REQUESTS, {"targets": "ppv>=0.9 npv>=0.9"}])
def test_false_policy_rate_is_at_most_delta(options):
    assert count_false_grouped_policies(**options) <= get_max_false_policy_count(TRIAL_COUNT)


def test_simulation_detects_ignored_groups():
    assert count_false_grouped_policies(
        is_grouped=False, targets="risk<=0.1"
    ) > get_max_false_policy_count(TRIAL_COUNT)


@pytest.mark.parametrize("options", REQUESTS)
def test_simulation_detects_use_of_observed_mean(monkeypatch, options):
    monkeypatch.setattr(
        method,
        "compute_poisson_binomial_bound",
        lambda rates, _: (rates.sum() + 0.1) / (len(rates) + 0.2),
    )
    assert count_false_grouped_policies(**options) > get_max_false_policy_count(TRIAL_COUNT)


def test_simulation_detects_full_delta_at_every_point(monkeypatch):
    def compute_capped_bound(rates, delta):
        return compute_poisson_binomial_bound(rates, min(delta, DELTA))

    monkeypatch.setattr(method, "compute_poisson_binomial_bound", compute_capped_bound)
    monkeypatch.setattr(grouped, "_allocate_delta", lambda pilot: np.ones(len(pilot.path)))
    assert count_false_grouped_policies(targets="risk<=0.1") > get_max_false_policy_count(
        TRIAL_COUNT
    )


def test_targets_hold_in_each_subgroup():
    def run_trial(rng, subgroups):
        (y_true, y_pred, confidence), patients = draw_correlated_tiles(rng)
        is_error_free_site = patients % 4 > 0
        arrays = (y_true, np.where(is_error_free_site, y_true, y_pred), confidence)
        sites = {"site": is_error_free_site} if subgroups else None
        return try_certify(*arrays, targets="risk<=0.1", groups=patients, subgroups=sites)

    assert count_false_trials(
        lambda rng: run_trial(rng, subgroups=True), 40
    ) <= get_max_false_policy_count(40)
    assert count_false_trials(
        lambda rng: run_trial(rng, subgroups=False), 40
    ) > get_max_false_policy_count(40)


@pytest.mark.parametrize("shape", [0.02, 0.5, 20])
def test_betting_bound_covers_mean_of_beta_rates(shape):
    def run_trial(rng):
        return compute_mean_upper_bound(rng.beta(shape, 9 * shape, size=80), DELTA) < 0.1

    assert count_false_trials(run_trial, 500) <= get_max_false_policy_count(500)


def test_pilot_selection_is_independent_of_id_rank():
    def is_first_patient_tested(rng):
        arrays, patients = draw_correlated_tiles(rng)
        sample = Sample.from_arrays(*arrays, "score", patients, {"first": patients == 0})
        pilot = Pilot.from_sample(sample, parse_targets("fnr<=0.1"), DELTA, seed=0)
        return pilot.test_sample.subgroups["first=true"].any()

    assert 45 < count_false_trials(is_first_patient_tested, 60) < 60


def test_400_patients_give_two_thirds_coverage():
    patients, coverages = np.repeat(np.arange(400), 30), []
    for rng in map(np.random.default_rng, range(10)):
        y_true = (rng.random(len(patients)) < 0.4).astype(int)
        noise = rng.normal(size=400)[patients] + rng.normal(size=len(patients))
        margin = 3.6 * (y_true - 0.5) + 0.7 * noise
        options = {"targets": "fnr<=0.05 fpr<=0.05", "groups": patients, "delta": 0.005}
        policy = try_certify(y_true, margin > 0, abs(margin), **options)
        coverages.append(policy.coverage)
    assert np.mean(coverages) > 2 / 3
    assert "average patient" in str(policy)


def test_certified_rate_is_mean_of_patient_rates():
    patients = np.concatenate([np.arange(1, 600), np.zeros(600, dtype=int)])
    y_true = np.arange(len(patients)) % 2
    arrays = (y_true, y_true ^ (patients == 0), np.ones(len(patients)))
    assert try_certify(*arrays, targets="risk<=0.03", groups=patients).coverage == 1
    assert try_certify(*arrays, targets="risk<=0.03") is None
