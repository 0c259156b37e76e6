import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from demur_calibration.risk_coverage import Selector, coverage, risk_coverage_curve, selective_risk
from demur_core.errors import BadInput

LOSS = [0, 0, 1, 0, 5]
CONFIDENCE = [0.9, 0.8, 0.7, 0.7, 0.6]
conditional_risks = st.lists(st.sampled_from([0, 0.1, 0.25, 0.5, 2]), min_size=1, max_size=20)
quick_settings = settings(max_examples=40, derandomize=True, deadline=None)


def test_curve_matches_worked_example():
    curve = risk_coverage_curve(LOSS, CONFIDENCE)
    assert curve.coverage.tolist() == [0.2, 0.4, 0.8, 1]
    assert curve.risk.tolist() == [0, 0, 0.25, 1.2]
    assert curve.generalised_risk.tolist() == [0, 0, 0.2, 1.2]
    assert curve.aurc == pytest.approx((0 + 0 + 0.5 / 3 + 1 / 4 + 6 / 5) / 5)
    assert curve.selector_for_coverage(0.5) == Selector(0.7, 0.25)
    assert curve.selector_for_risk(2) == Selector(0.6)


@quick_settings
@given(conditional_risks, st.floats(0.01, 1))
def test_selector_for_coverage_solves_linear_program(risks, min_coverage):
    risks = np.array(risks)
    selection = (
        risk_coverage_curve(risks, -risks).selector_for_coverage(min_coverage).probabilities(-risks)
    )
    total = min_coverage * len(risks)
    optimum = optimize.linprog(risks, A_eq=[np.ones_like(risks)], b_eq=[total], bounds=(0, 1))
    assert coverage(selection) >= min_coverage - 1e-12
    assert selective_risk(risks, selection) == pytest.approx(optimum.fun / total, abs=1e-6)


@quick_settings
@given(conditional_risks, st.floats(0.001, 1))
def test_selector_for_risk_solves_linear_program(risks, risk_margin):
    risks = np.array(risks)
    max_risk = risks.min() + risk_margin
    selection = risk_coverage_curve(risks, -risks).selector_for_risk(max_risk).probabilities(-risks)
    optimum = optimize.linprog(
        -np.ones_like(risks), A_ub=[risks - max_risk], b_ub=[0], bounds=(0, 1)
    )
    assert selective_risk(risks, selection) <= max_risk + 1e-12
    assert coverage(selection) == pytest.approx(-optimum.fun / len(risks), abs=1e-6)


def test_selector_exceeds_min_coverage_when_risk_is_lower():
    assert risk_coverage_curve([1, 0, 0], [3, 2, 1]).selector_for_coverage(0.1) == Selector(1)


def test_augrc_matches_closed_form_under_ties():
    rng = np.random.default_rng(0)
    confidence = rng.integers(1, 10, 500) / 10
    is_error = rng.random(500) > confidence
    pairs = stats.mannwhitneyu(confidence[~is_error], confidence[is_error]).statistic
    auroc, error = pairs / (is_error.sum() * (~is_error).sum()), is_error.mean()
    expected = (1 - auroc) * error * (1 - error) + error**2 / 2
    assert risk_coverage_curve(is_error, confidence).augrc == pytest.approx(expected)


def test_draw_follows_probabilities_and_rejects_non_finite_scores():
    is_accepted = Selector(0.5, 0.3).draw([0.6, 0.4, np.nan, np.inf] + [0.5] * 10_000, seed=0)
    assert is_accepted[:4].tolist() == [True, False, False, False]
    assert is_accepted[4:].mean() == pytest.approx(0.3, abs=0.02)
    assert risk_coverage_curve([0, 1], [0.9, np.nan]).coverage.tolist() == [0.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: risk_coverage_curve([1], [1, 2]), "each of the 2 samples"),
        (lambda: risk_coverage_curve([1], [np.nan]), "no finite value"),
        (lambda: risk_coverage_curve([1], [1]).selector_for_risk(0.5), "the lowest risk is 1"),
        (lambda: risk_coverage_curve([1], [1]).selector_for_coverage(80), "at most 1"),
        (lambda: selective_risk([1], [0]), "accepts no sample"),
        (lambda: coverage([1.5]), "between 0 and 1"),
        (lambda: coverage(["all"]), "numbers"),
    ],
)
def test_invalid_argument_raises_descriptive_error(call, message):
    with pytest.raises(BadInput, match=message):
        call()
