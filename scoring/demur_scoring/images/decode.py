"""Format detection and decoding, for the service, the command line, training and calibration."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from demur_core.errors import (
    CorruptImageError,
    ImageError,
    ImageTooLargeError,
    UnsupportedImageError,
)
from demur_core.extras import format_install_hint
from demur_scoring.images.formats import raster
from demur_scoring.images.formats.tiff import read_tiff
from demur_scoring.images.header import (
    DecodingStoppedError,
    HeaderCallback,
    ImageHeader,
    ignore_header,
)
from demur_scoring.images.image import MAX_IMAGE_PIXELS, DecodedImage, check_byte_count


@dataclass(frozen=True)
class _ImageFormat:
    name: str
    signature: re.Pattern[bytes]
    read: Callable[[bytes, HeaderCallback], DecodedImage]


def _read_dicom(data: bytes, on_header: HeaderCallback) -> DecodedImage:
    try:
        from demur_scoring.images.formats.dicom import read_dicom
    except ImportError as error:
        # An ImageError, so that the other images of a batch are unaffected.
        raise UnsupportedImageError(
            f"reading DICOM needs pydicom; {format_install_hint('dicom')}"
        ) from error
    return read_dicom(data, on_header)


# DICOM is first, since its preamble may be a TIFF header.
_FORMATS = (
    _ImageFormat("DICOM", re.compile(rb"(?s).{128}DICM"), _read_dicom),
    _ImageFormat("JPEG", re.compile(rb"\xff\xd8\xff"), raster.read_jpeg),
    _ImageFormat("PNG", re.compile(rb"\x89PNG\r\n\x1a\n"), raster.read_png),
    _ImageFormat("TIFF", re.compile(rb"II[*+]\0|MM\0[*+]"), read_tiff),
    _ImageFormat("WebP", re.compile(rb"(?s)RIFF.{4}WEBP"), raster.read_webp),
    _ImageFormat("BMP", re.compile(rb"(?s)BM.{13}\0\0\0"), raster.read_bmp),
    _ImageFormat(
        "JPEG 2000", re.compile(rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"), raster.read_jpeg_2000
    ),
)


class _HeaderReadError(DecodingStoppedError):
    def __init__(self, header: ImageHeader) -> None:
        self.header = header


def read_header(data: bytes) -> ImageHeader:
    """Return the header of the image file `data`. Raises as `decode_image` does."""

    def stop_decoding(header: ImageHeader) -> None:
        raise _HeaderReadError(header)

    try:
        decode_image(data, stop_decoding)
    except _HeaderReadError as stopped:
        return stopped.header
    raise AssertionError("a reader did not call on_header")


def decode_image(data: bytes, on_header: HeaderCallback = ignore_header) -> DecodedImage:
    """Decode the image file `data`, whose format is detected from its bytes.

    Args:
        data: The file's content.
        on_header: Called once, before any pixels are decoded.

    Raises:
        ImageError: The file is corrupt, unsupported or too large.
        DecodingStoppedError: `on_header` raised it; no pixels were decoded.
    """
    if not data:
        raise CorruptImageError("the image is empty (0 bytes)")
    check_byte_count(len(data))
    for image_format in _FORMATS:
        if image_format.signature.match(data):
            return _read_with_format(image_format, data, on_header)
    names = ", ".join(image_format.name for image_format in _FORMATS)
    raise UnsupportedImageError(f"this is not an image in a supported format ({names})")


def _read_with_format(
    image_format: _ImageFormat, data: bytes, on_header: HeaderCallback
) -> DecodedImage:
    try:
        image = image_format.read(data, on_header)
    except ImageError, DecodingStoppedError, MemoryError:
        raise
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        # Pillow checks its own, much higher limit when it parses the header.
        raise ImageTooLargeError(
            f"the image is over the limit of {MAX_IMAGE_PIXELS:,} pixels"
        ) from None
    except NotImplementedError:
        raise UnsupportedImageError(
            f"this variant of {image_format.name} is not supported"
        ) from None
    except Exception:
        # Codecs raise errors of every type, with messages that may quote patient data.
        raise CorruptImageError(f"the {image_format.name} image is truncated or corrupt") from None
    if not image.pixels.size:
        raise CorruptImageError(f"the {image_format.name} image has no pixels")
    return image
