import math

import numpy as np
import pytest
from scipy import stats

from demur_calibration.calibrate import calibrate_scores
from demur_calibration.certificate import Certificate
from demur_calibration.drift_reference import SUBPOPULATION_RATIO, DriftReference
from demur_calibration.monitoring.drift_test import (
    RUN_IMAGE_COUNT,
    STREAM_DELTA,
    DriftState,
    DriftTest,
    Observation,
    find_first_drift_index,
)
from demur_calibration.tables.score_table import to_score_table
from demur_calibration.verification import verify_certificate
from demur_core.score import Score
from tests.support import drift_streams
from tests.support.drift_streams import (
    BLANK_SCORE,
    UNFAMILIAR_SCORE,
    count_alarms,
    find_alarm_index,
    make_observations,
)

REFERENCE = drift_streams.make_exact_reference()


@pytest.mark.parametrize("scenario", drift_streams.SCENARIOS)
def test_adversarial_stream_fires_only_the_broken_twin(scenario):
    assert count_alarms(scenario, 12, 3000, is_broken=False) == 0
    assert count_alarms(scenario, 12, 3000, is_broken=True) >= 2


def test_exact_false_alarm_probability_of_a_tissue_on_the_bound_is_within_the_level():
    """Each CUSUM is a Markov chain on hundredths, so a whole run needs no simulation."""
    total = 0
    for threshold, cusum in zip(REFERENCE.thresholds, DriftTest(REFERENCE).parameters, strict=True):
        size, step_down = math.ceil(100 * cusum.alarm_threshold), round(100 * cusum.allowance)
        # The expected number of alarms is at most the run length times the stationary tail.
        distribution = np.eye(1, size + 100)[0]
        for _ in range(5000):
            distribution[size:] = 0
            up = np.roll(distribution, 100 - step_down)
            down = np.r_[distribution[: step_down + 1].sum(), distribution[step_down + 1 :]]
            distribution = threshold.max_tail_fraction * up
            distribution[: len(down)] += (1 - threshold.max_tail_fraction) * down
        total += RUN_IMAGE_COUNT * distribution[size:].sum()
    assert 0 < total <= STREAM_DELTA


@pytest.mark.parametrize("image_count", [60, 300, 1500])
def test_fitted_thresholds_bound_the_true_tail(image_count):
    rng = np.random.default_rng(image_count)
    for _ in range(30):
        for threshold in drift_streams.fit_uniform_reference(rng, image_count).thresholds:
            assert SUBPOPULATION_RATIO * (1 - threshold.distance) <= threshold.max_tail_fraction


@pytest.mark.parametrize(
    "distances",
    [np.linspace(0, 1, 30), np.full(500, np.nan), np.r_[np.ones(300), np.full(200, np.inf)]],
)
def test_no_reference_from_a_sample_that_proves_no_threshold(distances):
    assert DriftReference.fit(distances, np.arange(len(distances)) % 2 == 0) is None


# A shift of 1.5 puts 35% above the first threshold, for an expected delay of about 260 images.
@pytest.mark.parametrize(("shift", "max_delay"), [(10, 50), (1.5, 400)])
def test_shift_fires_after_a_long_unshifted_run_and_recovers(shift, max_delay):
    rng, test = np.random.default_rng(0), DriftTest(REFERENCE)
    shifted = make_observations(stats.norm.cdf(rng.normal(shift, 1, 2000)))
    assert find_alarm_index(test, make_observations(rng.random(5000))) is None
    statuses = list(map(test.observe, shifted))
    assert 20 < statuses.index(True) < max_delay
    assert all(statuses[max_delay:])
    statuses = list(map(test.observe, make_observations(rng.random(1000))))
    assert all(statuses[:100])
    assert not any(statuses[300:])


def test_a_group_counts_once_whatever_its_size():
    test = DriftTest(REFERENCE)
    groups = np.repeat(np.arange(20), 500)
    assert find_alarm_index(test, make_observations(np.full(len(groups), 2), groups)) // 500 == 8


def test_a_repeated_outlier_does_not_fire_but_sustains_an_alarm():
    test = DriftTest(REFERENCE)
    assert find_alarm_index(test, [Observation(UNFAMILIAR_SCORE, None, "ab")] * 1000) is None
    outliers = [Observation(UNFAMILIAR_SCORE, None, f"{index:x}") for index in range(20)]
    statuses = list(map(test.observe, (outliers + make_observations([0])) * 300))
    assert all(statuses[60:])


@pytest.mark.parametrize("score", [BLANK_SCORE, Score.from_rejection("wrong_size"), Score(1, 0.9)])
def test_an_image_without_a_distance_neither_fires_nor_recovers(score):
    test = DriftTest(REFERENCE)
    assert find_alarm_index(test, [Observation(score)] * 1000) is None
    assert find_alarm_index(test, [Observation(UNFAMILIAR_SCORE)] * 100)
    assert all(map(test.observe, [Observation(score)] * 1000))


def test_storing_the_state_after_each_image_changes_nothing():
    rng = np.random.default_rng(0)
    distances = np.r_[1 + rng.random(600), rng.random(1200)]
    groups = np.arange(len(distances)) // 4 + rng.integers(2, size=len(distances))
    continuous, restored, statuses = DriftTest(REFERENCE), DriftTest(REFERENCE), []
    for observation in make_observations(distances, groups):
        state = DriftState.model_validate_json(restored.state.model_dump_json())
        restored = DriftTest(REFERENCE, state)
        statuses.append(continuous.observe(observation))
        assert restored.observe(observation) == statuses[-1]
    assert restored.state == continuous.state
    assert (statuses[599], statuses[-1]) == (True, False)


def test_certificate_has_a_reference_only_from_a_table_with_distances():
    rng = np.random.default_rng(0)
    y_true = rng.integers(2, size=600)
    columns = {"y_true": y_true, "y_pred": y_true, "confidence": rng.uniform(0.5, 1, 600)}
    assert "drift_reference" not in calibrate_scores(columns, "fnr<=0.1").to_json()
    assert find_first_drift_index(None, [UNFAMILIAR_SCORE] * 100) is None

    table = to_score_table(columns | {"ood_distance": rng.random(600)})
    certificate = Certificate.parse(calibrate_scores(table, "fnr<=0.1").to_json())
    assert certificate.data.drift_reference == DriftReference.fit(table.ood_distances, y_true == 1)
    assert find_first_drift_index(certificate.data.drift_reference, [UNFAMILIAR_SCORE] * 100) < 50
    verify_certificate(certificate, table)
