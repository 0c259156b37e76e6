import pytest

from demur_calibration.monitoring.inheritance import inherits_suspension
from tests.support.audit_streams import FNR_BOUND, make_policy
from tests.support.certified import make_certificate

SOURCE = make_certificate("model", policies={"default": make_policy(FNR_BOUND)})
OTHER_DATA = SOURCE.data.model_copy(update={"hash": "1" * 64})
SENSITIVITY, RISK = {"sensitivity": {"at_least": 0.95}}, {"risk": {"at_most": 0.1}}


@pytest.mark.parametrize(
    ("bounds", "threshold", "fields", "expected"),
    [
        (FNR_BOUND, 0.9, {"population": "other"}, True),
        (FNR_BOUND, 0.91, {"seed": 1}, True),
        (SENSITIVITY, 0.91, {}, True),
        (RISK, 0.8, {}, True),
        (RISK, 0.95, {}, False),
        (FNR_BOUND, 0.9, {"model": "another"}, False),
        (FNR_BOUND, 0.9, {"data": OTHER_DATA}, True),
        (SENSITIVITY, 0.8, {"data": OTHER_DATA}, True),
        (FNR_BOUND, 0.95, {"data": OTHER_DATA}, False),
        ({"fnr": {"at_most": 0.2}}, 0.9, {"data": OTHER_DATA}, False),
    ],
)
def test_a_policy_inherits_only_if_it_repeats_the_suspended_one(
    bounds, threshold, fields, expected
):
    policy = make_policy(bounds, thresholds={"negative": threshold, "positive": threshold})
    certificate = make_certificate("model", policies={"new": policy}, **fields)
    assert inherits_suspension(certificate, policy, SOURCE, SOURCE.policies["default"]) is expected
