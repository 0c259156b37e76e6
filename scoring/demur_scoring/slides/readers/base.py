"""The SlideReader protocol, and its implementation for a decoded image."""

from dataclasses import dataclass
from typing import Protocol

from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.images.image import DecodedImage, Pixels

MULTIPLE_SCANS_MESSAGE = "the slide holds several scans, planes or channels; export one"


@dataclass(frozen=True)
class ScanBounds:
    """The scanned area of a sparse slide, in full-resolution pixels."""

    left: int
    top: int
    width_px: int
    height_px: int


@dataclass(frozen=True)
class PyramidLevel:
    """A level's size. `downsample` is the side of its pixel in full-resolution pixels."""

    width_px: int
    height_px: int
    downsample: float


class SlideReader(Protocol):
    """An open slide. Reading is thread-safe, and unscanned areas are white."""

    levels: list[PyramidLevel]
    """Finest first."""
    spacing_um_px: float | None
    icc_profile: bytes | None
    has_deep_grey: bool
    """Whether the file has greyscale samples of over 8 bits, which `read_region` rounds."""

    def read_region(self, level: int, left: int, top: int, width_px: int, height_px: int) -> Pixels:
        """Return a region within the level of index `level`, in that level's pixels.

        Raises an ImageError if the slide's data is corrupt.
        """

    def close(self) -> None: ...


def get_cache_size_bytes() -> int:
    """Return the size of a tile cache that holds a few rows of stored tiles per thread."""
    return min(16 * get_available_cpu_count(), 256) * 2**20


class InMemorySlideReader:
    """A single-level SlideReader for a plain image, such as a region exported from a viewer."""

    def __init__(self, image: DecodedImage) -> None:
        self._pixels = image.pixels
        self.levels = [PyramidLevel(image.pixels.shape[1], image.pixels.shape[0], 1)]
        self.spacing_um_px = image.spacing_um_px
        self.icc_profile = image.icc_profile
        self.has_deep_grey = image.compute_deep_levels() is not None

    def read_region(self, level: int, left: int, top: int, width_px: int, height_px: int) -> Pixels:
        return self._pixels[top : top + height_px, left : left + width_px]

    def close(self) -> None:
        """There is no file to close."""
