"""Conversion of bit depth, alpha and orientation to opaque 8-bit RGB."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur_core.errors import UnsupportedImageError
from demur_scoring.images.image import Pixels

# By EXIF and TIFF orientation. 1, and any value that the standards do not define, is the identity.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class MultipleFramesError(UnsupportedImageError):
    """The file contains several images. Slide readers catch it to give their own hint."""


def convert_to_8_bits(samples: NDArray[Any], level_count: int) -> NDArray[np.uint8]:
    """Map `samples` from 0 … level_count − 1 to 0 … 255, in bins of equal width.

    Unlike rounding, this inverts both usual ways of widening a byte: v × 257 and v × 256.
    """
    if level_count == 256:
        return samples.astype(np.uint8, copy=False)
    scaled = np.minimum(samples.astype(np.uint32), level_count - 1)
    scaled *= 256 if level_count > 256 else 255
    scaled //= level_count if level_count > 256 else level_count - 1
    return scaled.astype(np.uint8)


def composite_on_white(image: Image.Image) -> Pixels:
    """Return `image` as RGB, alpha-composited on white, the colour of glass."""
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def expand_to_rgb(samples: NDArray[np.uint8]) -> Pixels:
    """Return greyscale or RGB `samples`, with optional alpha as the last channel, as RGB."""
    if samples.ndim == 3 and samples.shape[2] == 3:
        return samples
    if samples.ndim == 3 and samples.shape[2] == 1:
        samples = samples[..., 0]
    return composite_on_white(Image.fromarray(samples))


def is_reoriented(orientation: int) -> bool:
    """Whether the EXIF or TIFF `orientation` value flips or rotates an image."""
    return orientation in _TRANSPOSE_BY_ORIENTATION


def apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    """Flip or rotate `pixels` by the EXIF or TIFF `orientation` value."""
    if not is_reoriented(orientation):
        return pixels
    return np.asarray(Image.fromarray(pixels).transpose(_TRANSPOSE_BY_ORIENTATION[orientation]))


def require_one_frame(frame_count: int) -> None:
    """Raise MultipleFramesError if `frame_count` is over 1.

    A decision on one frame would be mistaken for a decision on the whole file.
    """
    if frame_count > 1:
        raise MultipleFramesError(
            "the file holds several pages or frames; send one image at a time, "
            "or for a whole slide use `demur slide` or /v1/slides"
        )
