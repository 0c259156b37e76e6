"""What an image file states before its pixels are decoded."""

from collections.abc import Callable
from dataclasses import dataclass

MAX_SMALL_IMAGE_PIXELS = 1024 * 1024
"""An image up to this size is cheap enough to decode unconditionally, and so to validate."""


@dataclass(frozen=True, slots=True)
class ImageHeader:
    """The geometry that the decoded image will have. Orientation may swap width and height."""

    width_px: int
    height_px: int
    spacing_um_px: float | None
    stored_pixel_count: int
    """The pixels that decoding allocates, which tiles or padding can make more than the image's."""


type HeaderCallback = Callable[[ImageHeader], None]
"""Called once by a reader before it decodes pixels. It may raise DecodingStoppedError."""


class DecodingStoppedError(Exception):
    """Raised by a HeaderCallback to skip decoding. Readers let it propagate unchanged."""


def ignore_header(_header: ImageHeader) -> None:
    """The HeaderCallback that decodes every image."""
