"""The out-of-distribution check through the commands, on two sites whose colours differ."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import demur
from demur_core.errors import ModelError
from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.input_checks.ood_detector import decode_array, encode_array
from demur_scoring.model.artifact import CONFIG_FILE, Model
from demur_scoring.model_ood_check import add_ood_check
from demur_scoring.scorer import Scorer
from tests.demur.cli_runner import run_demur
from tests.support.models import LABELS, make_model, make_tile_pixels

GREEN_OFFSETS = {"first": 0, "second": 60}


def make_site_tile(site, index):
    """Return a tile that is positive for every third `index`."""
    blueness = (0.5 + index % 11 / 20) * (1 if index % 3 == 0 else -1)
    return make_tile_pixels(blueness, index) + np.uint8([0, GREEN_OFFSETS[site], 0])


def write_site(directory, site, indices):
    """Write tiles and return their label table, which has five tiles for each slide."""
    directory.mkdir()
    for index in indices:
        Image.fromarray(make_site_tile(site, index)).save(directory / f"{index}.png")
    rows = [(f"{index}.png", LABELS[index % 3 == 0], f"s{index // 5}") for index in indices]
    table = pl.DataFrame(rows, ["path", "label", "slide"], orient="row")
    table.write_csv(directory / "labels.csv")
    return directory / "labels.csv"


def run_successfully(*arguments, **environment):
    result = run_demur(*arguments, **environment)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Two models of the first site, and a certificate of `colour-model` for the second site."""
    directory = tmp_path_factory.mktemp("sites")
    tiles = [make_site_tile("first", index) for index in range(10_000, 10_300)]
    add_ood_check(make_model(directory / "feature-model"), tiles.__getitem__, np.arange(300))
    path = make_model(directory / "colour-model").directory / CONFIG_FILE
    input_checks = {"input_checks": InputChecks.fit(tiles).model_dump()}
    path.write_text(json.dumps(json.loads(path.read_text()) | input_checks))
    for site in GREEN_OFFSETS:
        write_site(directory / site, site, range(500))
        write_site(directory / f"{site}-test", site, range(1000, 1060))
    run_successfully(
        *("calibrate", "--images", directory / "second/labels.csv", "--unit", "image"),
        *("--model", directory / "colour-model", "--target", "risk<=0.1"),
        *("--out", directory / "second.json"),
        DEMUR_HOME=str(directory / "home"),
    )
    return directory


@pytest.fixture(autouse=True)
def _working_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


def calibrate(model, *options):
    arguments = "--model", model, "--target", "risk<=0.2", "--out", "new.json", *options
    return run_successfully("calibrate", *arguments).stdout, demur.Certificate.load("new.json")


def get_unfamiliar_fraction(model, certificate_path, site):
    paths = Path(f"{site}-test").glob("*.png")
    arguments = "--model", model, "--certificate", certificate_path, "--json", *paths
    results = json.loads(run_successfully("predict", *arguments).stdout)["results"]
    return np.mean([result["reason"] == "unfamiliar" for result in results])


def test_certificate_check_follows_new_site_and_replaces_colour_range():
    model, certificate = Model.load("colour-model"), demur.Certificate.load("second.json")
    run_successfully(
        "score", "--images", "second-test/labels.csv", "--model", model.directory, "--out", "d.csv"
    )
    assert set(pl.read_csv("d.csv")["reason"]) == {"unfamiliar"}
    assert certificate.model == model.fingerprint
    assert (certificate.data.cases, certificate.data.withheld) == (400, 100)
    assert get_unfamiliar_fraction("colour-model", "second.json", "second") <= 0.1
    assert get_unfamiliar_fraction("colour-model", "second.json", "first") == 1


def test_training_check_is_kept_at_its_site_and_replaced_at_another():
    training_check = Model.load("feature-model").config.ood_check
    for site, other_site in [("first", "second"), ("second", "first")]:
        images = "--images", f"{site}/labels.csv", "--group-by", "slide"
        _, certificate = calibrate("feature-model", *images)
        assert (certificate.data.units, certificate.data.withheld) == (80, 100)
        assert (certificate.ood_check.centres == training_check.centres) == (site == "first")
        assert get_unfamiliar_fraction("feature-model", "new.json", site) <= 0.1
        assert get_unfamiliar_fraction("feature-model", "new.json", other_site) == 1
        run_successfully("verify", "new.json", *images[:2], "--model", "feature-model")


def test_too_few_images_leave_model_checks_and_certificate_says_so():
    images = "--images", "first-test/labels.csv", "--unit", "image"
    text, certificate = calibrate("colour-model", *images)
    assert "Only the pixel checks apply" in text
    assert (certificate.data.cases, certificate.ood_check_id) == (60, None)
    text, certificate = calibrate("feature-model", *images)
    assert "fitted on its training images" in text
    assert certificate.ood_check_id == Model.load("feature-model").config.ood_check.id


def test_score_table_keeps_its_check_and_withheld_part():
    original = demur.Certificate.load("second.json")
    images = "--images", "second/labels.csv", "--model", "colour-model"
    run_successfully("score", *images, "--certificate", "second.json", "--out", "own.csv")
    pl.read_csv("own.csv").reverse().write_csv("own.csv")
    run_successfully("verify", "second.json", "--scores", "own.csv")
    scores = "--scores", "own.csv", "--unit", "image"
    _, certificate = calibrate("colour-model", *scores, "--certificate", "second.json")
    assert (certificate.ood_check, certificate.data.hash) == (
        original.ood_check,
        original.data.hash,
    )
    refused = run_demur("calibrate", *scores, "--target", "risk<=0.2", "--out", "new.json")
    assert (refused.exit_code, original.ood_check.id in refused.stderr) == (2, True)


def test_evaluation_applies_certificate_check():
    images = "--images", "first-test/labels.csv", "--model", "colour-model"
    result = run_successfully("evaluate", "second.json", *images, "--unit", "image", "--json")
    [policy] = json.loads(result.stdout)["policies"].values()
    assert policy["overall"]["counts"]["abstained_negative"] == 40
    run_successfully("score", *images, "--out", "other.csv")
    refused = run_demur("evaluate", "second.json", "--scores", "other.csv", "--unit", "image")
    assert (refused.exit_code, "demur score --certificate" in refused.stderr) == (2, True)


def test_engine_must_reproduce_reference_embedding():
    check = demur.Certificate.load("second.json").ood_check
    other_reference = encode_array(decode_array(check.reference)[::-1])
    with pytest.raises(ModelError, match="does not reproduce the features"):
        Scorer(Model.load("colour-model")).with_ood_check(
            check.model_copy(update={"reference": other_reference})
        )
