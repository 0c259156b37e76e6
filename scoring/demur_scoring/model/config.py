"""The schema of `model.json`. Its field names are stored, and hashed in the fingerprint."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from demur_core.base_model import FrozenModel
from demur_core.ood_check import OodCheck
from demur_core.score import ConfidenceKindName
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.input_checks.checks import InputChecks

Precision = Literal["fp32", "fp16", "int8"]

SMALL_CNN = "small-cnn"
ONNX_GRAPH = "onnx"
"""The architecture of an imported model, which only its graph defines."""
# No colon: timm downloads `hf-hub:...`, and loading a model must make no network request.
_BACKBONE_NAME_PATTERN = re.compile(r"(torchvision|timm)/\w[\w.]*")


# These arguments of timm's factory read files, download, or are set by demur.
_RESERVED_ARGUMENT_PATTERN = re.compile(
    r".*(pretrained|checkpoint|path|_dir|file|url).*|model_name|num_classes|in_chans|device|dtype"
)


def _validate_argument_names[Value](arguments: dict[str, Value]) -> dict[str, Value]:
    for name in arguments:
        is_reserved = "drop_path" not in name and _RESERVED_ARGUMENT_PATTERN.fullmatch(name)
        if is_reserved or not name.isidentifier():
            raise ValueError(f"{name!r} cannot be set as an architecture argument")
    return dict(sorted(arguments.items()))


type ArchitectureArguments = Annotated[
    dict[str, bool | int | float | Annotated[str, Field(pattern=r"^\w*$")] | tuple[int, ...]],
    AfterValidator(_validate_argument_names),
]


class Architecture(FrozenModel):
    """The small CNN of Jemelen et al., or a backbone, truncated after the layer `cut_after`."""

    name: str
    cut_after: str | None = None
    arguments: ArchitectureArguments | None = Field(None, exclude_if=lambda value: not value)
    """Keyword arguments of a timm model's constructor, such as `img_size`."""

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if name in ("resnet18", "resnet-18"):
            return "torchvision/resnet18"
        if name not in (SMALL_CNN, ONNX_GRAPH) and not _BACKBONE_NAME_PATTERN.fullmatch(name):
            raise ValueError(f"{name!r} is not small-cnn, resnet18, torchvision/NAME or timm/NAME")
        return name


def validate_labels(labels: tuple[str, str]) -> tuple[str, str]:
    """Return `labels` unchanged.

    Raises:
        ValueError: They are equal ignoring case, or one is empty, has surrounding whitespace or a
            control character, or is `abstain`.
    """
    names = {label.casefold() for label in labels}
    if len(names) < 2 or not all(name and name == name.strip() for name in names):
        raise ValueError("the labels must be two different names without surrounding whitespace")
    if not all(label.isprintable() for label in labels):
        raise ValueError("a label must not contain control characters")
    if "abstain" in names:
        raise ValueError("no label may be named abstain")
    return labels


class ModelConfig(FrozenModel):
    """Everything that determines a score, except the weights and the graph."""

    format: Literal[1] = 1
    architecture: Architecture
    labels: Annotated[tuple[str, str], AfterValidator(validate_labels)]
    preprocessing: Preprocessing
    input_checks: InputChecks
    confidence: ConfidenceKindName
    precision: Precision = "fp32"
    ood_check: OodCheck | None = Field(None, exclude_if=lambda check: check is None)
    """Fitted on the training images. A certificate's own check replaces it."""
