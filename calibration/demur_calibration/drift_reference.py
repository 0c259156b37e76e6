"""The distance thresholds that a certificate stores for the drift test (docs/drift.md)."""

from bisect import bisect_left
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from demur_calibration.stats.confidence_bounds import compute_mean_upper_bound, compute_upper_bound
from demur_calibration.validation import Bools, Floats, Ints
from demur_core.base_model import FrozenModel

MAX_TAIL_FRACTIONS = (0.15, 0.35, 0.6, 0.8)
"""One for each threshold. The first detects gross shifts soonest, the others smaller ones."""
SUBPOPULATION_RATIO = 5
"""A tissue may have this many times the population's fraction of images above a threshold."""
REFERENCE_DELTA = 0.005
"""The maximum probability that the calibration sample gives any threshold that is too low."""

# One bound for the population and one for each class, at each threshold.
_BOUND_DELTA = REFERENCE_DELTA / (3 * len(MAX_TAIL_FRACTIONS))
# Another engine rounds differently, which must not move tied distances above a threshold.
_ROUNDING_MARGIN = 1.001


class DriftThreshold(FrozenModel):
    """A distance of the out-of-distribution check, and a bound on the fraction above it."""

    distance: Annotated[float, Field(ge=0)]
    """In units of the check's limit."""
    max_tail_fraction: Annotated[float, Field(ge=0.1, le=0.8)]
    """The bound in each true class. In the whole population it is a fifth of this."""


class DriftReference(FrozenModel):
    """What the drift test compares a stream with."""

    thresholds: Annotated[
        tuple[DriftThreshold, ...], Field(min_length=1, max_length=len(MAX_TAIL_FRACTIONS))
    ]

    @classmethod
    def fit(
        cls, distances: Floats, y_true: Ints | Bools, groups: Ints | None = None
    ) -> Self | None:
        """Return the lowest thresholds that the sample proves, or None if it is too small for any.

        Args:
            distances: Of each calibration image: NaN if it has none, and inf if it is unfamiliar
                without one.
            y_true: The true classes.
            groups: Each image's group index. The bounds are then on the average group.
        """
        order = np.argsort(distances)[: np.count_nonzero(~np.isnan(distances))]
        distances, y_true = distances[order], y_true[order]
        groups = None if groups is None else groups[order]
        population = _TailEstimator(distances, groups)
        classes = [
            _TailEstimator(distances[mask], None if groups is None else groups[mask])
            for mask in (y_true == 0, y_true == 1)
            if mask.any()
        ]
        candidates = distances[np.isfinite(distances) & (distances >= 0)]

        def find_threshold_index(max_tail_fraction: float) -> int:
            def is_proved(distance: float) -> bool:
                bounds = [estimator.compute_bound(distance) for estimator in classes]
                bounds.append(SUBPOPULATION_RATIO * population.compute_bound(distance))
                return max(bounds) <= max_tail_fraction

            return bisect_left(candidates, True, key=is_proved)

        thresholds = tuple(
            DriftThreshold(
                distance=_ROUNDING_MARGIN * float(candidates[index]), max_tail_fraction=fraction
            )
            for fraction in MAX_TAIL_FRACTIONS
            if (index := find_threshold_index(fraction)) < len(candidates)
        )
        return cls(thresholds=thresholds) if thresholds else None


class _TailEstimator:
    """Upper confidence bounds on the fraction of images above a distance."""

    def __init__(self, sorted_distances: Floats, groups: Ints | None) -> None:
        self._distances = sorted_distances
        self._groups = None if groups is None else np.unique_inverse(groups).inverse_indices
        self._group_sizes = None if self._groups is None else np.bincount(self._groups)

    def compute_bound(self, distance: float) -> float:
        image_count = len(self._distances)
        start = int(np.searchsorted(self._distances, distance, "right"))
        if self._groups is None or self._group_sizes is None:
            return float(compute_upper_bound(image_count - start, image_count, _BOUND_DELTA))
        tail_counts = np.bincount(self._groups[start:], minlength=len(self._group_sizes))
        return compute_mean_upper_bound(tail_counts / self._group_sizes, _BOUND_DELTA)
