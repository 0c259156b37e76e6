import pytest
from PIL import ExifTags, Image

from demur_scoring.images.decode import decode_image, read_header
from tests.support.images import (
    encode_dicom,
    encode_tiff,
    encode_with_pillow,
    make_dicom_dataset,
    make_stained_pixels,
)

PIXELS = make_stained_pixels()
DPI = (50_800, 50_800)


def encode_rotated_jpeg():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_with_pillow(Image.fromarray(PIXELS), "JPEG", exif=exif, dpi=DPI)


FILES = {
    **{
        name: encode_with_pillow(Image.fromarray(PIXELS), name, dpi=DPI)
        for name in ("PNG", "JPEG", "BMP", "WEBP", "JPEG2000", "TIFF")
    },
    "rotated JPEG": encode_rotated_jpeg(),
    "tiled TIFF": encode_tiff(PIXELS, tile=(128, 128)),
    "DICOM": encode_dicom(make_dicom_dataset(PIXELS, PixelSpacing=[0.0005, 0.0005])),
    "padded DICOM": encode_dicom(
        make_dicom_dataset(PIXELS, TotalPixelMatrixRows=40, TotalPixelMatrixColumns=50)
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_header_has_the_geometry_of_the_decoded_image(name):
    """Otherwise serving would reject, by its header, an image that calibration scored."""
    header, image = read_header(FILES[name]), decode_image(FILES[name])
    assert sorted([header.width_px, header.height_px]) == sorted(image.pixels.shape[:2])
    assert header.spacing_um_px == image.spacing_um_px
    assert header.stored_pixel_count == (128 * 128 if name == "tiled TIFF" else 48 * 64)
