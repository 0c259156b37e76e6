"""Request and response models of review. None reveals the model's answer to a reviewer."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from demur_service.limits import MAX_TEXT_CHARACTERS

MAX_ROW_COUNT = 100_000
"""Counts stop here, because a backlog that nobody labels grows without limit."""
MAX_SKIPPED_CASES = 1000

Text = Annotated[
    str, Field(min_length=1, max_length=MAX_TEXT_CHARACTERS, pattern=r"^[^\x00-\x1f]*$")
]


class QueuedCase(BaseModel):
    id: str = Field(description="The decision's id, to be sent with its label.")
    at: datetime
    deployment: str
    reference: str | None
    viewer_url: str | None
    image_url: str | None = Field(description="Null unless its pixels are stored.")
    labels: Sequence[str] = Field(min_length=2, max_length=2)
    subgroup_columns: tuple[str, ...] = Field(description="Its label must come with these.")
    subgroup_values: dict[str, list[str]] = Field(
        default_factory=dict, description="The valid values of each of `subgroup_columns`."
    )
    label: str | None = Field(None, description="The label that counts, if it has one.")
    subgroups: dict[str, str] = Field(default_factory=dict, description="Those sent with `label`.")


class ReviewQueue(BaseModel):
    cases: list[QueuedCase]
    waiting: int = Field(description=f"On all pages, counted up to {MAX_ROW_COUNT:,}.")
    next: int | None = Field(description="The `after` of the next page.")


class LabelledCases(BaseModel):
    cases: list[QueuedCase]


class LeaseRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    session: Text = Field("default", description="Distinguishes reviewers who share a key.")
    drawn_only: bool = Field(False, description="Only the images that a monitor waits for.")
    prefer: Text | None = Field(None, description="The id to lease, if it is available.")
    skip: list[Text] = Field(
        default_factory=list, max_length=MAX_SKIPPED_CASES, description="Ids not to lease."
    )


class Lease(BaseModel):
    case: QueuedCase | None = Field(description="Null if no image is available.")
    expires_at: datetime | None
    waiting: int = Field(description=f"All images without a label, up to {MAX_ROW_COUNT:,}.")
    priority: int = Field(0, description="Those that a site sample needs, which are leased first.")


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: Text = Field(description="The decision's id.")
    label: Text = Field(description="One of the model's labels, or `unknown`.")
    subgroups: dict[Text, Text] = Field(
        default_factory=dict,
        description="For each subgroup column of the certificate: a certified value or `unlisted`.",
        examples=[{}],
    )
    previous_label: Text | None = Field(
        None,
        description="If present, a reviewer's or admin's request gets 409 unless the queued image "
        "still has this label (null: none). If absent, the last label counts.",
    )


class FeedbackResponse(BaseModel):
    """A recorded label. It does not reveal whether the model agreed."""

    id: str
    label: str
    at: datetime
    ignored: bool = Field(False, description="True for a client key that no admin has trusted.")
    replaced_label: str | None = Field(
        None, description="The different label that this one replaced. Null for client keys."
    )


class LabelSource(BaseModel):
    """A client key, with the number of its labels on queued images."""

    key: str = Field(description="The key's id.")
    name: str
    revoked: bool
    trusted: bool
    counted_labels: int = Field(description=f"Counted up to {MAX_ROW_COUNT:,}.")
    ignored_labels: int = Field(description=f"Counted up to {MAX_ROW_COUNT:,}.")


class LabelSources(BaseModel):
    sources: list[LabelSource]


class TrustChange(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    trusted: bool


class ImageCounts(BaseModel):
    stored: int
    expiring: int = Field(description="Those that the given `keep_images_s` would delete at once.")
