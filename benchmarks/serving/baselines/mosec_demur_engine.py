"""mosec, with Pillow for decoding and demur's engine instead of torch."""

import io
import os

import numpy as np
from PIL import Image

from benchmarks.serving.baselines import MODEL_VARIABLE, mosec_torch
from demur_scoring.engines.factory import create_engine
from demur_scoring.model.artifact import Model
from demur_scoring.postprocessing import score_outputs

ROUTE = mosec_torch.ROUTE
list_configs = mosec_torch.list_configs


def run_server(port: int, worker_count: int, batch_size: int) -> None:
    mosec_torch.run_mosec(InferenceWorker, port, worker_count, batch_size)


class InferenceWorker(mosec_torch.ImageWorker):
    def __init__(self) -> None:
        super().__init__()
        self._model = Model.load(os.environ[MODEL_VARIABLE])
        self._engine = create_engine(self._model, "cpu", thread_count=1)

    def predict_images(self, images: list[bytes]) -> list[dict[str, object]]:
        model = self._model
        size = (model.preprocessing.size_px,) * 2
        pixels = [
            np.asarray(Image.open(io.BytesIO(image)).convert("RGB").resize(size))
            for image in images
        ]
        scores = [score_outputs(model.kind, self._engine.infer([array]))[0] for array in pixels]
        return [
            {"decision": model.labels[score.y_pred], "confidence": score.confidence}
            for score in scores
        ]
