"""Drifted API keys, on two workers with SQLite and with PostgreSQL."""

import json

import pytest

from tests.service.api.test_predictions import encode_flat_png
from tests.service.protocols.test_dicomweb import create_client, get_evaluations
from tests.support.certified import make_certificate, make_certified_model
from tests.support.drift_certificate import FAMILIAR_BLUENESS, SHIFTED_BLUENESS, build_drift_fields
from tests.support.images import make_dicom_dataset
from tests.support.jobs import wait_for_job
from tests.support.models import make_tile_pixels, make_tile_png
from tests.support.review import create_key
from tests.support.server import Server, make_auth_headers, wait_until
from tests.support.site_traffic import SITE_SAMPLES
from tests.support.slides import SPACING_UM_PX, make_slide_pixels, write_tiff_slide

NOTE = {"note": "The stainer is repaired."}


@pytest.fixture
def key(driver, certified):
    """A new client key, under a certificate with a drift test."""
    fields = build_drift_fields(certified.model)
    fields["data"]["hash"] = driver.certificate.data.hash
    driver.deploy_certificate(**fields)
    created = create_key(driver.http, "client")
    return created | {"headers": make_auth_headers(created["key"])}


def get_statuses(decisions):
    return {decision["guarantee"]["status"] for decision in decisions}


def test_key_drifts_on_every_worker_and_recovers_while_other_keys_are_answered(driver, key):
    http, headers = driver.http, key["headers"]
    assert get_statuses(driver.predict_tiles(SHIFTED_BLUENESS, 32, headers)) == {"active"}
    assert get_statuses(driver.predict_tiles(SHIFTED_BLUENESS, 16, headers)) == {"drifted"}
    for _ in range(6):  # Each new connection may reach either worker.
        [decision] = driver.predict_tiles(FAMILIAR_BLUENESS, 1, headers | {"Connection": "close"})
        assert (decision["decision"], decision["reason"]) == ("abstain", "guarantee_drifted")
        assert (decision["threshold"], decision["guarantee"].get("bounds")) == (None, None)
    assert http.get(f"/v1/decisions/{decision['id']}").json() == decision
    fhir_headers = headers | {"Accept": "application/fhir+json"}
    observation = http.post("/v1/predict", content=make_tile_png(1), headers=fhir_headers)
    assert "The guarantee is drifted" in observation.json()["note"][0]["text"]
    assert get_statuses(driver.predict_tiles(FAMILIAR_BLUENESS, 5)) == {"active"}
    guarantees = [http.get("/v1/promise", headers=each).json() for each in (headers, None)]
    assert [each["policies"]["default"]["status"] for each in guarantees] == ["drifted", "active"]
    statuses = http.get("/v1/admin/guarantees").json()
    assert statuses["guarantees"][0]["drifted_keys"] == [key["id"]]
    [stream] = [each for each in statuses["streams"] if each["status"] == "drifted"]
    assert (stream["key"], stream["name"]) == (key["id"], "client")
    assert stream["drifted_since"]

    for _ in range(3):
        driver.predict_tiles(FAMILIAR_BLUENESS, 60, headers)
    assert get_statuses(driver.predict_tiles(FAMILIAR_BLUENESS, 5, headers)) == {"active"}
    assert driver.get_status()["drifted_keys"] == []


def test_one_shifted_group_does_not_drift_its_key(driver, key):
    decisions = driver.predict_tiles(SHIFTED_BLUENESS, 60, key["headers"], group="slide")
    assert get_statuses(decisions) == {"active"}


def test_site_sample_of_a_drifted_key_keeps_every_blank_tile(driver, key):
    """Counting identical blank tiles once would overstate the certified coverage."""
    http, headers = driver.http, key["headers"]
    driver.predict_tiles(SHIFTED_BLUENESS, 48, headers)
    settings_path = "/v1/admin/watch/settings"
    http.patch(settings_path, json={"keep_images_s": 3600}).raise_for_status()
    design = {"target": ["coverage>=0.5"], "unit": "image", "units": 400, "population": "North"}
    body = design | {"key": key["id"], "store_images": True}
    path = f"{SITE_SAMPLES}/{http.post(SITE_SAMPLES, json=body).raise_for_status().json()['id']}"

    def send_blank_tile():
        response = http.post("/v1/predict", content=encode_flat_png("RGB", 32), headers=headers)
        assert response.json()["reason"] == "guarantee_drifted"
        return http.get(path).json()["sampled_units"]

    # The other worker may not have loaded the sample yet.
    wait_until(send_blank_tile, description="the first sampled tile")
    wait_until(lambda: send_blank_tile() >= 3, description="three sampled blank tiles")
    http.delete(path).raise_for_status()
    http.patch(settings_path, json={"keep_images_s": 0}).raise_for_status()


def test_dicom_instance_that_abstained_on_a_drifted_stream_is_decided_again(driver, key):
    driver.predict_tiles(SHIFTED_BLUENESS, 48, key["headers"])
    client = create_client(driver.server, key["key"])
    uids = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4"}
    instance = make_dicom_dataset(make_tile_pixels(FAMILIAR_BLUENESS, [9, 0]), **uids)
    for _ in range(2):
        client.store_instances([instance])
    driver.http.post(f"/v1/admin/drift/{key['id']}/reset", json=NOTE).raise_for_status()
    client.store_instances([instance])
    decisions = [get_evaluations(report)["decision"] for report in client.retrieve_study("1.2.3")]
    assert sorted(decisions) == ["abstain", "tumor"]


def test_label_monitor_skips_only_units_that_began_on_a_drifted_stream(driver, key):
    headers, path = key["headers"], f"/v1/admin/drift/{key['id']}/reset"
    assert driver.http.post(path, json=NOTE).json()["code"] == "not_drifted"
    first_decisions = driver.predict_tiles(SHIFTED_BLUENESS, 48, headers)
    missed = driver.predict_tiles(FAMILIAR_BLUENESS, 10, headers)
    driver.predict_tiles(FAMILIAR_BLUENESS, 2, headers, group="began drifted")
    assert driver.http.post(path, json=NOTE, headers=headers).status_code == 403
    assert driver.http.post(path, json=NOTE).json()["streams"][0]["status"] == "active"
    after_reset = driver.predict_tiles(FAMILIAR_BLUENESS, 2, headers, group="began drifted")
    assert get_statuses(after_reset) == {"active"}
    assert driver.get_status()["waiting_cases"] == len(first_decisions)
    assert len(driver.list_queued(missed)) == len(missed)


def test_drift_survives_a_restart_and_reaches_slide_jobs_metrics_and_the_audit_log(tmp_path):
    certified = make_certified_model(tmp_path, spacing_um_px=SPACING_UM_PX)
    fields = build_drift_fields(certified.model)
    make_certificate(certified.model.fingerprint, **fields).save(certified.certificate_path)
    slide = write_tiff_slide(tmp_path / "a.svs", make_slide_pixels(), variant="svs")
    files = [("file", make_tile_png(SHIFTED_BLUENESS, seed)) for seed in range(50)]
    with Server(tmp_path, **certified.settings) as server:
        server.http.post("/v1/predict/batch", files=files).raise_for_status()
    with Server(tmp_path, **certified.settings) as server:
        http = server.http
        summary = wait_for_job(http, http.post("/v1/slides", content=slide.read_bytes()))["summary"]
        assert summary["tiles"] == {"non-tumor": 0, "tumor": 0, "abstain": 14}
        assert summary["reasons"] == {"guarantee_drifted": 14}
        assert summary["guarantee"]["status"] == "drifted"
        assert "bounds" not in summary["guarantee"]
        wait_until(lambda: "demur_drifted{" in http.get("/metrics").text)
        lines = http.get("/metrics").text.splitlines()
        assert {line.split()[-1] for line in lines if line.startswith("demur_drifted{")} == {"1.0"}
        [stream] = http.get("/v1/admin/guarantees").json()["streams"]
        http.post(f"/v1/admin/drift/{stream['key']}/reset", json=NOTE).raise_for_status()
        records = map(json.loads, server.run_command("audit", "export").stdout.splitlines())
    events = [(r["kind"], r["body"]["key"]) for r in records if r["kind"].startswith("drift.")]
    assert events == [("drift.detected", stream["key"]), ("drift.reset", stream["key"])]
