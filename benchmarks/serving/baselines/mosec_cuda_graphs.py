"""mosec as it is tuned for a GPU: decode workers before one batched stage on CUDA graphs."""

import io
import json
import os
import sys
from pathlib import Path

from mosec import Server, Worker
from PIL import Image

from benchmarks.serving.baselines import DEVICE_VARIABLE, MODEL_VARIABLE

ROUTE = "/inference"


def list_configs(cpu_count: int) -> list[dict[str, object]]:
    """An incomplete batch waits for `wait_ms`, so few connections need a small batch size."""
    decoder_count = max(1, cpu_count * 5 // 8)
    return [
        {"decoder_count": decoder_count, "batch_size": batch_size, "wait_ms": wait_ms}
        for batch_size, wait_ms in ((8, 1), (128, 5))
    ]


def run_server(port: int, decoder_count: int, batch_size: int, wait_ms: int) -> None:
    sys.argv[1:] = ["--address=127.0.0.1", f"--port={port}", "--timeout=60000", "--log-level=error"]
    server = Server()
    server.append_worker(DecodeWorker, num=decoder_count)
    environment = [{"BASELINE_BATCH_SIZE": str(batch_size)}]
    server.append_worker(
        InferenceWorker, max_batch_size=batch_size, max_wait_time=wait_ms, env=environment
    )
    server.run()


class RawBytesWorker(Worker):
    """Pixels pass between the stages as raw bytes, without pickling."""

    def serialize_ipc(self, data: bytes) -> bytes:
        return data

    def deserialize_ipc(self, data: bytes) -> bytes:
        return data


class DecodeWorker(RawBytesWorker):
    def __init__(self) -> None:
        super().__init__()
        config = json.loads(Path(os.environ[MODEL_VARIABLE], "model.json").read_text())
        self._size = (config["preprocessing"]["size_px"],) * 2

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> bytes:
        return Image.open(io.BytesIO(data)).convert("RGB").resize(self._size).tobytes()


class InferenceWorker(RawBytesWorker):
    def __init__(self) -> None:
        # Only this stage needs torch.
        from benchmarks.serving.baselines._cuda_graphs import GraphedNetwork
        from demur_scoring.model.artifact import Model

        super().__init__()
        model = Model.load(os.environ[MODEL_VARIABLE])
        self._labels = model.labels
        batch_size = int(os.environ["BASELINE_BATCH_SIZE"])
        self._network = GraphedNetwork(model, os.environ[DEVICE_VARIABLE], batch_size)

    def forward(self, data: list[bytes]) -> list[dict[str, object]]:
        return [
            {"decision": self._labels[row[1] > row[0]], "confidence": max(row)}
            for row in self._network.predict(data)
        ]
