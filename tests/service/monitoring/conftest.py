import itertools

import pytest

from tests.service.conftest import BACKENDS, run_shared_server
from tests.support.certified import make_certificate
from tests.support.models import make_tile_png
from tests.support.server import wait_until

_SEEDS = itertools.count()


class MonitoringDriver:
    """Drives a shared server, with a new certificate for each test and an audit rate of 1."""

    def __init__(self, server, model):
        self.server, self.http, self._model = server, server.http, model

    def deploy_certificate(self, **fields):
        # Its own data and a higher threshold, so that it inherits no earlier test's suspension.
        seed = next(_SEEDS)
        data = {"hash": f"{seed:064x}", "cases": 1000, "positives": 350, "units": 1000}
        defaults = {"threshold": 0.9 + seed * 1e-9, "data": data | {"turned_away": 0}}
        self.certificate = make_certificate(self._model, **defaults | fields)
        self.http.post("/v1/admin/certificates", content=self.certificate.to_json())
        self.http.post(f"/v1/admin/certificates/{self.certificate.id}/activate").raise_for_status()

    def update_settings(self, **settings):
        self.http.patch("/v1/admin/watch/settings", json=settings).raise_for_status()

    def predict_tiles(self, blueness, count=1, headers=None, **fields):
        files = [("file", make_tile_png(blueness, next(_SEEDS))) for _ in range(count)]
        response = self.http.post("/v1/predict/batch", files=files, data=fields, headers=headers)
        return response.raise_for_status().json()["results"]

    def send_labels(self, decisions, label, headers=None, **fields):
        for decision in decisions:
            body = {"id": decision["id"], "label": label, **fields}
            self.http.post("/v1/feedback", json=body, headers=headers).raise_for_status()

    def list_queued(self, decisions, **query):
        """The queue entries of those `decisions` that lack a label."""
        cases, after, ids = [], 0, {decision["id"] for decision in decisions}
        while after is not None:
            page = self.http.get("/v1/reviews", params={"after": after, **query}).json()
            cases, after = cases + page["cases"], page["next"]
        return [case for case in cases if case["id"] in ids]

    def get_status(self):
        return self.http.get("/v1/admin/guarantees").json()["guarantees"][0]

    def wait_until_suspended(self):
        wait_until(lambda: self.get_status()["status"] == "suspended")
        wait_until(lambda: self.predict_tiles(1)[0]["abstained"])


@pytest.fixture(scope="session")
def sqlite_monitored_server(tmp_path_factory, certified):
    with run_shared_server(tmp_path_factory, certified) as server:
        yield server


@pytest.fixture(scope="session")
def postgresql_monitored_server(tmp_path_factory, certified, postgres):
    with run_shared_server(tmp_path_factory, certified, postgres.create_schema_url()) as server:
        yield server


@pytest.fixture(params=BACKENDS)
def monitored_server(request):
    """A shared server whose active certificate and monitoring settings a test may change."""
    return request.getfixturevalue(f"{request.param}_monitored_server")


@pytest.fixture
def driver(monitored_server, certified):
    instance = MonitoringDriver(monitored_server, certified.model.fingerprint)
    instance.update_settings(
        audit_rate=1, viewer_url=None, keep_images_s=0, group_window_s=3600, largest_group=64
    )
    instance.deploy_certificate()
    return instance
