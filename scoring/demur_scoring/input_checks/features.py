"""Contrast, chroma, focus and colour statistics of an image, cheap enough for every request."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from demur_scoring.images.input_format import InputPixels

COLOUR_FEATURE_COUNT = 9
_SAMPLED_LINE_COUNT = 16
_COARSE_DISTANCE_PX = 8
# RGB to the opponent colour channels: luminance, red-green and blue-yellow.
_RGB_TO_OPPONENT = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [-0.5, -0.5, 1]], dtype=np.float32)
# The variance that rounding to integer levels adds to any image.
_QUANTIZATION_VARIANCE = 1 / 12


@dataclass(frozen=True, slots=True)
class ImageStatistics:
    """Stored input checks are limits on these values, so their definitions must never change.

    Attributes:
        contrast: The standard deviation of the luminance, on a scale of 0 to 255.
        chroma: The root mean square distance from grey, on the same scale.
        roughness: The curvature of the luminance at 1 px, relative to that at 8 px. It is 1 for
            white noise.
        focus: The same ratio at 2 px, with sensor noise subtracted. It is about 0.15 for a sharp
            image and 0.004 for a heavily blurred one.
        colour: The means, log standard deviations and correlations of the three opponent channels.
            In a stained image, unlike in others, hue is correlated with optical density.
    """

    contrast: float
    chroma: float
    roughness: float
    focus: float
    colour: tuple[float, ...]


def compute_image_statistics(pixels: InputPixels) -> ImageStatistics:
    """Compute the statistics of an image from evenly spaced rows and columns."""
    height_px, width_px, channel_count = pixels.shape
    side_px = min(height_px, width_px)
    indices = _compute_sample_indices(height_px, width_px)
    samples = pixels.reshape(-1, channel_count).take(indices, axis=0)
    if channel_count == 1:
        samples = samples.repeat(3, axis=1)
    channels = _RGB_TO_OPPONENT @ samples.astype(np.float32).T
    sample_count = channels.shape[1]
    means = channels.sum(axis=1) / sample_count
    channels -= means[:, None]
    luminance, red, blue = channels
    stds = [
        math.sqrt(float(channel @ channel) / sample_count) for channel in (luminance, red, blue)
    ]
    luminance_std, red_std, blue_std = (
        math.sqrt(std * std + _QUANTIZATION_VARIANCE) for std in stds
    )
    luminance_mean, red_mean, blue_mean = means.tolist()

    profiles = luminance.reshape(side_px, -1)
    curvature_1px, curvature_2px = _compute_curvature(profiles, 1), _compute_curvature(profiles, 2)
    coarse_curvature = _compute_curvature(profiles, min(_COARSE_DISTANCE_PX, side_px // 3))
    # White noise adds the same curvature at every distance. 2% is kept, to avoid 0 / 0.
    noise = 0.98 * min(curvature_1px, curvature_2px, coarse_curvature)
    return ImageStatistics(
        contrast=stds[0],
        chroma=math.hypot(red_mean, blue_mean, *stds[1:]),
        roughness=curvature_1px / coarse_curvature,
        focus=(curvature_2px - noise) / (coarse_curvature - noise),
        colour=(
            luminance_mean,
            red_mean,
            blue_mean,
            *map(math.log1p, stds),
            float(red @ luminance) / (sample_count * red_std * luminance_std),
            float(blue @ luminance) / (sample_count * blue_std * luminance_std),
            float(red @ blue) / (sample_count * red_std * blue_std),
        ),
    )


def _compute_curvature(profiles: NDArray[np.float32], distance_px: int) -> float:
    """Return the mean squared second difference along axis 0 of `profiles`; always positive."""
    first_difference = profiles[distance_px:] - profiles[:-distance_px]
    second_difference = (first_difference[distance_px:] - first_difference[:-distance_px]).ravel()
    return float(second_difference @ second_difference) / second_difference.size + 1e-6


@lru_cache(maxsize=8)
def _compute_sample_indices(height_px: int, width_px: int) -> NDArray[np.intp]:
    """Return flat pixel indices: the first pixel of every sampled line, then the second, ...

    Lines are as long as the shorter side, so those along the longer side are staggered to cover it.
    """
    side_px = min(height_px, width_px)
    positions, scale = 2 * np.arange(_SAMPLED_LINE_COUNT) + 1, 2 * _SAMPLED_LINE_COUNT
    rows, columns = positions * height_px // scale, positions * width_px // scale
    lefts = positions * (width_px - side_px) // scale
    tops = positions * (height_px - side_px) // scale
    offsets = np.arange(side_px)[:, None]
    row_indices = rows * width_px + lefts + offsets
    return np.hstack([row_indices, (tops + offsets) * width_px + columns]).ravel()
