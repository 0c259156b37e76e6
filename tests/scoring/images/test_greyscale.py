"""Greyscale images of over 8 bits, from their files to the input of a greyscale model."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import ExifTags, Image, ImageOps
from pydicom import uid
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from demur_core.errors import BadInput
from demur_scoring.images.decode import decode_image
from demur_scoring.images.image import compute_image_hash
from demur_scoring.images.preprocessing import Preprocessing, Rejection
from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.slides.readers.factory import open_slide
from demur_scoring.slides.tiling import build_tile_grid
from tests.support.images import (
    compress_dataset,
    encode_dicom,
    encode_tiff,
    encode_with_pillow,
    make_dicom_dataset,
)
from tests.support.radiographs import make_radiograph, resize_intensity

SAMPLES = make_radiograph()
# A tenth of a 12-bit level.
TOLERANCE = 0.1 / 4095


def make_preprocessing(**fields):
    return Preprocessing(**{"size_px": "32x40", "mean": (0.5,), "std": (0.25,)} | fields)


def assert_input_equals(content, expected_intensity, **fields):
    actual = make_preprocessing(**fields).preprocess(decode_image(content))
    expected = resize_intensity(expected_intensity, 40, 32).permute(1, 2, 0).expand(actual.shape)
    np.testing.assert_allclose(actual / 255, expected, atol=TOLERANCE)


def encode_grey_dicom(samples=SAMPLES, photometric="MONOCHROME2", syntax=None, **elements):
    dataset = make_dicom_dataset(samples, photometric, 12, **elements)
    return encode_dicom(compress_dataset(dataset, syntax) if syntax else dataset)


MAX_SAMPLE_VALUE = [("MaxSampleValue", "H", 1, 4095)]
STATED_DEPTH_FILES = {
    "tiff": encode_tiff(SAMPLES, extratags=MAX_SAMPLE_VALUE),
    "tiff-miniswhite": encode_tiff(
        4095 - SAMPLES, photometric="miniswhite", extratags=MAX_SAMPLE_VALUE
    ),
    "jpeg-2000": imagecodecs.jpeg2k_encode(SAMPLES, reversible=True, bitspersample=12),
    "dicom": encode_grey_dicom(),
    "dicom-monochrome1": encode_grey_dicom(4095 - SAMPLES, "MONOCHROME1"),
    "dicom-rle": encode_grey_dicom(syntax=uid.RLELossless),
}
UNKNOWN_DEPTH_FILES = {
    "png": encode_with_pillow(SAMPLES),
    "png-rgb": imagecodecs.png_encode(np.dstack([SAMPLES] * 3)),
    "png-opaque": imagecodecs.png_encode(np.dstack([SAMPLES, np.full_like(SAMPLES, 65535)])),
    "tiff-16": encode_tiff(SAMPLES, byteorder=">", compression="zlib"),
    "dicom-16": encode_dicom(make_dicom_dataset(SAMPLES, "MONOCHROME2")),
}
FILES = STATED_DEPTH_FILES | UNKNOWN_DEPTH_FILES


@pytest.mark.parametrize("name", FILES)
def test_every_encoding_gives_the_float_pipeline_input_and_one_hash(name):
    assert_input_equals(FILES[name], SAMPLES / 4095, bit_depth=12)
    assert_input_equals(FILES[name], SAMPLES / (4095 if name in STATED_DEPTH_FILES else 65535))
    hashes = {compute_image_hash(decode_image(FILES[key]), True) for key in (name, "png")}
    assert len(hashes) == 1


def test_three_channel_greyscale_model_keeps_the_depth():
    fields = {"mean": (0.5,) * 3, "std": (0.25,) * 3, "greyscale": True}
    assert_input_equals(FILES["dicom"], SAMPLES / 4095, **fields)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_dicom_window_equals_pydicom(function, photometric):
    window = {"WindowCenter": 2100, "WindowWidth": 1500, "VOILUTFunction": function}
    dataset = make_dicom_dataset(SAMPLES, photometric, 12, **window)
    intensity = apply_voi_lut(SAMPLES, dataset) / 4095
    expected = 1 - intensity if photometric == "MONOCHROME1" else intensity
    assert_input_equals(encode_dicom(dataset), expected)


def test_dicom_rescale_and_voi_lut_equal_pydicom():
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [4096, 100, 16])
    lut.add_new("LUTData", "OW", (np.linspace(0, 1, 4096) ** 2 * 65535).astype("<u2").tobytes())
    elements = {"RescaleSlope": 1, "RescaleIntercept": 100, "VOILUTSequence": [lut]}
    dataset = make_dicom_dataset(SAMPLES, "MONOCHROME2", 12, **elements)
    values = apply_voi_lut(apply_modality_lut(SAMPLES, dataset).astype(int), dataset)
    assert_input_equals(encode_dicom(dataset), values / 65535, bit_depth=12)


def test_dicom_padding_is_black_in_monochrome1():
    stored = SAMPLES.copy()
    stored[:10] = 0
    content = encode_grey_dicom(stored, "MONOCHROME1", PixelPaddingValue=0)
    assert_input_equals(content, np.where(stored == 0, 0, 1 - stored / 4095))


def test_dicom_pixel_aspect_ratio_is_applied():
    content = encode_grey_dicom(SAMPLES[::2].copy(), PixelAspectRatio=[2, 1])
    assert_input_equals(content, resize_intensity(SAMPLES[::2] / 4095, 90, 70)[0].numpy())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_equals_pillow(orientation):
    image = Image.fromarray(SAMPLES)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image)) / 4095
    tiff = encode_tiff(SAMPLES, extratags=[("Orientation", "H", 1, orientation)])
    for content in (encode_with_pillow(image, exif=image.getexif()), tiff):
        assert_input_equals(content, expected, bit_depth=12)


def test_min_max_scales_each_image_before_resizing():
    expected = (SAMPLES - SAMPLES.min()) / np.ptp(SAMPLES)
    assert_input_equals(FILES["png"], expected, intensity="min-max")


def test_sample_beyond_bit_depth_is_rejected():
    image = decode_image(encode_with_pillow(make_radiograph(bit_depth=14)))
    assert make_preprocessing(bit_depth=12).preprocess(image) == Rejection("wrong_depth")


def test_widened_8_bit_image_has_the_input_and_hash_of_the_original():
    grey = make_radiograph(bit_depth=8)
    images = [decode_image(encode_with_pillow(s)) for s in (grey.astype(np.uint8), grey * 257)]
    expected = Image.fromarray(grey.astype(np.uint8)).resize((32, 40), Image.Resampling.BILINEAR)
    for image in images:
        np.testing.assert_array_equal(make_preprocessing().preprocess(image)[..., 0], expected)
        assert compute_image_hash(image, keeps_depth=True) == compute_image_hash(images[0])


def test_low_bits_change_the_hash_only_at_full_depth():
    first, second = (decode_image(encode_with_pillow(s)) for s in (SAMPLES, SAMPLES ^ 1))
    assert compute_image_hash(first) == compute_image_hash(second)
    assert compute_image_hash(first, True) != compute_image_hash(second, True)


@pytest.mark.parametrize(
    ("geometry", "reason"),
    [
        ((4280, 3520, 100), None),
        ((1760, 4280, 139), None),
        ((224, 224, None), None),
        ((100, 100, None), "wrong_size"),
        ((900, 3000, 139), "wrong_shape"),
    ],
)
def test_radiographs_of_any_usual_geometry_are_accepted(geometry, reason):
    preprocessing = make_preprocessing(size_px=224, native_px=2500)
    assert preprocessing.get_geometry_rejection(*geometry) == reason


@pytest.mark.parametrize(("bit_depth", "std"), [(16, 0.25), (10, 0.002)])
def test_pixel_checks_follow_the_range_that_the_model_expects(bit_depth, std):
    preprocessing = make_preprocessing(std=(std,))
    checks = InputChecks.create_for_preprocessing(preprocessing)
    noise = np.random.default_rng(0).integers(2**bit_depth, size=(40, 32), dtype=np.uint16)
    cases = [(make_radiograph(bit_depth=bit_depth), None), (noise, "noise"), (noise % 2, "blank")]
    for samples, reason in cases:
        pixels = preprocessing.preprocess(decode_image(encode_with_pillow(samples)))
        assert checks.get_rejection_reason(pixels) == reason


@pytest.mark.parametrize("name", ["png", "dicom", "dicom-16"])
def test_display_image_uses_the_significant_bits(name):
    np.testing.assert_array_equal(
        decode_image(FILES[name]).to_display_image(), np.dstack([SAMPLES >> 4] * 3)
    )


@pytest.mark.parametrize("options", [{}, {"tile": (32, 32)}])
def test_greyscale_model_refuses_deep_slide(tmp_path, options):
    path = tmp_path / "slide.tif"
    path.write_bytes(encode_tiff(make_radiograph(bit_depth=16), **options))
    slide = open_slide(path)
    with pytest.raises(BadInput, match="over 8 bits"):
        build_tile_grid(slide, make_preprocessing(size_px=32, spacing_um_px=0.5), 0.5)
    slide.close()
