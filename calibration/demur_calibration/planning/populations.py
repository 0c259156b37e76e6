"""Population models from which simulated calibration sets are sampled."""

from dataclasses import dataclass, replace
from typing import Annotated, Protocol

import numpy as np
from pydantic import Field
from scipy import special

from demur_calibration.options import FractionOption
from demur_calibration.sample import Sample
from demur_core.base_model import BaseOptions
from demur_core.score import CONFIDENCE_KINDS


class Population(Protocol):
    """A source of random calibration sets."""

    @property
    def unit(self) -> str:
        """The name of the unit of independence."""

    @property
    def rows_per_unit(self) -> float:
        """The mean row count of a unit."""

    def draw_sample(self, unit_count: int, rng: np.random.Generator) -> Sample:
        """Return `unit_count` independent units."""


@dataclass(frozen=True)
class PilotPopulation:
    """A Bayesian bootstrap over the independent units of a pilot sample."""

    sample: Sample
    unit: str

    @property
    def rows_per_unit(self) -> float:
        return len(self.sample) / self.sample.unit_count

    def draw_sample(self, unit_count: int, rng: np.random.Generator) -> Sample:
        # New weights in each call represent the sampling error of the pilot itself.
        weights = rng.dirichlet(np.ones(self.sample.unit_count))
        sample = self.sample.resample(rng.choice(len(weights), size=unit_count, p=weights))
        # A small pilot may contain no errors, so each class gets a pseudocount of 0.5 errors.
        class_sizes = np.bincount(self.sample.y_true, minlength=2)
        is_error = rng.random(len(sample)) < 0.5 / (class_sizes[sample.y_true] + 1)
        return replace(sample, y_pred=np.where(is_error, 1 - sample.y_true, sample.y_pred))


class AssumedPopulation(BaseOptions):
    """The binormal model: the margin is normal in each class, and confidence is its magnitude."""

    sensitivity: FractionOption
    specificity: FractionOption
    positive_share: FractionOption = 0.5
    cases_per_patient: Annotated[int, Field(ge=1, le=10_000)] = 1
    correlation: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The correlation between the margins of one patient's rows, which all have one class."""

    @property
    def unit(self) -> str:
        return "patient" if self.cases_per_patient > 1 else "image"

    @property
    def rows_per_unit(self) -> float:
        return self.cases_per_patient

    def draw_sample(self, unit_count: int, rng: np.random.Generator) -> Sample:
        patients = np.repeat(np.arange(unit_count), self.cases_per_patient)
        y_true = (rng.random(unit_count) < self.positive_share).astype(np.int64)[patients]
        class_means = special.ndtri([1 - self.specificity, self.sensitivity])
        patient_effect = self.correlation**0.5 * rng.normal(size=unit_count)[patients]
        noise = (1 - self.correlation) ** 0.5 * rng.normal(size=len(patients))
        margin = class_means[y_true] + patient_effect + noise
        y_pred = (margin > 0).astype(np.int64)
        groups = patients if self.unit == "patient" else None
        return Sample(y_true, y_pred, abs(margin), CONFIDENCE_KINDS["margin"], groups)
