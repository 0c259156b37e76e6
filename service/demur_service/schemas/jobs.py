"""Calibration and slide jobs, as the HTTP interface presents them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

THUMBNAIL_FILE = "thumbnail.jpg"
SLIDE_FILES = {
    THUMBNAIL_FILE: "image/jpeg",
    "overlay.png": "image/png",
    "tiles.geojson": "application/geo+json",
    "tiles.csv": "text/csv",
    "summary.json": "application/json",
}


class JobProgress(BaseModel):
    """The progress of a job within its current stage."""

    stage: str | None = Field(examples=["Scoring"])
    done: int = Field(description="Images or tiles completed in this stage.")
    total: int | None = Field(description="Null until a stage starts, and for a score table.")


class JobBase(BaseModel):
    """The fields that all kinds of job have."""

    id: str
    status: Literal["queued", "running", "succeeded", "failed"]
    created_at: datetime
    progress: JobProgress
    error: str | None = Field(
        description="Why it failed. It may quote the upload, so it expires as results do."
    )
    error_code: str | None = Field(examples=["bad_input"])

    @property
    def is_finished(self) -> bool:
        return self.status in ("succeeded", "failed")


class CalibrationJob(JobBase):
    """A calibration, from its submission to its certificate."""

    certificate: str | None = Field(description="Its id, once the job has succeeded.")


class SlideJob(JobBase):
    """A whole slide, from its upload to the files with its per-tile decisions."""

    reference: str | None
    deployment: str
    certificate: str
    policy: str
    suspended: bool = Field(description="Whether the policy is suspended, which withholds results.")
    summary: dict[str, Any] | None = Field(description="As in `summary.json`.")
    files: list[str] = Field(description="The names of the files that can be downloaded now.")
    expires_at: datetime | None = Field(description="When the files are deleted.")
