"""The interactive documentation at /docs, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.service.conftest import sqlite_only
from tests.support.browser import CHROMIUM, launch_chromium
from tests.support.models import make_tile_png

TIMEOUT_MS = 60_000
TILE = {"name": "tile.png", "mimeType": "image/png", "buffer": make_tile_png(1)}

pytestmark = sqlite_only


def open_operation(page, operation_id):
    operation = page.locator(f".opblock[id$='-{operation_id}']")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    return operation


def execute_operation(page, operation):
    with page.expect_response(lambda response: "/v1/" in response.url) as response:
        operation.get_by_role("button", name="Execute").click()
    return response.value.json()


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_page_sends_authorized_predictions_and_no_external_request(server):
    errors, urls = [], []
    with launch_chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        # A request that the content security policy blocks is reported here.
        page.on("console", lambda log: log.type == "error" and errors.append(log.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{server.url}/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill(server.admin_key)
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux .btn-done").click()

        single = open_operation(page, "predict")
        single.locator("input[type=file]").set_input_files(TILE)
        assert execute_operation(page, single)["decision"] == "tumor"
        expect(single.locator(".live-responses-table")).to_contain_text("tumor", timeout=TIMEOUT_MS)

        batch = open_operation(page, "predict_batch")
        file_row = batch.locator("tr[data-property-name=file]")
        file_row.get_by_role("button", name="Add").click()
        file_row.locator("input[type=file]").set_input_files(TILE)
        [result] = execute_operation(page, batch)["results"]
        assert (result["decision"], result["reference"]) == ("tumor", None)
    assert errors == []
    assert f"{server.url}/openapi.json" in urls
    assert [url for url in urls if not url.startswith((f"{server.url}/", "data:"))] == []


def test_only_listed_files_are_served(http):
    assert "default-src 'none'" in http.get("/docs?from=link").headers["content-security-policy"]
    assert http.get("/docs/redoc.standalone.js").status_code == 404
