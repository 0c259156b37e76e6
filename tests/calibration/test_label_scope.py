"""Calibration with labels of one class: its validity, and what its certificate omits."""

import numpy as np
import pytest

import demur
from demur_calibration.calibrate import calibrate_scores
from demur_calibration.label_scope import impute_labels, select_label_scope
from demur_calibration.options import CalibrationOptions
from demur_calibration.policy import DecisionCounts
from demur_calibration.reporting.html import render_report
from demur_calibration.tables.score_table import to_score_table
from demur_calibration.verification import verify_certificate
from demur_core.errors import BadInput
from tests.support.populations import (
    count_false_trials,
    get_max_false_policy_count,
    make_binormal_scores,
    try_certify,
)

TRIAL_COUNT = 200
# Every target below tolerates 0.1, so any certificate is false.
ERROR_RATE = 0.102


def draw_flat_errors(rng, size=1000):
    """Each class is predicted wrongly at ERROR_RATE, and all predictions have one confidence."""
    y_true = rng.integers(0, 2, size)
    return y_true, y_true ^ (rng.random(size) < ERROR_RATE), np.full(size, 0.9)


def label_predicted_positives(rng, y_true, y_pred, confidence):
    return impute_labels("predicted_positives", y_true, y_pred, confidence), y_pred, confidence


def label_predicted_negatives(rng, y_true, y_pred, confidence):
    return impute_labels("predicted_negatives", y_true, y_pred, confidence), y_pred, confidence


def skip_hard_images(rng, y_true, y_pred, confidence):
    is_kept = (y_true == y_pred) | (rng.random(len(y_true)) < 0.5)
    return label_predicted_positives(rng, y_true[is_kept], y_pred[is_kept], confidence[is_kept])


def confirm_at_random(rng, y_true, y_pred, confidence):
    return y_true & (rng.random(len(y_true)) < 0.5), y_pred, confidence


def confirm_detected_more_often(rng, y_true, y_pred, confidence):
    return y_true & (rng.random(len(y_true)) < 0.3 + 0.5 * y_pred), y_pred, confidence


def count_certificates(label_sample, target):
    def run_trial(rng):
        return try_certify(*label_sample(rng, *draw_flat_errors(rng)), targets=target)

    return count_false_trials(run_trial, TRIAL_COUNT)


@pytest.mark.parametrize(
    ("label_sample", "target", "is_valid"),
    [
        (label_predicted_positives, "ppv>=0.9", True),
        (skip_hard_images, "ppv>=0.9", False),
        (label_predicted_negatives, "npv>=0.9", True),
        (label_predicted_positives, "npv>=0.9", False),
        (confirm_at_random, "fnr<=0.1", True),
        (confirm_detected_more_often, "fnr<=0.1", False),
    ],
)
def test_false_certificates_exceed_delta_only_in_broken_designs(label_sample, target, is_valid):
    count = count_certificates(label_sample, target)
    print(f"{label_sample.__name__}, {target}: {count} of {TRIAL_COUNT}")
    assert (count <= get_max_false_policy_count(TRIAL_COUNT)) == is_valid


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "ppv>=0.9, coverage>=0.5"}, "predicted_positives"),
        ({"target": "npv>=0.9"}, "predicted_negatives"),
        ({"target": "ppv>=0.9, npv>=0.9"}, "all"),
        ({"target": "ppv>=0.9", "prevalence": "5%"}, "all"),
        ({"target": "ppv>=0.9", "policy": "screen:fnr<=0.1"}, "all"),
        ({"target": "coverage>=0.5", "best": "risk"}, "all"),
        ({"target": "fnr<=0.1"}, "all"),
    ],
)
def test_smallest_label_scope_is_selected(options, expected):
    specs = CalibrationOptions.from_options(**options).parse_policy_specs()
    assert select_label_scope(specs.values()) == expected


def make_columns(label_scope):
    y_true, y_pred, confidence = make_binormal_scores(2000)
    columns = {"y_true": y_true, "y_pred": y_pred, "confidence": confidence}
    return columns | {"label_scope": [label_scope] * len(y_true)}


def test_partial_certificate_ignores_other_labels_and_has_no_confusion_matrix():
    columns = make_columns("predicted_positives")
    certificate = calibrate_scores(columns, "ppv>=0.9", unit="image")
    flipped = columns | {"y_true": columns["y_true"] ^ (columns["y_pred"] == 0)}
    assert calibrate_scores(flipped, "ppv>=0.9", unit="image").id == certificate.id
    complete = calibrate_scores(make_columns("all"), "ppv>=0.9", unit="image")
    assert certificate.policy().thresholds == complete.policy().thresholds
    stored = demur.Certificate.parse(certificate.to_json())
    assert isinstance(stored.policy().counts, DecisionCounts)
    assert stored.policy().counts == complete.policy().counts.decisions
    assert stored.data.positives is None
    assert ["missed" in str(each) for each in (complete, stored)] == [True, False]
    assert ["True class" in render_report(each) for each in (complete, stored)] == [True, False]
    verify_certificate(stored, to_score_table(columns))


@pytest.mark.parametrize(
    ("label_scope", "target"),
    [
        ("predicted_positives", "npv>=0.9"),
        ("predicted_negatives", "fnr<=0.1"),
        ("confirmed_positives", "ppv>=0.9"),
    ],
)
def test_target_outside_label_scope_is_rejected(label_scope, target):
    with pytest.raises(BadInput, match=f"alone cannot certify {target[:3]}"):
        calibrate_scores(make_columns(label_scope), target, unit="image")


def test_partly_labelled_table_gives_no_estimates():
    columns = make_columns("predicted_positives")
    certificate = calibrate_scores(columns, "ppv>=0.9", unit="image")
    with pytest.raises(BadInput, match="estimates need the label of every row"):
        demur.evaluate(certificate, columns, unit="image")
    with pytest.raises(BadInput, match="estimates need the label of every row"):
        render_report(certificate, [columns])
