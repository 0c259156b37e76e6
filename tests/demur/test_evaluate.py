import json

import pytest

from tests.demur.cli_runner import run_demur
from tests.support.models import make_model, write_labelled_directory
from tests.support.score_tables import calibrate_for_targets, sample_score_table


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluate")
    table = sample_score_table(0, model=make_model(directory / "model").fingerprint)
    calibrate_for_targets(table, "risk<=0.08").save(directory / "certificate.json")
    table.write(directory / "calibration.csv")
    sample_score_table(1).write(directory / "held-out.csv")
    sample_score_table(2, error=1).write(directory / "shifted.csv")
    write_labelled_directory(directory / "images", 12, seed=0)
    return directory


@pytest.fixture(autouse=True)
def _working_directory(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)


@pytest.mark.parametrize(("table", "status"), [("held-out.csv", 0), ("shifted.csv", 1)])
def test_exit_status_reports_contradicted_bound(table, status):
    result = run_demur("evaluate", "certificate.json", "--scores", table, "--json")
    assert (result.exit_code, json.loads(result.stdout)["contradicted"]) == (status, bool(status))


def test_images_are_scored_by_the_certified_model():
    result = run_demur(
        "evaluate", "certificate.json", "--images", "images", "--model", "model", "--unit=image"
    )
    assert "12 held-out samples" in result.stdout


def test_other_model_is_rejected(tmp_path):
    make_model(tmp_path / "other", seed=1)
    result = run_demur(
        "evaluate", "certificate.json", "--images", "images", "--model", tmp_path / "other"
    )
    assert (result.exit_code, "certificate is for the model" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate"], "either --scores or --images"),
        (
            ["evaluate", "--scores", "calibration.csv", "--model", "model"],
            "include calibration data",
        ),
        (["report", "--out", "certificate.json"], "one of the inputs"),
    ],
)
def test_bad_input_exits_with_2(arguments, message):
    result = run_demur(*arguments, "certificate.json")
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_report_accepts_calibration_and_test_tables(tmp_path):
    tables = ["--scores", "calibration.csv", "--test", "held-out.csv", "--trade-off", "ppv,npv"]
    result = run_demur(
        "report", "certificate.json", *tables, "--model", "model", "--out", tmp_path / "r.html"
    )
    assert result.exit_code == 0
    page = (tmp_path / "r.html").read_text()
    assert "The test on 3,000 held-out samples" in page
    assert "tumor or non-tumor" in page
    assert "npv against ppv" in page
