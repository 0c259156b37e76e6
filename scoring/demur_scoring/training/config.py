"""The hyperparameters of training."""

from typing import Literal, Self, get_args

from pydantic import Field, model_validator

from demur_core.base_model import FrozenModel
from demur_core.errors import BadInput
from demur_core.score import ConfidenceKindName
from demur_scoring.export.options import Pooling
from demur_scoring.model.config import SMALL_CNN, Architecture

AugmentationName = Literal["scale", "stain", "color", "quality"]
AUGMENTATION_NAMES: tuple[AugmentationName, ...] = get_args(AugmentationName)

# Haematoxylin and eosin both absorb green most. In images with neither, such as radiographs,
# photographs and DAB stains, the mean of green is not below those of red and blue by this much.
_MIN_GREEN_DEFICIT = 0.03
FINE_TUNING_FIELDS = ("epochs", "learning_rate", "schedule", "bf16", "augmentations", "crop_px")


class TrainingConfig(FrozenModel):
    """The defaults are those of Jemelen et al., appendix D.2.

    The fields are stored in `training.json` and hashed, in this order, in a checkpoint's run id.
    """

    architecture: Architecture = Architecture(name=SMALL_CNN)
    pretrained: bool = False
    confidence: ConfidenceKindName = "softmax"
    size_px: int | None = Field(None, ge=8, le=4096)
    spacing_um_px: float | None = Field(None, gt=0)
    icc: Literal["ignore", "srgb"] = "ignore"
    epochs: int = Field(10, gt=0)
    learning_rate: float = Field(1e-4, gt=0)
    batch_size: int = Field(32, ge=2)
    schedule: Literal["plateau", "cosine"] = "plateau"
    augment: bool = False
    bf16: bool = False
    seed: int = Field(0, ge=0, lt=2**32)
    augmentations: tuple[AugmentationName, ...] | None = Field(
        None, exclude_if=lambda value: not value
    )
    """None leaves the choice to `resolve_augmentations`. The dihedral transforms are `augment`."""
    crop_px: int | None = Field(None, ge=8, exclude_if=lambda value: value is None)
    """The side of the random crops that replace whole images in all but the last steps."""
    greyscale: bool = Field(False, exclude_if=lambda value: not value)
    """Whether to train on one channel. That is also done if most images are deep greyscale."""
    bit_depth: int | None = Field(None, ge=8, le=16, exclude_if=lambda value: value is None)
    """As in `Preprocessing`. It implies `greyscale`."""
    frozen_backbone: str | None = Field(None, exclude_if=lambda value: value is None)
    """The encoder on which only a head is fitted: `timm/NAME`, `hf:ORG/NAME` or a directory."""
    pooling: Pooling | None = Field(None, exclude_if=lambda value: value is None)
    """As in `ImportOptions`."""

    @model_validator(mode="after")
    def _validate_frozen_backbone(self) -> Self:
        if not self.frozen_backbone:
            if self.pooling:
                raise ValueError("--pooling needs --freeze-backbone")
            return self
        names = [
            name
            for name in FINE_TUNING_FIELDS
            if name in self.model_fields_set and vars(self)[name]
        ]
        if names := names + ["cut_after"] * bool(self.architecture.cut_after):
            raise ValueError(f"with --freeze-backbone, {', '.join(names)} cannot be set")
        if self.confidence not in ("softmax", "margin"):
            raise ValueError("with --freeze-backbone, the confidence is softmax or margin")
        return self

    def resolve_augmentations(self, mean: tuple[float, ...]) -> Self:
        """Return this config with `augmentations` set, for images of mean `mean` (0 to 1).

        The default is all of them for H&E images with `pretrained`, and otherwise none: in other
        images size or intensity may determine the label, and the paper's recipe has none.

        Raises:
            BadInput: The images have one channel, and an augmentation needs 8-bit RGB.
        """
        names = self.augmentations
        if len(mean) == 1:
            names = names or ()
            if unsupported := ", ".join(name for name in names if name != "scale"):
                raise BadInput(
                    f"one-channel images have only the augmentation scale, not {unsupported}"
                )
        if names is None:
            red, green, blue = mean
            is_stained = min(red, blue) - green >= _MIN_GREEN_DEFICIT
            names = AUGMENTATION_NAMES if is_stained and self.pretrained else ()
        ordered_names = tuple(name for name in AUGMENTATION_NAMES if name in names)
        return self.model_copy(update={"augmentations": ordered_names})
