"""Non-square inputs, crops and interpolations, against torchvision's and timm's transforms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydantic import ValidationError
from timm.data.transforms_factory import transforms_imagenet_eval
from torchvision.transforms import CenterCrop, Compose, InterpolationMode, Resize

from demur_core.errors import BadInput
from demur_scoring.images.image import DecodedImage
from demur_scoring.images.preprocessing import Preprocessing, Rejection
from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.slides.readers.base import InMemorySlideReader
from demur_scoring.slides.tiling import build_tile_grid, iter_tiles
from tests.support.images import make_stained_pixels

SIDES = st.integers(45, 80)
INTERPOLATIONS = ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]


def make_preprocessing(**fields):
    return Preprocessing(**{"mean": (0, 0, 0), "std": (1, 1, 1)} | fields)


def make_noise(height_px, width_px):
    return np.random.default_rng(0).integers(256, size=(height_px, width_px, 3), dtype=np.uint8)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    shape=st.tuples(SIDES, SIDES),
    crop=st.tuples(st.integers(24, 33), st.integers(24, 33)),
    resize_px=st.integers(33, 60),
    interpolation=st.sampled_from(INTERPOLATIONS),
)
def test_shorter_side_and_crop_equal_torchvision(shape, crop, resize_px, interpolation):
    pixels = make_noise(*shape)
    preprocessing = make_preprocessing(
        size_px=f"{crop[1]}x{crop[0]}", resize_px=resize_px, interpolation=interpolation
    )
    transform = Compose([Resize(resize_px, InterpolationMode(interpolation)), CenterCrop(crop)])
    actual = preprocessing.preprocess(DecodedImage(pixels))
    np.testing.assert_array_equal(actual, transform(Image.fromarray(pixels)))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    shape=st.tuples(st.integers(60, 80), st.integers(60, 80)),
    size=st.sampled_from([(32, 32), (31, 31), (32, 40), (41, 33)]),
    crop_pct=st.sampled_from([0.875, 0.9, 0.95, 1.0]),
    crop_mode=st.sampled_from(["center", "squash"]),
)
def test_pixels_equal_timm(shape, size, crop_pct, crop_mode):
    pixels = make_noise(*shape)
    height_px, width_px = (int(side / crop_pct) for side in size)
    is_centred, is_square = crop_mode == "center", height_px == width_px
    preprocessing = make_preprocessing(
        size_px=size[::-1],
        resize_px=width_px if is_centred and is_square else (width_px, height_px),
        keep_aspect_ratio=is_centred and not is_square,
        interpolation="bicubic",
    )
    transform = transforms_imagenet_eval(
        size, crop_pct, crop_mode, interpolation="bicubic", normalize=False
    )
    expected = transform(Image.fromarray(pixels)).permute(1, 2, 0)
    np.testing.assert_array_equal(preprocessing.preprocess(DecodedImage(pixels)), expected)


@pytest.mark.parametrize(("crop_rounding", "offset"), [("nearest", 2), ("floor", 1)])
def test_crop_rounding_selects_offset_of_odd_margin(crop_rounding, offset):
    pixels = make_noise(35, 35)
    preprocessing = make_preprocessing(size_px=32, resize_px=35, crop_rounding=crop_rounding)
    expected = pixels[offset : offset + 32, offset : offset + 32]
    np.testing.assert_array_equal(preprocessing.preprocess(DecodedImage(pixels)), expected)


@pytest.mark.parametrize(
    ("fields", "shape", "reason"),
    [
        ({"size_px": "64x32"}, (32, 64), None),
        ({"size_px": "64x32"}, (50, 50), None),
        ({"size_px": "64x32"}, (30, 90), "wrong_shape"),
        ({"size_px": 32, "resize_px": 36}, (40, 78), None),
        ({"size_px": 32, "resize_px": 36}, (40, 82), "wrong_shape"),
        ({"size_px": 32, "resize_px": 36}, (150, 150), "wrong_size"),
        ({"size_px": "48x32", "resize_px": 36}, (36, 48), None),
        ({"size_px": "48x32", "resize_px": 36}, (48, 36), "wrong_shape"),
    ],
)
def test_geometry_limits_follow_the_model(fields, shape, reason):
    preprocessing = make_preprocessing(**fields)
    result = preprocessing.preprocess(DecodedImage(make_noise(*shape)))
    if reason:
        assert result == Rejection(reason)
    else:
        assert result.shape == preprocessing.input_format.shape


@pytest.mark.parametrize(
    "fields",
    [
        {"size_px": "40x24"},
        {"size_px": "40x24", "resize_px": 30},
        {"size_px": 32, "resize_px": 40},
        {"size_px": 32, "resize_px": "48x40"},
    ],
)
def test_wider_field_at_model_spacing_is_cropped_without_resampling(fields):
    pixels, preprocessing = make_noise(60, 60), make_preprocessing(**fields, spacing_um_px=0.5)
    expected = CenterCrop(preprocessing.input_format.shape[:2])(Image.fromarray(pixels))
    np.testing.assert_array_equal(preprocessing.preprocess(DecodedImage(pixels, 0.5)), expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size_px": "320*256"}, "WIDTHxHEIGHT"),
        ({"size_px": "320x4"}, "from 8 to 4096"),
        ({"size_px": 224, "resize_px": 200}, "smaller than the crop"),
        ({"size_px": "320x256", "resize_px": "256x320"}, "smaller than the crop"),
        ({"size_px": 224, "mean": (0.5,)}, "one each for grey"),
        ({"size_px": 224, "bit_depth": 12}, "greyscale model"),
    ],
)
def test_invalid_combination_is_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        make_preprocessing(**fields)


def test_default_fields_are_not_stored():
    stored = make_preprocessing(size_px="32x32").model_dump()
    assert list(stored) == ["size_px", "mean", "std", "spacing_um_px", "native_px", "icc"]
    assert stored["size_px"] == 32


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_pixel_checks_sample_both_ends_of_non_square_image(shape):
    checks, pixels = InputChecks.create_default(), np.full((*shape, 3), 240, np.uint8)
    assert checks.get_rejection_reason(pixels) == "blank"
    pixels[-32:, -32:] = make_stained_pixels(0, 32, 32)
    assert checks.get_rejection_reason(pixels) is None
    assert checks.get_rejection_reason(make_noise(*shape)) == "noise"


def test_slide_tiles_of_cropping_model_are_its_crops_and_leave_no_gap():
    pixels = make_noise(96, 96)
    slide = InMemorySlideReader(DecodedImage(pixels, 0.5))
    preprocessing = make_preprocessing(size_px=32, resize_px=40, spacing_um_px=0.5)
    grid = build_tile_grid(slide, preprocessing, None)
    tiles = iter_tiles(slide, grid, np.ones((3, 3), bool))
    inputs = np.reshape([preprocessing.preprocess(tile.image) for tile in tiles], (3, 3, 32, 32, 3))
    np.testing.assert_array_equal(inputs.swapaxes(1, 2).reshape(96, 96, 3), pixels)
    uncropped_tile = DecodedImage(pixels[28:68, 28:68], 0.5)
    np.testing.assert_array_equal(inputs[1, 1], preprocessing.preprocess(uncropped_tile))
    with pytest.raises(BadInput, match=r"square input.*40x32"):
        build_tile_grid(slide, make_preprocessing(size_px="40x32", spacing_um_px=0.5), None)
    with pytest.raises(BadInput, match="resizes images to 48x40"):
        build_tile_grid(slide, preprocessing.model_copy(update={"resize_px": (48, 40)}), None)
