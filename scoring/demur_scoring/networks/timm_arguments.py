"""Preparing a call of `timm.create_model`."""

from collections.abc import Mapping
from typing import Any

import timm.layers
from huggingface_hub import constants as hub_constants

from demur_core.errors import ModelError

_MLP_LAYER_NAMES = ("Mlp", "GluMlp", "GatedMlp", "SwiGLU", "SwiGLUPacked")


def disable_hub_telemetry() -> None:
    """Turn off the Hugging Face client's telemetry, whose variable is read only at its import."""
    hub_constants.HF_HUB_DISABLE_TELEMETRY = True


def resolve_timm_arguments(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return constructor `arguments`, with the name in `mlp_layer` replaced by its class.

    Raises:
        ModelError: `mlp_layer` names no MLP of timm.
    """
    resolved = dict(arguments or {})
    if name := resolved.get("mlp_layer"):
        if name not in _MLP_LAYER_NAMES:
            raise ModelError(f"mlp_layer is {name!r}, not one of {', '.join(_MLP_LAYER_NAMES)}")
        resolved["mlp_layer"] = getattr(timm.layers, name)
    return resolved
