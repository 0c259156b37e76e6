import json

import numpy as np
import pytest

from demur_calibration.tables.score_table import read_score_table
from demur_scoring.input_checks.ood_fit import fit_ood_check
from demur_scoring.scorer import Scorer
from demur_scoring.slides.tiling import TILER
from demur_service.pipelines.slide import RESULT_FILES
from tests.demur.cli_runner import run_demur
from tests.support.certified import make_certificate
from tests.support.models import make_model
from tests.support.slides import (
    SPACING_UM_PX,
    find_cells,
    make_annotation,
    make_slide_pixels,
    write_annotations,
    write_tiff_slide,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("slide") / "model", spacing_um_px=SPACING_UM_PX)
    make_certificate(model.fingerprint).save(model.directory / "certificate.json")
    return model


@pytest.fixture
def run_slide(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiff_slide(tmp_path / "a.svs", make_slide_pixels(), variant="svs")
    common = ["--model", str(model.directory), "--out", "out"]
    return lambda arguments: run_demur("slide", *arguments.split(), *common)


def test_slide_command_reports_progress_and_no_bounds(run_slide, tmp_path, monkeypatch):
    # Progress bars are shown only on a terminal.
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True)
    result = run_slide("a.svs")
    assert result.exit_code == 0, result.output
    assert "Tiles: 8 non-tumor, 4 tumor, 2 abstain" in result.stdout
    assert "No error rate is certified" in result.stdout
    assert "Not scored: 0.0138 of 0.0173 mm²" in result.stdout
    assert "14/14" in result.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == set(RESULT_FILES)


def test_certificate_with_matching_tiler_gives_bounds(run_slide, model):
    make_certificate(model.fingerprint, tiler=TILER).save("tiled.json")
    summary = json.loads(
        run_slide("a.svs --certificate tiled.json --policy everything --json").stdout
    )
    assert summary["guarantee"]["bounds"] == {"ppv": {"at_least": 0.8}}
    assert summary["reasons"] == {"blank": 1}


def test_existing_results_require_overwrite(run_slide):
    assert [
        run_slide(arguments).exit_code for arguments in ("a.svs", "a.svs", "a.svs --overwrite")
    ] == [0, 2, 0]


def test_annotated_slides_become_a_score_table(run_slide, model, tmp_path):
    write_tiff_slide(tmp_path / "b.tif", make_slide_pixels()[::-1])
    write_annotations(
        tmp_path / "a.geojson", *(make_annotation("Cancer", *c) for c in find_cells("+"))
    )
    write_annotations(tmp_path / "b.geojson")
    result = run_slide("a.svs b.tif --annotations . --class cancer=tumor --unannotated non-tumor")
    assert result.exit_code == 0, result.output
    table = read_score_table("out/scores.csv")
    assert (table.model, table.kind, table.y_true.sum()) == (model.fingerprint, "softmax", 4)
    assert set(table.get_required_column("slide")) == {"a.svs", "b.tif"}
    assert set(table.get_required_column("tiler")) == {TILER}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.svs a.svs", "need --annotations"),
        ("a.svs --annotations . --class tumor", "NAME=LABEL"),
        ("a.svs --annotations .", "a.geojson"),
        ("a.svs --policy other", "default, everything"),
        ("a.svs --spacing 0", "is not between"),
    ],
)
def test_bad_input_reports_cause_and_removes_output_directory(
    run_slide, tmp_path, arguments, cause
):
    result = run_slide(arguments)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.output
    assert not (tmp_path / "out").exists()


def test_failure_keeps_an_existing_output_directory(run_slide, tmp_path):
    (tmp_path / "out").mkdir()
    assert run_slide("a.svs --spacing 0").exit_code == 2
    assert (tmp_path / "out").is_dir()


def test_certificate_from_annotated_slides_gives_tile_bounds(run_slide, tmp_path):
    write_tiff_slide(tmp_path / "b.tif", make_slide_pixels(layout=["+" * 12] * 6 + ["-" * 12] * 6))
    write_annotations(tmp_path / "b.geojson", make_annotation("Tumor", 0, 0, 6, 12))
    assert run_slide("b.tif --annotations b.geojson --unannotated non-tumor").exit_code == 0
    arguments = "calibrate --scores out/scores.csv --unit image --target risk<=0.2 --out tiles.json"
    result = run_demur(*arguments.split())
    assert result.exit_code == 0, result.output
    summary = json.loads(run_slide("a.svs --certificate tiles.json --json").stdout)
    assert summary["guarantee"]["bounds"] == {"risk": {"at_most": 0.2}}


def test_certificate_check_applies_to_tiles_and_to_annotated_scores(run_slide, model, tmp_path):
    reference = Scorer(model).compute_reference_embedding()
    distant_embeddings = np.random.default_rng(0).normal(100, 1, (100, len(reference)))
    check = fit_ood_check(distant_embeddings, reference, "calibration")
    make_certificate(model.fingerprint, ood_check=check).save("checked.json")
    summary = json.loads(run_slide("a.svs --certificate checked.json --json").stdout)
    assert summary["reasons"]["unfamiliar"] > 0
    assert (summary["tiles"]["tumor"], summary["tiles"]["non-tumor"]) == (0, 0)
    write_annotations(tmp_path / "a.geojson")
    run_slide("a.svs --annotations . --unannotated non-tumor --certificate checked.json")
    table = read_score_table("out/scores.csv")
    assert (table.ood_check_id, np.nanmin(table.ood_distances) > 1) == (check.id, True)
