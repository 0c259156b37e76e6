import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import demur
from demur_calibration.metrics import METRICS
from demur_core.errors import UnitRequiredError
from tests.support.populations import make_binormal_scores, try_certify

ARRAYS = make_binormal_scores(4000)
TARGETS = [
    f"{name}>=0.95" if metric.higher_is_better else f"{name}<=0.02"
    for name, metric in METRICS.items()
]


@pytest.mark.parametrize("target", TARGETS)
def test_each_metric_is_certified_and_met_on_the_sample(target):
    policy = demur.certify(*ARRAYS, targets=[target])
    (certified,) = policy.targets
    table = policy.counts.array
    assert str(certified) == target
    assert policy.accepts(*ARRAYS[1:]).sum() == table[:4].sum() > 2000
    failures, trials = certified.metric.count_failures(table), certified.metric.count_trials(table)
    assert stats.binom.cdf(failures, trials, certified.tolerance) <= 0.005


def test_unconstrained_class_is_accepted_in_full():
    assert demur.certify(*ARRAYS, "fnr<=2%").thresholds.positive == -math.inf
    assert demur.certify(*ARRAYS, "ppv>=97%").thresholds.negative == -math.inf


def test_fnr_gets_lowest_threshold_that_passes_exact_test():
    y_true, y_pred, confidence = ARRAYS
    counts = demur.certify(*ARRAYS, "fnr<=0.02").counts
    assert stats.binom.cdf(counts.fn + 1, counts.fn + 1 + counts.tp, 0.02) > 0.005
    false_negatives = np.sort(confidence[(y_true == 1) & (y_pred == 0)])
    assert counts.tn == np.sum(
        (y_true == 0) & (y_pred == 0) & (confidence > false_negatives[-counts.fn - 1])
    )


@settings(max_examples=25)
@given(st.integers(0, 99), st.sets(st.sampled_from(TARGETS), min_size=1, max_size=3))
def test_policy_is_invariant_to_row_order_and_confidence_scale(seed, targets):
    y_true, y_pred, confidence = make_binormal_scores(1500, seed)
    order = np.random.default_rng(seed).permutation(1500)
    policy = try_certify(y_true, y_pred, confidence, targets=targets)
    transformed_policy = try_certify(
        y_true[order], y_pred[order], np.log(confidence[order]) * 1e6, targets=targets
    )
    assert (policy and policy.counts) == (transformed_policy and transformed_policy.counts)


def test_non_finite_confidence_is_never_accepted():
    y_true, y_pred, confidence = ARRAYS
    confidence = np.where(
        np.arange(4000) < 300, [np.nan, np.inf, -np.inf, np.nan] * 1000, confidence
    )
    policy = demur.certify(y_true, y_pred, confidence, "risk<=0.3")
    assert policy.thresholds.negative == policy.thresholds.positive == -math.inf
    assert policy.accepts(y_pred, confidence).sum() == policy.counts.array[:4].sum() == 3700
    assert not any(policy.thresholds.accepts_one(1, value) for value in confidence[:3])


def test_lists_series_and_tensors_give_the_same_policy():
    import torch

    expected = demur.certify(*ARRAYS, "risk<=0.03")
    for convert in (np.ndarray.tolist, pl.Series, torch.tensor):
        assert demur.certify(*map(convert, ARRAYS), "risk<=0.03") == expected
    with_gradient = torch.tensor(ARRAYS[2], requires_grad=True)
    assert demur.certify(*ARRAYS[:2], with_gradient, "risk<=0.03") == expected


def test_best_bound_tightens_with_lower_coverage():
    policies = [demur.certify(*ARRAYS, f"coverage>={c}", best="risk") for c in (0.95, 0.8, 0.6)]
    bounds = [policy.bounds["risk"].at_most for policy in policies]
    assert bounds == sorted(set(bounds), reverse=True)
    assert [policy.coverage > c for policy, c in zip(policies, (0.95, 0.8, 0.6), strict=True)] == [
        True
    ] * 3


def test_policy_below_min_class_coverage_is_not_certified():
    y_pred = np.arange(2000) % 2
    y_true = np.where(np.arange(2000) < 1960, 0, y_pred)
    with pytest.raises(demur.NotCertifiable):
        demur.certify(y_true, y_pred, np.linspace(0.5, 1, 2000), "fpr<=0.01")


def test_not_certifiable_reports_feasible_targets_and_sample_size():
    small_arrays = [array[:300] for array in ARRAYS]
    with pytest.raises(demur.NotCertifiable) as error_info:
        demur.certify(*small_arrays, ["fnr<=0.02", "fpr<=0.2"])
    error = pickle.loads(pickle.dumps(error_info.value))
    assert "it needs 263 of them" in str(error)
    assert f"About {error.more_cases} more samples" in str(error)
    assert "fpr<=0.2" in error.certifiable
    assert demur.certify(*small_arrays, error.certifiable)
    assert 263 - small_arrays[0].sum() < error.more_cases < 1000


def test_not_certifiable_gives_no_sample_size_for_infeasible_target():
    y_pred = np.arange(60_000) % 2
    with pytest.raises(demur.NotCertifiable, match="better model") as error_info:
        demur.certify(y_pred ^ (np.arange(60_000) % 5 == 0), y_pred, np.ones(60_000), "risk<=0.1")
    assert error_info.value.more_cases is None


def test_not_certifiable_reports_additional_patients():
    with pytest.raises(demur.NotCertifiable, match=r"About [\d,]+ more patients"):
        demur.certify(*ARRAYS, "risk<=0.05", groups=np.arange(4000) % 40)


@pytest.mark.parametrize("patient_count", [1, 2, 5])
def test_not_certifiable_reports_min_patient_count(patient_count):
    with pytest.raises(demur.NotCertifiable, match="needs 121 patients"):
        demur.certify(
            *make_binormal_scores(400), "risk<=0.05", groups=np.arange(400) % patient_count
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y_true": [0, 2, 1]}, "holds 2"),
        ({"y_true": ["a", "b", "a"]}, "holds 'a', 'b'"),
        ({"y_true": [], "y_pred": [], "confidence": []}, "non-empty vector"),
        ({"y_pred": [0, 1]}, "shape"),
        ({"confidence": [0.9, 0.2, 0.8]}, "row 2 has the confidence 0.2"),
        ({"confidence": ["high", 1, 1]}, "must hold numbers"),
        ({"kind": "mc-dropout"}, "between -0.5 and 0"),
        ({"kind": "logit"}, "kind must be one of"),
        ({"method": "best"}, "method"),
        ({"delta": 0}, "delta"),
        ({"delta": math.nan}, "delta"),
        ({"targets": []}, "at least one target"),
        ({"groups": ["a", None, "b"]}, "missing"),
        ({"groups": [1.0, math.nan, 2.0]}, "missing"),
        ({"prevalence": 5}, "below 1"),
        ({"best": "fnr"}, "coverage>="),
    ],
)
def test_invalid_argument_raises_descriptive_error(overrides, message):
    arguments = {
        "y_true": [0, 1, 1],
        "y_pred": [0, 1, 0],
        "confidence": [0.9] * 3,
        "targets": "fn<=.5",
    }
    with pytest.raises(demur.BadInput, match=message):
        demur.certify(**arguments | overrides)


@pytest.mark.parametrize("confidence", [[99.0, 60.0], [0.99, 0.2]])
def test_accepts_rejects_confidences_outside_the_certified_kind(confidence):
    policy = demur.certify(*ARRAYS, "fnr<=0.05")
    table = dict(zip(("y_true", "y_pred", "confidence"), ARRAYS, strict=True))
    certificate = demur.Certificate.parse(demur.calibrate(table, "fnr<=0.05").to_json())
    for softmax_policy in (policy, certificate.policy()):
        with pytest.raises(demur.BadInput, match=r"softmax confidence lies between 0\.5 and 1"):
            softmax_policy.accepts([0, 1], confidence)
        accepted = softmax_policy.accepts([0, 0, 0], [1.0000001, np.nan, np.inf])
        assert accepted.tolist() == [True, False, False]
    assert demur.certify(*ARRAYS, "fnr<=0.05", kind="score").accepts([0, 1], confidence).all()


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([f"P{row // 4}" for row in range(4000)]),
        pd.MultiIndex.from_product([range(1000), range(4)]),
    ],
)
@pytest.mark.parametrize("position", range(3))
def test_series_with_group_ids_in_unnamed_index_requires_unit(index, position):
    arrays = list(ARRAYS)
    arrays[position] = pd.Series(arrays[position], index=index)
    with pytest.raises(UnitRequiredError):
        demur.certify(*arrays, "fnr<=0.05")
    assert demur.certify(*arrays, "fnr<=0.05", unit="image") == demur.certify(*ARRAYS, "fnr<=0.05")
    assert demur.certify(*arrays, "fnr<=0.05", groups=np.arange(4000) // 4).unit == "patient"


@pytest.mark.parametrize(
    "index", [np.arange(4000) % 2000, [f"tile-{row}.png" for row in range(4000)]]
)
def test_series_with_row_numbers_or_unique_index_needs_no_unit(index):
    series = [pd.Series(array, index=index) for array in ARRAYS]
    assert demur.certify(*series, "fnr<=0.05") == demur.certify(*ARRAYS, "fnr<=0.05")
