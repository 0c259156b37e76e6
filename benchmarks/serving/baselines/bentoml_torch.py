"""BentoML, with eager torch. Its adaptive batching takes lists, not a raw image, so it is off."""

import os
import sys

import bentoml
from PIL.Image import Image

ROUTE = "/predict"


def list_configs(cpu_count: int) -> list[dict[str, object]]:
    return [{"worker_count": cpu_count}]


def run_server(port: int, worker_count: int) -> None:
    os.environ["BASELINE_WORKER_COUNT"] = str(worker_count)
    options = ["--host=127.0.0.1", f"--port={port}"]
    os.execv(
        sys.executable, [sys.executable, "-m", "bentoml", "serve", f"{__name__}:Api", *options]
    )


@bentoml.service(
    workers=int(os.getenv("BASELINE_WORKER_COUNT", 1)), logging={"access": {"enabled": False}}
)
class Api:
    def __init__(self) -> None:
        from benchmarks.serving.baselines._eager import EagerModel  # Only workers need torch.

        self._model = EagerModel()

    @bentoml.api
    def predict(self, image: Image, /) -> dict:
        return self._model.predict_batch([self._model.transform(image.convert("RGB"))])[0]
