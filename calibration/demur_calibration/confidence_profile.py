"""The histogram of calibration confidences, which is the reference for drift detection."""

from bisect import bisect_right
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt

from demur_calibration.sample import Sample
from demur_core.base_model import FrozenModel

BIN_COUNT = 10


class ConfidenceProfile(FrozenModel):
    """Confidences in ten bins. Each predicted class has its own, so prevalence hardly matters."""

    edges: tuple[tuple[float, ...], tuple[float, ...]]
    """The deciles of confidence among negative, and among positive predictions."""
    counts: Annotated[tuple[NonNegativeInt, ...], Field(min_length=BIN_COUNT, max_length=BIN_COUNT)]
    """The number of images in each bin, in ascending order of confidence."""

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        """The profile of the rows of `sample` that have a confidence."""
        edges, counts = [], np.zeros(BIN_COUNT, dtype=np.int64)
        for predicted_class in (0, 1):
            is_selected = (sample.y_pred == predicted_class) & ~np.isnan(sample.confidence)
            confidences = np.sort(sample.confidence[is_selected])
            indices = len(confidences) * np.arange(1, BIN_COUNT) // BIN_COUNT
            deciles = confidences[indices] if len(confidences) else confidences
            bin_indices = np.searchsorted(deciles, confidences, "right")
            counts += np.bincount(bin_indices, minlength=BIN_COUNT)
            edges.append(tuple(map(float, deciles)))
        return cls(edges=(edges[0], edges[1]), counts=tuple(counts.tolist()))

    def get_bin_index(self, y_pred: int, confidence: float) -> int:
        """The index into `counts` of a prediction."""
        return bisect_right(self.edges[y_pred], confidence)
