"""Tissue detection by thresholding a low-resolution pyramid level.

The threshold favours recall: a background tile that passes costs one rejection by the input
checks, whereas tissue that is missed is never scored.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur_scoring.slides.readers.base import SlideReader
from demur_scoring.slides.tiling import (
    ProgressCallback,
    TileBlock,
    TileGrid,
    map_blocks,
    split_into_blocks,
)

# A tile is reduced to 8 × 8 samples. A sample's intensity is the minimum of its channels.
_SAMPLES_PER_SIDE = 8
_MIN_TILE_SIDE_PX = 4
# A tile is tissue if this many samples are this far below the background intensity.
_MIN_TISSUE_SAMPLES, _TISSUE_CONTRAST = 4, 15
# The background estimate is clipped: a slide may show no glass, or be padded with white.
_BACKGROUND_RANGE = (205, 240)
# An unscored tile is reported as pale tissue if this many samples are this far below it.
# Compression artefacts from a neighbouring tile reach only the border samples, which are fewer.
_MIN_PALE_SAMPLES, _PALE_CONTRAST = 16, 5
# Some scanners fill the unscanned area with black.
_MAX_BLACK_INTENSITY = 4
_BLOCK_PX = 1280
_THUMBNAIL_PX = 3072

# Left, top, right and bottom.
type _Box = tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class TissueDetection:
    """A slide's tissue mask, its thumbnail, and estimates of the tissue outside the mask."""

    mask: NDArray[np.bool_]
    """Whether the tile at each row and column contains tissue."""
    thumbnail: Image.Image
    """The whole slide, including the partial tiles at its edges."""
    cell_px: int
    """The side of a tile in `thumbnail`."""
    pale_tile_count: int
    """Tiles outside `mask` that are slightly darker than the background."""
    edge_tissue_tiles: float
    """The tissue area beyond the grid's last row and column, in units of one tile."""


def detect_tissue(
    slide: SlideReader, grid: TileGrid, on_progress: ProgressCallback
) -> TissueDetection:
    """Classify each tile of `grid` as tissue or background. Corrupt data raises ImageError."""
    level_index = max(
        index
        for index, level in enumerate(slide.levels)
        if index <= grid.level_index or grid.stride_px / level.downsample >= _MIN_TILE_SIDE_PX
    )
    stride_px = grid.stride_px / slide.levels[level_index].downsample
    grid_shape = grid.row_count, grid.column_count
    cell_px = max(1, min(_THUMBNAIL_PX // max(grid_shape), math.ceil(2 * stride_px)))
    width, height = _get_size_in_tiles(slide, grid)
    thumbnail = Image.new("RGB", (round(width * cell_px), round(height * cell_px)))
    # Three order statistics of each tile's samples.
    tissue_intensity, pale_intensity, median_intensity = np.empty((3, *grid_shape), np.uint8)

    def process_block(block: TileBlock) -> Image.Image:
        cells = block.rows, block.columns
        row_count, column_count = tissue_intensity[cells].shape
        image, box = _read_box(slide, level_index, _get_block_box(block, stride_px))
        size = column_count * _SAMPLES_PER_SIDE, row_count * _SAMPLES_PER_SIDE
        samples = _compute_intensity(image.resize(size, Image.Resampling.BOX, box))
        samples = samples.reshape(row_count, _SAMPLES_PER_SIDE, column_count, _SAMPLES_PER_SIDE)
        ranked = np.sort(samples.swapaxes(1, 2).reshape(row_count, column_count, -1), kind="stable")
        tissue_intensity[cells] = ranked[..., _MIN_TISSUE_SAMPLES - 1]
        pale_intensity[cells] = ranked[..., _MIN_PALE_SAMPLES - 1]
        median_intensity[cells] = ranked[..., _SAMPLES_PER_SIDE**2 // 2]
        size = column_count * cell_px, row_count * cell_px
        return image.resize(size, Image.Resampling.BOX, box)

    blocks = split_into_blocks(grid, max(1, int(_BLOCK_PX / stride_px)))
    completed_count = 0
    with closing(map_blocks(process_block, blocks)) as block_images:
        for block, image in zip(blocks, block_images, strict=True):
            thumbnail.paste(image, (block.columns.start * cell_px, block.rows.start * cell_px))
            completed_count += tissue_intensity[block.rows, block.columns].size
            on_progress("Finding tissue", completed_count, tissue_intensity.size)
    background = np.clip(np.quantile(median_intensity, 0.95), *_BACKGROUND_RANGE)
    threshold = background - _TISSUE_CONTRAST
    mask = tissue_intensity < threshold
    # Pure white is padding. Real glass may be brighter than _BACKGROUND_RANGE allows.
    background_medians = median_intensity[~mask & (median_intensity < 255)]
    if background_medians.size:
        background = max(background, np.quantile(background_medians, 0.95))
    is_pale = ~mask & (pale_intensity < background - _PALE_CONTRAST)
    edge_area = _measure_edge_tissue(slide, level_index, grid, threshold, thumbnail, cell_px)
    return TissueDetection(mask, thumbnail, cell_px, int(is_pale.sum()), edge_area)


def _compute_intensity(image: Image.Image) -> NDArray[np.uint8]:
    """The minimum over the channels, with black padding mapped to white."""
    red, green, blue = map(np.asarray, image.split())
    intensity: NDArray[np.uint8] = np.minimum(np.minimum(red, green), blue)
    intensity[np.maximum(np.maximum(red, green), blue) <= _MAX_BLACK_INTENSITY] = 255
    return intensity


def _measure_edge_tissue(
    slide: SlideReader,
    level_index: int,
    grid: TileGrid,
    threshold: float,
    thumbnail: Image.Image,
    cell_px: int,
) -> float:
    """Draw the partial tiles into `thumbnail`. Return their area below `threshold`, in tiles."""
    stride_px = grid.stride_px / slide.levels[level_index].downsample
    area = 0.0
    for left, top, right, bottom in _iter_edge_boxes(slide, grid, _BLOCK_PX / stride_px):
        width, height = right - left, bottom - top
        size = math.ceil(width * _SAMPLES_PER_SIDE), math.ceil(height * _SAMPLES_PER_SIDE)
        box_px = left * stride_px, top * stride_px, right * stride_px, bottom * stride_px
        image, box = _read_box(slide, level_index, box_px)
        intensity = _compute_intensity(image.resize(size, Image.Resampling.BOX, box))
        area += float(np.mean(intensity < threshold)) * width * height
        x, y, x_stop, y_stop = (round(edge * cell_px) for edge in (left, top, right, bottom))
        if x < x_stop and y < y_stop:
            size = x_stop - x, y_stop - y
            thumbnail.paste(image.resize(size, Image.Resampling.BOX, box), (x, y))
    return area


def _get_size_in_tiles(slide: SlideReader, grid: TileGrid) -> tuple[float, float]:
    level = slide.levels[grid.level_index]
    return level.width_px / grid.side_px, level.height_px / grid.side_px


def _iter_edge_boxes(slide: SlideReader, grid: TileGrid, max_length: float) -> Iterator[_Box]:
    """Cover the strips beyond the grid with boxes, in units of a tile's side."""
    width, height = _get_size_in_tiles(slide, grid)
    step = max(1, int(max_length))
    if width > grid.column_count:
        for top in range(0, math.ceil(height), step):
            yield grid.column_count, top, width, min(top + step, height)
    if height > grid.row_count:
        for left in range(0, grid.column_count, step):
            yield left, grid.row_count, min(left + step, grid.column_count), height


def _get_block_box(block: TileBlock, stride_px: float) -> _Box:
    left, top = block.columns.start * stride_px, block.rows.start * stride_px
    return left, top, block.columns.stop * stride_px, block.rows.stop * stride_px


def _read_box(slide: SlideReader, level_index: int, box: _Box) -> tuple[Image.Image, _Box]:
    """Return the whole pixels that cover `box`, and `box` relative to them."""
    level = slide.levels[level_index]
    # A level's size is rounded, so a box at the edge may lie partly or wholly beyond it.
    left, top = min(box[0], level.width_px - 1), min(box[1], level.height_px - 1)
    right, bottom = min(box[2], level.width_px), min(box[3], level.height_px)
    x, y = int(left), int(top)
    pixels = slide.read_region(level_index, x, y, math.ceil(right) - x, math.ceil(bottom) - y)
    return Image.fromarray(pixels), (left - x, top - y, right - x, bottom - y)
