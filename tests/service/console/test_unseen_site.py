"""A provisional certificate, from the Calibrate form to the service's responses."""

import io

import pydicom
from playwright.sync_api import expect
from pydicom.uid import generate_uid

from tests.support.browser import choose_files, confirm_dialog, go_to, press_button, sign_in
from tests.support.images import encode_dicom, make_dicom_dataset
from tests.support.models import make_tile_pixels
from tests.support.score_tables import make_score_csv
from tests.support.server import wait_until

NOTICE = "3 calibration sites. The probability of a false bound there is at most 25.5%."
BADGE = "Provisional: false with probability up to 25.5%"


def test_provisional_certificate_is_marked_from_form_to_response(page, server, certified):
    header, *rows = make_score_csv(3000, certified.model.fingerprint, seed=7).decode().splitlines()
    lines = [f"{header},hospital", *(f"{row},h{index % 3}" for index, row in enumerate(rows))]
    sign_in(page, server.admin_key)
    go_to(page, "Calibrate")
    expect(page.locator(".target")).to_have_count(2)
    choose_files(page, "Drop a score table", {"scores.csv": "\n".join(lines).encode()})
    page.get_by_label("Unit of independence").select_option("image")
    for bound in page.get_by_label("at most, in percent").all():
        bound.fill("6")
    page.get_by_text("More options").click()
    page.get_by_label("Site column").fill("hospital")
    press_button(page, "Calibrate")
    expect(page.get_by_text("cannot cover fpr<=6% and fnr<=6%")).to_be_visible()

    page.get_by_label("Metric").last.select_option("miss")
    press_button(page, "Calibrate")
    expect(page.get_by_text("Follow it under Jobs")).to_be_visible()
    [job, *_] = server.http.get("/v1/admin/calibrations").json()["calibrations"]
    wait_until(
        lambda: server.http.get(f"/v1/admin/calibrations/{job['id']}").json()["certificate"],
        description="the certificate",
        timeout_s=180,
    )
    expect(page.get_by_role("table", name="Certificates")).to_contain_text(BADGE)
    page.get_by_role("link", name="Compare").first.press("Enter")
    expect(page.get_by_role("table", name="Comparison")).to_contain_text(BADGE)
    press_button(page, "Activate the candidate")
    expect(page.get_by_role("dialog")).to_contain_text(NOTICE)
    confirm_dialog(page, "Activate")
    try:
        expect(page.get_by_text("is now served")).to_be_visible()
        uids = {"StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
        image = encode_dicom(make_dicom_dataset(make_tile_pixels(1, 0), **uids))
        guarantee = server.http.post("/v1/predict", content=image).json()["guarantee"]
        assert (guarantee["delta"], guarantee["provisional"]["site_count"]) == (0.255, 3)
        headers = {"Accept": "application/dicom"}
        response = server.http.post("/v1/predict", content=image, headers=headers)
        report = pydicom.dcmread(io.BytesIO(response.raise_for_status().content))
        values = [str(element.value) for element in report.iterall() if element.VR != "SQ"]
        assert {"provisional", "0.255"} <= set(values)
        assert any(NOTICE in value for value in values)
    finally:
        server.http.post(f"/v1/admin/certificates/{certified.certificate.id}/activate")
