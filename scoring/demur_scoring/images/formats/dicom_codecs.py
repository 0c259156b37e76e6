"""Decoding one DICOM frame, of a tile or of a slide.

The codec of each transfer syntax is fixed, since two JPEG decoders may differ in a pixel, and a
score must not depend on what else is installed.
"""

from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import convert_color_space
from pydicom.pixels.utils import as_pixel_options

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats import jpeg
from demur_scoring.images.formats.jpeg_headers import (
    JP2_START,
    JPEG_2000_START,
    JPEG_START,
    parse_jpeg_2000_header,
    parse_jpeg_header,
    require_jpeg_end,
)

_JPEG_2000_SYNTAXES = frozenset(uid.JPEG2000TransferSyntaxes) - {
    uid.JPEG2000MC,
    uid.JPEG2000MCLossless,
}
CODESTREAM_SYNTAXES = _JPEG_2000_SYNTAXES.union(
    uid.JPEGTransferSyntaxes, uid.JPEGLSTransferSyntaxes
)
_SYNTAXES = CODESTREAM_SYNTAXES.union(uid.UncompressedTransferSyntaxes, [uid.RLELossless])


def check_pixel_format(dataset: Dataset) -> None:
    """Raise UnsupportedImageError for a transfer syntax or bit depth that is not decoded."""
    if dataset.file_meta.TransferSyntaxUID not in _SYNTAXES:
        raise UnsupportedImageError("the transfer syntax of this variant of DICOM is not supported")
    if dataset.BitsAllocated > 16:
        raise UnsupportedImageError("DICOM with more than 16 bits a sample is not supported")


def is_frame_start(fragment: bytes) -> bool:
    """Whether an encapsulated fragment begins a JPEG, JPEG-LS or JPEG 2000 stream."""
    return fragment.startswith((JPEG_START, JPEG_2000_START, JP2_START))


def get_pydicom_plugin(dataset: Dataset) -> str:
    """Return the pydicom plugin for RLE, or an empty name for uncompressed data."""
    return "pydicom" if dataset.file_meta.TransferSyntaxUID == uid.RLELossless else ""


def decode_frame(frame: bytes, dataset: Dataset) -> NDArray[Any]:
    """Return the stored values of a frame that `dataset` describes, with YCbCr converted to RGB.

    Raises an ImageError if the frame contradicts `dataset`, and a codec's error if it is corrupt.
    """
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in _JPEG_2000_SYNTAXES:
        return _decode_jpeg_2000(frame, dataset)
    if syntax in CODESTREAM_SYNTAXES:
        return _decode_jpeg(frame, dataset)
    options = as_pixel_options(dataset, number_of_frames=1, pixel_keyword="PixelData")
    options.pop("extended_offsets", None)
    buffer = encapsulate([frame]) if syntax.is_encapsulated else frame
    plugin = get_pydicom_plugin(dataset)
    return get_decoder(syntax).as_array(buffer, decoding_plugin=plugin, **options)[0]


def _decode_jpeg(frame: bytes, dataset: Dataset) -> NDArray[Any]:
    header = parse_jpeg_header(frame)
    _check_frame_shape(dataset, header.width_px, header.height_px, len(header.component_ids))
    require_jpeg_end(frame)
    is_colour = dataset.SamplesPerPixel == 3
    is_tagged_ycbcr = dataset.PhotometricInterpretation.startswith("YBR")
    if dataset.file_meta.TransferSyntaxUID in uid.JPEGLSTransferSyntaxes:
        samples, bit_depth = imagecodecs.jpegls_decode(frame), header.bit_depth
    elif jpeg.is_dct_8_bit(header):
        pixels = jpeg.decode_embedded_jpeg(frame, header, is_tagged_ycbcr)
        return _convert_to_stored_values(pixels if is_colour else pixels[..., 0], dataset, 8, False)
    else:
        # Naming one colour space on both sides returns the samples as encoded.
        space = "RGB" if is_colour else "GRAYSCALE"
        samples = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
        bit_depth = dataset.BitsStored
    # Lossless encoders write an Adobe marker for whatever samples they are given.
    header = header._replace(adobe_transform=header.adobe_transform or None)
    is_ycbcr = is_colour and jpeg.is_ycbcr_jpeg(header, is_tagged_ycbcr)
    return _convert_to_stored_values(samples, dataset, bit_depth, is_ycbcr)


def _decode_jpeg_2000(frame: bytes, dataset: Dataset) -> NDArray[Any]:
    header = parse_jpeg_2000_header(frame)
    _check_frame_shape(dataset, header.width_px, header.height_px, header.component_count)
    interpretation = dataset.PhotometricInterpretation
    is_converted_by_codec = header.has_colour_transform or jpeg.is_ycbcr_jpeg_2000(frame, header)
    if interpretation in ("YBR_ICT", "YBR_RCT") and not is_converted_by_codec:
        raise UnsupportedImageError(
            f"the DICOM image's colours are ambiguous: its PhotometricInterpretation is "
            f"{interpretation}, but its JPEG 2000 stream has no colour transform"
        )
    is_tagged_ycbcr = interpretation in ("YBR_FULL", "YBR_FULL_422")
    samples, is_ycbcr = jpeg.decode_embedded_jpeg_2000(frame, header, is_tagged_ycbcr)
    return _convert_to_stored_values(samples, dataset, header.bit_depth, is_ycbcr)


def _check_frame_shape(dataset: Dataset, width_px: int, height_px: int, sample_count: int) -> None:
    expected_shape = dataset.Columns, dataset.Rows, dataset.SamplesPerPixel
    if (width_px, height_px, sample_count) != expected_shape:
        raise CorruptImageError("the DICOM image's size differs from that of its compressed frame")


def _convert_to_stored_values(
    samples: NDArray[Any], dataset: Dataset, bit_depth: int, is_ycbcr: bool
) -> NDArray[Any]:
    """Streams need not record signedness, so it is taken from PixelRepresentation."""
    if bit_depth > dataset.BitsAllocated:
        raise CorruptImageError(
            "the DICOM image's compressed frame has more bits than BitsAllocated"
        )
    dtype = np.dtype(f"{'i' if dataset.PixelRepresentation else 'u'}{dataset.BitsAllocated // 8}")
    values = samples.astype(dtype, copy=False)
    if unused_bits := 8 * dtype.itemsize - bit_depth:
        values = (values << unused_bits) >> unused_bits
    return convert_color_space(values, "YBR_FULL", "RGB") if is_ycbcr else values
