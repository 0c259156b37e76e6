"""The model as the baselines' own examples run it: Pillow, torchvision and eager torch."""

import io
import os

import torch
from PIL import Image
from torchvision import transforms

from benchmarks.serving.baselines import DEVICE_VARIABLE, MODEL_VARIABLE
from demur_scoring.model.artifact import Model
from demur_scoring.networks.classifier import load_classifier


class EagerModel:
    def __init__(self, thread_count: int = 1) -> None:
        torch.set_num_threads(thread_count)
        model = Model.load(os.environ[MODEL_VARIABLE])
        preprocessing = model.preprocessing
        self._labels = model.labels
        self._device = os.environ[DEVICE_VARIABLE]
        self._network = load_classifier(model).network.eval().to(self._device)
        self.transform = transforms.Compose(
            [
                transforms.Resize((preprocessing.size_px,) * 2),
                transforms.ToTensor(),
                transforms.Normalize(preprocessing.mean, preprocessing.std),
            ]
        )

    def predict_image(self, image: bytes) -> dict[str, object]:
        return self.predict_batch([self.decode_image(image)])[0]

    def decode_image(self, image: bytes) -> torch.Tensor:
        return self.transform(Image.open(io.BytesIO(image)).convert("RGB"))

    @torch.inference_mode()
    def predict_batch(self, images: list[torch.Tensor]) -> list[dict[str, object]]:
        network, batch = self._network, torch.stack(images).to(self._device)
        logits = network.forward_head(network.forward_features(batch))
        confidences, classes = logits.softmax(1).max(1)
        pairs = zip(classes.tolist(), confidences.tolist(), strict=True)
        return [{"decision": self._labels[y], "confidence": confidence} for y, confidence in pairs]
