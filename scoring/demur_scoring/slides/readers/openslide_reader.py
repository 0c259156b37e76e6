"""NDPI, MRXS and other vendor formats, through OpenSlide."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openslide

from demur_core.errors import UnsupportedImageError
from demur_scoring.images.image import Pixels
from demur_scoring.images.pixel_format import composite_on_white
from demur_scoring.images.pixel_spacing import convert_density_to_spacing
from demur_scoring.slides.readers.base import PyramidLevel, ScanBounds, get_cache_size_bytes

_HINT = "It reads whole colour slides of 8 bits, uncompressed or in JPEG or JPEG 2000"


class OpenSlideReader:
    """A SlideReader cropped to the scanned area, so that its coordinates match QuPath's."""

    def __init__(self, path: Path, spacing_um_px: float | None = None) -> None:
        """`spacing_um_px`, if given, replaces the scale that OpenSlide reports."""
        with _translate_openslide_error():
            self._slide = openslide.OpenSlide(path)
            # `color_profile` parses the profile, and would raise for a malformed one.
            self.icc_profile = self._slide.read_region((0, 0), 0, (1, 1)).info.get("icc_profile")
        self._slide.set_cache(openslide.OpenSlideCache(get_cache_size_bytes()))
        self.has_deep_grey = False
        self._bounds = bounds = _get_bounds(self._slide)
        self.levels = [
            PyramidLevel(
                int(bounds.width_px / downsample), int(bounds.height_px / downsample), downsample
            )
            for downsample in self._slide.level_downsamples
        ]
        x_um, y_um = (
            _get_numeric_property(self._slide, "mpp-x"),
            _get_numeric_property(self._slide, "mpp-y"),
        )
        self.spacing_um_px = spacing_um_px or (
            convert_density_to_spacing(1 / x_um, 1 / y_um, 1) if x_um and y_um else None
        )

    def read_region(self, level: int, left: int, top: int, width_px: int, height_px: int) -> Pixels:
        downsample = self.levels[level].downsample
        origin = (
            self._bounds.left + round(left * downsample),
            self._bounds.top + round(top * downsample),
        )
        with _translate_openslide_error():
            return composite_on_white(self._slide.read_region(origin, level, (width_px, height_px)))

    def close(self) -> None:
        self._slide.close()


def read_bounds(path: Path) -> ScanBounds | None:
    """Return the scanned area as OpenSlide reports it, or None if OpenSlide cannot open `path`."""
    try:
        with openslide.OpenSlide(path) as slide:
            return _get_bounds(slide)
    except openslide.OpenSlideError:
        return None


def _get_bounds(slide: openslide.OpenSlide) -> ScanBounds:
    return ScanBounds(
        int(_get_numeric_property(slide, "bounds-x")),
        int(_get_numeric_property(slide, "bounds-y")),
        int(_get_numeric_property(slide, "bounds-width")) or slide.dimensions[0],
        int(_get_numeric_property(slide, "bounds-height")) or slide.dimensions[1],
    )


def _get_numeric_property(slide: openslide.OpenSlide, name: str) -> float:
    return float(slide.properties.get(f"openslide.{name}", 0))


@contextmanager
def _translate_openslide_error() -> Iterator[None]:
    try:
        yield
    except openslide.OpenSlideError as error:
        # The cause comes last. The preceding text has file names, which may identify a patient.
        cause = str(error).rpartition(": ")[2]
        cause = "one of its files is missing or corrupt" if "/" in cause else cause
        raise UnsupportedImageError(f"OpenSlide cannot read the slide: {cause}. {_HINT}") from None
