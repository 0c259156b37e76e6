"""What a run knows from all traffic, without labels, about where its test is valid."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from demur_calibration.monitoring.stored import StoredState

type PauseReason = Literal[
    "group_too_large", "groups_at_stated_prevalence", "late_images", "ungrouped_images"
]

PAUSE_DETAILS: dict[PauseReason, str] = {
    "group_too_large": (
        "Groups had up to {max_group_size:,} images, and this run tests groups of up to "
        "{size_limit:,}. If such groups are usual, raise the setting for the largest group "
        "(`largest_group`) and resume, or certify by slide or patient."
    ),
    "groups_at_stated_prevalence": (
        "A bound on images at a stated prevalence cannot be tested on groups of several images. "
        "Other targets are still tested. Certify by slide or patient."
    ),
    "late_images": (
        "Images arrived after their group's window had closed. Lengthen the window "
        "(`group_window_s`) and resume, or send each slide or visit as its own group."
    ),
    "ungrouped_images": (
        "The bounds are on groups, and images arrived without one. Send `group` with every image."
    ),
}


class Pause(BaseModel):
    """A reason why the monitor has no valid test. The policy still answers."""

    reason: PauseReason
    detail: str = Field(description="The cause and its remedy.")
    until: datetime = Field(description="Images that arrive after this time are tested.")
    key: str | None = Field(description="The id of the API key that last caused it, if known.")


class PauseState(StoredState):
    """The latest pause for one reason."""

    until: float
    key_id: str | None = None


class TrafficScope(StoredState):
    """The traffic of one run. A replay of the run keeps it. Times are seconds since the epoch."""

    max_group_size: int = 1
    max_group_key_id: str | None = None
    max_audit_rate: float = 0.0
    limit_raised_at: float | None = None
    """The latest time at which the size limit rose. Earlier bets assumed a lower one."""
    pauses: dict[PauseReason, PauseState] = Field(default_factory=dict)

    def get_excluded_until(self, needs_single_images: bool) -> float | None:
        """The time up to which a hypothesis gets no evidence from new units; None if never."""
        times = [
            pause.until
            for reason, pause in self.pauses.items()
            if is_paused_by(reason, needs_single_images)
        ]
        if self.limit_raised_at is not None:
            times.append(self.limit_raised_at)
        return max(times, default=None)


def is_paused_by(reason: PauseReason, needs_single_images: bool) -> bool:
    """Whether a pause for `reason` applies to a hypothesis."""
    return needs_single_images or reason != "groups_at_stated_prevalence"
