"""The CUDA engine. It also runs on a CPU, without graphs, for fp16 models and for tests."""

import queue
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from demur_scoring.engines.base import GPU_CONCURRENCY, ImageBatch
from demur_scoring.engines.cuda_graphs import CudaGraphRunner, cuda_setup_lock
from demur_scoring.engines.feature_tap import MAX_TAP_WIDTH
from demur_scoring.engines.openvino_engine import find_tap_weight_names
from demur_scoring.engines.torch_graph import TorchGraph
from demur_scoring.images.input_format import InputFormat
from demur_scoring.model.artifact import Model
from demur_scoring.model.config import ONNX_GRAPH
from demur_scoring.networks.classifier import Classifier, load_classifier
from demur_scoring.outputs import EngineOutputs

_CPU_BATCH_SIZES = (1, 4, 16)
_CUDA_BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_CUDA_BATCH_PIXELS = {"fp32": 2**22, "fp16": 2**23}
_PROBE_IMAGE_COUNT = 4


class _Runner(Protocol):
    def run_batch(self, images: ImageBatch, batch_size: int) -> NDArray[np.float32]:
        """Return the output rows of `images`, padded to `batch_size`. Not thread-safe."""


class TorchEngine:
    """Pads each batch to the next of `batch_sizes`. On a GPU, concurrent callers overlap."""

    batch_sizes: tuple[int, ...]

    def __init__(self, model: Model, device: str) -> None:
        # TF32 has a 10-bit mantissa, whose rounding error can move a score across its threshold.
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        self.device = device
        self._kind = model.kind
        self._idle_runners: queue.SimpleQueue[_Runner] = queue.SimpleQueue()
        if model.config.architecture.name == ONNX_GRAPH:
            self._load_graph(model)
        else:
            self._load_classifier(model)

    def _load_graph(self, model: Model) -> None:
        graph, input_format = TorchGraph(model), model.preprocessing.input_format
        self.embedding_width = graph.embedding_width
        with cuda_setup_lock, torch.no_grad():
            graph.load_weights(self.device)
            if self.device == "cpu":
                self.batch_sizes = _CPU_BATCH_SIZES
                self._idle_runners.put(
                    _EagerRunner(graph.forward, _CPU_BATCH_SIZES[-1], input_format)
                )
                return
            self.batch_sizes = _get_cuda_batch_sizes("fp32", input_format)
            for _ in range(GPU_CONCURRENCY):
                self._idle_runners.put(
                    CudaGraphRunner(graph.forward, self.batch_sizes, input_format)
                )

    def _load_classifier(self, model: Model) -> None:
        classifier, device = load_classifier(model), self.device
        precision, input_format = model.config.precision, model.preprocessing.input_format
        reference_size = get_reference_batch_size(input_format)
        forward: Callable[[Tensor], Tensor] = classifier.forward
        recorder = _EmbeddingRecorder(classifier, find_tap_weight_names(model), input_format)
        self.embedding_width = recorder.width
        if device == "cpu":
            sizes = () if precision == "fp16" else _CPU_BATCH_SIZES
            self.batch_sizes = (*(size for size in sizes if size < reference_size), reference_size)
            if precision == "fp16":
                forward = partial(_forward_fp16, classifier, reference_size)
            forward = partial(recorder.append_embedding, forward)
            self._idle_runners.put(_EagerRunner(forward, reference_size, input_format))
            return
        self.batch_sizes = _get_cuda_batch_sizes(precision, input_format)
        with cuda_setup_lock, torch.no_grad():
            classifier.to(device)
            if precision == "fp16":
                probe = _create_probe_images(input_format).to(device)
                cast_feature_weights(classifier, probe)
                self.batch_sizes = select_invariant_batch_sizes(
                    partial(_compute_fp16_features, classifier),
                    probe,
                    self.batch_sizes,
                    reference_size,
                )
                forward = partial(_forward_fp16, classifier, self.batch_sizes[-1])
            forward = partial(recorder.append_embedding, forward)
            for _ in range(GPU_CONCURRENCY):
                self._idle_runners.put(CudaGraphRunner(forward, self.batch_sizes, input_format))

    def infer(self, images: ImageBatch) -> EngineOutputs:
        batch_size = min(size for size in self.batch_sizes if size >= len(images))
        runner = self._idle_runners.get()
        try:
            rows = runner.run_batch(images, batch_size)
            return EngineOutputs.from_array(self._kind, rows, self.embedding_width)
        finally:
            self._idle_runners.put(runner)


def _get_cuda_batch_sizes(precision: str, input_format: InputFormat) -> tuple[int, ...]:
    max_size = max(1, _MAX_CUDA_BATCH_PIXELS[precision] // input_format.pixel_count)
    return tuple(size for size in _CUDA_BATCH_SIZES if size <= max_size)


def get_reference_batch_size(input_format: InputFormat) -> int:
    """Return the batch size whose kernels define an fp16 model. Stored models depend on it."""
    return max(1, min(64, 2**21 // input_format.pixel_count))


def select_invariant_batch_sizes(
    compute_features: Callable[[Tensor], Tensor],
    probe: Tensor,
    candidates: Sequence[int],
    reference_size: int,
) -> tuple[int, ...]:
    """Return `reference_size`, and the `candidates` whose `probe` features are bit-identical to it.

    Another batch size may get kernels that sum in another order. In fp16 that would change the
    score, which would then depend on the load. Every index of the batch is compared.
    """

    def iter_features(batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(probe), batch_size):
            indices = torch.arange(start, start + batch_size) % len(probe)
            yield indices, compute_features(probe[indices])

    expected = torch.cat([features for _, features in iter_features(reference_size)])
    invariant_sizes = {
        size
        for size in candidates
        if all(features.equal(expected[indices]) for indices, features in iter_features(size))
    }
    return tuple(sorted(invariant_sizes | {reference_size}))


def cast_feature_weights(classifier: Classifier, images: Tensor) -> None:
    """Store weights in the dtype and layout to which autocast would convert them in every pass."""

    def cast_weights(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.to(torch.float16)
        if type(layer) is nn.Conv2d and inputs[0].is_contiguous(memory_format=torch.channels_last):
            layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)

    # Subclasses are excluded, since they may transform their weights in fp32 first.
    layers = [layer for layer in classifier.modules() if type(layer) in (nn.Conv2d, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(cast_weights) for layer in layers]
    _compute_fp16_features(classifier, images)  # The head is not called, and so stays in fp32.
    for hook in hooks:
        hook.remove()


def _compute_fp16_features(classifier: Classifier, pixels: Tensor) -> Tensor:
    with torch.autocast(pixels.device.type, torch.float16, cache_enabled=False):
        return classifier.forward_features(pixels)


def _forward_fp16(classifier: Classifier, head_batch_size: int, pixels: Tensor) -> Tensor:
    """Run the fp32 head, which is cheap, at `head_batch_size`, so that its rounding is constant."""
    features = _compute_fp16_features(classifier, pixels).float()
    padded = nn.functional.pad(features, (0, 0, 0, head_batch_size - len(pixels)))
    return classifier.forward_head(padded)[: len(pixels)]


def _create_probe_images(input_format: InputFormat) -> Tensor:
    shape = (_PROBE_IMAGE_COUNT, *input_format.shape)
    dtype = getattr(torch, input_format.dtype)
    return torch.randint(256, shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


class _EmbeddingRecorder:
    """Pools the inputs of the layers that have the weights `weight_names`. Not thread-safe.

    Attributes:
        width: The number of pooled channels. It is 0 if the network uses one of the weights
            without calling its module.
    """

    def __init__(
        self, classifier: Classifier, weight_names: Sequence[str], input_format: InputFormat
    ) -> None:
        self._channel_means: dict[nn.Module, Tensor] = {}
        paths = [name.rpartition(".")[0] for name in weight_names]
        self._layers = [classifier.get_submodule(path) for path in paths]
        for layer in self._layers:
            layer.register_forward_pre_hook(self._record_input)
        with torch.no_grad():
            classifier.forward_features(_create_probe_images(input_format)[:1])
        if len(self._channel_means) < len(self._layers):
            self._layers = []
        self.width = sum(self._channel_means[layer].shape[1] for layer in self._layers)

    def append_embedding(self, forward: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        """Return `forward(pixels)`, with the embedding as its last columns."""
        outputs = forward(pixels)
        # Windowed attention has several rows for each image.
        means = [
            torch.unflatten(self._channel_means[layer], 0, (len(pixels), -1))
            for layer in self._layers
        ]
        return torch.cat([outputs, *(rows.mean(dim=1) for rows in means)], dim=1)

    def _record_input(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        positions = features.reshape(len(features), -1, features.shape[-1])[..., :MAX_TAP_WIDTH]
        self._channel_means[layer] = positions.mean(dim=1, dtype=torch.float32)


class _EagerRunner:
    """Calls `forward` directly, on the CPU."""

    def __init__(
        self, forward: Callable[[Tensor], Tensor], max_size: int, input_format: InputFormat
    ) -> None:
        self._forward = forward
        dtype = getattr(torch, input_format.dtype)
        self._pixels = torch.zeros((max_size, *input_format.shape), dtype=dtype)

    def run_batch(self, images: ImageBatch, batch_size: int) -> NDArray[np.float32]:
        self._pixels.numpy()[: len(images)] = images
        with torch.no_grad():
            return self._forward(self._pixels[:batch_size])[: len(images)].numpy()
