"""Reading the tensors of a checkpoint, as trainers save it, without running pickled code."""

import pickle
import re
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from demur_core.errors import ModelError

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network")
# The class weights of a loss, and the state of metrics, in a LightningModule.
_TRAINING_TENSOR_PATTERN = re.compile(
    r"\w*(criterion|loss|metric)\w*\..*|(class|pos)_weights?", re.IGNORECASE
)
_PICKLE_MESSAGE = (
    "the checkpoint is not a plain state dict, and pickled code is never run. "
    "Save it with torch.save(network.state_dict(), ...)"
)


class _IgnoredObject:
    """Replaces a pickled class or function, such as a hyperparameter's, which is never imported."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


class _PlainDictionary:
    """Replaces a subclass of dict, since torch's unpickler sets items only in the built-in ones."""

    def __new__(cls, *_arguments: object) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> Any:
    """Return the content of a torch or `.safetensors` file, with inert stand-ins for any objects.

    Raises:
        ModelError: The file is corrupt, or its objects cannot be skipped.
    """
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        is_zip = zipfile.is_zipfile(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        stand_ins: list[Any] = [
            (_PlainDictionary if name.lower().endswith("dict") else _IgnoredObject, name)
            for name in names
        ]
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise ModelError(_PICKLE_MESSAGE) from error
    except OSError:
        raise
    except Exception as error:  # The unpickler raises many exception types for a corrupt file.
        raise ModelError("the checkpoint is corrupt, or neither torch nor safetensors") from error


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the tensors by name, from inside any dictionary in which a trainer nested them.

    Raises:
        ModelError: The file is corrupt, or has no state dict.
    """
    content = read_checkpoint(path)
    if isinstance(content, Mapping):
        nested = map(content.get, _STATE_DICT_KEYS)
        content = next((value for value in nested if isinstance(value, Mapping)), content)
    values = list(content.values()) if isinstance(content, Mapping) else [content]
    if any(isinstance(value, _IgnoredObject) for value in values):
        raise ModelError(_PICKLE_MESSAGE)
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, values)):
        raise ModelError("the checkpoint is not a state dict: it must map names to tensors")
    # torch.compile adds `_orig_mod.` to the names under any module that it wraps.
    return {str(name).replace("_orig_mod.", ""): tensor for name, tensor in content.items()}


def remove_wrapper_prefix(
    tensors: Mapping[str, Tensor], expected_names: Set[str]
) -> dict[str, Tensor]:
    """Remove the prefix, such as `model.backbone.`, that hides most of `expected_names`.

    The tensors of losses and metrics are dropped. Others outside the prefix keep their names, so
    that a layer which the architecture lacks is reported.
    """
    match_counts = Counter(
        name[:index]
        for name in tensors
        for index in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[index:] in expected_names
    )
    prefix = max(match_counts, key=lambda text: (match_counts[text], -len(text)), default="")
    kept_names = [
        name
        for name in tensors
        if name.removeprefix(prefix) in expected_names
        or not _TRAINING_TENSOR_PATTERN.fullmatch(name.removeprefix(prefix))
    ]
    renamed = {name.removeprefix(prefix): tensors[name] for name in kept_names}
    return renamed if len(renamed) == len(kept_names) else dict(tensors)
