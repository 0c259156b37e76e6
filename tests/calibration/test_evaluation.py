"""The test of a certificate on held-out data."""

import numpy as np
import pytest
from scipy import stats

from demur_calibration.evaluation import evaluate
from demur_calibration.evaluation_result import format_rounded_percent
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.tables.table import Table
from demur_calibration.thresholds import Thresholds
from demur_core.errors import BadInput
from tests.support.score_tables import calibrate_for_targets, sample_score_table


@pytest.fixture(scope="module")
def certificate():
    return calibrate_for_targets(
        sample_score_table(0, model="abc"), "fnr<=0.06", "specificity>=0.94"
    )


def get_verdicts(evaluation):
    return [check.verdict for check in evaluation.policies["default"].checks]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (sample_score_table(1, error=0.02), ["supported"] * 2),
        (sample_score_table(1, row_count=60), ["consistent"] * 2),
        (sample_score_table(1, error=1), ["contradicted"] * 2),
        (sample_score_table(1, prevalence=0, error=0), ["untested", "supported"]),
    ],
)
def test_verdict_reflects_interval_and_bound(certificate, table, expected):
    evaluation = evaluate(certificate, table)
    assert get_verdicts(evaluation) == expected
    assert evaluation.contradicted == ("contradicted" in expected)
    assert ("CONTRADICT" in str(evaluation)) == evaluation.contradicted


def test_tight_true_bounds_are_contradicted_within_level():
    table = sample_score_table(0, error=0.01)
    certificate = calibrate_for_targets(table, "fnr<=0.1", "fpr<=0.1", "risk<=0.1")
    assert certificate.policy().thresholds == Thresholds(negative="all", positive="all")
    held_out = (sample_score_table(seed, row_count=1000) for seed in range(1, 151))
    alarm_count = sum(evaluate(certificate, table, level=0.6).contradicted for table in held_out)
    assert 0 < alarm_count <= stats.binom.ppf(0.99, 150, 0.2)


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(1500)])
def test_calibration_data_is_rejected_when_reordered_or_subset(certificate, rows):
    frame = sample_score_table(0).source.frame[rows]
    with pytest.raises(BadInput, match="include calibration data"):
        evaluate(certificate, ScoreTable.from_table(Table.from_cells(frame.columns, frame)))


@pytest.mark.parametrize("decimals", [2, 3, 4])
def test_rounded_confidences_cause_no_false_overlap(decimals):
    frames = (sample_score_table(seed, row_count=800).source.frame for seed in range(12))
    rounded_frames = (frame.with_columns(frame["confidence"].round(decimals)) for frame in frames)
    first, *held_out = (
        ScoreTable.from_table(Table.from_cells(frame.columns, frame)) for frame in rounded_frames
    )
    certificate = calibrate_for_targets(first, "risk<=0.2")
    assert [evaluate(certificate, table).cases for table in held_out] == [800] * 11
    with pytest.raises(BadInput, match="include calibration data"):
        evaluate(certificate, first)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"model": "xyz"}, {}, "for the model abc"),
        ({"kind": "margin"}, {}, "kind margin"),
        ({}, {"level": 95}, "level"),
        ({}, {"group_by": "slide"}, "no column 'slide'"),
        ({}, {"subgroups": ["site"]}, "no column 'site'"),
    ],
)
def test_mismatched_table_or_option_is_rejected(certificate, columns, options, message):
    with pytest.raises(BadInput, match=message):
        evaluate(certificate, sample_score_table(1, **columns), **options)


def test_grouped_certificate_is_evaluated_by_group():
    certificate = calibrate_for_targets(sample_score_table(0, patient=np.arange(600)), "risk<=0.2")
    with pytest.raises(BadInput, match="no column patient"):
        evaluate(certificate, sample_score_table(1))
    one_patient = sample_score_table(1, error=1, mrn="p")
    evaluation = evaluate(certificate, one_patient, group_by="mrn")
    assert (get_verdicts(evaluation), evaluation.policies["default"].overall.units) == (
        ["consistent"],
        1,
    )
    assert "average patient" in str(evaluation)


def test_bound_is_tested_at_stated_prevalence():
    table = sample_score_table(0, row_count=20_000)
    at_stated_prevalence = calibrate_for_targets(table, "ppv>=0.9", prevalence="30%..50%")
    at_own_prevalence = calibrate_for_targets(table, "ppv>=0.9")
    rare_positives = sample_score_table(1, row_count=20_000, prevalence=0.03)
    assert evaluate(at_own_prevalence, rare_positives).contradicted
    evaluation = evaluate(at_stated_prevalence, rare_positives)
    assert not evaluation.contradicted
    assert [check.prevalence for check in evaluation.policies["default"].checks] == [0.3, 0.5]


def test_each_certified_subgroup_is_tested_and_others_are_estimated():
    certificate = calibrate_for_targets(
        sample_score_table(0, site=["a", "b"]), "risk<=0.08", subgroup=["site"], unit="image"
    )
    held_out = sample_score_table(1, error=1, site="a", sex=["f", "m"])
    evaluation = evaluate(certificate, held_out, subgroups=["Sex"], unit="image")
    assert get_verdicts(evaluation) == ["contradicted", "contradicted", "untested"]
    units = {
        name: summary.units for name, summary in evaluation.policies["default"].subgroups.items()
    }
    assert units == {"sex=f": 1500, "sex=m": 1500, "site=a": 3000}
    assert "sex=f" in str(evaluation)


def test_estimate_never_rounds_to_zero_or_one():
    fractions = [0, 0.00004, 0.0042, 0.1234, 0.99996, 1]
    assert list(map(format_rounded_percent, fractions)) == [
        "0%",
        "0.0040%",
        "0.42%",
        "12.3%",
        "99.9960%",
        "100%",
    ]
