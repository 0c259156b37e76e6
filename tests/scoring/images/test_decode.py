import contextlib
import hashlib
import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from demur_core.errors import (
    CorruptImageError,
    ImageError,
    ImageTooLargeError,
    UnsupportedImageError,
)
from demur_scoring.images.decode import decode_image
from demur_scoring.images.image import MAX_IMAGE_BYTES, DecodedImage, compute_image_hash
from tests.support.images import (
    compute_mean_absolute_error,
    encode_dicom,
    encode_tiff,
    encode_with_pillow,
    make_dicom_dataset,
    make_stained_pixels,
)

RGB = make_stained_pixels()
RGB16 = RGB.astype(np.uint16) * 257
GREY = np.ascontiguousarray(RGB[..., 1])
IMAGE = Image.fromarray(RGB)
OPAQUE = np.full((*GREY.shape, 1), 255, np.uint8)
PLANAR = {"photometric": "rgb", "planarconfig": "separate"}

LOSSLESS = {
    "png": encode_with_pillow(RGB),
    "png-alpha": encode_with_pillow(np.dstack([RGB, OPAQUE])),
    "png-16": imagecodecs.png_encode(RGB16),
    "png-16-shifted": imagecodecs.png_encode(RGB.astype(np.uint16) << 8),
    "webp": encode_with_pillow(RGB, "WEBP", lossless=True),
    "bmp": encode_with_pillow(RGB, "BMP"),
    "jp2": encode_with_pillow(RGB, "JPEG2000"),
    "j2k": encode_with_pillow(RGB, "JPEG2000", no_jp2=True),
    "jp2-16": imagecodecs.jpeg2k_encode(RGB16, reversible=True),
    "jp2-12": imagecodecs.jpeg2k_encode(RGB16 >> 4, reversible=True, bitspersample=12),
    "tiff": encode_with_pillow(RGB, "TIFF"),
    "tiff-lzw": encode_with_pillow(RGB, "TIFF", compression="tiff_lzw"),
    "tiff-packbits": encode_with_pillow(RGB, "TIFF", compression="packbits"),
    "tiff-cmyk": encode_with_pillow(IMAGE.convert("CMYK"), "TIFF"),
    "tiff-deflate": encode_tiff(RGB, compression="zlib", predictor=True),
    "tiff-zstd": encode_tiff(RGB, compression="zstd"),
    "tiff-jp2": encode_tiff(RGB, compression="jpeg2000", compressionargs={"reversible": True}),
    "tiff-tiled": encode_tiff(RGB, tile=(32, 32), bigtiff=True),
    "tiff-planar": encode_tiff(np.moveaxis(RGB, -1, 0), **PLANAR),
    "tiff-16": encode_tiff(RGB16, byteorder=">"),
    "tiff-16-planar": encode_tiff(np.moveaxis(RGB16, -1, 0), compression="lzw", **PLANAR),
    "tiff-12-in-16": encode_tiff(RGB16 >> 4, extratags=[(281, "H", 3, (4095,) * 3)]),
    "tiff-padding": encode_tiff(np.dstack([RGB, GREY]), photometric="rgb", extrasamples=[0]),
    "dicom": encode_dicom(make_dicom_dataset(RGB)),
}
LOSSY = {
    "jpeg": encode_with_pillow(RGB, "JPEG", quality=98, subsampling=0),
    "jpeg-progressive": encode_with_pillow(
        RGB, "JPEG", quality=98, subsampling=0, progressive=True
    ),
    "jpeg-rgb": encode_with_pillow(RGB, "JPEG", quality=98, keep_rgb=True),
    "jpeg-cmyk": encode_with_pillow(IMAGE.convert("CMYK"), "JPEG", quality=98),
    "tiff-jpeg-rgb": encode_with_pillow(RGB, "TIFF", compression="jpeg", quality=98),
    "tiff-jpeg-ycbcr": encode_tiff(
        RGB, compression="jpeg", compressionargs={"level": 98}, subsampling=(1, 1)
    ),
    "tiff-ycbcr": encode_with_pillow(IMAGE.convert("YCbCr"), "TIFF"),
}
FILES = LOSSLESS | LOSSY


@pytest.mark.parametrize("encoding", LOSSLESS)
def test_lossless_encodings_give_equal_pixels_and_hash(encoding):
    image = decode_image(LOSSLESS[encoding])
    np.testing.assert_array_equal(image.pixels, RGB, strict=True)
    assert compute_image_hash(image) == compute_image_hash(DecodedImage(RGB))
    assert image.spacing_um_px is None


@pytest.mark.parametrize("encoding", LOSSY)
def test_lossy_encodings_preserve_colours(encoding):
    assert compute_mean_absolute_error(decode_image(LOSSY[encoding]).pixels, RGB) < 2


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpeg_pixels_equal_pillow(subsampling, mode):
    image = IMAGE.crop((0, 0, 37, 45)).convert(mode)
    data = encode_with_pillow(image, "JPEG", subsampling=subsampling)
    np.testing.assert_array_equal(
        decode_image(data).pixels, Image.open(io.BytesIO(data)).convert("RGB")
    )


def test_hash_is_sha256_of_size_and_pixels():
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    expected = hashlib.sha256(b"3x2:" + bytes(range(18))).hexdigest()[:32]
    assert compute_image_hash(DecodedImage(pixels)) == expected


def test_hash_depends_on_pixels_and_shape():
    changed = RGB.copy()
    changed[-1, -1, -1] ^= 1
    assert (
        len({compute_image_hash(DecodedImage(p)) for p in (RGB, changed, RGB.reshape(64, 48, 3))})
        == 3
    )


@pytest.mark.parametrize(
    "encode",
    [
        encode_with_pillow,
        lambda rgba: encode_with_pillow(rgba, "TIFF"),
        lambda rgba: encode_with_pillow(rgba, "WEBP", lossless=True),
        lambda rgba: encode_with_pillow(rgba, "JPEG2000"),
        lambda rgba: imagecodecs.png_encode(rgba.astype(np.uint16) * 257),
        lambda rgba: encode_tiff(rgba.astype(np.uint16) * 257, photometric="rgb", extrasamples=[2]),
        lambda rgba: encode_tiff(
            np.dstack([np.rint(rgba[..., :3] / 255 * rgba[..., 3:]), rgba[..., 3]]).astype("u1"),
            photometric="rgb",
            extrasamples=[1],
        ),
    ],
)
def test_alpha_is_composited_on_white(encode):
    rgba = np.array([[[0, 0, 0, 0], [200, 0, 100, 51], [10, 20, 30, 255]]], np.uint8)
    assert decode_image(encode(rgba)).pixels.tolist() == [
        [[255] * 3, [244, 204, 224], [10, 20, 30]]
    ]


def test_transparent_colour_is_white():
    pixels = np.array([[[0, 0, 0], [1, 2, 3]]], np.uint8)
    assert decode_image(encode_with_pillow(pixels, transparency=(0, 0, 0))).pixels.tolist() == [
        [[255, 255, 255], [1, 2, 3]]
    ]


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "BMP"])
@pytest.mark.parametrize("colour_count", [2, 16, 256])
def test_palette_is_expanded_to_rgb(file_format, colour_count):
    indexed = IMAGE.quantize(colour_count)
    image = decode_image(encode_with_pillow(indexed, file_format))
    np.testing.assert_array_equal(image.pixels, indexed.convert("RGB"))


def test_transparent_palette_entry_is_white():
    indexed = IMAGE.quantize(16)
    expected = np.where(np.asarray(indexed)[..., None] == 3, 255, indexed.convert("RGB"))
    np.testing.assert_array_equal(
        decode_image(encode_with_pillow(indexed, transparency=3)).pixels, expected
    )


@pytest.mark.parametrize(
    "data",
    [
        encode_with_pillow(GREY),
        encode_with_pillow(np.dstack([GREY, OPAQUE])),
        *(encode_with_pillow(GREY * np.uint16(257), name) for name in ("PNG", "TIFF", "JPEG2000")),
        encode_tiff(255 - GREY, photometric="miniswhite"),
    ],
    ids=range(6),
)
def test_greyscale_is_scaled_without_clipping(data):
    np.testing.assert_array_equal(decode_image(data).pixels, np.dstack([GREY] * 3))


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "BMP"])
def test_one_bit_is_black_and_white(file_format):
    image = decode_image(encode_with_pillow(GREY > 100, file_format))
    np.testing.assert_array_equal(image.pixels[..., 0], 255 * (GREY > 100))


def test_png_gamma_changes_no_pixel():
    for data in (LOSSLESS["png"], LOSSLESS["png-16"]):
        marked = data[:33] + make_png_chunk(b"gAMA", struct.pack(">I", 100_000)) + data[33:]
        np.testing.assert_array_equal(decode_image(marked).pixels, RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_orientation_is_applied_once(orientation, file_format):
    plain = decode_image(encode_with_pillow(RGB, file_format)).pil_image
    exif = plain.getexif()
    exif[0x0112] = orientation
    oriented = decode_image(encode_with_pillow(RGB, file_format, exif=exif))
    np.testing.assert_array_equal(oriented.pixels, ImageOps.exif_transpose(plain))


def test_png_orientation_may_follow_the_pixels():
    exif = Image.Exif()
    exif[0x0112] = 3
    data = LOSSLESS["png"]
    data = data[:-12] + make_png_chunk(b"eXIf", exif.tobytes()[6:]) + data[-12:]
    np.testing.assert_array_equal(decode_image(data).pixels, RGB[::-1, ::-1])


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("is_incompressible", [False, True])
def test_large_icc_profile_is_accepted(file_format, is_incompressible):
    profile = np.random.default_rng(0).bytes(9_000_000) if is_incompressible else bytes(9_000_000)
    image = decode_image(encode_with_pillow(RGB, file_format, icc_profile=profile))
    np.testing.assert_array_equal(
        image.pixels, decode_image(encode_with_pillow(RGB, file_format)).pixels
    )
    assert image.icc_profile == profile


@pytest.mark.parametrize(
    "data",
    [
        *(
            encode_with_pillow(RGB, name, dpi=(50_800, 50_800))
            for name in ("PNG", "JPEG", "TIFF", "BMP")
        ),
        encode_tiff(RGB, resolution=(20_000, 20_000), resolutionunit="centimeter"),
        encode_tiff(
            RGB, description="Aperio Image Library|AppMag = 20|MPP = 0.5000", metadata=None
        ),
        encode_tiff(RGB, imagej=True, resolution=(2, 2), metadata={"unit": "um"}),
        encode_tiff(RGB, ome=True, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}),
        encode_dicom(make_dicom_dataset(RGB, PixelSpacing=[0.0005, 0.0005])),
    ],
    ids=range(9),
)
def test_pixel_spacing_is_read(data):
    assert decode_image(data).spacing_um_px == pytest.approx(0.5)


@pytest.mark.parametrize("dpi", [72, 96, 300, 1200])
@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "TIFF", "BMP"])
def test_screen_or_printer_dpi_gives_no_spacing(file_format, dpi):
    assert decode_image(encode_with_pillow(RGB, file_format, dpi=(dpi, dpi))).spacing_um_px is None


def test_non_square_pixels_are_rejected():
    with pytest.raises(UnsupportedImageError, match="not square"):
        decode_image(encode_with_pillow(RGB, dpi=(50_800, 25_400)))


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP", "MPO"])
def test_multiple_frames_are_rejected(file_format):
    data = encode_with_pillow(
        RGB, file_format, save_all=True, append_images=[ImageOps.invert(IMAGE)]
    )
    with pytest.raises(UnsupportedImageError, match="several pages or frames"):
        decode_image(data)


def test_tiff_thumbnail_is_skipped_and_pyramid_is_rejected():
    def encode_pyramid(*steps):
        file = io.BytesIO()
        with tifffile.TiffWriter(file) as writer:
            for step in (1, *steps):
                writer.write(RGB[::step, ::step], subfiletype=int(step > 1), metadata=None)
        return file.getvalue()

    np.testing.assert_array_equal(decode_image(encode_pyramid(4)).pixels, RGB)
    with pytest.raises(UnsupportedImageError, match="demur slide"):
        decode_image(encode_pyramid(2, 4))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<html>hello</html>", "not an image"),
        (b"BMW is no bitmap, whatever its first letters", "not an image"),
        (encode_with_pillow(RGB, "EPS"), "not an image"),
        (encode_tiff(RGB.astype(np.float32), photometric="rgb"), "floating-point"),
        (encode_tiff(RGB, photometric="minisblack", planarconfig="contig"), "3 channels"),
        (encode_tiff(RGB, photometric="cielab"), "not in grey, RGB"),
    ],
    ids=range(6),
)
def test_unsupported_or_ambiguous_file_is_rejected(data, cause):
    with pytest.raises(UnsupportedImageError, match=cause):
        decode_image(data)


def test_empty_file_is_rejected():
    with pytest.raises(CorruptImageError, match="empty"):
        decode_image(b"")


@pytest.mark.filterwarnings("ignore")  # As in production, where warnings are not errors.
@pytest.mark.parametrize("encoding", FILES)
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
def test_truncated_file_is_rejected(encoding, fraction):
    with pytest.raises(CorruptImageError):
        decode_image(FILES[encoding][: int(fraction * len(FILES[encoding]))])


@pytest.mark.parametrize("encoding", ["jpeg", "png", "png-16"])
def test_file_with_missing_bytes_is_rejected(encoding):
    data = FILES[encoding]
    with pytest.raises(CorruptImageError):
        decode_image(data[:1500] + data[2500:])


@pytest.mark.parametrize("encoding", ["png", "png-16"])
def test_png_with_flipped_bit_is_rejected(encoding):
    data = bytearray(FILES[encoding])
    data[len(data) // 2] ^= 1
    with pytest.raises(CorruptImageError):
        decode_image(bytes(data))


def make_png_chunk(chunk_type, content):
    return (
        struct.pack(">I", len(content))
        + chunk_type
        + content
        + zlib.crc32(chunk_type + content).to_bytes(4)
    )


def make_oversized_header(encoding):
    """A small file whose header claims 3.6 billion pixels."""
    data = FILES[encoding]
    if encoding == "png":
        header = struct.pack(">II", 60_000, 60_000) + data[24:29]
        return data[:8] + make_png_chunk(b"IHDR", header) + data[33:]
    if encoding == "tiff":
        with tifffile.TiffFile(file := io.BytesIO(data), mode="r+") as tiff:
            for name in ("ImageWidth", "ImageLength"):
                tiff.pages.first.tags[name].overwrite(60_000)
        return file.getvalue()
    layout, start = {
        "jpeg": (">HH", data.find(b"\xff\xc0") + 5),
        "bmp": ("<II", 18),
        "j2k": (">II", 8),
    }[encoding]
    size = struct.pack(layout, 60_000, 60_000)
    return data[:start] + size + data[start + len(size) :]


@pytest.mark.parametrize("encoding", ["png", "jpeg", "bmp", "j2k", "tiff"])
def test_too_many_pixels_are_rejected_from_the_header(encoding):
    with pytest.raises(ImageTooLargeError, match="limit of 25,000,000"):
        decode_image(make_oversized_header(encoding))


def test_png_with_wrong_inflated_size_is_rejected():
    header, end = FILES["png"][:33], FILES["png"][-12:]
    for size_bytes in (100, 10_000_000):
        with pytest.raises(CorruptImageError):
            decode_image(header + make_png_chunk(b"IDAT", zlib.compress(bytes(size_bytes))) + end)


def test_tiff_with_oversized_jpeg_stream_is_rejected():
    data = FILES["tiff-jpeg-ycbcr"]
    start = data.index(b"\xff\xc0") + 5
    with pytest.raises(CorruptImageError, match="larger than it is declared"):
        decode_image(data[:start] + struct.pack(">HH", 60_000, 60_000) + data[start + 4 :])


def test_segment_scan_chunk_and_strip_counts_are_limited():
    jpeg, progressive, png = FILES["jpeg"], FILES["jpeg-progressive"], FILES["png"]
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    for data, cause in [
        (jpeg[:2] + b"\xff\xfe\0\2" * 20_000 + jpeg[2:], "10,000 segments"),
        (progressive[:-2] + last_scan * 200 + progressive[-2:], "100 scans"),
        (png[:33] + make_png_chunk(b"abCd", b"") * 100_000 + png[33:], "100,000 chunks"),
        (encode_tiff(np.zeros((100_001, 1), np.uint8), rowsperstrip=1), "100,000 strips"),
    ]:
        with pytest.raises(UnsupportedImageError, match=cause):
            decode_image(data)


def test_too_many_bytes_are_rejected():
    with pytest.raises(ImageTooLargeError, match="64 MiB"):
        decode_image(LOSSLESS["png"].ljust(MAX_IMAGE_BYTES + 1))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.sampled_from(sorted(FILES)),
    st.lists(st.tuples(st.integers(0, 600), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_fuzzed_header_gives_rgb_or_image_error(encoding, changes):
    data = bytearray(FILES[encoding])
    for offset, value in changes:
        data[offset] = value
    with contextlib.suppress(ImageError):
        pixels = decode_image(bytes(data)).pixels
        assert (pixels.dtype, pixels.ndim, pixels.shape[2]) == (np.uint8, 3, 3)
