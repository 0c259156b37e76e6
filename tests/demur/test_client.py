import asyncio
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from demur.client.client import AsyncClient, Client, ServiceError
from demur_core.errors import BadInput
from tests.support.certified import make_certified_model
from tests.support.models import make_tile_png
from tests.support.postgres import find_free_port
from tests.support.server import Server

TUMOR, HEALTHY = make_tile_png(1), make_tile_png(-1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("client")
    with Server(directory, **make_certified_model(directory).settings) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url, server.admin_key) as client:
        yield client


def test_predict_accepts_path_or_bytes(client, tmp_path):
    (path := tmp_path / "tile.png").write_bytes(TUMOR)
    decision = client.predict(path, reference="r-1", group="p-1", policy="everything")
    assert (decision.decision, decision.reference) == ("tumor", "r-1")
    assert decision.guarantee.bounds["ppv"].at_least == 0.8
    assert client.decision(decision.id) == decision
    assert client.predict(HEALTHY).decision == "non-tumor"


def test_a_long_batch_is_split_and_stays_in_order(client):
    references = [str(index) for index in range(300)]
    results = client.predict_batch([TUMOR, b"text", HEALTHY] * 100, references=references)
    assert [result.reference for result in results[2::3]] == references[2::3]
    assert {result.decision for result in results[2::3]} == {"non-tumor"}
    assert {result.code for result in results[1::3]} == {"unsupported_image"}


def test_batches_fit_the_rate_limit_of_the_key(server):
    body = {"name": "limited", "rate_per_minute": 120}
    key = server.http.post("/v1/admin/keys", json=body).json()["key"]
    with Client(server.url, key) as limited:
        results = limited.predict_batch([HEALTHY] * 121)
    assert [result.decision for result in results] == ["non-tumor"] * 121


def test_the_async_client_calibrates_and_activates(server):
    table = b"y_true,probability\n" + b"1,0.99\n0,0.01\n" * 200

    async def calibrate_and_predict():
        async with AsyncClient(server.url, server.admin_key) as client:
            job = await client.calibrate(scores=table, target=["risk<=0.1"], delta=0.01)
            assert (await client.certificate(job.certificate)).delta == 0.01
            with pytest.raises(ServiceError, match="409 wrong_model"):
                await client.activate(job.certificate)
            return await asyncio.gather(client.predict(TUMOR), client.predict_batch([HEALTHY]))

    single, [batched] = asyncio.run(calibrate_and_predict())
    assert (single.decision, batched.decision) == ("tumor", "non-tumor")


def test_errors_state_their_cause(server):
    with Client(server.url, "wrong") as client, pytest.raises(ServiceError) as error:
        client.predict(TUMOR)
    assert (error.value.status, error.value.code) == (401, "key_unknown")
    with pytest.raises(BadInput, match="address"):
        Client("localhost:8000", "key")
    unreachable_client = Client(f"http://127.0.0.1:{find_free_port()}", "key", retries=1)
    with unreachable_client, pytest.raises(ConnectionError, match="no response"):
        unreachable_client.predict(TUMOR)


def test_retry_honours_retry_after_and_reuses_idempotency_key(client):
    decision, attempts = client.predict(TUMOR), []

    class RateLimitOnceHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            attempts.append((time.monotonic(), self.headers["Idempotency-Key"]))
            self.send_response_only(429 if len(attempts) == 1 else 200)
            self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(decision.model_dump_json().encode())

    with HTTPServer(("127.0.0.1", 0), RateLimitOnceHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            with Client(f"http://127.0.0.1:{proxy.server_port}", "key") as retrying_client:
                assert retrying_client.predict(TUMOR) == decision
        finally:
            proxy.shutdown()
    (first_at, first_key), (second_at, second_key) = attempts
    assert second_at - first_at >= 1
    assert first_key == second_key is not None
