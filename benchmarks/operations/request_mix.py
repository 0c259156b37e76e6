"""The soak test's mix of valid and invalid requests. Each checks its expected status."""

import random
import socket
from collections import deque

import httpx

from benchmarks.operations.harness import TILES
from tests.support.server import Server, make_auth_headers


class RequestGenerator:
    """Uses unique strings, so that any state retained per string shows as memory growth."""

    def __init__(self, server: Server, seed: int = 0) -> None:
        self._server = server
        self._random = random.Random(seed)
        self._recent_decisions: deque[tuple[str, str]] = deque(maxlen=100)
        self.decision_count = 0
        self._certificate = server.http.get("/readyz").json()["certificate"]
        self._weights = {
            self.predict_single: 400,
            self.retry_form: 100,
            self.predict_batch: 20,
            self.get_decision: 50,
            self.send_feedback: 50,
            self.get_probes: 20,
            self.get_admin_pages: 5,
            self.create_and_revoke_key: 2,
            self.activate_certificate: 1,
            self.send_truncated_image: 60,
            self.send_non_image: 60,
            self.send_invalid_key: 60,
            self.get_unknown_route: 60,
            self.send_invalid_json: 40,
            self.disconnect_during_upload: 40,
            self.send_random_bytes: 30,
        }
        self.predict_single()

    def run_random_scenario(self) -> None:
        [scenario] = self._random.choices(list(self._weights), list(self._weights.values()))
        scenario()

    def predict_single(self) -> None:
        label, tile = self._random.choice(TILES)
        # Bytes after a JPEG's end change its hash, and so make it a distinct image.
        response = self._send_request(
            200, "POST", "/v1/predict", content=tile + self._generate_text().encode()
        )
        self._recent_decisions.append((response.json()["id"], label))
        self.decision_count += 1

    def retry_form(self) -> None:
        fields = {"reference": self._generate_text(), "group": self._generate_text()}
        request = {
            "files": {"file": self._sample_tile()},
            "headers": {"Idempotency-Key": self._generate_text()},
        }
        for _ in range(2):
            self._send_request(200, "POST", "/v1/predict", data=fields, **request)
        self.decision_count += 1

    def predict_batch(self) -> None:
        files = [
            ("file", image) for image in [b"no image", *(self._sample_tile() for _ in range(8))]
        ]
        self._send_request(200, "POST", "/v1/predict/batch", files=files)
        self.decision_count += 8

    def get_decision(self) -> None:
        self._send_request(
            200, "GET", f"/v1/decisions/{self._random.choice(self._recent_decisions)[0]}"
        )

    def send_feedback(self) -> None:
        decision, label = self._random.choice(self._recent_decisions)
        self._send_request(200, "POST", "/v1/feedback", json={"id": decision, "label": label})

    def get_probes(self) -> None:
        for path in ("/healthz", "/readyz", "/metrics"):
            self._send_request(200, "GET", path)

    def get_admin_pages(self) -> None:
        for path in ("/v1/reviews", "/v1/admin/guarantees", "/v1/admin/watch/series"):
            self._send_request(200, "GET", path)

    def create_and_revoke_key(self) -> None:
        key = self._send_request(
            201, "POST", "/v1/admin/keys", json={"name": self._generate_text()}
        ).json()
        self._send_request(200, "DELETE", f"/v1/admin/keys/{key['id']}")

    def activate_certificate(self) -> None:
        self._send_request(200, "POST", f"/v1/admin/certificates/{self._certificate}/activate")

    def send_truncated_image(self) -> None:
        self._send_request(422, "POST", "/v1/predict", content=self._sample_tile()[:2000])

    def send_non_image(self) -> None:
        self._send_request(415, "POST", "/v1/predict", content=self._generate_text() * 100)

    def send_invalid_key(self) -> None:
        self._send_request(
            401,
            "POST",
            "/v1/predict",
            content=self._sample_tile(),
            headers=make_auth_headers(self._generate_text()),
        )

    def get_unknown_route(self) -> None:
        self._send_request(404, "GET", f"/v1/{self._generate_text()}")

    def send_invalid_json(self) -> None:
        self._send_request(
            422, "POST", "/v1/feedback", json={self._generate_text(): self._generate_text()}
        )

    def disconnect_during_upload(self) -> None:
        head = (
            "POST /v1/predict HTTP/1.1\r\nHost: demur\r\nContent-Length: 99999\r\n"
            f"Authorization: Bearer {self._server.admin_key}\r\n\r\n"
        )
        self._send_and_disconnect(head.encode() + self._sample_tile())

    def send_random_bytes(self) -> None:
        self._send_and_disconnect(self._random.randbytes(500))

    def _send_request(
        self, expected_status: int, method: str, path: str, **request: object
    ) -> httpx.Response:
        # Reconnect occasionally, so that every worker receives requests.
        if self._random.random() < 0.05:
            request["headers"] = {**request.get("headers", {}), "Connection": "close"}
        response = self._server.http.request(method, path, **request)
        if response.status_code != expected_status:
            raise RuntimeError(f"{method} {path}: {response.status_code} {response.text}")
        return response

    def _send_and_disconnect(self, data: bytes) -> None:
        with socket.create_connection(("127.0.0.1", self._server.http.base_url.port)) as connection:
            connection.sendall(data)

    def _sample_tile(self) -> bytes:
        return self._random.choice(TILES)[1]

    def _generate_text(self) -> str:
        return self._random.randbytes(12).hex()
