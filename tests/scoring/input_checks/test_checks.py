from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageFilter
from pydantic import ValidationError
from sklearn.datasets import load_sample_image

from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.input_checks.features import compute_image_statistics
from tests.support.images import make_stained_pixels

SIDE_PX = 96
SHAPE = (SIDE_PX, SIDE_PX, 3)
RNG = np.random.default_rng(0)


def list_statistics(pixels):
    *scalars, colour = astuple(compute_image_statistics(pixels))
    return [*scalars, *colour]


def make_tiles(seeds):
    return [make_stained_pixels(seed, SIDE_PX, SIDE_PX) for seed in seeds]


def to_greyscale(pixels):
    return np.asarray(Image.fromarray(pixels).convert("L").convert("RGB"))


TILE = make_stained_pixels(9999, SIDE_PX, SIDE_PX)
INVALID_IMAGES = {
    "white": (np.full(SHAPE, 255), "blank"),
    "black": (np.zeros(SHAPE), "blank"),
    "uniform pink": (np.broadcast_to([220, 120, 180], SHAPE), "blank"),
    "slide background": (RNG.normal((240, 238, 243), 2, SHAPE), "blank"),
    "noise": (RNG.integers(0, 256, SHAPE), "noise"),
    "pink noise": (RNG.normal((180, 110, 170), 15, SHAPE), "noise"),
    "grey": (to_greyscale(TILE), "greyscale"),
    "blurred": (np.asarray(Image.fromarray(TILE).filter(ImageFilter.GaussianBlur(5))), "blurred"),
}


@pytest.fixture(scope="module")
def fitted_checks():
    return InputChecks.fit(make_tiles(range(300)))


@pytest.mark.parametrize("name", INVALID_IMAGES)
def test_fitted_checks_return_expected_reason(fitted_checks, name):
    pixels, reason = INVALID_IMAGES[name]
    assert fitted_checks.get_rejection_reason(pixels.astype(np.uint8)) == reason


@pytest.mark.parametrize("name", sorted(INVALID_IMAGES.keys() - {"blurred"}))
def test_default_checks_return_expected_reason(name):
    pixels, reason = INVALID_IMAGES[name]
    assert InputChecks.create_default().get_rejection_reason(pixels.astype(np.uint8)) == reason


def test_default_checks_reject_heavy_blur():
    image = Image.fromarray(make_stained_pixels(0, 64, 64)).resize(
        (512, 512), Image.Resampling.BICUBIC
    )
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(6)))
    assert InputChecks.create_default().get_rejection_reason(blurred) == "blurred"


def test_false_rejection_rate_is_below_two_percent(fitted_checks):
    valid_tiles = make_tiles(range(1000, 1600))
    assert sum(
        fitted_checks.get_rejection_reason(tile) is not None for tile in valid_tiles
    ) < 0.02 * len(valid_tiles)
    assert not any(map(InputChecks.create_default().get_rejection_reason, valid_tiles))


@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
def test_only_fitted_checks_reject_photograph(fitted_checks, name):
    photograph = np.asarray(Image.fromarray(load_sample_image(name)).resize(SHAPE[:2]))
    assert fitted_checks.get_rejection_reason(photograph) == "unfamiliar"
    assert InputChecks.create_default().get_rejection_reason(photograph) is None


def test_checks_fitted_on_greyscale_reject_colour():
    checks = InputChecks.fit(map(to_greyscale, make_tiles(range(120))))
    assert checks.get_rejection_reason(to_greyscale(TILE)) is None
    assert checks.get_rejection_reason(TILE) == "unfamiliar"
    assert InputChecks.create_default(colour=False).get_rejection_reason(to_greyscale(TILE)) is None


def test_fit_on_few_images_returns_defaults():
    assert InputChecks.fit(make_tiles(range(20))) == InputChecks.create_default()


def test_uniform_image_is_blank_even_if_in_training_set():
    white = np.full(SHAPE, 255, np.uint8)
    assert InputChecks.fit([white] * 100).get_rejection_reason(white) == "blank"


def test_checks_round_trip_through_json(fitted_checks):
    assert InputChecks.model_validate_json(fitted_checks.model_dump_json()) == fitted_checks


@pytest.mark.parametrize(
    ("centre_size", "row_count", "message"), [(8, 8, "8 values, not 9"), (9, 8, "9 × 9 matrix")]
)
def test_detector_of_wrong_shape_is_invalid(centre_size, row_count, message):
    whitening = np.eye(row_count, centre_size).tolist()
    detector = {"centre": [0] * centre_size, "whitening": whitening, "max_distance": 1}
    with pytest.raises(ValidationError, match=message):
        InputChecks(**InputChecks.create_default().model_dump() | {"colour_range": detector})


def test_image_statistics_match_pinned_values():
    pixels = (np.arange(32 * 32 * 3).reshape(32, 32, 3) ** 2 // 997 % 251).astype(np.uint8)
    assert list_statistics(pixels) == pytest.approx(
        [
            71.87,
            38.82,
            0.4249,
            0.1649,
            114.8,
            -0.1816,
            0.7695,
            4.289,
            3.331,
            3.364,
            -0.06013,
            -0.01804,
            -0.4704,
        ],
        rel=1e-3,
    )


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(8, 40).flatmap(lambda side_px: arrays(np.uint8, (side_px, side_px, 3))))
def test_image_statistics_are_finite(pixels):
    assert np.isfinite(list_statistics(pixels)).all()
