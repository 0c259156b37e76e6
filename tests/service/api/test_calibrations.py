import shutil
from pathlib import Path

import pytest

from tests.service.conftest import sqlite_only
from tests.support.certified import make_certificate
from tests.support.jobs import wait_for_job
from tests.support.models import write_labelled_directory
from tests.support.score_tables import make_score_csv
from tests.support.server import wait_until

PATH = "/v1/admin/calibrations"


def submit_calibration(http, headers=None, **fields):
    files = {name: fields.pop(name) for name in ("scores", "images") if name in fields}
    return http.post(PATH, files=files, data=fields, headers=headers)


def get_issued_certificate(http, job):
    assert job["status"] == "succeeded", job
    return http.get(f"/v1/admin/certificates/{job['certificate']}").json()


def zip_directory(directory):
    return Path(shutil.make_archive(directory, "zip", directory)).read_bytes()


def test_jobs_on_same_scores_accumulate_delta(http, certified):
    table = make_score_csv(3000, certified.model.fingerprint)
    idempotency_headers = {"Idempotency-Key": "job"}
    first, repeat = (
        submit_calibration(http, idempotency_headers, scores=table, target="fnr<=5%")
        for _ in range(2)
    )
    second = submit_calibration(http, scores=table, target=["fnr<=0.06", "fpr<=0.06"], delta="0.01")
    assert first.json()["id"] == repeat.json()["id"]
    assert (
        submit_calibration(http, idempotency_headers, scores=table, target="fnr<=9%").status_code
        == 422
    )
    earlier, later = (
        get_issued_certificate(http, wait_for_job(http, job)) for job in (first, second)
    )
    assert earlier["model"] == certified.model.fingerprint
    assert later["policies"]["default"]["bounds"].keys() == {"fnr", "fpr"}
    assert later["delta_spent"]["total"] == pytest.approx(0.015)
    assert http.get("/readyz").json()["certificate"] == certified.certificate.id


@sqlite_only
def test_image_zip_is_certified_and_deleted(server, http, certified, tmp_path):
    archive = zip_directory(write_labelled_directory(tmp_path / "tiles", 150))
    job = wait_for_job(
        http,
        submit_calibration(
            http, images=archive, target="risk<=0.1", unit="image", population="ours"
        ),
    )
    certificate = get_issued_certificate(http, job)
    assert job["progress"] == {"stage": "Scoring", "done": 150, "total": 150}
    assert (certificate["model"], certificate["population"]) == (
        certified.model.fingerprint,
        "ours",
    )
    wait_until(lambda: not any((server.home / "uploads").iterdir()), description="the clean-up")


@sqlite_only
def test_manifest_path_outside_zip_is_rejected(http, tmp_path):
    outside_path = next(write_labelled_directory(tmp_path / "outside", 1).glob("*/*.png"))
    (tmp_path / "zip").mkdir()
    (tmp_path / "zip/labels.csv").write_text(f"path,label\n{outside_path},tumor\n")
    job = wait_for_job(
        http, submit_calibration(http, images=zip_directory(tmp_path / "zip"), target="risk<=0.1")
    )
    assert job["error"].startswith("In 'labels.csv': Line 2: path is")
    assert "outside the archive" in job["error"]


@sqlite_only
def test_small_sample_fails_as_not_certifiable(http):
    job = wait_for_job(
        http, submit_calibration(http, scores=make_score_csv(40, seed=1), target="fnr<=0.01")
    )
    assert (job["status"], job["error_code"]) == ("failed", "not_certifiable")
    assert job["certificate"] is None
    assert "fnr" in job["error"]


@sqlite_only
@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({}, 422),
        ({"target": "fnr<=2"}, 422),
        ({"target": "fnr<=0.1", "dleta": "0.1"}, 422),
        ({"target": "fnr<=0.1", "delta": ["0.1", "0.2"]}, 422),
        ({"target": "fnr<=0.1", "group_by": "a", "group-by": "b"}, 422),
        ({"target": "fnr<=0.1", "model": ["a", "b"]}, 422),
        ({"target": "fnr<=0.1", "charts": "yes"}, 422),
        ({"target": "fnr<=0.1", "images": b"too"}, 422),
        ({"target": "fnr<=0.1", "model": "unknown"}, 404),
    ],
)
def test_invalid_options_are_rejected_before_queueing(http, fields, status):
    assert submit_calibration(http, scores=b"table", **fields).status_code == status


@sqlite_only
def test_exploration_spends_delta_only_if_pilot_is_reused(http):
    table, fields = make_score_csv(4000, seed=2), {"target": "fnr<=0.05"}
    exploration = http.post("/v1/admin/explorations", files={"scores": table}, data=fields).json()
    from_remainder, from_whole_table = (
        get_issued_certificate(
            http, wait_for_job(http, submit_calibration(http, scores=scores, **fields))
        )
        for scores in (exploration["other_table"].encode(), table)
    )
    assert (
        from_remainder["data"]["cases"]
        == exploration["other_cases"]
        == 4000 - exploration["pilot_cases"]
    )
    assert from_remainder["delta_spent"]["attempts"] == 1
    assert from_whole_table["delta_spent"]["attempts"] > len(exploration["forecasts"])


@sqlite_only
def test_jobs_and_explorations_require_a_unit(http):
    header, *rows = make_score_csv(2000, seed=3).splitlines()
    lines = [header + b",mrn", *(b"%s,%d" % (row, index // 4) for index, row in enumerate(rows))]
    form = {"files": {"scores": b"\n".join(lines)}, "data": {"target": "risk<=0.2"}}
    exploration = http.post("/v1/admin/explorations", **form)
    assert (exploration.status_code, exploration.json()["code"]) == (422, "unit_required")
    assert wait_for_job(http, http.post(PATH, **form))["error_code"] == "unit_required"
    form["data"]["group_by"] = "mrn"
    assert (
        get_issued_certificate(http, wait_for_job(http, http.post(PATH, **form)))["data"]["units"]
        == 500
    )


@sqlite_only
def test_zip_error_names_the_files(http, tmp_path):
    directory = write_labelled_directory(tmp_path / "tiles", 10)
    original = min(directory.glob("tumor/*.png"))
    original.copy(directory / "non-tumor/copy.png")
    job = wait_for_job(
        http,
        submit_calibration(http, images=zip_directory(directory), target="risk<=0.1", unit="image"),
    )
    assert job["error"].startswith(
        f"File 'tumor/{original.name}' is the same image as file 'non-tumor/copy.png'"
    )


@sqlite_only
def test_report_has_alert_only_while_policy_is_suspended(http):
    certificate = make_certificate("f" * 64, population="suspended in a report")
    http.post("/v1/admin/certificates", content=certificate.to_json()).raise_for_status()
    for action, alert_count in (("suspend", 1), ("resume", 0)):
        action_path = f"/v1/admin/guarantees/{certificate.id}/everything/{action}"
        http.post(action_path, json={"note": "test"}).raise_for_status()
        page = http.get(f"/v1/admin/certificates/{certificate.id}/report").text
        assert page.count("is suspended") == alert_count
        assert page.count("The policy everything is suspended") == alert_count
