"""Adding nodes around a source's ONNX graph."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class GraphBuilder:
    """Appends to `graph`. Callers use only operators that mean the same from opset 7 onwards."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph

    def add_node(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its output: `output`, or a new one."""
        output = output or f"demur/{operator}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def add_constant(self, values: Any, dtype: type[np.generic] = np.float32) -> str:
        """Append a constant, and return its name."""
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def add_reshape(self, tensor: str, *shape: int) -> str:
        """Append a node that reshapes `tensor`, and return the name of its output."""
        return self.add_node("Reshape", tensor, self.add_constant(shape, np.int64))

    def add_gather(self, tensor: str, indices: list[int], axis: int) -> str:
        """Append a node that selects `indices` of `tensor`, and return the name of its output."""
        return self.add_node("Gather", tensor, self.add_constant(indices, np.int64), axis=axis)
