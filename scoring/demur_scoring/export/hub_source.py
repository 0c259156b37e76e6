"""Finding and loading a Hugging Face model, in timm or transformers form, without its code."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from demur_core.errors import DemurError, ModelError
from demur_core.extras import require_extra
from demur_scoring.export.options import HUB_PREFIX, ImportOptions
from demur_scoring.export.pretrained import PretrainedNetwork
from demur_scoring.export.timm_source import load_timm_network
from demur_scoring.networks.timm_arguments import disable_hub_telemetry

_CONFIG_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
# In order of preference. The patterns include shards and their index.
_WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")


def load_hub_network(source: str, options: ImportOptions, is_encoder: bool) -> PretrainedNetwork:
    """Load the model of `source`, and complete `options` from its configuration.

    Args:
        source: A directory, or `hf:ORG/NAME[@REVISION]`, which is downloaded.
        options: Those that are set override the configuration.
        is_encoder: Whether the network outputs embeddings, rather than logits.

    Raises:
        BadInput: The model is unavailable, corrupt or unsupported, or needs its repository's code.
        MissingExtraError: It is in transformers form, and transformers is not installed.
    """
    disable_hub_telemetry()
    directory = _download_model(source) if source.startswith(HUB_PREFIX) else Path(source)
    if not (directory / _CONFIG_FILES[0]).is_file():
        raise ModelError(f"{source!r} is not a Hugging Face model: it has no config.json")
    with translate_library_error(f"cannot load {source!r}"):
        config, *_ = (
            _read_config(directory / name) for name in _CONFIG_FILES if (directory / name).exists()
        )
        if "architecture" in config:
            return load_timm_network(f"local-dir:{directory}", options, is_encoder)
        require_extra("transformers")
        from demur_scoring.export.transformers_source import load_transformers_network

        return load_transformers_network(directory, options, is_encoder)


@contextmanager
def translate_library_error(context: str) -> Iterator[None]:
    """Raise ModelError for a loader's exceptions, whose types depend on the model and its files."""
    try:
        yield
    except DemurError, MemoryError:
        raise
    except pickle.UnpicklingError as error:
        message = "the weights are not a plain state dict, and pickled code is never run"
        raise ModelError(f"{context}: {message}") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ModelError(f"{context}: {type(error).__name__}: {cause}") from error


def _download_model(source: str) -> Path:
    repository, _, revision = source.removeprefix(HUB_PREFIX).partition("@")
    for pattern in _WEIGHT_PATTERNS:
        with translate_library_error(f"cannot download {source!r} (a gated model needs HF_TOKEN)"):
            directory = Path(
                snapshot_download(
                    repository, revision=revision or None, allow_patterns=[*_CONFIG_FILES, pattern]
                )
            )
        if any(directory.glob(pattern)):
            return directory
    raise ModelError(f"{source!r} has neither model.safetensors nor pytorch_model.bin")


def _read_config(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(path.read_bytes())
    if "auto_map" in config:
        raise ModelError(
            f"{path.name} has an auto_map, and a repository's code is never run. Load the model "
            "yourself and pass it to demur.package, or export it to ONNX"
        )
    if "quantization_config" in config:
        raise ModelError(f"{path.name} has a quantization_config: use the unquantised model")
    return config
