"""An anytime-valid test of a policy's targets, on audited units in the order of their arrival."""

import math
from datetime import UTC, datetime

from pydantic import BaseModel, Field

from demur_calibration.monitoring.e_process import MAX_LOSS_FRACTION, get_start_weight
from demur_calibration.monitoring.hypothesis import HypothesisState, build_hypotheses
from demur_calibration.monitoring.sampling_unit import Unit
from demur_calibration.monitoring.scope import (
    PAUSE_DETAILS,
    Pause,
    PauseReason,
    PauseState,
    TrafficScope,
    is_paused_by,
)
from demur_calibration.monitoring.stored import StoredState, make_stored_field
from demur_calibration.policy import Policy

DEFAULT_LEVEL = 0.01
DEFAULT_LARGEST_GROUP = 64


class MonitorState(StoredState):
    """The parameters and the evidence of one run. Its size does not grow."""

    level: float = DEFAULT_LEVEL
    """The maximum probability of a false alarm over the whole run."""
    largest_group: int = DEFAULT_LARGEST_GROUP
    """The size limit from the first group of several images on. For bounds on images only."""
    unit_count: int = make_stored_field("units", default=0)
    ungrouped_count: int = make_stored_field("ungrouped_cases", default=0)
    """Sampled images without a group, under bounds on groups."""
    unknown_count: int = make_stored_field("unknown_cases", default=0)
    hypotheses: dict[str, HypothesisState] = make_stored_field("claims", default_factory=dict)


class TargetStatus(BaseModel):
    """The status of one target, in the whole population or in a subgroup."""

    target: str
    subgroup: str | None
    tolerance: float = Field(description="The certified limit on the failure rate.")
    evidence: float = Field(description="The e-value against this target; 1 or less is none.")
    trials: int = Field(description="The images, or patients, that it was measured on.")
    failure_rate: float | None = Field(description="An estimate, over the whole run.")
    paused: bool = Field(description="Whether this target has no valid test now.")


class Monitor:
    """One run of the test. Times are seconds since the epoch.

    The level holds if the caller records the audit rate and every group, and observes every
    sampled unit in order. If `needs_group_sizes`, each group that began before a unit must have
    been recorded with its final size before that unit is observed.

    Args:
        policy: The policy whose targets are tested.
        state: The stored evidence; by default, that of a new run.
        scope: The stored record of the traffic; by default, that of a new run.
    """

    def __init__(
        self, policy: Policy, state: MonitorState | None = None, scope: TrafficScope | None = None
    ) -> None:
        self.state = state or MonitorState()
        self.scope = scope or TrafficScope()
        self.needs_group_sizes = policy.unit == "image"
        self._tests = [
            (each, self.state.hypotheses.setdefault(str(each), each.create_state()))
            for each in build_hypotheses(policy)
        ]
        self._needs_single_images = any(each.needs_single_images for each, _ in self._tests)

    @property
    def size_limit(self) -> int | None:
        """The largest unit that is tested; None with bounds on groups, which need no limit."""
        scope = self.scope
        if not self.needs_group_sizes:
            return None
        if scope.max_group_size == 1:
            return 1
        # The least limit at which condition 2 of the theorem covers every group so far.
        min_limit = math.ceil(MAX_LOSS_FRACTION * scope.max_audit_rate * scope.max_group_size)
        return max(self.state.largest_group, min_limit)

    def record_audit_rate(self, audit_rate: float, at: float) -> None:
        """Record that units up to the time `at` were sampled with the probability `audit_rate`."""
        previous_limit = self.size_limit
        self.scope.max_audit_rate = max(audit_rate, self.scope.max_audit_rate)
        self._restart_if_limit_rose(previous_limit, at)

    def record_group(
        self, image_count: int, started_at: float, pause_until: float, key_id: str | None = None
    ) -> None:
        """Record a group, sampled or not.

        Args:
            image_count: Its size so far.
            started_at: The arrival of its first image.
            pause_until: The end of any pause that it causes; at least `started_at`.
            key_id: The API key that sent its latest image.
        """
        if image_count > self.scope.max_group_size:
            previous_limit = self.size_limit
            self.scope.max_group_size, self.scope.max_group_key_id = image_count, key_id
            self._restart_if_limit_rose(previous_limit, started_at)
        if image_count > 1 and self._needs_single_images:
            self.pause("groups_at_stated_prevalence", pause_until, key_id)
        if self._is_oversized(image_count):
            self.pause("group_too_large", pause_until, key_id)

    def pause(self, reason: PauseReason, until: float, key_id: str | None = None) -> None:
        """Discard the evidence so far, and that of every unit that begins by `until`."""
        previous = self.scope.pauses.get(reason)
        if previous is None or until > previous.until:
            self.scope.pauses[reason] = PauseState(until=until, key_id=key_id)
        for hypothesis, state in self._tests:
            if is_paused_by(reason, hypothesis.needs_single_images):
                self._discard_evidence(state)

    def observe(self, unit: Unit, started_at: float) -> None:
        """Bet on the next sampled unit, whose first image arrived at `started_at`."""
        state, image_count = self.state, len(unit.images)
        if not (self.needs_group_sizes or unit.is_group):
            state.ungrouped_count += image_count
            return
        self.record_group(image_count, started_at, pause_until=started_at)
        if not state.unit_count:
            # A replay starts from the initial state, which would restore a discarded start time.
            self._discard_excluded_evidence(-math.inf)
        state.unit_count += 1
        state.unknown_count += sum(image.y_true is None for image in unit.images)
        start_weight, size_limit = get_start_weight(state.unit_count), self.size_limit or 1
        if not self._is_oversized(image_count):
            for hypothesis, hypothesis_state in self._tests:
                if image_count == 1 or not hypothesis.needs_single_images:
                    hypothesis.observe(hypothesis_state, unit, start_weight, size_limit)
        self._discard_excluded_evidence(started_at)

    @property
    def e_value(self) -> float:
        """The largest e-value of any hypothesis."""
        return max(state.e_process.e_value for _, state in self._tests)

    @property
    def alarm_threshold(self) -> float:
        """The e-value that raises an alarm. Each hypothesis has an equal part of the level."""
        return len(self._tests) / self.state.level

    @property
    def has_alarm(self) -> bool:
        return self.e_value >= self.alarm_threshold

    @property
    def max_e_value_hypothesis(self) -> str:
        return str(max(self._tests, key=lambda test: test[1].e_process.e_value)[0])

    def get_pauses(self, next_unit_at: float) -> list[Pause]:
        """The reasons why a unit that begins at `next_unit_at` is not tested in full."""
        sizes = {"max_group_size": self.scope.max_group_size, "size_limit": self.size_limit}
        return [
            Pause(
                reason=reason,
                detail=PAUSE_DETAILS[reason].format(**sizes)
                + (f" Last caused by the API key `{pause.key_id}`." if pause.key_id else ""),
                until=datetime.fromtimestamp(pause.until, UTC),
                key=pause.key_id,
            )
            for reason, pause in self.scope.pauses.items()
            if next_unit_at <= pause.until
        ]

    def get_target_statuses(self, next_unit_at: float) -> list[TargetStatus]:
        """The status of each hypothesis. `next_unit_at` is as in `get_pauses`."""
        reasons = [pause.reason for pause in self.get_pauses(next_unit_at)]
        return [
            TargetStatus(
                target=hypothesis.target_text,
                subgroup=hypothesis.subgroup,
                tolerance=round(hypothesis.target.tolerance, 12),
                evidence=state.e_process.e_value,
                trials=(totals := state.totals).observations,
                failure_rate=totals.failures / totals.trials if totals.trials else None,
                paused=any(is_paused_by(each, hypothesis.needs_single_images) for each in reasons),
            )
            for hypothesis, state in self._tests
        ]

    def _is_oversized(self, image_count: int) -> bool:
        return image_count > 1 and image_count > (self.size_limit or math.inf)

    def _restart_if_limit_rose(self, previous_limit: int | None, at: float) -> None:
        """Keep only the start times after `at`, for which the new limit is fixed in advance."""
        if self.size_limit != previous_limit:
            self.scope.limit_raised_at = max(at, self.scope.limit_raised_at or at)
            for _, state in self._tests:
                self._discard_evidence(state)

    def _discard_excluded_evidence(self, started_at: float) -> None:
        for hypothesis, state in self._tests:
            excluded_until = self.scope.get_excluded_until(hypothesis.needs_single_images)
            if excluded_until is not None and started_at <= excluded_until:
                self._discard_evidence(state)

    def _discard_evidence(self, state: HypothesisState) -> None:
        # The next unit's start time is dropped too: in the proof it begins after the last unit.
        state.e_process.discard_wealth(get_start_weight(self.state.unit_count + 1))
