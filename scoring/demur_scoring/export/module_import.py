"""Converting a torch module to a model directory, by way of ONNX."""

import copy
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from demur_core.errors import ModelError
from demur_scoring.export.onnx_import import import_onnx
from demur_scoring.export.options import ImportOptions
from demur_scoring.export.staging import stage_model_directory
from demur_scoring.images.input_format import get_width_and_height
from demur_scoring.images.scan import ImageFile
from demur_scoring.model.artifact import Model


def import_module(
    module: nn.Module,
    options: ImportOptions,
    output_directory: Path,
    training_files: Sequence[ImageFile] = (),
) -> Model:
    """Export `module`, which maps normalised images (N, C, H, W) to outputs, for `import_onnx`.

    `module` is left unchanged. The other arguments, the result and the errors are those of
    `import_onnx`.
    """
    options.require("labels", "size_px", "mean", "std")
    module = _unwrap_module(module)
    example = create_example_input(module, options)
    with (
        stage_model_directory(output_directory) as directory,
        tempfile.TemporaryDirectory(dir=directory) as export_directory,
    ):
        path = Path(export_directory, "module.onnx")
        try:
            with warnings.catch_warnings(action="ignore"), _set_inference_mode(module):
                torch.onnx.export(module, (example,), str(path), opset_version=17, dynamo=False)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(f"this network cannot be exported to ONNX: {cause}") from error
        import_onnx(path, options, directory, training_files, partial(_run_module, module))
    return Model.load(output_directory)


def create_example_input(module: nn.Module, options: ImportOptions) -> Tensor:
    """Return a batch of one image of zeros, in the shape that `module` takes."""
    width_px, height_px = get_width_and_height(options.size_px or 0)
    return torch.zeros(1, find_channel_count(module.parameters(), options), height_px, width_px)


def _unwrap_module(module: nn.Module) -> nn.Module:
    """Return `module` without wrappers; as a copy, unless it is in fp32 on the CPU already."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_module(module.module)
    if (compiled := dict(module.named_children()).get("_orig_mod")) is not None:
        return _unwrap_module(compiled)
    if all(weight.is_cpu and weight.dtype == torch.float32 for weight in module.parameters()):
        return module
    return copy.deepcopy(module).to("cpu", torch.float32)


@contextmanager
def _set_inference_mode(module: nn.Module) -> Iterator[None]:
    """Turn off training, and timm's fused attention, which fails to export in some models."""
    enabled_flags = [
        (layer, name)
        for layer in module.modules()
        for name in ("training", "fused_attn")
        if getattr(layer, name, False)
    ]
    for layer, name in enabled_flags:
        setattr(layer, name, False)
    try:
        yield
    finally:
        for layer, name in enabled_flags:
            setattr(layer, name, True)


def _run_module(module: nn.Module, images: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Return every tensor that `module` outputs in evaluation mode."""
    with torch.no_grad(), _set_inference_mode(module):
        outputs = tree_leaves(module(torch.from_numpy(images)))
    return [output.float().numpy() for output in outputs if torch.is_tensor(output)]


def find_channel_count(weights: Iterable[Tensor], options: ImportOptions) -> int:
    """Return the input channels of the network that has `weights`: 1 or 3.

    `weights` may be in any order. If none is a 2D convolution, `options.mean` decides.
    """
    # Depthwise kernels also have one input channel, so three channels take precedence.
    counts = {weight.shape[1] for weight in weights if weight.dim() == 4 and len(weight) > 1}
    return max(counts & {1, 3}, default=len(options.mean or ()))
