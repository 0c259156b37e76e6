"""Labels, trust and leases, on two workers with SQLite and with PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest

import demur
from demur_service.schemas.reviews import LeaseRequest
from demur_service.storage import review_leases
from demur_service.storage.schema import reviews
from tests.support.review import build_subgroup_fields, clear_queue, create_key
from tests.support.server import make_auth_headers

LABEL_SOURCES = "/v1/admin/watch/label-sources"


def get_label_counts(driver, key):
    sources = driver.http.get(LABEL_SOURCES).json()["sources"]
    [source] = [source for source in sources if source["key"] == key["id"]]
    return source["counted_labels"], source["ignored_labels"]


def set_trust(driver, key, trusted):
    driver.http.put(f"{LABEL_SOURCES}/{key['id']}", json={"trusted": trusted}).raise_for_status()


def post_label(driver, decision, label, headers=None, **fields):
    body = {"id": decision["id"], "label": label, **fields}
    return driver.http.post("/v1/feedback", json=body, headers=headers)


def post_concurrently(driver, path, bodies, headers):
    """Each request has its own connection, so that both workers get some."""

    def post(body):
        return httpx.post(driver.server.url + path, json=body, headers=headers, trust_env=False)

    with ThreadPoolExecutor(len(bodies)) as executor:
        return list(executor.map(post, bodies))


def lease_case_id(driver, **body):
    case = driver.http.post("/v1/reviews/lease", json=body).raise_for_status().json()["case"]
    return case and case["id"]


def test_untrusted_client_labels_are_ignored_until_the_key_is_trusted(driver):
    key = create_key(driver.http, "client")
    headers = make_auth_headers(key["key"])
    decisions = driver.predict_tiles(-1, 12, headers=headers)
    responses = [post_label(driver, decision, "tumor", headers).json() for decision in decisions]
    assert [response["ignored"] for response in responses] == [True] * 12
    assert (driver.get_status()["status"], driver.get_status()["units"]) == ("active", 0)
    assert len(driver.list_queued(decisions)) == 12
    assert get_label_counts(driver, key) == (0, 12)

    set_trust(driver, key, True)
    driver.wait_until_suspended()
    assert driver.list_queued(decisions) == []
    assert get_label_counts(driver, key) == (12, 0)

    set_trust(driver, key, False)
    assert driver.get_status()["status"] == "suspended"


def test_withdrawing_trust_requeues_cases_and_replays_the_monitor(driver):
    key = create_key(driver.http, "client")
    headers = make_auth_headers(key["key"])
    set_trust(driver, key, True)
    decisions = driver.predict_tiles(-1, 3, headers=headers)
    driver.send_labels(decisions[:1], "non-tumor")
    assert not post_label(driver, decisions[0], "tumor", headers).json()["ignored"]
    driver.send_labels(decisions[1:], "tumor", headers)
    trusted_status = driver.get_status()
    assert (trusted_status["units"], trusted_status["targets"][0]["trials"]) == (3, 2)

    set_trust(driver, key, False)
    assert (driver.get_status()["units"], driver.get_status()["evidence"]) == (1, 1)
    assert [case["id"] for case in driver.list_queued(decisions)] == [
        d["id"] for d in decisions[1:]
    ]
    assert get_label_counts(driver, key) == (0, 2)

    set_trust(driver, key, True)
    assert driver.get_status()["evidence"] == trusted_status["evidence"] > 1


def test_only_an_admin_can_trust_and_only_a_client_key(driver):
    client, reviewer = (create_key(driver.http, role) for role in ("client", "reviewer"))
    path, body = f"{LABEL_SOURCES}/{client['id']}", {"trusted": True}
    for key in (client, reviewer):
        assert (
            driver.http.put(path, json=body, headers=make_auth_headers(key["key"])).status_code
            == 403
        )
    assert driver.http.put(f"{LABEL_SOURCES}/{reviewer['id']}", json=body).status_code == 404
    for path in ("labelled", "unknown", "some-id"):
        response = driver.http.get(f"/v1/reviews/{path}", headers=make_auth_headers(client["key"]))
        assert response.json()["code"] == "reviewer_only"


def test_concurrent_sessions_lease_different_cases(driver):
    clear_queue(driver.http)
    ids = [decision["id"] for decision in driver.predict_tiles(1, 4)]
    headers = make_auth_headers(create_key(driver.http, "reviewer")["key"])
    bodies = [{"session": str(index)} for index in range(6)]
    responses = post_concurrently(driver, "/v1/reviews/lease", bodies, headers)
    cases = [response.json()["case"] for response in responses]
    assert sorted(case["id"] for case in cases if case) == sorted(ids)
    assert {response.json()["waiting"] for response in responses} == {4}

    assert lease_case_id(driver, prefer=ids[0]) is None
    for body in bodies:
        driver.http.delete("/v1/reviews/lease", params=body, headers=headers).raise_for_status()
    assert lease_case_id(driver, prefer=ids[2]) == ids[2]
    assert lease_case_id(driver, skip=ids[:1]) == ids[1]
    with demur.Client(driver.server.url, driver.server.admin_key) as client:
        assert client.lease_review().id == ids[0]
        client.feedback(ids[0], "tumor")
        assert client.lease_review().id == ids[2]


def test_an_expired_lease_passes_to_another_session(database, monkeypatch):
    row = dict.fromkeys(("id", "at", "certificate", "policy", "reference"), "")
    with database.write() as connection:
        connection.execute(reviews.insert(), row | {"sequence": 7, "id": "d"})
    with monkeypatch.context() as patch:
        patch.setattr(review_leases, "LEASE_DURATION", timedelta(0))
        assert (
            review_leases.acquire_lease(database, None, "first", LeaseRequest()).decision_id == "d"
        )
    assert review_leases.acquire_lease(database, None, "second", LeaseRequest()).decision_id == "d"
    assert review_leases.acquire_lease(database, None, "first", LeaseRequest()) is None


def test_only_one_of_concurrent_conflicting_labels_is_recorded(driver):
    headers = make_auth_headers(create_key(driver.http, "reviewer")["key"])
    for decision in driver.list_queued(driver.predict_tiles(1, 3)):
        labels = ("tumor", "non-tumor", "unknown")
        bodies = [{"id": decision["id"], "label": each, "previous_label": None} for each in labels]
        responses = post_concurrently(driver, "/v1/feedback", bodies, headers)
        assert sorted(response.status_code for response in responses) == [200, 409, 409]
        [accepted] = [response.json() for response in responses if response.is_success]
        assert driver.http.get(f"/v1/reviews/{decision['id']}").json()["label"] == accepted["label"]


def test_a_correction_reports_the_label_that_it_replaces(driver):
    [case] = driver.list_queued(driver.predict_tiles(1))
    retry = {"Idempotency-Key": case["id"]}
    first = post_label(driver, case, "Tumor", retry, previous_label=None).json()
    assert first["replaced_label"] is None
    assert post_label(driver, case, "unknown", previous_label="non-tumor").status_code == 409
    second = post_label(driver, case, "unknown", previous_label="tumor").json()
    assert second["replaced_label"] == "tumor"
    assert post_label(driver, case, "Tumor", retry, previous_label=None).json() == first
    assert driver.http.get("/v1/reviews/unknown").json()["cases"][0]["id"] == case["id"]

    with demur.Client(driver.server.url, driver.server.admin_key) as client:
        with pytest.raises(demur.ServiceError, match=r"409 label_conflict.*`unknown`"):
            client.feedback(case["id"], "non-tumor", overwrite=False)
        assert client.feedback(case["id"], "non-tumor").replaced_label == "unknown"
    [latest] = driver.http.get("/v1/reviews/labelled", params={"limit": 1}).json()["cases"]
    assert (latest["id"], latest["label"]) == (case["id"], "non-tumor")


def test_an_uncertified_subgroup_value_is_refused(driver):
    driver.deploy_certificate(**build_subgroup_fields(site=["north", "south"]))
    first, second = driver.list_queued(driver.predict_tiles(1, 2))
    assert first["subgroup_values"] == {"site": ["north", "south", "unlisted"]}
    response = post_label(driver, first, "tumor", subgroups={"site": "nroth"})
    assert (response.status_code, response.json()["code"]) == (422, "wrong_subgroups")
    assert "north, south, unlisted" in response.json()["detail"]
    driver.send_labels([first], "tumor", subgroups={"site": " North"})
    driver.send_labels([second], "tumor", subgroups={"site": "unlisted"})
    trials = {target["subgroup"]: target["trials"] for target in driver.get_status()["targets"]}
    assert trials == {None: 2, "site=north": 1, "site=south": 0}


def test_audit_only_queue_omits_cases_from_before_a_resume(driver):
    earlier = driver.predict_tiles(1, 2)
    for action in ("suspend", "resume"):
        path = f"/v1/admin/guarantees/{driver.certificate.id}/default/{action}"
        driver.http.post(path, json={"note": "A test."}).raise_for_status()
    later = driver.predict_tiles(1)
    assert [case["id"] for case in driver.list_queued(earlier + later, drawn_only=True)] == [
        later[0]["id"]
    ]
    assert len(driver.list_queued(earlier + later)) == 3
