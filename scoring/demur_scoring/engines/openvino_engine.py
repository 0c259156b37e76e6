"""The CPU engine. The only module that may import OpenVINO."""

import queue
import re
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from demur_core.errors import ModelError
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.engines.base import ImageBatch
from demur_scoring.engines.feature_tap import FeatureTap, find_feature_taps
from demur_scoring.images.input_format import InputPixels
from demur_scoring.model.artifact import GRAPH_FILE, Model
from demur_scoring.model.weights import WeightsMapping
from demur_scoring.outputs import EngineOutputs

# Importing OpenVINO sends usage data through this package, and uses a silent stub if it
# cannot be imported. An entry of None makes that import fail.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino.opset13 as opset  # noqa: E402
import openvino.passes  # noqa: E402
from openvino import frontend  # noqa: E402

_COMPILE_PROPERTIES = {
    "INFERENCE_PRECISION_HINT": "f32",  # The default is bf16 on a CPU that supports it.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "ENABLE_CPU_PINNING": False,  # Every worker process would be pinned to the same core.
}
# The semaphore is not fair: without spare copies, one API key's threads could starve another's.
_SPARE_COPY_COUNT = 2
_BOILERPLATE_PATTERN = re.compile(r"\.[ch]pp:\d+|^Summary|^FrontEnd API|^To facilitate|https?:")
_MAX_CAUSE_LENGTH = 500
_OPENVINO_ERRORS = (
    RuntimeError,
    UnicodeDecodeError,  # The message quotes a corrupt name.
    frontend.GeneralFailure,
    frontend.InitializationFailure,
    frontend.NotImplementedFailure,
    frontend.OpConversionFailure,
    frontend.OpValidationFailure,
)


class OpenVinoEngine:
    """Each image runs on its caller's thread, so a score depends on neither batch nor load.

    Each concurrent caller gets a compiled copy of the model, up to the CPU count plus two.
    `thread_count` copies are compiled in advance, and the others on demand.

    Raises:
        ModelError: The graph is invalid, or does not match the weights.
    """

    device = "cpu"
    batch_sizes: tuple[int, ...] = (1,)

    def __init__(self, model: Model, thread_count: int) -> None:
        self._model = model
        self._idle_copies = deque(_compile_copy(model) for _ in range(max(thread_count, 1)))
        self.embedding_width = self._idle_copies[0].embedding_width
        self._copy_semaphore = threading.Semaphore(
            max(thread_count, get_available_cpu_count()) + _SPARE_COPY_COUNT
        )

    def infer(self, images: ImageBatch) -> EngineOutputs:
        [pixels] = images
        with self._copy_semaphore:
            try:
                compiled = self._idle_copies.pop()
            except IndexError:
                compiled = _compile_copy(self._model)
            outputs = compiled.infer_image(pixels)
            self._idle_copies.append(compiled)
        return EngineOutputs.from_array(self._model.kind, outputs, self.embedding_width)


class SharedOpenVinoEngine:
    """The engine of a large model: one compiled model, with a single-threaded stream for each core.

    OpenVINO repacks the weights for each compiled model, but shares them between its streams. An
    image still runs alone on one thread, so a score depends on neither batch nor load.

    Raises:
        ModelError: The graph is invalid or does not match the weights, or their file has changed.
    """

    device = "cpu"
    batch_sizes: tuple[int, ...] = (1,)

    def __init__(self, model: Model, mapping: WeightsMapping) -> None:
        self._model, self._mapping = model, mapping
        stream_count = get_available_cpu_count()
        compiled = _compile_graph(read_graph(model), stream_count)
        self._idle_requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        for _ in range(stream_count):
            request = _Request(compiled.create_infer_request(), is_asynchronous=True)
            self._idle_requests.put(request)
        self.embedding_width = request.embedding_width
        mapping.release_pages()  # Inference reads the repacked weights.

    def infer(self, images: ImageBatch) -> EngineOutputs:
        [pixels] = images
        request = self._idle_requests.get()
        try:
            self._mapping.check_unchanged()  # Reading a truncated file would end the process.
            outputs = request.infer_image(pixels)
            self._mapping.check_unchanged()
        finally:
            self._idle_requests.put(request)
        return EngineOutputs.from_array(self._model.kind, outputs, self.embedding_width)


def _compile_copy(model: Model) -> _Request:
    return _Request(_create_request(read_graph(model)))


class _Request:
    """An asynchronous request runs on any idle stream; another runs on the caller's thread."""

    def __init__(self, request: openvino.InferRequest, is_asynchronous: bool = False) -> None:
        self._request, self._is_asynchronous = request, is_asynchronous
        self._pixels = self._request.get_input_tensor().data
        self._outputs = [tensor.data for tensor in self._request.output_tensors]
        self.embedding_width = sum(output.shape[1] for output in self._outputs[1:])

    def infer_image(self, pixels: InputPixels) -> NDArray[np.float32]:
        self._pixels[:] = pixels
        if self._is_asynchronous:
            self._request.start_async()
            self._request.wait()
        else:
            self._request.infer(share_outputs=True)
        return np.concatenate(self._outputs, axis=1)


def read_graph(model: Model) -> openvino.Model:
    """Return the graph of `model` for one image, with constant weights.

    Its results are the network's outputs and, if it has feature taps, the embedding.

    Raises:
        ModelError: The graph is invalid, or does not match the weights.
    """
    with _translate_openvino_error():
        graph = _embed_weights(openvino.Core().read_model(model.graph), model)
        if (embedding := _build_embedding(graph)) is not None:
            graph.add_results([opset.result(embedding)])
    return graph


def compute_graph_outputs(model: Model, images: ImageBatch) -> list[NDArray[np.float32]]:
    """Return each output of a graph that has any outputs, flattened to one row for each image.

    Raises:
        ModelError: The graph cannot be run.
    """
    with _translate_openvino_error():
        request = _create_request(_embed_weights(openvino.Core().read_model(model.graph), model))
        results = [request.infer(pixels[np.newaxis]).to_tuple() for pixels in images]
    return [np.reshape(rows, (len(images), -1)) for rows in zip(*results, strict=True)]


def _create_request(graph: openvino.Model) -> openvino.InferRequest:
    with _translate_openvino_error():
        return _compile_graph(graph, stream_count=1).create_infer_request()


def _compile_graph(graph: openvino.Model, stream_count: int) -> openvino.CompiledModel:
    threads = {"NUM_STREAMS": stream_count, "INFERENCE_NUM_THREADS": stream_count}
    with _translate_openvino_error():
        return openvino.Core().compile_model(graph, "CPU", _COMPILE_PROPERTIES | threads)


@contextmanager
def _translate_openvino_error() -> Iterator[None]:
    try:
        yield
    except _OPENVINO_ERRORS as error:
        # The other lines locate the error in OpenVINO's source, or refer to its manual.
        lines = [line.strip("- ") for line in str(error).splitlines()]
        causes = [line for line in lines if line and not _BOILERPLATE_PATTERN.search(line)]
        cause = " ".join(dict.fromkeys(causes or lines))[-_MAX_CAUSE_LENGTH:]
        raise ModelError(f"{GRAPH_FILE} cannot be run: {cause}") from error


def find_tap_weight_names(model: Model) -> list[str]:
    """Return the name in `model.weights` of each layer whose input is part of the embedding."""
    graph = openvino.Core().read_model(model.graph)
    taps = find_feature_taps(graph.input("pixels").get_node(), graph)
    return [tap.get_weight_name() for tap in taps]


def _build_embedding(graph: openvino.Model) -> openvino.Node | None:
    """Return a node of shape (1, F) for `graph`, whose only input is one image; None if no tap."""
    taps = find_feature_taps(graph.get_parameters()[0], graph)
    return opset.concat([_pool_features(tap) for tap in taps], 1) if taps else None


def _pool_features(tap: FeatureTap) -> openvino.Node:
    """Return a node of shape (1, `tap.width`): the mean of each channel of the tap's input."""
    features = tap.layer.input_value(0)
    axes = np.delete(np.arange(len(features.get_shape())), tap.channel_axis)
    # Without the batch axis of feature maps, the reduction keeps their blocked memory layout.
    means = opset.reduce_mean(features, axes[1:] if tap.channel_axis == 1 else axes, keep_dims=True)
    row = opset.convert(opset.reshape(means, [1, -1], special_zero=False), "f32")
    return opset.slice(row, [0], [tap.width], [1], [1])


def _embed_weights(graph: openvino.Model, model: Model) -> openvino.Model:
    """Turn the graph's weight inputs into constants, which the compiler folds and lays out."""
    input_format = model.preprocessing.input_format
    tensors = model.tensors | {"pixels": np.empty((1, *input_format.shape), input_format.dtype)}
    for parameter in graph.get_parameters():
        name = parameter.get_friendly_name()
        if name not in tensors or list(parameter.shape) != list(tensors[name].shape):
            raise ModelError(f"the model's files do not belong together: {name} does not match")
        if name != "pixels":
            constant = openvino.op.Constant(tensors[name], shared_memory=True)
            parameter.output(0).replace(constant.output(0))
    graph = openvino.Model(graph.get_results(), [graph.input("pixels").get_node()])
    if model.is_large:
        _fuse_weight_transposes(graph)
    # Folded before compilation, which selects integer kernels only where the scales are constants.
    passes = openvino.passes.Manager()
    passes.register_pass(openvino.passes.ConstantFolding())
    passes.run_passes(graph)
    return graph


def _fuse_weight_transposes(graph: openvino.Model) -> None:
    """Let each matrix product transpose its own weights, since folding would copy them."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() != "MatMul" or any(node.get_attributes().values()):
            continue
        transpose = node.input_value(1).get_node()
        if transpose.get_type_name() != "Transpose":
            continue
        weights, order = (value.get_node() for value in transpose.input_values())
        is_constant = weights.get_type_name() == order.get_type_name() == "Constant"
        if is_constant and order.get_data().tolist() == [1, 0]:
            product = opset.matmul(node.input_value(0), weights, False, transpose_b=True)
            node.output(0).replace(product.output(0))
