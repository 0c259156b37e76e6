"""Scoring and prediction of many images: tables, resumption, and images in memory."""

import io
import json
import os
import subprocess
import sys
import weakref

import numpy as np
import polars as pl
import pytest
from PIL import Image

from demur.bulk.checkpoint import get_checkpoint_path
from demur.bulk.inputs import list_inputs
from demur.bulk.prediction import predict, run_prediction
from demur.bulk.predictors import open_predictor
from demur.bulk.scoring import run_scoring, score
from demur_calibration.calibrate import calibrate_scores
from demur_core.errors import BadInput, ConflictError, UnitRequiredError
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.images.image import MAX_IMAGE_BYTES
from tests.demur.cli_runner import run_demur
from tests.support.certified import make_certificate, make_certified_model
from tests.support.drift_certificate import build_drift_fields
from tests.support.models import (
    make_model,
    make_tile_pixels,
    make_tile_png,
    write_labelled_directory,
)
from tests.support.server import ADMIN_KEY, Server


@pytest.fixture(scope="module")
def certified(tmp_path_factory):
    return make_certified_model(tmp_path_factory.mktemp("certified"), demonstration=True)


@pytest.fixture
def model_arguments(certified):
    return {"model": certified.model.directory, "certificate": certified.certificate_path}


@pytest.fixture
def model_options(model_arguments):
    return [f"--{name}={value}" for name, value in model_arguments.items()]


@pytest.fixture
def tiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_labelled_directory("tiles", 12)


def write_blank_image(path):
    Image.fromarray(np.full_like(make_tile_pixels(0), 240)).save(path)


def make_interrupt(after_count):
    def on_progress(done_count, _total_count):
        if done_count == after_count:
            raise KeyboardInterrupt

    return on_progress


def interrupt_scoring(tiles, model, output_path, certificate=None):
    with pytest.raises(KeyboardInterrupt):
        run_scoring(tiles, model, certificate, "cpu", output_path, on_progress=make_interrupt(5))
    assert not output_path.exists()


def test_predict_writes_table_and_reason_counts(tiles, model_options):
    (tiles / "=ambiguous.png").write_bytes(make_tile_png(0))
    (tiles / "broken.png").write_bytes(b"text")
    (tiles / "notes.txt").write_text("ignored")
    write_blank_image(tiles / "glass.png")
    result = run_demur("predict", tiles, "--out", "decisions.csv", *model_options)
    table = pl.read_csv("decisions.csv")
    assert table.columns == ["path", "decision", "confidence", "reason", "demonstration"]
    assert table.select("path", "decision", "reason").rows()[:4] == [
        ("tiles/=ambiguous.png", "abstain", "low_confidence"),
        ("tiles/broken.png", "abstain", "unreadable"),
        ("tiles/glass.png", "abstain", "blank"),
        ("tiles/non-tumor/00001.png", "non-tumor", None),
    ]
    assert table["demonstration"].to_list() == [True] * 15
    assert (result.exit_code, result.stdout[:13]) == (2, "DEMONSTRATION")
    assert "3 of 15 images got no label" in result.stderr
    assert "1 blank: Glass" in result.stderr


def test_table_of_clinical_certificate_has_four_columns(tiles, certified):
    certificate = make_certificate(certified.model.fingerprint)
    results = predict(tiles, model=certified.model, certificate=certificate, out="new/t.parquet")
    assert pl.read_parquet("new/t.parquet").rows() == [
        (result.path, result.decision, result.confidence, result.reason) for result in results
    ]
    assert not any(result.demonstration for result in results)


def test_output_never_replaces_an_image(tiles, model_options):
    path = tiles / "tumor" / "00000.png"
    content = path.read_bytes()
    for arguments in (["predict", tiles], ["score", "--images", tiles]):
        result = run_demur(*arguments, "--out", path, *model_options)
        assert (result.exit_code, path.read_bytes()) == (2, content)


def test_killed_predict_resumes_to_the_same_table(tmp_path, model_options):
    tiles = write_labelled_directory(tmp_path / "tiles", 400)
    output_path = tmp_path / "output" / "decisions.csv"
    arguments = ["predict", tiles, "--out", output_path, *model_options]
    command = [sys.executable, "-c", "from demur.cli.main import main; main()", *arguments]
    # The JSON is larger than a pipe's buffer, so the process cannot finish.
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as process:
        process.stdout.read(8192)
        concurrent = run_demur(*arguments)
        process.kill()
    assert "another run is writing" in concurrent.stderr
    assert not output_path.exists()
    resumed = run_demur(*arguments)
    assert (resumed.exit_code, resumed.stderr[:8]) == (0, "Resumed:")
    run_demur("predict", tiles, "--out", tmp_path / "expected.csv", *model_options)
    assert output_path.read_bytes() == (tmp_path / "expected.csv").read_bytes()
    assert list(output_path.parent.iterdir()) == [output_path]


@pytest.mark.parametrize(
    ("change", "resumed_count"),
    [("none", 5), ("torn_line", 4), ("edited_line", 0), ("file", 4), ("model", 0), ("check", 0)],
)
def test_score_reuses_only_valid_results(tiles, certified, tmp_path, change, resumed_count):
    model, certificate, output_path = certified.model, None, tmp_path / "scores.csv"
    write_blank_image(tiles / "non-tumor" / "00002.png")
    interrupt_scoring(tiles, model, output_path)
    checkpoint_path = get_checkpoint_path(output_path)
    if change == "torn_line":
        checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-9])
    elif change == "edited_line":
        checkpoint_path.write_bytes(checkpoint_path.read_bytes().replace(b"[0,", b"[1,", 1))
    elif change == "file":
        path = tiles / "non-tumor" / "00001.png"
        status = path.stat()
        path.write_bytes(make_tile_png(1).ljust(status.st_size, b"\0"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "model":
        model = make_model(tmp_path / "other", seed=1)
    elif change == "check":
        certificate = make_certificate(model.fingerprint, **build_drift_fields(model))
    assert run_scoring(tiles, model, certificate, "cpu", output_path).resumed_count == resumed_count
    score(tiles, model=model, certificate=certificate, out="expected.csv")
    assert output_path.read_bytes() == (tmp_path / "expected.csv").read_bytes()
    assert not checkpoint_path.exists()


def test_remote_run_resumes_only_under_one_certificate(tiles, certified, model_arguments, tmp_path):
    output_path = tmp_path / "remote.csv"
    with (tiles / "slide.svs").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    strict = make_certificate(certified.model.fingerprint, threshold=0.99999)

    with Server(tmp_path / "server", **certified.settings) as server:

        def run(on_progress=None, before_run=lambda: None):
            with open_predictor(None, None, None, "cpu", server.url, None, ADMIN_KEY) as predictor:
                before_run()
                inputs = list_inputs(tiles)
                return run_prediction(inputs, predictor, output_path, print, on_progress)

        def activate_strict_certificate():
            path = "/v1/admin/certificates"
            server.http.post(path, json=json.loads(strict.to_json())).raise_for_status()
            server.http.post(f"{path}/{strict.id}/activate").raise_for_status()

        with pytest.raises(KeyboardInterrupt):
            run(make_interrupt(5))
        assert run().resumed_count == 5
        predict(tiles, **model_arguments, out="local.csv")
        assert output_path.read_bytes() == (tmp_path / "local.csv").read_bytes()

        with pytest.raises(KeyboardInterrupt):
            run(make_interrupt(5))
        with pytest.raises(ConflictError, match="switched from the certificate"):
            run(before_run=activate_strict_certificate)
        assert run().resumed_count == 0
    predict(tiles, model=certified.model, certificate=strict, out="local.csv")
    assert output_path.read_bytes() == (tmp_path / "local.csv").read_bytes()


def test_score_and_calibrate_print_reason_counts(tiles, certified):
    write_blank_image(tiles / "tumor" / "glass.png")
    Image.fromarray(make_tile_pixels(1)[:8]).save(tiles / "tumor" / "strip.png")
    options = ["--images", tiles, "--model", certified.model.directory, "--out=output"]
    for arguments in (["score"], ["calibrate", "--unit=image", "--target=risk<=0.1"]):
        stderr = run_demur(*arguments, *options).stderr
        assert "2 of 14 images got no score" in stderr
        assert "1 wrong_shape: The aspect ratio" in stderr


def test_every_form_of_an_image_has_the_same_prediction(tmp_path, model_arguments):
    pixels, path = make_tile_pixels(0.4), tmp_path / "tile.png"
    Image.fromarray(pixels).save(path)
    exif, rotated = Image.Exif(), io.BytesIO()
    exif[0x0112] = 3  # Orientation: rotated by 180°.
    Image.fromarray(pixels[::-1, ::-1]).save(rotated, "PNG", exif=exif)
    forms = [path, str(path), tmp_path, path.read_bytes(), Image.open(rotated), pixels]
    results = predict([*forms, np.stack([pixels] * 2)], **model_arguments)
    assert [result.path for result in results] == [str(path)] * 3 + [None] * 5
    assert {(r.decision, r.confidence, r.demonstration) for r in results} == {
        ("tumor", results[0].confidence, True)
    }


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((32, 32, 3), np.float32), "before normalisation"),
        (np.zeros((3, 32, 32), np.uint8), r"\(height, width, 3 or 4\)"),
        (Image.new("F", (32, 32)), "mode F"),
        ([None], "NoneType"),
        (io.BytesIO(b"\n"), "open file"),
        ("absent.png", "'absent.png' does not exist"),
    ],
)
def test_invalid_image_is_rejected(images, message):
    with pytest.raises(BadInput, match=message):
        [image.to_file() for image in list_inputs(images)]


def test_generator_of_arrays_is_not_held_in_memory(model_arguments):
    references = []

    def iter_arrays():
        for _ in range(40 * get_available_cpu_count()):
            assert sum(reference() is not None for reference in references) <= 2
            references.append(weakref.ref(pixels := make_tile_pixels(1)))
            yield pixels

    assert len(predict(iter_arrays(), **model_arguments)) == len(references)


def test_arrays_score_as_their_files_and_need_a_unit(tiles, certified):
    expected = score(tiles, model=certified.model)
    paths = sorted(tiles.glob("*/*"))
    arrays = [np.asarray(Image.open(io.BytesIO(path.read_bytes()))) for path in paths]
    names = [path.parent.name for path in paths]
    table = score(arrays, names, model=certified.model)
    for column in ("y_true", "confidence", "image_hashes"):
        assert getattr(table, column).tolist() == getattr(expected, column).tolist()
    with pytest.raises(UnitRequiredError):
        calibrate_scores(table, "risk<=0.1")
    grouped = score(arrays, names, groups=["a", "b"] * 6, model=certified.model)
    assert grouped.get_required_column("patient").tolist() == ["a", "b"] * 6
    with pytest.raises(BadInput, match="y_true has shape"):
        score(arrays, names[1:], model=certified.model)
