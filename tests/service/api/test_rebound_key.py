"""A client key that is bound to a new deployment keeps its earlier results."""

from contextlib import closing

from demur_service.settings import Settings
from demur_service.storage.api_keys import bind_key
from demur_service.storage.database import Database
from tests.support.models import make_tile_png
from tests.support.review import create_key
from tests.support.server import Server, make_auth_headers, wait_until


def test_rebound_key_keeps_its_own_results_and_gains_no_others(certified, tmp_path):
    with Server(tmp_path, workers=1, **certified.settings) as server:
        http = server.http
        key, other_key = create_key(http, "client"), create_key(http, "client")
        headers = make_auth_headers(key["key"])

        def send_requests(headers):
            """Return the ids of a new decision and a new slide job."""
            responses = (
                http.post(path, content=make_tile_png(1), headers=headers).raise_for_status()
                for path in ("/v1/predict", "/v1/slides")
            )
            return [response.json()["id"] for response in responses]

        def get_status_codes(decision_id, job_id):
            label = {"id": decision_id, "label": "tumor"}
            return {
                http.get(f"/v1/decisions/{decision_id}", headers=headers).status_code,
                http.get(f"/v1/slides/{job_id}", headers=headers).status_code,
                http.post("/v1/feedback", json=label, headers=headers).status_code,
            }

        own_ids = send_requests(headers)
        other_ids = send_requests(make_auth_headers(other_key["key"]))
        path = f"/v1/admin/certificates/{certified.certificate.id}/activate?deployment=north"
        http.post(path).raise_for_status()
        with closing(Database.open(Settings(home=server.home))) as database:
            bind_key(database, key["id"], "north", "test")
        wait_until(lambda: http.get("/v1/key", headers=headers).json()["deployment"] == "north")

        assert get_status_codes(*own_ids) == {200}
        assert get_status_codes(*other_ids) == {404}
        jobs = http.get("/v1/slides", headers=headers).json()["slides"]
        assert [(job["id"], job["deployment"]) for job in jobs] == [(own_ids[1], "default")]
