"""`demur calibrate --strictest-site`: every form of result shows the provisional probability."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import demur
from demur_calibration.decision import decide
from demur_calibration.reporting.text import format_guarantee
from demur_calibration.tables.score_table import read_score_table
from demur_core.score import Score
from demur_service.protocols.fhir import build_observation
from demur_service.protocols.result_fields import DecisionWithLabels
from tests.demur.cli_runner import run_demur
from tests.support.models import LABELS, make_model, write_labelled_directory
from tests.support.populations import make_binormal_scores
from tests.support.score_tables import calibrate_for_targets, write_scores

ARRAYS = make_binormal_scores(3000)
SITES = np.resize(["north", "south", "west"], 3000)
NOTICE = (
    "PROVISIONAL: for an unseen site that is exchangeable with the 3 calibration sites. "
    "The probability of a false bound there is at most 25.5%."
)


def run_calibrate(target, *options):
    arguments = ["--scores", "scores.csv", "--unit", "image", "--out", "c.json"]
    return run_demur("calibrate", *arguments, "--target", target, *options)


@pytest.fixture(autouse=True)
def result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMUR_HOME", str(tmp_path))
    write_scores("scores.csv", ARRAYS, Hospital=SITES, model=["f" * 64] * 3000)
    return run_calibrate("fnr<=5%", "--strictest-site", "Hospital")


def test_command_report_and_evaluation_show_the_notice(result):
    assert NOTICE in result.stdout
    write_scores("test.csv", make_binormal_scores(1000, seed=1))
    assert NOTICE in run_demur("evaluate", "c.json", "--scores", "test.csv").stdout
    assert run_demur("report", "c.json", "--scores", "scores.csv", "--out", "r.html").exit_code == 0
    report = Path("r.html").read_text(encoding="utf-8")
    assert NOTICE in report
    assert "Yes: the calibration data gives these thresholds" in report
    assert "25.5% for each policy" in report


def test_decision_shows_the_notice_in_json_text_and_coded_fields():
    certificate = demur.Certificate.load("c.json")
    assert certificate.policy() == demur.certify(*ARRAYS, "fnr<=0.05", sites=SITES)
    decision = decide(Score(1, 0.99), certificate)
    guarantee = json.loads(decision.model_dump_json())["guarantee"]
    assert guarantee["delta"] == 0.255
    assert guarantee["provisional"] == {"site_count": 3, "site_probability": 0.25}
    assert NOTICE in format_guarantee(decision.guarantee, certificate.labels)
    observation = build_observation(DecisionWithLabels(decision, certificate.labels))
    assert NOTICE in observation["note"][0]["text"]
    components = {each["code"]["coding"][0]["code"]: each for each in observation["component"]}
    assert components["provisional"]["valueBoolean"] is True
    assert components["delta"]["valueQuantity"]["value"] == 0.255


def test_verify_recomputes_it_and_detects_other_sites():
    assert run_demur("verify", "c.json", "--scores", "scores.csv").exit_code == 0
    write_scores("other.csv", ARRAYS, Hospital=np.sort(SITES), model=["f" * 64] * 3000)
    assert run_demur("verify", "c.json", "--scores", "other.csv").exit_code == 1


def test_only_provisional_totals_include_the_site_probability():
    def load_total():
        return demur.Certificate.load("c.json").delta_spent.total

    assert load_total() == 0.255
    run_calibrate("fnr<=5%")
    assert load_total() == 0.01
    run_calibrate("fnr<=6%", "--strictest-site", "Hospital")
    assert load_total() == 0.515


def test_joint_targets_exit_with_status_2():
    refusal = run_calibrate("fnr<=5% fpr<=5%", "--strictest-site", "Hospital")
    assert refusal.exit_code == 2
    assert "cannot cover fpr<=0.05 and fnr<=0.05" in refusal.stderr


def test_no_check_is_fitted_on_the_calibration_sites(tmp_path):
    make_model(tmp_path / "model")
    paths = sorted(write_labelled_directory(tmp_path / "tiles", 450).glob("*/*"))
    rows = [(str(path), path.parent.name, f"h{index % 2}") for index, path in enumerate(paths)]
    pl.DataFrame(rows, ["path", "label", "site"], orient="row").write_csv("labels.csv")
    images = ["--images", "labels.csv", "--model", "model"]
    request = ["calibrate", "--unit", "image", "--target", "fnr<=0.2", "--out"]
    run_demur(*request, "provisional.json", *images, "--strictest-site", "site")
    run_demur(*request, "ordinary.json", *images)
    assert demur.Certificate.load("provisional.json").ood_check is None
    assert demur.Certificate.load("ordinary.json").data.withheld == 90

    run_demur("score", *images, "--certificate", "ordinary.json", "--out", "checked.csv")
    table = read_score_table(Path("checked.csv"), LABELS)
    table = table.with_ood_check(demur.Certificate.load("ordinary.json").ood_check)
    with pytest.raises(demur.BadInput, match="check was fitted on these sites"):
        calibrate_for_targets(table, "fnr<=0.2", unit="image", strictest_site="site")
