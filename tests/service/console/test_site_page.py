"""The Site page, in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.browser import MARKUP, go_to, press_button, sign_in
from tests.support.review import create_key
from tests.support.site_traffic import label_decisions, send_tiles


def test_admin_certifies_a_site_step_by_step(server, page):
    key = create_key(server.http, "client", name="North lab")
    sign_in(page, server.admin_key)
    page.goto(f"{server.url}/#/site/{key['id']}")  # The link beside a drifted key.
    expect(page.get_by_label("Traffic")).to_have_value(key["id"])
    page.get_by_label("Population").fill(MARKUP)
    for bound in page.get_by_label(re.compile("at most, in percent")).all():
        bound.fill("10")
    page.get_by_label("Unit of independence").select_option("image")
    page.get_by_label("Sample size").fill("400")
    page.get_by_label(re.compile("Store the pixels .* for 30 days")).check()
    press_button(page, "Start sampling")
    sample = page.get_by_role("region", name=MARKUP)
    expect(sample).to_contain_text("Sampled 0 of 400 images")

    decisions = send_tiles(server, key["key"], range(400))
    press_button(sample, "Score the sample")
    expect(sample).to_contain_text("320 labels to go")
    queue = server.http.get("/v1/reviews", params={"limit": 1000}).json()["cases"]
    queued_ids = {case["id"] for case in queue}
    press_button(sample, "Open the review queue")
    expect(page.get_by_role("region", name="Queue")).to_contain_text("Priority320")
    label_decisions(server, [decision for decision in decisions if decision.id in queued_ids])

    go_to(page, "Site")
    press_button(sample, "Calibrate")
    expect(sample).to_contain_text("at most 10% are missed")
    expect(sample.get_by_label("Deployment")).to_have_value("north-lab")
    press_button(sample, "Activate")
    expect(sample).to_contain_text("Certified here")
    [decision] = send_tiles(server, key["key"], [1001])
    assert (decision.deployment, decision.guarantee.population) == ("north-lab", MARKUP)
