"""Isolation between API keys, on a real worker with a memory limit."""

import contextlib
import hashlib
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from demur_service.limits import JSON_EXPANSION, MAX_BUFFERED_BYTES, MAX_JSON_BYTES, MIB
from tests.support.certified import make_certified_model
from tests.support.images import encode_with_pillow
from tests.support.models import SIZE_PX, make_tile_png
from tests.support.server import Server, make_auth_headers, wait_until

TUMOR = make_tile_png(1)
SPACING_UM_PX = 10


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("isolation")
    certified = make_certified_model(directory, spacing_um_px=SPACING_UM_PX)
    with Server(directory, memory_limit_mib=1280, **certified.settings) as instance:
        yield instance
    assert "Traceback" not in instance.output


def encode_flat_png(side_px, **options):
    return encode_with_pillow(Image.new("RGB", (side_px, side_px), (200, 120, 180)), **options)


def read_metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def send_request(server, path, key, body, content_length=None, content_type="application/json"):
    """Return the open socket. A larger `content_length` leaves the request incomplete."""
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Type: {content_type}\r\n"
        f"Content-Length: {content_length or len(body)}\r\n\r\n".encode()
    )
    connection.sendall(body)
    return connection


def test_large_image_of_the_wrong_size_is_rejected_without_decoding(server):
    image = bytearray(encode_flat_png(2000))
    image[100:200] = bytes(100)  # Decoding would fail.
    assert server.http.post("/v1/predict", content=bytes(image)).json()["reason"] == "wrong_size"
    assert server.http.post("/v1/previews", content=bytes(image)).json()["code"] == "damaged_image"


def test_largest_images_are_decoded_within_the_pixel_budget(server):
    dpi = 25_400 * 5000 / (SIZE_PX * SPACING_UM_PX)  # The model's field of view.
    image = encode_flat_png(5000, dpi=(dpi, dpi), compress_level=1)
    server.http.post("/v1/predict", content=image).raise_for_status()
    one_image_peak_mib = server.get_peak_memory_mib()
    keys = [server.http.post("/v1/admin/keys", json={"name": "a"}).json()["key"] for _ in range(4)]

    def predict(key):
        return server.http.post(
            "/v1/predict", content=image, headers=make_auth_headers(key)
        ).json()["reason"]

    with ThreadPoolExecutor(len(keys)) as pool:
        assert list(pool.map(predict, keys)) == ["blank"] * len(keys)
    assert server.get_peak_memory_mib() < one_image_peak_mib + 100


def test_disconnection_cancels_a_batch_and_records_nothing(server):
    decision_count = read_metric(server, "demur_decisions_total")
    request = httpx.Request("POST", "/", files=[("file", encode_flat_png(1024))] * 1024)
    arguments = {"body": request.read(), "content_type": request.headers["content-type"]}
    with send_request(server, "/v1/predict/batch", server.admin_key, **arguments):
        wait_until(lambda: read_metric(server, "demur_waiting_images") == 1024)
    labels = {"route": "/v1/predict/batch", "status": "499"}
    wait_until(lambda: read_metric(server, "demur_requests_total", **labels) == 1)
    assert read_metric(server, "demur_decisions_total") == decision_count


def test_certificate_with_millions_of_validation_errors_is_rejected(server):
    options = {"separators": (",", ":"), "sort_keys": True}
    document = {"format": 1, "policies": {f"{index:x}": {} for index in range(700_000)}}
    document["id"] = hashlib.sha256(json.dumps(document, **options).encode()).hexdigest()
    response = server.http.post("/v1/admin/certificates", content=json.dumps(document, **options))
    assert (response.status_code, "JSON elements" in response.text) == (422, True)


def test_batch_keeps_its_order_and_idempotency_while_another_key_is_active(server):
    key = server.http.post("/v1/admin/keys", json={"name": "other"}).json()["key"]
    server.http.post(
        "/v1/predict", content=TUMOR, headers=make_auth_headers(key)
    ).raise_for_status()
    images = [b"damaged" if index % 7 == 0 else TUMOR for index in range(40)]
    arguments = {
        "files": [("file", image) for image in images],
        "data": {"reference": list(map(str, range(40)))},
        "headers": {"Idempotency-Key": "batch"},
    }
    first, repeated = (server.http.post("/v1/predict/batch", **arguments).json() for _ in range(2))
    assert [result.get("reference") for result in first["results"]] == [
        str(index) if index % 7 else None for index in range(40)
    ]
    assert repeated == first


@pytest.mark.parametrize(
    ("path", "size_bytes", "expansion"),
    [("/v1/predict", 60 * MIB, 1), ("/v1/feedback", MAX_JSON_BYTES - 1, JSON_EXPANSION)],
)
def test_key_that_fills_its_memory_budget_is_rejected_alone(server, path, size_bytes, expansion):
    key = server.http.post("/v1/admin/keys", json={"name": "flood"}).json()["key"]
    fitting_count = 2 * MAX_BUFFERED_BYTES // 3 // (expansion * size_bytes)
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(send_request(server, path, key, bytes(size_bytes), size_bytes + 1))
            for _ in range(fitting_count + 1)
        ]
        [rejected_connection], _, _ = select.select(connections, [], [], 60)
        assert rejected_connection.recv(4096).startswith(b"HTTP/1.1 429")
        assert server.http.post("/v1/predict", content=TUMOR).json()["decision"] == "tumor"

    def is_budget_released():
        response = server.http.post(path, content=bytes(size_bytes), headers=make_auth_headers(key))
        return response.status_code != 429

    wait_until(is_budget_released)
