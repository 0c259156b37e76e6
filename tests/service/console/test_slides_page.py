import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    MARKUP,
    choose_files,
    confirm_dialog,
    delay_requests,
    download_file,
    drop_paths,
    fail_requests,
    go_to,
    pause_timers,
    press_button,
    sign_in,
)
from tests.support.server import make_auth_headers, wait_until
from tests.support.slides import make_slide_pixels, write_tiff_slide

UPLOAD_URL = re.compile(r"/v1/slides(\?|$)")
OVERLAY_ALT = "Its tiles, tinted"
GET_REQUEST_COUNT = "async () => (await import('./console/api.js')).session.requestCount"


@pytest.fixture(scope="module")
def slide_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "a.svs"
    return write_tiff_slide(path, make_slide_pixels(), variant="svs").read_bytes()


@pytest.fixture(scope="module")
def finished_job(server, slide_bytes):
    response = server.http.post("/v1/slides", content=slide_bytes, params={"reference": MARKUP})
    return wait_until_succeeded(server, response.json()["id"])


def wait_until_succeeded(server, job_id):
    def get_finished_job():
        job = server.http.get(f"/v1/slides/{job_id}").json()
        assert job["status"] != "failed", job["error"]
        return job["status"] == "succeeded" and job

    return wait_until(get_finished_job)


def find_jobs(server, reference):
    jobs = server.http.get("/v1/slides").json()["slides"]
    return [job for job in jobs if job["reference"] == reference]


def open_job(page, server, job, key=None):
    page.goto(f"{server.url}/#/slides/{job['id']}")
    sign_in(page, key or server.admin_key)


def upload_slide(page, reference, content):
    page.get_by_label("Reference").fill(reference)
    choose_files(page, "Drop a slide", {f"{reference}.svs": content})


def test_slide_shows_overlay_unscored_area_and_named_downloads(page, server, finished_job):
    open_job(page, server, finished_job)
    overlay = page.get_by_alt_text(OVERLAY_ALT)
    expect(overlay).to_be_visible()
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    page.get_by_label("Show the decisions").press("Space")
    expect(overlay).to_be_hidden()

    expect(page.get_by_text("Untinted parts were not scored")).to_be_visible()
    area = finished_job["summary"]["area_mm2"]
    shown = page.locator("dt:text-is('Not scored') + dd").inner_text()
    expected_percent = 100 * area["not_scored"] / area["total"]
    assert float(shown.partition("%")[0]) == pytest.approx(expected_percent, abs=0.05)
    expect(page.get_by_text("Estimated tissue not scored")).to_be_visible()

    download = download_file(page, "tiles.csv")
    assert download.suggested_filename == f"slide-{finished_job['id']}-tiles.csv"
    expected = server.http.get(f"/v1/slides/{finished_job['id']}/files/tiles.csv").content
    assert download.path().read_bytes() == expected


def test_failed_overlay_is_retried_in_place(page, server, finished_job):
    with fail_requests(page, "**/overlay.png"):
        open_job(page, server, finished_job)
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    press_button(page, "Try again")
    expect(page.get_by_alt_text(OVERLAY_ALT)).to_be_visible()


def test_overlay_loads_after_rate_limit_error(page, server, finished_job, new_key):
    key = new_key(role="admin", rate_per_minute=60)["key"]

    def exhaust_rate_limit(route):
        while (response := route.fetch()).status != 429:
            assert response.ok
        route.fulfill(response=response)

    page.route("**/overlay.png", exhaust_rate_limit, times=1)
    with page.expect_response(lambda sent: sent.status == 429 and "overlay.png" in sent.url):
        open_job(page, server, finished_job, key)
    expect(page.get_by_alt_text(OVERLAY_ALT)).to_be_visible()


def test_polling_uses_a_quarter_of_the_rate_limit(page, server, finished_job, new_key):
    running_job = finished_job | {"status": "running", "summary": None, "files": []}
    page.route(UPLOAD_URL, lambda route: route.fulfill(json={"slides": [running_job]}))
    pause_timers(page)
    open_job(page, server, running_job, new_key(rate_per_minute=60)["key"])
    expect(page.get_by_text("Running")).to_be_visible()
    initial_count = page.evaluate(GET_REQUEST_COUNT)
    # Two requests in 8 s are 15 a minute.
    page.clock.run_for(7_900)
    assert page.evaluate(GET_REQUEST_COUNT) == initial_count
    page.clock.run_for(200)
    assert page.evaluate(GET_REQUEST_COUNT) == initial_count + 2


def test_uploads_survive_second_drop_and_reload_and_late_stop_keeps_results(
    page, server, slide_bytes
):
    sign_in(page, server.admin_key)
    go_to(page, "Slides")
    with delay_requests(page, UPLOAD_URL):
        upload_slide(page, "first", slide_bytes)
        upload_slide(page, "second", slide_bytes)
        expect(page.get_by_role("group", name="Uploads")).to_contain_text(
            re.compile(r"first\.svs.*Uploading.*second\.svs.*Waiting")
        )
        with page.expect_event("dialog") as prompt:
            page.evaluate("setTimeout(() => location.reload())")
        assert prompt.value.type == "beforeunload"
        prompt.value.dismiss()
    expect(page.get_by_role("heading", name="second")).to_be_visible()
    [first_job], [second_job] = find_jobs(server, "first"), find_jobs(server, "second")

    press_button(page, "Stop the job…")
    server.http.post(f"/v1/slides/{first_job['id']}/cancel").raise_for_status()
    expected_files = wait_until_succeeded(server, second_job["id"])["files"]
    confirm_dialog(page, "Stop the job")
    expect(page.get_by_text("had already finished")).to_be_visible()
    expect(page.get_by_alt_text(OVERLAY_ALT)).to_be_visible()
    assert find_jobs(server, "second")[0]["files"] == expected_files != []

    press_button(page, "Delete its files…")
    confirm_dialog(page, "Delete its files")
    expect(page.get_by_text("Its files are gone.")).to_be_visible()


def test_upload_retried_after_lost_response_starts_one_job(page, server, slide_bytes):
    def lose_response(route):
        headers = make_auth_headers(server.admin_key) | {
            "Idempotency-Key": route.request.headers["idempotency-key"]
        }
        server.http.post(route.request.url, content=slide_bytes, headers=headers).raise_for_status()
        route.abort()

    sign_in(page, server.admin_key)
    go_to(page, "Slides")
    page.route(re.compile("reference=retried"), lose_response, times=1)
    upload_slide(page, "retried", slide_bytes)
    press_button(page, "Try again")
    press_button(page.get_by_role("region").filter(has_text="retried"), "Stop the job…")
    confirm_dialog(page, "Stop the job")
    expect(page.get_by_role("listitem").filter(has_text="retried")).to_contain_text("Cancelled")
    assert [job["error_code"] for job in find_jobs(server, "retried")] == ["cancelled"]


def test_several_files_in_one_drop_are_rejected(page, server, tmp_path):
    for name in ("a.dcm", "b.dcm"):
        (tmp_path / name).write_bytes(b"data")
    sign_in(page, server.admin_key)
    go_to(page, "Slides")
    drop_paths(page, "Drop a slide", *tmp_path.iterdir())
    expect(page.get_by_role("alert")).to_contain_text("That is 2 files; the limit is 1")


def test_selecting_older_slide_scrolls_it_into_view(page, server, finished_job, slide_bytes):
    newer_job = server.http.post("/v1/slides", content=slide_bytes).json()
    server.http.post(f"/v1/slides/{newer_job['id']}/cancel").raise_for_status()
    page.set_viewport_size({"width": 1280, "height": 300})
    open_job(page, server, newer_job)
    link = page.get_by_role("link", name=MARKUP)
    link.scroll_into_view_if_needed()
    expect(page.get_by_role("region", name="The slide")).not_to_be_in_viewport()
    link.click()
    expect(page.get_by_alt_text(OVERLAY_ALT)).to_be_visible()
    expect(page.get_by_role("heading", name=MARKUP)).to_be_in_viewport()
