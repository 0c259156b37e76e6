"""The rule that selects a graph's early features, for out-of-distribution detection.

The taps are the inputs of the second and the sixth weight layer. In a ResNet-18 they are the
outputs of the stem (colour) and of `layer1` (texture); in a vision transformer, those of the
patch embedding and of the first block. Stored checks depend on this rule, so it must not change.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import openvino

MAX_TAP_WIDTH = 64
"""Further channels are dropped: a few hundred images do not estimate a larger covariance."""

_MAX_TAP_DEPTH = 6
_MIN_CHANNEL_COUNT = 8
_CHANNEL_AXIS_BY_OPERATION = {"Convolution": 1, "GroupConvolution": 1, "MatMul": -1}


@dataclass(frozen=True)
class FeatureTap:
    """A weight layer, whose input is averaged over all positions to give the embedding.

    Attributes:
        layer: A convolution, or a matrix product with constant weights.
        channel_axis: 1 for feature maps, or -1 for tokens.
        channel_count: The number of channels of the layer's input.
    """

    layer: openvino.Node
    channel_axis: int
    channel_count: int

    @property
    def width(self) -> int:
        """The number of values that it adds to the embedding."""
        return min(self.channel_count, MAX_TAP_WIDTH)

    def get_weight_name(self) -> str:
        """Return the name of the graph input or constant from which the layer's weights come."""
        node = self.layer.input_value(1).get_node()
        while node.get_input_size():
            node = node.input_value(0).get_node()
        name: str = node.get_friendly_name()
        return name


def find_feature_taps(pixels: openvino.Node, graph: openvino.Model) -> list[FeatureTap]:
    """Return the first layer of `graph` at depth 2, and the first at depth 6 or else the deepest.

    The depth of a layer is the number of weight layers on the longest path from the input `pixels`
    to its output. A graph of depth 2 has one tap, and a shallower one has none.
    """
    depths = {pixels.get_instance_id(): 0}
    layers: list[FeatureTap] = []  # The first at each depth.
    for node in graph.get_ordered_ops():
        input_depths = [
            depths.get(value.get_node().get_instance_id()) for value in node.input_values()
        ]
        known_depths = [depth for depth in input_depths if depth is not None]
        if not known_depths or node.get_type_name() == "ShapeOf":  # Independent of pixel values.
            continue
        candidate = _to_tap(node) if input_depths[1:] == [None] else None
        depth = depths[node.get_instance_id()] = max(known_depths) + (candidate is not None)
        if candidate and depth > len(layers):
            layers.append(candidate)
            if depth == _MAX_TAP_DEPTH:
                break
    return layers[1:2] + layers[2:][-1:]


def _to_tap(node: openvino.Node) -> FeatureTap | None:
    """Return None unless `node` is a weight layer that is applied at several positions."""
    axis = _CHANNEL_AXIS_BY_OPERATION.get(node.get_type_name())
    if axis is None or node.input(0).get_partial_shape().is_dynamic:
        return None
    shape = list(node.input(0).get_shape())
    is_spatial = math.prod(shape) > shape[axis]
    # A product with few output channels is a pooling or a colour conversion.
    if not is_spatial or list(node.output(0).get_shape())[axis] < _MIN_CHANNEL_COUNT:
        return None
    return FeatureTap(node, axis, shape[axis])
