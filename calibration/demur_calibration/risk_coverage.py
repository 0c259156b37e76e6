"""Risk–coverage analysis of randomised selective classifiers, after Franc and Průša.

A selector accepts sample i with probability c_i. Its coverage is mean(c), and its selective risk
is mean(loss × c) / mean(c). The results are empirical estimates, and are not certified or served.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from demur_calibration.validation import Bools, Floats, Ints, to_array
from demur_core.errors import BadInput


@dataclass(frozen=True)
class Selector:
    """Accepts above `threshold`, abstains below it, and accepts a tie with `tie_probability`.

    Raises:
        BadInput: `tie_probability` is outside [0, 1].
    """

    threshold: float
    tie_probability: float = 1.0

    def __post_init__(self) -> None:
        _to_probabilities([self.tie_probability], "tie_probability")

    def probabilities(self, confidence: ArrayLike) -> Floats:
        """Return each sample's acceptance probability; 0 where `confidence` is not finite."""
        values = _to_vector(confidence, "confidence")
        is_tie = values == self.threshold
        probabilities = np.where(is_tie, self.tie_probability, values > self.threshold)
        return np.where(np.isfinite(values), probabilities, 0.0)

    def draw(self, confidence: ArrayLike, seed: int | None = None) -> Bools:
        """Return whether each `confidence` is accepted, in the random realisation of `seed`."""
        probabilities = self.probabilities(confidence)
        return np.random.default_rng(seed).random(len(probabilities)) < probabilities


def coverage(selection: ArrayLike) -> float:
    """Return the expected fraction of accepted samples.

    Args:
        selection: Each sample's acceptance probability.

    Raises:
        BadInput: `selection` is not a non-empty vector of probabilities.
    """
    return float(_to_probabilities(selection, "selection").mean())


def selective_risk(loss: ArrayLike, selection: ArrayLike) -> float:
    """Return the mean loss of the accepted samples.

    Args:
        loss: Each sample's finite loss.
        selection: Each sample's acceptance probability.

    Raises:
        BadInput: An argument is invalid, or `selection` is 0 everywhere.
    """
    probabilities = _to_probabilities(selection, "selection")
    losses = _to_losses(loss, len(probabilities))
    if not probabilities.any():
        raise BadInput("selection accepts no sample, so the selective risk is undefined")
    return float(np.average(losses, weights=probabilities))


@dataclass(frozen=True, eq=False)
class RiskCoverageCurve:
    """One point for each distinct confidence, in descending order of threshold.

    The selectors between two points are randomised at the lower threshold.
    """

    thresholds: Floats
    accepted_counts: Ints
    total_loss: Floats
    row_count: int

    @property
    def coverage(self) -> Floats:
        """The fraction of samples accepted at each threshold."""
        return self.accepted_counts / self.row_count

    @property
    def risk(self) -> Floats:
        """The selective risk at each threshold."""
        return self.total_loss / self.accepted_counts

    @property
    def generalised_risk(self) -> Floats:
        """Risk × coverage at each threshold."""
        return self.total_loss / self.row_count

    @property
    def aurc(self) -> float:
        """The mean selective risk of accepting 1, 2, ... of the samples with finite confidence."""
        counts = np.arange(1.0, self.accepted_counts[-1] + 1)
        return float(np.mean(self._interpolate_loss(counts) / counts))

    @property
    def augrc(self) -> float:
        """The area under the generalised risk, among the samples with finite confidence."""
        area = np.trapezoid(np.r_[0, self.total_loss], np.r_[0, self.accepted_counts])
        return float(area / float(self.accepted_counts[-1]) ** 2)

    def selector_for_coverage(self, min_coverage: float) -> Selector:
        """Return the selector with the lowest risk among those that reach `min_coverage`.

        Raises:
            BadInput: `min_coverage` is not positive, or exceeds the highest coverage.
        """
        if not 0 < min_coverage <= self.coverage[-1]:
            raise BadInput(
                f"min_coverage must be above 0 and at most {self.coverage[-1]:.6g}, "
                f"not {min_coverage}"
            )
        # Risk is monotone between two points, so the minimum is at a point or at `min_count`.
        min_count = min(min_coverage * self.row_count, self.accepted_counts[-1])
        counts = np.r_[min_count, self.accepted_counts[self.accepted_counts >= min_count]][::-1]
        return self._build_selector(counts[np.argmin(self._interpolate_loss(counts) / counts)])

    def selector_for_risk(self, max_risk: float) -> Selector:
        """Return the selector with the highest coverage among those within `max_risk`.

        Raises:
            BadInput: `max_risk` is below the lowest risk on the curve.
        """
        feasible_indices = np.flatnonzero(self.risk <= max_risk)
        if feasible_indices.size == 0:
            raise BadInput(f"max_risk is {max_risk}, but the lowest risk is {self.risk.min():.6g}")
        index = feasible_indices[-1]
        if index == len(self.accepted_counts) - 1:
            return Selector(float(self.thresholds[index]))
        slack, excess = np.abs(max_risk * self.accepted_counts - self.total_loss)[index : index + 2]
        tie_probability = slack / (slack + excess) if slack else 0.0
        return Selector(float(self.thresholds[index + 1]), float(tie_probability))

    def _interpolate_loss(self, counts: Floats) -> Floats:
        return np.interp(counts, np.r_[0, self.accepted_counts], np.r_[0, self.total_loss])

    def _build_selector(self, expected_count: float) -> Selector:
        index = np.searchsorted(self.accepted_counts, expected_count)
        count_above = self.accepted_counts[index - 1] if index else 0
        tie_count = self.accepted_counts[index] - count_above
        tie_probability = (expected_count - count_above) / tie_count
        return Selector(float(self.thresholds[index]), float(tie_probability))


def risk_coverage_curve(loss: ArrayLike, confidence: ArrayLike) -> RiskCoverageCurve:
    """Return the empirical risk–coverage curve.

    Args:
        loss: Each sample's finite loss.
        confidence: Each sample's confidence. A sample is never accepted if that is not finite.

    Raises:
        BadInput: An argument is invalid, or no confidence is finite.
    """
    values = _to_vector(confidence, "confidence")
    losses = _to_losses(loss, len(values))
    is_finite = np.isfinite(values)
    if not is_finite.any():
        raise BadInput("confidence has no finite value")
    negated_thresholds, indices, tie_counts = np.unique(
        -values[is_finite], return_inverse=True, return_counts=True
    )
    total_loss = np.bincount(indices, weights=losses[is_finite]).cumsum(dtype=np.float64)
    return RiskCoverageCurve(-negated_thresholds, tie_counts.cumsum(), total_loss, len(values))


def _to_vector(values: ArrayLike, name: str) -> Floats:
    try:
        vector = to_array(values, name).astype(np.float64)
    except TypeError, ValueError:
        raise BadInput(f"{name} must hold numbers") from None
    if vector.ndim != 1 or vector.size == 0:
        raise BadInput(f"{name} must be a non-empty vector, but has shape {vector.shape}")
    return vector


def _to_probabilities(values: ArrayLike, name: str) -> Floats:
    vector = _to_vector(values, name)
    if not np.all((vector >= 0) & (vector <= 1)):
        raise BadInput(f"{name} must be between 0 and 1")
    return vector


def _to_losses(loss: ArrayLike, row_count: int) -> Floats:
    losses = _to_vector(loss, "loss")
    if len(losses) != row_count or not np.isfinite(losses).all():
        raise BadInput(f"loss must hold one finite number for each of the {row_count:,} samples")
    return losses
