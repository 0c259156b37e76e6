"""The torch function of each OpenVINO operator that convolutional networks and ViTs use.

Every shape is static, and every axis or index range is read here, in advance. So no function
reads a value back from the GPU, which a CUDA graph does not allow.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from demur_core.errors import ModelError

if TYPE_CHECKING:
    from openvino import Node, Output

type Operator = Callable[..., Any]
"""Maps all of a node's inputs to its output, or to a tuple of its outputs."""

_DTYPES = {
    "boolean": torch.bool,
    "f32": torch.float32,
    "i8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
}


class UnsupportedOperatorError(ModelError):
    """A graph cannot run in torch, because of one of its operators."""

    @classmethod
    def from_node(cls, node: Node, detail: str = "") -> Self:
        """Return the error for `node`. `detail` says which form of its operator it has."""
        operator = f"{node.get_type_name()} {detail}".strip()
        return cls(f"the model's operator {operator} has no GPU implementation")


def build_operator(node: Node) -> Operator:
    """Return the function of `node`.

    Raises:
        UnsupportedOperatorError: There is none for its type, or for its attributes.
    """
    name = node.get_type_name()
    if name not in _FUNCTIONS and name not in _BUILDERS:
        raise UnsupportedOperatorError.from_node(node)
    if any(value.get_partial_shape().is_dynamic for value in node.outputs()):
        raise UnsupportedOperatorError.from_node(node, "with a data-dependent shape")
    operator = _FUNCTIONS[name] if name in _FUNCTIONS else _BUILDERS[name](node)
    _verify_operator(operator, node)
    return operator


def _verify_operator(operator: Operator, node: Node) -> None:
    """Call `operator` on tensors that have no data, and compare its output with that of `node`."""
    inputs = [
        torch.empty(list(value.get_shape()), dtype=_get_dtype(node, value), device="meta")
        for value in node.input_values()
    ]
    try:
        result = operator(*inputs)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedOperatorError.from_node(node, "with these inputs") from error
    output = result[0] if isinstance(result, tuple) else result
    expected = _get_output_shape(node), _get_dtype(node, node.output(0))
    if (list(output.shape), output.dtype) != expected:
        raise UnsupportedOperatorError.from_node(node, "with these attributes")


def _get_dtype(node: Node, value: Output) -> torch.dtype:
    type_name = value.get_element_type().get_type_name()
    if type_name not in _DTYPES:
        raise UnsupportedOperatorError.from_node(node, f"on {type_name}")
    return _DTYPES[type_name]


def _get_constant(node: Node, index: int) -> list[Any]:
    source = node.input_value(index).get_node()
    if source.get_type_name() != "Constant":
        raise UnsupportedOperatorError.from_node(node, f"with a variable input {index}")
    return list(source.get_data().ravel().tolist())


def _get_input_shape(node: Node, index: int = 0) -> list[int]:
    return list(node.get_input_shape(index))


def _get_output_shape(node: Node) -> list[int]:
    return list(node.get_output_shape(0))


def _get_attributes(node: Node) -> dict[str, Any]:
    return dict(node.get_attributes())


def _bind(function: Operator, *arguments: Any, **keywords: Any) -> Operator:
    """Return an operator that calls `function` on its first input, and ignores the others."""
    return lambda x, *_: function(x, *arguments, **keywords)


def _to_torch_padding(begins: list[int], ends: list[int]) -> list[int]:
    return [pad for pair in reversed(list(zip(begins, ends, strict=True))) for pad in pair]


def _get_window_attributes(node: Node) -> dict[str, Any]:
    if len(_get_input_shape(node)) != 4:
        raise UnsupportedOperatorError.from_node(node, "that is not two-dimensional")
    return _get_attributes(node)


def _build_convolution(node: Node) -> Operator:
    # OpenVINO has resolved `auto_pad` to explicit padding, since the shapes are static.
    attributes = _get_window_attributes(node)
    begins, ends = attributes["pads_begin"], attributes["pads_end"]
    strides, dilations = attributes["strides"], attributes["dilations"]
    weight_shape = _get_input_shape(node, 1)
    group_count = weight_shape[0] if len(weight_shape) == 5 else 1

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        if begins != ends:
            x = functional.pad(x, _to_torch_padding(begins, ends))
        weight, padding = weight.flatten(0, -4), begins if begins == ends else 0
        return functional.conv2d(x, weight, None, strides, padding, dilations, group_count)

    return convolve


def _build_pooling(node: Node) -> Operator:
    attributes = _get_window_attributes(node)
    kernel, strides = attributes["kernel"], attributes["strides"]
    begins, ends = attributes["pads_begin"], attributes["pads_end"]
    dilations = attributes.get("dilations") or [1, 1]
    input_size, output_size = _get_input_shape(node)[2:], _get_output_shape(node)[2:]
    # With `ceil_mode` the last window may reach past the padding; otherwise this may crop.
    covered_ends = [
        (output_size[i] - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1
        - input_size[i] - begins[i]
        for i in range(2)
    ]  # fmt: skip
    padding = _to_torch_padding(begins, covered_ends)
    if node.get_type_name() == "MaxPool":
        if any(value.get_target_inputs() for value in node.outputs()[1:]):
            raise UnsupportedOperatorError.from_node(node, "with indices")
        return lambda x: functional.max_pool2d(
            functional.pad(x, padding, value=-torch.inf), kernel, strides, 0, dilations
        )
    if dilations != [1, 1]:
        raise UnsupportedOperatorError.from_node(node, "with dilation")
    counted = [0] * 4 if attributes["exclude-pad"] else _to_torch_padding(begins, ends)
    uncounted = [pad - counted_pad for pad, counted_pad in zip(padding, counted, strict=True)]

    def average(x: Tensor) -> Tensor:
        mask = functional.pad(x.new_ones(1, 1, *input_size), counted, value=1)
        fractions = functional.avg_pool2d(functional.pad(mask, uncounted), kernel, strides)
        return functional.avg_pool2d(functional.pad(x, padding), kernel, strides) / fractions

    return average


def _build_matmul(node: Node) -> Operator:
    attributes = _get_attributes(node)
    transposes_a = attributes["transpose_a"] and len(_get_input_shape(node, 0)) > 1
    transposes_b = attributes["transpose_b"] and len(_get_input_shape(node, 1)) > 1
    return lambda a, b: (a.mT if transposes_a else a) @ (b.mT if transposes_b else b)


def _build_attention(node: Node) -> Operator:
    if _get_attributes(node)["causal"] or node.get_input_size() > 5:
        raise UnsupportedOperatorError.from_node(node, "with a causal mask or sinks")

    def attend(query: Tensor, key: Tensor, value: Tensor, *optional: Tensor) -> Tensor:
        scores = (query * (optional[1] if len(optional) > 1 else query.shape[-1] ** -0.5)) @ key.mT
        if optional and optional[0].dim():  # A scalar is a placeholder for no mask.
            mask = optional[0]
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        return scores.softmax(-1) @ value

    return attend


def _build_batch_norm(node: Node) -> Operator:
    epsilon = _get_attributes(node)["epsilon"]
    shape = [-1] + [1] * (len(_get_input_shape(node)) - 2)

    def normalize(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        scale = gamma * (variance + epsilon).rsqrt()
        return torch.addcmul((beta - mean * scale).view(shape), x, scale.view(shape))

    return normalize


def _build_mean_variance_norm(node: Node) -> Operator:
    attributes = _get_attributes(node)
    if node.get_input_size() < 2 or not attributes["normalize_variance"]:
        raise UnsupportedOperatorError.from_node(node, "without axes or variance")
    axes, epsilon = _get_constant(node, 1), attributes["eps"]
    is_inside_sqrt = attributes["eps_mode"].lower() == "inside_sqrt"
    shape = _get_input_shape(node)
    if is_inside_sqrt and [axis % len(shape) for axis in axes] == [len(shape) - 1]:
        return _bind(functional.layer_norm, shape[-1:], eps=epsilon)

    def normalize(x: Tensor, _: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        deviation = (variance + epsilon).sqrt() if is_inside_sqrt else variance.sqrt() + epsilon
        return torch.div(x - mean, deviation)

    return normalize


def _build_group_norm(node: Node) -> Operator:
    attributes = _get_attributes(node)
    group_count, epsilon = attributes["num_groups"], attributes["epsilon"]
    return lambda x, scale, bias: functional.group_norm(x, group_count, scale, bias, epsilon)


def _build_reduction(reduce: Operator, node: Node) -> Operator:
    axes, shape = _get_constant(node, 1), _get_output_shape(node)
    if not axes:  # torch would reduce every axis.
        raise UnsupportedOperatorError.from_node(node, "without axes")
    return lambda x, _: reduce(x, dim=axes).reshape(shape)


def _build_slice(node: Node) -> Operator:
    starts, stops = _get_constant(node, 1), _get_constant(node, 2)
    steps = _get_constant(node, 3) if node.get_input_size() > 3 else [1] * len(starts)
    axes = _get_constant(node, 4) if node.get_input_size() > 4 else range(len(starts))
    if node.get_type_name() == "StridedSlice":
        masks = _get_attributes(node)
        if any(masks["new_axis_mask"] + masks["shrink_axis_mask"] + masks["ellipsis_mask"]):
            raise UnsupportedOperatorError.from_node(node, "that changes the rank")
        for bounds, mask in ((starts, masks["begin_mask"]), (stops, masks["end_mask"])):
            bounds[:] = [None if mask[i : i + 1] == [1] else b for i, b in enumerate(bounds)]
    shape = _get_input_shape(node)
    slices, reversed_axes = [slice(None)] * len(shape), []
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        indices = range(shape[axis])[start:stop:step]
        if step < 0:  # torch has no negative steps.
            indices = indices[::-1]
            reversed_axes.append(axis)
        slices[axis] = slice(indices.start, indices.stop, indices.step) if indices else slice(0)
    return lambda x, *_: x[tuple(slices)].flip(reversed_axes) if reversed_axes else x[tuple(slices)]


def _build_split(node: Node) -> Operator:
    [axis] = _get_constant(node, 1)
    return _bind(torch.split, [list(value.get_shape())[axis] for value in node.outputs()], axis)


def _build_gather(node: Node) -> Operator:
    [axis], shape = _get_constant(node, 2), _get_output_shape(node)
    size = _get_input_shape(node)[axis]
    # An index out of range would be a device-side assertion, which ends the GPU process.
    is_in_range = all(-size <= index < size for index in _get_constant(node, 1))
    if _get_attributes(node).get("batch_dims") or not is_in_range:
        raise UnsupportedOperatorError.from_node(
            node, "with batch dimensions or an index out of range"
        )
    return lambda x, indices, _: x.index_select(axis, indices.flatten() % size).reshape(shape)


def _build_pad(node: Node) -> Operator:
    begins, ends = _get_constant(node, 1), _get_constant(node, 2)
    mode = _get_attributes(node)["pad_mode"].lower()
    if mode == "constant":
        [value] = _get_constant(node, 3) if node.get_input_size() > 3 else [0]
        return _bind(functional.pad, _to_torch_padding(begins, ends), value=value)
    if mode == "symmetric" or len(begins) != 4 or any(begins[:2] + ends[:2]):
        raise UnsupportedOperatorError.from_node(node, f"in mode {mode}")
    padding = _to_torch_padding(begins[2:], ends[2:])
    return _bind(functional.pad, padding, "replicate" if mode == "edge" else mode)


def _build_broadcast(node: Node) -> Operator:
    if _get_attributes(node)["mode"].lower() not in ("numpy", "bidirectional"):
        raise UnsupportedOperatorError.from_node(node, "with explicit axes")
    return _bind(Tensor.expand, _get_output_shape(node))


def _build_convert(node: Node) -> Operator:
    return _bind(Tensor.to, _get_dtype(node, node.output(0)))


def _build_prelu(node: Node) -> Operator:
    shape, slope_shape = _get_input_shape(node), _get_input_shape(node, 1)
    if slope_shape == shape[1:2]:  # A vector applies to the channels, not to the last axis.
        slope_shape += [1] * (len(shape) - 2)
    return lambda x, slope: torch.where(x >= 0, x, x * slope.reshape(slope_shape))


def _build_gelu(node: Node) -> Operator:
    is_tanh = _get_attributes(node).get("approximation_mode", "").lower() == "tanh"
    return partial(functional.gelu, approximate="tanh" if is_tanh else "none")


def _build_concat(node: Node) -> Operator:
    axis = _get_attributes(node)["axis"]
    return lambda *tensors: torch.cat(tensors, axis)


def _build_transpose(node: Node) -> Operator:
    reversed_axes = list(range(len(_get_input_shape(node))))[::-1]
    return _bind(torch.permute, _get_constant(node, 1) or reversed_axes)


def _build_reshape(node: Node) -> Operator:
    return _bind(torch.reshape, _get_output_shape(node))


def _build_from_attributes(function: Operator, names: list[str], node: Node) -> Operator:
    return _bind(function, *(_get_attributes(node)[name] for name in names))


_FUNCTIONS: dict[str, Operator] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "Cos": torch.cos,
    "Divide": torch.div,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "HardSigmoid": lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1),
    "HSigmoid": functional.hardsigmoid,
    "HSwish": functional.hardswish,
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Log": torch.log,
    "LogicalAnd": torch.logical_and,
    "LogicalNot": torch.logical_not,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Mish": functional.mish,
    "Multiply": torch.mul,
    "Negative": torch.neg,
    "Power": torch.pow,
    "Relu": torch.relu,
    "Result": lambda x: x,
    "Select": torch.where,
    "Selu": lambda x, alpha, scale: scale * torch.where(x > 0, x, alpha * x.expm1()),
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "SoftPlus": functional.softplus,
    "Sqrt": torch.sqrt,
    "SquaredDifference": lambda a, b: (a - b).square(),
    "Subtract": torch.sub,
    "Swish": lambda x, beta=1: x * torch.sigmoid(x * beta),
    "Tanh": torch.tanh,
}
_BUILDERS: dict[str, Callable[[Node], Operator]] = {
    "AvgPool": _build_pooling,
    "BatchNormInference": _build_batch_norm,
    "Broadcast": _build_broadcast,
    "Clamp": partial(_build_from_attributes, torch.clamp, ["min", "max"]),
    "Concat": _build_concat,
    "Convert": _build_convert,
    "ConvertLike": _build_convert,
    "Convolution": _build_convolution,
    "Einsum": lambda node: partial(torch.einsum, _get_attributes(node)["equation"]),
    "Elu": partial(_build_from_attributes, functional.elu, ["alpha"]),
    "Gather": _build_gather,
    "Gelu": _build_gelu,
    "GroupConvolution": _build_convolution,
    "GroupNormalization": _build_group_norm,
    "LogSoftmax": partial(_build_from_attributes, torch.log_softmax, ["axis"]),
    "MatMul": _build_matmul,
    "MaxPool": _build_pooling,
    "MVN": _build_mean_variance_norm,
    "Pad": _build_pad,
    "PRelu": _build_prelu,
    "ReduceL1": partial(_build_reduction, partial(torch.linalg.vector_norm, ord=1)),
    "ReduceL2": partial(_build_reduction, torch.linalg.vector_norm),
    "ReduceMax": partial(_build_reduction, torch.amax),
    "ReduceMean": partial(_build_reduction, torch.mean),
    "ReduceMin": partial(_build_reduction, torch.amin),
    "ReduceSum": partial(_build_reduction, torch.sum),
    "Reshape": _build_reshape,
    "ScaledDotProductAttention": _build_attention,
    "Slice": _build_slice,
    "Softmax": partial(_build_from_attributes, torch.softmax, ["axis"]),
    "Split": _build_split,
    "Squeeze": _build_reshape,
    "StridedSlice": _build_slice,
    "Tile": lambda node: _bind(torch.tile, _get_constant(node, 1)),
    "Transpose": _build_transpose,
    "Unsqueeze": _build_reshape,
    "VariadicSplit": _build_split,
}
