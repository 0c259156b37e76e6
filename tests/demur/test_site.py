"""`demur site` on files, and the manual's walk-through of it."""

import json
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from demur_calibration.certificate import Certificate
from demur_core.errors import ImageError
from demur_scoring.file_scorer import FileScorer
from demur_scoring.network_input import NetworkInputScorer, encode_network_input
from tests.demur.cli_runner import run_demur
from tests.support.models import make_model, make_tile_png
from tests.test_docs import read_code_blocks

WORKLIST = Path("north/worklist.csv")


@pytest.fixture(autouse=True)
def slides(tmp_path, monkeypatch):
    """Write `slides.csv` without labels, and return it with them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMUR_HOME", str(tmp_path / "home"))
    rng, size = np.random.default_rng(0), 3000
    is_cancer = rng.random(size) < 0.4
    probability = 1 / (1 + np.exp(-rng.normal(np.where(is_cancer, 3, -3), 1.6)))
    frame = pl.DataFrame({"id": [f"s{row}" for row in range(size)], "probability": probability})
    frame.write_csv("slides.csv")
    return frame.with_columns(label=np.where(is_cancer, "cancer", "benign"))


def run_sample(*arguments, out="north"):
    shared = ["--labels", "benign,cancer", "--population", "North", "--out", out]
    return run_demur("site", "sample", "--scores", "slides.csv", *shared, *arguments)


def fill_worklist(slides):
    worklist = pl.read_csv(WORKLIST).drop("label").join(slides.select("id", "label"), on="id")
    worklist.sort("id").write_csv(WORKLIST)
    return worklist


def get_progress():
    return json.loads(run_demur("site", "status", "north", "--json").stdout)


def test_manual_page_runs_verbatim(slides):
    def run_block(block):
        for line in block.replace("\\\n", "").splitlines():
            result = run_demur(*shlex.split(line)[1:])
            assert result.exit_code == 0, result.output

    before_labels, after_labels, *_ = read_code_blocks("second-site.md", "sh")
    run_block(before_labels)
    assert pl.read_csv(WORKLIST).columns == ["item", "id", "label"]
    assert get_progress()["remaining"] == 1500
    worklist = fill_worklist(slides)
    run_block(after_labels)
    certificate = Certificate.load("north/certificate.json")
    assert certificate.policy().bounds["fnr"].at_most == 0.03
    assert certificate.data.positives == (worklist["label"] == "cancer").sum()
    labelled = pl.read_parquet("north/labelled-scores.parquet").join(slides, on="id")
    assert (labelled["y_true"] == (labelled["label"] == "cancer")).all()


def test_ppv_lists_only_predicted_positives_of_the_same_draw(slides):
    arguments = ["--unit", "image", "--target", "ppv>=0.9", "--units", 800, "--seed", 5]
    run_sample(*arguments)
    run_sample(*arguments, "--label-all", out="all")
    drawn = pl.read_csv("all/worklist.csv").join(slides, on="id")
    assert len(drawn) == 800
    assert set(fill_worklist(slides)["id"]) == set(drawn.filter(pl.col("probability") > 0.5)["id"])
    assert run_demur("site", "calibrate", "north").exit_code == 0
    data = Certificate.load("north/certificate.json").data
    assert (data.cases, data.label_scope, data.positives) == (800, "predicted_positives", None)


def test_incomplete_worklist_is_refused_without_spending_delta(slides):
    run_sample("--unit", "image", "--target", "fnr<=0.1", "--units", 600)
    worklist = fill_worklist(slides)

    def write_first_label(label):
        worklist.with_columns(worklist["label"].clone().scatter(0, label)).write_csv(WORKLIST)

    def get_error():
        result = run_demur("site", "calibrate", "north")
        assert result.exit_code == 2
        return result.stderr

    write_first_label(None)
    assert get_progress()["remaining"] == 1
    assert "Line 2: label is empty" in get_error()
    worklist[1:].write_csv(WORKLIST)
    assert "the worklist lacks" in get_error()
    pl.concat([worklist, worklist[:1]]).write_csv(WORKLIST)
    assert "repeated" in get_error()
    write_first_label("Unknown")
    certificate = Certificate.parse(run_demur("site", "calibrate", "north", "--json").stdout)
    assert certificate.delta_spent.attempts == 1
    labelled = pl.read_parquet("north/labelled-scores.parquet").filter(id=worklist["id"][0])
    assert labelled["y_true"][0] == 1 - labelled["y_pred"][0]


def test_confirmed_positives_need_no_other_label_and_each_look_spends_delta(slides):
    run_sample("--unit", "image", "--target", "miss<=0.1", "--units", 2000, "--confirmed-positives")
    worklist = fill_worklist(slides)
    for attempt_count, row_count in enumerate([800, 1200], 1):
        is_confirmed = (pl.col("label") == "cancer") & (pl.int_range(pl.len()) < row_count)
        worklist.with_columns(label=pl.when(is_confirmed).then("label")).write_csv(WORKLIST)
        certificate = Certificate.parse(run_demur("site", "calibrate", "north", "--json").stdout)
        assert certificate.data.label_scope == "confirmed_positives"
        assert certificate.delta_spent.attempts == attempt_count


def test_patients_are_sampled_whole(slides):
    slides.drop("label").with_columns(patient=pl.int_range(pl.len()) // 3).write_csv("slides.csv")
    assert run_sample("--target", "fnr<=0.2", "--units", 200).exit_code == 0
    assert pl.read_csv(WORKLIST)["patient"].value_counts()["count"].to_list() == [3] * 200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "fnr<=0.1", "--units", 500], "unit of independence"),
        (["--unit", "image", "--target", "fnr<=0.1", "--units", 3001], "there are 3,000 units"),
        (["--unit", "image", "--target", "fnr<=0.01", "--units", 500], "needs 528"),
        (["--unit", "image", "--target", "ppv>=0.99", "--units", 600], "predicted positives"),
        (
            ["--unit", "image", "--target", "fpr<=0.1", "--units", 600, "--confirmed-positives"],
            "fpr",
        ),
        (
            [
                "--unit",
                "image",
                "--target",
                "fpr<=0.1",
                "--units",
                600,
                "--id-column",
                "probability",
            ],
            "--id-column",
        ),
    ],
)
def test_invalid_design_is_refused_before_labelling(arguments, message):
    result = run_sample(*arguments)
    assert (result.exit_code, WORKLIST.exists()) == (2, False)
    assert message in result.stderr


def test_filled_worklist_is_not_overwritten(slides):
    arguments = ["--unit", "image", "--target", "fnr<=0.1", "--units", 500]
    run_sample(*arguments)
    fill_worklist(slides)
    assert run_sample(*arguments).exit_code == 2
    assert get_progress()["remaining"] == 0


def test_image_directory_gives_certificate_with_own_check():
    model = make_model("model")
    for patient in range(120):
        Path(f"tiles/p{patient}").mkdir(parents=True)
        for tile, blueness in enumerate([1, 0.8, -1, -0.8]):
            Path(f"tiles/p{patient}/{tile}.png").write_bytes(
                make_tile_png(blueness, [patient, tile])
            )
    design = ["--group-by", "subdirectory", "--target", "fnr<=0.2", "--units", 100, "--seed", 0]
    result = run_demur(
        "site",
        "sample",
        "--images",
        "tiles",
        "--model",
        "model",
        *design,
        "--population",
        "North",
        "--out",
        "north",
    )
    assert result.exit_code == 0, result.output
    worklist = pl.read_csv(WORKLIST)
    is_tumor = worklist["path"].str.contains(r"[01]\.png$").to_numpy()
    worklist.with_columns(label=np.where(is_tumor, "tumor", "non-tumor")).write_csv(WORKLIST)
    certificate = Certificate.parse(run_demur("site", "calibrate", "north", "--json").stdout)
    assert (certificate.model, certificate.data.units, len(worklist)) == (
        model.fingerprint,
        80,
        320,
    )
    assert (certificate.ood_check.source, certificate.ood_check.image_count) == ("calibration", 80)


def test_stored_network_input_scores_as_the_original():
    scorer = FileScorer(make_model("model"), "cpu")
    sizes_px = {"same.png": 32, "resized.png": 36, "tiny.png": 4}
    paths = list(map(Path, sizes_px))
    for path in paths:
        path.write_bytes(make_tile_png(0.2, size_px=sizes_px[path.name]))
    inputs = {path.name: encode_network_input(scorer.scorer, path.read_bytes()) for path in paths}
    expected = scorer.score_files(paths)
    actual = NetworkInputScorer(scorer.model, "cpu", inputs.__getitem__).score_files(paths)
    assert repr(actual) == repr(expected)
    assert [score.reason for score in expected] == [None, None, "wrong_size"]
    with pytest.raises(ImageError):
        encode_network_input(scorer.scorer, b"not an image")
