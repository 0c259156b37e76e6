"""The parameters that a worker sends to a job's subprocess."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from demur_calibration.options import CalibrationOptions
from demur_calibration.tables.column_mapping import STANDARD_MAPPING, ColumnMapping
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.settings import Settings


class _Task(BaseModel):
    # Omitted if default, so that a retry still matches a request that version 0.1.0 stored.
    deployment: str = Field(DEFAULT_DEPLOYMENT, exclude_if=lambda name: name == DEFAULT_DEPLOYMENT)


class CalibrationTask(_Task):
    """The parameters of a calibration job. Its `deployment` only gives the default model."""

    kind: ClassVar[str] = "calibration"

    options: CalibrationOptions
    source: Literal["scores", "images"]
    model: str | None
    charts: bool = False
    labels: tuple[str, str] | None = Field(None, exclude_if=lambda labels: labels is None)
    columns: ColumnMapping = Field(STANDARD_MAPPING, exclude_if=lambda value: not value.column_keys)


class SlideTask(_Task):
    """The parameters of a slide job."""

    kind: ClassVar[str] = "slide"

    certificate: str
    policy: str
    spacing_um_px: float | None
    reference: str | None


class SiteSampleTask(_Task):
    """One step of the site sample with the id `sample`."""

    kind: ClassVar[str] = "site_sample"

    sample: str
    step: Literal["score", "calibrate"]


# A task's `kind` and field names are stored in the job's row and in its audit records.
type AnyTask = CalibrationTask | SlideTask | SiteSampleTask


class SubprocessSpec(BaseModel):
    """What every subprocess needs. It is sent through a pipe, as `settings` may hold a password."""

    settings: Settings
    directory: Path

    @property
    def upload_path(self) -> Path:
        return self.directory / "upload"


class JobSpec[Task: AnyTask](SubprocessSpec):
    """A queued job, whose subprocess writes its progress and result to the database."""

    job_id: str
    actor: str
    task: Task


class ExplorationSpec(SubprocessSpec):
    """An exploration, which is not queued, and whose subprocess writes its result to files."""

    options: CalibrationOptions
    labels: tuple[str, str] | None
    columns: ColumnMapping = STANDARD_MAPPING

    @property
    def result_path(self) -> Path:
        """The `Exploration` as JSON."""
        return self.directory / "result.json"

    @property
    def attempts_path(self) -> Path:
        """The attempts to record, as JSON lines."""
        return self.directory / "attempts.jsonl"

    @property
    def fingerprints_path(self) -> Path:
        """The pilot's image fingerprints, if the table has image hashes."""
        return self.directory / "fingerprints"

    @property
    def failure_path(self) -> Path:
        """The `ExplorationFailure` as JSON."""
        return self.directory / "failure.json"


class ExplorationFailure(BaseModel):
    """Why an exploration failed, in words that the caller may see."""

    code: str
    message: str
    is_input_error: bool
