"""Decoding JPEG and JPEG 2000 streams, and the colour space of those inside TIFF and DICOM.

Converters copy compressed tiles between containers and often mislabel them, so what a stream
states about its colours overrides the container's photometric tag.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import imagecodecs
import simplejpeg
from numpy.typing import NDArray

from demur_core.errors import UnsupportedImageError
from demur_scoring.images.formats.jpeg_headers import (
    JP2_START,
    JPEG_2000_START,
    JPEG_END,
    Jpeg2000Header,
    JpegHeader,
    require_jpeg_end,
)
from demur_scoring.images.image import Pixels

_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
_SYCC_COLOUR_BOX = b"colr\x01\0\0\0\0\0\x12"
_SEQUENTIAL_MARKERS, _PROGRESSIVE_MARKER, _LOSSLESS_MARKER = (0xC0, 0xC1), 0xC2, 0xC3
# Spectral selection 0 to 63, and no successive approximation.
_SEQUENTIAL_SCAN_PARAMETERS = b"\0\x3f\0"
_TURBOJPEG_SAMPLING_FACTORS = {bytes([luma, 0x11, 0x11]) for luma in b"\x11\x21\x12\x22\x41"}
# Each scan of a progressive JPEG is a pass over all its pixels. Encoders write about ten.
_MAX_SCANS = 100


def is_dct_8_bit(header: JpegHeader) -> bool:
    """Whether the stream is ordinary lossy JPEG, rather than lossless or 12-bit."""
    return header.bit_depth == 8 and header.frame_marker != _LOSSLESS_MARKER


def is_turbojpeg_compatible(header: JpegHeader) -> bool:
    """Whether `decode_jpeg` supports the stream's components and their sampling factors."""
    factors = header.sampling_factors
    return factors in _TURBOJPEG_SAMPLING_FACTORS or len(factors) == 1


def check_scan_count(stream: bytes, header: JpegHeader) -> None:
    """Raise UnsupportedImageError for a progressive JPEG that would take too long to decode."""
    is_progressive = header.frame_marker == _PROGRESSIVE_MARKER
    if is_progressive and stream.count(b"\xff\xda", header.scan_offset) > _MAX_SCANS:
        raise UnsupportedImageError(f"the progressive JPEG has over {_MAX_SCANS} scans")


def decode_jpeg(stream: bytes, header: JpegHeader, prefix: bytes = b"") -> Pixels:
    """Decode to RGB, with the marker segments in `prefix` inserted after the start marker.

    Raises ValueError for corrupt data, which Pillow would fill in without an error.
    """
    try:
        return _decode_strictly(stream, prefix)
    except ValueError:
        # A lenient decode would also hide corruption, so a repaired stream must pass strictly.
        for repaired in _iter_repaired_streams(stream, header):
            with suppress(ValueError):
                return _decode_strictly(repaired, prefix)
        raise


def decode_embedded_jpeg(
    stream: bytes, header: JpegHeader, is_tagged_ycbcr: bool, tables: bytes = b""
) -> Pixels:
    """Decode a TIFF segment or DICOM frame that `is_dct_8_bit` to RGB.

    `is_tagged_ycbcr` is what the container states, and `tables` is TIFF's JPEGTables.
    """
    check_scan_count(stream, header)
    is_ycbcr = is_ycbcr_jpeg(header, is_tagged_ycbcr)
    if is_turbojpeg_compatible(header):
        return decode_jpeg(stream, header, _ADOBE_MARKER + bytes([is_ycbcr]) + tables[2:-2])
    require_jpeg_end(stream)
    colour_space = "YCbCr" if is_ycbcr else "RGB"
    pixels: Pixels = imagecodecs.jpeg8_decode(
        stream, tables=tables or None, colorspace=colour_space, outcolorspace="RGB"
    )
    return pixels


def is_ycbcr_jpeg(header: JpegHeader, is_tagged_ycbcr: bool) -> bool:
    """Whether a three-component stream holds YCbCr. Markers have libjpeg's precedence."""
    if header.jfif_dpi is not None:
        return True
    if header.adobe_transform is not None:
        return header.adobe_transform > 0
    if header.component_ids.upper() == b"RGB":
        return False
    # Encoders subsample chroma, never green and blue.
    return is_tagged_ycbcr or len(set(header.sampling_factors)) > 1


def decode_embedded_jpeg_2000(
    stream: bytes, header: Jpeg2000Header, is_tagged_ycbcr: bool
) -> tuple[NDArray[Any], bool]:
    """Return the samples of a TIFF segment or DICOM frame, and whether they are still YCbCr.

    Raises UnsupportedImageError if the tag says YCbCr and the stream says RGB: writers produce that
    from samples of either kind.
    """
    is_ycbcr = is_tagged_ycbcr and header.component_count == 3
    if is_ycbcr and is_ycbcr_jpeg_2000(stream, header):
        is_ycbcr = False  # The codec converts these.
    elif is_ycbcr and (header.has_colour_transform or stream.startswith(JP2_START)):
        raise UnsupportedImageError(
            "the image's colours are ambiguous: its photometric tag says YCbCr, "
            "and its JPEG 2000 stream says RGB"
        )
    require_jpeg_end(stream)
    return imagecodecs.jpeg2k_decode(stream), is_ycbcr


def is_ycbcr_jpeg_2000(stream: bytes, header: Jpeg2000Header) -> bool:
    """Whether the stream itself states that its components are YCbCr."""
    return header.is_subsampled or _SYCC_COLOUR_BOX in stream[: stream.index(JPEG_2000_START)]


def _decode_strictly(stream: bytes, prefix: bytes) -> Pixels:
    pixels: Pixels = simplejpeg.decode_jpeg(
        b"".join([stream[:2], prefix, stream[2:]]) if prefix else stream, strict=True
    )
    return pixels


def _iter_repaired_streams(stream: bytes, header: JpegHeader) -> Iterator[bytes]:
    """Undo two encoder faults that change no pixel: unused scan parameters, and zero padding."""
    scan_start = header.scan_offset + 2 + int.from_bytes(stream[header.scan_offset + 2 :][:2])
    scan_end = stream.find(JPEG_END, scan_start)
    if scan_end < 0:
        return
    headers, scan = stream[:scan_start], stream[scan_start:scan_end]
    if header.frame_marker in _SEQUENTIAL_MARKERS:
        headers = headers[:-3] + _SEQUENTIAL_SCAN_PARAMETERS
    yield headers + scan + JPEG_END
    # Zeros decode as valid data, so all are removed: a scan whose end was zeroed is then short.
    unpadded = scan.rstrip(b"\0")
    if len(unpadded) < len(scan):
        yield headers + unpadded + b"\0" + JPEG_END  # The last data byte may be a zero.
        if not unpadded.endswith(b"\xff"):
            yield headers + unpadded + JPEG_END
