import base64
import json
import re
import socket
import subprocess
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.conftest import sqlite_only
from tests.support.images import encode_dicom, make_dicom_dataset
from tests.support.models import make_tile_pixels, make_tile_png
from tests.support.server import make_auth_headers, wait_until

TUMOR = make_tile_png(1)
PUBLIC_PATHS = {"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"}


def predict_on_every_worker(server, key):
    """Return the responses to one image on each of four connections, which are open at once."""
    clients = [httpx.Client(headers=make_auth_headers(key), trust_env=False) for _ in range(4)]
    try:
        return [client.post(f"{server.url}/v1/predict", content=TUMOR) for client in clients]
    finally:
        for client in clients:
            client.close()


def test_every_non_public_route_requires_a_key_with_its_role(server, http, new_key):
    client = make_auth_headers(new_key()["key"])
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        for template, methods in anonymous.get("/openapi.json").json()["paths"].items():
            path = template.replace("{id}", "x")
            for method in methods:
                response = anonymous.request(method, path)
                assert response.status_code == (200 if path in PUBLIC_PATHS else 401), path
                status = http.request(method, path, headers=client).status_code
                assert (status == 403) == path.startswith(("/v1/admin/", "/v1/reviews")), path
        assert response.headers["x-request-id"]
        assert anonymous.post("/v1/predict").headers["www-authenticate"] == "Bearer"


def test_key_creation_and_revocation_reach_every_worker_immediately(server, http, new_key):
    key = new_key()
    assert {response.status_code for response in predict_on_every_worker(server, key["key"])} == {
        200
    }
    assert http.delete(f"/v1/admin/keys/{key['id']}").json()["status"] == "revoked"
    assert {r.json()["code"] for r in predict_on_every_worker(server, key["key"])} == {
        "key_revoked"
    }
    assert {r.json()["code"] for r in predict_on_every_worker(server, "demur_x")} == {"key_unknown"}
    assert key["key"] not in http.get("/v1/admin/keys").text


def test_key_is_rejected_after_its_expiry_time(http, new_key):
    key = new_key(expires_at=(datetime.now(UTC) + timedelta(seconds=1)).isoformat())

    def get_error_code():
        return http.get("/v1/decisions/x", headers=make_auth_headers(key["key"])).json()["code"]

    wait_until(lambda: get_error_code() == "key_expired", timeout_s=10)
    assert datetime.now(UTC) >= datetime.fromisoformat(key["expires_at"])


def test_rate_limit_is_shared_by_workers_and_counts_batch_images(server, http, new_key):
    responses = predict_on_every_worker(server, new_key(rate_per_minute=3)["key"])
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert 1 <= int(responses[3].headers["retry-after"]) <= 20
    limited_headers = make_auth_headers(new_key(rate_per_minute=3)["key"])
    http.post(
        "/v1/predict/batch", files=[("file", TUMOR)] * 3, headers=limited_headers
    ).raise_for_status()
    assert http.post("/v1/predict", content=TUMOR, headers=limited_headers).status_code == 429


def build_batch_request(protocol, image_count):
    """Return the path and the httpx arguments of a request with `image_count` images."""
    if protocol == "form":
        return "/v1/predict/batch", {"files": [("file", TUMOR)] * image_count}
    if protocol == "v2":
        data = [base64.b64encode(TUMOR).decode()] * image_count
        tensor = {"name": "image", "datatype": "BYTES", "shape": [image_count], "data": data}
        return "/v2/models/demur/infer", {"json": {"inputs": [tensor]}}
    uids = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.4"}
    files = [
        encode_dicom(make_dicom_dataset(make_tile_pixels(1), **uids)) for _ in range(image_count)
    ]
    parts = [b"--b\r\nContent-Type: application/dicom\r\n\r\n%s\r\n" % file for file in files]
    headers = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=b'}
    return "/dicomweb/studies", {"content": b"".join([*parts, b"--b--\r\n"]), "headers": headers}


@pytest.mark.parametrize("protocol", ["form", "v2", "dicomweb"])
@sqlite_only
def test_batch_is_accepted_only_within_the_rate_limit(server, new_key, protocol):
    headers = make_auth_headers(new_key(rate_per_minute=5)["key"])
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as client:
        requests = [build_batch_request(protocol, image_count) for image_count in (6, 2, 5)]
        never_fits, fits, fits_later = (client.post(path, **body) for path, body in requests)
    assert [never_fits.status_code, fits.status_code, fits_later.status_code] == [429, 200, 429]
    assert "batch_exceeds_rate_limit" in never_fits.text
    assert "rate_limited" in fits_later.text
    assert 12 < int(fits_later.headers["retry-after"]) <= 48  # Four tokens of 12 s are spent.


def list_operations(http):
    for template, methods in http.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            yield method, re.sub(r"\{\w+\}", "1", template.replace("{name}", "demur")), operation


@sqlite_only
def test_every_route_rejects_unknown_and_repeated_query_parameters(http):
    repeated_count = 0
    for method, path, operation in list_operations(http):
        response = http.request(method, f"{path}?polcy=screen")
        assert (response.status_code, "'polcy' is unknown" in response.text) == (422, True), path
        for parameter in operation.get("parameters", []):
            if parameter["in"] == "query" and parameter["schema"].get("type") != "array":
                response = http.request(method, path, params={parameter["name"]: ["1", "2"]})
                assert (response.status_code, "more than once" in response.text) == (422, True)
                repeated_count += 1
    assert repeated_count > 10


@sqlite_only
def test_every_route_rejects_unknown_body_fields(http):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    for method, path, operation in list_operations(http):
        content = operation.get("requestBody", {}).get("content", {})
        if not content:
            response = http.request(method, path, json={"polcy": "screen"})
            assert (response.status_code, "takes no body" in response.text) == (422, True), path
        if form := content.get("multipart/form-data"):
            properties = form["schema"]["properties"]
            file_field = next(name for name in ("file", "scores", "model") if name in properties)
            response = http.post(path, files={file_field: TUMOR}, data={"polcy": "screen"})
            assert (response.status_code, response.json()["code"]) == (422, "bad_form"), path
        reference = content.get("application/json", {}).get("schema", {}).get("$ref", "")
        if reference and not reference.endswith("/Certificate"):  # Its id is a hash of its fields.
            assert schemas[reference.rpartition("/")[2]]["additionalProperties"] is False, path


@sqlite_only
def test_repeated_values_are_rejected_unless_there_is_one_for_each_file(http):
    files = [("file", TUMOR)] * 2
    results = http.post("/v1/predict/batch?reference=a&reference=b", files=files).json()["results"]
    assert [result["reference"] for result in results] == ["a", "b"]
    json_type = {"content-type": "application/json"}
    for response in [
        http.post("/v1/predict/batch", files=files, data={"policy": ["default", "everything"]}),
        http.post("/v1/predict?policy=default", files=files[:1], data={"policy": "everything"}),
        http.post("/v1/admin/keys", content=b'{"name": "a", "name": "b"}', headers=json_type),
    ]:
        assert (response.status_code, " given " in response.text) == (422, True)


@pytest.mark.parametrize(
    "header", ["Accept: */*", "Transfer-Encoding: chunked", "Expect: 100-continue"]
)
@sqlite_only
def test_request_that_offers_h2c_keeps_its_body_and_its_connection(server, header):
    url = f"{server.url}/v1/predict?policy=everything"
    command = [
        *("curl", "--silent", "--noproxy", "*", "--http2", "--data-binary", "@-", url, url),
        *("--header", f"Authorization: Bearer {server.admin_key}", "--header", header),
        *("--write-out", "\n%{http_version} %{num_connects}\n"),
    ]
    lines = subprocess.run(command, input=TUMOR, capture_output=True, check=True).stdout.split(
        b"\n"
    )
    assert lines[1::2] == [b"1.1 1", b"1.1 0"]
    for decision in map(json.loads, lines[:4:2]):
        assert (decision["decision"], decision["guarantee"]["policy"]) == ("tumor", "everything")


@sqlite_only
def test_body_of_an_upgrade_request_is_never_read_as_a_request(server, http):
    body = b"GET /v1/nothing HTTP/1.1\r\nHost: x\r\n\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port), 30) as connection:
        connection.sendall(
            b"POST /v1/predict HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
            b"Authorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s"
            b"GET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
            % (server.admin_key.encode(), len(body), body)
        )
        with connection.makefile("rb") as responses:
            assert re.findall(rb"HTTP/1.1 (\d+)", responses.read()) == [b"415", b"200"]


@sqlite_only
def test_oversized_body_is_rejected_before_it_is_read(server, http):
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(
            f"POST /v1/predict HTTP/1.1\r\nHost: x\r\nContent-Length: {2**30}\r\n"
            f"Authorization: Bearer {server.admin_key}\r\n\r\n".encode()
        )
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    chunked_response = http.post("/v1/admin/keys", content=iter([b" " * 50_000] * 2))
    assert chunked_response.json()["code"] == "body_too_large"


def test_bad_requests_get_problem_documents(http):
    json_headers = {"content-type": "application/json"}
    for response, status in [
        (http.get("/v1/nothing"), 404),
        (http.get("/v1/predict"), 405),
        (http.get("/v1/decisions/%00"), 422),
        (http.post("/v1/admin/keys", json={"name": "a\0"}), 422),
        (http.post("/v1/admin/keys", json={"name": "a", "expires_at": "2001-01-01T00:00Z"}), 422),
        (http.post("/v1/admin/keys", content=b'{"\\ud800": 1}', headers=json_headers), 422),
        (http.post("/v1/admin/keys", content=b"[" * 50_000, headers=json_headers), 422),
        (
            http.post(
                "/v1/admin/keys", content=b"[" * 30_000 + b"]" * 30_000, headers=json_headers
            ),
            422,
        ),
        (http.post("/v1/admin/keys", content=b"\xff", headers=json_headers), 400),
        (http.post("/v1/admin/certificates", content=b"{}"), 422),
    ]:
        assert response.json()["status"] == response.status_code == status
        assert response.headers["content-type"] == "application/problem+json"


@sqlite_only
def test_logs_are_json_with_the_request_id(server, http):
    response = http.post("/v1/predict", content=b"text", headers={"X-Request-ID": "trace-7"})
    assert response.headers["x-request-id"] == "trace-7"
    line = json.loads(wait_until(lambda: re.search(r".*trace-7.*", server.output))[0])
    assert (line["route"], line["status"], line["code"]) == (
        "/v1/predict",
        415,
        "unsupported_image",
    )
    invalid_id_response = http.get("/healthz", headers={"X-Request-ID": 'a"b'})
    assert invalid_id_response.headers["x-request-id"].isalnum()


@sqlite_only
def test_metrics_are_aggregated_over_workers(server, http):
    def read_metric(name):
        families = text_string_to_metric_families(http.get("/metrics").text)
        return sum(s.value for family in families for s in family.samples if s.name == name)

    initial_count = read_metric("demur_decisions_total")
    predict_on_every_worker(server, server.admin_key)
    assert read_metric("demur_decisions_total") == initial_count + 4
    assert read_metric("demur_ready_workers") == 2
    http.get("/v1/decisions/a-private-id")
    assert 'route="/v1/decisions/{id}"' in wait_until(lambda: http.get("/metrics").text)


def test_readiness_reports_the_device_and_certificate(http, certified):
    ready = http.get("/readyz").json()
    assert (ready["device"], ready["certificate"]) == ("cpu", certified.certificate.id)


@sqlite_only
def test_openapi_references_resolve_and_examples_match_a_real_response(http):
    schema = http.get("/openapi.json")
    referenced_names = set(re.findall(r'"#/components/schemas/([^"]+)"', schema.text))
    assert referenced_names <= schema.json()["components"]["schemas"].keys()
    predict = schema.json()["paths"]["/v1/predict"]["post"]
    actual = http.post("/v1/predict", content=TUMOR).json()
    for example in predict["responses"]["200"]["content"]["application/json"]["examples"].values():
        assert example["value"].keys() == actual.keys()
        assert example["value"]["guarantee"].keys() == actual["guarantee"].keys()
