"""Several deployments in one service, on two workers with SQLite and with PostgreSQL."""

import csv
import io
import itertools
import json
import time

import httpx
import pytest
from click.testing import CliRunner
from pydicom.uid import generate_uid

import demur
from demur.cli.main import main
from tests.support.certified import make_certificate
from tests.support.images import encode_dicom, make_dicom_dataset
from tests.support.models import make_tile_pixels, make_tile_png
from tests.support.review import create_key
from tests.support.server import make_auth_headers, wait_until

_NUMBERS = itertools.count(10**6)
NOTE = {"note": "A test."}
sqlite_only = pytest.mark.parametrize("monitored_server", ["sqlite"], indirect=True)


@pytest.fixture
def deploy(driver):
    """Activate a certificate (default: that of `default`) in a new deployment; return its name."""
    names = []

    def create_deployment(certificate=None):
        names.append(f"site-{next(_NUMBERS)}")
        activate(driver.http, certificate or driver.certificate, names[-1]).raise_for_status()
        return names[-1]

    yield create_deployment
    for name in names:
        driver.http.delete(f"/v1/admin/deployments/{name}")


def activate(http, certificate, name):
    http.post("/v1/admin/certificates", content=certificate.to_json())
    path = f"/v1/admin/certificates/{certificate.id}/activate"
    return http.post(path, params={"deployment": name})


def predict(http, name=None, blueness=1, headers=None, **query):
    params = query | ({} if name is None else {"deployment": name})
    tile = make_tile_png(blueness, next(_NUMBERS))
    return http.post("/v1/predict", content=tile, params=params, headers=headers)


def get_json(http, path, name, **query):
    return http.get(path, params={"deployment": name, **query}).raise_for_status().json()


def get_problem(response):
    return response.status_code, response.json()["code"]


def create_key_headers(http, role, name):
    return make_auth_headers(create_key(http, role, deployment=name)["key"])


def test_each_deployment_has_its_certificate_history_and_retirement(driver, deploy, certified):
    http, other = driver.http, make_certificate(certified.model.fingerprint, population="north")
    name = deploy(other)
    for _ in range(4):  # New connections reach both workers.
        with httpx.Client(base_url=driver.server.url, headers=http.headers, trust_env=False) as new:
            decisions = [predict(new).json(), predict(new, name).json()]
        assert [(each["deployment"], each["guarantee"]["certificate"]) for each in decisions] == [
            ("default", driver.certificate.id),
            (name, other.id),
        ]
    assert get_json(http, "/readyz", name)["certificate"] == other.id
    assert get_json(http, "/v1/promise", name)["population"] == "north"
    listed = get_json(http, "/v1/admin/certificates", name)["certificates"]
    assert [(c["id"], c["deployments"]) for c in listed if c["active"]] == [(other.id, [name])]
    summaries = http.get("/v1/admin/deployments").json()["deployments"]
    assert [(s["name"], s["ready"]) for s in summaries] == [("default", True), (name, True)]

    activate(http, driver.certificate, name)
    assert predict(http, name).json()["guarantee"]["certificate"] == driver.certificate.id
    assert http.delete(f"/v1/admin/deployments/{name}").json()["retired"]
    assert get_problem(predict(http, name)) == (404, "unknown_deployment")
    assert len(http.get("/v1/admin/deployments").json()["deployments"]) == 1
    assert len(get_json(http, "/v1/reviews", name)["cases"]) == 5
    activate(http, other, name)
    history = get_json(http, "/v1/admin/activations", name)["activations"]
    assert [a["certificate"] for a in history] == [other.id, None, driver.certificate.id, other.id]
    assert predict(http, name).json()["guarantee"]["certificate"] == other.id
    assert get_problem(http.delete("/v1/admin/deployments/default")) == (409, "default_deployment")


def test_deployments_of_one_certificate_are_monitored_separately(driver, deploy):
    http, name = driver.http, deploy()
    correct = driver.predict_tiles(1, 2)
    missed = [predict(http, name, blueness=-1).json() for _ in range(12)]
    driver.send_labels(correct + missed, "tumor")
    wait_until(lambda: predict(http, name).json()["reason"] == "guarantee_suspended")
    assert (driver.get_status()["status"], driver.get_status()["units"]) == ("active", 2)
    assert driver.get_status()["history"] == []
    assert predict(http).json()["decision"] == "tumor"
    [status, _] = get_json(http, "/v1/admin/guarantees", name)["guarantees"]
    assert [event["action"] for event in status["history"]] == ["suspended"]
    labels = f'certificate="{driver.certificate.id}",deployment="{name}",policy="default"'
    wait_until(lambda: f"demur_guarantee_suspended{{{labels}}} 1" in http.get("/metrics").text)

    renamed = deploy()  # A new name does not lift the suspension.
    assert predict(http, renamed).json()["reason"] == "guarantee_suspended"
    resume = f"/v1/admin/guarantees/{driver.certificate.id}/default/resume"
    http.post(resume, params={"deployment": renamed}, json=NOTE).raise_for_status()
    activate(http, driver.certificate, renamed)
    assert predict(http, renamed).json()["decision"] == "tumor"
    assert predict(http, name).json()["reason"] == "guarantee_suspended"


def test_an_image_and_a_group_count_once_in_each_deployment(driver, deploy):
    http, names = driver.http, [deploy(), deploy()]
    tiles = [("file", make_tile_png(1, next(_NUMBERS))) for _ in range(3)]
    driver.update_settings(group_window_s=0.05)
    for name, files in zip(names, (tiles, tiles[:2]), strict=True):
        params = {"deployment": name, "group": "patient 1"}
        http.post("/v1/predict/batch", files=files, params=params).raise_for_status()
    time.sleep(0.05)  # Only closed groups are exported.
    for name, image_count in zip(names, (3, 2), strict=True):
        [status, _] = get_json(http, "/v1/admin/guarantees", name)["guarantees"]
        assert (status["max_group_size"], status["unlabelled_cases"]) == (image_count, image_count)
        points = get_json(http, "/v1/admin/watch/series", name)["points"]
        assert sum(point["decisions"] for point in points) == image_count
        params = {"deployment": name, "unlabelled_as_wrong": True}
        table = http.get("/v1/admin/watch/scores", params=params).text
        assert len(list(csv.DictReader(io.StringIO(table)))) == image_count


@sqlite_only
def test_suspending_without_a_name_finds_the_deployment_that_serves_it(driver, deploy, certified):
    other = make_certificate(certified.model.fingerprint, threshold=0.95, population="south")
    http, first, second = driver.http, deploy(other), deploy(other)
    suspend = f"/v1/admin/guarantees/{other.id}/default/suspend"
    assert get_problem(http.post(suspend, json=NOTE)) == (409, "deployment_required")
    http.delete(f"/v1/admin/deployments/{second}")
    http.post(suspend, json=NOTE).raise_for_status()
    assert predict(http, first).json()["reason"] == "guarantee_suspended"
    assert predict(http).json()["decision"] == "tumor"
    http.post(suspend.replace("suspend", "resume"), json=NOTE).raise_for_status()


def test_an_idempotency_key_is_scoped_to_its_deployment(driver, deploy):
    name, tile = deploy(), make_tile_png(1, next(_NUMBERS))

    def send(params):
        headers = {"Idempotency-Key": name}
        return driver.http.post("/v1/predict", content=tile, params=params, headers=headers).json()

    in_default, in_other = send({}), send({"deployment": name})
    assert (in_default["deployment"], in_other["deployment"]) == ("default", name)
    assert [send({"deployment": "default"}), send({"deployment": name})] == [in_default, in_other]


def test_a_bound_key_reaches_nothing_of_another_deployment(driver, deploy, certified):
    other = make_certificate(certified.model.fingerprint, population="north")
    http, name = driver.http, deploy(other)
    driver.update_settings(keep_images_s=60)
    client, reviewer = (create_key_headers(http, role, name) for role in ("client", "reviewer"))
    own, foreign = predict(http, headers=client).json(), predict(http).json()
    assert (own["deployment"], own["guarantee"]["certificate"]) == (name, other.id)
    assert predict(http, name, headers=client).status_code == 200
    assert http.get("/v1/promise", headers=client).json()["certificate"] == other.id
    foreign_guarantee_url = f"/v1/promise?certificate={driver.certificate.id}"
    assert http.get(foreign_guarantee_url, headers=client).status_code == 404
    assert http.get(f"/v1/decisions/{foreign['id']}", headers=client).status_code == 404

    queue = http.get("/v1/reviews", headers=reviewer).json()
    assert (queue["waiting"], {case["deployment"] for case in queue["cases"]}) == (2, {name})
    lease = http.post("/v1/reviews/lease", json={"prefer": foreign["id"]}, headers=reviewer).json()
    assert (lease["case"]["id"], lease["waiting"]) == (own["id"], 2)
    for decision, status in ((own, 200), (foreign, 404)):
        path, label = f"/v1/reviews/{decision['id']}", {"id": decision["id"], "label": "tumor"}
        assert http.get(path, headers=reviewer).status_code == status
        assert http.get(f"{path}/image", headers=reviewer).status_code == status
        assert http.post("/v1/feedback", json=label, headers=reviewer).status_code == status


@sqlite_only
def test_every_route_that_takes_a_deployment_enforces_the_binding(driver, deploy):
    http, name = driver.http, deploy()
    keys = [create_key_headers(http, role, name) for role in ("client", "reviewer")]
    operations = [
        (method, path.format(id="1", name="demur", study="1"))
        for path, methods in http.get("/openapi.json").json()["paths"].items()
        for method, operation in methods.items()
        if "/admin/" not in path and operation.get("security")
        if any(each["name"] == "deployment" for each in operation.get("parameters", ()))
    ]
    assert len(operations) >= 15
    for method, path in operations:
        responses = [http.request(method, f"{path}?deployment=default", headers=k) for k in keys]
        assert [response.status_code for response in responses] == [403, 403], path
        assert any("bound to the deployment" in response.text for response in responses), path


@sqlite_only
def test_the_other_protocols_take_a_deployment(driver, deploy, certified):
    other = make_certificate(certified.model.fingerprint, population="north")
    http, name = driver.http, deploy(other)
    assert get_json(http, "/v2/models/demur", name)["versions"] == [other.id]
    pixels = make_tile_pixels(1, next(_NUMBERS))
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, *pixels.shape]}
    body = {"inputs": [tensor | {"data": pixels.ravel().tolist()}]}
    for path in ("/v2/models/demur/infer", f"/v2/models/demur/versions/{other.id}/infer"):
        result = http.post(path, params={"deployment": name}, json=body).raise_for_status().json()
        assert (result["model_version"], result["parameters"]["deployment"]) == (other.id, name)

    uids = {"StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    part = encode_dicom(make_dicom_dataset(pixels, **uids))
    content = b"--b\r\nContent-Type: application/dicom\r\n\r\n" + part + b"\r\n--b--"
    headers = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=b'}
    for params in ({}, {"deployment": name}, {"deployment": name}):
        response = http.post("/dicomweb/studies", content=content, headers=headers, params=params)
        assert response.status_code == 200
    points = get_json(http, "/v1/admin/watch/series", name)["points"]
    assert sum(point["decisions"] for point in points) == 3  # The last request was a retry.


@sqlite_only
def test_the_commands_and_the_client_take_a_deployment(driver, deploy, tmp_path):
    server, name = driver.server, deploy()
    (path := tmp_path / "tile.png").write_bytes(make_tile_png(1, next(_NUMBERS)))

    def run_command(*arguments, key=server.admin_key):
        environment = {"DEMUR_HOME": str(server.home), "DEMUR_KEY": key}
        return CliRunner().invoke(main, list(map(str, arguments)), env=environment)

    bound_key = run_command("keys", "create", "--deployment", name).stdout.strip()
    for options, key in (([], bound_key), (["--deployment", name], server.admin_key)):
        result = run_command("predict", path, "--url", server.url, "--json", *options, key=key)
        assert json.loads(result.stdout)["results"][0]["deployment"] == name
    assert run_command("predict", path, "--deployment", name).exit_code == 2
    assert run_command("keys", "create", "--role", "admin", "--deployment", name).exit_code == 2
    with demur.Client(server.url, server.admin_key, deployment=name) as client:
        assert client.predict(path, policy="everything").guarantee.policy == "everything"
        assert [case.deployment for case in client.reviews().cases] == [name, name]


@sqlite_only
@pytest.mark.parametrize("name", ["", "North", "a b", "a/b", "a:b", "a\n", "-a", "é", "a" * 64])
def test_an_invalid_name_is_refused(monitored_server, certified, name):
    http = monitored_server.http
    assert get_problem(predict(http, name)) == (422, "bad_deployment_name")
    assert activate(http, certified.certificate, name).status_code == 422
    assert http.post("/v1/admin/keys", json={"name": "a", "deployment": name}).status_code == 422
