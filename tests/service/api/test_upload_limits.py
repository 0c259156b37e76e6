"""Uploads to a real service that has a cap on its memory and a small disk."""

import io
import os
import shutil
import struct
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY
from demur_service.limits import MIB, RESERVED_DISK_BYTES
from tests.support.certified import make_certified_model
from tests.support.jobs import wait_for_job
from tests.support.mounts import build_small_disk_prefix
from tests.support.server import Server, make_auth_headers, wait_until
from tests.support.slides import SPACING_UM_PX, make_slide_pixels, write_tiff_slide

USABLE_MIB = 64
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
FILE_FIELDS = {
    "/v1/slides": "file",
    "/v1/admin/models": "model",
    "/v1/admin/calibrations": "scores",
    "/v1/admin/explorations": "scores",
    "/v1/predict": "file",
    "/v1/predict/batch": "file",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    certified = make_certified_model(directory, spacing_um_px=SPACING_UM_PX)
    prefix = build_small_disk_prefix(directory / "home", RESERVED_DISK_BYTES // MIB + USABLE_MIB)
    with Server(
        directory, memory_limit_mib=1024, command_prefix=prefix, **certified.settings
    ) as running:
        yield running


@pytest.fixture(autouse=True)
def _check_service_stays_healthy(server, new_key):
    initial_peak_mib = server.get_peak_memory_mib()
    yield
    assert server.get_peak_memory_mib() < initial_peak_mib + 64
    image = (BUNDLED_MODEL_DIRECTORY / "sample.jpg").read_bytes()
    headers = make_auth_headers(new_key()["key"])
    assert server.http.post("/v1/predict", content=image, headers=headers).status_code == 200
    wait_until(
        lambda: not any(get_mounted_home(server).glob("uploads/*")), description="the clean-up"
    )


def get_mounted_home(server):
    """Return the home as the service sees it, in its mount namespace."""
    return Path(f"/proc/{server.process.pid}/root{server.home}")


def iter_form(name, count, size_bytes, disposition=""):
    for _ in range(count):
        yield f'--b\r\nContent-Disposition: form-data; name="{name}"{disposition}\r\n\r\n'.encode()
        for start in range(0, size_bytes, MIB):
            yield b"x" * min(MIB, size_bytes - start)
        yield b"\r\n"
    yield b"--b--\r\n"


def make_zip(sizes_bytes):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for index, size_bytes in enumerate(sizes_bytes):
            archive.writestr(str(index), bytes(size_bytes))
    return file.getvalue()


def make_zip_of_many_entries(entry_count):
    """Its end record understates the count as 1, which zipfile would not notice."""
    single = make_zip([0])
    start, end = single.index(b"PK\x01\x02"), single.index(b"PK\x05\x06")
    directory = single[start:end] * entry_count
    end_record = struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, len(directory), start, 0)
    return single[:start] + directory + end_record


@pytest.mark.parametrize(
    ("path", "name", "expected_status"),
    [
        ("/v1/slides", "note", 422),
        ("/v1/slides", "file", 413),
        ("/v1/admin/models", "model", 413),
        ("/v1/admin/calibrations", "target", 413),
        ("/v1/admin/explorations", "target", 413),
        ("/v1/predict", "reference", 413),
        ("/v1/predict/batch", "reference", 413),
    ],
)
def test_large_text_fields_are_refused(http, path, name, expected_status):
    response = http.post(path, content=iter_form(name, 100, 1_000_000), headers=MULTIPART)
    assert (response.status_code, response.json()["code"]) == (expected_status, "bad_form")


def test_large_part_headers_are_refused(http):
    form = iter_form("target", 3000, 0, disposition=f'; note="{"x" * 2000}"')
    response = http.post("/v1/admin/calibrations", content=form, headers=MULTIPART)
    assert (response.status_code, response.json()["code"]) == (413, "bad_form")


@pytest.mark.parametrize(("path", "name"), FILE_FIELDS.items())
def test_unknown_and_repeated_fields_get_422(http, path, name):
    unknown = http.post(path, files={name: b"content"}, data={"grup": "a"})
    assert (unknown.status_code, unknown.json()["code"]) == (422, "bad_form")
    if not path.startswith("/v1/predict"):  # There, images past the route's limit get 413.
        repeated = http.post(path, files=[(name, b"one"), (name, b"two")])
        assert (repeated.status_code, repeated.json()["code"]) == (422, "bad_form")


@pytest.mark.parametrize("is_form", [False, True])
def test_concurrent_uploads_stop_at_the_reserve(server, http, is_form):
    def upload(_):
        chunks = iter_form("file", 1, 2 * USABLE_MIB * MIB, '; filename="a"')
        return http.post("/v1/slides", content=chunks, headers=MULTIPART if is_form else {})

    free_bytes = []
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(upload, index) for index in range(3)]

        def sample_disk():
            free_bytes.append(shutil.disk_usage(get_mounted_home(server)).free)
            return all(future.done() for future in futures)

        wait_until(sample_disk)
    assert [future.result().status_code for future in futures] == [507] * 3
    assert min(free_bytes) > RESERVED_DISK_BYTES - 4 * MIB


@pytest.mark.parametrize("sizes_bytes", [[60 * MIB], [1] * 9900 + [26 * MIB]])
def test_model_zip_stops_at_the_reserve(http, sizes_bytes):
    """Each file of one byte takes a block, which the zip's stated sizes leave out."""
    response = http.post("/v1/admin/models", files={"model": make_zip(sizes_bytes)})
    assert (response.status_code, response.json()["code"]) == (507, "disk_full")


@contextmanager
def fill_disk(server, usable_bytes):
    """Leave only `usable_bytes` above the reserve."""
    path = get_mounted_home(server) / "filler"
    size_bytes = shutil.disk_usage(path.parent).free - RESERVED_DISK_BYTES - usable_bytes
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, size_bytes)
    try:
        yield
    finally:
        path.unlink()


def test_model_row_stops_at_the_reserve(server, http, tmp_path):
    """The upload and the extraction need 3 times the model's size, and the row needs 4 times."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for path in BUNDLED_MODEL_DIRECTORY.iterdir():
            if path.name == "model.json" or path.suffix in (".onnx", ".safetensors"):
                file.write(path, path.name)
    form = {"model": archive.getvalue()}
    with fill_disk(server, int(3.5 * len(form["model"]))):
        response = http.post("/v1/admin/models", files=form)
    assert (response.status_code, response.json()["code"]) == (507, "disk_full")
    assert len(http.get("/v1/admin/models").json()["models"]) == 1


def test_slide_results_stop_at_the_reserve(server, http, tmp_path):
    slide = write_tiff_slide(tmp_path / "slide.svs", make_slide_pixels(), variant="svs")
    response = http.post("/v1/slides", content=slide.read_bytes())
    with fill_disk(server, 0):  # While the job's subprocess is still importing its modules.
        job = wait_for_job(http, response)
    assert (job["error_code"], job["files"]) == ("disk_full", [])
    assert job["progress"]["done"] == job["progress"]["total"] > 0
    assert '"error_type": "DiskFullError"' in server.output


@pytest.mark.parametrize("is_form", [False, True])
def test_one_key_leaves_disk_space_for_other_keys(server, http, new_key, is_form):
    first_key, other_key = (make_auth_headers(new_key()["key"]) for _ in range(2))
    resume_event, uploads = threading.Event(), get_mounted_home(server) / "uploads"

    def upload(headers, size_mib, pause=False):
        def iter_body():
            *chunks, end = iter_form("file", 1, size_mib * MIB, '; filename="a"')
            yield from chunks
            if pause:
                resume_event.wait()
            yield end

        headers = headers | (MULTIPART if is_form else {})
        return http.post("/v1/slides", content=iter_body(), headers=headers)

    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(upload, first_key, 24, pause=True)
        try:
            wait_until(lambda: any(p.stat().st_size > 22 * MIB for p in uploads.glob("*/[1u]*")))
            over_quota = upload(first_key, 12)
            assert (over_quota.status_code, over_quota.json()["code"]) == (507, "disk_full")
            accepted = upload(other_key, 12)
            assert accepted.status_code == 202
            http.post(f"{accepted.headers['location']}/cancel").raise_for_status()
            wait_until(lambda: len(list(uploads.iterdir())) == 1)
        finally:
            resume_event.set()
    assert paused.result().status_code == 202
    http.post(f"{paused.result().headers['location']}/cancel").raise_for_status()


def test_slide_zip_stops_at_the_reserve(http):
    job = wait_for_job(http, http.post("/v1/slides", content=make_zip([60 * MIB])))
    assert job["error_code"] == "disk_full"


def test_zip_of_many_entries_is_refused_within_the_memory_cap(http):
    archive = make_zip_of_many_entries(520_000)
    response = http.post("/v1/admin/models", files={"model": archive})
    assert (response.status_code, response.json()["code"]) == (413, "bad_archive")
    assert "10,000 files" in response.json()["detail"]
    assert "500,000 files" in wait_for_job(http, http.post("/v1/slides", content=archive))["error"]
