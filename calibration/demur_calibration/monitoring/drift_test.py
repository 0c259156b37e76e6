"""The label-free drift test of one stream: a CUSUM of the images above each reference threshold.

docs/drift.md proves its false alarm level.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from operator import add
from typing import NamedTuple

import numpy as np
from pydantic import Field

from demur_calibration.drift_reference import SUBPOPULATION_RATIO, DriftReference
from demur_calibration.monitoring.stored import StoredState
from demur_core.score import UNFAMILIAR, Score

RUN_IMAGE_COUNT = 100_000
STREAM_DELTA = 0.005
"""The maximum probability of a false alarm in `RUN_IMAGE_COUNT` images, given a true reference."""
MAX_CLUSTER_WEIGHT = 5
"""A group counts as at most this many images, and this many ungrouped images may be dependent."""
MAX_REMEMBERED_CLUSTERS = 128
"""A group or image that returns after this many others counts again."""

# Added to a threshold's `max_tail_fraction`, so that a stream on that bound has negative drift.
_SLACK = 0.07
# A few percent of glass tiles hold debris and are unfamiliar. The blank ones must outweigh them.
_BLANK_INCREMENT = -0.125
_CLUSTER_ID_LENGTH = 12


class Observation(NamedTuple):
    """One image of a stream. `group` and `image_hash` are hexadecimal digests, if known."""

    score: Score
    group: str | None = None
    image_hash: str | None = None


class DriftState(StoredState):
    """The state of a `DriftTest`. Each list has one value for each threshold of the reference."""

    is_drifted: bool = False
    recovery_count: int = 0
    """The number of alarms that have ended."""
    sums: list[float]
    """The CUSUM statistics, without the open segment."""
    segment_cluster: str | None = None
    """The group or image of the latest consecutive observations, which are the open segment."""
    segment_size: int = 0
    segment_totals: list[float] = Field(default_factory=list)
    cluster_weights: dict[str, int] = Field(default_factory=dict)
    """The weight that each recent cluster's closed segments have used, oldest first."""


@dataclass(frozen=True, slots=True)
class CusumParameters:
    """An image above `distance` adds 1 − `allowance`, and any other subtracts `allowance`."""

    distance: float
    allowance: float
    alarm_threshold: float


def compute_alarm_threshold(
    allowance: float, tail_fraction: float, cluster_weight: int, delta: float
) -> float:
    """Return a value that the CUSUM reaches in one run with a probability of at most `delta`.

    Args:
        allowance: See `CusumParameters`. It must exceed `tail_fraction`.
        tail_fraction: The maximum probability that an image is above the threshold.
        cluster_weight: The maximum total weight of a cluster of dependent images.
        delta: The false alarm level of this one CUSUM.
    """
    theta = np.geomspace(0.01, 20, 400)
    generating_function = np.maximum(
        np.exp(-theta * allowance) * (1 + tail_fraction * np.expm1(theta)),
        np.exp(theta * _BLANK_INCREMENT),
    )
    is_usable = generating_function < 1
    window_count = RUN_IMAGE_COUNT * cluster_weight / (1 - generating_function[is_usable])
    return float(np.min(cluster_weight * np.log(window_count / delta) / theta[is_usable]))


@cache
def _compute_parameters(reference: DriftReference) -> tuple[CusumParameters, ...]:
    delta, parameters = STREAM_DELTA / len(reference.thresholds), []
    for threshold in reference.thresholds:
        fraction = threshold.max_tail_fraction
        allowance = fraction + _SLACK
        alarm_threshold = max(
            compute_alarm_threshold(allowance, fraction, 1, delta),
            compute_alarm_threshold(
                allowance, fraction / SUBPOPULATION_RATIO, MAX_CLUSTER_WEIGHT, delta
            ),
        )
        parameters.append(CusumParameters(threshold.distance, allowance, alarm_threshold))
    return tuple(parameters)


class DriftTest:
    """Fires when any CUSUM reaches its alarm threshold, and recovers when all are back at 0.

    Args:
        reference: The certificate's `data.drift_reference`.
        state: A stored state for the same `reference`, which is updated in place.
    """

    def __init__(self, reference: DriftReference, state: DriftState | None = None) -> None:
        self.parameters = _compute_parameters(reference)
        self._min_distance = min(each.distance for each in self.parameters)
        self.state = state or DriftState(sums=[0.0] * len(self.parameters))

    @property
    def evidence(self) -> float:
        """The largest CUSUM as a fraction of its alarm threshold: 1 fires, and 0 recovers."""
        pairs = zip(self._compute_sums(), self.parameters, strict=True)
        return max(total / parameters.alarm_threshold for total, parameters in pairs)

    def observe(self, observation: Observation) -> bool:
        """Add one image, and return whether the stream is drifted after it."""
        state = self.state
        distance = observation.score.ood_distance
        is_idle = not (observation.group or state.segment_cluster or any(state.sums))
        if is_idle and distance is not None and distance <= self._min_distance:
            return False  # Most images: this runs under the service's write lock.
        increments = self._compute_increments(observation.score)
        if increments is None:
            return state.is_drifted
        cluster = observation.group
        # One outlier that is sent again and again, as by a health probe, must not cause an outage.
        if not (cluster or state.is_drifted) and max(increments) > 0:
            cluster = observation.image_hash
        cluster = cluster and cluster[:_CLUSTER_ID_LENGTH]
        if cluster != state.segment_cluster:
            self._close_segment(cluster)
        if cluster:
            state.segment_size += 1
            state.segment_totals = list(map(add, state.segment_totals, increments, strict=True))
        else:
            state.sums = self._add_to_sums(increments, 1)
        if self.evidence == (0 if state.is_drifted else 1):
            state.recovery_count += state.is_drifted
            state.is_drifted = not state.is_drifted
        return state.is_drifted

    def _compute_increments(self, score: Score) -> list[float] | None:
        """Return what `score` adds to each CUSUM, or None if it is no evidence."""
        if score.reason == "blank":  # Glass looks the same at every site, so it ends no alarm.
            return None if self.state.is_drifted else [_BLANK_INCREMENT] * len(self.parameters)
        distance = score.ood_distance
        if distance is None:
            if score.reason != UNFAMILIAR:
                return None
            distance = math.inf
        return [(distance > each.distance) - each.allowance for each in self.parameters]

    def _add_to_sums(self, increments: list[float], scale: float) -> list[float]:
        rows = zip(self.state.sums, increments, self.parameters, strict=True)
        return [
            min(max(total + scale * increment, 0.0), parameters.alarm_threshold)
            for total, increment, parameters in rows
        ]

    def _get_segment_weight(self, cluster: str) -> int:
        used_weight = self.state.cluster_weights.get(cluster, 0)
        return min(self.state.segment_size, MAX_CLUSTER_WEIGHT - used_weight)

    def _compute_sums(self) -> list[float]:
        """Return the sums with the open segment, which adds its weight times its mean increment."""
        state = self.state
        if not state.segment_cluster:
            return state.sums
        weight = self._get_segment_weight(state.segment_cluster)
        return self._add_to_sums(state.segment_totals, weight / state.segment_size)

    def _close_segment(self, next_cluster: str | None) -> None:
        state, weights = self.state, self.state.cluster_weights
        if cluster := state.segment_cluster:
            state.sums = self._compute_sums()
            weights[cluster] = self._get_segment_weight(cluster) + weights.pop(cluster, 0)
            if len(weights) > MAX_REMEMBERED_CLUSTERS:
                del weights[next(iter(weights))]
        state.segment_cluster, state.segment_size = next_cluster, 0
        state.segment_totals = [0.0] * len(self.parameters)


def iter_drift_statuses(
    reference: DriftReference | None, scores: Iterable[Score]
) -> Iterator[bool]:
    """Yield, after each of the ungrouped `scores`, whether a new stream of them is drifted.

    Without a `reference` it never is.
    """
    test = DriftTest(reference) if reference else None
    for score in scores:
        yield test.observe(Observation(score)) if test else False


def find_first_drift_index(reference: DriftReference | None, scores: Iterable[Score]) -> int | None:
    """Return the index of the score at which `iter_drift_statuses` first fires, or None."""
    statuses = enumerate(iter_drift_statuses(reference, scores))
    return next((index for index, is_drifted in statuses if is_drifted), None)
