"""Reading a pyramid of stored tiles, for TIFF and DICOM slides."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur_core.errors import BadInput, CorruptImageError, UnsupportedImageError
from demur_scoring.images.image import Pixels
from demur_scoring.slides.readers.base import PyramidLevel, ScanBounds, get_cache_size_bytes

_MAX_STORED_TILE_PX = 4096
# The side of the largest region of a finer level in memory while a tile is reconstructed.
_MAX_RECONSTRUCTION_PX = 2048


@dataclass(frozen=True, eq=False)
class StoredLevel(PyramidLevel):
    """A level as the file stores it."""

    tile_width_px: int
    tile_height_px: int
    is_stored: NDArray[np.bool_]
    """Whether the file has data for the tile at each row and column."""
    decode_tile: Callable[[int, int], Pixels]
    """From the row and column of a stored tile to its pixels. Thread-safe."""


class TiledSlideReader:
    """A SlideReader that returns stored pixels without resampling, cropped to `bounds`."""

    def __init__(
        self,
        stored_levels: Sequence[StoredLevel],
        bounds: ScanBounds | None,
        spacing_um_px: float | None,
        icc_profile: bytes | None,
        close_files: Callable[[], None],
        has_deep_grey: bool = False,
    ) -> None:
        self.spacing_um_px = spacing_um_px
        self.icc_profile = icc_profile
        self.has_deep_grey = has_deep_grey
        self._stored_levels = stored_levels
        self._close_files = close_files
        self._origins, self.levels = [], []
        for level in stored_levels:
            origin, cropped = _crop_level(level, bounds)
            self._origins.append(origin)
            self.levels.append(cropped)
        tile_bytes = max(3 * level.tile_width_px * level.tile_height_px for level in stored_levels)
        self._get_tile = lru_cache(max(get_cache_size_bytes() // tile_bytes, 4))(self._load_tile)

    def read_region(self, level: int, left: int, top: int, width_px: int, height_px: int) -> Pixels:
        x, y = self._origins[level]
        return self._read_stored(level, x + left, y + top, width_px, height_px)

    def close(self) -> None:
        self._get_tile.cache_clear()
        self._close_files()

    def _read_stored(
        self, level_index: int, left: int, top: int, width_px: int, height_px: int
    ) -> Pixels:
        level = self._stored_levels[level_index]
        region = np.empty((height_px, width_px, 3), np.uint8)
        for (row, y_in_tile, y_in_region), (column, x_in_tile, x_in_region) in itertools.product(
            _list_overlaps(top, height_px, level.tile_height_px),
            _list_overlaps(left, width_px, level.tile_width_px),
        ):
            tile = self._get_tile(level_index, row, column)
            region[y_in_region, x_in_region] = tile[y_in_tile, x_in_tile]
        return region

    def _load_tile(self, level_index: int, row: int, column: int) -> Pixels:
        level = self._stored_levels[level_index]
        if level.is_stored[row, column]:
            with translate_parse_errors("the slide is corrupt: one of its tiles cannot be read"):
                return level.decode_tile(row, column)
        tile = np.broadcast_to(np.uint8(255), (level.tile_height_px, level.tile_width_px, 3))
        left, top = column * level.tile_width_px, row * level.tile_height_px
        if not self._is_scanned(level, left, top):
            return tile
        return self._reconstruct_tile(level_index, left, top, tile.copy())

    def _is_scanned(self, level: StoredLevel, left: int, top: int) -> bool:
        """Whether the full-resolution level has any data under the tile at `left`, `top`."""
        base = self._stored_levels[0]
        rows, columns = (
            slice(int(start * scale), math.ceil((start + length) * scale))
            for start, length, scale in (
                (top, level.tile_height_px, level.downsample / base.tile_height_px),
                (left, level.tile_width_px, level.downsample / base.tile_width_px),
            )
        )
        return level is not base and bool(base.is_stored[rows, columns].any())

    def _reconstruct_tile(self, level_index: int, left: int, top: int, tile: Pixels) -> Pixels:
        """Fill `tile` by averaging the next finer level. Some scanners omit reduced tiles."""
        level, finer = self._stored_levels[level_index], self._stored_levels[level_index - 1]
        scale = level.downsample / finer.downsample
        step_px = max(1, int(_MAX_RECONSTRUCTION_PX / scale))
        width_px = min(level.tile_width_px, math.ceil(finer.width_px / scale) - left)
        height_px = min(level.tile_height_px, math.ceil(finer.height_px / scale) - top)
        for y, x in itertools.product(range(0, height_px, step_px), range(0, width_px, step_px)):
            size = min(step_px, width_px - x), min(step_px, height_px - y)
            x_start, y_start = int((left + x) * scale), int((top + y) * scale)
            x_stop = min(math.ceil((left + x + size[0]) * scale), finer.width_px)
            y_stop = min(math.ceil((top + y + size[1]) * scale), finer.height_px)
            region = self._read_stored(
                level_index - 1, x_start, y_start, x_stop - x_start, y_stop - y_start
            )
            # The last pixel of a level may cover less than `scale` pixels of the finer one.
            padding = round(size[1] * scale) - len(region), round(size[0] * scale) - region.shape[1]
            region = np.pad(region, [*((0, max(count, 0)) for count in padding), (0, 0)], "edge")
            reduced = Image.fromarray(region).resize(size, Image.Resampling.BOX)
            tile[y : y + size[1], x : x + size[0]] = np.asarray(reduced)
        return tile


def check_tile_size(width_px: int, height_px: int) -> None:
    """Raise UnsupportedImageError for stored tiles that are too large to cache."""
    if max(width_px, height_px) > _MAX_STORED_TILE_PX:
        raise UnsupportedImageError(f"the slide's tiles are over {_MAX_STORED_TILE_PX} px wide")


def get_downsample(width_px: int, base_width_px: int) -> float:
    """Return a level's downsample, as an integer if its rounded `width_px` allows one."""
    ratio = base_width_px / width_px
    return round(ratio) if abs(base_width_px / round(ratio) - width_px) <= 1 else ratio


@contextmanager
def translate_parse_errors(message: str) -> Iterator[None]:
    """Raise CorruptImageError with `message` for parser errors, whose text may quote the file."""
    try:
        yield
    except BadInput, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # pydicom's parse errors have no errno.
            raise
        raise CorruptImageError(message) from None


def _crop_level(
    level: PyramidLevel, bounds: ScanBounds | None
) -> tuple[tuple[int, int], PyramidLevel]:
    """The level's pixel nearest to the corner of `bounds`, and the part of the level within."""
    if bounds is None:
        return (0, 0), PyramidLevel(level.width_px, level.height_px, level.downsample)
    left, top = round(bounds.left / level.downsample), round(bounds.top / level.downsample)
    width_px = min(math.ceil(bounds.width_px / level.downsample), level.width_px - left)
    height_px = min(math.ceil(bounds.height_px / level.downsample), level.height_px - top)
    return (left, top), PyramidLevel(width_px, height_px, level.downsample)


def _list_overlaps(start: int, length: int, tile_px: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each stored tile's index, and the shared part in it and in the region."""
    overlaps = []
    for index in range(start // tile_px, (start + length - 1) // tile_px + 1):
        edge = index * tile_px
        low, high = max(start, edge), min(start + length, edge + tile_px)
        overlaps.append((index, slice(low - edge, high - edge), slice(low - start, high - start)))
    return overlaps
