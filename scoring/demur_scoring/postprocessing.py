"""The confidence functions: float32 engine outputs to scores, in float64 for every device."""

import math

import numpy as np

from demur_core.score import ConfidenceKindName, Score
from demur_scoring.outputs import NUM_CLASSES, EngineOutputs


def score_outputs(kind: ConfidenceKindName, outputs: EngineOutputs) -> list[Score]:
    """Return the score of each image under the confidence function `kind`.

    An image with a non-finite output is rejected with the reason `not_finite`.
    """
    rows = zip(outputs.logits.tolist(), outputs.auxiliary.tolist(), strict=True)
    return [_compute_score(kind, logits, auxiliary) for logits, auxiliary in rows]


def _compute_score(kind: ConfidenceKindName, logits: list[float], auxiliary: list[float]) -> Score:
    if not all(map(math.isfinite, logits + auxiliary)):
        return Score.from_rejection("not_finite")
    negative_logit, positive_logit = logits
    margin = positive_logit - negative_logit
    y_pred = int(margin > 0)
    match kind:
        case "softmax":
            return Score(y_pred, 1 / (1 + math.exp(-abs(margin))))
        case "margin":
            return Score(y_pred, abs(margin))
        case "score":
            return Score(y_pred, auxiliary[y_pred])
        case "mc-dropout":
            pass_logits = np.array(auxiliary).reshape(-1, NUM_CLASSES)
            pass_margins = pass_logits[:, y_pred] - pass_logits[:, 1 - y_pred]
            # p and 1 - p have the same variance, and the one near 0 loses no precision.
            error_probabilities = np.exp(-np.logaddexp(0, pass_margins))
            return Score(y_pred, -float(error_probabilities.var()))
