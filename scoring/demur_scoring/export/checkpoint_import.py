"""Converting a trained state dict to a model directory, with its weights unchanged."""

from collections.abc import Sequence, Set
from pathlib import Path

import torch
from torch import Tensor, nn

from demur_core.errors import ModelError
from demur_scoring.export.checkpoint_files import read_state_dict, remove_wrapper_prefix
from demur_scoring.export.exporter import save_model
from demur_scoring.export.module_import import find_channel_count, import_module
from demur_scoring.export.options import TIMM_PREFIX, ImportOptions
from demur_scoring.images.scan import (
    ImageFile,
    collect_image_hashes,
)
from demur_scoring.model.artifact import Model
from demur_scoring.networks.base import Network
from demur_scoring.networks.classifier import Classifier, build_network

_MAX_REPORTED_MISMATCHES = 3
_LOGIT_TYPES = (None, "logits")


def import_checkpoint(
    checkpoint: Path,
    options: ImportOptions,
    output_directory: Path,
    training_files: Sequence[ImageFile] = (),
) -> Model:
    """Write a model directory with the weights of `checkpoint`, and return its model.

    A network with one or two logits and RGB input keeps its architecture, so it can be quantised.
    Any other is stored as an ONNX graph.

    Args:
        checkpoint: A state dict, saved by torch or as `.safetensors`.
        options: The architecture, labels and preprocessing with which it was trained.
        output_directory: Must not contain a model.
        training_files: If given, the input checks are fitted to them, and their hashes are stored
            so that calibration refuses them.

    Raises:
        BadInput: `output_directory` contains a model, or `options` are incomplete or invalid.
        ModelError: `checkpoint` is invalid or does not match the architecture.
    """
    options.require("architecture", "labels", "size_px", "mean", "std")
    config = options.build_config(options.architecture or "")
    label_count = len(options.labels or ())
    tensors = read_state_dict(checkpoint)
    channel_count = find_channel_count(tensors.values(), options)
    options = options.with_channel_count(channel_count)
    preprocessing = options.build_config(config.architecture.name).preprocessing
    network = build_network(config.architecture, preprocessing.size_px, channel_count=channel_count)
    _load_weights(network, tensors, config.architecture.name, label_count)
    del tensors  # `network` has its own copy.
    if label_count > 2 or options.channel_order != "rgb" or options.output_type not in _LOGIT_TYPES:
        options = options.model_copy(update={"cut_after": None})
        return import_module(_PlainNetwork(network), options, output_directory, training_files)
    _convert_to_two_logits(network.last_layer, *options.get_positive_indices())
    classifier = Classifier(network, config.confidence, preprocessing.mean, preprocessing.std)
    config = options.build_config(config.architecture.name, training_files)
    training_hashes = collect_image_hashes(training_files) if training_files else None
    return save_model(classifier, config, output_directory, training_hashes)


class _PlainNetwork(nn.Module):
    """Maps normalised images to the outputs of the last layer of `network`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network.forward_head(self.network.forward_features(images))


def _set_layer_weights(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    layer.out_features = len(weight)


def _convert_to_two_logits(layer: nn.Linear, positive_index: int) -> None:
    """Put the positive logit second. The sigmoid of z is the softmax of (0, z)."""
    weight, bias = layer.weight.detach(), layer.bias.detach()
    if len(weight) == 1:
        weight, bias = (torch.cat([torch.zeros_like(values), values]) for values in (weight, bias))
    order = [1 - positive_index, positive_index]
    _set_layer_weights(layer, weight[order], bias[order])


def _load_weights(
    network: Network, tensors: dict[str, Tensor], architecture_name: str, label_count: int
) -> None:
    # A library's checkpoint does not have the prefix under which `Backbone` holds its layers.
    internal_names = {name.removeprefix("body."): name for name in network.state_dict()}
    tensors = remove_wrapper_prefix(tensors, internal_names.keys())
    tensors = _rename_last_layer(tensors, internal_names.keys())
    layer = network.last_layer
    layer_name = next(name for name, module in network.named_modules() if module is layer)
    stored_shape = tensors.get(f"{layer_name}.weight", layer.weight).shape
    output_count = 1 if label_count == 2 and stored_shape[:1] == (1,) else label_count
    _set_layer_weights(
        layer, torch.zeros(output_count, layer.in_features), torch.zeros(output_count)
    )
    state_dict = network.state_dict()
    expected = {name: state_dict[internal_name] for name, internal_name in internal_names.items()}
    if mismatches := _list_mismatches(tensors, expected):
        omitted_count = len(mismatches) - _MAX_REPORTED_MISMATCHES
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        if architecture_name.startswith(TIMM_PREFIX):
            suffix += ". Give any constructor argument, such as init_values=1e-5 for the layers "
            suffix += "ls1 and ls2, by --architecture-argument"
        raise ModelError(
            f"the checkpoint does not fit {architecture_name} with {label_count} labels: "
            f"{'; '.join(mismatches[:_MAX_REPORTED_MISMATCHES])}{suffix}"
        )
    network.load_state_dict(
        state_dict | {internal_names[name]: tensor for name, tensor in tensors.items()}
    )


def _rename_last_layer(tensors: dict[str, Tensor], expected_names: Set[str]) -> dict[str, Tensor]:
    """Rename a backbone's last layer (`classifier.1`, `heads.head`, ...) to `fc`."""
    unexpected_names = tensors.keys() - expected_names
    if "fc.weight" not in expected_names - tensors.keys() or len(unexpected_names) != 2:
        return tensors
    return {
        f"fc.{name.rpartition('.')[2]}" if name in unexpected_names else name: tensor
        for name, tensor in tensors.items()
    }


def _list_mismatches(tensors: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    mismatches = [f"{name} is not expected" for name in tensors if name not in expected]
    for name, expected_tensor in expected.items():
        if name not in tensors:
            if not name.endswith("num_batches_tracked"):
                mismatches.append(f"{name} is missing")
        elif tensors[name].shape != expected_tensor.shape:
            shape, expected_shape = tuple(tensors[name].shape), tuple(expected_tensor.shape)
            mismatches.append(f"{name} has the shape {shape}, not {expected_shape}")
        elif not tensors[name].isfinite().all():
            mismatches.append(f"{name} is not finite")
    return mismatches
