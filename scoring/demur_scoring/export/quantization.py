"""Conversion of a model to int8 or fp16. The result is a new model with its own fingerprint.

An int8 model stores fake-quantised convolutions, which OpenVINO compiles to integer kernels.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from demur_core.errors import BadInput
from demur_scoring.export.exporter import save_model
from demur_scoring.export.staging import require_no_model
from demur_scoring.images.preprocessing import Rejection
from demur_scoring.images.scan import ImageFile, collect_image_hashes, iter_preprocessed
from demur_scoring.model.artifact import Model
from demur_scoring.networks.classifier import Classifier, load_classifier

# Seven bits: CPUs without VNNI add pairs of products in 16 bits, which 8-bit weights overflow.
_MAX_QUANTIZED_WEIGHT = 63
_MAX_QUANTIZED_INPUT = 255
_MIN_SCALE = 1e-8
_MAX_RANGE_ESTIMATION_IMAGES = 200


class InputQuantizer(nn.Module):
    """Per-tensor affine fake quantisation of activations to uint8."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(1.0))
        self.register_buffer("zero_point", torch.tensor(0, dtype=torch.int32))

    def set_range(self, low: float, high: float) -> None:
        """Set the scale and zero point for activations between `low` <= 0 and `high` >= 0."""
        self.scale.fill_(max((high - low) / _MAX_QUANTIZED_INPUT, _MIN_SCALE))
        self.zero_point.fill_(round(-low / self.scale.item()))

    def forward(self, activations: Tensor) -> Tensor:
        return torch.fake_quantize_per_tensor_affine(
            activations, self.scale, self.zero_point, 0, _MAX_QUANTIZED_INPUT
        )


class WeightQuantizer(nn.Module):
    """Per-channel symmetric fake quantisation of a convolution's weights."""

    scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        max_magnitudes = weight.detach().abs().flatten(1).amax(dim=1)
        scale = (max_magnitudes / _MAX_QUANTIZED_WEIGHT).clamp(min=_MIN_SCALE)
        self.register_buffer("scale", scale)

    def forward(self, weight: Tensor) -> Tensor:
        zero_point = torch.zeros(len(self.scale), dtype=torch.int32, device=weight.device)
        return torch.fake_quantize_per_channel_affine(weight, self.scale, zero_point, 0, -128, 127)


def sample_range_estimation_images(paths: Sequence[Path], seed: int) -> list[Path]:
    """Return at most 200 of `paths`, at random, since manifests are often sorted by label."""
    return random.Random(seed).sample(paths, min(len(paths), _MAX_RANGE_ESTIMATION_IMAGES))


def quantize_model(model: Model, files: Sequence[ImageFile], output_directory: Path) -> Model:
    """Write the int8 version of `model` to `output_directory`, and return it.

    The activation ranges are estimated on `files`, which become training images of the new model.

    Raises:
        BadInput: `output_directory` contains a model, or the input checks reject all `files`.
        ModelError: `model` is already int8, or the quantised outputs deviate too much.
    """
    require_no_model(output_directory)
    classifier = load_classifier(model)
    quantize_classifier(classifier, _iter_accepted_batches(model, files))
    training_hashes = model.training_hashes
    if training_hashes is not None:
        training_hashes |= collect_image_hashes(files)
    config = model.config.model_copy(update={"precision": "int8"})
    return save_model(classifier, config, output_directory, training_hashes)


def convert_to_fp16(model: Model, output_directory: Path, device: str) -> Model:
    """Write a model with the same weights whose feature extractor runs in fp16, and return it.

    Its reference logits are recorded on `device`, so only equivalent kernels will serve it.

    Raises:
        BadInput: `output_directory` contains a model.
        ModelError: `model` is int8, or the fp16 outputs deviate too much.
    """
    config = model.config.model_copy(update={"precision": "fp16"})
    classifier = load_classifier(model)
    return save_model(classifier, config, output_directory, model.training_hashes, device)


@torch.no_grad()
def quantize_classifier(classifier: Classifier, batches: Iterable[Tensor]) -> None:
    """Fake-quantise each convolution in place, with input ranges from the pixels in `batches`.

    The head stays in fp32.
    """
    convolutions = {
        name: layer for name, layer in classifier.named_modules() if isinstance(layer, nn.Conv2d)
    }
    ranges: dict[nn.Module, tuple[float, float]] = {}

    def update_range(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        low, high = ranges.get(layer, (0.0, 0.0))
        ranges[layer] = min(low, inputs[0].min().item()), max(high, inputs[0].max().item())

    hooks = [layer.register_forward_pre_hook(update_range) for layer in convolutions.values()]
    for pixels in batches:
        classifier(pixels)
    for hook in hooks:
        hook.remove()
    for name, layer in convolutions.items():
        input_quantizer = InputQuantizer()
        input_quantizer.set_range(*ranges[layer])
        parametrize.register_parametrization(layer, "weight", WeightQuantizer(layer.weight))
        classifier.set_submodule(name, nn.Sequential(input_quantizer, layer))


def _iter_accepted_batches(model: Model, files: Sequence[ImageFile]) -> Iterator[Tensor]:
    """Yield each image that passes the input checks, as a batch of one."""
    input_checks, accepted_count = model.config.input_checks, 0
    for pixels in iter_preprocessed(files, model.preprocessing):
        if not isinstance(pixels, Rejection) and not input_checks.get_rejection_reason(pixels):
            accepted_count += 1
            yield torch.tensor(pixels).unsqueeze(0)
    if not accepted_count:
        raise BadInput("the model accepts none of the images for estimating its activation ranges")
