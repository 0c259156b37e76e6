import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms
from torchvision.transforms import Resize

from demur_scoring.images.image import DecodedImage
from demur_scoring.images.preprocessing import Preprocessing, Rejection
from tests.support.images import compute_mean_absolute_error, make_stained_pixels

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def preprocess(pixels, spacing_um_px=None, icc_profile=None, **fields):
    fields = {"size_px": 60, "mean": (0, 0, 0), "std": (1, 1, 1), "spacing_um_px": 0.5} | fields
    return Preprocessing(**fields).preprocess(DecodedImage(pixels, spacing_um_px, icc_profile))


def test_image_of_input_size_is_unchanged():
    pixels = make_stained_pixels(0, 60, 60)
    for spacing_um_px in (None, 0.5, 0.46):
        np.testing.assert_array_equal(preprocess(pixels, spacing_um_px), pixels)


@pytest.mark.parametrize("shape", [(90, 90), (40, 40), (200, 180)])
def test_resize_equals_torchvision(shape):
    pixels = make_stained_pixels(0, *shape)
    np.testing.assert_array_equal(preprocess(pixels), Resize((60, 60))(Image.fromarray(pixels)))


def test_resizing_is_antialiased():
    stripes = np.zeros((180, 180, 3), np.uint8)
    stripes[::2] = 255
    assert preprocess(stripes).std() < 20


@pytest.mark.parametrize(
    ("shape", "spacing_um_px", "reason"),
    [
        ((20, 20), None, "wrong_size"),
        ((300, 300), None, "wrong_size"),
        ((60, 120), None, "wrong_shape"),
        ((60, 60), 0.25, "wrong_scale"),
        ((60, 60), 1.0, "wrong_scale"),
        ((150, 150), 0.5, "wrong_size"),
    ],
)
def test_wrong_geometry_returns_rejection(shape, spacing_um_px, reason):
    assert preprocess(make_stained_pixels(0, *shape), spacing_um_px) == Rejection(reason)


def test_size_limits_are_relative_to_native_px():
    assert preprocess(make_stained_pixels(0, 300, 300), native_px=300).shape == (60, 60, 3)


def test_finer_spacing_is_rescaled_and_wider_field_is_centre_cropped():
    wide = make_stained_pixels(0, 90, 90)
    centre = wide[15:75, 15:75]
    np.testing.assert_array_equal(preprocess(wide, 0.5), centre)
    assert compute_mean_absolute_error(preprocess(wide.repeat(2, 0).repeat(2, 1), 0.25), centre) < 4
    assert (
        compute_mean_absolute_error(preprocess(centre.repeat(5, 0).repeat(5, 1), 0.1), centre) < 4
    )


def test_icc_conversion_follows_model_setting():
    pixels = make_stained_pixels(0, 60, 60)
    # A valid profile with the red and blue primaries swapped.
    swapped = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    np.testing.assert_array_equal(preprocess(pixels, icc_profile=swapped), pixels)
    assert (
        compute_mean_absolute_error(
            preprocess(pixels, icc_profile=swapped, icc="srgb"), pixels[..., ::-1]
        )
        < 1
    )


@pytest.mark.parametrize(
    "profile",
    [b"broken", SRGB[:200], ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()],
    ids=range(3),
)
def test_invalid_icc_profile_is_ignored(profile):
    pixels = make_stained_pixels(0, 60, 60)
    np.testing.assert_array_equal(preprocess(pixels, icc_profile=profile, icc="srgb"), pixels)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.floats(0.6, 1.6), st.none() | st.floats(1e-6, 4))
def test_any_geometry_gives_network_input_or_rejection(side_px, aspect, spacing_um_px):
    result = preprocess(
        np.zeros((side_px, max(1, int(side_px * aspect)), 3), np.uint8), spacing_um_px
    )
    if isinstance(result, Rejection):
        assert result.reason in {"wrong_size", "wrong_shape", "wrong_scale"}
    else:
        assert (result.shape, result.flags.c_contiguous) == ((60, 60, 3), True)
