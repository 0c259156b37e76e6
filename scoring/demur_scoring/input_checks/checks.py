"""The input checks that a model stores: limits on image statistics, and rejection reasons."""

from collections.abc import Iterable
from typing import Literal, Self

import numpy as np
from pydantic import field_validator

from demur_core.base_model import FrozenModel
from demur_scoring.images.input_format import InputPixels
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.input_checks.features import COLOUR_FEATURE_COUNT, compute_image_statistics
from demur_scoring.input_checks.mahalanobis import MahalanobisDetector

RejectionReason = Literal["blank", "greyscale", "noise", "blurred", "unfamiliar"]

# Fewer images do not estimate the tails of the statistics.
MIN_FIT_IMAGE_COUNT = 100
# The fraction of the training images beyond each limit, before its safety margin is applied.
_TAIL_FRACTION = 0.005
# Whatever the training images, an image with this contrast is not blank, and one with this focus is
# not blurred.
_SUFFICIENT_CONTRAST = 6.0
_SUFFICIENT_FOCUS = 0.04
# The standard deviation, on a scale of 0 to 1, of images that use their whole range.
_FULL_RANGE_STD = 0.2
# An image with less chroma is greyscale.
_MIN_COLOUR_CHROMA = 1.0
# For the colour means, log standard deviations and correlations: a difference this small is never
# an outlier, however similar the training images are.
_MIN_COLOUR_STD = np.repeat([2.0, 0.05, 0.05], 3)


class InputChecks(FrozenModel):
    """Limits on `ImageStatistics`. The fields are stored in `model.json` and fingerprinted."""

    min_contrast: float
    min_chroma: float
    max_roughness: float
    min_focus: float
    colour_range: MahalanobisDetector | None = None

    @field_validator("colour_range")
    @classmethod
    def _validate_dimension(
        cls, detector: MahalanobisDetector | None
    ) -> MahalanobisDetector | None:
        if detector and len(detector.centre) != COLOUR_FEATURE_COUNT:
            raise ValueError(
                f"centre has {len(detector.centre)} values, not {COLOUR_FEATURE_COUNT}"
            )
        return detector

    @classmethod
    def create_default(cls, colour: bool = True) -> Self:
        """Return limits for unknown training images: they reject only what no domain accepts.

        With `colour` false, greyscale images pass, and so do blurred ones: radiographs are smooth.
        """
        return cls(
            min_contrast=3,
            min_chroma=_MIN_COLOUR_CHROMA if colour else 0,
            max_roughness=0.55,
            min_focus=0.01 if colour else 0,
        )

    @classmethod
    def create_for_preprocessing(cls, preprocessing: Preprocessing) -> Self:
        """Return the default limits for the images that `preprocessing` is made for."""
        if not preprocessing.keeps_depth:
            return cls.create_default()
        default = cls.create_default(colour=False)
        # Deep samples may span a small part of their range, which the normalisation then widens.
        range_fraction = min(1, max(preprocessing.std) / _FULL_RANGE_STD)
        return default.model_copy(update={"min_contrast": default.min_contrast * range_fraction})

    @classmethod
    def fit(cls, images: Iterable[InputPixels], preprocessing: Preprocessing | None = None) -> Self:
        """Fit the limits to preprocessed training `images`.

        With fewer than `MIN_FIT_IMAGE_COUNT` images, the default limits are returned; for a
        `preprocessing` that keeps the depth, those of `create_for_preprocessing`.
        """
        statistics = [compute_image_statistics(pixels) for pixels in images]
        greyscale_count = sum(image.chroma < _MIN_COLOUR_CHROMA for image in statistics)
        default = cls.create_default(colour=greyscale_count <= _TAIL_FRACTION * len(statistics))
        if preprocessing and preprocessing.keeps_depth:
            default = cls.create_for_preprocessing(preprocessing)
        if len(statistics) < MIN_FIT_IMAGE_COUNT:
            return default
        contrast = np.quantile([image.contrast for image in statistics], _TAIL_FRACTION)
        focus = np.quantile([image.focus for image in statistics], _TAIL_FRACTION)
        roughness = np.quantile([image.roughness for image in statistics], 1 - _TAIL_FRACTION)
        colours = [image.colour for image in statistics]
        return cls(
            # Never zero: a uniform image is blank even if the training set contains some.
            min_contrast=min(max(float(contrast), default.min_contrast / 6), _SUFFICIENT_CONTRAST),
            min_chroma=default.min_chroma,
            max_roughness=max(1.25 * float(roughness), 0.4),
            min_focus=min(0.45 * float(focus), _SUFFICIENT_FOCUS),
            colour_range=MahalanobisDetector.fit(colours, _MIN_COLOUR_STD),
        )

    def get_rejection_reason(self, pixels: InputPixels) -> RejectionReason | None:
        """Return the first check that the preprocessed `pixels` fail, or None if all pass."""
        statistics = compute_image_statistics(pixels)
        if statistics.contrast < self.min_contrast:
            return "blank"
        if statistics.chroma < self.min_chroma:
            return "greyscale"
        if statistics.roughness > self.max_roughness:
            return "noise"
        if statistics.focus < self.min_focus:
            return "blurred"
        if self.colour_range and not self.colour_range.is_inlier(statistics.colour):
            return "unfamiliar"
        return None
