import numpy as np
import pytest

import demur
from demur_calibration.planning import sample_size
from demur_calibration.planning.populations import AssumedPopulation
from tests.support.populations import make_binormal_scores, try_certify
from tests.support.score_tables import write_scores


def test_planned_sample_size_has_stated_power():
    plan = demur.plan("fnr<=0.05", accuracy=0.93, positive_share=0.2)
    population = AssumedPopulation(sensitivity=0.93, specificity=0.93, positive_share=0.2)

    def estimate_power(row_count):
        samples = [
            population.draw_sample(row_count, np.random.default_rng(seed)) for seed in range(150)
        ]
        arrays = [(sample.y_true, sample.y_pred, sample.confidence) for sample in samples]
        return np.mean([bool(try_certify(*a, targets="fnr<=0.05", delta=0.005)) for a in arrays])

    size_at_80, size_at_90 = plan.sizes
    assert estimate_power(int(0.8 * size_at_80.cases)) < 0.8 < estimate_power(size_at_90.cases)
    assert size_at_80.cases <= size_at_90.cases
    assert size_at_80.coverage < size_at_80.coverage_at_double


def test_grouped_pilot_gives_size_in_patients(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_size, "MAX_TRIAL_COUNT", 20)
    path = write_scores(
        tmp_path / "pilot.csv", make_binormal_scores(600), patient=np.arange(600) // 3
    )
    plan = demur.plan("fpr<=0.2", demur.read_score_table(path))
    assert plan.sizes[0].cases == 3 * plan.sizes[0].units
    assert f"about {plan.sizes[0].units} patients" in str(plan)


def test_infeasible_target_has_no_sample_size(monkeypatch):
    monkeypatch.setattr(sample_size, "MAX_ROWS", 5000)
    plan = demur.plan("risk<=0.001 coverage>=0.99", accuracy=0.7)
    assert [size.units for size in plan.sizes] == [None, None]
    assert "not even with" in str(plan)


@pytest.mark.parametrize(
    ("assumptions", "message"), [({}, "pilot table"), ({"accuracy": 95}, "less than 1")]
)
def test_plan_rejects_missing_or_invalid_assumptions(assumptions, message):
    with pytest.raises(demur.BadInput, match=message):
        demur.plan("fnr<=0.05", **assumptions)


def test_small_pilot_limits_power_at_every_size(monkeypatch):
    monkeypatch.setattr(sample_size, "MAX_ROWS", 20_000)
    is_error = np.arange(200) % 25 == 0  # 4% observed, so a true rate of 5% is plausible.
    y_true = np.arange(200) % 2
    pilot = {"y_true": y_true, "y_pred": y_true ^ is_error, "confidence": np.full(200, 0.9)}
    plan = demur.plan("risk<=0.05", pilot)
    assert 0.2 < plan.chance_at_largest < 0.8
