"""What release 0.1.0 stored opens whole. `generate.py` wrote the fixtures; never rewrite them.

The tests use the command and HTTP where they can, so that they pin stored data and not code.
"""

import copy
import csv
import gzip
import io
import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from dicomweb_client import DICOMwebClient
from PIL import Image

import demur
from demur.cli.main import main
from demur_scoring.model.artifact import Model
from demur_scoring.networks.classifier import load_classifier
from demur_scoring.slides.tiling import TILER
from tests.released.generate import ADMIN_KEY, STOW_CONTENT_TYPE, STUDY_UID, make_pixels
from tests.support.postgres import Postgres, find_postgres_bin_directory
from tests.support.server import Server, make_auth_headers

FIXTURES = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
MODEL = FIXTURES / "models" / "softmax"
SCORES = FIXTURES / "scores.csv"


def run_command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def decompress(name, target):
    target.parent.mkdir(mode=0o700, exist_ok=True)
    target.write_bytes(gzip.decompress((FIXTURES / name).read_bytes()))
    return target


def assert_contains(actual, expected):
    """Later releases may add fields, but keep every value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == (pytest.approx(expected) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("name", ["softmax", "mc-dropout", "score"])
def test_model_keeps_its_fingerprint_image_hashes_and_scores(name, tmp_path):
    images, output = FIXTURES / "images" / "labels.csv", tmp_path / "scores.csv"
    run_command("score", "--model", FIXTURES / "models" / name, "--images", images, "--out", output)
    for row, expected in zip(read_rows(output), EXPECTED["scores"][name], strict=True):
        expected_confidence = float(expected["confidence"] or "nan")
        assert float(row["confidence"] or "nan") == pytest.approx(
            expected_confidence, rel=1e-3, abs=1e-5, nan_ok=True
        )
        assert_contains(row | {"confidence": expected["confidence"]}, expected)


@pytest.mark.parametrize("name", ["softmax", "mc-dropout", "score"])
def test_weights_load_into_the_torch_network(name):
    model = Model.load(FIXTURES / "models" / name)
    weights = load_classifier(model).state_dict()
    assert weights.keys() == model.tensors.keys()
    assert all(np.array_equal(weights[key], model.tensors[key]) for key in weights)


def test_int8_model_keeps_its_fingerprint():
    """Its scores are not compared, since integer kernels may differ between processors."""
    model = Model.load(FIXTURES / "models" / "int8")
    assert model.fingerprint == EXPECTED["scores"]["int8"][0]["model"]


@pytest.mark.parametrize("name", EXPECTED["calibration_options"])
def test_certificate_verifies_and_is_saved_unchanged(name, tmp_path):
    path = FIXTURES / "certificates" / f"{name}.json"
    run_command("verify", path, "--scores", SCORES, "--model", MODEL)
    demur.Certificate.load(path).save(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(path.read_text())


def test_attempt_log_recognises_repeats_and_counts_new_attempts(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_HOME", str(tmp_path))
    shutil.copy(FIXTURES / "attempts.jsonl", tmp_path)
    output = tmp_path / "certificate.json"
    calibrate = ["calibrate", "--scores", SCORES, "--model", MODEL, "--out", output]
    for options in EXPECTED["calibration_options"].values():
        run_command(*calibrate, *options)
    run_command(*calibrate, "--unit", "image", "--target", "fpr<=0.3")
    # Five are recorded. The new ones are `fpr`, and the revised search by patient.
    assert json.loads(output.read_text())["delta_spent"] == {"total": 0.035, "attempts": 7}


def test_tiler_keeps_the_name_that_certificates_carry():
    assert TILER == "demur-grid-1"


def restore_home(home):
    """The released database, with its expiring rows made current."""
    with closing(sqlite3.connect(decompress("demur.db.gz", home / "demur.db"))) as connection:
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        connection.execute("UPDATE review_images SET stored_at = ?", [now])
        connection.execute("UPDATE results SET expires_at = '9999' || substr(expires_at, 5)")
        connection.commit()


@pytest.fixture(scope="module", params=["home", "backup", "backup in PostgreSQL"])
def origin(request):
    return request.param


@pytest.fixture(scope="module")
def database_url(origin):
    if "PostgreSQL" not in origin:
        yield None
    elif find_postgres_bin_directory() is None:
        pytest.skip("PostgreSQL is not installed")
    else:
        with Postgres() as postgres:
            yield postgres.create_schema_url()


@pytest.fixture(scope="module")
def server(origin, database_url, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    server = Server(directory, admin_key=ADMIN_KEY, database_url=database_url)
    if origin == "home":
        restore_home(server.home)
    else:
        restored = server.run_command(
            "backup", "restore", decompress("backup.gz", directory / "backup")
        )
        assert restored.returncode == 0, restored.stderr
    with server:
        yield server
    assert "Traceback" not in server.output


@pytest.mark.parametrize("path", sorted(EXPECTED["admin"].keys() - {"guarantees", "certificates"}))
def test_registry_and_settings_are_unchanged(server, path):
    assert_contains(server.http.get(f"/v1/admin/{path}").json(), EXPECTED["admin"][path])


def test_certificates_are_unchanged_but_for_an_inherited_suspension(server):
    expected = copy.deepcopy(EXPECTED["admin"]["certificates"])
    # Calibrated on the suspended policy's table, with thresholds that are no higher.
    [recalibrated] = expected["certificates"][0]["guarantees"]
    recalibrated["status"] = "suspended"
    del recalibrated["bounds"]
    assert_contains(server.http.get("/v1/admin/certificates").json(), expected)


def test_monitors_keep_their_evidence_and_suspension(server):
    fields = ("policy", "status", "suspension", "evidence", "units", "targets")
    expected = [
        {field: status[field] for field in fields}
        for status in EXPECTED["admin"]["guarantees"]["guarantees"]
    ]
    assert_contains(server.http.get("/v1/admin/guarantees").json()["guarantees"], expected)


def test_audit_log_keeps_every_decision(server):
    assert server.run_command("audit", "verify").returncode == 0
    for decision in EXPECTED["decisions"]:
        assert_contains(server.http.get(f"/v1/decisions/{decision['id']}").json(), decision)


def test_keys_keep_their_roles(server):
    responses = {
        name: server.http.get("/v1/key", headers=make_auth_headers(key)).json()
        for name, key in EXPECTED["keys"].items()
    }
    assert responses["scanner"]["role"] == "client"
    assert responses["pathology"]["role"] == "reviewer"
    assert responses["old"]["code"] == "key_revoked"


def test_review_queue_is_unchanged(server, origin):
    cases = server.http.get("/v1/reviews").json()["cases"]
    assert [case["id"] for case in cases] == [case["id"] for case in EXPECTED["reviews"]["cases"]]
    if origin == "home":  # Backups hold no images.
        image = Image.open(io.BytesIO(server.http.get(cases[0]["image_url"]).content))
        assert np.abs(np.asarray(image).astype(int) - make_pixels(0.8, 5200)).mean() < 1


def test_idempotency_key_returns_the_released_decision(server):
    image, headers = (FIXTURES / "images" / "7000.png").read_bytes(), {"Idempotency-Key": "once"}
    decision = server.http.post("/v1/predict", content=image, headers=headers).json()
    assert_contains(decision, EXPECTED["idempotent_decision"])


def test_stored_report_is_retrieved_and_its_request_is_recognised(server, origin):
    [stored] = EXPECTED["stow_response"]["00081199"]["Value"]
    [report] = stored["0008114A"]["Value"]
    if origin == "home":  # Backups hold no reports.
        client = DICOMwebClient(f"{server.url}/dicomweb", headers=make_auth_headers(ADMIN_KEY))
        [dataset] = client.retrieve_series(STUDY_UID, report["0020000E"]["Value"][0])
        assert [dataset.SOPInstanceUID] == report["00081155"]["Value"]
    body, headers = (FIXTURES / "stow.bin").read_bytes(), {"Content-Type": STOW_CONTENT_TYPE}
    response = server.http.post("/dicomweb/studies", content=body, headers=headers)
    assert response.json() == EXPECTED["stow_response"]


def test_suspended_policy_abstains(server):
    image = (FIXTURES / "images" / "7000.png").read_bytes()
    decision = server.http.post("/v1/predict?policy=screen", content=image).json()
    assert decision["reason"] == "guarantee_suspended"


def test_audit_samples_the_same_images_and_groups(server):
    for path in sorted((FIXTURES / "images").glob("*.png")):
        for name, group in ((path.stem, {}), (f"group {path.stem}", {"group": path.stem})):
            parameters = {"reference": name, **group}
            server.http.post("/v1/predict", content=path.read_bytes(), params=parameters)
    cases = server.http.get("/v1/reviews", params={"drawn_only": True}).json()["cases"]
    references = [case["reference"] for case in cases if case["reference"]]
    assert references == list(filter(None, EXPECTED["sampled_references"]))


@pytest.mark.parametrize("origin", ["backup in PostgreSQL"], indirect=True)
def test_pilot_holds_the_same_patients(server):
    form, files = {"group_by": "patient", "target": "risk<=0.3"}, {"scores": SCORES.read_bytes()}
    response = server.http.post("/v1/admin/explorations", data=form, files=files)
    assert response.status_code == 200, response.text
    table = response.json()["other_table"]
    patients = {row["patient"] for row in csv.DictReader(table.splitlines())}
    assert sorted(patients) == EXPECTED["patients_outside_pilot"]
