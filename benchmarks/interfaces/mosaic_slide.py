"""A synthetic slide with no background: a repeated mosaic of real tiles."""

import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile
from PIL import Image

STORED_TILE_PX = 240
MOSAIC_TILES_PER_SIDE = 32


def write_mosaic_slide(path: Path, data_directory: Path, side_px: int) -> None:
    """Write an SVS pyramid of `side_px` × `side_px` at 0.495 µm/px, with JPEG quality 80."""
    paths = sorted(
        p for p in (data_directory / "kather-2016/tiles").glob("*/*") if p.parent.name != "empty"
    )
    path_grid = np.random.default_rng(0).choice(
        paths, (MOSAIC_TILES_PER_SIDE, MOSAIC_TILES_PER_SIDE)
    )
    mosaic = Image.fromarray(
        np.vstack([np.hstack([Image.open(p) for p in row]) for row in path_grid])
    )
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample in (1, 4, 16):
            writer.write(
                iter_stored_tiles(np.asarray(mosaic.reduce(downsample)), side_px // downsample),
                shape=(side_px // downsample, side_px // downsample, 3),
                dtype=np.uint8,
                tile=(STORED_TILE_PX, STORED_TILE_PX),
                compression="jpeg",
                description="Aperio Image Library\n|AppMag = 20|MPP = 0.495",
                metadata=None,
            )


def iter_stored_tiles(mosaic: np.ndarray, side_px: int) -> Iterator[bytes]:
    @cache
    def encode_tile(top: int, left: int) -> bytes:
        rows, columns = (np.arange(n, n + STORED_TILE_PX) % len(mosaic) for n in (top, left))
        return simplejpeg.encode_jpeg(mosaic[np.ix_(rows, columns)], 80, colorsubsampling="420")

    starts = [start % len(mosaic) for start in range(0, side_px, STORED_TILE_PX)]
    return itertools.starmap(encode_tile, itertools.product(starts, starts))
