"""Reading a user's ONNX file: its weights go to a safetensors file, one tensor at a time."""

import json
import math
import stat
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from demur_core.errors import ModelError
from demur_scoring.model.graph_validation import has_external_data, iter_messages, parse_graph
from demur_scoring.model.weights import LARGE_WEIGHTS_BYTES, check_weights_size

SOURCE_PREFIX = "source/"
"""Added to every tensor name, so that none collides with a name that demur adds."""

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)

_MIN_OPSET = 7  # The first with NumPy's broadcasting.
_MAX_PROTOBUF_BYTES = 2**31 - 1
# Smaller tensors stay in the graph, where an operator may require a constant: a scale or a bound.
_MIN_WEIGHT_SIZE = 65


def read_source_graph(path: Path, weights_path: Path) -> onnx.ModelProto:
    """Return the graph of `path` in fp32, with its weights as inputs and its functions inlined.

    The weights are written to `weights_path`. Every tensor name starts with `SOURCE_PREFIX`, and
    the first input is the image.

    Raises:
        ModelError: The file is corrupt or has a random operator, or its external data is missing
            or outside its directory.
    """
    proto = _parse_file(path)
    opset = max((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset < _MIN_OPSET:
        raise ModelError(f"the ONNX file has opset {opset}: export it with {_MIN_OPSET} or later")
    try:
        weights = _extract_weights(proto.graph)
        size_bytes = sum(4 * math.prod(tensor.dims) for tensor in weights.values())
        check_weights_size(size_bytes)
        is_large = size_bytes > LARGE_WEIGHTS_BYTES
        transposed_names = _insert_transposes(proto, weights) if is_large else set()
        shapes = {
            name: list(tensor.dims)[:: -1 if name in transposed_names else 1]
            for name, tensor in weights.items()
        }
        _write_weights(weights, shapes, transposed_names, path.parent, weights_path)
        _convert_to_fp32(proto, path.parent)
        # Parsed anew, since a message keeps the memory of the fields that were removed from it.
        proto = onnx.ModelProto.FromString(proto.SerializeToString())
        _require_one_input(proto.graph)
        proto.graph.input.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in shapes.items()
        )
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
        _add_name_prefix(proto.graph)
    except ModelError:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the ONNX file is corrupt: {error}") from error
    return proto


def _parse_file(path: Path) -> onnx.ModelProto:
    size_bytes = path.stat().st_size
    if size_bytes > _MAX_PROTOBUF_BYTES:
        raise ModelError("an ONNX file cannot exceed 2 GiB: save its weights as external data")
    # Mapped rather than read, so that the parsed message is the only copy of the weights.
    content = np.memmap(path, mode="r").data if size_bytes else b""
    return parse_graph(content, "the ONNX file")


def _require_one_input(graph: onnx.GraphProto) -> None:
    if len(graph.input) != 1:
        names = [value.name for value in graph.input]
        raise ModelError(f"the ONNX graph must have the image as its only input, but has {names}")


def _extract_weights(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    """Remove the large floating-point constants from `graph`, and return them by name."""

    def is_weight(tensor: TensorProto) -> bool:
        return tensor.data_type in FLOAT_TYPES and math.prod(tensor.dims) >= _MIN_WEIGHT_SIZE

    initializer_names = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in initializer_names:
            del graph.input[index]
    weights = {}
    for index in reversed(range(len(graph.initializer))):
        if is_weight(tensor := graph.initializer[index]):
            weights[tensor.name] = graph.initializer.pop(index)
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        is_constant = node.op_type == "Constant" and node.attribute and node.output
        if is_constant and is_weight(node.attribute[0].t):
            weights[node.output[0]] = graph.node.pop(index).attribute[0].t
    return dict(sorted(weights.items()))


def _insert_transposes(proto: onnx.ModelProto, weights: dict[str, TensorProto]) -> set[str]:
    """Make the graph expect the matrices of its products transposed, and return their names.

    OpenVINO reads that layout from the mapped file, and would keep a copy of any other.
    """
    use_counts = Counter(
        name for node in iter_messages(proto, onnx.NodeProto) for name in node.input
    )
    names = set()
    for index in reversed(range(len(proto.graph.node))):
        node = proto.graph.node[index]
        name = node.input[1] if node.op_type == "MatMul" and len(node.input) == 2 else ""
        if name in weights and len(weights[name].dims) == 2 and use_counts[name] == 1:
            names.add(name)
            node.input[1] = f"{name}/transposed"
            transpose = helper.make_node("Transpose", [name], [node.input[1]], perm=[1, 0])
            proto.graph.node.insert(index, transpose)
    return names


def _write_weights(
    weights: dict[str, TensorProto],
    shapes: dict[str, list[int]],
    transposed_names: set[str],
    source_directory: Path,
    path: Path,
) -> None:
    """Write fp32 safetensors. The library's own writer needs every tensor in memory at once."""
    entries, offset = {}, 0
    for name, tensor in weights.items():
        start, offset = offset, offset + 4 * math.prod(tensor.dims)
        entry = {"dtype": "F32", "shape": shapes[name], "data_offsets": [start, offset]}
        entries[SOURCE_PREFIX + name] = entry
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in weights.items():
            array = _read_tensor(tensor, source_directory).astype("<f4", copy=False)
            if np.isnan(array).any():
                raise ModelError(f"the weight {name!r} is not finite")
            (np.ascontiguousarray(array.T) if name in transposed_names else array).tofile(file)


def _read_tensor(tensor: TensorProto, source_directory: Path) -> NDArray[Any]:
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"{tensor.name!r} has a negative dimension")
    if not has_external_data(tensor):
        return numpy_helper.to_array(tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _resolve_external_path(entries.get("location", ""), source_directory)
    item_size = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", math.prod(tensor.dims) * item_size))
    if not 0 <= offset <= offset + length <= path.stat().st_size:
        raise ModelError(f"the external data file {path.name!r} is truncated at {tensor.name!r}")
    with path.open("rb") as file:
        file.seek(offset)
        internal = TensorProto(
            data_type=tensor.data_type, dims=tensor.dims, raw_data=file.read(length)
        )
    return numpy_helper.to_array(internal)


def _resolve_external_path(location: str, source_directory: Path) -> Path:
    directory = source_directory.resolve()
    path = (directory / location).resolve()
    if Path(location).is_absolute() or not path.is_relative_to(directory):
        raise ModelError(
            f"the external data {location!r} is outside the ONNX file's directory. "
            "Copy it into that directory, rather than linking to it"
        )
    if not path.exists():
        raise ModelError(f"the external data file {location!r} is missing beside the ONNX file")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        raise ModelError(
            f"the external data {location!r} is a hard link or is not a regular file: copy it"
        )
    return path


def _convert_to_fp32(proto: onnx.ModelProto, source_directory: Path) -> None:
    """Make every remaining tensor internal, and every floating-point tensor and cast fp32."""
    for tensor in list(iter_messages(proto, TensorProto)):
        is_float = tensor.data_type in FLOAT_TYPES
        if is_float or has_external_data(tensor):
            array = _read_tensor(tensor, source_directory)
            converted = array.astype(np.float32) if is_float else array
            tensor.CopyFrom(numpy_helper.from_array(converted, tensor.name))
    for node in iter_messages(proto, onnx.NodeProto):
        for attribute in node.attribute if node.op_type == "Cast" else ():
            if attribute.name == "to" and attribute.i in FLOAT_TYPES:
                attribute.i = TensorProto.FLOAT
    for tensor_type in iter_messages(proto, onnx.TypeProto.Tensor):
        if tensor_type.elem_type in FLOAT_TYPES:
            tensor_type.elem_type = TensorProto.FLOAT
    for graph in list(iter_messages(proto, onnx.GraphProto)):
        graph.ClearField("value_info")  # Its shapes are those of another batch size.


def _add_name_prefix(graph: onnx.GraphProto) -> None:
    for node in iter_messages(graph, onnx.NodeProto):
        for names in (node.input, node.output):
            names[:] = [name and SOURCE_PREFIX + name for name in names]
        for debug_field in ("doc_string", "metadata_props"):  # They hold the exporter's file paths.
            node.ClearField(debug_field)
    for value in iter_messages(graph, onnx.ValueInfoProto):
        value.name = SOURCE_PREFIX + value.name
    for tensor in iter_messages(graph, TensorProto):
        tensor.name = SOURCE_PREFIX + tensor.name
