"""Running an imported ONNX graph in torch, for the GPU.

OpenVINO parses the graph: it maps every ONNX opset to its own few operators, and folds the shape
arithmetic into constants. The graph is that of one image, and `torch.vmap` batches it, so no
operator can mix the images of a batch.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from demur_scoring.engines.openvino_engine import read_graph
from demur_scoring.engines.torch_operators import Operator, build_operator
from demur_scoring.model.artifact import Model

if TYPE_CHECKING:
    import openvino

type _ValueId = tuple[int, int]
"""A node's instance id, and the index of its output."""


@dataclass(frozen=True, slots=True)
class _Step:
    operator: Operator
    inputs: list[_ValueId]
    outputs: list[_ValueId]


class TorchGraph:
    """The graph of `model` as a list of torch calls. `load_weights` must precede `forward`.

    Attributes:
        embedding_width: The number of last columns of `forward` that are the embedding.

    Raises:
        UnsupportedOperatorError: The graph has an operator that `torch_operators` lacks.
    """

    def __init__(self, model: Model) -> None:
        graph = read_graph(model)
        results = graph.get_results()
        self.embedding_width = sum(result.get_output_shape(0)[1] for result in results[1:])
        self._pixels_id = _get_value_id(graph.get_parameters()[0].output(0))
        self._result_ids = [_get_value_id(result.output(0)) for result in results]
        self._constant_nodes: list[openvino.Node] = []
        self._constants: dict[_ValueId, Tensor] = {}
        self._steps: list[_Step] = []
        for node in graph.get_ordered_ops():
            if node.get_type_name() == "Constant":
                self._constant_nodes.append(node)
            elif node.get_type_name() != "Parameter":
                inputs, outputs = node.input_values(), node.outputs()
                input_ids, output_ids = map(_get_value_id, inputs), map(_get_value_id, outputs)
                self._steps.append(_Step(build_operator(node), [*input_ids], [*output_ids]))
        self._last_uses = {value: step for step in self._steps for value in step.inputs}

    def load_weights(self, device: str) -> None:
        """Copy the constants to `device`, and release OpenVINO's copy."""
        for node in self._constant_nodes:
            constant = torch.tensor(node.get_data(), device=device)
            self._constants[_get_value_id(node.output(0))] = constant.view(
                [*node.get_output_shape(0)]
            )
        self._constant_nodes.clear()

    def forward(self, pixels: Tensor) -> Tensor:
        """Map preprocessed `pixels` (N, H, W, C) to the rows for `EngineOutputs.from_array`."""
        rows: Tensor = torch.vmap(self._forward_image)(pixels)
        return rows

    def _forward_image(self, pixels: Tensor) -> Tensor:
        values = self._constants | {self._pixels_id: pixels.unsqueeze(0)}
        for step in self._steps:
            result = step.operator(*(values[value] for value in step.inputs))
            results = result if isinstance(result, tuple) else (result,)
            values.update(zip(step.outputs, results, strict=False))  # Pooling indices are omitted.
            for value in step.inputs:
                if self._last_uses[value] is step:
                    values.pop(value, None)
        return torch.cat([values[value] for value in self._result_ids], dim=1)[0]


def _get_value_id(value: openvino.Output) -> _ValueId:
    return value.get_node().get_instance_id(), value.get_index()
