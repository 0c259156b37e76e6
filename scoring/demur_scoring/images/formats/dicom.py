"""Decoding single-frame DICOM."""

import logging
import math
import warnings
import zlib
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, filereader, uid
from pydicom.encaps import generate_fragments, parse_basic_offsets
from pydicom.pixels.decoders.base import get_decoder

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats.dicom_codecs import (
    CODESTREAM_SYNTAXES,
    check_pixel_format,
    decode_frame,
    get_pydicom_plugin,
    is_frame_start,
)
from demur_scoring.images.formats.dicom_lut import compute_display_values
from demur_scoring.images.formats.dicom_metadata import (
    get_dicom_spacing,
    get_display_size,
    get_icc_profile,
)
from demur_scoring.images.header import HeaderCallback, ImageHeader, ignore_header
from demur_scoring.images.image import (
    MAX_IMAGE_BYTES,
    DecodedImage,
    check_byte_count,
    check_pixel_count,
)
from demur_scoring.images.pixel_format import require_one_frame

# pydicom's warnings quote the element's value, which may identify a patient.
warnings.filterwarnings("ignore", module="pydicom")
logging.getLogger("pydicom").setLevel(logging.CRITICAL)


def read_dicom(data: bytes, on_header: HeaderCallback = ignore_header) -> DecodedImage:
    """Decode a DICOM file as a viewer displays it. Raises an ImageError or pydicom's errors."""
    check_inflated_size(data)
    dataset = pydicom.dcmread(BytesIO(data))
    if "PixelData" not in dataset:
        if "FloatPixelData" in dataset or "DoubleFloatPixelData" in dataset:
            raise UnsupportedImageError("DICOM with floating-point pixels is not supported")
        raise CorruptImageError(
            "the DICOM file holds no image: it is truncated, or of another kind"
        )
    require_one_frame(int(dataset.get("NumberOfFrames") or 1))
    check_pixel_count(dataset.Columns, dataset.Rows)
    check_pixel_count(*(display_size := get_display_size(dataset)))
    check_pixel_format(dataset)
    spacing_um_px = get_dicom_spacing(dataset)
    pixel_count = max(dataset.Columns * dataset.Rows, math.prod(display_size))
    on_header(ImageHeader(*display_size, spacing_um_px, pixel_count))
    pixels, samples = compute_display_values(_decode_only_frame(dataset), dataset)
    # The only frame of a small whole-slide image is padded beyond its total pixel matrix.
    matrix = np.s_[: dataset.get("TotalPixelMatrixRows"), : dataset.get("TotalPixelMatrixColumns")]
    pixels = pixels[matrix]
    if samples:
        padding_mask = None if samples.padding_mask is None else samples.padding_mask[matrix]
        samples = replace(samples, values=samples.values[matrix], padding_mask=padding_mask)
    if display_size != (pixels.shape[1], pixels.shape[0]):
        pixels = np.asarray(Image.fromarray(pixels).resize(display_size, Image.Resampling.BILINEAR))
    return DecodedImage(pixels, spacing_um_px, get_icc_profile(dataset), samples)


def check_inflated_size(data: bytes) -> None:
    """Raise ImageTooLargeError if a deflated file inflates beyond MAX_IMAGE_BYTES.

    pydicom inflates the whole data set, with no limit.
    """
    file = BytesIO(data)
    filereader.read_preamble(file, force=False)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        check_byte_count(len(inflater.decompress(file.read(), MAX_IMAGE_BYTES + 1)))


def _decode_only_frame(dataset: Dataset) -> NDArray[Any]:
    """A file may hold more frames than NumberOfFrames declares."""
    if dataset.file_meta.TransferSyntaxUID in CODESTREAM_SYNTAXES:
        buffer = BytesIO(dataset.PixelData)
        parse_basic_offsets(buffer)
        fragments = list(generate_fragments(buffer))
        require_one_frame(1 + sum(map(is_frame_start, fragments[1:])))
        return decode_frame(b"".join(fragments), dataset)
    values, properties = get_decoder(dataset.file_meta.TransferSyntaxUID).as_array(
        dataset, decoding_plugin=get_pydicom_plugin(dataset)
    )
    require_one_frame(int(properties["number_of_frames"]))
    return values
