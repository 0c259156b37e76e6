"""Request and response models of monitoring: settings, guarantee statuses and time series."""

import re
from datetime import datetime
from typing import Literal
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field, field_validator

from demur_calibration.monitoring.drift import Drift
from demur_calibration.monitoring.scope import Pause
from demur_calibration.monitoring.sequential_test import (
    DEFAULT_LARGEST_GROUP,
    DEFAULT_LEVEL,
    TargetStatus,
)
from demur_core.base_model import FrozenModel
from demur_service.schemas.reviews import Text

MAX_HISTORY_EVENTS = 100

_DAY_S = 24 * 3600
_PLACEHOLDER = "{reference}"
# The host must end before the placeholder, so that a caller's `reference` cannot change it.
_VIEWER_URL_PATTERN = re.compile(r"https?://[\w.:\[\]-]+[/?#][!-~]*", re.ASCII)


class MonitoringSettings(FrozenModel):
    """A change applies to later decisions. Omitted fields keep their values."""

    model_config = ConfigDict(strict=True)

    audit_rate: float = Field(0.02, ge=0, le=1)
    """The probability that an image, or a whole group, is sampled for audit."""
    viewer_url: str | None = Field(None, max_length=2000)
    """A link to an image for reviewers, such as `https://viewer.example/case/{reference}`."""
    keep_images_s: int = Field(0, ge=0, le=90 * _DAY_S)
    """How long the pixels of queued images are stored for reviewers. 0 stores none."""
    group_window_s: float = Field(_DAY_S / 2, gt=0, le=90 * _DAY_S)
    """A group is the images that arrive within this time of its first."""
    largest_group: int = Field(DEFAULT_LARGEST_GROUP, ge=1, le=10**7)
    """The size limit of groups for bounds on images, read when a run starts."""
    false_alarm_level: float = Field(DEFAULT_LEVEL, ge=1e-9, le=0.5)
    """The maximum probability that a run suspends a true policy, fixed when it starts."""

    @field_validator("viewer_url")
    @classmethod
    def _validate_viewer_url(cls, url: str | None) -> str | None:
        if url is not None and not (_VIEWER_URL_PATTERN.fullmatch(url) and _PLACEHOLDER in url):
            raise ValueError(f"it must have the form https://viewer.example/case/{_PLACEHOLDER}")
        return url

    def build_viewer_url(self, reference: str | None) -> str | None:
        """`viewer_url` with `reference` filled in; None if either is missing."""
        if not (self.viewer_url and reference):
            return None
        return self.viewer_url.replace(_PLACEHOLDER, quote(reference, safe=""))


class Note(BaseModel):
    model_config = ConfigDict(extra="forbid")

    note: Text = Field(description="The reason, for the audit log. Put no patient data in it.")


class PolicyReference(BaseModel):
    certificate: str
    policy: str


class Suspension(BaseModel):
    at: datetime
    actor: str = Field(description="`monitor`, or the id of the admin's key.")
    cause: str
    inherited_from: PolicyReference | None = Field(
        None,
        description="The suspended policy that this one repeats, if it is not suspended itself.",
    )


class GuaranteeEvent(BaseModel):
    """A past suspension or resumption."""

    at: datetime
    actor: str = Field(description="`monitor`, or the id of the admin's key.")
    action: Literal["suspended", "resumed"]
    note: str


class GuaranteeStatus(BaseModel):
    """Counts are of the current run, which began with the first unit or the last resumption."""

    policy: str
    status: Literal["active", "suspended"]
    suspension: Suspension | None
    history: list[GuaranteeEvent] = Field(
        description=f"The latest {MAX_HISTORY_EVENTS} events, newest first."
    )
    monitoring: Literal["running", "paused"] = Field(
        description="`paused` while some target has no valid test. The policy still answers."
    )
    pauses: list[Pause]
    evidence: float = Field(description="The largest e-value of any target; 1 or less is none.")
    alarm_at: float = Field(description="The evidence that suspends the policy.")
    units: int = Field(description="The images or groups that the monitor has observed.")
    waiting_cases: int = Field(description="Sampled images that the monitor has not observed.")
    unlabelled_cases: int = Field(description="The monitor waits at the first of these.")
    unlabelled_since: datetime | None
    group_open_until: datetime | None = Field(
        description="If the next unit waits for a group that is still open: when that closes."
    )
    unknown_cases: int = Field(description="Images labelled `unknown`, which count for the policy.")
    ungrouped_cases: int = Field(
        description="Sampled images without a group, which bounds on groups exclude."
    )
    ignored_labels: int = Field(
        description="Queued images with a label from a client key that is not trusted, in any run."
    )
    withdrawn_labels: int = Field(description="Labels that were replaced or removed, in any run.")
    largest_group: int = Field(description="The setting of that name when this run started.")
    size_limit: int | None = Field(
        description="The size of the largest unit that is tested now. Null for bounds on groups."
    )
    max_group_size: int = Field(description="The size of the largest group, sampled or not.")
    max_group_key: str | None = Field(description="The id of the API key that sent that group.")
    targets: list[TargetStatus]
    drift: Drift
    drifted_keys: list[str] = Field(description="The API keys whose responses are `drifted`.")


class StreamStatus(BaseModel):
    """The drift test on the images of one API key."""

    key: str
    name: str | None
    status: Literal["active", "drifted"]
    drifted_since: datetime | None
    evidence: float = Field(description="From 0 to 1. The key drifts at 1, and recovers at 0.")


class GuaranteeStatusList(BaseModel):
    deployment: str
    certificate: str
    guarantees: list[GuaranteeStatus]
    has_drift_test: bool = Field(description="False if the certificate has no drift reference.")
    streams: list[StreamStatus]


class TimeSeriesPoint(BaseModel):
    """One step, over all replicas. A value is null if the step has no data for it."""

    at: datetime = Field(description="The start of the step.")
    decisions: int
    abstention_rate: float | None
    latency_p50_s: float | None = Field(description="Of single images, under any policy.")
    latency_p95_s: float | None
    latency_p99_s: float | None
    drift: float | None = Field(description="The largest change in a drift indicator, 0 to 1.")
    drifted: bool = Field(description="Whether an indicator has shifted. It changes no response.")


class TimeSeries(BaseModel):
    step_minutes: int
    points: list[TimeSeriesPoint]
