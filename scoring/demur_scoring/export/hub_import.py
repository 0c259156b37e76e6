"""Converting a Hugging Face classifier, or an encoder and its head, to a model directory."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from demur_core.errors import BadInput, ModelError
from demur_scoring.export.checkpoint_files import read_state_dict, remove_wrapper_prefix
from demur_scoring.export.hub_source import load_hub_network, translate_library_error
from demur_scoring.export.module_import import create_example_input, import_module
from demur_scoring.export.options import TIMM_PREFIX, ImportOptions
from demur_scoring.export.pretrained import PretrainedNetwork
from demur_scoring.export.timm_source import load_timm_network
from demur_scoring.images.scan import ImageFile
from demur_scoring.model.artifact import Model


def import_pretrained(
    source: str,
    options: ImportOptions,
    output_directory: Path,
    training_files: Sequence[ImageFile] = (),
) -> Model:
    """Write a model directory that runs `source`, followed by any `options.head`.

    `source` is a Hugging Face model (see `load_hub_network`) or, with a head, the checkpoint of a
    timm encoder. The other arguments, the result and the errors are those of `import_onnx`.
    """
    if options.cut_after:
        raise BadInput("--cut-after applies only to a checkpoint that includes its head")
    head = None
    if options.head:
        options.require("labels")
        head = read_linear_head(options.head)
    if Path(source).is_file():
        module, completed = _load_encoder_checkpoint(Path(source), options)
    elif options.architecture:
        raise BadInput("a Hugging Face model states its own architecture: omit --architecture")
    else:
        module, completed = load_hub_network(source, options, is_encoder=head is not None)
    if head is not None:
        with torch.no_grad(), translate_library_error("the encoder does not run"):
            width = module(create_example_input(module, completed)).shape[1]
        if width != head.in_features:
            raise ModelError(
                f"the head takes {head.in_features} features, but the encoder gives {width}: "
                "check the encoder and --pooling"
            )
        module = nn.Sequential(module, head)
    completed.require_unambiguous_positive()
    return import_module(module, completed, output_directory, training_files)


def read_linear_head(path: Path) -> nn.Linear:
    """Read a state dict of one linear layer, or an `.npz` file of `weight` and `bias`.

    Raises:
        ModelError: The file is corrupt, or has anything but a matrix and an optional bias.
    """
    tensors: dict[str, Tensor]
    if path.suffix == ".npz":
        with translate_library_error("cannot read the head"), np.load(path) as arrays:
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    else:
        tensors = read_state_dict(path)
    tensors = remove_wrapper_prefix(tensors, {"weight", "bias"})
    weight = tensors.get("weight", torch.zeros(0))
    bias = tensors.get("bias", torch.zeros(weight.shape[:1]))
    if tensors.keys() - {"weight", "bias"} or weight.dim() != 2 or bias.shape != weight.shape[:1]:
        shapes = {name: tuple(tensor.shape) for name, tensor in list(tensors.items())[:4]}
        raise ModelError(
            f"the head must be one linear layer, with weight (outputs, features) and bias "
            f"(outputs,), but it has {shapes}"
        )
    head = nn.Linear(weight.shape[1], len(weight))
    head.load_state_dict({"weight": weight, "bias": bias})
    return head


def _load_encoder_checkpoint(path: Path, options: ImportOptions) -> PretrainedNetwork:
    name = options.architecture or ""
    if not name.startswith(TIMM_PREFIX):
        raise BadInput("--head needs a Hugging Face encoder, or a checkpoint of timm/NAME")
    # A checkpoint does not state its preprocessing, and the architecture's default may differ.
    options.require("size_px", "mean", "std")
    name = options.build_config(name).architecture.name.removeprefix(TIMM_PREFIX)
    tensors = read_state_dict(path)
    with translate_library_error(f"the checkpoint does not fit timm's {name}"):
        encoder = load_timm_network(name, options, is_encoder=True, pretrained=False).module
        body = encoder.get_submodule("body")
        body.load_state_dict(remove_wrapper_prefix(tensors, body.state_dict().keys()))
    return PretrainedNetwork(encoder, options)
