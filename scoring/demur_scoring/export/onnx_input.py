"""The input of a source's ONNX graph, and the nodes that compute it from demur's pixels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
from onnx import TensorProto, helper

from demur_core.errors import BadInput, ModelError
from demur_scoring.export.onnx_builder import GraphBuilder
from demur_scoring.export.options import ImportOptions
from demur_scoring.images.input_format import format_size, get_width_and_height
from demur_scoring.images.preprocessing import Preprocessing

_CHANNEL_COUNTS = (1, 3)


@dataclass(frozen=True)
class SourceInput:
    """The image input of a graph. A dimension of None is dynamic."""

    name: str
    is_uint8: bool
    is_channels_last: bool
    batch_size: int | None
    channel_count: int | None
    height_px: int | None
    width_px: int | None

    @classmethod
    def from_graph(cls, graph: onnx.GraphProto) -> Self:
        """Describe the first input of `graph`.

        Raises:
            ModelError: It is not a batch of float or uint8 images, as NCHW or NHWC.
        """
        tensor_type = graph.input[0].type.tensor_type
        if tensor_type.elem_type not in (TensorProto.FLOAT, TensorProto.UINT8):
            raise ModelError("the ONNX graph's input must be a floating-point or uint8 tensor")
        shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim]
        shape = shape or [None] * 4
        if len(shape) != 4 or not (
            shape[3] in _CHANNEL_COUNTS or shape[1] in (*_CHANNEL_COUNTS, None)
        ):
            raise ModelError(
                f"the ONNX graph's input has the shape {shape}, not (N, C, H, W) or (N, H, W, C) "
                "with 1 or 3 channels"
            )
        is_channels_last = shape[3] in _CHANNEL_COUNTS
        dimensions = [shape[axis] for axis in (0, 3, 1, 2)] if is_channels_last else shape
        is_uint8 = tensor_type.elem_type == TensorProto.UINT8
        return cls(graph.input[0].name, is_uint8, is_channels_last, *dimensions)

    def complete_options(self, options: ImportOptions) -> ImportOptions:
        """Return `options` with the values that this input determines.

        Raises:
            BadInput: `options` contradict it.
        """
        if self.width_px and self.height_px:
            options = options.with_defaults(size_px=(self.width_px, self.height_px))
        options.require("size_px")
        width_px, height_px = get_width_and_height(options.size_px or 0)
        if (height_px, width_px) == (self.width_px, self.height_px) and not isinstance(
            options.resize_px, tuple
        ):  # The graph says which side is which.
            width_px, height_px = height_px, width_px
        if self.width_px not in (None, width_px) or self.height_px not in (None, height_px):
            raise BadInput(
                f"the ONNX graph takes images of {self.width_px}x{self.height_px} px "
                f"(WIDTHxHEIGHT), but the size is {format_size(options.size_px or 0)}"
            )
        options = options.model_copy(update={"size_px": (width_px, height_px)})
        if self.is_uint8:
            options = options.with_defaults(mean=(0,) * 3, std=(1,) * 3)
        if self.channel_count:
            options = options.with_channel_count(self.channel_count)
        if not self.is_uint8:
            return options
        if set(options.mean or ()) != {0} or set(options.std or ()) != {1}:
            raise BadInput("the ONNX graph takes uint8 pixels as they are: omit --mean and --std")
        return options

    def connect_pixels(
        self,
        source: onnx.ModelProto,
        preprocessing: Preprocessing,
        channel_order: str,
        batch_size: int,
    ) -> onnx.ModelProto:
        """Return `source` with the inputs `pixels`, `mean` and `std` in place of this one.

        `source` gets `batch_size` copies of the one image in `pixels`.
        """
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        graph, builder = proto.graph, GraphBuilder(proto.graph)
        del graph.node[:], graph.input[0]
        shape = (1, *preprocessing.input_format.shape)
        pixel_type = TensorProto.FLOAT if preprocessing.keeps_depth else TensorProto.UINT8
        graph.input.append(helper.make_tensor_value_info("pixels", pixel_type, shape))
        images = "pixels"
        if self.is_uint8 and preprocessing.keeps_depth:
            bounds = builder.add_constant(0), builder.add_constant(255)
            images = builder.add_node("Min", builder.add_node("Max", images, bounds[0]), bounds[1])
            images = builder.add_node("Add", images, builder.add_constant(0.5))
            images = builder.add_node("Floor", images)
            images = builder.add_node("Cast", images, to=TensorProto.UINT8)
        if not self.is_uint8:
            for name in ("mean", "std"):
                graph.input.append(
                    helper.make_tensor_value_info(name, TensorProto.FLOAT, shape[3:])
                )
            images = builder.add_node("Cast", images, to=TensorProto.FLOAT)
            images = builder.add_node("Div", images, builder.add_constant(255))
            images = builder.add_node("Div", builder.add_node("Sub", images, "mean"), "std")
        if channel_order == "bgr":
            images = builder.add_gather(images, [2, 1, 0], axis=3)
        if not self.is_channels_last:
            images = builder.add_node("Transpose", images, perm=[0, 3, 1, 2])
        if batch_size > 1:
            repeats = builder.add_constant([batch_size, 1, 1, 1], np.int64)
            images = builder.add_node("Tile", images, repeats)
        builder.add_node("Identity", images, output=self.name)
        graph.node.extend(source.graph.node)
        for output in graph.output:
            output.type.tensor_type.ClearField("shape")
        return proto
