"""SVS, OME-TIFF and pyramidal TIFF, by stored tile: several times faster than OpenSlide."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, FILETYPE, TiffFile, TiffPage

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats.tiff_comparison import verify_reduced_copies
from demur_scoring.images.formats.tiff_metadata import (
    TiffImage,
    get_page_size,
    is_associated_image_name,
    is_reduced_size,
    select_image,
)
from demur_scoring.images.formats.tiff_pixels import (
    COMPRESSIONS,
    check_sample_format,
    convert_to_rgb,
    decode_segment,
    get_segment_grid,
    resolve_bit_depth,
)
from demur_scoring.images.image import Pixels
from demur_scoring.images.pixel_format import is_reoriented
from demur_scoring.slides.readers.base import MULTIPLE_SCANS_MESSAGE, SlideReader
from demur_scoring.slides.readers.openslide_reader import OpenSlideReader, read_bounds
from demur_scoring.slides.readers.tiled_reader import (
    StoredLevel,
    TiledSlideReader,
    check_tile_size,
    get_downsample,
    translate_parse_errors,
)

# Labels and overview photographs are smaller than this.
_MIN_SECOND_SCAN_PX = 4096
_USUAL_LEVEL_RATIOS = (2, 3, 4)


def open_tiff_slide(path: Path) -> SlideReader | None:
    """Open a tiled TIFF. Return None if it is stored in strips, as a plain image is.

    Raises:
        UnsupportedImageError: The file has several scans, planes or channels, or an Orientation
            tag that flips or rotates it.
        CorruptImageError: The file is truncated or corrupt.
    """
    with translate_parse_errors("the slide is truncated or corrupt"), ExitStack() as stack:
        file = stack.enter_context(TiffFile(path))
        image = select_image(file)
        if not image.page.is_tiled:
            return None
        pages = _list_level_pages(file, image)
        for page in pages:
            _check_tiles(page)
            _check_orientation(page)
        verify_reduced_copies(image, image.copy_candidates, use_subifds=True)
        if any(map(_needs_openslide, pages)) and image.page.offset == file.pages.first.offset:
            return OpenSlideReader(path, image.spacing_um_px)
        undeclared_levels = [
            replace(image, page=page) for page in pages[1:] if not _is_declared_level(page)
        ]
        verify_reduced_copies(image, undeclared_levels, use_subifds=True)
        file.filehandle.set_lock(True)
        levels = [_create_level(page, image) for page in pages]
        # QuPath opens OME-TIFF with Bio-Formats, which has no bounds.
        bounds = None if file.is_ome or levels[0].is_stored.all() else read_bounds(path)
        icc_profile = image.page.iccprofile
        has_deep_grey = image.page.samplesperpixel < 3 and image.bit_depth > 8
        return TiledSlideReader(
            levels, bounds, image.spacing_um_px, icc_profile, stack.pop_all().close, has_deep_grey
        )


def _list_level_pages(file: TiffFile, image: TiffImage) -> list[TiffPage]:
    """The image's page and its reduced levels, finest first."""
    base = image.page
    candidates = [
        page.aspage()
        for index, page in enumerate(file.pages)
        if index not in (image.ome_page_indices or {0})
    ] + [page.aspage() for page in base.pages or ()]
    if base.imagedepth > 1:
        raise UnsupportedImageError(MULTIPLE_SCANS_MESSAGE)
    pages = [base]
    for page in sorted(candidates, key=lambda page: -page.imagewidth):
        if _is_associated_image(page):
            continue
        if not is_reduced_size(get_page_size(page), get_page_size(base)):
            is_large = page.imagewidth >= min(base.imagewidth, _MIN_SECOND_SCAN_PX)
            if is_large and (page.is_tiled or not page.is_reduced):
                raise UnsupportedImageError(MULTIPLE_SCANS_MESSAGE)
        elif page.is_tiled and (
            _is_declared_level(page)
            or get_downsample(page.imagewidth, pages[-1].imagewidth) in _USUAL_LEVEL_RATIOS
        ):
            pages.append(page)
    return pages


def _is_declared_level(page: TiffPage) -> bool:
    """Whether the file marks `page` as a reduced level. Any other page may be a second region."""
    return page.is_reduced or page.is_subifd or page.parent.is_svs


def _is_associated_image(page: TiffPage) -> bool:
    """Aperio names these on the second line of the description, as in `label 387x463`."""
    lines = page.description.splitlines()[:2]
    names = [*lines, *(line.partition(" ")[0] for line in lines)]
    return bool(page.subfiletype & FILETYPE.MACRO) or any(map(is_associated_image_name, names))


def _check_tiles(page: TiffPage) -> None:
    check_tile_size(page.tilewidth, page.tilelength)
    ends = np.add(page.dataoffsets, page.databytecounts)
    if len(ends) < math.prod(page.chunked) or ends.max() > page.parent.filehandle.size:
        raise CorruptImageError("the slide is truncated: some of its tiles are missing")


def _check_orientation(page: TiffPage) -> None:
    """Viewers disagree on the coordinates of such a slide, so annotations could label wrong tiles.

    OpenSlide ignores the tag for JPEG tiles, and mirrors each deflate tile in place.
    """
    orientation = page.tags.valueof("Orientation", 1)
    if is_reoriented(orientation):
        raise UnsupportedImageError(
            f"the slide's TIFF Orientation tag is {orientation:d}, which makes its coordinates "
            "ambiguous; export it with the orientation applied, or set the tag to 1"
        )


def _needs_openslide(page: TiffPage) -> bool:
    """Certificates depend on OpenSlide's rounding when it converts Aperio's YCbCr."""
    is_aperio_ycbcr = page.parent.is_svs and page.compression == COMPRESSION.APERIO_JP2000_YCBC
    return is_aperio_ycbcr or page.compression not in COMPRESSIONS


def _create_level(page: TiffPage, image: TiffImage) -> StoredLevel:
    check_sample_format(page)
    grid_shape = get_segment_grid(page)
    byte_counts = np.reshape(page.databytecounts[: math.prod(grid_shape)], grid_shape)
    is_stored = np.asarray(byte_counts.any(axis=0))
    bit_depth = page.bitspersample
    if bit_depth == image.page.bitspersample > image.bit_depth and is_stored.any():
        # One depth must hold for the whole level, so its first tile decides.
        first_tile = decode_segment(page, *np.argwhere(is_stored)[0].tolist())
        bit_depth = resolve_bit_depth(page, image.bit_depth, first_tile)
    return StoredLevel(
        *get_page_size(page),
        get_downsample(page.imagewidth, image.page.imagewidth),
        page.tilewidth,
        page.tilelength,
        is_stored,
        partial(_decode_tile, page, bit_depth),
    )


def _decode_tile(page: TiffPage, bit_depth: int, row: int, column: int) -> Pixels:
    samples = decode_segment(page, row, column)
    if resolve_bit_depth(page, bit_depth, samples) != bit_depth:
        raise CorruptImageError(
            f"the slide states {bit_depth} significant bits, but has larger samples"
        )
    return convert_to_rgb(page, samples, bit_depth)
