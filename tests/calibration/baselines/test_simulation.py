import numpy as np
import pytest

from demur_calibration.baselines.simulation import simulate_scores
from demur_core.errors import BadInput


def test_simulated_scores_are_calibrated_with_published_accuracy():
    scores = simulate_scores(200_000, prevalence=0.2, seed=0)
    is_correct = scores.y_true == scores.y_pred
    assert is_correct.mean() == pytest.approx(0.7 * 0.9 + 0.3 * 0.6, abs=0.004)
    assert scores.y_true.mean() == pytest.approx(0.2, abs=0.004)
    assert is_correct[np.abs(scores.confidence - 0.6) < 0.05].mean() == pytest.approx(
        0.6, abs=0.015
    )


def test_same_seed_gives_same_scores():
    first, second = simulate_scores(9, seed=1), simulate_scores(9, seed=1)
    assert first.confidence.tolist() == second.confidence.tolist()


def test_probability_outside_unit_interval_is_rejected():
    with pytest.raises(BadInput, match="between 0 and 1"):
        simulate_scores(10, confident_share=70)
