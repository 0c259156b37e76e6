"""Overlap between datasets: in evaluation, in the δ total and in the demonstration mark."""

import hashlib
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import demur
from demur.cli.main import main
from demur_calibration import fingerprints
from demur_calibration.attempt_log import Attempt, FileAttemptLog
from demur_calibration.calibrate import build_attempt, calibrate_table
from demur_calibration.dataset import build_dataset
from demur_calibration.fingerprints import ImageFingerprints, compute_fingerprints
from demur_calibration.options import CalibrationOptions
from demur_calibration.overlap import DatasetSignature, datasets_overlap, load_bundled_data
from demur_calibration.planning.exploration import build_exploration_attempts, split_pilot
from demur_calibration.sample import Sample
from demur_calibration.score_sketch import compute_confidence_codes, hash_confidences
from demur_calibration.search.method import Method
from demur_calibration.tables.score_table import to_score_table
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY
from tests.support.score_tables import sample_score_table

TARGET = "risk<=0.2"


def make_frame(seed, row_count=2000):
    image_hashes = [f"name-{seed}-{index}" for index in range(row_count)]
    return sample_score_table(seed, row_count, image_hash=image_hashes).source.frame


def calibrate_frame(frame, attempt_log=None, target=TARGET):
    return calibrate_table(
        to_score_table(frame),
        CalibrationOptions.from_options(target=target),
        attempt_log=attempt_log,
    )


@pytest.fixture
def attempt_log(tmp_path):
    return FileAttemptLog(tmp_path / "attempts.jsonl")


@given(st.sets(st.text("abé0", max_size=2)), st.sets(st.text("abé0", max_size=2)))
def test_signatures_overlap_exactly_if_the_sets_intersect(first, second):
    encoded = ImageFingerprints.from_array(compute_fingerprints(first), True)
    first_signature = DatasetSignature("first", (), encoded.to_array())
    second_signature = DatasetSignature("second", (), compute_fingerprints(second))
    assert first_signature.overlaps(second_signature) == bool(first & second)


def test_evaluation_refuses_a_single_calibration_image():
    calibration, test = make_frame(0, 20_000), make_frame(1)
    certificate = demur.Certificate.parse(calibrate_frame(calibration).to_json())
    assert "name-" not in certificate.to_json()
    evaluation = demur.evaluate(certificate, test)
    assert (evaluation.overlap_ruled_out, "not ruled out" in str(evaluation)) == (True, False)
    with pytest.raises(demur.BadInput, match="include calibration data"):
        demur.evaluate(certificate, pl.concat([test, calibration[12_345]]))


def test_a_recurring_blank_tile_is_not_overlap():
    blank = {"y_true": 0, "y_pred": 0, "image_hash": "white", "reason": "blank"}
    first, second = (
        pl.concat([make_frame(seed), pl.DataFrame(blank)], how="diagonal") for seed in (0, 1)
    )
    assert demur.evaluate(calibrate_frame(first), second).overlap_ruled_out


@pytest.mark.parametrize("unhashed", ["calibration", "test", "one test row"])
def test_without_hashes_overlap_is_not_ruled_out(unhashed):
    frames = {"calibration": make_frame(0), "test": make_frame(1)}
    if unhashed in frames:
        frames[unhashed] = frames[unhashed].drop("image_hash")
    else:
        frames["test"][0, "image_hash"] = ""
    certificate = calibrate_frame(frames["calibration"])
    assert ("not ruled out" in str(certificate)) == (unhashed == "calibration")
    evaluation = demur.evaluate(certificate, frames["test"])
    assert (evaluation.overlap_ruled_out, "not ruled out" in str(evaluation)) == (False, True)


def test_a_large_certificate_lists_a_sample_and_the_attempt_log_all_images(
    attempt_log, monkeypatch
):
    monkeypatch.setattr(fingerprints, "MAX_CERTIFICATE_FINGERPRINTS", 100)
    calibration = make_frame(0)
    certificate = calibrate_frame(calibration, attempt_log)
    listed = certificate.data.image_fingerprints
    assert (len(listed.to_array()), listed.complete) == (100, False)
    digests = [hashlib.sha256(name.encode()).hexdigest() for name in calibration["image_hash"]]
    test = pl.concat([make_frame(1), calibration[int(np.argmax(digests))]])
    assert not demur.evaluate(certificate, test).overlap_ruled_out
    assert demur.evaluate(certificate, make_frame(1), attempt_log=attempt_log).overlap_ruled_out
    with pytest.raises(demur.BadInput, match="include calibration data"):
        demur.evaluate(certificate, test, attempt_log=attempt_log)
    assert calibrate_frame(test, attempt_log).delta_spent.attempts == 2


def test_one_sketched_image_is_found_for_a_certificate_without_fingerprints():
    calibration = make_frame(0)
    data = calibrate_frame(calibration).data.model_copy(update={"image_fingerprints": None})
    sketched_row = calibration.sort("image_hash")[0]
    test = pl.concat([make_frame(1), sketched_row])
    assert datasets_overlap(data, calibrate_frame(test).data)
    assert not datasets_overlap(data, calibrate_frame(make_frame(1)).data)


def test_the_total_is_current_and_counts_any_overlap(attempt_log):
    frame = make_frame(0)
    for percent in (20, 21, 22):
        calibrate_frame(frame, attempt_log, f"risk<={percent}%")
    assert calibrate_frame(frame, attempt_log).delta_spent.total == 0.015
    assert calibrate_frame(make_frame(1), attempt_log).delta_spent.total == 0.005
    assert (
        calibrate_frame(pl.concat([make_frame(2), frame[777]]), attempt_log).delta_spent.total
        == 0.02
    )


def test_an_exploration_counts_only_for_data_with_a_pilot_image(attempt_log):
    table, options = (
        to_score_table(make_frame(0)),
        CalibrationOptions.from_options(target="risk<=0.1"),
    )
    pilot, others = split_pilot(table, options)
    attempt_log.record(*build_exploration_attempts(table, pilot, options))
    assert calibrate_frame(others.source.frame, attempt_log).delta_spent.attempts == 1
    with_pilot_row = pl.concat([make_frame(1), pilot.source.frame[5]])
    assert calibrate_frame(with_pilot_row, attempt_log).delta_spent.attempts == 5


@pytest.mark.parametrize(
    ("options", "request_text"),
    [
        (
            {"target": "ppv>=0.9,fnr<=1e-5", "prevalence": "2%..10%"},
            "'fnr<=1e-05 and ppv>=0.9', [None, Prevalence(low=0.02, high=0.1)]",
        ),
        ({"target": "coverage>=0.7", "best": "fnr"}, "'a bound on fnr at coverage>=0.7', [None]"),
    ],
)
def test_attempt_keys_hash_the_released_text(options, request_text):
    dataset = build_dataset(sample_score_table(0))
    options = CalibrationOptions.from_options(**options)
    method_text = "Method(name='demur', delta=0.005, seed=0)"
    text = f"('{dataset.data.hash}', 'softmax', {request_text}, {method_text})"
    attempt = build_attempt(
        dataset, options.parse_policy_specs()["default"], Method.from_options(options)
    )
    assert attempt.key == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("common_row_count", [0, 1])
def test_one_image_of_the_bundled_demonstration_sets_the_mark(tmp_path, common_row_count):
    bundled = pl.read_csv(BUNDLED_MODEL_DIRECTORY / "scores.csv")
    frame = make_frame(0)
    frame = pl.concat([frame, bundled[700 : 700 + common_row_count].select(frame.columns)])
    frame.with_columns(model=pl.lit(bundled["model"][0])).write_csv(tmp_path / "scores.csv")
    arguments = ["--scores", tmp_path / "scores.csv", "--out", tmp_path / "c.json", "--json"]
    result = CliRunner().invoke(main, ["calibrate", "--target", TARGET, *map(str, arguments)])
    assert json.loads(result.stdout)["demonstration"] == bool(common_row_count)


def get_data(frame):
    return build_dataset(to_score_table(frame)).data


def assert_evaluation_rejects(certificate, frame, **options):
    with pytest.raises(demur.BadInput, match="include calibration data"):
        demur.evaluate(certificate, frame, **options)


@pytest.mark.parametrize("rows", [slice(None), slice(1000)])
@pytest.mark.parametrize("is_calibration_hashed", [True, False])
def test_overlap_is_detected_if_one_table_lacks_hashes(attempt_log, rows, is_calibration_hashed):
    hashed = make_frame(0, 20_000)
    frames = [hashed, hashed.drop("image_hash")]
    first, second = frames if is_calibration_hashed else reversed(frames)
    certificate = demur.Certificate.parse(calibrate_frame(first, attempt_log).to_json())
    assert_evaluation_rejects(certificate, second[rows])
    recalibrated = calibrate_frame(second[rows], attempt_log)
    assert recalibrated.delta_spent.attempts == 2
    assert datasets_overlap(certificate.data, recalibrated.data)


def test_overlap_is_detected_if_the_common_rows_lack_hashes():
    calibration = make_frame(0)
    test = pl.concat([make_frame(1), calibration[:100].drop("image_hash")], how="diagonal")
    assert_evaluation_rejects(calibrate_frame(calibration), test)


def test_equal_rounded_table_is_detected_with_other_columns_and_options(attempt_log):
    frame = sample_score_table(0, site=["a", "b"]).source.frame
    frame = frame.with_columns(pl.col("confidence").round(2))
    certificate = calibrate_frame(frame.drop("site"), attempt_log)
    assert_evaluation_rejects(certificate, frame, subgroups=["site"], unit="image")
    options = CalibrationOptions.from_options(target=TARGET, subgroup="site", unit="image")
    recalibrated = calibrate_table(to_score_table(frame), options, attempt_log=attempt_log)
    assert recalibrated.delta_spent.attempts == 2


def make_signature(name, confidence):
    classes = np.zeros(len(confidence), int)
    codes = compute_confidence_codes(Sample.from_arrays(classes, classes, confidence))
    return DatasetSignature(name, (), score_hash=name, confidence_codes=codes)


@pytest.mark.parametrize(
    ("row_count", "common_row_count", "min_detection_count"), [(500, 22, 40), (20_000, 300, 36)]
)
def test_common_confidences_are_detected(row_count, common_row_count, min_detection_count):
    rng, detection_count = np.random.default_rng(0), 0
    for _ in range(40):
        first, second = rng.uniform(0.5, 1, (2, row_count))
        second[:common_row_count] = first[:common_row_count]
        detection_count += make_signature("a", first).overlaps(make_signature("b", second))
    assert detection_count >= min_detection_count


@pytest.mark.parametrize("precision", [np.float16, np.float32, 3, 4, 5])
def test_quantized_independent_scores_are_not_overlap(precision):
    rng, coincidence_count = np.random.default_rng(0), 0
    for row_counts in [(300, 300), (3000, 3000), (300, 20_000)] * 8:
        margins = [abs(rng.normal(6, 4, row_count)) for row_count in row_counts]
        first, second = (
            (1 / (1 + np.exp(-margin))).round(precision)
            if isinstance(precision, int)
            else (1 / (1 + np.exp(-margin.astype(precision).astype(float)))).astype(np.float32)
            for margin in margins
        )
        coincidence_count += len(np.intersect1d(first, second))
        assert not make_signature("a", first).overlaps(make_signature("b", second))
    assert coincidence_count > 500


def test_evenly_spaced_confidences_are_not_overlap():
    ranks = np.linspace(0.5, 1, 1000)
    assert not make_signature("a", ranks).overlaps(make_signature("b", ranks))


def test_stored_confidence_hashes_are_stable():
    assert hash_confidences(np.array([0.5, 0.9, -0.0])).tolist() == [71368268, 818983260, 0]


@pytest.mark.parametrize("decimals", [3, 17])
def test_released_certificate_is_matched_by_its_deciles(attempt_log, decimals):
    frame, other = (
        make_frame(seed).with_columns(pl.col("confidence").round(decimals)) for seed in (0, 1)
    )
    certificate = calibrate_frame(frame)
    data = certificate.data.model_copy(update={"image_fingerprints": None, "score_sketch": None})
    released = certificate.model_copy(update={"data": data})
    attempt_log.record([Attempt.from_data("imported", 0.005, data)])
    unhashed = frame.drop("image_hash")[: 1500 if decimals == 17 else None]
    assert_evaluation_rejects(released, unhashed)
    assert datasets_overlap(get_data(unhashed), data)
    assert calibrate_frame(unhashed, attempt_log).delta_spent.attempts == 2
    assert demur.evaluate(released, other.drop("image_hash")).cases == 2000


def test_bundled_data_file_matches_the_bundled_scores():
    table = demur.read_score_table(BUNDLED_MODEL_DIRECTORY / "scores.csv")
    certificate = demur.Certificate.load(BUNDLED_MODEL_DIRECTORY / "certificate.json")
    assert load_bundled_data()[certificate.data.hash] == build_dataset(table).data


@pytest.mark.parametrize(
    ("directory", "offset"),
    [(BUNDLED_MODEL_DIRECTORY, 700), (Path(__file__).parents[1] / "released/0.1.0/bundled", 0)],
    ids=["current", "0.1.0"],
)
def test_few_unhashed_rows_of_the_bundled_data_are_detected(attempt_log, directory, offset):
    bundled = demur.Certificate.load(directory / "certificate.json")
    held_out = make_frame(0).drop("image_hash")
    common_rows = pl.read_csv(directory / "scores.csv").slice(offset, 30)
    frame = pl.concat([held_out, common_rows.select(held_out.columns).drop_nulls()])
    attempt_log.record([Attempt.from_data("imported", 0.005, bundled.data)])
    certificate = calibrate_frame(frame, attempt_log)
    assert (certificate.demonstration, certificate.delta_spent.attempts) == (True, 2)
    assert datasets_overlap(certificate.data, bundled.data)
    assert_evaluation_rejects(bundled, frame)
    assert not demur.calibrate(held_out, TARGET).demonstration


def test_python_calibration_of_the_bundled_scores_is_a_demonstration():
    path = BUNDLED_MODEL_DIRECTORY / "scores.csv"
    assert demur.calibrate(path, "risk<=0.1", unit="image").demonstration


def test_demonstration_in_the_attempt_log_marks_overlapping_data(attempt_log):
    def calibrate_demonstration(frame, target):
        options = CalibrationOptions.from_options(target=target, demonstration=True)
        calibrate_table(to_score_table(frame), options, attempt_log=attempt_log)

    frame, refused_frame = make_frame(0), make_frame(1)
    calibrate_demonstration(frame, TARGET)
    assert calibrate_frame(frame, attempt_log).demonstration
    assert calibrate_frame(frame[:1000], attempt_log).demonstration
    with pytest.raises(demur.NotCertifiable):
        calibrate_demonstration(refused_frame, "risk<=0.0001")
    assert not calibrate_frame(refused_frame, attempt_log).demonstration
