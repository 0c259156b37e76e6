"""mosec, with dynamic batching and eager torch."""

import sys
from abc import ABC, abstractmethod
from typing import Any

from mosec import Server, Worker

ROUTE = "/inference"


def list_configs(cpu_count: int) -> list[dict[str, object]]:
    return [{"worker_count": cpu_count, "batch_size": batch_size} for batch_size in (1, 4, 8)]


def run_server(port: int, worker_count: int, batch_size: int) -> None:
    run_mosec(InferenceWorker, port, worker_count, batch_size)


def run_mosec(worker_class: type[Worker], port: int, worker_count: int, batch_size: int) -> None:
    sys.argv[1:] = ["--address=127.0.0.1", f"--port={port}", "--timeout=60000", "--log-level=error"]
    server = Server()
    server.append_worker(worker_class, num=worker_count, max_batch_size=batch_size, max_wait_time=2)
    server.run()


class ImageWorker(Worker, ABC):
    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        return (
            self.predict_images(data) if self.max_batch_size > 1 else self.predict_images([data])[0]
        )

    @abstractmethod
    def predict_images(self, images: list[bytes]) -> list[dict[str, object]]: ...


class InferenceWorker(ImageWorker):
    def __init__(self) -> None:
        from benchmarks.serving.baselines._eager import EagerModel  # Only workers need torch.

        super().__init__()
        self._model = EagerModel()

    def predict_images(self, images: list[bytes]) -> list[dict[str, object]]:
        return self._model.predict_batch([self._model.decode_image(image) for image in images])
