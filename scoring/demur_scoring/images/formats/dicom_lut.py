"""DICOM's modality, VOI and palette LUTs: stored values to display values (PS3.3 C.7.6.3, C.11)."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats.dicom_metadata import get_functional_group
from demur_scoring.images.grey_samples import GreySamples
from demur_scoring.images.image import Pixels
from demur_scoring.images.pixel_format import convert_to_8_bits, expand_to_rgb

COLOUR_INTERPRETATIONS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")


def apply_display_transform(stored: NDArray[Any], dataset: Dataset) -> Pixels:
    """Return the pixels of `compute_display_values`."""
    return compute_display_values(stored, dataset)[0]


def compute_display_values(
    stored: NDArray[Any], dataset: Dataset
) -> tuple[Pixels, GreySamples | None]:
    """Convert a frame's `stored` values, with YCbCr already converted to RGB.

    Returns:
        The RGB pixels, and the values that they were rounded from.

    Raises:
        ImageError: The photometric interpretation or a LUT of `dataset` is unusable.
    """
    interpretation = dataset.PhotometricInterpretation
    if (
        interpretation in COLOUR_INTERPRETATIONS
        and stored.ndim == 3
        and not dataset.PixelRepresentation
    ):
        level_count = 2**dataset.BitsStored
        samples = GreySamples(stored, level_count - 1) if level_count > 256 else None
        return convert_to_8_bits(stored, level_count), samples
    if interpretation == "PALETTE COLOR" and stored.ndim == 2:
        return _apply_palette(stored, dataset), None
    if interpretation in ("MONOCHROME1", "MONOCHROME2") and stored.ndim == 2:
        is_padding = _get_padding_mask(stored, dataset)
        samples = _apply_greyscale_pipeline(stored, dataset, is_padding)
        grey = _quantize_samples(samples)
        # MONOCHROME1 and INVERSE come together, and mean one inversion.
        is_inverted = (
            interpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
        )
        grey = np.where(is_padding, np.uint8(0), 255 - grey if is_inverted else grey)
        padding_mask = is_padding if "PixelPaddingValue" in dataset else None
        samples = replace(samples, is_inverted=is_inverted, padding_mask=padding_mask)
        return expand_to_rgb(grey), samples
    raise UnsupportedImageError("the DICOM image's photometric interpretation is not supported")


def _apply_palette(stored: NDArray[Any], dataset: Dataset) -> Pixels:
    if not dataset.file_meta.TransferSyntaxUID.is_little_endian:
        # apply_color_lut reads unsegmented tables as little-endian in every transfer syntax.
        for channel in ("Red", "Green", "Blue", "Alpha"):
            if table := dataset.get(keyword := f"{channel}PaletteColorLookupTableData"):
                dataset[keyword].value = np.frombuffer(table, np.uint16).byteswap().tobytes()
    colours = apply_color_lut(stored, dataset)
    entry_count, _, bit_depth = dataset.RedPaletteColorLookupTableDescriptor
    if colours.itemsize == 1 and not 0 < entry_count <= 256:
        raise UnsupportedImageError("a DICOM palette of 8-bit entries may have at most 256 of them")
    # Some writers put 8-bit colours in 16-bit words, in either half.
    return expand_to_rgb(
        convert_to_8_bits(colours, 256 if bit_depth == 8 and colours.max() < 256 else 2**16)
    )


def _get_padding_mask(stored: NDArray[Any], dataset: Dataset) -> NDArray[np.bool_]:
    """The pixels that PixelPaddingValue and its range limit mark as outside the image."""
    value, limit = dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")
    if value is None:
        return np.zeros(stored.shape, np.bool_)
    # The cast corrects a negative value that was written as US.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(stored.dtype))
    is_padding: NDArray[np.bool_] = (low <= stored) & (stored <= high)
    return is_padding


def _apply_greyscale_pipeline(
    stored: NDArray[Any], dataset: Dataset, is_padding: NDArray[np.bool_]
) -> GreySamples:
    rescale = get_functional_group(dataset, "PixelValueTransformationSequence")
    voi = get_functional_group(dataset, "FrameVOILUTSequence")
    values = apply_modality_lut(stored.astype(np.int32), rescale)
    if voi.get("VOILUTSequence"):
        return _apply_voi_lut(values, voi.VOILUTSequence[0], dataset)
    if voi.get("WindowWidth") is not None and voi.get("WindowCenter") is not None:
        return _apply_window(values, voi)
    if dataset.PixelRepresentation or not np.array_equal(values, stored):
        # Physical units have no black and white, so viewers normalise to the image's range.
        image_values = values if is_padding.all() else values[~is_padding]
        return _wrap_intensity((values - image_values.min()) / (np.ptp(image_values) or 1))
    return GreySamples(stored, 2**dataset.BitsStored - 1)


def _apply_voi_lut(values: NDArray[Any], lut: Dataset, dataset: Dataset) -> GreySamples:
    """pydicom's own lookup wraps around in an 8-bit table of more than 256 entries."""
    entry_count, first_value, bit_depth = lut.LUTDescriptor
    table = lut.LUTData
    if isinstance(table, bytes):
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        table = np.frombuffer(table, f"{order}u{len(table) // (entry_count or 2**16)}")
    indices = np.rint(values).astype(np.intp) - first_value
    return GreySamples(np.take(table, indices, mode="clip"), 2**bit_depth - 1, is_lut_output=True)


def _apply_window(values: NDArray[Any], voi: Dataset) -> GreySamples:
    # Of several windows, the first is the default.
    centre, width = (float(np.ravel(value)[0]) for value in (voi.WindowCenter, voi.WindowWidth))
    function = voi.get("VOILUTFunction") or "LINEAR"
    if not width > 0:
        raise CorruptImageError("the DICOM image's window has no width")
    if function == "SIGMOID":
        intensity = 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    elif function == "LINEAR_EXACT":
        intensity = (values - centre) / width + 0.5
    elif function == "LINEAR":
        intensity = (
            (values - (centre - 0.5)) / (width - 1) + 0.5 if width > 1 else values > centre - 0.5
        )
    else:
        raise UnsupportedImageError("the DICOM image's VOI LUT function is not supported")
    return _wrap_intensity(intensity)


def _wrap_intensity(intensity: NDArray[Any]) -> GreySamples:
    """`intensity` is 0 for black and 1 for white, and may exceed that range."""
    return GreySamples(intensity.astype(np.float64, copy=False), 1, is_lut_output=True)


def _quantize_samples(samples: GreySamples) -> NDArray[np.uint8]:
    if samples.values.dtype.kind != "f":
        return convert_to_8_bits(samples.values, samples.max_value + 1)
    grey: NDArray[np.uint8] = np.rint(255 * np.clip(samples.values, 0, 1)).astype(np.uint8)
    return grey
