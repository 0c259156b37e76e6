import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, uid

from demur_core.errors import CorruptImageError, ImageTooLargeError, UnsupportedImageError
from demur_scoring.images.decode import decode_image
from tests.support.images import (
    compress_dataset,
    compute_mean_absolute_error,
    encode_dicom,
    encode_with_pillow,
    make_dicom_dataset,
    make_stained_pixels,
    set_compressed_frame,
)

RGB = make_stained_pixels()
YBR = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
RAMP = np.array([[0, 1000, 2000, 4095]], np.uint16)


def decode_dataset(dataset):
    return decode_image(encode_dicom(dataset)).pixels


def make_sequence(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return [dataset]


def make_lut(table, first_value, bits):
    (dataset,) = items = make_sequence()
    dataset.add_new("LUTDescriptor", "US", [len(table), first_value, bits])
    dataset.add_new("LUTData", "OW", np.asarray(table, "<u2").tobytes())
    return items


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
@pytest.mark.parametrize("samples", [RGB, RGB * np.uint16(257)], ids=["8", "16"])
def test_lossless_compression_preserves_pixels(syntax, samples):
    dataset = make_dicom_dataset(samples)
    compress_dataset(dataset, syntax)
    np.testing.assert_array_equal(decode_dataset(dataset), RGB)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_implicit_vr_and_deflate_preserve_pixels(syntax):
    dataset = make_dicom_dataset(RGB)
    dataset.file_meta.TransferSyntaxUID = syntax
    np.testing.assert_array_equal(decode_dataset(dataset), RGB)


def test_lossless_jpeg_preserves_pixels():
    frame = imagecodecs.jpeg8_encode(RGB, lossless=True, colorspace="RGB", outcolorspace="RGB")
    dataset = set_compressed_frame(make_dicom_dataset(RGB), uid.JPEGLosslessSV1, frame)
    np.testing.assert_array_equal(decode_dataset(dataset), RGB)


def test_planar_configuration_1():
    planes = np.moveaxis(RGB, -1, 0).tobytes()
    dataset = make_dicom_dataset(RGB, PlanarConfiguration=1, PixelData=planes)
    np.testing.assert_array_equal(decode_dataset(dataset), RGB)


def test_jpeg_2000_colour_transform_is_inverted_once():
    frame = encode_with_pillow(RGB, "JPEG2000", no_jp2=True, mct=1)
    dataset = make_dicom_dataset(RGB, PhotometricInterpretation="YBR_RCT")
    np.testing.assert_array_equal(
        decode_dataset(set_compressed_frame(dataset, uid.JPEG2000Lossless, frame)), RGB
    )


@pytest.mark.parametrize("syntax", [None, uid.RLELossless, uid.JPEGLSLossless])
def test_ybr_full_is_converted_once(syntax):
    dataset = make_dicom_dataset(YBR, "YBR_FULL")
    if syntax:
        compress_dataset(dataset, syntax)
    assert compute_mean_absolute_error(decode_dataset(dataset), RGB) < 1.5


def test_ybr_full_422_is_converted_once():
    dataset = make_dicom_dataset(YBR.repeat(2, axis=1), "YBR_FULL_422")
    assert compute_mean_absolute_error(decode_dataset(dataset), RGB.repeat(2, axis=1)) < 1.5


@pytest.mark.parametrize(
    ("photometric", "options"),
    [
        ("YBR_FULL_422", {"subsampling": 1}),
        ("YBR_FULL", {}),
        ("RGB", {}),
        ("RGB", {"keep_rgb": True}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_jpeg_is_converted_once_even_if_mislabelled(photometric, options):
    frame = encode_with_pillow(RGB, "JPEG", quality=95, **options)
    dataset = make_dicom_dataset(RGB, PhotometricInterpretation=photometric)
    pixels = decode_dataset(set_compressed_frame(dataset, uid.JPEGBaseline8Bit, frame))
    np.testing.assert_array_equal(pixels, decode_image(frame).pixels)


@pytest.mark.parametrize("has_marker", [False, True])
@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL"])
def test_jpeg_without_a_jfif_header(photometric, has_marker):
    # With no conversion in the encoder, and the 18 bytes of its JFIF header taken out.
    stored = Image.frombytes("YCbCr", (64, 48), (RGB if photometric == "RGB" else YBR).tobytes())
    jpeg = encode_with_pillow(stored, "JPEG", quality=98, subsampling=0)
    frame = jpeg[:2] + jpeg[20:]
    if has_marker:
        adobe_marker = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([photometric != "RGB"])
        frame = frame[:2] + adobe_marker + frame[2:]
    dataset = set_compressed_frame(
        make_dicom_dataset(RGB, photometric), uid.JPEGBaseline8Bit, frame
    )
    assert compute_mean_absolute_error(decode_dataset(dataset), RGB) < 2.5


@pytest.mark.parametrize(
    ("syntax", "frame"),
    [
        (uid.JPEGBaseline8Bit, encode_with_pillow(RGB, "JPEG")),
        (uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(RGB, lossless=True)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode(RGB)),
        (uid.JPEG2000Lossless, encode_with_pillow(RGB, "JPEG2000", no_jp2=True)),
    ],
    ids=range(4),
)
@pytest.mark.filterwarnings("ignore")
def test_truncated_frame_is_rejected(syntax, frame):
    with pytest.raises(CorruptImageError):
        decode_dataset(
            set_compressed_frame(make_dicom_dataset(RGB), syntax, frame[: len(frame) * 3 // 4])
        )


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_palette_colour(scale):
    indexed = Image.fromarray(RGB).quantize(256)
    palette = np.array(indexed.getpalette(), "<u2").reshape(-1, 3) * scale
    dataset = make_dicom_dataset(np.asarray(indexed), "PALETTE COLOR")
    for name, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        descriptor = [len(table), 0, 8 if scale == 1 else 16]
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", descriptor)
        dataset.add_new(f"{name}PaletteColorLookupTableData", "OW", table.tobytes())
    np.testing.assert_array_equal(decode_dataset(dataset), indexed.convert("RGB"))


WINDOW = {"WindowCenter": 1000.5, "WindowWidth": 5001}
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -1000}


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ({}, [0, 62, 125, 255]),
        ({"PhotometricInterpretation": "MONOCHROME1"}, [255, 193, 130, 0]),
        ({"PresentationLUTShape": "INVERSE"}, [255, 193, 130, 0]),
        (
            {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
            [255, 193, 130, 0],
        ),
        ({"WindowCenter": [1000, 9], "WindowWidth": [2, 9]}, [0, 255, 255, 255]),
        ({"WindowCenter": 1000.5, "WindowWidth": 1}, [0, 0, 255, 255]),
        (RESCALE | WINDOW, [25, 128, 230, 255]),
        (RESCALE | WINDOW | {"VOILUTFunction": "SIGMOID"}, [43, 127, 212, 253]),
        (RESCALE | WINDOW | {"VOILUTFunction": "LINEAR_EXACT"}, [25, 127, 229, 255]),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, [255, 193, 130, 0]),
        ({"VOILUTSequence": make_lut(np.arange(2000) // 10, 500, 8)}, [0, 50, 150, 199]),
        ({"ModalityLUTSequence": make_lut(np.arange(1001), 0, 16)} | WINDOW, [76, 128, 128, 128]),
        (
            {
                "SharedFunctionalGroupsSequence": make_sequence(
                    PixelValueTransformationSequence=make_sequence(**RESCALE),
                    FrameVOILUTSequence=make_sequence(**WINDOW),
                )
            },
            [25, 128, 230, 255],
        ),
    ],
)
def test_greyscale_display_transform(elements, expected):
    pixels = decode_dataset(make_dicom_dataset(RAMP, "MONOCHROME2", 12, **elements))
    np.testing.assert_allclose(pixels[0], np.transpose([expected] * 3), atol=1)


def test_signed_values_without_window_are_normalized():
    pixels = decode_dataset(make_dicom_dataset(np.array([[-100, 0, 400]], np.int16), "MONOCHROME2"))
    assert pixels[0, :, 0].tolist() == [0, 51, 255]


def test_placeholder_spacing_is_ignored():
    assert (
        decode_image(encode_dicom(make_dicom_dataset(RGB, PixelSpacing=[1, 1]))).spacing_um_px
        is None
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("declared_count", [1, 2])
def test_multiple_frames_are_rejected(declared_count):
    with pytest.raises(UnsupportedImageError, match="several pages or frames"):
        decode_dataset(make_dicom_dataset(np.stack([RGB, RGB]), NumberOfFrames=declared_count))


def test_missing_pixel_data_error_omits_patient_name():
    dataset = make_dicom_dataset(RGB)
    del dataset.PixelData
    with pytest.raises(CorruptImageError, match="holds no image") as exc_info:
        decode_dataset(dataset)
    assert "Secret" not in str(exc_info.value)


def test_video_is_unsupported():
    with pytest.raises(UnsupportedImageError, match="variant of DICOM"):
        decode_dataset(set_compressed_frame(make_dicom_dataset(RGB), uid.MPEG2MPML, b"\0\0\1\xb3"))


def test_decompression_bombs_are_rejected_before_decoding():
    with pytest.raises(ImageTooLargeError, match="60,000"):
        decode_dataset(make_dicom_dataset(RGB, Rows=60_000, Columns=60_000))
    deflated = make_dicom_dataset(RGB, EncapsulatedDocument=bytes(70 * 2**20))
    deflated.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    with pytest.raises(ImageTooLargeError, match="MiB"):
        decode_dataset(deflated)
    larger = encode_with_pillow(make_stained_pixels(0, 200, 200), "JPEG")
    with pytest.raises(CorruptImageError, match="size differs"):
        decode_dataset(set_compressed_frame(make_dicom_dataset(RGB), uid.JPEGBaseline8Bit, larger))


def test_missing_extra_is_named_in_error(monkeypatch):
    data = encode_dicom(make_dicom_dataset(RGB))
    monkeypatch.delitem(sys.modules, "demur_scoring.images.formats.dicom", raising=False)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UnsupportedImageError, match=r"extra `dicom`"):
        decode_image(data)


def test_big_endian_palette_is_expanded_to_rgb():
    indexed = Image.fromarray(RGB).quantize(256)
    palette = np.array(indexed.getpalette()).reshape(-1, 3) * 256
    dataset = make_dicom_dataset(np.asarray(indexed), "PALETTE COLOR")
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    for name, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(f"{name}PaletteColorLookupTableData", "OW", table.astype(">u2").tobytes())
    np.testing.assert_array_equal(decode_dataset(dataset), indexed.convert("RGB"))


@pytest.mark.parametrize(("ratio", "steps"), [([2, 1], (2, 1)), ([1, 2], (1, 2)), ([3, 3], (1, 1))])
def test_pixel_aspect_ratio_restores_the_shape(ratio, steps):
    stored = np.asarray(Image.fromarray(RGB).reduce(steps[::-1]))
    assert (
        compute_mean_absolute_error(
            decode_dataset(make_dicom_dataset(stored, PixelAspectRatio=ratio)), RGB
        )
        < 4
    )


def test_pixel_aspect_ratio_cannot_exceed_the_pixel_limit():
    with pytest.raises(ImageTooLargeError):
        decode_dataset(make_dicom_dataset(RGB, PixelAspectRatio=[100_000, 1]))


@pytest.mark.parametrize(
    ("photometric", "expected"),
    [("MONOCHROME2", [0, 0, 0, 51, 255]), ("MONOCHROME1", [0, 0, 255, 204, 0])],
)
def test_padding_is_black_and_does_not_affect_the_range(photometric, expected):
    dataset = make_dicom_dataset(np.array([[-3000, -2500, -100, 0, 400]], np.int16), photometric)
    dataset.add_new("PixelPaddingValue", "SS", -3000)
    dataset.add_new("PixelPaddingRangeLimit", "SS", -2000)
    assert decode_dataset(dataset)[0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ({}, b"root"),
        ({"OpticalPathSequence": make_sequence(OpticalPathIdentifier="1")}, b"root"),
        ({"OpticalPathSequence": make_sequence(ICCProfile=b"path")}, b"path"),
    ],
)
def test_top_level_icc_profile_is_read(elements, expected):
    dataset = make_dicom_dataset(RGB, ICCProfile=b"root", **elements)
    assert decode_image(encode_dicom(dataset)).icc_profile == expected
