"""Outlier detection by Mahalanobis distance, for feature vectors of any dimension."""

import math
from collections.abc import Sequence
from operator import sub
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from demur_core.base_model import FrozenModel

# Keeps nearly collinear features from dominating the distance.
_SHRINKAGE = 0.03
_DISTANCE_QUANTILE = 0.995
_DISTANCE_MARGIN = 1.1


class MahalanobisDetector(FrozenModel):
    """Accepts x if ‖whitening · (x − centre)‖ ≤ max_distance. Stored in `model.json`."""

    centre: tuple[float, ...]
    whitening: tuple[tuple[float, ...], ...]
    max_distance: float = Field(ge=0)

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        dimension = len(self.centre)
        if list(map(len, self.whitening)) != [dimension] * dimension:
            raise ValueError(f"whitening must be a {dimension} × {dimension} matrix")
        return self

    @classmethod
    def fit(cls, samples: Sequence[Sequence[float]], min_std: NDArray[np.float64]) -> Self:
        """Fit a detector that accepts about 99.5% or more of new samples of the same distribution.

        Args:
            samples: Shape (N, D): the feature vectors of the training set.
            min_std: Shape (D,): its square is added to the variance of each feature.
        """
        centre = np.mean(samples, axis=0)
        covariance = np.cov(samples, rowvar=False)
        covariance += np.diag(_SHRINKAGE * covariance.diagonal() + min_std**2)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        squared_distances = (((samples - centre) @ whitening.T) ** 2).sum(axis=1)
        # In-sample distances underestimate those of new samples, so convert them to leave-one-out
        # distances (Sherman–Morrison).
        leverages = squared_distances / (len(squared_distances) - 1)
        leave_one_out = squared_distances / np.maximum(1 - leverages, 0.1)
        max_distance = _DISTANCE_MARGIN * math.sqrt(np.quantile(leave_one_out, _DISTANCE_QUANTILE))
        return cls(centre=centre.tolist(), whitening=whitening.tolist(), max_distance=max_distance)

    def is_inlier(self, features: Sequence[float]) -> bool:
        """Return whether `features` is within `max_distance` of `centre`."""
        offset = list(map(sub, features, self.centre, strict=True))
        distance = math.hypot(*[math.sumprod(row, offset) for row in self.whitening])
        return distance <= self.max_distance
