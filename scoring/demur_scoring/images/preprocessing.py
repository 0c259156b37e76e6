"""Resizing, cropping and colour conversion of a decoded image to a model's input."""

import math
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from demur_scoring.images.image import DecodedImage, Pixels
from demur_scoring.images.input_format import (
    InputFormat,
    InputPixels,
    Size,
    format_size,
    get_width_and_height,
)

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
CropRounding = Literal["nearest", "floor"]
IntensityScaling = Literal["bit-depth", "min-max"]
GeometryReason = Literal["wrong_size", "wrong_shape", "wrong_scale"]
PositiveFloat = Annotated[float, Field(gt=0)]
type _Box = tuple[int, int, int, int]

# Relative to the model's own aspect ratio.
_MAX_ASPECT_RATIO = 4 / 3
# Resizing the shorter side distorts nothing, but the crop then leaves more of the image unscored.
_MAX_CROPPED_ASPECT_RATIO = 2.0
# Collimation gives radiographs any shape, and a full-spine cassette is 14 × 36 inches.
_MAX_RADIOGRAPH_ASPECT_RATIO = 3.0
# Without a pixel spacing: the range of sides, relative to the training images', that is resized.
_MIN_SIDE_RATIO, _MAX_SIDE_RATIO = 0.5, 4.0
# With a pixel spacing: a field of view within this factor of the model's counts as equal.
_FIELD_TOLERANCE = 1.15
# A wider field of view is centre-cropped up to this factor, which bounds the unscored area.
_MAX_FIELD_RATIO = 2.1
# Upsampling adds no detail.
_MAX_UPSAMPLING_FACTOR = 1.5


@dataclass(frozen=True, slots=True)
class Rejection:
    """The result for an image that has no network input. `reason` is its abstention reason."""

    reason: str


def _define_optional_field(default: Any, **constraints: Any) -> Any:
    """A field that is stored only if it differs from `default`."""
    return Field(default, exclude_if=lambda value: value == default, **constraints)


class Preprocessing(BaseModel):
    """A model's input specification, which is part of its fingerprint.

    The engine applies `mean` and `std`, to pixels scaled to [0, 1].
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size_px: Size
    mean: tuple[float, ...]
    """One value for each channel of the network: one or three."""
    std: tuple[PositiveFloat, ...]
    spacing_um_px: PositiveFloat | None = None
    """The pixel spacing at the network's input."""
    native_px: int | None = Field(default=None, gt=0)
    """The side of the training images before resizing, if resizing changed it."""
    icc: Literal["ignore", "srgb"] = "ignore"
    """Whether to use the stored values, or convert them to sRGB by the file's ICC profile."""
    resize_px: Size | None = _define_optional_field(None)
    """The shorter side, or (width, height), to resize to before a centre crop to `size_px`."""
    keep_aspect_ratio: bool = _define_optional_field(False)
    """Whether the resized image covers a (width, height) in `resize_px`, and is not stretched."""
    interpolation: Interpolation = _define_optional_field("bilinear")
    crop_rounding: CropRounding = _define_optional_field("nearest")
    """The crop's offset for an odd margin: `nearest` in torchvision, `floor` in transformers."""
    greyscale: bool = _define_optional_field(False)
    """Whether a three-channel network takes greyscale images. A one-channel network always does."""
    bit_depth: int | None = _define_optional_field(None, ge=8, le=16)
    """The significant bits of a 16-bit greyscale file that states no smaller depth."""
    intensity: IntensityScaling = _define_optional_field("bit-depth")
    """What black and white are: the ends of the file's range, or each image's extreme values."""

    @field_validator("size_px")
    @classmethod
    def _store_square_as_side(cls, size_px: Size) -> Size:
        width_px, height_px = get_width_and_height(size_px)
        return width_px if width_px == height_px else size_px

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if len(self.mean) != len(self.std) or len(self.mean) not in (1, 3):
            raise ValueError("mean and std need three values each (R,G,B), or one each for grey")
        if not self.keeps_depth and (self.bit_depth or self.intensity != "bit-depth"):
            raise ValueError("bit_depth and intensity need a one-channel or a greyscale model")
        if self.keep_aspect_ratio and not isinstance(self.resize_px, tuple):
            raise ValueError("keep_aspect_ratio needs resize_px as WIDTHxHEIGHT")
        crop_size = get_width_and_height(self.size_px)
        if self.resize_px and not _can_crop(self._compute_resized_size(*crop_size), crop_size):
            raise ValueError(
                f"resize_px ({format_size(self.resize_px)}) is smaller than the crop, size_px "
                f"({format_size(self.size_px)})"
            )
        return self

    @property
    def keeps_depth(self) -> bool:
        """Whether the model takes greyscale images, with all the bits that their files hold."""
        return self.greyscale or len(self.mean) == 1

    @property
    def input_format(self) -> InputFormat:
        """The layout of the arrays that `preprocess` returns."""
        width_px, height_px = get_width_and_height(self.size_px)
        dtype: Literal["uint8", "float32"] = "float32" if self.keeps_depth else "uint8"
        return InputFormat(height_px, width_px, len(self.mean), dtype)

    def without_crop(self) -> Self:
        """Return the preprocessing of images that show only what the centre crop would keep."""
        if self.resize_px is None:
            return self
        crop_fraction = _compute_side_px(self.size_px) / _compute_side_px(self.resize_px)
        native_px = self.native_px and math.ceil(self.native_px * crop_fraction)
        update = {"resize_px": None, "keep_aspect_ratio": False, "native_px": native_px}
        return self.model_copy(update=update)

    def preprocess(self, image: DecodedImage) -> InputPixels | Rejection:
        """Return the network input in `input_format`, or a Rejection for its geometry or depth."""
        if self.resize_px and image.is_slide_tile:
            return self.without_crop().preprocess(image)
        height_px, width_px, _ = image.pixels.shape
        if reason := self.get_geometry_rejection(width_px, height_px, image.spacing_um_px):
            return Rejection(reason)
        box = None
        if image.spacing_um_px:
            box = self._compute_field_box(width_px, height_px, image.spacing_um_px)
        if self.resize_px and not box:
            resized_size = self._compute_resized_size(width_px, height_px)
            if not _can_crop(resized_size, get_width_and_height(self.size_px)):
                return Rejection("wrong_shape")
        if self.keeps_depth:
            return self._preprocess_greyscale(image, box)
        return self._convert_colours(self._resize_and_crop(image.pixels, box), image.icc_profile)

    def get_geometry_rejection(
        self, width_px: int, height_px: int, spacing_um_px: float | None
    ) -> GeometryReason | None:
        """Return the reason to abstain on an image of this size and spacing, or None.

        The result is symmetric in `width_px` and `height_px`, so a file's header determines it.
        """
        if max(width_px, height_px) > self._get_max_aspect_ratio() * min(width_px, height_px):
            return "wrong_shape"
        side_px = self._measure_side_px(width_px, height_px)
        resized_px = _compute_side_px(self.resize_px or self.size_px)
        native_px = self.native_px or resized_px
        if self._takes_radiographs:
            is_large_enough = side_px >= _MIN_SIDE_RATIO * min(native_px, resized_px)
            return None if is_large_enough else "wrong_size"
        field_px = self._compute_field_px(spacing_um_px)
        if field_px is None:
            is_resizable = _MIN_SIDE_RATIO <= side_px / native_px <= _MAX_SIDE_RATIO
            return None if is_resizable else "wrong_size"
        is_too_coarse = field_px * _MAX_UPSAMPLING_FACTOR < min(native_px, resized_px)
        if is_too_coarse or side_px * _FIELD_TOLERANCE < field_px:
            return "wrong_scale"
        return "wrong_size" if side_px > field_px * _MAX_FIELD_RATIO else None

    @property
    def _takes_radiographs(self) -> bool:
        """Such an image shows a whole body part, so its pixel count says nothing about scale."""
        return self.spacing_um_px is None and self.keeps_depth

    def _get_max_aspect_ratio(self) -> float:
        limit = _MAX_ASPECT_RATIO
        if self._takes_radiographs:
            limit = _MAX_RADIOGRAPH_ASPECT_RATIO
        elif isinstance(self.resize_px, int) or self.keep_aspect_ratio:
            limit = _MAX_CROPPED_ASPECT_RATIO
        size_px = self.resize_px if isinstance(self.resize_px, tuple) else self.size_px
        return limit if isinstance(size_px, int) else limit * max(size_px) / min(size_px)

    def _measure_side_px(self, width_px: int, height_px: int) -> float:
        """The length that resizing maps to the side of `resize_px` or `size_px`."""
        if isinstance(self.resize_px, int):
            return min(width_px, height_px)
        return float((width_px * height_px) ** 0.5)

    def _compute_field_px(self, spacing_um_px: float | None) -> float | None:
        """The side of the model's uncropped field of view in an image's pixels, if it is known."""
        if spacing_um_px is None or self.spacing_um_px is None:
            return None
        return _compute_side_px(self.resize_px or self.size_px) * self.spacing_um_px / spacing_um_px

    def _compute_field_box(
        self, width_px: int, height_px: int, spacing_um_px: float | None
    ) -> _Box | None:
        """The centre of an image that shows more than the model's field of view, or None."""
        field_px = self._compute_field_px(spacing_um_px)
        if not field_px or self._measure_side_px(width_px, height_px) <= (
            field_px * _FIELD_TOLERANCE
        ):
            return None
        size_px = self.resize_px or self.size_px
        if isinstance(self.resize_px, int):
            size_px = self._compute_resized_size(*get_width_and_height(self.size_px))
            field_px *= _compute_side_px(size_px) / self.resize_px
        model_width_px, model_height_px = get_width_and_height(size_px)
        stretch = math.sqrt(model_width_px / model_height_px)
        side_px = min(field_px, width_px / stretch, height_px * stretch)
        box_width_px, box_height_px = round(side_px * stretch), round(side_px / stretch)
        left, top = (width_px - box_width_px) // 2, (height_px - box_height_px) // 2
        return left, top, left + box_width_px, top + box_height_px

    def _compute_resized_size(self, width_px: int, height_px: int) -> tuple[int, int]:
        """The width and height before the crop, rounded as in torchvision and in timm."""
        if isinstance(self.resize_px, int):
            shorter_px = min(width_px, height_px)
            return self.resize_px * width_px // shorter_px, self.resize_px * height_px // shorter_px
        size = get_width_and_height(self.resize_px or self.size_px)
        if not self.keep_aspect_ratio:
            return size
        ratio = min(width_px / size[0], height_px / size[1])
        return round(width_px / ratio), round(height_px / ratio)

    def _resize_and_crop(self, pixels: NDArray[Any], box: _Box | None) -> NDArray[Any]:
        """`pixels` are uint8 with one or three channels, or float32 (H, W)."""
        if not (box or self.resize_px) and pixels.shape[0] == pixels.shape[1] == self.size_px:
            return np.ascontiguousarray(pixels)
        crop_size = width_px, height_px = get_width_and_height(self.size_px)
        source_size = pixels.shape[1], pixels.shape[0]
        size = crop_size
        if self.resize_px:
            region_size = (box[2] - box[0], box[3] - box[1]) if box else source_size
            resized_width_px, resized_height_px = self._compute_resized_size(*region_size)
            # Rounding `box` can leave a side one pixel short.
            size = max(resized_width_px, width_px), max(resized_height_px, height_px)
        if box or size != source_size:
            # Antialiased, and identical to torchvision's Resize of a PIL image.
            resampling = Image.Resampling[self.interpolation.upper()]
            pixels = np.asarray(Image.fromarray(pixels).resize(size, resampling, box))
        if size != crop_size:
            round_offset = round if self.crop_rounding == "nearest" else math.floor
            left = round_offset((size[0] - width_px) / 2)
            top = round_offset((size[1] - height_px) / 2)
            pixels = pixels[top : top + height_px, left : left + width_px]
        return np.ascontiguousarray(pixels)

    def _preprocess_greyscale(
        self, image: DecodedImage, box: _Box | None
    ) -> NDArray[np.float32] | Rejection:
        """8-bit images are resized in 8 bits, as in a PIL pipeline, and deeper ones in float32."""
        if deep_levels := image.compute_deep_levels(self.bit_depth):
            levels, white = deep_levels
            if self.bit_depth and not 0 <= levels.min() <= levels.max() <= white:
                return Rejection("wrong_depth")
            pixels = np.multiply(levels, 255 / white, dtype=np.float32)
            height_px, width_px, _ = image.pixels.shape
            if pixels.shape != (height_px, width_px):  # DICOM pixels that are not square.
                size = width_px, height_px
                pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
        elif len(self.mean) == 1 or self.intensity == "min-max":
            pixels = np.asarray(image.pil_image.convert("L"))
        else:
            pixels = self._convert_colours(image.pixels, image.icc_profile)
        if self.intensity == "min-max":
            scale = 255 / (float(np.ptp(pixels)) or 1)
            pixels = np.multiply(pixels - pixels.min(), scale, dtype=np.float32)
        channels = np.atleast_3d(self._resize_and_crop(pixels, box))
        return np.broadcast_to(channels, self.input_format.shape).astype(np.float32, order="C")

    def _convert_colours(self, pixels: Pixels, icc_profile: bytes | None) -> Pixels:
        if self.icc == "ignore" or not icc_profile:
            return pixels
        transform = _build_srgb_transform(icc_profile)
        return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


def _compute_side_px(size_px: int | tuple[int, int]) -> float:
    """The side of the square of equal area."""
    return size_px if isinstance(size_px, int) else math.sqrt(math.prod(size_px))


def _can_crop(size: tuple[int, int], crop_size: tuple[int, int]) -> bool:
    return size[0] >= crop_size[0] and size[1] >= crop_size[1]


@lru_cache(maxsize=4)
def _build_srgb_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is invalid or not for RGB: it is ignored."""
    try:
        return ImageCms.buildTransform(
            BytesIO(icc_profile),
            ImageCms.createProfile("sRGB"),
            "RGB",
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # The one-pixel cache is not thread-safe.
        )
    except ImageCms.PyCMSError:
        return None
