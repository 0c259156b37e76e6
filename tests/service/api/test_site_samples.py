"""Site samples in a running service, through its routes and `demur site`."""

import json
from contextlib import closing

import pytest

from demur_service.settings import Settings
from demur_service.storage.database import Database
from demur_service.storage.schema import review_images
from tests.demur.cli_runner import run_demur
from tests.support.review import create_key
from tests.support.server import Server, wait_until
from tests.support.site_traffic import SITE_SAMPLES, label_decisions, send_tiles

SETTINGS = "/v1/admin/watch/settings"
DESIGN = {"target": ["fnr<=0.5"], "unit": "image", "units": 400, "population": "North"}


@pytest.fixture(scope="module")
def database_url(postgres):
    """The console's test takes the same steps on SQLite."""
    return postgres.create_schema_url()


@pytest.fixture(scope="module")
def server(tmp_path_factory, certified, database_url):
    directory = tmp_path_factory.mktemp("site")
    with Server(directory, database_url=database_url, **certified.settings) as running:
        yield running


@pytest.fixture
def key(server):
    settings = {"keep_images_s": 3600, "audit_rate": 0, "group_window_s": 3600}
    server.http.patch(SETTINGS, json=settings).raise_for_status()
    return create_key(server.http, "client")


def start_sample(server, key, **fields):
    body = DESIGN | {"key": key["id"], "store_images": True} | fields
    return server.http.post(SITE_SAMPLES, json=body)


def get_state(server, sample_id):
    return server.http.get(f"{SITE_SAMPLES}/{sample_id}").raise_for_status().json()


def count_stored_inputs(server):
    settings = Settings(home=server.home, database_url=server.environment["DEMUR_DATABASE_URL"])
    with closing(Database.open(settings)) as database, database.read() as connection:
        ids = connection.scalars(review_images.select())
        return sum(image_id.endswith(".input") for image_id in ids)


def test_command_leads_from_traffic_to_bound_deployment(server, key):
    def run_site(*arguments):
        return run_demur("site", *arguments, "--url", server.url, DEMUR_KEY=server.admin_key)

    other_key = create_key(server.http, "client")
    [earlier] = send_tiles(server, key["key"], [1001])
    design = ["--target", "ppv>=0.9", "--unit", "image", "--units", 400, "--population", "North"]
    started = run_site("start", "--key-id", key["id"], *design, "--store-images", "--json")
    sample_id = json.loads(started.stdout)["id"]
    send_tiles(server, other_key["key"], range(2000, 2010))
    decisions = send_tiles(server, key["key"], range(399))
    send_tiles(server, key["key"], range(5))
    assert "Sampled images: 399 of 400" in run_site("status", sample_id).stdout
    assert "409 wrong_status" in run_site("score", sample_id).stderr
    decisions += send_tiles(server, key["key"], range(399, 410))[:1]
    assert count_stored_inputs(server) == 400

    required_count = json.loads(run_site("score", sample_id, "--json").stdout)["labels"]["required"]
    queue = server.http.get("/v1/reviews", params={"limit": 1000}).json()["cases"]
    queued_ids = {case["id"] for case in queue}
    required = [decision for decision in decisions if decision.id in queued_ids]
    assert 130 < len(required) == required_count < 190
    assert {decision.decision for decision in required} == {"tumor"}
    assert earlier.id not in queued_ids
    assert all(case["image_url"] for case in queue)
    label_decisions(server, required[1:])
    lease = server.http.post("/v1/reviews/lease", json={}).json()
    assert (lease["case"]["id"], lease["priority"]) == (required[0].id, 1)
    assert "Remaining: 1." in run_site("calibrate", sample_id).stderr
    label_decisions(server, required[:1])

    certificate = json.loads(run_site("calibrate", sample_id, "--json").stdout)
    assert (certificate["data"]["cases"], certificate["data"]["positives"]) == (320, None)
    assert certificate["ood_check"]["image_count"] == 80
    assert server.http.get(f"/v1/admin/certificates/{certificate['id']}/report").is_success
    assert "deployment_in_use" in run_site("activate", sample_id, "--deployment", "default").stderr
    assert "activated" in run_site("activate", sample_id, "--deployment", "north").stdout
    [served] = send_tiles(server, key["key"], [3001])
    [unchanged] = send_tiles(server, other_key["key"], [3001])
    assert (served.deployment, served.guarantee.certificate) == ("north", certificate["id"])
    assert served.guarantee.bounds["ppv"].at_least == 0.9
    assert unchanged.guarantee.certificate == earlier.guarantee.certificate
    wait_until(lambda: count_stored_inputs(server) == 0, description="the erasure of the inputs")


def test_groups_are_sampled_whole_and_only_if_they_begin_after_the_start(server, key):
    send_tiles(server, key["key"], [0], group="earlier")
    sample_id = start_sample(server, key, unit="patient", units=15).json()["id"]
    send_tiles(server, key["key"], [1], group="earlier")
    send_tiles(server, key["key"], [2])
    for index in range(17):
        send_tiles(server, key["key"], [10 + index], group=f"patient {index}")
    send_tiles(server, key["key"], [30, 31], group="patient 0")
    state = get_state(server, sample_id)
    assert (state["status"], state["sampled_units"], state["sampled_images"]) == (
        "sampling",
        15,
        17,
    )
    assert state["closes_at"]
    assert start_sample(server, key).json()["code"] == "already_sampling"
    assert server.http.delete(f"{SITE_SAMPLES}/{sample_id}").json()["status"] == "cancelled"


def test_rate_takes_a_fraction_and_grouped_images_fail_a_sample_by_image(server, key):
    sample_id = start_sample(server, key, rate=0.5).json()["id"]
    send_tiles(server, key["key"], range(100), group="one patient")
    state = get_state(server, sample_id)
    assert 20 < state["sampled_units"] < 80
    assert (state["status"], "not independent" in state["problem"]) == ("failed", True)


def test_sample_needs_consent_and_retention(server, key):
    assert start_sample(server, key, store_images=False).status_code == 422
    assert start_sample(server, key, units=399).json()["code"] == "sample_too_small"
    assert start_sample(server, {"id": "none"}).json()["code"] == "unknown_key"
    sample_id = start_sample(server, key).json()["id"]
    server.http.patch(SETTINGS, json={"keep_images_s": 0}).raise_for_status()
    assert get_state(server, sample_id)["status"] == "failed"
    assert start_sample(server, key).json()["code"] == "images_not_stored"
