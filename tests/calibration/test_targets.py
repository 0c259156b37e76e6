import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur_calibration.metrics import METRICS
from demur_calibration.options import CalibrationOptions
from demur_calibration.targets import Target, parse_targets
from demur_core.errors import BadInput


@pytest.mark.parametrize(
    "text", ["fnr<=0.011", " FNR <= 1.1 %", "fnr≤0,011", "fnr<1,1%", "fnr<=11e-3"]
)
def test_target_syntax_variants_are_parsed(text):
    assert parse_targets(text) == (Target(METRICS["fnr"], 0.011),)


@given(st.sampled_from(list(METRICS.values())), st.floats(1e-9, 1 - 1e-9))
def test_target_string_round_trips(metric, level):
    assert Target.parse(str(Target(metric, level))) == Target(metric, level)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fnr>=0.02", "did you mean fnr<=0.02"),
        ("fnr<=2", "write it like 0.02 or 2%"),
        ("fnr<=0", "above 0"),
        ("recall>=0.9", "choose from risk"),
        ("fnr", "not a target"),
        ("fnr<=0.1,fnr<=0.2", "one target for each metric"),
    ],
)
def test_invalid_target_raises_descriptive_error(text, message):
    with pytest.raises(BadInput, match=message):
        parse_targets(text)


def test_named_policies_are_parsed_with_the_default():
    options = CalibrationOptions.from_options(
        target="ppv>=0.9", policy=["screen: fnr<=0,02, fpr<=10%"]
    )
    specs = {name: str(spec) for name, spec in options.parse_policy_specs().items()}
    assert specs == {"default": "ppv>=0.9", "screen": "fpr<=0.1 and fnr<=0.02"}
    with pytest.raises(BadInput, match="given twice"):
        CalibrationOptions.from_options(target="ppv>=0.9", policy="default:fnr<=0.1")
