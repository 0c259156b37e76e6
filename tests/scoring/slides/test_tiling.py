import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from demur_scoring.images.image import DecodedImage
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.slides.readers.base import InMemorySlideReader
from demur_scoring.slides.tiling import build_tile_grid, iter_tiles, map_blocks, split_into_blocks
from tests.support.images import make_stained_pixels

PIXELS = make_stained_pixels(0, 35, 45)
SLIDE = InMemorySlideReader(DecodedImage(PIXELS, 0.5, b"profile"))
PREPROCESSING = Preprocessing(size_px=8, mean=(0, 0, 0), std=(1, 1, 1), spacing_um_px=0.5)
GRID = build_tile_grid(SLIDE, PREPROCESSING, None)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(arrays(bool, (4, 5)), st.integers(1, 6))
def test_iter_tiles_yields_each_selected_tile_once(mask, tiles_per_side):
    expected_cells = np.argwhere(mask).tolist()
    assert [[tile.row, tile.column] for tile in iter_tiles(SLIDE, GRID, mask)] == expected_cells
    blocks = split_into_blocks(GRID, tiles_per_side)
    tiles = [tile for block in blocks for tile in iter_tiles(SLIDE, GRID, mask, block)]
    assert sorted([tile.row, tile.column] for tile in tiles) == expected_cells
    for tile in tiles:
        expected = PIXELS[8 * tile.row :, 8 * tile.column :][:8, :8]
        np.testing.assert_array_equal(tile.image.pixels, expected)
        assert (tile.image.spacing_um_px, tile.image.icc_profile) == (0.5, b"profile")


def test_map_blocks_stops_submitting_after_an_error():
    processed = []

    def process_block(block):
        processed.append(block)
        raise ValueError("corrupt block")

    with pytest.raises(ValueError, match="corrupt block"):
        list(map_blocks(process_block, range(100_000)))
    assert len(processed) < 100_000
