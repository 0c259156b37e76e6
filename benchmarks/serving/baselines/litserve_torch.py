"""LitServe, with dynamic batching and eager torch."""

from typing import Annotated, Any

import litserve
from fastapi import Body

from benchmarks.serving.baselines._eager import EagerModel

ROUTE = "/predict"


def list_configs(cpu_count: int) -> list[dict[str, object]]:
    return [{"worker_count": cpu_count, "batch_size": batch_size} for batch_size in (1, 4, 8)]


def run_server(port: int, worker_count: int, batch_size: int) -> None:
    api = Api(max_batch_size=batch_size, batch_timeout=0.002 if batch_size > 1 else 0)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=worker_count, timeout=60)
    server.run("127.0.0.1", port, log_level="error", generate_client_file=False)


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self._model = EagerModel()

    def decode_request(self, request: Annotated[bytes, Body()]) -> Any:
        return self._model.decode_image(request)

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, x: Any) -> Any:
        return (
            self._model.predict_batch(x)
            if isinstance(x, list)
            else self._model.predict_batch([x])[0]
        )
