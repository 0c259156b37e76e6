"""Chromium on the console of a real service. The tests of one module share the service."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, MARKUP, launch_chromium
from tests.support.certified import make_certified_model
from tests.support.server import Server
from tests.support.slides import SPACING_UM_PX

TIMEOUT_MS = 60_000

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="session")
def certified(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certified")
    return make_certified_model(directory, spacing_um_px=SPACING_UM_PX, population=MARKUP)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with launch_chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def server(tmp_path_factory, certified):
    with Server(tmp_path_factory.mktemp("server"), **certified.settings) as running:
        yield running


@pytest.fixture
def open_page(browser, server):
    """Open the sign-in page in a new browser context.

    The test fails on a script error, a violation of the content security policy, a request to
    another origin, or `MARKUP` rendered as an element.
    """
    pages, errors = [], []
    own_prefixes = (server.url, f"blob:{server.url}", "data:")

    def open_page():
        page = browser.new_page()
        pages.append(page)
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda log: "Security Policy" in log.text and errors.append(log.text))
        page.on("request", lambda sent: sent.url.startswith(own_prefixes) or errors.append(sent))
        page.goto(server.url)
        return page

    yield open_page
    markup_count = sum(page.locator("img[src=x]").count() for page in pages if not page.is_closed())
    for page in pages:
        page.context.close()
    assert (errors, markup_count) == ([], 0)


@pytest.fixture
def page(open_page):
    return open_page()
