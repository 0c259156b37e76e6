import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demur_calibration.decision import decide, validate_certificate_for_model
from demur_core.errors import BadInput
from demur_core.score import DEFAULT_LABELS, Score
from tests.support.certified import make_certificate

CERTIFICATE = make_certificate("f" * 64)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 1), st.floats(0.5, 1) | st.sampled_from([0.85, 0.9]))
def test_decision_accepts_exactly_what_calibration_counts_as_accepted(y_pred, confidence):
    decision = decide(Score(y_pred, confidence), CERTIFICATE)
    assert decision.abstained != CERTIFICATE.policy().accepts([y_pred], [confidence])[0]
    assert decision.decision == ("abstain" if decision.abstained else CERTIFICATE.labels[y_pred])


def test_abstention_is_identical_for_both_predicted_classes():
    negative, positive = (decide(Score(y, 0.6), CERTIFICATE) for y in (0, 1))
    assert negative.model_dump(exclude={"id"}) == positive.model_dump(exclude={"id"})
    assert (negative.reason, negative.threshold) == ("low_confidence", None)


@pytest.mark.parametrize("confidence", [math.nan, math.inf, -math.inf])
def test_non_finite_confidence_always_abstains(confidence):
    assert decide(Score(1, confidence), CERTIFICATE, "everything").abstained


def test_certificate_is_rejected_for_another_model(certified):
    validate_certificate_for_model(certified.model, certified.certificate)
    for other, cause in [
        (CERTIFICATE, "fingerprints differ"),
        (make_certificate(None), "no model's fingerprint"),
        (make_certificate(certified.model.fingerprint, labels=("tumor", "non-tumor")), "labels"),
    ]:
        with pytest.raises(BadInput, match=cause):
            validate_certificate_for_model(certified.model, other)


def test_certificate_with_default_labels_uses_the_model_labels(certified):
    unnamed_certificate = make_certificate(certified.model.fingerprint, labels=DEFAULT_LABELS)
    served = validate_certificate_for_model(certified.model, unnamed_certificate)
    decisions = [decide(Score(y_pred, 0.99), served) for y_pred in (0, 1)]
    assert [decision.decision for decision in decisions] == ["non-tumor", "tumor"]
    assert decisions[0].guarantee.certificate == unnamed_certificate.id


def test_suspended_policy_abstains_and_states_no_bounds():
    decision = decide(Score(1, 0.999), CERTIFICATE, suspended=True).model_dump()
    assert (decision["decision"], decision["reason"]) == ("abstain", "guarantee_suspended")
    assert decision["threshold"] is None
    assert decision["guarantee"]["status"] == "suspended"
    assert "bounds" not in decision["guarantee"]
