"""The tile grid of a slide, iteration over its tiles, and its partition into blocks for threads."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur_core.errors import BadInput
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.images.image import DecodedImage
from demur_scoring.images.input_format import format_size
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.slides.readers.base import SlideReader

TILER = "demur-grid-1"
"""Identifies the population of tiles that the grid, tissue detection and the readers produce.

Certificates store it, so any change to the extracted pixels requires a new value.
"""

MAX_TILE_COUNT = 20_000_000
_MAX_TILE_PX = 4096
# Relative. The "20×" of different scanners varies by this much, and resampling would only blur.
_SPACING_TOLERANCE = 0.03
_QUEUED_BLOCKS_PER_THREAD = 8

type ProgressCallback = Callable[[str, int, int], None]
"""Receives the stage, the completed tile count and the total. Raising from it cancels the work."""


@dataclass(frozen=True)
class TileGrid:
    """Non-overlapping square tiles from the top left corner, without partial tiles at the edges."""

    level_index: int
    """The pyramid level that tiles are read from. `side_px` and `spacing_um_px` refer to it."""
    side_px: int
    spacing_um_px: float
    downsample: float
    row_count: int
    column_count: int

    @property
    def stride_px(self) -> float:
        """A tile's side in full-resolution pixels."""
        return self.side_px * self.downsample


@dataclass(frozen=True)
class TileBlock:
    """A rectangular part of a TileGrid."""

    rows: slice
    columns: slice


@dataclass(frozen=True, slots=True)
class Tile:
    """A tile's position in its TileGrid, and its pixels before preprocessing."""

    row: int
    column: int
    image: DecodedImage


def ignore_progress(_stage: str, _completed_count: int, _total_count: int) -> None:
    """The ProgressCallback that reports nothing."""


def build_tile_grid(
    slide: SlideReader, preprocessing: Preprocessing, spacing_um_px: float | None
) -> TileGrid:
    """Return the grid of the model's field of view, on the coarsest level that is fine enough.

    Args:
        slide: The open slide.
        preprocessing: The model's input size and pixel spacing.
        spacing_um_px: Overrides the slide's full-resolution pixel spacing, unless it is None.

    Raises:
        BadInput: The model's input is not square or is deeper than a tile, a spacing is unknown
            or unusable, or the tile count is 0 or over MAX_TILE_COUNT.
    """
    if isinstance(resize_px := preprocessing.resize_px, tuple) and len(set(resize_px)) > 1:
        raise BadInput(
            f"slide tiles are square, and this model resizes images to {format_size(resize_px)} px"
        )
    # Tiles are what the centre crop keeps, so no tissue falls between them.
    preprocessing = preprocessing.without_crop()
    if not isinstance(preprocessing.size_px, int):
        raise BadInput(
            f"slides need a model with a square input, and this one's is "
            f"{format_size(preprocessing.size_px)} px"
        )
    if preprocessing.keeps_depth and slide.has_deep_grey:
        raise BadInput(
            "the slide has over 8 bits of grey, which this model's scores depend on, and slides "
            "are read at 8 bits: export its tiles at their depth and use `demur predict`"
        )
    model_um_px = preprocessing.spacing_um_px
    if model_um_px is None:
        raise BadInput("the model states no µm/px; package or train it with --spacing")
    base_um_px = slide.spacing_um_px if spacing_um_px is None else spacing_um_px
    if base_um_px is None:
        raise BadInput("the slide states no scale; give its µm/px with --spacing")
    if not 1e-3 < base_um_px < 1e3:
        raise BadInput(f"the slide's spacing, {base_um_px:g} µm/px, is not between 0.001 and 1,000")
    eligible_indices = [
        index
        for index, level in enumerate(slide.levels)
        if base_um_px * level.downsample <= model_um_px * (1 + _SPACING_TOLERANCE)
    ]
    level_index = max(eligible_indices, default=0)
    level = slide.levels[level_index]
    level_um_px = base_um_px * level.downsample
    ratio = model_um_px / level_um_px
    side_px = round(preprocessing.size_px * (1 if abs(ratio - 1) <= _SPACING_TOLERANCE else ratio))
    is_valid_side = 0 < side_px <= _MAX_TILE_PX
    if not is_valid_side or preprocessing.get_geometry_rejection(side_px, side_px, level_um_px):
        raise BadInput(
            f"the slide's {base_um_px:.3g} µm/px is too far from the model's {model_um_px:.3g}"
        )
    row_count, column_count = level.height_px // side_px, level.width_px // side_px
    tile_count = row_count * column_count
    if not tile_count:
        raise BadInput(
            f"the slide ({level.width_px} × {level.height_px} px) is smaller than one tile "
            f"({side_px} px)"
        )
    if tile_count > MAX_TILE_COUNT:
        raise BadInput(f"the slide has {tile_count:,} tiles; the limit is {MAX_TILE_COUNT:,}")
    return TileGrid(level_index, side_px, level_um_px, level.downsample, row_count, column_count)


def iter_tiles(
    slide: SlideReader, grid: TileGrid, mask: NDArray[np.bool_], block: TileBlock | None = None
) -> Iterator[Tile]:
    """Yield the selected tiles in row-major order. Adjacent tiles of a row share one read.

    Args:
        slide: The open slide.
        grid: The slide's grid.
        mask: Which tiles to read, of shape (row_count, column_count), such as the tissue mask.
        block: Restricts the iteration to a part of the grid.

    Raises:
        ImageError: The slide's data is corrupt.
    """
    block = block or TileBlock(slice(0, grid.row_count), slice(0, grid.column_count))
    side_px = grid.side_px
    for row in range(block.rows.start, block.rows.stop):
        is_boundary = np.diff(mask[row, block.columns], prepend=False, append=False)
        spans = (np.flatnonzero(is_boundary) + block.columns.start).reshape(-1, 2)
        for start, stop in spans.tolist():
            region = slide.read_region(
                grid.level_index, start * side_px, row * side_px, (stop - start) * side_px, side_px
            )
            for column in range(start, stop):
                left = (column - start) * side_px
                pixels = region[:, left : left + side_px]
                image = DecodedImage(
                    pixels, grid.spacing_um_px, slide.icc_profile, is_slide_tile=True
                )
                yield Tile(row, column, image)


def split_into_blocks(grid: TileGrid, tiles_per_side: int) -> list[TileBlock]:
    """Partition `grid` into square blocks in row-major order. Those at the edges are smaller."""

    def split_axis(count: int) -> list[slice]:
        starts = range(0, count, tiles_per_side)
        return [slice(start, min(start + tiles_per_side, count)) for start in starts]

    slices = itertools.product(split_axis(grid.row_count), split_axis(grid.column_count))
    return list(itertools.starmap(TileBlock, slices))


def map_blocks[Result](
    process_block: Callable[[TileBlock], Result], blocks: Iterable[TileBlock]
) -> Generator[Result]:
    """Yield `process_block` of each block in order, with a thread per CPU.

    An exception, or closing the generator, cancels the blocks that have not started.
    """
    thread_count = get_available_cpu_count()
    buffer_size = _QUEUED_BLOCKS_PER_THREAD * thread_count
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(process_block, blocks, buffersize=buffer_size)
