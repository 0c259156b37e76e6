"""JPEG and JPEG 2000 streams with encoder faults, or in a container that mislabels them."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.decode import decode_image
from tests.support.images import (
    compute_mean_absolute_error,
    encode_dicom,
    encode_tiff,
    encode_with_pillow,
    make_dicom_dataset,
    make_stained_pixels,
    set_compressed_frame,
)

RGB = make_stained_pixels()
YCBCR = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
JPEG = encode_with_pillow(RGB, "JPEG", quality=95)


def remove_jfif_marker(stream):
    return stream[:2] + stream[20:]


def wrap_in_dicom(stream, photometric, syntax=uid.JPEGBaseline8Bit):
    dataset = make_dicom_dataset(RGB, PhotometricInterpretation=photometric)
    return encode_dicom(set_compressed_frame(dataset, syntax, stream))


def wrap_in_tiff(stream, photometric, compression="jpeg"):
    options = {"shape": RGB.shape, "dtype": "u1", "tile": RGB.shape[:2], "compression": compression}
    file = io.BytesIO(encode_tiff(iter([stream]), photometric="rgb", **options))
    with tifffile.TiffFile(file, mode="r+") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(
            2 if photometric == "RGB" else 6
        )
    return file.getvalue()


def encode_jpeg_2000(samples, has_transform):
    return encode_with_pillow(samples, "JPEG2000", no_jp2=True, mct=int(has_transform))


def clear_spectral_selection(stream):
    offset = stream.index(b"\xff\xda") + 12
    assert stream[offset] == 63
    return stream[:offset] + b"\0" + stream[offset + 1 :]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(0, 2000), st.booleans(), st.booleans())
def test_zero_padding_and_unused_scan_parameters_change_no_pixel(
    seed, padding_bytes, has_bad_scan_header, is_progressive
):
    stream = encode_with_pillow(
        make_stained_pixels(seed, 24, 24), "JPEG", progressive=is_progressive
    )
    expected = decode_image(stream).pixels
    if has_bad_scan_header and not is_progressive:
        stream = clear_spectral_selection(stream)
    padded = stream[:-2] + bytes(padding_bytes) + stream[-2:]
    np.testing.assert_array_equal(decode_image(padded).pixels, expected)


@pytest.mark.parametrize(
    "stream",
    [
        JPEG[:-600] + bytes(5000) + JPEG[-2:],
        JPEG[:-2] + b"\x55" * 64 + JPEG[-2:],
        clear_spectral_selection(JPEG[:1000] + JPEG[1500:]),
    ],
    ids=["zeroed-end", "unused-data", "gap-after-bad-scan-header"],
)
def test_stream_repair_does_not_mask_corruption(stream):
    with pytest.raises(CorruptImageError):
        decode_image(stream)


@pytest.mark.parametrize("wrap", [wrap_in_dicom, wrap_in_tiff])
@pytest.mark.parametrize(
    ("photometric", "stream"),
    [
        ("RGB", JPEG),
        ("RGB", remove_jfif_marker(JPEG)),
        ("RGB", remove_jfif_marker(encode_with_pillow(RGB, "JPEG", subsampling=1))),
        ("YBR_FULL", encode_with_pillow(RGB, "JPEG", keep_rgb=True)),
        ("YBR_FULL", b"\xff\xd8" + encode_with_pillow(RGB, "JPEG", keep_rgb=True)[18:]),
    ],
    ids=["jfif", "420", "422", "adobe-rgb", "component-ids-rgb"],
)
def test_jpeg_stream_overrides_photometric_tag(wrap, photometric, stream):
    expected = Image.open(io.BytesIO(stream))
    np.testing.assert_array_equal(decode_image(wrap(stream, photometric)).pixels, expected)


def test_incomplete_adobe_marker_is_ignored():
    stored = Image.frombytes("YCbCr", (64, 48), RGB.tobytes())
    stream = remove_jfif_marker(encode_with_pillow(stored, "JPEG", quality=98, subsampling=0))
    stream = stream[:2] + b"\xff\xee\0\x0cAdobe\0\0\0\0\0" + stream[2:]
    assert compute_mean_absolute_error(decode_image(wrap_in_dicom(stream, "RGB")).pixels, RGB) < 2


@pytest.mark.parametrize(
    ("photometric", "samples", "has_transform"),
    [("RGB", RGB, True), ("RGB", RGB, False), ("YBR_ICT", RGB, True), ("YBR_FULL", YCBCR, False)],
    ids=range(4),
)
def test_jpeg_2000_is_converted_once(photometric, samples, has_transform):
    stream = encode_jpeg_2000(samples, has_transform)
    pixels = decode_image(wrap_in_dicom(stream, photometric, uid.JPEG2000)).pixels
    assert compute_mean_absolute_error(pixels, RGB) < 1.5


@pytest.mark.parametrize(
    "data",
    [
        wrap_in_dicom(encode_jpeg_2000(YCBCR, False), "YBR_ICT", uid.JPEG2000),
        wrap_in_dicom(encode_jpeg_2000(RGB, False), "YBR_RCT", uid.JPEG2000Lossless),
        wrap_in_dicom(encode_jpeg_2000(RGB, True), "YBR_FULL", uid.JPEG2000),
        wrap_in_tiff(encode_jpeg_2000(RGB, True), "YBR_FULL", "jpeg2000"),
    ],
    ids=range(4),
)
def test_jpeg_2000_with_ambiguous_colours_is_rejected(data):
    with pytest.raises(UnsupportedImageError, match="colours are ambiguous"):
        decode_image(data)


@pytest.mark.parametrize("compression", [33003, 33004, 33005, 34712])
def test_every_tiff_code_for_jpeg_2000_is_read(compression):
    data = encode_tiff(RGB, compression=compression, compressionargs={"reversible": True}, ome=True)
    np.testing.assert_array_equal(decode_image(data).pixels, RGB)


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_signed_values_keep_their_sign_in_an_unsigned_stream(syntax):
    values = np.tile(np.array([-2048, -1, 0, 2047], np.int16), (4, 1))
    if syntax == uid.JPEGLSLossless:
        stream = imagecodecs.jpegls_encode(values.view(np.uint16))
    else:
        unsigned = values.view(np.uint16) & 0xFFF
        stream = imagecodecs.jpeg2k_encode(unsigned, reversible=True, bitspersample=12)
    dataset = set_compressed_frame(make_dicom_dataset(values, "MONOCHROME2", 12), syntax, stream)
    assert decode_image(encode_dicom(dataset)).pixels[0, :, 0].tolist() == [0, 127, 128, 255]


def test_undeclared_frame_is_rejected_but_fragments_are_joined():
    dataset = set_compressed_frame(make_dicom_dataset(RGB), uid.JPEGBaseline8Bit, JPEG)
    dataset.PixelData = encapsulate([JPEG], fragments_per_frame=3, has_bot=False)
    np.testing.assert_array_equal(
        decode_image(encode_dicom(dataset)).pixels, decode_image(JPEG).pixels
    )
    dataset.PixelData = encapsulate([JPEG, JPEG], has_bot=False)
    with pytest.raises(UnsupportedImageError, match="several pages or frames"):
        decode_image(encode_dicom(dataset))


def write_mpo(second_image, type_code=0):
    data = encode_with_pillow(RGB, "MPO", quality=95, save_all=True, append_images=[second_image])
    entry = Image.open(io.BytesIO(data)).mpinfo[0xB002][1]
    fields = entry["Size"], entry["DataOffset"]
    return data.replace(struct.pack("<3I", 0, *fields), struct.pack("<3I", type_code, *fields))


@pytest.mark.parametrize(
    "data",
    [
        write_mpo(Image.fromarray(RGB[::2, ::2])),
        write_mpo(Image.fromarray(RGB[..., 0])),
        write_mpo(Image.fromarray(RGB), 0x010001),
    ],
    ids=["reduced-gain-map", "grey-gain-map", "thumbnail"],
)
def test_mpo_with_auxiliary_images_decodes_to_primary_image(data):
    np.testing.assert_array_equal(decode_image(data).pixels, decode_image(JPEG).pixels)


def test_stereo_pair_is_rejected():
    with pytest.raises(UnsupportedImageError, match="several pages or frames"):
        decode_image(write_mpo(Image.fromarray(RGB[::2, ::2]), 0x020002))


@pytest.mark.parametrize("options", [{}, {"icc_profile": b"profile"}], ids=["plain", "metadata"])
@pytest.mark.parametrize(("unit", "expected_um_px"), [(0, None), (1, 1.27), (2, 0.5)])
def test_jfif_density_is_read_in_its_unit(options, unit, expected_um_px):
    stream = encode_with_pillow(RGB, "JPEG", **options)
    stream = stream[:13] + struct.pack(">BHH", unit, 20_000, 20_000) + stream[18:]
    assert decode_image(stream).spacing_um_px == pytest.approx(expected_um_px)
