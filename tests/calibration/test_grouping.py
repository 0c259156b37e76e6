"""The unit of independence must be stated wherever a bound is made or tested."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import demur
from demur.cli.main import main
from demur_calibration.dataset import read_group_ids
from demur_calibration.tables.table import Table
from demur_calibration.validation import encode_group_ids
from demur_core.errors import BadInput, UnitRequiredError
from tests.support.models import make_model, write_labelled_directory
from tests.support.populations import make_binormal_scores

ROW_COUNT = 2000
TARGET = "risk<=0.2"
PATIENT_IDS = np.arange(ROW_COUNT) // 4


def make_frame(seed=0, **columns):
    scores = zip(
        ("y_true", "y_pred", "confidence"), make_binormal_scores(ROW_COUNT, seed=seed), strict=True
    )
    return pd.DataFrame(dict(scores) | columns)


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("column", ["case_submitter_id", "StudyInstanceUID", "path", "x"])
def test_any_other_column_requires_a_unit(column):
    frame = make_frame(**{column: PATIENT_IDS})
    with pytest.raises(UnitRequiredError, match=f"`group_by=COLUMN`.*{column.lower()}"):
        demur.calibrate(frame, TARGET)
    assert demur.calibrate(frame, TARGET, group_by=column).data.units == 500
    certificate = demur.calibrate(frame, TARGET, unit="image")
    assert certificate.data.units == ROW_COUNT
    test_frame = make_frame(1, **{column: PATIENT_IDS})
    with pytest.raises(UnitRequiredError):
        demur.evaluate(certificate, test_frame)
    with pytest.raises(UnitRequiredError):
        demur.render_report(certificate, [frame, test_frame])


def test_standard_columns_are_exempt():
    frame = make_frame(model="abc", kind="softmax", image_hash=np.arange(ROW_COUNT), reason="")
    assert demur.calibrate(frame, TARGET).unit == "image"


@pytest.mark.parametrize("levels", [["Patient"], ["site", "Patient"]])
def test_an_index_named_patient_states_the_unit(levels):
    frame = make_frame(Patient=PATIENT_IDS, site="a").set_index(levels)
    certificate = demur.calibrate(frame, TARGET)
    assert (certificate.unit, certificate.data.units) == ("patient", 500)
    arrays = (frame.y_true, frame.y_pred, frame.confidence)
    assert demur.certify(*arrays, TARGET) == demur.certify(*arrays, TARGET, groups=PATIENT_IDS)


def test_another_named_index_requires_a_unit():
    frame = make_frame(mrn=PATIENT_IDS).set_index("mrn")
    arrays = (frame.y_true, frame.y_pred, frame.confidence)
    classifier = LogisticRegression().fit(frame[["y_pred"]], frame.y_true)
    certify_classifier = demur.AbstainingClassifier.certify
    with pytest.raises(UnitRequiredError, match="mrn"):
        demur.calibrate(frame, TARGET)
    with pytest.raises(UnitRequiredError, match="mrn"):
        demur.certify(*arrays, TARGET)
    with pytest.raises(UnitRequiredError, match="mrn"):
        certify_classifier(classifier, frame[["y_pred"]], frame.y_true.to_numpy(), TARGET)
    assert demur.calibrate(frame, TARGET, group_by="mrn").data.units == 500
    assert demur.certify(*arrays, TARGET, unit="image").unit == "image"


@pytest.mark.parametrize(
    ("index", "column"),
    [
        (pd.Index([f"P{number}" for number in PATIENT_IDS]), "index"),
        (pd.MultiIndex.from_arrays([PATIENT_IDS, np.arange(ROW_COUNT) % 4]), "index_level_0"),
    ],
)
def test_unnamed_index_of_group_ids_requires_a_unit(index, column):
    frame = make_frame().set_axis(index)
    with pytest.raises(UnitRequiredError, match=column) as raised:
        demur.calibrate(frame, TARGET)
    assert "--" not in str(raised.value)
    assert demur.calibrate(frame, TARGET, group_by=column).data.units == 500
    assert demur.calibrate(frame, TARGET, unit="image").data.units == ROW_COUNT


@pytest.mark.parametrize("index", [np.arange(ROW_COUNT) % 1000, np.arange(ROW_COUNT).astype(str)])
def test_unnamed_index_of_integers_or_distinct_values_is_exempt(index):
    assert demur.calibrate(make_frame().set_axis(index), TARGET).unit == "image"


@pytest.mark.parametrize("group_ids", [["007", "7"], ["P-01", "p-1"], ["0", "00"], ["7.0", "07"]])
def test_ids_that_differ_only_in_zero_padding_are_an_error(group_ids):
    with pytest.raises(BadInput, match="zero padding"):
        demur.calibrate(make_frame(patient=np.resize(group_ids, ROW_COUNT)), TARGET)
    with pytest.raises(BadInput, match="zero padding"):
        demur.certify(
            *make_binormal_scores(ROW_COUNT), TARGET, groups=np.resize(group_ids, ROW_COUNT)
        )


@given(st.sets(st.integers(0, 10**4), min_size=1), st.integers(0, 6))
def test_consistently_padded_ids_stay_distinct(numbers, width):
    group_ids = np.array([f"P{number:0{width}}" for number in numbers] + ["1.05", "1.5"])
    assert len(encode_group_ids(group_ids, "patient", group_ids)[0]) == len(numbers) + 2


def test_the_subdirectory_is_the_one_directly_below_the_label():
    paths = ["tumor/P1/s1/a.png", "non-tumor/P1/b.png", r"data\Tumor\P2\c.png", "tumor/d.png"]
    frame = pl.DataFrame({"path": paths, "label": ["tumor", "non-tumor", "tumor", "tumor"]})
    group_ids = read_group_ids(Table.from_cells(frame.columns, frame[:3]), "subdirectory")
    assert group_ids.tolist() == ["P1", "P1", "P2"]
    with pytest.raises(BadInput, match=r"Line 5: path is 'tumor/d\.png'"):
        read_group_ids(Table.from_cells(frame.columns, frame), "subdirectory")


def test_a_class_directory_is_grouped_by_subdirectory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "model")
    for name, seed in (("tiles", 0), ("test", 1000)):
        paths = sorted(write_labelled_directory(tmp_path / name, 120, seed).glob("*/*.png"))
        for index, path in enumerate(paths):
            (patient_directory := path.parent / f"P{index % 60}").mkdir(exist_ok=True)
            path.move_into(patient_directory)
    calibrate = ["calibrate", "--model=model", "--target=risk<=0.3", "--out=c.json", "--json"]
    refused = run_command(*calibrate, "--images=tiles")
    assert (refused.exit_code, "--group-by subdirectory" in refused.stderr) == (2, True)
    issued = run_command(*calibrate, "--images=tiles", "--group-by=subdirectory").stdout
    assert [json.loads(issued)["data"][name] for name in ("cases", "units")] == [120, 60]

    assert run_command("score", "--images=tiles", "--model=model", "--out=s.csv").exit_code == 0
    assert run_command(*calibrate, "--scores=s.csv").exit_code == 2
    assert run_command(*calibrate, "--scores=s.csv", "--group-by=subdirectory").stdout == issued
    assert run_command("verify", "c.json", "--scores=s.csv").exit_code == 0
    evaluation = run_command("evaluate", "c.json", "--images=test", "--model=model", "--json")
    assert json.loads(evaluation.stdout)["policies"]["default"]["overall"]["units"] == 60
