"""Scoring the tiles of a slide, with the Scorer that scores single images."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import polars as pl
from numpy.typing import NDArray

from demur_scoring.images.image import DecodedImage, compute_image_hash
from demur_scoring.scorer import Scorer
from demur_scoring.slides.readers.base import SlideReader
from demur_scoring.slides.tiling import (
    ProgressCallback,
    TileBlock,
    TileGrid,
    iter_tiles,
    map_blocks,
    split_into_blocks,
)

# Stored tiles on a block's border are decoded twice, so blocks are large. They are read row by row.
_BLOCK_PX = 7200
_MIN_BLOCKS_PER_SIDE = 4
_SCHEMA = pl.Schema(
    {
        "row": pl.Int64(),
        "column": pl.Int64(),
        "y_pred": pl.Int64(),
        "confidence": pl.Float64(),
        "reason": pl.String(),
        "ood_distance": pl.Float64(),
        "image_hash": pl.String(),
    }
)


def score_tiles(
    slide: SlideReader,
    grid: TileGrid,
    mask: NDArray[np.bool_],
    scorer: Scorer,
    on_progress: ProgressCallback,
    *,
    compute_hashes: bool = False,
) -> pl.DataFrame:
    """Score the tiles of `grid` that `mask` selects, with a thread per CPU.

    Returns:
        A row per tile, in row-major order: `row`, `column`, `y_pred`, `confidence`, `reason`,
        `ood_distance`, `image_hash` (empty unless `compute_hashes`), and `x`, `y`, `width` and
        `height` in full-resolution pixels.

    Raises:
        ImageError: The slide's data is corrupt.
    """

    def score_block(block: TileBlock) -> pl.DataFrame:
        hashes: list[str] = []

        def iter_images() -> Iterator[DecodedImage]:
            for tile in iter_tiles(slide, grid, mask, block):
                hashes.append(compute_image_hash(tile.image) if compute_hashes else "")
                yield tile.image

        scores = scorer.score_decoded_images(iter_images())
        rows, columns = np.nonzero(mask[block.rows, block.columns])
        values_by_column = {
            "row": rows + block.rows.start,
            "column": columns + block.columns.start,
            "y_pred": [score.y_pred for score in scores],
            "confidence": [score.confidence for score in scores],
            "reason": [score.reason for score in scores],
            "ood_distance": [score.ood_distance for score in scores],
            "image_hash": hashes,
        }
        return pl.DataFrame(values_by_column, _SCHEMA)

    tiles_per_side = min(_BLOCK_PX // grid.side_px, max(mask.shape) // _MIN_BLOCKS_PER_SIDE)
    blocks = [
        block
        for block in split_into_blocks(grid, max(tiles_per_side, 1))
        if mask[block.rows, block.columns].any()
    ]
    frames, completed_count, total_count = [_SCHEMA.to_frame()], 0, int(mask.sum())
    on_progress("Scoring", completed_count, total_count)
    with closing(map_blocks(score_block, blocks)) as block_frames:
        for frame in block_frames:
            frames.append(frame)
            completed_count += frame.height
            on_progress("Scoring", completed_count, total_count)
    return _add_coordinates(pl.concat(frames).sort("row", "column"), grid)


def _add_coordinates(tiles: pl.DataFrame, grid: TileGrid) -> pl.DataFrame:
    def convert_to_px(index: pl.Expr) -> pl.Expr:
        return (index * grid.stride_px).round().cast(pl.Int64)

    row, column = pl.col("row"), pl.col("column")
    return tiles.with_columns(
        x=convert_to_px(column),
        y=convert_to_px(row),
        width=convert_to_px(column + 1) - convert_to_px(column),
        height=convert_to_px(row + 1) - convert_to_px(row),
    )
