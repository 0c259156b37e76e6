"""Request and response models of site samples, which lead to a certificate for one site."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from demur_calibration.options import MIN_DELTA, CalibrationOptions
from demur_calibration.site_design import SiteDesign
from demur_core.constants import DEFAULT_DELTA, LabelScope
from demur_service.schemas.jobs import JobBase

MAX_SITE_SAMPLE_UNITS = 20_000

SiteSampleStatus = Literal[
    "sampling",
    "sampled",
    "scoring",
    "labelling",
    "labelled",
    "calibrating",
    "certified",
    "activated",
    "failed",
    "cancelled",
]


class SiteSampleRequest(BaseModel):
    """What is fixed before the first image is sampled."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    key: str | None = Field(None, pattern=r"^[ -~]{1,256}$")
    """The id of the site's API key. Default: all keys of the deployment."""
    target: list[str] = Field(min_length=1, max_length=16, examples=[["fnr<=0.05"]])
    delta: float = Field(DEFAULT_DELTA, ge=MIN_DELTA, le=0.5)
    unit: Literal["image", "patient"]
    """`patient` samples whole groups, and `image` states that no two images are of one patient."""
    units: int = Field(ge=1, le=MAX_SITE_SAMPLE_UNITS)
    """The number of images or groups to sample."""
    rate: float = Field(1, gt=0, le=1)
    """The probability that a unit is sampled. A lower one spreads the sample over more time."""
    population: str = Field(min_length=1, max_length=2000)
    """A description of the site's images, which every response will show."""
    label_all: bool = False
    """Label both predicted classes, even if the targets need only one."""
    store_images: Literal[True]
    """Consent to storing the sampled images' pixels for `keep_images_s`."""

    def build_design(self) -> SiteDesign:
        """Return a design with a new seed. Raises BadInput for invalid targets or too few units."""
        unit_option = {"unit": "image"} if self.unit == "image" else {"group_by": "patient"}
        options = CalibrationOptions.from_options(
            target=self.target, delta=self.delta, population=self.population, **unit_option
        )
        return SiteDesign.create(options, self.units, "all" if self.label_all else None)


class LabelProgress(BaseModel):
    """How many of the required labels there are. It reveals nothing of their values."""

    required: int
    labelled: int
    unknown: int = Field(description="Labelled `unknown`, which counts as an error of the model.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def remaining(self) -> int:
        return self.required - self.labelled

    def __str__(self) -> str:
        text = f"Labelled: {self.labelled:,} of {self.required:,}. Remaining: {self.remaining:,}."
        if self.unknown:
            text += f" Unknown, and counted as errors: {self.unknown:,}."
        return text


class SiteSampleState(BaseModel):
    """A site sample's design and progress."""

    id: str
    created_at: datetime
    status: SiteSampleStatus
    problem: str | None = Field(description="Why the status is `failed`.")
    deployment: str = Field(description="The deployment whose traffic is sampled.")
    key: str | None
    target: list[str]
    delta: float
    unit: Literal["image", "patient"]
    population: str
    label_scope: LabelScope
    units: int
    sampled_units: int
    sampled_images: int
    closes_at: datetime | None = Field(description="When the last sampled group is complete.")
    images_expire_at: datetime | None = Field(description="When the oldest pixels are deleted.")
    labels: LabelProgress | None = Field(description="Null until the sample is scored.")
    job: JobBase | None = Field(description="The latest scoring or calibration, with its error.")
    certificate: str | None
    activated_in: str | None = Field(description="The deployment that serves the certificate.")


class SiteSampleList(BaseModel):
    samples: list[SiteSampleState]
