"""From a TIFF page's strips or tiles to RGB pixels, for tiles and slides alike."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffPage

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats import jpeg
from demur_scoring.images.formats.jpeg_headers import (
    parse_jpeg_2000_header,
    parse_jpeg_header,
    require_jpeg_end,
)
from demur_scoring.images.image import Pixels
from demur_scoring.images.pixel_format import composite_on_white, convert_to_8_bits, expand_to_rgb

_COLOUR_CHANNEL_COUNTS: dict[int, int] = {
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_JPEG_2000_COMPRESSIONS = {
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
}
CODESTREAM_COMPRESSIONS = {COMPRESSION.JPEG, *_JPEG_2000_COMPRESSIONS}
# Those whose output is bounded by the strip or tile, or by a header that is checked here.
COMPRESSIONS = CODESTREAM_COMPRESSIONS | {
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.ZSTD,
}
_FULL_RANGE_YCBCR = [0, 255, 128, 255, 128, 255]


class Samples(NamedTuple):
    """Decompressed samples, as height × width × channels."""

    values: NDArray[Any]
    is_ycbcr: bool


def check_sample_format(page: TiffPage) -> None:
    """Raise UnsupportedImageError unless the page's samples are one grey or colour image."""
    if page.sampleformat != SAMPLEFORMAT.UINT or page.bitspersample not in range(1, 17):
        raise UnsupportedImageError(
            "the TIFF image has floating-point, signed or 32-bit samples, whose range is unknown; "
            "save it with 8 or 16 bits a channel"
        )
    if page.photometric not in _COLOUR_CHANNEL_COUNTS:
        raise UnsupportedImageError("the TIFF image is not in grey, RGB, palette, CMYK or YCbCr")
    extra_channel_count = page.samplesperpixel - _COLOUR_CHANNEL_COUNTS[page.photometric]
    may_have_alpha = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK)
    if not 0 <= extra_channel_count <= may_have_alpha:
        raise UnsupportedImageError(
            f"the TIFF image has {page.samplesperpixel} channels that are not one colour image"
        )
    if page.compression not in COMPRESSIONS:
        raise UnsupportedImageError("the TIFF image's compression is not supported")


def get_segment_size(page: TiffPage) -> tuple[int, int]:
    """Return the width and height of the page's tiles or strips."""
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, page.rowsperstrip


def get_segment_grid(page: TiffPage) -> tuple[int, int, int]:
    """Return the counts of planes, rows and columns of the page's tiles or strips."""
    width_px, height_px = get_segment_size(page)
    return page.shaped[0], -(-page.imagelength // height_px), -(-page.imagewidth // width_px)


def decode_segment(page: TiffPage, row: int, column: int) -> Samples:
    """Decode all planes of one tile or strip, without the padding beyond the page's edges.

    Thread-safe if the file's lock is enabled. Corrupt data raises CorruptImageError or a codec's
    error.
    """
    plane_count, row_count, column_count = get_segment_grid(page)
    width_px, height_px = get_segment_size(page)
    height_px = min(height_px, page.imagelength - row * height_px)
    width_px = min(width_px, page.imagewidth - column * width_px)
    file, planes = page.parent.filehandle, []
    for plane_index in range(plane_count):
        index = (plane_index * row_count + row) * column_count + column
        with file.lock:
            file.seek(page.dataoffsets[index])
            stream = file.read(page.databytecounts[index])
        values, is_ycbcr = _decompress(page, stream, index)
        planes.append(np.atleast_3d(values)[:height_px, :width_px])
    values = planes[0] if plane_count == 1 else np.concatenate(planes, axis=2)
    if values.shape != (height_px, width_px, page.samplesperpixel):
        raise CorruptImageError("a strip or tile of the TIFF image is smaller than it is declared")
    return Samples(values, is_ycbcr)


def resolve_bit_depth(page: TiffPage, stated_bit_depth: int, samples: Samples) -> int:
    """Return `stated_bit_depth`, or BitsPerSample if a sample exceeds it."""
    is_exceeded = (
        stated_bit_depth < page.bitspersample and samples.values.max() >= 2**stated_bit_depth
    )
    return int(page.bitspersample) if is_exceeded else stated_bit_depth


def convert_to_rgb(page: TiffPage, samples: Samples, bit_depth: int) -> Pixels:
    """Apply the page's photometric interpretation to samples of `bit_depth` significant bits."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        return _get_palette(page)[samples.values[..., 0].astype(np.uint16)]
    values = convert_to_8_bits(samples.values, 2**bit_depth)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return expand_to_rgb(255 - values)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return _convert_from_mode("CMYK", values)
    if samples.is_ycbcr:
        _require_full_range_ycbcr(page)
        return _convert_from_mode("YCbCr", values)
    if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
        colour, alpha = values[..., :-1], values[..., -1:]
        return expand_to_rgb(np.minimum(colour, alpha) + (255 - alpha))
    if page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,):
        if page.photometric != PHOTOMETRIC.RGB:
            raise UnsupportedImageError(
                "the TIFF image has 2 channels that are not one colour image"
            )
        values = values[..., :-1]
    return expand_to_rgb(values)


def _decompress(page: TiffPage, stream: bytes, index: int) -> tuple[NDArray[Any], bool]:
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    is_interleaved = page.shaped[0] == 1
    if page.compression in _JPEG_2000_COMPRESSIONS:
        header_2000 = parse_jpeg_2000_header(stream)
        _check_stream_size(page, *header_2000[:2], header_2000.component_count)
        # Bio-Formats writes RGB under the code that means YCbCr in Aperio's files.
        is_ycbcr |= page.compression == COMPRESSION.APERIO_JP2000_YCBC and page.is_svs
        values, is_still_ycbcr = jpeg.decode_embedded_jpeg_2000(stream, header_2000, is_ycbcr)
        return values, is_still_ycbcr if is_interleaved else is_ycbcr
    if page.compression == COMPRESSION.JPEG:
        header = parse_jpeg_header(stream)
        _check_stream_size(page, *header[:2], len(header.component_ids))
        if len(header.component_ids) == 3 and jpeg.is_dct_8_bit(header):
            tables = page.jpegtables or b""
            return jpeg.decode_embedded_jpeg(stream, header, is_ycbcr, tables), False
        require_jpeg_end(stream)
        jpeg.check_scan_count(stream, header)
        is_ycbcr &= not is_interleaved  # The codec converts interleaved samples.
    segment, _, _ = page.decode(stream, index, jpegtables=page.jpegtables)
    return np.asarray(segment)[0], is_ycbcr


def _check_stream_size(page: TiffPage, width_px: int, height_px: int, sample_count: int) -> None:
    segment_width_px, segment_height_px = get_segment_size(page)
    max_sample_count = segment_width_px * segment_height_px * page.samplesperpixel
    if width_px * height_px * sample_count > max_sample_count:
        raise CorruptImageError("a strip or tile of the TIFF image is larger than it is declared")


def _get_palette(page: TiffPage) -> Pixels:
    colours = np.asarray(page.colormap).T
    # The standard requires 16 bits, but some writers store 8.
    return convert_to_8_bits(colours, 2**16 if colours.max() > 255 else 256)


def _require_full_range_ycbcr(page: TiffPage) -> None:
    fractions = page.tags.valueof("ReferenceBlackWhite")
    is_full_range = not fractions or np.allclose(
        np.divide(fractions[::2], fractions[1::2]), _FULL_RANGE_YCBCR
    )
    weights = page.tags.valueof("YCbCrCoefficients", (299, 1000))
    if not is_full_range or not np.isclose(weights[0] / weights[1], 0.299, atol=1e-3):
        raise UnsupportedImageError("the TIFF image is in a video form of YCbCr; save it as RGB")


def _convert_from_mode(mode: str, values: NDArray[np.uint8]) -> Pixels:
    return composite_on_white(
        Image.frombytes(mode, (values.shape[1], values.shape[0]), values.tobytes())
    )
