from collections import Counter

import pytest

from demur_calibration.monitoring.drift import MIN_IMAGE_COUNT, get_counter_keys, measure_drift
from tests.support.score_tables import calibrate_for_targets, sample_score_table


@pytest.fixture(scope="module")
def certificate():
    return calibrate_for_targets(sample_score_table(0), "risk<=0.07")


def compute_drift(certificate, y_pred, confidence):
    rows = zip(y_pred, confidence, strict=True)
    counts = Counter(key for row in rows for key in get_counter_keys(certificate, "default", *row))
    return measure_drift(certificate, "default", counts)


def get_drifted_names(certificate, y_pred, confidence):
    indicators = compute_drift(certificate, y_pred, confidence).signs
    return {indicator.name for indicator in indicators if indicator.drifted}


@pytest.mark.parametrize("row_count", [50, 1000])
def test_unchanged_population_rarely_drifts(certificate, row_count):
    tables = (sample_score_table(seed, row_count) for seed in range(1, 101))
    statuses = [compute_drift(certificate, t.y_pred, t.confidence).status for t in tables]
    assert statuses.count("steady") >= 97


def test_each_kind_of_shift_sets_its_indicator(certificate):
    table, enriched = sample_score_table(1, 1000), sample_score_table(1, 1000, prevalence=0.8)
    names = get_drifted_names(certificate, table.y_pred, table.confidence - 0.1)
    assert {"less_sure", "abstained"} <= names
    names = get_drifted_names(certificate, enriched.y_pred, enriched.confidence)
    assert names & {"called_positive", "less_sure"} == {"called_positive"}
    partly_rejected = [None] * 200 + table.y_pred[200:].tolist()
    assert "turned_away" in get_drifted_names(certificate, partly_rejected, table.confidence)


def test_drift_needs_a_minimum_sample_size(certificate):
    count = MIN_IMAGE_COUNT - 1
    assert compute_drift(certificate, [None] * count, [0] * count).status == "too_few_cases"
