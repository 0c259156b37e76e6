"""The network as a tuned deployment runs it: fp16, channels last, replayed from CUDA graphs."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from demur_scoring.model.artifact import Model
from demur_scoring.networks.classifier import load_classifier

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class GraphedNetwork:
    """Pads each batch to the next captured size. Without a GPU it runs eagerly, for dry runs."""

    def __init__(self, model: Model, device: str, max_batch_size: int) -> None:
        torch.backends.cudnn.benchmark = True
        classifier = load_classifier(model).to(device)
        self._scale = (1 / (255 * classifier.std)).half()
        self._shift = (-classifier.mean / classifier.std).half()
        self._network = classifier.network.to(torch.float16, memory_format=torch.channels_last)
        size_px = model.preprocessing.size_px
        shape = (max_batch_size, size_px, size_px, 3)
        self._staging = torch.zeros(shape, dtype=torch.uint8, pin_memory=device == "cuda")
        self._pixels = torch.randint(256, shape, dtype=torch.uint8, device=device)
        sizes = [size for size in BATCH_SIZES if size <= max_batch_size and device == "cuda"]
        self._graphs = {size: self._capture_graph(size) for size in sizes}

    def predict(self, images: Sequence[bytes]) -> list[list[float]]:
        """Return the class probabilities of each image, given as its raw RGB bytes."""
        image_count, staging = len(images), self._staging.flatten(1).numpy()
        for index, image in enumerate(images):
            staging[index] = np.frombuffer(image, np.uint8)
        self._pixels[:image_count].copy_(self._staging[:image_count], non_blocking=True)
        if not self._graphs:
            return self._forward(image_count).tolist()
        graph, probabilities = self._graphs[
            min(size for size in self._graphs if size >= image_count)
        ]
        graph.replay()
        return probabilities[:image_count].tolist()

    def measure_rate(self, duration_s: float = 1) -> float:
        """Return the images per second at the largest batch size, from pixels on the GPU."""
        batch_size = max(self._graphs)
        image_count, started_at = 0, time.perf_counter()
        while (elapsed_s := time.perf_counter() - started_at) < duration_s:
            self._graphs[batch_size][0].replay()
            torch.cuda.synchronize()
            image_count += batch_size
        return image_count / elapsed_s

    @torch.no_grad()
    def _forward(self, batch_size: int) -> torch.Tensor:
        images = torch.addcmul(self._shift, self._pixels[:batch_size].half(), self._scale)
        features = self._network.forward_features(images.permute(0, 3, 1, 2))
        return self._network.forward_head(features).float().softmax(1)

    def _capture_graph(self, batch_size: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._forward(batch_size)
        with torch.cuda.graph(graph, stream=stream):
            probabilities = self._forward(batch_size)
        return graph, probabilities
