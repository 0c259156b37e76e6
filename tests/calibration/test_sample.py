import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur_calibration.metrics import METRICS
from demur_calibration.sample import Sample
from demur_calibration.thresholds import Thresholds
from demur_core.errors import BadInput

CONFIDENCES = st.sampled_from([0.0, 1.0, 2.0, np.nan])
ROWS = st.lists(st.tuples(st.booleans(), st.booleans(), CONFIDENCES, st.integers(0, 3)), min_size=1)
THRESHOLDS = st.sampled_from([-np.inf, 0.0, 0.5, 2.0, 3.0])


@given(ROWS, THRESHOLDS, THRESHOLDS)
def test_cell_counts_match_row_by_row_count(rows, negative, positive):
    y_true, y_pred, confidence, groups = zip(*rows, strict=True)
    sample = Sample.from_arrays(y_true, y_pred, confidence, "score", groups)
    expected = [0] * 6
    for label, predicted, value, _ in rows:
        is_accepted = value >= (positive if predicted else negative)
        expected[2 * label + predicted if is_accepted else 4 + label] += 1
    group_counts = sample.count_cells_by_unit(Thresholds(negative=negative, positive=positive))
    assert (
        sample.count_cells(negative, positive).tolist()
        == group_counts.sum(axis=0).tolist()
        == expected
    )


def test_metric_definitions():
    table = np.array([50, 3, 2, 25, 12, 8])
    assert {name: float(metric.compute_rate(table)) for name, metric in METRICS.items()} == {
        "risk": 5 / 80,
        "fp": 3 / 80,
        "fn": 2 / 80,
        "fpr": 3 / 53,
        "fnr": 2 / 27,
        "sensitivity": 25 / 27,
        "specificity": 50 / 53,
        "ppv": 25 / 28,
        "npv": 50 / 52,
        "coverage": 80 / 100,
        "miss": 2 / 35,
    }


def test_resampled_duplicate_group_becomes_separate_group():
    sample = Sample.from_arrays([0, 1, 1], [0, 1, 1], [1, 2, 3], "score", groups=["b", "A", "B "])
    resampled = sample.resample(np.array([1, 0, 1]))
    assert resampled.confidence.tolist() == [1, 3, 2, 1, 3]
    assert resampled.groups.tolist() == [0, 0, 1, 2, 2]


def test_group_id_spellings_are_normalized():
    names = ["Müller 2", "Mu\u0308ller\xa02", " MÜLLER  2", "7", "7.0", "7.01"]
    sample = Sample.from_arrays([0] * 6, [0] * 6, [1] * 6, groups=names)
    assert sample.groups.tolist() == [2, 2, 2, 0, 0, 1]
    with pytest.raises(BadInput, match="missing values \\('na'"):
        Sample.from_arrays([0, 1], [0, 1], [1, 1], groups=["P1", "NA"])
