"""The frame, the shared components, and the Try, Report and Keys pages."""

import re
import shlex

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
from tests.support.images import encode_tiff
from tests.support.models import make_tile_pixels, make_tile_png
from tests.support.server import Server, make_auth_headers

FORMAT_MESSAGE = """async (message) => {
  const { formatMessage } = await import("./console/components/messages.js");
  return formatMessage(message).map((part) => part.textContent ?? part).join("");
}"""


@pytest.fixture
def admin_page(page, server):
    sign_in(page, server.admin_key)
    expect(page.get_by_text("No images yet.")).to_be_visible()
    return page


def test_try_shows_each_decision_and_the_guarantee(page, server):
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("This key is not known.")
    sign_in(page, server.admin_key)
    expect(page.locator(".guarantee")).to_contain_text("at most 5% are missed")
    expect(page.locator(".guarantee")).to_contain_text(MARKUP)

    images = {
        MARKUP: make_tile_png(1),
        "b.tif": encode_tiff(make_tile_pixels(0)),
        "notes.txt": b"text",
    }
    choose_files(page, "Drop images", images)
    tumor, abstained, rejected = (page.locator(".tile").nth(index) for index in range(3))
    expect(tumor).to_contain_text(re.compile(r"tumor.*Confidence.*Threshold0\.85"))
    expect(tumor).to_contain_text(MARKUP)
    expect(abstained).to_contain_text("abstain")
    expect(abstained).not_to_contain_text("Threshold")
    expect(abstained.locator("canvas")).to_be_visible()
    expect(rejected).to_contain_text("Not decided")
    expect(rejected.get_by_role("button", name="Try again")).to_have_count(0)


def test_dropped_directory_skips_files_that_are_not_images(admin_page, tmp_path):
    (tmp_path / "tumor").mkdir()
    for name in ("README.md", "LICENSE", "labels.csv", "tumor/Thumbs.db", "tumor/.DS_Store"):
        (tmp_path / name).write_text("text")
    drop_paths(admin_page, "Drop images", tmp_path)
    expect(admin_page.get_by_role("alert")).to_contain_text("No usable file")

    (tmp_path / "tumor" / "a.png").write_bytes(make_tile_png(1))
    drop_paths(admin_page, "Drop images", tmp_path)
    expect(admin_page.locator(".tile")).to_have_text([re.compile(r"tumor.*a\.png")])
    expect(admin_page.get_by_role("alert")).to_have_count(0)


def test_failed_prediction_is_retried_in_place(admin_page):
    with fail_requests(admin_page, "**/v1/predict*", "POST"):
        choose_files(admin_page, "Drop images", {"a.png": make_tile_png(1)})
        expect(admin_page.locator(".tile")).to_contain_text("cannot be reached")
    press_button(admin_page, "Try again")
    expect(admin_page.locator(".tile .decision")).to_have_text(["tumor"])


def test_failed_sign_in_and_page_load_are_retried_in_place(page, server):
    with fail_requests(page, "**/v1/key"):
        sign_in(page, server.admin_key)
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    press_button(page, "Try again")

    pause_timers(page)  # So that the button retries, and not the next poll.
    with fail_requests(page, "**/v1/admin/keys"):
        go_to(page, "Keys")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    press_button(page, "Try again")
    expect(page.get_by_role("region", name="All keys")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_sign_out_during_upload_needs_confirmation(admin_page):
    with delay_requests(admin_page, "**/v1/predict*"):
        choose_files(admin_page, "Drop images", {"a.png": make_tile_png(1)})
        press_button(admin_page, "Sign out")
        expect(admin_page.get_by_role("dialog")).to_contain_text("An upload is unfinished")
        confirm_dialog(admin_page, "Cancel")
    expect(admin_page.locator(".tile .decision")).to_have_text("tumor")
    press_button(admin_page, "Sign out")
    expect(admin_page.get_by_label("API key")).to_be_visible()


def test_validation_error_names_the_field(admin_page):
    go_to(admin_page, "Keys")
    admin_page.get_by_label("Name").fill("a\x7f")
    press_button(admin_page, "Create key")
    expect(admin_page.get_by_role("alert")).to_have_text(
        "“Name” is empty, too long, or has a character that is not allowed."
    )


def test_messages_use_field_labels_page_names_and_percentages(admin_page):
    expected_by_message = {
        "body.delta: Value error, it must be odd": "“δ, in percent” must be odd.",
        "delta: Input should be less than or equal to 0.5": "“δ, in percent” is too large.",
        "body.not_shown: Field required": "Not shown is required.",
        "body: Input should be a valid dictionary": "The request is not valid.",
        "body.12: JSON decode error": "The request is not valid.",
        "body: Value error, no rate": "The request is not valid: no rate.",
        "policy: '15' must be above 0 and below 1: write it like 0.02 or 2%": (
            "“Further policies” is not valid: '15' must be a percentage between 0% and 100%, "
            "such as 2%."
        ),
        "name it with `group_by`": "Name it with “Group by column”.",
        "`group_by=subdirectory` needs a zip": (
            "The subdirectory option of “Unit of independence” needs a zip."
        ),
        "train it with --seed": "Train it with --seed.",
        "the δ spent in all is 0.01.": "The δ spent in all is 1%.",
        "set `prevalence` or `other`": "Set “Prevalence” or other.",
        "use `demur slide` or /v1/slides": "Use the Slides page.",
        "try fnr<=0.15 at δ = 0.005.": "Try fnr<=15% at δ = 0.5%.",
        "try ppv>=0.9, fnr<=1e-05": "Try ppv>=90%, fnr<=0.001%.",
        "try fnr<=0.15% at δ = 0.5%": "Try fnr<=0.15% at δ = 0.5%.",
        "Line 3: y_true is empty.": "Line 3: y_true is empty.",
    }
    go_to(admin_page, "Calibrate")
    actual = {text: admin_page.evaluate(FORMAT_MESSAGE, text) for text in expected_by_message}
    assert actual == expected_by_message


def test_header_and_report_show_a_suspension(admin_page, open_page, server, certified, new_key):
    certificate_id = certified.certificate.id
    policy_path = f"/v1/admin/guarantees/{certificate_id}/default"
    report = admin_page.frame_locator("iframe").locator("body")
    header = admin_page.locator("#readiness")
    expect(header).to_have_text("Ready on CPU")
    admin_page.clock.install()
    server.http.post(f"{policy_path}/suspend", json={"note": "test"}).raise_for_status()
    try:
        reviewer_page = open_page()
        sign_in(reviewer_page, new_key(role="reviewer")["key"])
        expect(reviewer_page.locator("#readiness")).to_have_text("Suspended: default")
        admin_page.goto(f"{server.url}/#/report/{certificate_id}")
        expect(report).to_contain_text("The policy default is suspended.")
        expect(header).to_have_text("Suspended: default")
    finally:
        server.http.post(f"{policy_path}/resume", json={"note": "test"}).raise_for_status()
    admin_page.clock.fast_forward(10_000)
    expect(report).to_contain_text(re.compile(f"^(?!.*is suspended).*{re.escape(MARKUP)}", re.S))
    expect(header).to_have_text("Ready on CPU")
    filename = download_file(admin_page, "Download").suggested_filename
    assert filename == f"report-{certificate_id[:12]}.html"


def test_key_is_shown_once_and_revoked(admin_page, server):
    page = admin_page
    go_to(page, "Keys")
    page.get_by_label("Name").fill(MARKUP)
    with fail_requests(page, "**/v1/admin/keys", "POST"):
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    press_button(page, "Try again")
    headers = make_auth_headers(page.get_by_label("The new key").input_value())
    assert server.http.get("/v1/key", headers=headers).json()["name"] == MARKUP

    press_button(page, f"Revoke {MARKUP}")
    with fail_requests(page, "**/v1/admin/keys/*", "DELETE"):
        confirm_dialog(page, "Revoke")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("be reached")
    confirm_dialog(page, "Try again")
    expect(page.get_by_role("row", name=MARKUP)).to_contain_text("Revoked")
    assert server.http.get("/v1/key", headers=headers).status_code == 401
    go_to(page, "Try")
    go_to(page, "Keys")
    expect(page.get_by_label("The new key")).to_have_count(0)


class TestWithoutEnvironmentKey:
    @pytest.fixture
    def server(self, tmp_path, certified):
        with Server(tmp_path, admin_key=None, **certified.settings) as running:
            yield running

    def test_last_admin_key_needs_second_confirmation_and_can_be_replaced(self, page, server):
        key = re.search(r"demur_[\w-]{20,}", server.output)[0]
        sign_in(page, key)
        go_to(page, "Keys")
        for label, expected_status in (("Cancel", 200), ("Revoke anyway", 401)):
            press_button(page, "Revoke first admin")
            expect(page.get_by_role("dialog")).to_contain_text("You are signed in with this key")
            confirm_dialog(page, "Revoke")
            expect(page.get_by_role("dialog", name="Revoke the last admin key?")).to_be_visible()
            confirm_dialog(page, label)
            expect(page.get_by_role("dialog")).to_have_count(0)
            assert (
                server.http.get("/v1/key", headers=make_auth_headers(key)).status_code
                == expected_status
            )

        command = page.locator(".sign-in code").first.inner_text()
        _, *arguments = shlex.split(command.replace("DIRECTORY", shlex.quote(str(server.home))))
        del server.environment["DEMUR_HOME"]  # The command alone must find the service's keys.
        sign_in(page, re.search(r"demur_[\w-]{20,}", server.run_command(*arguments).stdout)[0])
        expect(page.get_by_role("region", name="All keys")).to_contain_text("Active")
