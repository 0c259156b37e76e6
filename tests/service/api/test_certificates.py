import json
import shutil
from pathlib import Path

from demur_calibration.certificate import Certificate
from tests.service.conftest import sqlite_only
from tests.support.background_load import run_background_load
from tests.support.certified import make_certificate, make_certified_model
from tests.support.models import make_model


def register_certificate(http, certificate):
    http.post("/v1/admin/certificates", content=certificate.to_json()).raise_for_status()


def activate_certificate(http, certificate):
    return http.post(f"/v1/admin/certificates/{certificate.id}/activate")


def upload_model(http, directory):
    archive = Path(shutil.make_archive(directory, "zip", directory))
    return http.post("/v1/admin/models", files={"model": archive.read_bytes()})


def test_model_switch_and_rollback_fail_no_request(server, http, certified, tmp_path):
    other = make_certified_model(tmp_path, seed=1, threshold=0.8)
    register_certificate(http, other.certificate)
    assert activate_certificate(http, other.certificate).json()["code"] == "wrong_model"
    assert (
        upload_model(http, other.model.directory).json()["fingerprint"] == other.model.fingerprint
    )
    with run_background_load(server.url, server.admin_key) as load:
        for pair in (other, certified):
            activate_certificate(http, pair.certificate).raise_for_status()
            load.wait_for_decisions(60)
            assert {decision["model"] for decision in load.decisions[-20:]} == {
                pair.model.fingerprint
            }
    assert not load.failures
    assert {
        (d["model"], d["guarantee"]["certificate"], d["threshold"]) for d in load.decisions
    } == {
        (p.model.fingerprint, p.certificate.id, p.certificate.policy().thresholds.positive)
        for p in (other, certified)
    }
    listed = http.get("/v1/admin/certificates").json()["certificates"]
    assert [entry["id"] for entry in listed if entry["active"]] == [certified.certificate.id]
    history = http.get("/v1/admin/activations").json()["activations"]
    assert history[1]["certificate"] == other.certificate.id


def test_downloaded_certificate_equals_its_file(http, certified):
    content = http.get(f"/v1/admin/certificates/{certified.certificate.id}").content
    assert content == certified.certificate_path.read_bytes()
    assert Certificate.parse(content) == certified.certificate


@sqlite_only
def test_edited_certificate_is_rejected(http, certified):
    edited = certified.certificate.to_json().replace("0.05", "0.01")
    assert "changed" in http.post("/v1/admin/certificates", content=edited).json()["detail"]


def test_certificate_without_a_model_is_registered_but_not_activated(http):
    register_certificate(http, foreign := make_certificate(None))
    assert activate_certificate(http, foreign).status_code == 409
    assert http.get("/readyz").json()["certificate"] != foreign.id


@sqlite_only
def test_model_with_wrong_reference_logits_is_rejected(http, tmp_path):
    model, donor = (
        make_model(tmp_path / "a", seed=2),
        make_model(tmp_path / "b", confidence="margin"),
    )
    config = json.loads((model.directory / "model.json").read_text())
    config["reference"] = json.loads((donor.directory / "model.json").read_text())["reference"]
    (model.directory / "model.json").write_text(json.dumps(config))
    assert upload_model(http, model.directory).json()["code"] == "bad_model"
    assert model.fingerprint not in http.get("/v1/admin/models").text
