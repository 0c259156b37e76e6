"""The options that describe a network to import, and the model configuration that they give."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from demur_core.base_model import BaseOptions
from demur_core.errors import BadInput, translate_validation_error
from demur_scoring.images.input_format import Size
from demur_scoring.images.preprocessing import (
    CropRounding,
    IntensityScaling,
    Interpolation,
    Preprocessing,
    Rejection,
)
from demur_scoring.images.scan import ImageFile, compute_median_side_px, iter_preprocessed
from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.model.config import ONNX_GRAPH, Architecture, ArchitectureArguments, ModelConfig

type OutputType = Literal["logits", "probabilities", "multi-label-logits"]
type Pooling = Literal["cls", "mean", "cls+mean"]

HUB_PREFIX = "hf:"
TIMM_PREFIX = "timm/"

_FLAGS_BY_FIELD = {"size_px": "--size"}
_MAX_LISTED_LABEL_COUNT = 20
_NEGATIVE_LABEL_PATTERN = re.compile(
    r"non.*|(no|not|normal|benign|healthy|neg|negative|control|absent|false)([\W_].*)?",
    re.IGNORECASE,
)


def is_hub_source(source: str) -> bool:
    """Return whether `source` is `hf:ORG/NAME` or a directory."""
    return source.startswith(HUB_PREFIX) or Path(source).is_dir()


def _describe_unknown_label(name: str, labels: Sequence[str]) -> str:
    if len(labels) <= _MAX_LISTED_LABEL_COUNT:
        return f"--positive {name!r} is not one of the labels {list(labels)}"
    containing = [label for label in labels if name.casefold() in label.casefold()]
    similar = containing[:_MAX_LISTED_LABEL_COUNT] or get_close_matches(name, labels, cutoff=0)
    return (
        f"--positive {name!r} is not one of the {len(labels):,} labels; the closest are {similar}"
    )


class ImportOptions(BaseOptions):
    """The options of `demur package`. A field that `Preprocessing` also has is passed on to it."""

    architecture: str | None = None
    architecture_arguments: ArchitectureArguments | None = None
    cut_after: str | None = None
    head: Path | None = None
    """The weights of a linear layer. With it, the source is an encoder."""
    pooling: Pooling | None = None
    """The tokens that make up an encoder's embedding. None selects the encoder's own pooling."""
    labels: tuple[str, ...] | None = None
    """The network's outputs, in order. A single output is that of the second of two labels."""
    positive: tuple[str, ...] = ()
    """The labels whose probabilities are summed to that of the positive class."""
    positive_name: str | None = None
    output_name: str | None = None
    """The graph output to use."""
    output_type: OutputType | None = None
    """Detected if None."""
    confidence: Literal["softmax", "mc-dropout", "margin"] = "softmax"
    size_px: Size | None = None
    resize_px: Size | None = None
    keep_aspect_ratio: bool = False
    interpolation: Interpolation = "bilinear"
    crop_rounding: CropRounding = "nearest"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    pixel_range: float = Field(1, gt=0)
    """The value of a white pixel before `mean` and `std` are applied."""
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """That of the network's input. `mean` and `std` are always in RGB order."""
    native_px: int | None = None
    spacing_um_px: float | None = None
    icc: Literal["ignore", "srgb"] = "ignore"
    greyscale: bool = False
    bit_depth: int | None = None
    intensity: IntensityScaling = "bit-depth"

    def with_defaults(self, **defaults: Any) -> Self:
        """Return these options, with `defaults` for the fields that the user has not set."""
        return self.from_options(**defaults | self.model_dump(exclude_unset=True))

    def with_source_labels(self, source_labels: tuple[str, ...] | None) -> Self:
        """Return these options with the labels of the source's configuration, unless they are set.

        Raises:
            BadInput: `labels` has one of `source_labels` at another index.
        """
        source_names = [label.casefold() for label in source_labels or ()]
        for index, label in enumerate(self.labels or ()):
            name = label.casefold()
            if name in source_names and [name] != source_names[index : index + 1]:
                raise BadInput(
                    f"--labels has {label!r} at index {index}, but it is output "
                    f"{source_names.index(name)} in the model's configuration. --labels renames "
                    "the outputs and does not reorder them: select a class by --positive"
                )
        return self.with_defaults(labels=source_labels)

    def require_unambiguous_positive(self) -> None:
        """Raise BadInput if the order of two `labels` alone makes one like `normal` positive."""
        if self.positive or len(labels := self.labels or ()) != 2:
            return
        # Trainers sort labels alphabetically, so `cancer` often precedes `normal`.
        first_match, second_match = map(_NEGATIVE_LABEL_PATTERN.fullmatch, labels)
        if second_match and not first_match:
            raise BadInput(
                f"the labels are {list(labels)}, so fnr would count missed {labels[1]!r} images. "
                "Keep them in the order of the outputs, where a single output is that of the "
                "second label, and name the positive one by --positive"
            )

    def with_channel_count(self, channel_count: int) -> Self:
        """Return these options with `mean` and `std` for a network of 1 or 3 input channels.

        Raises:
            BadInput: The network has one channel, and the values differ between channels.
        """
        update: dict[str, Any] = {"channel_order": "rgb"} if channel_count == 1 else {}
        for name in ("mean", "std"):
            values = getattr(self, name) or ()
            if len(set(values)) == 1:
                update[name] = values[:1] * channel_count
            elif values and channel_count == 1:
                raise BadInput(f"the network has one input channel: give one value for --{name}")
        return self.model_copy(update=update)

    def require(self, *field_names: str) -> None:
        """Raise BadInput, naming the command's options, if any of `field_names` is None."""
        missing = [name for name in field_names if getattr(self, name) is None]
        if not missing:
            return
        flags = ", ".join(_FLAGS_BY_FIELD.get(name, f"--{name}") for name in missing)
        hint = ". Without normalisation, give --mean 0,0,0 --std 1,1,1" if "mean" in missing else ""
        raise BadInput(f"this source needs {flags}, with the values used in training{hint}")

    def get_positive_indices(self) -> list[int]:
        """Return the indices in `labels` that make up the positive class.

        Raises:
            BadInput: `labels` and `positive` do not define two classes.
        """
        self.require("labels")
        labels = self.labels or ()
        if len(labels) < 2 or len(set(labels)) < len(labels):
            raise BadInput(
                "--labels needs a different name for each output, and at least NEGATIVE,POSITIVE"
            )
        if unknown := [label for label in self.positive if label not in labels]:
            raise BadInput(_describe_unknown_label(unknown[0], labels))
        if not self.positive and len(labels) > 2:
            raise BadInput(f"there are {len(labels)} labels: name the positive ones by --positive")
        indices = [index for index, label in enumerate(labels) if label in self.positive] or [1]
        if len(indices) == len(labels):
            raise BadInput("--positive names every label, which leaves no negative class")
        return indices

    def get_model_labels(self) -> tuple[str, str]:
        """Return the negative and the positive label. Raises as `get_positive_indices` does."""
        indices, labels = self.get_positive_indices(), self.labels or ()
        if not (self.positive or self.positive_name):
            return labels[0], labels[1]
        name = self.positive_name or "+".join(labels[index] for index in indices)
        return f"non-{name}", name

    def build_config(
        self, architecture_name: str, training_files: Sequence[ImageFile] = ()
    ) -> ModelConfig:
        """Return the model's configuration, with the input checks fitted to any `training_files`.

        Raises:
            BadInput: An option is missing or invalid.
        """
        self.require("labels", "size_px", "mean", "std")
        if (max_mean := max(self.mean or (), default=0)) > self.pixel_range:
            raise BadInput(
                f"--mean has {max_mean:g}, but white is {self.pixel_range:g}. If the pixels are "
                "not scaled before normalisation, give their range, such as --pixel-range 255"
            )
        fields = self.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
        for name in ("mean", "std"):
            fields[name] = tuple(value / self.pixel_range for value in fields[name])
        if training_files:
            fields.setdefault("native_px", compute_median_side_px(training_files))
        arguments = None if architecture_name == ONNX_GRAPH else self.architecture_arguments
        with translate_validation_error("options"):
            preprocessing = Preprocessing(**fields)
            config = ModelConfig(
                architecture=Architecture(
                    name=architecture_name, cut_after=self.cut_after, arguments=arguments
                ),
                labels=self.get_model_labels(),
                preprocessing=preprocessing,
                input_checks=InputChecks.create_for_preprocessing(preprocessing),
                confidence=self.confidence,
            )
        if not training_files:
            return config
        images = iter_preprocessed(training_files, config.preprocessing)
        usable_images = (image for image in images if not isinstance(image, Rejection))
        checks = InputChecks.fit(usable_images, preprocessing)
        return config.model_copy(update={"input_checks": checks})
