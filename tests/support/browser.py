"""The system's Chromium, and the steps that tests take in a service's console."""

import shutil
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect, sync_playwright

# The headless shell has no browser interface, which costs more CPU time than the pages do.
_EXECUTABLE_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser")
CHROMIUM = next(filter(None, map(shutil.which, _EXECUTABLE_NAMES)), None)
MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def launch_chromium():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM) as browser,
    ):
        yield browser


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def go_to(page, name):
    link = page.get_by_role("navigation").get_by_role("link", name=name)
    link.press("Enter")
    expect(link).to_have_attribute("aria-current", "page")


def press_button(scope, name):
    """Press the button with exactly this name within a page or a locator."""
    scope.get_by_role("button", name=name, exact=True).press("Enter")


def confirm_dialog(page, label):
    press_button(page.get_by_role("dialog"), label)


def choose_files(page, prompt, content_by_name):
    files = [
        {"name": name, "mimeType": "application/octet-stream", "buffer": content}
        for name, content in content_by_name.items()
    ]
    page.get_by_label(prompt).set_input_files(files)


def drop_paths(page, prompt, *paths):
    """Drag files or directories from the disk onto the drop zone with this prompt."""
    zone = page.locator(".drop", has_text=prompt)
    zone.scroll_into_view_if_needed()
    box = zone.bounding_box()
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    event = {"x": box["x"] + 20, "y": box["y"] + 20, "data": data}
    session = page.context.new_cdp_session(page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", event | {"type": event_type})


def pause_timers(page):
    """Timers that the page sets from now on fire only through `page.clock.run_for`."""
    page.clock.pause_at(datetime.now(UTC) + timedelta(hours=1))


def download_file(page, button_name):
    """Press a button, and return the download that it starts."""
    with page.expect_download() as download:
        press_button(page, button_name)
    return download.value


@contextmanager
def fail_requests(page, url_pattern, method="GET"):
    """Make matching requests fail as they do when the network is down."""

    def handle_route(route):
        return route.abort() if route.request.method == method else route.fallback()

    page.route(url_pattern, handle_route)
    yield
    page.unroute(url_pattern, handle_route)


@contextmanager
def delay_requests(page, url_pattern, method="POST"):
    """Hold matching requests in the browser until the block ends."""
    routes, is_delaying = [], True

    def handle_route(route):
        if is_delaying and route.request.method == method:
            routes.append(route)
        else:
            route.fallback()

    page.route(url_pattern, handle_route)
    yield
    is_delaying = False
    for route in routes:
        route.fallback()
