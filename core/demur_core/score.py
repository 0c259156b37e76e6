"""A model's score for one image, the kinds of confidence, and the reasons for an abstention."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from demur_core.errors import BadInput

ABSTAIN = "abstain"
DEFAULT_LABELS = ("negative", "positive")
"""The class names of a certificate that was calibrated without any."""

# Abstention reasons. Each input check has a reason of its own too.
LOW_CONFIDENCE = "low_confidence"
GUARANTEE_SUSPENDED = "guarantee_suspended"
UNREADABLE = "unreadable"
UNFAMILIAR = "unfamiliar"

# A float32 softmax can exceed its range by a rounding error.
ROUNDING_TOLERANCE = 1e-6


@dataclass(frozen=True, slots=True)
class Score:
    """A predicted class and its confidence, or the reason why the image was rejected.

    Attributes:
        ood_distance: The distance from the images that the out-of-distribution check was fitted
            on, as a multiple of its limit: above 1, `reason` is `unfamiliar`. None if there is no
            such check, or if another check rejected the image first.
        embedding: The image's early features, a NumPy array, if the scorer was asked for them.
    """

    y_pred: int
    confidence: float
    reason: str | None = None
    ood_distance: float | None = field(default=None, kw_only=True)
    embedding: Any = field(default=None, kw_only=True, compare=False, repr=False)

    @staticmethod
    def from_rejection(reason: str, ood_distance: float | None = None) -> Score:
        """Return a score that no threshold accepts, with a constant class that reveals nothing."""
        return Score(0, math.nan, reason, ood_distance=ood_distance)


ConfidenceKindName = Literal["softmax", "mc-dropout", "margin", "score"]


@dataclass(frozen=True)
class ConfidenceKind:
    """A type of confidence score, and the range of its values."""

    name: str
    minimum: float
    maximum: float

    def check_range(self, confidence: Any, hint: str) -> None:
        """Check that each finite value of the NumPy array `confidence` is in this kind's range.

        Raises:
            BadInput: A value is out of range. The message ends with `hint`.
        """
        low, high = self.minimum - ROUNDING_TOLERANCE, self.maximum + ROUNDING_TOLERANCE
        is_outside = (abs(confidence) < math.inf) & ((confidence < low) | (confidence > high))
        if is_outside.any():
            index = int(is_outside.argmax())
            raise BadInput(
                f"row {index + 1} has the confidence {confidence.flat[index]:g}, but a "
                f"{self.name} confidence lies between {self.minimum:g} and {self.maximum:g}. It "
                f"must be that of the predicted class; {hint}"
            )


CONFIDENCE_KINDS = {
    kind.name: kind
    for kind in [
        ConfidenceKind("softmax", 0.5, 1),
        # The negated variance of a probability: at most 1/4, or 1/2 with Bessel's correction.
        ConfidenceKind("mc-dropout", -0.5, 0),
        ConfidenceKind("margin", 0, math.inf),
        ConfidenceKind("score", -math.inf, math.inf),
    ]
}


def get_confidence_kind(name: str) -> ConfidenceKind:
    """Return the confidence kind called `name`, or raise BadInput."""
    if name not in CONFIDENCE_KINDS:
        raise BadInput(f"kind must be one of {', '.join(CONFIDENCE_KINDS)}, not {name!r}")
    return CONFIDENCE_KINDS[name]
