"""The beta-mixture score simulator of the paper's appendix C.3."""

from dataclasses import dataclass

import numpy as np

from demur_calibration.validation import Floats, Ints
from demur_core.errors import BadInput


@dataclass(frozen=True, eq=False)
class SimulatedScores:
    """Labelled scores. The confidences span (0, 1), so their kind is `score`, not `softmax`."""

    y_true: Ints
    y_pred: Ints
    confidence: Floats


def simulate_scores(
    cases: int, confident_share: float = 0.7, prevalence: float = 0.5, seed: int | None = None
) -> SimulatedScores:
    """Simulate a calibrated classifier: a prediction is correct with probability `confidence`.

    Args:
        cases: The number of samples.
        confident_share: The probability that a confidence is Beta(9, 1), and not Beta(3, 2).
        prevalence: The probability of the positive class.
        seed: The random seed.

    Raises:
        BadInput: `cases` is below 1, or a probability is outside [0, 1].
    """
    if cases < 1:
        raise BadInput(f"cases must be at least 1, not {cases}")
    for name, probability in (("confident_share", confident_share), ("prevalence", prevalence)):
        if not 0 <= probability <= 1:
            raise BadInput(f"{name} must be between 0 and 1, not {probability}")
    rng = np.random.default_rng(seed)
    y_true = (rng.random(cases) < prevalence).astype(np.int64)
    is_confident = rng.random(cases) < confident_share
    confidence = np.where(is_confident, rng.beta(9, 1, cases), rng.beta(3, 2, cases))
    y_pred = np.where(rng.random(cases) < confidence, y_true, 1 - y_true)
    return SimulatedScores(y_true, y_pred, confidence)
