"""A torchvision or timm backbone with a new linear head."""

from collections.abc import Sequence

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.feature_extraction import create_feature_extractor

from demur_core.errors import ModelError
from demur_scoring.images.input_format import Size, format_size, get_width_and_height
from demur_scoring.model.config import Architecture, ArchitectureArguments
from demur_scoring.networks.base import Network


class Backbone(Network):
    """The backbone, global average pooling, one dropout layer and a linear layer."""

    trains_with_dropout = False

    def __init__(
        self, architecture: Architecture, size_px: Size, pretrained: bool, channel_count: int
    ) -> None:
        super().__init__()
        library, name = architecture.name.split("/")
        if library == "timm":
            body = _create_timm_body(name, pretrained, channel_count, architecture.arguments)
        else:
            body = _create_torchvision_body(name, pretrained, channel_count)
        last_layer_name = architecture.cut_after
        self.body = body if last_layer_name is None else _truncate_body(body, last_layer_name)
        self.eval()
        width_px, height_px = get_width_and_height(size_px)
        images = torch.zeros(1, channel_count, height_px, width_px)
        try:
            with torch.no_grad():
                num_features = self.forward_features(images).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise ModelError(
                f"{name} does not accept images of {format_size(size_px)} px: {error}"
            ) from error
        self.dropout_widths = (num_features,)
        self.fc = nn.Linear(num_features, self.num_classes)

    @property
    def last_layer(self) -> nn.Linear:
        return self.fc

    def forward_features(self, images: Tensor) -> Tensor:
        output = self.body(images)
        features: Tensor = output["features"] if isinstance(output, dict) else output
        if features.dim() == 4:  # Feature maps (N, C, H, W).
            return features.mean(dim=(2, 3))
        if features.dim() == 3:  # A transformer's tokens (N, T, C).
            return features.mean(dim=1)
        return features

    def forward_embedding(self, features: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        return features * masks[0] if masks else features


def _create_timm_body(
    name: str, pretrained: bool, channel_count: int, arguments: ArchitectureArguments | None
) -> nn.Module:
    import timm

    from demur_scoring.networks.timm_arguments import disable_hub_telemetry, resolve_timm_arguments

    if not timm.is_model(name):
        raise ModelError(f"timm has no model named {name!r}")
    disable_hub_telemetry()
    keywords = resolve_timm_arguments(arguments)
    try:
        return timm.create_model(
            name, pretrained=pretrained, num_classes=0, in_chans=channel_count, **keywords
        )
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
        raise ModelError(f"timm cannot build {name!r}: {error}") from error


def _create_torchvision_body(name: str, pretrained: bool, channel_count: int) -> nn.Module:
    if name not in torchvision.models.list_models(torchvision.models):
        raise ModelError(f"torchvision has no classification model named {name!r}")
    body: nn.Module = torchvision.models.get_model(name, weights="DEFAULT" if pretrained else None)
    if getattr(body, "aux_logits", False):
        raise ModelError(f"torchvision's {name} has several heads; use timm's version instead")
    if channel_count == 1:
        # The sum of the filters responds to grey as they did to three equal channels.
        stem = next(layer for layer in body.modules() if isinstance(layer, nn.Conv2d))
        stem.weight, stem.in_channels = nn.Parameter(stem.weight.sum(dim=1, keepdim=True)), 1
    linear_names = [path for path, layer in body.named_modules() if isinstance(layer, nn.Linear)]
    if linear_names:
        body.set_submodule(linear_names[-1], nn.Identity())
    return body


def _truncate_body(body: nn.Module, last_layer_name: str) -> nn.Module:
    try:
        truncated: nn.Module = create_feature_extractor(body, {last_layer_name: "features"})
    except ValueError as error:
        names = ", ".join(name for name, _ in body.named_children())
        raise ModelError(f"cannot cut after {last_layer_name!r}; the layers are {names}") from error
    return truncated
