"""The Review and Watch pages, in Chromium."""

import csv
import itertools
import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    MARKUP,
    confirm_dialog,
    download_file,
    fail_requests,
    go_to,
    press_button,
    sign_in,
)
from tests.support.certified import make_certificate
from tests.support.drift_certificate import SHIFTED_BLUENESS, build_drift_fields
from tests.support.models import make_tile_png
from tests.support.review import build_subgroup_fields, clear_queue, create_key
from tests.support.server import make_auth_headers, wait_until

SETTINGS = "/v1/admin/watch/settings"
_SEEDS = itertools.count()


@pytest.fixture(autouse=True)
def certificate(server, certified):
    """A new certificate, an empty queue, and every image sampled and stored."""
    clear_queue(server.http)
    settings = {"audit_rate": 1, "keep_images_s": 86_400, "largest_group": 64}
    server.http.patch(SETTINGS, json=settings).raise_for_status()
    return activate_certificate(server, certified)


@pytest.fixture
def reviewer_key(server):
    return create_key(server.http, "reviewer")["key"]


def activate_certificate(server, certified, **fields):
    population = str(next(_SEEDS))
    certificate = make_certificate(certified.model.fingerprint, population=population, **fields)
    server.http.post("/v1/admin/certificates", content=certificate.to_json()).raise_for_status()
    server.http.post(f"/v1/admin/certificates/{certificate.id}/activate").raise_for_status()
    return certificate


def predict_tiles(server, references, headers=None, **parameters):
    """Return the ids of one `non-tumor` decision for each reference."""
    return [
        server.http.post(
            "/v1/predict",
            content=make_tile_png(-1, next(_SEEDS)),
            params={"reference": reference, **parameters},
            headers=headers,
        ).json()["id"]
        for reference in references
    ]


def post_label(server, decision_id, label, headers=None):
    body = {"id": decision_id, "label": label}
    server.http.post("/v1/feedback", json=body, headers=headers).raise_for_status()


def get_labels(server, decision_ids):
    return [server.http.get(f"/v1/reviews/{each}").json()["label"] for each in decision_ids]


def wait_for_item(page, reference):
    expect(page.locator(".item-name")).to_have_text(reference)
    expect(page.locator(".answers button").first).to_be_enabled()


def label_item(page, reference, shortcut):
    wait_for_item(page, reference)
    page.keyboard.press(shortcut)


def open_watch(page, server):
    sign_in(page, server.admin_key)
    go_to(page, "Watch")
    return page.get_by_role("region", name="Policy default")


def test_keyboard_labels_suspend_the_policy_and_an_admin_resumes_it(page, server, reviewer_key):
    server.http.patch(SETTINGS, json={"audit_rate": 0, "keep_images_s": 0})
    open_watch(page, server)
    page.get_by_label("Sampled for audit").fill("100")
    page.get_by_label("Keep queued images").fill("1")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Saved.")).to_be_visible()
    references = [f"{MARKUP} {index}" for index in range(8)]
    predict_tiles(server, references)
    go_to(page, "Review")
    wait_for_item(page, references[0])  # Signing out must release this lease.

    press_button(page, "Sign out")
    sign_in(page, reviewer_key)
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Review"])
    for reference in references:
        expect(page.get_by_alt_text("The image to label")).to_be_visible()
        label_item(page, reference, "2")
    expect(page.get_by_text("Nothing waits for a label.")).to_be_visible()

    press_button(page, "Sign out")
    policy = open_watch(page, server)
    expect(policy).to_contain_text("Suspended by the audit")
    expect(page.locator("main svg").first).to_be_visible()
    press_button(policy, "Resume…")
    page.get_by_label("Reason").fill(f"Swapped {MARKUP}")
    with fail_requests(page, "**/resume", "POST"):
        confirm_dialog(page, "Resume")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("cannot be reached")
    confirm_dialog(page, "Try again")
    expect(policy.get_by_text("Active")).to_be_visible()
    history = policy.get_by_role("table", name="Suspensions and resumptions").locator("tbody tr")
    expect(history).to_contain_text([f"Swapped {MARKUP}", "contradict"])


def test_a_double_key_press_labels_one_image_and_is_corrected_after_a_reload(
    page, server, reviewer_key
):
    ids = predict_tiles(server, ["first", "second"])
    sign_in(page, reviewer_key)
    wait_for_item(page, "first")
    # In the page, so that the second press follows the next image at once, however slow the host.
    page.evaluate(
        """() => new Promise((resolve) => {
          const pressKey = () =>
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "1", bubbles: true }));
          const observer = new MutationObserver(() => {
            const name = document.querySelector(".item-name")?.textContent;
            if (name !== "second" || !document.querySelector(".stage img")) return;
            observer.disconnect();
            setTimeout(() => resolve(pressKey()), 250);
          });
          observer.observe(document.body, { childList: true, subtree: true });
          pressKey();
        })"""
    )
    wait_for_item(page, "second")
    assert get_labels(server, ids) == ["non-tumor", None]

    page.reload()
    wait_for_item(page, "second")
    page.keyboard.press("ArrowLeft")
    label_item(page, "first", "2")
    wait_for_item(page, "second")
    expect(page.get_by_role("list", name="Your latest labels")).to_have_text("firsttumor")
    assert get_labels(server, ids) == ["tumor", None]
    press_button(page, "Sign out")
    expect(open_watch(page, server)).to_contain_text("Withdrawn or corrected: 1 label")


def test_image_cannot_be_labelled_until_it_loads(page, server, reviewer_key):
    ids = predict_tiles(server, ["first"])
    with fail_requests(page, "**/image"):
        sign_in(page, reviewer_key)
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        time.sleep(0.6)  # Past the minimum display time of an image.
        page.keyboard.press("1")
        expect(page.locator(".answers button:disabled")).to_have_count(3)
    press_button(page, "Try again")
    label_item(page, "first", "2")
    expect(page.get_by_text("Nothing waits for a label.")).to_be_visible()
    assert get_labels(server, ids) == ["tumor"]


def test_two_reviewers_get_different_images_and_conflicts_are_shown(
    open_page, server, reviewer_key
):
    ids = predict_tiles(server, ["first", "second"])
    pages = {"first": open_page(), "second": open_page()}
    for reference, page in pages.items():
        sign_in(page, reviewer_key)
        wait_for_item(page, reference)
    for decision_id in ids:
        post_label(server, decision_id, "non-tumor")

    for page, button_name in zip(pages.values(), ("Cancel", "Replace their label"), strict=True):
        page.keyboard.press("2")
        expect(page.get_by_role("dialog")).to_contain_text("Their labelnon-tumorYour labeltumor")
        confirm_dialog(page, button_name)
        expect(page.get_by_text("Nothing waits for a label.")).to_be_visible()
    assert get_labels(server, ids) == ["non-tumor", "tumor"]


def test_subgroups_are_selected_from_the_certified_values(page, server, certified, reviewer_key):
    activate_certificate(server, certified, **build_subgroup_fields(site=["north", "south"]))
    [decision_id] = predict_tiles(server, ["first"])
    sign_in(page, reviewer_key)
    site = page.get_by_label("site")
    expect(site.locator("option")).to_have_text(["Choose…", "north", "south", "None of these"])
    label_item(page, "first", "2")
    expect(site).to_be_focused()
    site.select_option("south")
    page.keyboard.press("Enter")
    page.keyboard.press("1")
    expect(page.get_by_text("Nothing waits for a label.")).to_be_visible()
    item = server.http.get(f"/v1/reviews/{decision_id}").json()
    assert (item["label"], item["subgroups"]) == ("non-tumor", {"site": "south"})


def test_skipping_and_the_audit_only_filter(page, server, certificate, reviewer_key):
    predict_tiles(server, ["before"])
    for action in ("suspend", "resume"):
        path = f"/v1/admin/guarantees/{certificate.id}/default/{action}"
        server.http.post(path, json={"note": "A test."}).raise_for_status()
    predict_tiles(server, ["after"])
    sign_in(page, reviewer_key)
    for reference in ("before", "after"):
        expect(page.locator(".item-name")).to_have_text(reference)
        page.keyboard.press("ArrowRight")
    press_button(page, "Go through them again")
    expect(page.locator(".item-name")).to_have_text("before")
    page.get_by_label("Only what the audit waits for").check()
    label_item(page, "after", "1")
    expect(page.get_by_text("Nothing waits for a label.")).to_be_visible()


def test_lowering_image_retention_asks_before_it_deletes(page, server):
    [decision_id] = predict_tiles(server, ["first"])
    stored_count = server.http.get("/v1/admin/watch/images").json()["stored"]
    open_watch(page, server)
    page.get_by_label("Keep queued images").fill("0")
    for button_name, expected_status in (("Cancel", 200), ("Delete and save", 404)):
        press_button(page, "Save settings")
        expect(page.get_by_role("dialog")).to_contain_text(f"Delete {stored_count} stored image")
        confirm_dialog(page, button_name)
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert server.http.get(f"/v1/reviews/{decision_id}/image").status_code == expected_status
    expect(page.get_by_text(f"Saved. Deleted: {stored_count} stored image")).to_be_visible()

    page.get_by_label("Link to your viewer").fill("viewer")
    press_button(page, "Save settings")
    expect(page.get_by_role("alert")).to_contain_text("“Link to your viewer” must have the form")


def test_an_unknown_label_leaves_two_ways_to_the_download(page, server):
    [decision_id] = predict_tiles(server, ["unclear"])
    post_label(server, decision_id, "unknown")
    open_watch(page, server)
    press_button(page, "Download the audited images")
    expect(page.get_by_role("dialog").get_by_role("heading")).to_contain_text("no known label")
    path = download_file(page, "Count as errors and download").path()
    rows = {row["decision"]: row for row in csv.DictReader(path.read_text().splitlines())}
    assert (rows[decision_id]["y_true"], rows[decision_id]["y_pred"]) == ("1", "0")

    expect(page.get_by_role("dialog")).to_have_count(0)
    press_button(page, "Download the audited images")
    page.get_by_role("link", name="Label them in Review").press("Enter")
    press_button(page.get_by_role("list", name="Labelled “Cannot tell”"), "unclear")
    label_item(page, "unclear", "1")
    wait_until(lambda: get_labels(server, [decision_id]) == ["non-tumor"])


def test_watch_counts_ignored_labels_and_an_admin_trusts_the_key(page, server):
    headers = make_auth_headers(create_key(server.http, "client", name=MARKUP)["key"])
    ids = predict_tiles(server, ["first", "second"], headers)
    for decision_id in ids:
        post_label(server, decision_id, "non-tumor", headers)
    policy = open_watch(page, server)
    expect(policy).to_contain_text("Ignored: 2 labels")
    row = page.get_by_role("table", name="Client keys").get_by_role("row").filter(has_text=MARKUP)
    press_button(row, "Trust…")
    confirm_dialog(page, "Trust")
    expect(policy).to_contain_text("From 2 audited samples")
    expect(policy).not_to_contain_text("Ignored")
    press_button(row, "Withdraw labels…")
    confirm_dialog(page, "Withdraw labels")
    expect(policy).to_contain_text("Ignored: 2 labels")
    assert get_labels(server, ids) == [None, None]


def test_watch_shows_paused_monitoring_and_resumes_it(page, server, certified):
    server.http.patch(SETTINGS, json={"largest_group": 1})
    activate_certificate(server, certified)
    predict_tiles(server, [str(index) for index in range(12)], group="slide")
    policy = open_watch(page, server)
    expect(policy.get_by_text("Monitoring paused")).to_be_visible()
    expect(policy).to_contain_text("The policy still answers")
    expect(policy).to_contain_text("A group of 12 images raised the size limit to 11")
    press_button(policy, "Resume monitoring…")
    page.get_by_label("Reason").fill("Groups are smaller now.")
    confirm_dialog(page, "Resume monitoring")
    expect(policy).to_contain_text("Groups are smaller now.")
    expect(policy.get_by_text("Monitoring paused")).to_have_count(0)


def test_try_and_watch_show_a_drifted_key_and_an_admin_resets_it(page, server, certified):
    activate_certificate(server, certified, **build_drift_fields(certified.model))
    files = [("file", make_tile_png(SHIFTED_BLUENESS, next(_SEEDS))) for _ in range(48)]
    server.http.patch(SETTINGS, json={"audit_rate": 0, "keep_images_s": 0})
    server.http.post("/v1/predict/batch", files=files).raise_for_status()
    policy = open_watch(page, server)
    expect(policy.get_by_text("Drifted for 1 key")).to_be_visible()
    go_to(page, "Try")
    expect(page.get_by_role("region", name="The guarantee")).to_contain_text("Drifted. ")
    expect(page.get_by_role("region", name="The guarantee")).not_to_contain_text("at most")
    go_to(page, "Watch")
    press_button(page.get_by_role("table", name="Drift by key"), "Reset…")
    page.get_by_label("Reason").fill("The stainer is repaired.")
    confirm_dialog(page, "Reset")
    expect(page.get_by_text("No drift found")).to_be_visible()
    expect(policy.get_by_text("Shifted").first).to_be_visible()
    expect(page.get_by_role("main")).not_to_contain_text("Drifted")
