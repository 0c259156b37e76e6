"""Selecting a source's output, and the nodes that turn it into the logits of two classes."""

from collections.abc import Mapping

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from demur_core.errors import BadInput
from demur_scoring.export.onnx_builder import GraphBuilder
from demur_scoring.export.onnx_source import SOURCE_PREFIX
from demur_scoring.export.options import ImportOptions

type ProbeOutputs = Mapping[str, NDArray[np.float32]]
"""By output name: its values (image count, K) on the probe images."""

_ACTIVATIONS = ("Softmax", "Sigmoid")
_VIEW_OPERATORS = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# What may follow the activation in an ensemble, or where one class is selected.
_COMBINING_OPERATORS = (
    *("Gather", "Slice", "Split", "Concat", "Transpose", "Add", "Sub", "Mul", "Div", "Max"),
    *("Sum", "Mean", "ReduceMean", "ReduceSum", "ReduceMax", "Clip", "Neg"),
    *("GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool"),
)
_LINEAR_OPERATORS = {"Gemm", "MatMul", "Conv", "BatchNormalization"}
_SUM_TOLERANCE = 1e-3
_MIN_PROBABILITY = 1e-30  # Keeps the logarithm finite.


def remove_unused_outputs(graph: onnx.GraphProto, output_name: str | None) -> None:
    """Keep only `output_name`, or every floating-point output if it is None.

    Raises:
        BadInput: No output remains.
    """
    names = [output.name.removeprefix(SOURCE_PREFIX) for output in graph.output]
    for index, name in reversed(list(enumerate(names))):
        element_type = graph.output[index].type.tensor_type.elem_type
        if output_name not in (None, name) or element_type != TensorProto.FLOAT:
            del graph.output[index]
    if not graph.output:
        subject = f"output {output_name!r}" if output_name else "output"
        raise BadInput(f"the graph has no floating-point {subject}; its outputs are {names}")


def add_head(graph: onnx.GraphProto, probes: ProbeOutputs, options: ImportOptions) -> None:
    """Replace the outputs of `graph` by `outputs` (1, 2): the negative and the positive logit.

    Their softmax is the source's probability of the positive labels.

    Raises:
        BadInput: The source's outputs do not match `options`, or several do.
    """
    producers = {name: node for node in graph.node for name in node.output}
    label_count, positive_indices = len(options.labels or ()), options.get_positive_indices()
    name = _select_output(probes, producers, label_count)
    values, is_single = probes[name], probes[name].shape[1] == 1
    name, are_probabilities, is_multi_label = _interpret_output(name, values, producers, options)
    if is_multi_label and not is_single and len(options.positive) != 1:
        raise BadInput("the outputs are independent (multi-label): name exactly one by --positive")

    builder = GraphBuilder(graph)
    row = builder.add_reshape(name, 1, -1)  # A fixed batch repeats the first K values.
    if is_single or is_multi_label:
        value = builder.add_gather(row, [0] if is_single else positive_indices, axis=1)
        complement = (
            builder.add_node("Sub", builder.add_constant([[1]]), value)
            if are_probabilities
            else builder.add_constant([[0]])
        )
        row = builder.add_node("Concat", complement, value, axis=1)
        label_count, positive_indices = 2, positive_indices if is_single else [1]
    negative_indices = [index for index in range(label_count) if index not in positive_indices]
    pool = _add_log_sum if are_probabilities else _add_log_sum_exp
    logits = [pool(builder, row, indices) for indices in (negative_indices, positive_indices)]
    builder.add_node("Concat", *logits, axis=1, output="outputs")
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info("outputs", TensorProto.FLOAT, (1, 2)))


def _select_output(
    probes: ProbeOutputs, producers: Mapping[str, onnx.NodeProto], label_count: int
) -> str:
    widths = {name: values.shape[1] for name, values in probes.items()}
    names = [name for name, width in widths.items() if width == label_count]
    if not names and label_count == 2:
        names = [name for name, width in widths.items() if width == 1]
    description = ", ".join(
        f"{name.removeprefix(SOURCE_PREFIX)!r} has {width}" for name, width in widths.items()
    )
    if not names:
        raise BadInput(
            f"--labels names {label_count} outputs, but {description} for each image. "
            "Name every output, and the positive ones by --positive"
        )
    # Logits and their own softmax are one prediction.
    if len({_remove_activation(name, producers)[0] for name in names}) > 1:
        raise BadInput(f"several outputs fit --labels ({description}): choose by --output-name")
    return names[0]


def _interpret_output(
    name: str,
    values: NDArray[np.float32],
    producers: Mapping[str, onnx.NodeProto],
    options: ImportOptions,
) -> tuple[str, bool, bool]:
    """Return the tensor to use, whether it holds probabilities, and whether it is multi-label."""
    is_in_range = bool(((values >= 0) & (values <= 1 + _SUM_TOLERANCE)).all())
    is_distribution = _is_distribution(values)
    # The activation's input is used, since a probability in fp32 saturates at 1.
    logits_name, activation = _remove_activation(name, producers)
    if activation == "Sigmoid" or (activation == "Softmax" and is_distribution):
        return logits_name, False, activation == "Sigmoid"
    if options.output_type == "probabilities" and not is_in_range:
        raise BadInput(
            f"--output-type is probabilities, but the outputs range from {values.min():.3g} to "
            f"{values.max():.3g}"
        )
    if options.output_type in ("logits", "multi-label-logits"):
        if is_distribution:
            raise BadInput(f"--output-type is {options.output_type}, but the outputs sum to 1")
        return name, False, options.output_type == "multi-label-logits"
    if options.output_type == "probabilities" or is_distribution:
        return name, True, not is_distribution
    operators = _find_final_operators(name, producers)
    follows_activation = bool(operators) and operators <= set(_ACTIVATIONS)
    if follows_activation and is_in_range:
        return name, True, True
    # The softmax of a log-softmax is the same distribution, but a log-sigmoid is not a logit.
    may_be_log_sigmoid = (values <= 0).all() and not _is_distribution(np.exp(values))
    if follows_activation or (
        operators - _LINEAR_OPERATORS and (is_in_range or may_be_log_sigmoid)
    ):
        raise BadInput(
            f"the output comes from {', '.join(sorted(operators))} and ranges from "
            f"{values.min():.3g} to {values.max():.3g} on synthetic images, so it may not hold "
            "logits. State --output-type, or export the graph with its logits as the output"
        )
    return name, False, False


def _is_distribution(values: NDArray[np.float32]) -> bool:
    """Return whether each row of `values` has several non-negative entries that sum to 1."""
    sums_to_one = (np.abs(values.sum(axis=1) - 1) <= _SUM_TOLERANCE).all()
    return bool(values.shape[1] > 1 and (values >= 0).all() and sums_to_one)


def _remove_activation(name: str, producers: Mapping[str, onnx.NodeProto]) -> tuple[str, str]:
    """Return the tensor before the final softmax or sigmoid of `name`, and that operator or ""."""
    activation = ""
    while node := producers.get(name):
        if node.op_type in _ACTIVATIONS and not activation:
            activation = node.op_type
        elif node.op_type not in _VIEW_OPERATORS:
            break
        name = node.input[0]
    return name, activation


def _find_final_operators(name: str, producers: Mapping[str, onnx.NodeProto]) -> set[str]:
    """Return the operators whose results `name` only reshapes, selects or combines."""
    pending, visited, operators = [name], set(), set()
    while pending:
        node = producers.get(name := pending.pop())
        if node is None or name in visited or node.op_type in ("Constant", "Shape"):
            continue
        visited.add(name)
        if node.op_type in _VIEW_OPERATORS + _COMBINING_OPERATORS:
            pending += node.input
        else:
            operators.add(node.op_type)
    return operators


def _add_log_sum(builder: GraphBuilder, probabilities: str, indices: list[int]) -> str:
    total = builder.add_node("ReduceSum", builder.add_gather(probabilities, indices, axis=1))
    # Not a maximum, which would hide a NaN.
    positive_total = builder.add_node("Add", total, builder.add_constant(_MIN_PROBABILITY))
    return builder.add_node("Log", positive_total)


def _add_log_sum_exp(builder: GraphBuilder, logits: str, indices: list[int]) -> str:
    selected = builder.add_gather(logits, indices, axis=1)
    if len(indices) == 1:
        return selected
    maximum = builder.add_node("ReduceMax", selected)
    exponentials = builder.add_node("Exp", builder.add_node("Sub", selected, maximum))
    total = builder.add_node("ReduceSum", exponentials)
    return builder.add_node("Add", builder.add_node("Log", total), maximum)
