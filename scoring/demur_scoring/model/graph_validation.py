"""Checks that an ONNX graph is deterministic and reads no other file, before an engine loads it."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError, Message

from demur_core.errors import ModelError

_RANDOM_OPERATOR_PREFIXES = ("Random", "Bernoulli", "Multinomial")


def iter_messages[M: Message](root: Message, message_type: type[M]) -> Iterator[M]:
    """Yield each `message_type` under `root`, including those of subgraphs and functions."""
    if isinstance(root, message_type):
        yield root
    if isinstance(root, onnx.TensorProto):  # `ListFields` would copy its data.
        return
    for field, value in root.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from iter_messages(child, message_type)


def parse_graph(content: bytes | memoryview, file_name: str) -> onnx.ModelProto:
    """Parse the ONNX file `file_name` from its `content`, without reading external data.

    Raises:
        ModelError: `content` is not an ONNX model, or has a random operator.
    """
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise ModelError(f"{file_name} is corrupt, or is not an ONNX file") from error
    if not (proto.graph.node and proto.graph.output and proto.opset_import):
        raise ModelError(f"{file_name} is corrupt: it lacks a graph, an output or an opset")
    for node in iter_messages(proto, onnx.NodeProto):
        if str(node.op_type).startswith(_RANDOM_OPERATOR_PREFIXES):
            raise ModelError(
                f"{file_name} has the random operator {node.op_type!r}, but a score must depend "
                "only on the image. Export the network in evaluation mode, without augmentation"
            )
    return proto


def has_external_data(tensor: onnx.TensorProto) -> bool:
    """Return whether `tensor` refers to another file."""
    return tensor.data_location == onnx.TensorProto.EXTERNAL or bool(tensor.external_data)


def validate_stored_graph(content: bytes, file_name: str) -> None:
    """Check the graph of a model directory.

    Raises:
        ModelError: `parse_graph` refuses it, a node is malformed, or a tensor refers to another
            file. The fingerprint would not cover that file, which could be any on the server.
    """
    proto = parse_graph(content, file_name)
    if any(map(has_external_data, iter_messages(proto, onnx.TensorProto))):
        raise ModelError(f"{file_name} refers to external data. Import it with `demur package`")
    try:
        _check_nodes(proto)
    except (onnx.checker.ValidationError, ValueError, TypeError) as error:
        raise ModelError(f"{file_name} is corrupt: {str(error).splitlines()[0]}") from error


def _check_nodes(proto: onnx.ModelProto) -> None:
    """Check each standard operator against its schema, since OpenVINO crashes on a missing input.

    `check_model` would also refuse files that run well, such as those with unsorted nodes.
    """
    opsets = {opset.domain: opset.version for opset in proto.opset_import}
    version = opsets.get("", opsets.get("ai.onnx", 0))
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version}
    for node in iter_messages(proto.graph, onnx.NodeProto):
        # A subgraph's nodes are checked one by one, since they use the names of the outer graph.
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if not (node.domain or has_subgraph) and onnx.defs.has(node.op_type, version):
            onnx.checker.check_node(node, context)
