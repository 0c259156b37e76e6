import json
from pathlib import Path

from click.testing import CliRunner

from demur.cli.main import main
from demur_calibration.certificate import Certificate
from demur_scoring.file_scorer import FileScorer
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE, Model

SAMPLES = sorted((Path(__file__).parents[2] / "samples").glob("*/*.jpg"))


def run_cli(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_bundled_certificate_matches_model_and_score_table():
    certificate = Certificate.load(BUNDLED_MODEL_DIRECTORY / CERTIFICATE_FILE)
    assert certificate.model == Model.load(BUNDLED_MODEL_DIRECTORY).fingerprint
    assert certificate.demonstration
    assert (certificate.delta_spent.total, certificate.delta_spent.attempts) == (0.015, 3)
    assert certificate.data.drift_reference is not None
    run_cli(
        "verify",
        BUNDLED_MODEL_DIRECTORY / CERTIFICATE_FILE,
        "--scores",
        BUNDLED_MODEL_DIRECTORY / "scores.csv",
    )


def test_samples_are_held_out_and_classified_as_documented():
    model = Model.load(BUNDLED_MODEL_DIRECTORY)
    hashes = {score.image_hash for score in FileScorer(model).score_files(SAMPLES)}
    assert len(hashes) == 24
    assert not hashes & model.training_hashes
    *results, bundled_sample_result = json.loads(
        run_cli("predict", *SAMPLES, BUNDLED_MODEL_DIRECTORY / "sample.jpg", "--json")
    )["results"]
    errors = {
        path.name: result["decision"]
        for path, result in zip(SAMPLES, results, strict=True)
        if result["decision"] != path.parent.name
    }
    assert errors == {"debris-af45b9c8.jpg": "tumor"}
    assert bundled_sample_result["decision"] == "tumor"
