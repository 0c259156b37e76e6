"""`demur calibrate` and `demur verify`, from tables and images."""

import hashlib
import json
import re
from functools import reduce
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import demur
from demur_calibration.decision import Guarantee
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY
from tests.demur.cli_runner import run_demur
from tests.support.models import make_model, write_labelled_directory
from tests.support.populations import make_binormal_scores
from tests.support.score_tables import write_scores

SCHEMA = Path(__file__).parents[2] / "docs" / "certificate.schema.json"
ARRAYS = make_binormal_scores(3000)
HASHES = [hashlib.md5(str(row).encode()).hexdigest() for row in range(3000)]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scores("scores.csv", ARRAYS)


def run_calibrate(*options, scores="scores.csv", target="fnr<=3%"):
    return run_demur(
        "calibrate", "--scores", scores, "--target", target, "--out", "c.json", *options
    )


def load_certificate_json():
    return json.loads(Path("c.json").read_text(encoding="utf-8"))


def test_calibrate_prints_guarantee_and_coverage():
    result = run_calibrate("--policy", "confirm:ppv>=0.97,npv>=0.9", "--labels", "benign,tumor")
    assert "Of the tumor samples that it answers, at most 3% are missed" in result.stdout
    assert "it answers 9" in result.stdout
    assert "2 policies hold together at δ = 0.01" in result.stdout
    default = load_certificate_json()["policies"]["default"]
    assert default["bounds"] == {"fnr": {"at_most": 0.03}}
    assert default["thresholds"]["positive"] == "all"
    assert demur.Certificate.load("c.json").policy() == demur.certify(*ARRAYS, "fnr<=0.03")


def test_published_schema_is_current_and_validates_certificate():
    schema = json.loads(SCHEMA.read_text(encoding="utf-8"))
    assert schema == demur.Certificate.model_json_schema()
    run_calibrate("--prevalence", "10%..20%", "--target", "ppv>=0.5")
    jsonschema.validate(load_certificate_json(), schema)
    assert load_certificate_json()["policies"]["default"]["bounds"]["ppv"]["prevalence"] == [
        0.1,
        0.2,
    ]


def test_infeasible_target_exits_3_and_writes_nothing():
    result = run_calibrate(target="fnr<=0.001")
    assert (result.exit_code, result.stdout) == (3, "")
    assert "more samples are needed" in result.stderr
    assert "cannot certify fnr<=0.1% at" in result.stderr
    assert "the δ spent in all is 0.005" in result.stderr
    assert not Path("c.json").exists()
    [suggested_target] = re.findall(r"Certifiable from these data: (fnr<=[\d.]+%)", result.stderr)
    assert run_calibrate(target=suggested_target).exit_code == 0


def test_certificate_id_is_independent_of_row_order():
    first = run_calibrate("--json").stdout
    write_scores("sorted.csv", [array[np.argsort(ARRAYS[0])] for array in ARRAYS])
    assert run_calibrate("--json", scores="sorted.csv").stdout == first


def test_each_attempt_on_overlapping_data_adds_to_delta_spent():
    assert run_calibrate(target="fnr<=0.001").exit_code == 3
    write_scores("other.csv", make_binormal_scores(3000, seed=1))
    run_calibrate(scores="other.csv")
    assert load_certificate_json()["delta_spent"] == {"total": 0.005, "attempts": 1}
    write_scores("most.csv", [array[:2500] for array in ARRAYS])
    assert "the δ spent in all is 0.015" in run_calibrate("--delta", "1%", scores="most.csv").stdout


def test_existing_output_is_not_overwritten():
    run_calibrate()
    older = load_certificate_json()
    run_calibrate(target="fnr<=4%")
    assert (
        demur.Certificate.load(f"c.{older['id'][:12]}.json").id
        == older["id"]
        != load_certificate_json()["id"]
    )
    assert run_calibrate("--out", "scores.csv").exit_code == 2
    assert len(demur.read_score_table("scores.csv")) == 3000


def test_patient_column_sets_unit():
    write_scores("p.csv", ARRAYS, Patient=np.arange(3000) // 4, slide=np.arange(3000))
    assert "average patient's rate" in run_calibrate(scores="p.csv", target="risk<=8%").stdout
    assert (load_certificate_json()["unit"], load_certificate_json()["data"]["units"]) == (
        "patient",
        750,
    )
    assert run_demur("verify", "c.json", "--scores", "p.csv").exit_code == 0


@pytest.mark.parametrize("column", ["patient_id", "Case", "slide", "PatientID", "Slide No"])
def test_possible_group_column_requires_explicit_unit(column):
    write_scores("p.csv", ARRAYS, **{column: np.arange(3000) // 4})
    without_unit = run_calibrate(scores="p.csv")
    assert without_unit.exit_code == 2
    assert "--group-by" in without_unit.stderr
    run_calibrate("--unit", "image", scores="p.csv")
    assert load_certificate_json()["unit"] == "image"
    run_calibrate("--group-by", column, scores="p.csv", target="risk<=8%")
    assert load_certificate_json()["unit"] in {"patient", "case", "slide"}


def test_subgroups_and_best_bounds_are_recorded_and_verified():
    write_scores("s.csv", ARRAYS, site=["North", "south", "north"] * 1000)
    options = ["--unit", "image", "--subgroup", "Site", "--best", "fnr"]
    run_calibrate(*options, scores="s.csv", target="coverage>=0.8")
    policy = load_certificate_json()["policies"]["default"]
    assert [sum(counts.values()) for counts in policy["subgroups"].values()] == [2000, 1000]
    assert list(policy["bounds"]) == ["fnr", "coverage"]
    assert run_demur("verify", "c.json", "--scores", "s.csv").exit_code == 0


def test_duplicate_image_counts_once():
    write_scores("twice.csv", [np.tile(array, 2) for array in ARRAYS], image_hash=HASHES * 2)
    run_calibrate(scores="twice.csv")
    assert (
        load_certificate_json()["data"]["cases"],
        load_certificate_json()["data"]["repeats"],
    ) == (3000, 3000)
    assert demur.Certificate.load("c.json").policy() == demur.certify(*ARRAYS, "fnr<=0.03")


def test_recurring_blank_tiles_all_count_against_coverage():
    blank = np.arange(3000) < 900
    hashes, reasons = np.where(blank, "0" * 32, HASHES), np.where(blank, "blank", "")
    arrays = [*ARRAYS[:2], np.where(blank, np.nan, ARRAYS[2])]
    write_scores("blanks.csv", arrays, image_hash=hashes, reason=reasons)
    assert run_calibrate(scores="blanks.csv", target="coverage>=0.9").exit_code == 3
    run_calibrate(scores="blanks.csv", target="coverage>=0.6")
    assert load_certificate_json()["data"]["turned_away"] == 900


def test_one_image_under_both_labels_is_an_error():
    write_scores("both.csv", ([0, 1], [1, 1], [0.9, 0.9]), image_hash=HASHES[:1] * 2)
    assert "the other label" in run_calibrate(scores="both.csv").stderr


def test_calibrating_images_records_model_and_rejects_training_images(tmp_path):
    write_labelled_directory(tmp_path / "tiles", 80, 0)
    model = make_model(tmp_path / "model", training_hashes=["0" * 32])
    source = ["--images", "tiles", "--model", "model"]
    assert (
        run_demur(
            "calibrate", *source, "--unit=image", "--target=risk<=0.3", "--out=c.json"
        ).exit_code
        == 0
    )
    assert load_certificate_json()["model"] == model.fingerprint
    assert load_certificate_json()["data"]["training_overlap_checked"]
    run_demur("score", *source, "--out", "scored.csv")
    assert run_demur("verify", "c.json", "--scores", "scored.csv").exit_code == 0

    training_hash = str(demur.read_score_table("scored.csv").get_required_column("image_hash")[5])
    make_model(tmp_path / "trained", training_hashes=[training_hash])
    run_demur("score", "--images", "tiles", "--model", "trained", "--out", "marked.csv")
    for result in (
        run_calibrate("--unit=image", "--model", "trained", scores="scored.csv"),
        run_calibrate("--unit=image", scores="marked.csv"),
    ):
        assert result.exit_code == 2
        assert "trained on that image" in result.stderr


def list_leaf_paths(node, path=()):
    if not isinstance(node, dict | list):
        return [path]
    keys = node if isinstance(node, dict) else range(len(node))
    return [leaf for key in keys for leaf in list_leaf_paths(node[key], (*path, key))]


def make_edited_certificate(path):
    document = load_certificate_json()
    parent = reduce(lambda node, key: node[key], path[:-1], document)
    value = parent[path[-1]]
    parent[path[-1]] = value * 0.9 if isinstance(value, float) else 7 if value != 7 else 8
    return document


def test_verify_detects_edit_of_any_field():
    run_calibrate()
    for path in list_leaf_paths(load_certificate_json()):
        Path("e.json").write_text(json.dumps(make_edited_certificate(path)))
        assert run_demur("verify", "e.json").exit_code == 1, path


@pytest.mark.parametrize(
    "path",
    [
        ("policies", "default", "thresholds", "negative"),
        ("policies", "default", "bounds", "fnr", "at_most"),
        ("policies", "default", "counts", "fn"),
        ("policies", "default", "delta"),
        ("delta",),
        ("delta_spent", "total"),
        ("data", "cases"),
    ],
)
def test_verify_with_data_detects_edit_with_recomputed_id(path):
    run_calibrate()
    content = {name: value for name, value in make_edited_certificate(path).items() if name != "id"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    Path("e.json").write_text(
        json.dumps(content | {"id": hashlib.sha256(text.encode()).hexdigest()})
    )
    assert run_demur("verify", "e.json").exit_code == 0
    assert run_demur("verify", "e.json", "--scores", "scores.csv").exit_code == 1


def test_verify_detects_one_changed_label():
    run_calibrate()
    write_scores("changed.csv", (ARRAYS[0] ^ (np.arange(3000) == 9), *ARRAYS[1:]))
    result = run_demur("verify", "c.json", "--scores", "changed.csv")
    assert result.exit_code == 1
    assert "not the data that" in result.stderr


@pytest.mark.parametrize("content", ["", "[]", "{}", "[" * 100_000, '{"id": 1, "id": 1}'])
def test_malformed_certificate_is_bad_input(content):
    Path("e.json").write_text(content)
    assert run_demur("verify", "e.json").exit_code == 2


def test_duplicated_table_is_rejected_but_ties_are_accepted():
    write_scores("twice.csv", [np.tile(column, 2) for column in ARRAYS])
    assert "2 copies of the same rows" in run_calibrate(scores="twice.csv").stderr
    write_scores("ties.csv", [*ARRAYS[:2], ARRAYS[2].round(2)])
    assert run_calibrate(scores="ties.csv").exit_code == 0


def test_demonstration_data_yields_demonstration_certificate():
    run_calibrate(
        "--unit=image", scores=str(BUNDLED_MODEL_DIRECTORY / "scores.csv"), target="fnr<=10%"
    )
    assert load_certificate_json()["demonstration"]


def test_guarantee_states_delta_spent_by_earlier_attempts():
    for target, delta_spent in (("fnr<=3%", None), ("fnr<=4%", 0.01)):
        run_calibrate(target=target)
        assert (
            Guarantee.from_certificate(demur.Certificate.load("c.json"), "default").delta_spent
            == delta_spent
        )


def test_coverage_is_reported_at_stated_prevalence():
    output = run_calibrate("--prevalence", "5%", target="npv>=99.9%").stdout
    counts = load_certificate_json()["policies"]["default"]["counts"]
    abstention_rate = 0.95 * counts["abstained_negative"] / np.sum(ARRAYS[0] == 0)
    abstention_rate += 0.05 * counts["abstained_positive"] / np.sum(ARRAYS[0] == 1)
    assert f"Where 5% of samples are positive, it answers {1 - abstention_rate:.1%}" in output
