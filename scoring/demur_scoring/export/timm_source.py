"""Loading a timm model with its preprocessing and labels."""

import math
from collections.abc import Mapping
from typing import Any

import timm
from timm.data.config import resolve_data_config
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from timm.models._factory import resolve_model_input_args
from torch import Tensor, nn

from demur_core.errors import BadInput, ModelError
from demur_scoring.export.options import ImportOptions, Pooling
from demur_scoring.export.pretrained import PretrainedNetwork, make_labels_unique, pool_tokens
from demur_scoring.images.input_format import get_width_and_height
from demur_scoring.networks.timm_arguments import resolve_timm_arguments


class TimmEncoder(nn.Module):
    """Maps normalised images to the embeddings of `body`, which has no classifier."""

    def __init__(self, body: Any, pooling: Pooling | None) -> None:
        super().__init__()
        if pooling and getattr(body, "cls_token", None) is None:
            raise BadInput("--pooling needs a vision transformer with a class token")
        self.body, self._pooling = body, pooling

    def forward(self, images: Tensor) -> Tensor:
        if self._pooling:
            tokens = self.body.forward_features(images)
            return pool_tokens(tokens, self._pooling, self.body.num_prefix_tokens)
        embeddings: Tensor = self.body(images)
        # A model with `global_pool=""` returns its tokens.
        return embeddings[:, 0] if embeddings.dim() == 3 else embeddings


def load_timm_network(
    name: str, options: ImportOptions, is_encoder: bool, pretrained: bool = True
) -> PretrainedNetwork:
    """Load the model `name` of `timm.create_model`, without its classifier if `is_encoder`.

    Raises:
        BadInput: Its preprocessing is unsupported, or it has no classifier and needs one.
    """
    arguments = resolve_timm_arguments(options.architecture_arguments)
    config = resolve_model_input_args(name, **arguments)["pretrained_cfg"]
    data_config = resolve_data_config(pretrained_cfg=config)  # type: ignore[no-untyped-call]
    channel_count, height_px, width_px = data_config["input_size"]
    if side_px := arguments.get("img_size"):
        height_px, width_px = (side_px, side_px) if isinstance(side_px, int) else side_px
    options = options.with_defaults(size_px=(width_px, height_px))
    width_px, height_px = get_width_and_height(options.size_px or 0)
    options = options.with_defaults(
        mean=data_config["mean"],
        std=data_config["std"],
        interpolation=data_config["interpolation"],
        **({} if options.resize_px else _compute_resize_options(data_config, width_px, height_px)),
    )
    # For any other number of classes than the stored one, timm creates a random classifier.
    class_count = 0 if is_encoder else config["num_classes"]
    if not (class_count or is_encoder):
        raise ModelError("the model is an encoder with no classifier: give its head by --head")
    input_size = {"input_size": (channel_count, height_px, width_px)}
    arguments = resolve_model_input_args(name, input_size, num_classes=class_count, **arguments)
    body: Any = timm.create_model(pretrained=pretrained, **arguments).eval()
    if is_encoder:
        return PretrainedNetwork(TimmEncoder(body, options.pooling), options)
    options = options.with_source_labels(_read_labels(body.pretrained_cfg, class_count))
    return PretrainedNetwork(body, options.with_defaults(output_type="logits"))


def _compute_resize_options(
    data_config: Mapping[str, Any], width_px: int, height_px: int
) -> dict[str, Any]:
    """Return the options that reproduce timm's `transforms_imagenet_eval`."""
    size = tuple(math.floor(side / data_config["crop_pct"]) for side in (width_px, height_px))
    if data_config["crop_mode"] == "squash":
        return {"resize_px": size}
    if data_config["crop_mode"] != "center":
        raise ModelError(f"crop_mode {data_config['crop_mode']!r} is unsupported: give --resize")
    if size[0] == size[1]:
        return {"resize_px": size[0]}
    return {"resize_px": size, "keep_aspect_ratio": True}


def _read_labels(config: dict[str, Any], class_count: int) -> tuple[str, ...] | None:
    if names := config.get("label_names"):
        is_indexed = isinstance(names, Mapping)
        return make_labels_unique([names[str(i) if is_indexed else i] for i in range(class_count)])
    if subset := infer_imagenet_subset({"num_classes": class_count}):
        describe = ImageNetInfo(subset).index_to_description
        return make_labels_unique([describe(index) for index in range(class_count)])
    return None
