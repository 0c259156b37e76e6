"""The two thresholds of a policy, and the acceptance rule."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import AllowInfNan, BeforeValidator, Field, PlainSerializer, WithJsonSchema

from demur_calibration.validation import Bools, Floats, to_class_array, to_confidence_array
from demur_core.base_model import FrozenModel

ACCEPT_ALL = -math.inf

Threshold = Annotated[
    float,
    AllowInfNan(),
    Field(lt=math.inf),
    BeforeValidator(lambda value: ACCEPT_ALL if value == "all" else value),
    PlainSerializer(lambda value: "all" if value == ACCEPT_ALL else value, Any, when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"const": "all"}]}),
]


class Thresholds(FrozenModel):
    """A prediction is answered when its confidence is finite and at least its threshold."""

    negative: Threshold
    positive: Threshold

    def get_threshold(self, y_pred: int) -> float:
        """Return the threshold of the predicted class `y_pred`."""
        return self.positive if y_pred else self.negative

    def accepts_one(self, y_pred: int, confidence: float) -> bool:
        """Return whether one prediction is accepted, without the overhead of arrays."""
        return bool(_meets_threshold(confidence, self.get_threshold(y_pred)))

    def accepts(self, y_pred: ArrayLike, confidence: ArrayLike) -> Bools:
        """Return whether each prediction is accepted.

        Raises:
            BadInput: `y_pred` is not 0 or 1, or `confidence` is not numeric or of the same shape.
        """
        predictions = to_class_array(y_pred, "y_pred")
        confidences = to_confidence_array(confidence, like=predictions)
        thresholds = np.where(predictions, self.positive, self.negative)
        return np.asarray(_meets_threshold(confidences, thresholds))


def _meets_threshold(confidence: float | Floats, threshold: float | Floats) -> bool | Bools:
    return (confidence >= threshold) & (confidence > -math.inf) & (confidence < math.inf)
