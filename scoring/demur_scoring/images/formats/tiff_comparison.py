"""Checking by content that a TIFF's smaller series or pages are reduced copies of its scan."""

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from tifffile import TiffPage

from demur_scoring.images.formats.tiff_metadata import TiffImage, get_page_size, is_reduced_size
from demur_scoring.images.formats.tiff_pixels import (
    check_sample_format,
    convert_to_rgb,
    decode_segment,
    get_segment_grid,
    get_segment_size,
    resolve_bit_depth,
)
from demur_scoring.images.image import check_pixel_count
from demur_scoring.images.pixel_format import require_one_frame

# Images are compared by the mean colours of a grid of cells. A cell has enough pixels to average
# out the differences between resampling filters and codecs.
_MAX_CELLS_PER_SIDE = 64
_MIN_CELL_PX = 8
# The RMS difference may be this fraction of the scan's standard deviation, plus an offset in
# intensity levels. Between unrelated images it is √2 standard deviations.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.3, 2.0
# A small piece of tissue on glass contributes little to the RMS difference.
_MAX_CELL_DIFFERENCE = 48


def verify_reduced_copies(
    scan: TiffImage, candidates: Iterable[TiffImage], *, use_subifds: bool
) -> None:
    """Raise MultipleFramesError unless each of `candidates` shows the same area as `scan`.

    Each image is decoded at most twice, and `scan` once, a strip or tile at a time. With
    `use_subifds`, its coarsest usable pyramid level is decoded instead.
    """
    reference, reference_means = scan, np.empty((0, 0, 3))
    for candidate in sorted(candidates, key=lambda image: -image.page.imagewidth):
        row_count, column_count = (
            min(max(size_px // _MIN_CELL_PX, 1), _MAX_CELLS_PER_SIDE)
            for size_px in (candidate.page.imagelength, candidate.page.imagewidth)
        )
        shape = row_count, column_count
        if reference_means.shape[:2] != shape:
            reference_means = _compute_cell_means(reference, shape, use_subifds)
        is_copy = _are_similar(reference_means, _compute_cell_means(candidate, shape, use_subifds))
        require_one_frame(1 if is_copy else 2)
        reference = candidate


def _are_similar(scan_means: NDArray[np.float64], candidate_means: NDArray[np.float64]) -> bool:
    is_comparable = np.isfinite(scan_means + candidate_means).all(axis=2)
    if not is_comparable.any():
        return False
    expected = scan_means[is_comparable]
    difference = np.abs(candidate_means[is_comparable] - expected)
    tolerance = _RELATIVE_TOLERANCE * np.sqrt(expected.var(axis=0).mean()) + _ABSOLUTE_TOLERANCE
    rms_difference = np.sqrt(np.mean(difference**2))
    return bool(rms_difference <= tolerance and difference.max() <= _MAX_CELL_DIFFERENCE)


def _compute_cell_means(
    image: TiffImage, shape: tuple[int, int], use_subifds: bool
) -> NDArray[np.float64]:
    """The mean RGB of each cell of a grid of `shape`. NaN where a tile is not stored."""
    page = _select_coarsest_level(image.page, shape) if use_subifds else image.page
    check_sample_format(page)
    segment_width_px, segment_height_px = get_segment_size(page)
    check_pixel_count(segment_width_px, segment_height_px)
    bit_depth = image.bit_depth if page.dtype == image.page.dtype else page.bitspersample
    sums, pixel_counts = np.zeros((*shape, 3)), np.zeros((*shape, 1))
    _, row_count, column_count = get_segment_grid(page)
    for row, column in itertools.product(range(row_count), range(column_count)):
        rows, y_starts, heights = _split_span(row, segment_height_px, page.imagelength, shape[0])
        columns, x_starts, widths = _split_span(column, segment_width_px, page.imagewidth, shape[1])
        cells = np.ix_(rows, columns)
        pixel_counts[cells] += np.outer(heights, widths)[..., None]
        if not page.databytecounts[row * column_count + column]:
            sums[cells] = np.nan
            continue
        samples = decode_segment(page, row, column)
        pixels = convert_to_rgb(page, samples, resolve_bit_depth(page, bit_depth, samples))
        row_sums = np.array([part.sum(0, np.uint32) for part in np.split(pixels, y_starts[1:])])
        sums[cells] += np.add.reduceat(row_sums, x_starts, axis=1, dtype=np.float64)
    return sums / pixel_counts


def _select_coarsest_level(page: TiffPage, shape: tuple[int, int]) -> TiffPage:
    """The smallest complete SubIFD with _MIN_CELL_PX pixels per cell, or else `page`."""
    levels = [
        level
        for level in (subifd.aspage() for subifd in page.pages or ())
        if is_reduced_size(get_page_size(level), get_page_size(page))
        and level.imagelength >= shape[0] * _MIN_CELL_PX
        and level.imagewidth >= shape[1] * _MIN_CELL_PX
        and all(level.databytecounts)
    ]
    return min(levels, key=lambda level: level.imagewidth, default=page)


def _split_span(
    segment_index: int, segment_px: int, page_px: int, cell_count: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
    """Along one axis: the cells that a segment overlaps, their offsets in it and their lengths."""
    start_px = segment_index * segment_px
    centres_px = np.arange(start_px, min(start_px + segment_px, page_px)) + 0.5
    cell_indices = (centres_px * cell_count / page_px).astype(np.intp)
    return np.unique(cell_indices, return_index=True, return_counts=True)
