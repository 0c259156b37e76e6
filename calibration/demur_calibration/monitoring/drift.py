"""Traffic indicators: rates of recent outcomes, compared with those of the calibration data."""

import math
from collections import Counter
from itertools import accumulate
from operator import attrgetter
from typing import Literal

from pydantic import BaseModel, Field

from demur_calibration.certificate import Certificate
from demur_calibration.confidence_profile import BIN_COUNT

# Counter keys. They are stored, so they must not change.
ACCEPTED_KEYS = ("answered_negative", "answered_positive")
LOW_CONFIDENCE_KEY = "low_confidence"
REJECTED_KEY = "turned_away"
OUTCOME_KEYS = (*ACCEPTED_KEYS, LOW_CONFIDENCE_KEY, REJECTED_KEY)
_BIN_KEYS = tuple(f"band_{index}" for index in range(BIN_COUNT))

MIN_IMAGE_COUNT = 20
MIN_SHIFT = 0.05
# Without drift, about one comparison in 2,000 exceeds this, and a measurement makes a dozen.
_MIN_G_STATISTIC = 12

IndicatorName = Literal["abstained", "turned_away", "called_positive", "less_sure"]


class DriftIndicator(BaseModel):
    """One rate, in the calibration data (`expected`) and in recent images (`observed`)."""

    name: IndicatorName
    expected: float
    observed: float
    drifted: bool = Field(description="Whether this rate has shifted. It changes no response.")

    @property
    def shift(self) -> float:
        return abs(self.observed - self.expected)


class Drift(BaseModel):
    """A hint that changes no response. Another mix of classes is enough for `shifted`."""

    status: Literal["too_few_cases", "steady", "shifted"]
    cases: int
    shift: float | None = Field(description="The largest change in any indicator's rate.")
    signs: list[DriftIndicator]


def get_counter_keys(
    certificate: Certificate, policy: str, y_pred: int | None, confidence: float
) -> list[str]:
    """The counters that one decision increments. `y_pred` is None for an image without a score."""
    if y_pred is None:
        return [REJECTED_KEY]
    is_accepted = certificate.policies[policy].thresholds.accepts_one(y_pred, confidence)
    outcome = ACCEPTED_KEYS[y_pred] if is_accepted else LOW_CONFIDENCE_KEY
    profile = certificate.data.confidences
    return [outcome, _BIN_KEYS[profile.get_bin_index(y_pred, confidence)]] if profile else [outcome]


def count_decisions(counts: Counter[str]) -> int:
    """The number of decisions whose `get_counter_keys` were summed into `counts`."""
    return sum(counts[key] for key in OUTCOME_KEYS)


def measure_drift(certificate: Certificate, policy: str, current_counts: Counter[str]) -> Drift:
    """Compare `current_counts`, a sum of `get_counter_keys`, with the calibration data."""
    image_count = count_decisions(current_counts)
    if image_count < MIN_IMAGE_COUNT:
        return Drift(status="too_few_cases", cases=image_count, shift=None, signs=[])
    counts, data = certificate.policies[policy].counts.decisions, certificate.data
    rejected_count = current_counts[REJECTED_KEY]
    event_counts: dict[IndicatorName, tuple[int, int]] = {
        "abstained": (
            counts.abstained,
            current_counts[LOW_CONFIDENCE_KEY] + rejected_count,
        ),
        "turned_away": (data.turned_away, rejected_count),
        "called_positive": (counts.answered_positive, current_counts[ACCEPTED_KEYS[1]]),
    }
    indicators = [
        indicator
        for name, (reference, current) in event_counts.items()
        if (indicator := _compare_rates(name, (reference, data.cases), (current, image_count)))
    ]
    if data.confidences:
        *reference_counts, reference_total = accumulate(data.confidences.counts)
        *cumulative_counts, total = accumulate(current_counts[key] for key in _BIN_KEYS)
        by_decile = (
            _compare_rates("less_sure", (reference, reference_total), (current, total))
            for reference, current in zip(reference_counts, cumulative_counts, strict=True)
        )
        indicators += sorted(filter(None, by_decile), key=attrgetter("drifted", "shift"))[-1:]
    return Drift(
        status="shifted" if any(each.drifted for each in indicators) else "steady",
        cases=image_count,
        shift=max(each.shift for each in indicators),
        signs=indicators,
    )


def _compare_rates(
    name: IndicatorName, reference: tuple[int, int], current: tuple[int, int]
) -> DriftIndicator | None:
    """A G-test of two pairs of events and trials. None if either has no trials."""
    (reference_events, reference_trials), (events, trials) = reference, current
    if not (reference_trials and trials):
        return None
    separate = _compute_log_likelihood(*reference) + _compute_log_likelihood(*current)
    pooled = _compute_log_likelihood(reference_events + events, reference_trials + trials)
    expected, observed = reference_events / reference_trials, events / trials
    drifted = 2 * (separate - pooled) >= _MIN_G_STATISTIC and abs(observed - expected) >= MIN_SHIFT
    return DriftIndicator(name=name, expected=expected, observed=observed, drifted=drifted)


def _compute_log_likelihood(events: int, trials: int) -> float:
    return sum(count * math.log(count / trials) for count in (events, trials - events) if count > 0)
