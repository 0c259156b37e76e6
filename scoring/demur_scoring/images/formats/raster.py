"""Decoding JPEG, PNG, WebP, BMP and JPEG 2000 files.

Pillow reads the metadata. Other libraries decode the pixels only where they are faster with the
same result, or where Pillow loses bits. Each `read_*` function calls `on_header` before decoding,
and raises an ImageError or a codec's error, which `decode_image` translates.
"""

import struct
from collections import defaultdict
from dataclasses import replace
from io import BytesIO
from typing import Any

import imagecodecs
from numpy.typing import NDArray
from PIL import (
    BmpImagePlugin,
    ExifTags,
    Image,
    Jpeg2KImagePlugin,
    JpegImagePlugin,
    MpoImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats.jpeg import (
    check_scan_count,
    decode_jpeg,
    is_dct_8_bit,
    is_turbojpeg_compatible,
)
from demur_scoring.images.formats.jpeg_headers import (
    JPEG_START,
    parse_jpeg_2000_header,
    parse_jpeg_header,
)
from demur_scoring.images.grey_samples import GreySamples
from demur_scoring.images.header import (
    MAX_SMALL_IMAGE_PIXELS,
    HeaderCallback,
    ImageHeader,
    ignore_header,
)
from demur_scoring.images.image import MAX_IMAGE_BYTES, DecodedImage, Pixels, check_pixel_count
from demur_scoring.images.pixel_format import (
    apply_orientation,
    composite_on_white,
    convert_to_8_bits,
    expand_to_rgb,
    require_one_frame,
)
from demur_scoring.images.pixel_spacing import UM_PER_INCH, convert_density_to_spacing

_PNG_SIGNATURE_BYTES, _PNG_HEADER_BYTES = 8, 33
_MAX_PNG_CHUNKS = 100_000
_PNG_END_CHUNK = b"\0\0\0\0IEND\xae\x42\x60\x82"
# By colour type: RGB, and RGB with alpha.
_PNG_CHANNEL_COUNTS = {2: 3, 6: 4}

PngChunks = dict[bytes, list[memoryview]]


def _parse_png_chunks(data: bytes) -> PngChunks:
    """Return the contents of the chunks, by type. A truncated file raises struct.error."""
    chunks: PngChunks = defaultdict(list)
    view, offset = memoryview(data), _PNG_SIGNATURE_BYTES
    for _ in range(_MAX_PNG_CHUNKS):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        chunks[chunk_type].append(view[offset + 8 : offset + 8 + length])
        if chunk_type == b"IEND":
            return chunks
        offset += length + 12
    raise UnsupportedImageError(f"the PNG image has over {_MAX_PNG_CHUNKS:,} chunks")


def _decode_png_samples(data: bytes, chunks: PngChunks) -> NDArray[Any]:
    """Return greyscale or RGB samples in 8 or 16 bits, with alpha last if there is any.

    Inflating dominates the cost, and libdeflate is about twice as fast as zlib.
    """
    (header,) = chunks[b"IHDR"]
    width_px, height_px, bit_depth, colour_type, _, _, is_interlaced = struct.unpack(
        ">II5B", header
    )
    # The fast path below holds the GIL while it copies, which would stall other requests.
    if width_px * height_px > MAX_SMALL_IMAGE_PIXELS:
        return imagecodecs.png_decode(data)
    if (
        bit_depth != 8
        or colour_type not in _PNG_CHANNEL_COUNTS
        or is_interlaced
        or b"tRNS" in chunks
    ):
        return imagecodecs.png_decode(data)
    # No PNG decoder accepts inflated rows, so they are rewrapped as an uncompressed PNG.
    size_bytes = height_px * (1 + _PNG_CHANNEL_COUNTS[colour_type] * width_px)
    rows = imagecodecs.deflate_decode(b"".join(chunks[b"IDAT"]), out=size_bytes)
    stored = imagecodecs.deflate_encode(rows, level=0)
    checksum = imagecodecs.deflate_crc32(stored, imagecodecs.deflate_crc32(b"IDAT"))
    chunk = len(stored).to_bytes(4), b"IDAT", stored, checksum.to_bytes(4)
    return imagecodecs.spng_decode(b"".join([data[:_PNG_HEADER_BYTES], *chunk, _PNG_END_CHUNK]))


# Pillow refuses an ICC profile over 1 MB in a PNG, and scanners write larger ones.
PngImagePlugin.MAX_TEXT_CHUNK = MAX_IMAGE_BYTES

_ORIENTATION_KEYS = frozenset({"exif", "xmp", "Raw profile type exif"})
_MP_ENTRY_TAG = 0xB002
_MAX_AUXILIARY_IMAGES = 8
# The namespaces of Adobe's, Apple's and ISO 21496-1's gain map metadata.
_GAIN_MAP_SIGNATURES = (b"hdr-gain-map", b"HDRGainMap", b"urn:iso:std:iso:ts:21496")


def read_jpeg(data: bytes, on_header: HeaderCallback = ignore_header) -> DecodedImage:
    """Decode a JPEG file, or the primary image of an MPO file."""
    header = parse_jpeg_header(data)
    check_pixel_count(header.width_px, header.height_px)
    check_scan_count(data, header)
    if not header.has_metadata_markers and is_dct_8_bit(header) and is_turbojpeg_compatible(header):
        # Parsing the header again with Pillow is a large part of the time of a small tile.
        width_px, height_px = header.width_px, header.height_px
        x_dpi, y_dpi = header.jfif_dpi or (0, 0)
        spacing_um_px = convert_density_to_spacing(x_dpi, y_dpi, UM_PER_INCH)
        on_header(ImageHeader(width_px, height_px, spacing_um_px, width_px * height_px))
        return DecodedImage(decode_jpeg(data, header), spacing_um_px)
    image = JpegImagePlugin.jpeg_factory(BytesIO(data))
    if isinstance(image, MpoImagePlugin.MpoImageFile):
        _require_one_primary_image(image, data)
    _report_header(image, on_header)
    if is_turbojpeg_compatible(header):
        return _build_decoded_image(image, decode_jpeg(data, header))
    return _build_decoded_image(image, composite_on_white(image))


def _require_one_primary_image(image: MpoImagePlugin.MpoImageFile, data: bytes) -> None:
    """Thumbnails, gain maps and depth maps are ignored; stereo pairs and bursts are refused."""
    require_one_frame(image.n_frames - _MAX_AUXILIARY_IMAGES)
    assert image.mpinfo is not None
    index_offset = data.index(image.info["mp"])
    for entry in image.mpinfo[_MP_ENTRY_TAG][1:]:
        image_type = entry["Attribute"]["MPType"]
        start = index_offset + entry["DataOffset"]
        stream = data[start : start + entry["Size"]]
        if image_type.startswith("Multi-Frame"):
            require_one_frame(2)
        # Editors drop the appended images and keep the index.
        if "Thumbnail" in image_type or not stream.startswith(JPEG_START):
            continue
        header = parse_jpeg_header(stream)
        is_auxiliary = (
            (header.width_px < image.width and header.height_px < image.height)
            or len(header.component_ids) < image.layers
            or any(signature in stream[: header.scan_offset] for signature in _GAIN_MAP_SIGNATURES)
        )
        require_one_frame(1 if is_auxiliary else 2)


def read_png(data: bytes, on_header: HeaderCallback = ignore_header) -> DecodedImage:
    """Decode a PNG file of any bit depth."""
    chunks = _parse_png_chunks(data)
    if len(chunks[b"iCCP"]) > 1:  # Pillow would inflate every one.
        raise CorruptImageError("the PNG image has several ICC profiles")
    image = _check_header(PngImagePlugin.PngImageFile(BytesIO(data)), on_header)
    if b"eXIf" in chunks:
        image.info["exif"] = bytes(chunks[b"eXIf"][0])  # It may follow the pixels.
    samples = _decode_png_samples(data, chunks)
    return _convert_samples(image, samples, 8 * samples.itemsize)


def read_webp(data: bytes, on_header: HeaderCallback = ignore_header) -> DecodedImage:
    """Decode a WebP file that is not animated."""
    image = _check_header(WebPImagePlugin.WebPImageFile(BytesIO(data)), on_header)
    return _build_decoded_image(image, composite_on_white(image))


def read_bmp(data: bytes, on_header: HeaderCallback = ignore_header) -> DecodedImage:
    """Decode a BMP file."""
    image = _check_header(BmpImagePlugin.BmpImageFile(BytesIO(data)), on_header)
    return _build_decoded_image(image, composite_on_white(image))


def read_jpeg_2000(data: bytes, on_header: HeaderCallback = ignore_header) -> DecodedImage:
    """Decode a JP2 file or a JPEG 2000 codestream with unsigned samples of up to 16 bits."""
    image = _check_header(Jpeg2KImagePlugin.Jpeg2KImageFile(BytesIO(data)), on_header)
    header = parse_jpeg_2000_header(data)
    if (header.width_px, header.height_px) != image.size:
        raise CorruptImageError("the JPEG 2000 image's size differs from that of its codestream")
    if header.is_signed or header.bit_depth > 16:
        raise UnsupportedImageError("only JPEG 2000 with unsigned samples of up to 16 bits is read")
    if b"\xff\xd9" not in data[data.rfind(b"\xff\x90") :]:
        raise CorruptImageError("the JPEG 2000 image is truncated")
    if header.bit_depth == 8:
        return _build_decoded_image(image, composite_on_white(image))
    return _convert_samples(image, imagecodecs.jpeg2k_decode(data), header.bit_depth)


def _check_header(image: Image.Image, on_header: HeaderCallback) -> Image.Image:
    require_one_frame(getattr(image, "n_frames", 1))
    _report_header(image, on_header)
    return image


def _report_header(image: Image.Image, on_header: HeaderCallback) -> None:
    width_px, height_px = image.size
    check_pixel_count(width_px, height_px)
    on_header(ImageHeader(width_px, height_px, _get_spacing(image), width_px * height_px))


def _get_spacing(image: Image.Image) -> float | None:
    x_dpi, y_dpi = image.info.get("dpi", (0, 0))
    return convert_density_to_spacing(float(x_dpi), float(y_dpi), UM_PER_INCH)


def _convert_samples(header: Image.Image, samples: NDArray[Any], bit_depth: int) -> DecodedImage:
    image = _build_decoded_image(header, expand_to_rgb(convert_to_8_bits(samples, 2**bit_depth)))
    if bit_depth <= 8:
        return image
    orientation = _get_orientation(header)
    return replace(image, samples=GreySamples(samples, 2**bit_depth - 1, orientation=orientation))


def _get_orientation(header: Image.Image) -> int:
    if _ORIENTATION_KEYS.isdisjoint(header.info):
        return 1
    orientation: int = header.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation


def _build_decoded_image(header: Image.Image, pixels: Pixels) -> DecodedImage:
    pixels = apply_orientation(pixels, _get_orientation(header))
    return DecodedImage(pixels, _get_spacing(header), header.info.get("icc_profile"))
