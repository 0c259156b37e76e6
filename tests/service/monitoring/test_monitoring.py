"""Suspension, labels, export and drift, on two workers with SQLite and with PostgreSQL."""

import csv
import io
import json
import time
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image

import demur
from tests.support.models import make_tile_pixels, make_tile_png
from tests.support.review import create_key
from tests.support.server import make_auth_headers, wait_until


def test_missed_tumours_suspend_the_policy_until_an_admin_resumes_it(driver):
    driver.send_labels(driver.predict_tiles(-1, 12), "tumor")
    driver.wait_until_suspended()
    [decision] = driver.predict_tiles(1)
    assert (decision["decision"], decision["reason"]) == ("abstain", "guarantee_suspended")
    assert (decision["guarantee"]["status"], decision["guarantee"].get("bounds")) == (
        "suspended",
        None,
    )
    assert "fnr<=0.05" in driver.get_status()["suspension"]["cause"]
    assert driver.predict_tiles(1, policy="everything")[0]["decision"] == "tumor"
    labels = f'certificate="{driver.certificate.id}",deployment="default",policy="default"'
    gauge = f"demur_guarantee_suspended{{{labels}}} 1"
    wait_until(lambda: gauge in driver.http.get("/metrics").text)

    driver.http.post(f"/v1/admin/certificates/{driver.certificate.id}/activate")
    assert driver.predict_tiles(1)[0]["abstained"]
    resume = f"/v1/admin/guarantees/{driver.certificate.id}/default/resume"
    status = driver.http.post(resume, json={"note": "The labels were swapped."}).json()
    assert (status["status"], status["evidence"]) == ("active", 1)
    assert driver.predict_tiles(1)[0]["decision"] == "tumor"
    assert driver.http.post(resume, json={"note": "Again."}).status_code == 409
    export = driver.server.run_command("audit", "export", "--kind", "guarantee.resumed")
    events = export.stdout.splitlines()
    assert json.loads(events[-1])["body"]["note"] == "The labels were swapped."


def test_errors_that_are_reported_first_raise_no_alarm(driver):
    detected, missed = [], []
    for _ in range(6):
        detected += driver.predict_tiles(1, 20)
        missed += driver.predict_tiles(-1)
    driver.send_labels(missed, "tumor")
    waiting = driver.get_status()
    assert (waiting["units"], waiting["unlabelled_cases"]) == (0, 120)
    driver.send_labels(reversed(detected), "tumor")
    observed = driver.get_status()
    assert (observed["status"], observed["units"]) == ("active", 126)
    assert observed["targets"][0]["failure_rate"] == pytest.approx(6 / 126)


def test_labels_of_unsampled_images_are_not_observed(driver):
    driver.update_settings(audit_rate=0)
    driver.send_labels(driver.predict_tiles(-1, 12), "tumor")
    assert (driver.get_status()["status"], driver.get_status()["units"]) == ("active", 0)


def test_an_image_that_is_sent_again_counts_once(driver):
    repeats = [
        driver.http.post("/v1/predict", content=make_tile_png(-1, 7)).json() for _ in range(12)
    ]
    driver.send_labels(repeats, "tumor")
    assert (driver.get_status()["status"], driver.get_status()["units"]) == ("active", 1)


def test_a_label_can_be_corrected_but_not_by_a_client_over_a_reviewer(driver):
    client, reviewer = (
        make_auth_headers(create_key(driver.http, role)["key"]) for role in ("client", "reviewer")
    )
    own, others = driver.predict_tiles(-1, headers=client), driver.predict_tiles(-1)
    driver.send_labels(own, "tumor", reviewer)
    assert driver.get_status()["evidence"] > 1
    driver.send_labels(own, "non-tumor", reviewer)
    driver.send_labels(own, "tumor", client)
    assert driver.get_status()["evidence"] == 1
    foreign = {"id": others[0]["id"], "label": "tumor"}
    assert driver.http.post("/v1/feedback", json=foreign, headers=client).status_code == 404
    assert driver.http.get("/v1/reviews", headers=client).status_code == 403
    misspelt = driver.http.post("/v1/feedback", json=foreign | {"label": "benign"})
    assert "non-tumor, tumor or unknown" in misspelt.json()["detail"]


def test_a_reviewer_gets_no_model_answer(driver):
    driver.update_settings(viewer_url="https://viewer.example/case/{reference}")
    reviewer = make_auth_headers(create_key(driver.http, "reviewer")["key"])
    decisions = driver.predict_tiles(1, reference="a/b?c") + driver.predict_tiles(
        0, reference="a/b?c"
    )
    answered, abstained = driver.list_queued(decisions)
    assert {name for name in answered if answered[name] != abstained[name]} <= {"id", "at"}
    assert answered["viewer_url"] == "https://viewer.example/case/a%2Fb%3Fc"
    assert answered["image_url"] is None
    for path in (f"/v1/decisions/{answered['id']}", "/v1/admin/watch/scores"):
        assert driver.http.get(path, headers=reviewer).status_code == 403
    script_url = {"viewer_url": "javascript:alert({reference})"}
    assert driver.http.patch("/v1/admin/watch/settings", json=script_url).status_code == 422


def test_stored_images_can_be_labelled_from_python_and_expire(driver):
    driver.update_settings(keep_images_s=3600)
    with demur.Client(driver.server.url, driver.server.admin_key) as client:
        decision = client.predict(make_tile_png(1, 99))
        pixels = np.asarray(Image.open(io.BytesIO(client.review_image(decision.id))))
        assert np.array_equal(pixels, make_tile_pixels(1, 99))
        assert client.reviews(limit=1).waiting >= 1
        assert client.feedback(decision.id, "tumor").label == "tumor"
        driver.update_settings(keep_images_s=1)
        time.sleep(1.1)
        with pytest.raises(demur.ServiceError, match="expired"):
            client.review_image(decision.id)


def test_sampled_images_export_as_a_table_that_certifies_the_served_model(driver, tmp_path):
    period = {"since": datetime.now(UTC).isoformat()}
    driver.send_labels(driver.predict_tiles(1, 40), "tumor")
    driver.send_labels(driver.predict_tiles(-1, 40), "non-tumor")
    abstained = driver.predict_tiles(0, 2)
    response = driver.http.get("/v1/admin/watch/scores", params=period)
    assert (response.status_code, response.json()["code"]) == (409, "labels_missing")
    assumed = driver.http.get("/v1/admin/watch/scores", params=period | {"unlabelled_as_wrong": 1})
    (scores := tmp_path / "drawn.csv").write_text(assumed.text)
    assert demur.calibrate(scores, "risk<=0.3", unit="image").data.cases == 82
    for options in ({"targets": "miss<=0.3"}, {"targets": "npv>=0.7", "prevalence": "20%"}):
        with pytest.raises(demur.BadInput, match="true label"):
            demur.calibrate(scores, unit="image", **options)

    driver.send_labels(abstained, "tumor")
    table = driver.http.get("/v1/admin/watch/scores", params=period).text
    assert [row["y_true"] for row in csv.DictReader(io.StringIO(table))] == [
        *"1" * 40,
        *"0" * 40,
        *"11",
    ]

    scores.write_text(table)
    output_path = tmp_path / "new.json"
    result = driver.server.run_command(
        "calibrate", "--scores", scores, "--unit=image", "--target=risk<=0.2", "--out", output_path
    )
    assert result.returncode == 0, result.stderr
    new = driver.http.post("/v1/admin/certificates", content=output_path.read_bytes()).json()["id"]
    assert driver.http.post(f"/v1/admin/certificates/{new}/activate").is_success


def test_drift_and_volume_need_no_labels(driver):
    def count_decisions():
        series = driver.http.get("/v1/admin/watch/series", params={"hours": 2}).json()
        return sum(point["decisions"] for point in series["points"])

    before = count_decisions()
    driver.predict_tiles(0, 50)
    status = driver.get_status()
    assert (status["status"], status["drift"]["status"]) == ("active", "shifted")
    assert status["drift"]["signs"][0] == {
        "name": "abstained",
        "expected": 0.098,
        "observed": 1,
        "drifted": True,
    }
    assert count_decisions() == before + 50
    points = driver.http.get("/v1/admin/watch/series", params={"hours": 2}).json()["points"]
    assert any(point["drifted"] for point in points)


def test_status_reports_the_open_group_that_blocks_the_monitor(driver):
    driver.update_settings(group_window_s=3600)
    driver.send_labels(
        [*driver.predict_tiles(1, group="slide"), *driver.predict_tiles(-1, 2)], "Tumor"
    )
    status = driver.get_status()
    assert (status["units"], status["waiting_cases"], status["unlabelled_cases"]) == (0, 3, 0)
    assert status["group_open_until"]
