import io
import re
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    MARKUP,
    choose_files,
    confirm_dialog,
    fail_requests,
    go_to,
    press_button,
    sign_in,
)
from tests.support.certified import make_certificate
from tests.support.models import LABELS, make_tile_png
from tests.support.score_tables import make_score_csv

DROP_PROMPT = "Drop a score table"
UNIT_LABEL = "Unit of independence"


@pytest.fixture
def page(page, server):
    sign_in(page, server.admin_key)
    go_to(page, "Calibrate")
    expect(page.locator(".target")).to_have_count(2)
    return page


def fill_bounds(page, percent):
    for bound in page.get_by_label("at most, in percent").all():
        bound.fill(percent)


def get_targets(page):
    return {
        row.get_by_label("Metric").input_value(): row.get_by_role("spinbutton").input_value()
        for row in page.locator(".target").all()
    }


def run_calibration(page):
    """Press Calibrate, and return the locator of the new job."""
    jobs = page.get_by_role("region", name="Jobs").get_by_role("listitem")
    job_count = jobs.count()
    press_button(page, "Calibrate")
    expect(jobs).to_have_count(job_count + 1)
    return jobs.first


def test_explore_calibrate_read_activate_and_roll_back(page, server, certified):
    def get_served_id():
        return server.http.get("/readyz").json()["certificate"]

    choose_files(
        page, DROP_PROMPT, {"scores.csv": make_score_csv(4000, certified.model.fingerprint)}
    )
    page.get_by_label(UNIT_LABEL).select_option("image")
    fill_bounds(page, "6")
    page.get_by_label("Population").fill(f"Ours {MARKUP}")
    press_button(page, "Explore trade-offs")
    requested_row = page.get_by_role("row").filter(has_text="As you asked")
    expect(requested_row).to_be_visible()
    expect(page.get_by_label(UNIT_LABEL)).to_be_disabled()

    page.get_by_label("Metric").first.select_option("ppv")
    press_button(page, "Add a target")
    page.get_by_label("Metric").last.select_option("npv")
    requested_row.get_by_role("button").press("Enter")
    expect(page.get_by_text("The targets above are set")).to_be_visible()
    assert get_targets(page) == {"fnr": "6", "fpr": "6"}
    fill_bounds(page, "6.0")
    expect(page.get_by_text("The targets above are set")).to_have_count(0)
    expect(run_calibration(page)).to_contain_text("Certified")

    page.get_by_role("link", name="Compare").first.press("Enter")
    comparison = page.get_by_role("table", name="Comparison")
    expect(comparison).to_contain_text(re.compile("at most 6% are missed.*at most 5% are missed"))
    expect(comparison).to_contain_text("0.5%, over 1 attempt")
    page.get_by_role("link", name="Read its report").press("Enter")
    report = page.frame_locator("iframe")
    expect(report.locator("body")).to_contain_text(f"Ours {MARKUP}")
    expect(report.locator("svg, img").first).to_be_visible()

    page.get_by_role("link", name="Back to Calibrate").press("Enter")
    press_button(page, "Activate the candidate")
    confirm_dialog(page, "Activate")
    expect(page.get_by_text("is now served")).to_be_visible()
    new_certificate = server.http.get(f"/v1/admin/certificates/{get_served_id()}").json()
    assert 2800 < new_certificate["data"]["cases"] < 3200  # Without the pilot.
    press_button(page, "Roll back")
    confirm_dialog(page, "Roll back")
    expect(page.get_by_text("is now served")).to_contain_text(certified.certificate.id[:8])
    assert get_served_id() == certified.certificate.id


def test_own_headings_are_mapped_for_exploration_and_calibration(page, server):
    rows = [
        f"{'cancer' if index % 2 else 'benign'};{abs(index % 2 - index / 9001)}"
        for index in range(1200)
    ]
    choose_files(page, DROP_PROMPT, {"r.csv": "\n".join(["truth;.pred_cancer", *rows]).encode()})
    page.get_by_label(UNIT_LABEL).select_option("image")
    fill_bounds(page, "6")
    press_button(page, "Explore trade-offs")
    expect(page.get_by_role("alert")).to_contain_text("“Probability column” set to “.pred_cancer”")

    page.get_by_text("My table has other headings").click()
    page.get_by_label("True label column").fill("truth")
    page.get_by_label("Probability column").fill(".pred_cancer")
    page.get_by_label("Class names").fill("benign, cancer")
    press_button(page, "Explore trade-offs")
    expect(page.get_by_role("row").filter(has_text="As you asked")).to_be_visible()
    expect(run_calibration(page)).to_contain_text("Certified")
    job = server.http.get("/v1/admin/calibrations").json()["calibrations"][0]
    certificate = server.http.get(f"/v1/admin/certificates/{job['certificate']}").json()
    assert certificate["labels"] == ["benign", "cancer"]
    assert 800 < certificate["data"]["cases"] < 1000  # Without the pilot.


def test_unit_of_independence_is_required_for_each_file(page):
    unit = page.get_by_label(UNIT_LABEL)
    choose_files(page, DROP_PROMPT, {"first.csv": make_score_csv(10)})
    unit.select_option("image")
    choose_files(page, DROP_PROMPT, {"second.csv": make_score_csv(10, seed=1)})
    fill_bounds(page, "5")
    press_button(page, "Calibrate")
    expect(unit).to_be_focused()
    assert unit.evaluate("select => select.validity.valueMissing")


def test_refusal_by_group_gives_targets_in_percent(page, server):
    header, *rows = make_score_csv(400, seed=2).decode().splitlines()
    lines = [f"{header},donor", *(f"{row},d{index // 2}" for index, row in enumerate(rows))]
    choose_files(page, DROP_PROMPT, {"scores.csv": "\n".join(lines).encode()})
    page.get_by_label(UNIT_LABEL).select_option("column")
    page.get_by_label("Group by column").fill("donor")
    fill_bounds(page, "0.5")
    job = run_calibration(page)
    expect(job).to_contain_text("Not certifiable")
    expect(job).to_contain_text("200 donors")

    error = server.http.get("/v1/admin/calibrations").json()["calibrations"][0]["error"]
    number, percent_sign = re.search(r"Certifiable from.*fnr<=([\d.]+)(%?)", error).groups()
    expected_percent = float(number) * (1 if percent_sign else 100)
    title = server.http.get("/v1/promise").json()["titles"]["fnr"]
    expect(job).to_contain_text(f"“{title}” at most 0.5%")
    expect(job).to_contain_text(f"“{title}” at most {expected_percent:g}%")
    expect(job).to_contain_text("δ = 0.5%")
    expect(job).not_to_contain_text(re.compile("<=|demur plan"))


def test_error_in_zip_names_the_file(page):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr(f"{LABELS[0]}/p1/a.png", make_tile_png(-1))
        writer.writestr(f"{LABELS[1]}/p2/b.png", make_tile_png(1))
        writer.writestr(f"{LABELS[1]}/ungrouped.png", make_tile_png(1, 1))
    choose_files(page, DROP_PROMPT, {"images.zip": archive.getvalue()})
    page.get_by_label(UNIT_LABEL).select_option("subdirectory")
    fill_bounds(page, "5")
    job = run_calibration(page)
    expect(job).to_contain_text("Failed")
    assert f"{LABELS[1]}/ungrouped.png" in job.inner_text()


def test_invalid_option_names_the_field(page):
    choose_files(page, DROP_PROMPT, {"scores.csv": make_score_csv(10)})
    page.get_by_label(UNIT_LABEL).select_option("image")
    fill_bounds(page, "5")
    page.get_by_text("More options").click()
    page.get_by_label("Further policies").fill("\n".join(f"p{n}: fnr<=5%" for n in range(33)))
    press_button(page, "Calibrate")
    expect(page.get_by_role("alert")).to_have_text("“Further policies” must have at most 32 items.")


def test_failed_import_is_retried_in_place(page, certified):
    certificate = make_certificate(certified.model.fingerprint, threshold=0.8)
    page.get_by_text("Add a certificate or a model").click()
    with fail_requests(page, "**/v1/admin/certificates", "POST"):
        choose_files(page, "Drop a certificate", {"c.json": certificate.to_json().encode()})
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    press_button(page, "Try again")
    expect(page.get_by_text("is registered")).to_contain_text(certificate.id[:12])
