"""Headers of JPEG, JPEG-LS and JPEG 2000 streams, alone or inside TIFF and DICOM.

A codec allocates by its stream's own header, whatever size the container declares.
"""

import struct
from typing import NamedTuple

from demur_core.errors import CorruptImageError, UnsupportedImageError

JPEG_START = b"\xff\xd8\xff"
JPEG_END = b"\xff\xd9"
JPEG_2000_START = b"\xff\x4f\xff\x51"
JP2_START = b"\0\0\0\x0cjP  "
# Start of frame in JPEG's coding processes, and in JPEG-LS.
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN, _FILL = 0xDA, 0xFF
_APP0, _APP1, _APP2, _APP14 = 0xE0, 0xE1, 0xE2, 0xEE
_DPI_PER_JFIF_UNIT = {1: 1.0, 2: 2.54}
_CODING_STYLE, _START_OF_TILE = 0xFF52, 0xFF90
# libjpeg ignores shorter markers, and DICOM converters write them.
_JFIF_BYTES, _ADOBE_BYTES = 16, 14
_MAX_SEGMENTS = 10_000


class JpegHeader(NamedTuple):
    """The marker segments of a JPEG or JPEG-LS stream, up to its first scan."""

    width_px: int
    height_px: int
    bit_depth: int
    frame_marker: int
    component_ids: bytes
    sampling_factors: bytes
    """A byte for each component: 16 × horizontal + vertical."""
    jfif_dpi: tuple[float, float] | None
    """None without a JFIF marker, and zeros if it states no resolution."""
    adobe_transform: int | None
    scan_offset: int
    has_metadata_markers: bool
    """APP1 or APP2, which hold EXIF, XMP, an ICC profile or an index of further images."""


class Jpeg2000Header(NamedTuple):
    """The SIZ and COD marker segments of a JPEG 2000 stream."""

    width_px: int
    height_px: int
    bit_depth: int
    is_signed: bool
    component_count: int
    is_subsampled: bool
    has_colour_transform: bool


def parse_jpeg_header(stream: bytes) -> JpegHeader:
    """Parse a JPEG or JPEG-LS header. A truncated one raises struct.error."""
    offset, frame_offset, has_metadata_markers = 2, 0, False
    jfif_dpi = adobe_transform = None
    for _ in range(_MAX_SEGMENTS):
        prefix, marker, length = struct.unpack_from(">BBH", stream, offset)
        if prefix != _FILL or (marker == _START_OF_SCAN and not frame_offset):
            raise CorruptImageError("the JPEG header is corrupt")
        if marker == _START_OF_SCAN:
            break
        if marker in _FRAME_MARKERS:
            frame_offset = frame_offset or offset
        elif marker in (_APP1, _APP2):
            has_metadata_markers = True
        elif marker == _APP0 and length >= _JFIF_BYTES and stream.startswith(b"JFIF\0", offset + 4):
            unit, x_density, y_density = struct.unpack_from(">BHH", stream, offset + 11)
            scale = _DPI_PER_JFIF_UNIT.get(unit, 0)
            jfif_dpi = x_density * scale, y_density * scale
        elif (
            marker == _APP14 and length >= _ADOBE_BYTES and stream.startswith(b"Adobe", offset + 4)
        ):
            (adobe_transform,) = struct.unpack_from("B", stream, offset + 15)
        offset += 1 if marker == _FILL else 2 + length
    else:
        raise UnsupportedImageError(f"the JPEG header has over {_MAX_SEGMENTS:,} segments")
    bit_depth, height_px, width_px, count = struct.unpack_from(">BHHB", stream, frame_offset + 4)
    components = stream[frame_offset + 10 : frame_offset + 10 + 3 * count]
    return JpegHeader(
        width_px,
        height_px,
        bit_depth,
        stream[frame_offset + 1],
        components[::3],
        components[1::3],
        jfif_dpi,
        adobe_transform,
        offset,
        has_metadata_markers,
    )


def parse_jpeg_2000_header(stream: bytes) -> Jpeg2000Header:
    """Parse the main header of a codestream or JP2 file. A truncated one raises struct.error."""
    start = stream.index(JPEG_2000_START)
    right, bottom, left, top, count = struct.unpack_from(">4I16xH", stream, start + 8)
    components = struct.unpack_from(f"{3 * count}B", stream, start + 42)
    offset = start + 2
    for _ in range(_MAX_SEGMENTS):
        marker, length, transform = struct.unpack_from(">HH4xB", stream, offset)
        if marker == _CODING_STYLE:
            return Jpeg2000Header(
                width_px=right - left,
                height_px=bottom - top,
                bit_depth=(components[0] & 0x7F) + 1,
                is_signed=components[0] > 0x7F,
                component_count=count,
                is_subsampled=max(components[1::3] + components[2::3]) > 1,
                has_colour_transform=transform > 0,
            )
        if marker == _START_OF_TILE:
            break
        offset += 2 + length
    raise CorruptImageError("the JPEG 2000 header is corrupt: it has no COD marker")


def require_jpeg_end(stream: bytes) -> None:
    """Raise CorruptImageError if `stream` has no end marker. libjpeg would fill in grey."""
    if not stream.rstrip(b"\0\xff").endswith(JPEG_END):
        raise CorruptImageError("the image's JPEG data is truncated")
