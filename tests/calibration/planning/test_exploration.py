import numpy as np

from demur_calibration.options import CalibrationOptions
from demur_calibration.planning.exploration import compute_forecasts, split_pilot
from tests.support.score_tables import calibrate_for_targets, sample_score_table

OPTIONS = CalibrationOptions.from_options(target=["risk<=0.05"])


def test_pilot_split_keeps_groups_whole_and_ignores_scores():
    patients = np.array([f"{letter}{index}" for letter in "pP" for index in range(300)])
    splits = [
        [
            set(map(str.lower, part.get_required_column("patient")))
            for part in split_pilot(table, OPTIONS)
        ]
        for table in (sample_score_table(seed, patient=patients) for seed in (0, 1))
    ]
    pilot, remainder = splits[0]
    assert splits[0] == splits[1]
    assert not pilot & remainder
    assert 50 < len(pilot) < 100


def test_forecast_uses_only_pilot_and_approximates_outcome():
    pilot, remainder = split_pilot(sample_score_table(0, 8000), OPTIONS)
    forecasts = compute_forecasts(pilot, remainder, OPTIONS)
    assert forecasts == compute_forecasts(
        pilot, sample_score_table(1, len(remainder), error=1), OPTIONS
    )
    [requested] = [each for each in forecasts if each.is_asked]
    actual_coverage = calibrate_for_targets(remainder, "risk<=0.05").policies["default"].coverage
    assert abs(requested.coverage - actual_coverage) < 0.1
