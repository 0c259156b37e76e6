import shutil
from pathlib import Path

import pytest

from tests.support.certified import make_certified_model
from tests.support.jobs import wait_for_job
from tests.support.server import Server, make_auth_headers, wait_until
from tests.support.slides import (
    SPACING_UM_PX,
    make_slide_pixels,
    write_dicom_slide,
    write_tiff_slide,
)

EXPECTED_TILE_COUNTS = {"non-tumor": 8, "tumor": 4, "abstain": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    with Server(
        directory, **make_certified_model(directory, spacing_um_px=SPACING_UM_PX).settings
    ) as running:
        yield running


def run_slide_job(http, **request):
    return wait_for_job(http, http.post("/v1/slides", **request))


def test_result_files_are_private_to_key_and_deletable(server, http, new_key, tmp_path):
    slide = write_tiff_slide(tmp_path / "Doe_Jane.svs", make_slide_pixels(), variant="svs")
    job = run_slide_job(http, files={"file": (slide.name, slide.read_bytes())})
    assert (job["summary"]["tiles"], job["summary"]["guarantee"]) == (EXPECTED_TILE_COUNTS, None)
    path = f"/v1/slides/{job['id']}"
    assert all(http.get(f"{path}/files/{name}").content for name in job["files"])
    assert len(http.get(f"{path}/files/tiles.geojson").json()["features"]) == sum(
        EXPECTED_TILE_COUNTS.values()
    )
    assert http.get(path, headers=make_auth_headers(new_key()["key"])).status_code == 404
    log = server.run_command("audit", "export").stdout
    assert job["id"] in log
    assert "Doe_Jane" not in log + server.output

    policy, note = f"/v1/admin/guarantees/{job['certificate']}/default", {"note": "A test."}
    http.post(f"{policy}/suspend", json=note).raise_for_status()
    assert http.get(f"{path}/files/tiles.csv").status_code == 409
    assert http.post("/v1/slides", content=b"slide").status_code == 409
    http.post(f"{policy}/resume", json=note).raise_for_status()
    assert http.delete(path).status_code == 204
    assert http.get(f"{path}/files/tiles.csv").status_code == 404
    wait_until(lambda: not any((server.home / "uploads").iterdir()), description="the clean-up")


def test_zipped_dicom_series_is_processed(http, tmp_path):
    series = write_dicom_slide(tmp_path / "series", make_slide_pixels())
    job = run_slide_job(http, content=Path(shutil.make_archive(series, "zip", series)).read_bytes())
    assert job["summary"]["tiles"] == EXPECTED_TILE_COUNTS


def test_slide_without_spacing_needs_spacing_parameter(http, tmp_path):
    slide = write_tiff_slide(
        tmp_path / "a.tif", make_slide_pixels(), spacing_um_px=None
    ).read_bytes()
    assert "`spacing`" in run_slide_job(http, content=slide)["error"]
    job_with_spacing = run_slide_job(http, content=slide, params={"spacing": SPACING_UM_PX})
    assert job_with_spacing["summary"]["tiles"] == EXPECTED_TILE_COUNTS


def test_a_slide_job_belongs_to_its_deployment(http, new_key, tmp_path):
    certificate = http.get("/readyz").json()["certificate"]
    http.post(f"/v1/admin/certificates/{certificate}/activate?deployment=north").raise_for_status()
    content = write_tiff_slide(tmp_path / "slide.svs", make_slide_pixels()).read_bytes()
    headers = make_auth_headers(new_key(deployment="north")["key"])
    job = http.post("/v1/slides", content=content, headers=headers).raise_for_status().json()
    http.post(f"/v1/slides/{job['id']}/cancel")

    def list_jobs(name):
        return http.get("/v1/slides", params={"deployment": name}).json()["slides"]

    suspend = f"/v1/admin/guarantees/{certificate}/default/suspend?deployment=north"
    http.post(suspend, json={"note": "A test."}).raise_for_status()
    jobs = [(each["id"], each["deployment"], each["suspended"]) for each in list_jobs("north")]
    assert jobs == [(job["id"], "north", True)]
    assert not any(each["suspended"] or each["id"] == job["id"] for each in list_jobs("default"))
    assert http.post("/v1/slides", content=content, headers=headers).status_code == 409
    http.delete("/v1/admin/deployments/north")
