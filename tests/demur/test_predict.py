import json

import pytest

from demur_calibration.tables.score_table import read_score_table
from tests.demur.cli_runner import run_demur
from tests.support.certified import make_certificate, make_certified_model
from tests.support.drift_certificate import FAMILIAR_BLUENESS, SHIFTED_BLUENESS, build_drift_fields
from tests.support.models import make_tile_png, write_labelled_directory
from tests.support.server import ADMIN_KEY, Server


@pytest.fixture(scope="module")
def certified_model(tmp_path_factory):
    return make_certified_model(tmp_path_factory.mktemp("certified"), demonstration=True)


@pytest.fixture
def model_options(certified_model):
    return [
        "--model",
        certified_model.model.directory,
        "--certificate",
        certified_model.certificate_path,
    ]


@pytest.fixture
def images(tmp_path):
    contents = {
        "blue": make_tile_png(1),
        "ambiguous": make_tile_png(0),
        "text": b"text",
        "red": make_tile_png(-1),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return [tmp_path / name for name in contents]


def test_predict_prints_each_result_and_fails_on_unreadable_image(images, model_options):
    result = run_demur("predict", *images, *model_options)
    assert result.exit_code == 2
    expected = ["tumor", "abstain (low_confidence", "error: this is not an image", "non-tumor"]
    for line, path, start in zip(result.stdout.splitlines(), images, expected, strict=False):
        assert line.startswith(f"{path}: {start}")
    assert "at most 5%" in result.stdout
    assert "not for clinical use" in result.stdout
    assert run_demur("predict", images[0], *model_options).exit_code == 0


def test_remote_and_local_decisions_are_equal(images, model_options, certified_model, tmp_path):
    def get_rows_without_ids(result):
        return [row | {"id": None} for row in json.loads(result.stdout)["results"]]

    with Server(tmp_path / "server", **certified_model.settings) as server:
        remote = run_demur("predict", *images, "--json", "--url", server.url, DEMUR_KEY=ADMIN_KEY)
    remote_rows = get_rows_without_ids(remote)
    assert len(remote_rows) == len(images)
    assert {row.pop("deployment") for row in remote_rows if "decision" in row} == {"default"}
    local = run_demur("predict", *images, "--json", *model_options)
    assert remote_rows == get_rows_without_ids(local)


def test_certificate_of_other_model_is_rejected(images, model_options, tmp_path):
    make_certificate("f" * 64).save(tmp_path / "other.json")
    result = run_demur("predict", images[0], *model_options[:3], tmp_path / "other.json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "fingerprints differ" in result.stderr


def test_score_keeps_every_row_and_names_the_model(certified_model, tmp_path):
    tiles = write_labelled_directory(tmp_path / "tiles", 12)
    (tiles / "tumor" / "z.png").write_bytes(b"text")
    output_path = tmp_path / "scores.csv"
    result = run_demur(
        "score", "--images", tiles, "--model", certified_model.model.directory, "--out", output_path
    )
    assert result.exit_code == 0, result.stderr
    table = read_score_table(output_path)
    assert (len(table), table.model, table.kind) == (
        13,
        certified_model.model.fingerprint,
        "softmax",
    )
    assert (table.y_pred == table.y_true)[:12].all()
    assert output_path.read_text().endswith("unreadable\n")


@pytest.mark.parametrize("blueness", [FAMILIAR_BLUENESS, SHIFTED_BLUENESS])
def test_predict_only_warns_of_drift(certified_model, tmp_path, blueness):
    model, path = certified_model.model, tmp_path / "certificate.json"
    make_certificate(model.fingerprint, **build_drift_fields(model)).save(path)
    images = [tmp_path / f"{seed}.png" for seed in range(50)]
    for seed, image in enumerate(images):
        image.write_bytes(make_tile_png(blueness, seed))
    result = run_demur("predict", *images, "--model", model.directory, "--certificate", path)
    assert (result.exit_code, "drift" in result.stderr) == (0, blueness == SHIFTED_BLUENESS)
    assert "at most 5%" in result.stdout
