"""The search by patient without a pilot: its validity, and the sample sizes that it quotes."""

import numpy as np
import pytest

import demur
from demur_calibration.search import method
from demur_calibration.stats.poisson_binomial import compute_poisson_binomial_bound
from tests.support.populations import (
    count_false_trials,
    get_max_false_policy_count,
    try_certify,
)

PATIENT_COUNT, TILES_PER_PATIENT, TRIAL_COUNT = 200, 4, 150
FAILING_FRACTION = 0.3


def count_false_policies(metric, is_grouped=True):
    """A failing patient's tiles are all wrong, at one uniform confidence, so the patient enters
    the denominator with the rate 1. Every threshold is one more opportunity for a false pass."""
    true_class = int(metric != "fpr")
    patients = np.repeat(np.arange(PATIENT_COUNT), TILES_PER_PATIENT)

    def run_trial(rng):
        y_true = np.where(rng.random(PATIENT_COUNT) < 0.8, true_class, 1 - true_class)
        is_wrong = (y_true == true_class) & (rng.random(PATIENT_COUNT) < FAILING_FRACTION)
        arrays = (y_true, y_true ^ is_wrong, rng.random(PATIENT_COUNT))
        policy = try_certify(
            *(array[patients] for array in arrays),
            targets=f"{metric}<=0.15",
            groups=patients if is_grouped else None,
        )
        failures = FAILING_FRACTION * (1 - max(policy.thresholds.get_threshold(1 - true_class), 0))
        trials = 1 if metric == "miss" else failures + 1 - FAILING_FRACTION
        return failures / trials > 0.15

    return count_false_trials(run_trial, TRIAL_COUNT)


@pytest.mark.parametrize("metric", ["fnr", "fpr", "miss"])
def test_false_policy_rate_is_at_most_delta(metric):
    assert 0 < count_false_policies(metric) <= get_max_false_policy_count(TRIAL_COUNT)


def test_simulation_detects_ignored_groups():
    assert count_false_policies("fnr", is_grouped=False) > get_max_false_policy_count(TRIAL_COUNT)


def test_simulation_detects_doubled_delta(monkeypatch):
    monkeypatch.setattr(
        method,
        "compute_poisson_binomial_bound",
        lambda rates, delta: compute_poisson_binomial_bound(rates, 2 * delta),
    )
    assert count_false_policies("fnr") > get_max_false_policy_count(TRIAL_COUNT)


def certify_error_free_patients(patient_count, targets):
    patients, y_true = np.divmod(np.arange(2 * patient_count), 2)
    return demur.certify(y_true, y_true, np.ones(len(y_true)), targets, groups=patients)


@pytest.mark.parametrize(
    ("targets", "min_count"),
    [("fnr<=0.05", 104), ("fnr<=0.05 coverage>=0.5", 106), ("risk<=0.05", 121)],
)
def test_refusal_quotes_a_patient_count_that_suffices(targets, min_count):
    with pytest.raises(demur.NotCertifiable, match=f"no error it needs {min_count} patients"):
        certify_error_free_patients(100, targets)
    assert certify_error_free_patients(min_count, targets).coverage == 1


def test_one_patient_fewer_than_quoted_is_refused():
    with pytest.raises(demur.NotCertifiable):
        certify_error_free_patients(103, "fnr<=0.05")


def test_coverage_target_is_tested_at_the_selected_threshold():
    patients, y_true = np.divmod(np.arange(1000), 2)
    is_missed = (y_true == 1) & (patients < 100)
    confidence = np.where(is_missed | (patients >= 250), 0.6, 0.9)
    arrays = (y_true, y_true ^ is_missed, confidence)
    assert try_certify(*arrays, targets="fnr<=0.05 coverage>=0.6", groups=patients).coverage == 0.65
    assert try_certify(*arrays, targets="fnr<=0.05 coverage>=0.7", groups=patients) is None
