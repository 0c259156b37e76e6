"""Loading a transformers model from a directory, with its preprocessing and labels."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

from demur_core.errors import BadInput, ModelError
from demur_scoring.export.options import ImportOptions, Pooling
from demur_scoring.export.pretrained import PretrainedNetwork, make_labels_unique, pool_tokens
from demur_scoring.images.image import DecodedImage
from demur_scoring.images.input_format import get_width_and_height
from demur_scoring.images.preprocessing import Rejection
from demur_scoring.model.config import ONNX_GRAPH

_LOCAL_ONLY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_CLASS_TOKEN_NAMES = ("cls_token", "class_embedding")
# From this size, the processor of ConvNeXt and ResNet stretches the image and does not crop.
_CONVNEXT_STRETCH_PX = 384
_PROCESSOR_TOLERANCE = 1e-4
_OUTPUT_TYPES = {"multi_label_classification": "multi-label-logits"}


class _TransformersNetwork(nn.Module):
    """Maps normalised images to the logits of `body`, or to its embeddings if it has none."""

    def __init__(self, body: Any, pooling: Pooling | None) -> None:
        super().__init__()
        self.body, self._pooling = body, pooling
        self._keywords: dict[str, bool] = {"return_dict": True}
        if "interpolate_pos_encoding" in inspect.signature(body.forward).parameters:
            self._keywords["interpolate_pos_encoding"] = True

    def forward(self, images: Tensor) -> Tensor:
        output = self.body(pixel_values=images, **self._keywords)
        if self._pooling:
            register_count = getattr(self.body.config, "num_register_tokens", 0)
            return pool_tokens(output.last_hidden_state, self._pooling, 1 + register_count)
        return torch.flatten(output["logits" if "logits" in output else "pooler_output"], 1)


def load_transformers_network(
    directory: Path, options: ImportOptions, is_encoder: bool
) -> PretrainedNetwork:
    """Load the image classifier in `directory`, or only its encoder if `is_encoder`.

    Raises:
        BadInput: Weights are missing, or the preprocessing or the task is unsupported.
    """
    if options.architecture_arguments:
        raise BadInput("--architecture-argument is for timm; this model is in transformers form")
    with _silence_transformers():
        options = _complete_preprocessing(directory, options)
        loader = (
            transformers.AutoModel if is_encoder else transformers.AutoModelForImageClassification
        )
        body, report = loader.from_pretrained(
            directory,
            dtype=torch.float32,
            attn_implementation="eager",
            weights_only=True,
            output_loading_info=True,
            **_LOCAL_ONLY,
        )
    missing_names = sorted(report["missing_keys"])
    pooling = None
    if is_encoder:
        body = getattr(body, "vision_model", body)  # The image encoder of CLIP and SigLIP.
        has_class_token = any(name.endswith(_CLASS_TOKEN_NAMES) for name in body.state_dict())
        if options.pooling and not has_class_token:
            raise BadInput("--pooling needs a vision transformer with a class token")
        pooling = options.pooling
        # ViT's pooler is a dense layer that image training never uses, and is often not stored.
        if has_class_token and hasattr(getattr(body, "pooler", None), "dense"):
            pooling = pooling or "cls"
            missing_names = [name for name in missing_names if not name.startswith("pooler.")]
    if missing_names:  # transformers has filled them with random values.
        hint = "" if is_encoder else ". If the model is an encoder, give its head by --head"
        raise ModelError(f"the model has no weights for {', '.join(missing_names[:3])}{hint}")
    if not is_encoder:
        options = _complete_labels(body.config, options)
    module = _TransformersNetwork(body, pooling).eval()
    _freeze_position_embeddings(module, options)
    return PretrainedNetwork(module, options)


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Suppress the load report, whose findings are raised as errors."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


@torch.no_grad()
def _freeze_position_embeddings(module: nn.Module, options: ImportOptions) -> None:
    """Interpolate position embeddings once, so that the graph has no `Resize` operator."""

    def cache_first_result(layer: Any) -> None:
        interpolate = layer.interpolate_pos_encoding
        results: list[Tensor] = []

        def get_result(*arguments: Any, **keywords: Any) -> Tensor:
            if not results:
                results.append(result := interpolate(*arguments, **keywords))
                layer.register_buffer("interpolated_positions", result.detach().clone())
            positions: Tensor = layer.interpolated_positions
            return positions

        layer.interpolate_pos_encoding = get_result

    layers = [
        layer
        for layer in module.modules()
        if inspect.ismethod(getattr(layer, "interpolate_pos_encoding", None))
    ]
    for layer in layers:
        cache_first_result(layer)
    if layers:
        width_px, height_px = get_width_and_height(options.size_px or 0)
        stem = next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
        module(torch.zeros(1, stem.in_channels, height_px, width_px))


def _complete_labels(config: Any, options: ImportOptions) -> ImportOptions:
    if config.problem_type == "regression" and not options.output_type:
        raise ModelError("the model's problem_type is regression: state --output-type to use it")
    labels = make_labels_unique([config.id2label[index] for index in range(config.num_labels)])
    output_type = _OUTPUT_TYPES.get(config.problem_type, "logits")
    return options.with_source_labels(labels).with_defaults(output_type=output_type)


def _complete_preprocessing(directory: Path, options: ImportOptions) -> ImportOptions:
    """Fill `options` from the image processor. Without a usable one, they must be complete."""
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            directory, backend="pil", **_LOCAL_ONLY
        )
        defaults = _read_processor(processor)
        _verify_processor(processor, ImportOptions.from_options(labels=("0", "1"), **defaults))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        if options.size_px and options.mean and options.std:
            return options
        raise ModelError(
            "the model has no image processor (preprocessor_config.json) that demur can reproduce: "
            "give --size, --mean, --std and any --resize and --interpolation"
        ) from error
    if options.size_px and (resize_px := defaults["resize_px"]):  # Keep the crop's fraction.
        size, default_size = map(get_width_and_height, (options.size_px, defaults["size_px"]))
        if isinstance(resize_px, int):
            defaults["resize_px"] = resize_px * max(size) // max(default_size)
        else:
            sides = zip(resize_px, size, default_size, strict=True)
            defaults["resize_px"] = tuple(side * new // old for side, new, old in sides)
    return options.with_defaults(**defaults)


def _read_processor(processor: Any) -> dict[str, Any]:
    size = processor.size
    resize_px: Any = size.shortest_edge or (size.width, size.height)
    size_px: Any
    if getattr(processor, "do_center_crop", False):
        size_px = processor.crop_size.width, processor.crop_size.height
    elif getattr(processor, "crop_pct", None) and resize_px < _CONVNEXT_STRETCH_PX:
        size_px, resize_px = resize_px, int(resize_px / processor.crop_pct)
    else:
        size_px, resize_px = resize_px, None
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {
        "size_px": size_px,
        "resize_px": resize_px,
        "interpolation": Image.Resampling(processor.resample).name.lower(),
        "crop_rounding": "floor" if resize_px else None,
        "pixel_range": round(255 * processor.rescale_factor, 9) if processor.do_rescale else 255,
        "mean": _to_channel_values(mean),
        "std": _to_channel_values(std),
    }


def _to_channel_values(values: Any) -> tuple[float, ...]:
    return tuple(np.full(3, values).tolist()) if np.isscalar(values) else tuple(values)


def _verify_processor(processor: Any, options: ImportOptions) -> None:
    """Raise ModelError unless `options` give the processor's result for a non-square image."""
    preprocessing = options.build_config(ONNX_GRAPH).preprocessing
    width_px, height_px = get_width_and_height(options.resize_px or options.size_px or 0)
    shape = (height_px * 3 // 2, width_px * 7 // 4, len(preprocessing.mean))
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    expected = processor(pixels, input_data_format="channels_last")["pixel_values"][0]
    actual = preprocessing.preprocess(DecodedImage(pixels.repeat(3 // shape[2], axis=2)))
    if isinstance(actual, Rejection) or not np.allclose(
        ((actual / 255 - preprocessing.mean) / preprocessing.std).transpose(2, 0, 1),
        expected,
        atol=_PROCESSOR_TOLERANCE,
    ):
        raise ModelError(f"{type(processor).__name__} has steps that demur does not reproduce")
