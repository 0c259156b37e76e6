"""The decoded image, its content hash, and the size limits of a single image."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur_core.errors import ImageTooLargeError
from demur_scoring.images.grey_samples import MAX_16_BIT_VALUE, GreySamples

Pixels = NDArray[np.uint8]
"""Height × width × RGB."""

# Both limits are far above any tile, and far below a whole slide.
MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 25_000_000

# In 8-bit levels: above the rounding error of float32, and below one 16-bit level (1 / 257).
_LEVEL_TOLERANCE = 1e-3
_MIN_DISPLAY_BIT_DEPTH = 8


@dataclass(frozen=True, eq=False)
class DecodedImage:
    """Opaque 8-bit RGB with orientation applied, and the file's spacing and ICC profile."""

    pixels: Pixels
    spacing_um_px: float | None = None
    icc_profile: bytes | None = None
    samples: GreySamples | None = None
    """What `pixels` were rounded from, if the file may hold finer greyscale values."""
    is_slide_tile: bool = False
    """Whether it was cut to the network's field of view, and so has no margin to crop."""

    @property
    def pil_image(self) -> Image.Image:
        return Image.fromarray(self.pixels)

    def to_display_image(self) -> Image.Image:
        """Return the image for a viewer. In `pixels`, 12 bits in a 16-bit file are nearly black."""
        samples = self.samples
        if samples and samples.has_unknown_depth:
            bit_depth = max(int(samples.values.max()).bit_length(), _MIN_DISPLAY_BIT_DEPTH)
            if bit_depth < 16 and (deep_levels := self.compute_deep_levels(bit_depth)):
                grey = (deep_levels[0] >> (bit_depth - 8)).astype(np.uint8)
                return Image.fromarray(grey).resize(self.pixels.shape[1::-1]).convert("RGB")
        return self.pil_image

    def compute_deep_levels(self, bit_depth: int | None = None) -> tuple[NDArray[Any], int] | None:
        """Return `GreySamples.compute_levels`, or None if `pixels` already hold the whole image.

        An 8-bit image that was widened to 16 bits thus has the hash and the score of the original.
        """
        result = self.samples.compute_levels(bit_depth) if self.samples else None
        if result is None or result[0].shape != self.pixels.shape[:2]:
            return result
        levels, white = result
        # One row decides nearly every image.
        is_8_bit = all(
            np.abs(levels[rows] * (255 / white) - self.pixels[rows, :, 0]).max() < _LEVEL_TOLERANCE
            for rows in (len(levels) // 2, slice(None))
        )
        return None if is_8_bit else result


def compute_image_hash(image: DecodedImage, keeps_depth: bool = False) -> str:
    """Return a hash of the size and pixels, which is equal for all lossless encodings.

    Score tables and certificates store these hashes, so the hashed bytes must not change.

    Args:
        image: The image to hash.
        keeps_depth: Whether to hash a greyscale image's samples at their depth, and not at 8 bits.
    """
    height_px, width_px, _ = image.pixels.shape
    digest = hashlib.sha256(f"{width_px}x{height_px}:".encode())
    if keeps_depth and (deep_levels := image.compute_deep_levels()):
        levels, _ = deep_levels
        if levels.dtype.kind == "f":
            levels = np.rint(levels * MAX_16_BIT_VALUE)
        digest.update(levels.astype("<u2").tobytes())
    else:
        digest.update(image.pixels.tobytes())
    return digest.hexdigest()[:32]


def check_byte_count(size_bytes: int) -> None:
    """Raise ImageTooLargeError if `size_bytes` is over MAX_IMAGE_BYTES."""
    if size_bytes > MAX_IMAGE_BYTES:
        raise ImageTooLargeError(f"the image is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB")


def check_pixel_count(width_px: int, height_px: int) -> None:
    """Raise ImageTooLargeError if `width_px` × `height_px` is over MAX_IMAGE_PIXELS."""
    if width_px * height_px > MAX_IMAGE_PIXELS:
        raise ImageTooLargeError(
            f"the image has {width_px:,} × {height_px:,} pixels, over the limit of "
            f"{MAX_IMAGE_PIXELS:,}; for a whole slide, use `demur slide` or /v1/slides"
        )
