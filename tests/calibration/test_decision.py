"""The decision rule, in its scalar and its array form."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur_calibration.decision import apply_policy, apply_policy_to_arrays
from demur_core.score import Score
from tests.support.certified import make_certificate

CERTIFICATE = make_certificate("abc", threshold=0.9)
LABELS = ("benign", "malignant")


@pytest.mark.parametrize(
    ("score", "suspended", "expected"),
    [
        (Score(0, 0.9), False, ("benign", None)),
        (Score(1, 0.89), False, ("malignant", None)),
        (Score(0, 0.89), False, ("abstain", "low_confidence")),
        (Score(1, math.inf), False, ("abstain", "low_confidence")),
        (Score(1, 0.99, "blank"), False, ("abstain", "blank")),
        (Score(1, 0.99), True, ("abstain", "guarantee_suspended")),
        (Score.from_rejection("blank"), True, ("abstain", "guarantee_suspended")),
    ],
)
def test_apply_policy_returns_decision_and_reason(score, suspended, expected):
    assert apply_policy(CERTIFICATE.policy(), LABELS, score, suspended) == expected


@given(
    st.sampled_from(list(CERTIFICATE.policies.values())),
    st.lists(
        st.builds(
            Score,
            st.integers(0, 1),
            st.floats(0.8, 1) | st.sampled_from([0.9, math.nan, math.inf, -math.inf]),
            st.sampled_from([None, "blank"]),
        )
    ),
)
def test_array_form_equals_scalar_form(policy, scores):
    outcomes = apply_policy_to_arrays(
        policy,
        LABELS,
        [score.y_pred for score in scores],
        [score.confidence for score in scores],
        [score.reason for score in scores],
    )
    expected = [apply_policy(policy, LABELS, score) for score in scores]
    assert list(zip(outcomes.decisions, outcomes.reasons, strict=True)) == expected
    assert outcomes.abstained.tolist() == [decision == "abstain" for decision, _ in expected]
