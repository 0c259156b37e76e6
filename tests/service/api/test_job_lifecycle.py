"""Quotas, cancellation and expiry of jobs, on a real service."""

import io
import zipfile

import pytest

from demur_service.limits import MAX_WAITING_JOBS
from tests.service.conftest import BACKENDS, create_database_url
from tests.support.certified import make_certified_model
from tests.support.jobs import wait_for_job
from tests.support.server import Server, make_auth_headers, wait_until
from tests.support.slides import SPACING_UM_PX, make_slide_pixels, write_tiff_slide

RETENTION_S = 4

sqlite_only = pytest.mark.parametrize("server", ["sqlite"], indirect=True)


@pytest.fixture(scope="module", params=BACKENDS)
def server(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lifecycle")
    settings = make_certified_model(directory, spacing_um_px=SPACING_UM_PX).settings
    settings |= {"database_url": create_database_url(request), "result_hours": RETENTION_S / 3600}
    with Server(directory, workers=2, **settings) as running:
        yield running


def read_database_files(server):
    return b"".join(path.read_bytes() for path in server.home.glob("demur.db*"))


def test_results_survive_a_late_cancel_and_then_expire(server, http, tmp_path):
    slide = write_tiff_slide(
        tmp_path / "slide.svs", make_slide_pixels(), variant="svs"
    ).read_bytes()
    job = wait_for_job(http, http.post("/v1/slides", content=slide))
    path = f"/v1/slides/{job['id']}"
    assert http.post(f"{path}/cancel").json() == job
    thumbnail = http.get(f"{path}/files/thumbnail.jpg").raise_for_status()
    expected_name = f"slide-{job['id']}-thumbnail.jpg"
    assert thumbnail.headers["content-disposition"] == f'attachment; filename="{expected_name}"'
    row_key = f"{job['id']}thumbnail.jpg".encode()
    if "DEMUR_DATABASE_URL" not in server.environment:
        assert row_key in read_database_files(server)

    wait_until(lambda: not http.get(path).json()["files"], RETENTION_S + 5, "the expiry")
    assert http.get(f"{path}/files/thumbnail.jpg").status_code == 404
    assert http.get(path).json()["summary"] == job["summary"]
    wait_until(lambda: row_key not in read_database_files(server), 15, "the erasure")


@sqlite_only
def test_error_with_patient_name_expires_and_is_not_backed_up_or_logged(server, http, tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("labels.csv", "path,label\na.png,Doe_Jane\nb.png,tumor\n")
    form = {"files": {"images": archive.getvalue()}, "data": {"target": "fnr<=0.1"}}
    response = http.post("/v1/admin/calibrations", **form)
    job = wait_for_job(http, response)
    assert "Doe_Jane" in job["error"]
    assert server.run_command("backup", "create", tmp_path / "backup").returncode == 0
    assert b"Doe_Jane" not in (tmp_path / "backup").read_bytes()

    def get_expired_job():
        current = http.get(response.headers["location"]).json()
        return "Doe_Jane" not in current["error"] and current

    expired = wait_until(get_expired_job, RETENTION_S + 15, "the expiry")
    assert (expired["error_code"], "expired" in expired["error"]) == (job["error_code"], True)
    wait_until(lambda: b"Doe_Jane" not in read_database_files(server), 15, "the erasure")
    assert "Doe_Jane" not in server.output


@sqlite_only
def test_one_key_cannot_fill_the_queue(http, new_key):
    flooding_headers, other_headers = (
        make_auth_headers(new_key()["key"]),
        make_auth_headers(new_key()["key"]),
    )
    job_ids = []
    while (
        response := http.post("/v1/slides", content=b"slide", headers=flooding_headers)
    ).is_success:
        job_ids.append(response.json()["id"])
        assert len(job_ids) < 2 * MAX_WAITING_JOBS
    assert (response.status_code, response.json()["code"]) == (429, "queue_full")
    accepted = http.post("/v1/slides", content=b"slide", headers=other_headers)
    assert accepted.status_code == 202
    last_path = f"/v1/slides/{job_ids[-1]}/cancel"
    assert http.post(last_path, headers=other_headers).status_code == 404
    assert http.post(last_path, headers=flooding_headers).json()["error_code"] == "cancelled"
    for job_id in [*job_ids, accepted.json()["id"]]:
        http.post(f"/v1/slides/{job_id}/cancel").raise_for_status()
