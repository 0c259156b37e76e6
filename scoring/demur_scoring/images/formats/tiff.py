"""Decoding TIFF with tifffile. Pillow misreads or rejects 16-bit colour in several layouts."""

import logging
import math
from io import BytesIO

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPage

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats.tiff_comparison import verify_reduced_copies
from demur_scoring.images.formats.tiff_metadata import TiffImage, select_image
from demur_scoring.images.formats.tiff_pixels import (
    CODESTREAM_COMPRESSIONS,
    Samples,
    check_sample_format,
    convert_to_rgb,
    decode_segment,
    get_segment_grid,
    resolve_bit_depth,
)
from demur_scoring.images.grey_samples import GreySamples
from demur_scoring.images.header import HeaderCallback, ImageHeader, ignore_header
from demur_scoring.images.image import DecodedImage, check_pixel_count
from demur_scoring.images.pixel_format import apply_orientation, require_one_frame

# tifffile's log messages quote tag values, which may identify a patient.
logging.getLogger("tifffile").disabled = True

_MAX_SEGMENTS = 100_000
# RGB is greyscale if its channels are equal.
_GREY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)


def read_tiff(data: bytes, on_header: HeaderCallback = ignore_header) -> DecodedImage:
    """Decode the only image of a TIFF file. Raises an ImageError or tifffile's errors."""
    with TiffFile(BytesIO(data)) as file:
        image = select_image(file)
        page = image.page
        pages = [page, *(candidate.page for candidate in image.copy_candidates)]
        pixel_count = sum(map(_count_stored_pixels, pages))
        _require_one_image(file, image)
        check_sample_format(page)
        for series_page in pages:
            _require_complete_segments(series_page, data)
        on_header(ImageHeader(page.imagewidth, page.imagelength, image.spacing_um_px, pixel_count))
        # Only `pages` have passed the limits, and not their SubIFDs.
        verify_reduced_copies(image, image.copy_candidates, use_subifds=False)
        samples = _decode_page(page)
        bit_depth = resolve_bit_depth(page, image.bit_depth, samples)
        orientation = page.tags.valueof("Orientation", 1)
        pixels = apply_orientation(convert_to_rgb(page, samples, bit_depth), orientation)
        grey_samples = None
        if bit_depth > 8 and page.photometric in _GREY_PHOTOMETRICS and not samples.is_ycbcr:
            is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
            grey_samples = GreySamples(
                samples.values, 2**bit_depth - 1, is_inverted=is_inverted, orientation=orientation
            )
        return DecodedImage(pixels, image.spacing_um_px, page.iccprofile, grey_samples)


def _count_stored_pixels(page: TiffPage) -> int:
    """The larger of the page's and one tile's pixel count, each checked against the limit."""
    check_pixel_count(page.imagewidth, page.imagelength)
    check_pixel_count(page.tilewidth, page.tilelength)
    return max(page.imagewidth * page.imagelength, page.tilewidth * page.tilelength)


def _require_one_image(file: TiffFile, image: TiffImage) -> None:
    """Raise MultipleFramesError for any other page, except for one thumbnail."""
    base = image.page
    require_one_frame(max(base.imagedepth, base.tiledepth))
    if base.is_imagej:
        require_one_frame(int((file.imagej_metadata or {}).get("images", 1)))
    if base.is_reduced and base.subifds:
        require_one_frame(2)
    other_pages = (
        page.aspage()
        for index, page in enumerate(file.pages)
        if index not in (image.ome_page_indices or {0})
    )
    for count, page in enumerate(other_pages, start=1):
        is_thumbnail = page.is_reduced and page.imagewidth < base.imagewidth
        require_one_frame(count if is_thumbnail else 2)


def _require_complete_segments(page: TiffPage, data: bytes) -> None:
    """tifffile would fill a missing strip or tile with black."""
    count = math.prod(page.chunked)
    if max(count, len(page.dataoffsets)) > _MAX_SEGMENTS:
        raise UnsupportedImageError(f"the TIFF image has over {_MAX_SEGMENTS:,} strips or tiles")
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=True))
    if len(segments) < count or not all(
        start and 0 < size <= len(data) - start for start, size in segments
    ):
        raise CorruptImageError("the TIFF image is truncated: part of its pixels is missing")
    if sum(page.databytecounts) > max(len(data), 2 * page.nbytes):
        raise CorruptImageError("the TIFF image's strips or tiles overlap")


def _decode_page(page: TiffPage) -> Samples:
    if page.compression not in CODESTREAM_COMPRESSIONS:
        # The five axes are separate planes, depth, height, width and interleaved samples.
        values = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(values, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        return Samples(values, page.photometric == PHOTOMETRIC.YCBCR)
    _, row_count, column_count = get_segment_grid(page)
    rows = [
        [decode_segment(page, row, column) for column in range(column_count)]
        for row in range(row_count)
    ]
    (is_ycbcr,) = {segment.is_ycbcr for row in rows for segment in row}
    values = np.vstack([np.hstack([segment.values for segment in row]) for row in rows])
    return Samples(values, is_ycbcr)
