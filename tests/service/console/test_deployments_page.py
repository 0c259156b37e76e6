"""The Deployments page, the header's selector, and bound keys."""

from playwright.sync_api import expect

from tests.support.browser import choose_files, confirm_dialog, go_to, press_button, sign_in
from tests.support.certified import make_certificate
from tests.support.models import make_tile_png


def test_an_admin_creates_selects_binds_and_retires_a_deployment(open_page, server, certified):
    certificate = make_certificate(certified.model.fingerprint, population="tiles of the north")
    server.http.post("/v1/admin/certificates", content=certificate.to_json())
    page = open_page()
    sign_in(page, server.admin_key)
    go_to(page, "Deployments")
    selector = page.get_by_role("banner").get_by_label("Deployment")
    expect(selector).to_be_hidden()
    page.get_by_label("Name", exact=True).fill("north")
    page.get_by_label("Certificate", exact=True).select_option(certificate.id)
    press_button(page, "Create deployment")
    confirm_dialog(page, "Create")
    with page.expect_event("load"):
        selector.select_option("north")

    go_to(page, "Try")
    expect(page.get_by_text("tiles of the north")).to_be_visible()
    with page.expect_response("**/v1/predict?*") as response:
        choose_files(page, "Drop images", {"tile.png": make_tile_png(1)})
    assert response.value.json()["deployment"] == "north"

    go_to(page, "Keys")
    page.get_by_label("Name", exact=True).fill("scanner")
    page.get_by_role("main").get_by_label("Deployment").select_option("north")
    press_button(page, "Create key")
    client_page = open_page()
    sign_in(client_page, page.get_by_label("The new key").input_value())
    expect(client_page.get_by_text("Deployment: north")).to_be_visible()
    expect(client_page.get_by_text("tiles of the north")).to_be_visible()

    go_to(page, "Deployments")
    press_button(page, "Retire north")
    expect(page.get_by_role("dialog")).to_contain_text("1 bound key")
    with page.expect_event("load"):
        confirm_dialog(page, "Retire")
    expect(page.get_by_role("table", name="Deployments").get_by_role("rowheader")).to_have_count(1)
    expect(selector).to_be_hidden()
