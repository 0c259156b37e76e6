"""The options of a calibration, shared by the command line, Python and the service's form."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from demur_calibration.targets import (
    MONOTONE_METRICS,
    PolicySpec,
    Prevalence,
    are_monotone,
    parse_fraction,
)
from demur_core.base_model import BaseOptions
from demur_core.constants import DEFAULT_DELTA, MethodName
from demur_core.errors import BadInput
from demur_core.score import ConfidenceKindName

MIN_DELTA = 1e-9
MAX_POLICIES = 32
_POLICY_PATTERN = re.compile(r"\s*([A-Za-z0-9][\w.-]{0,63})\s*:(.*)", re.ASCII | re.DOTALL)

FractionOption = Annotated[
    float,
    Field(gt=0, lt=1),
    BeforeValidator(lambda value: parse_fraction(value) if isinstance(value, str) else value),
]
StringList = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


def _format_range(value: object) -> object:
    """Python callers may give a number, or a pair of them."""
    if value is None or isinstance(value, str):
        return value
    return "..".join(map(str, value if isinstance(value, Iterable) else [value]))


@contextmanager
def _name_option(name: str) -> Iterator[None]:
    """Prefix a BadInput with the option's `name`, as pydantic does for its own checks."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from error


class CalibrationOptions(BaseOptions):
    """The targets and the parameters of a calibration."""

    target: StringList = Field([])
    """Bounds such as `fnr<=0.02`, which together form the policy `default`."""
    policy: StringList = Field([], max_length=MAX_POLICIES)
    """Further policies, each as `NAME:TARGET,TARGET`."""
    best: str | None = None
    """A metric whose tightest bound is to be found. The only target is then a minimum coverage."""
    delta: FractionOption = Field(DEFAULT_DELTA, ge=MIN_DELTA, le=0.5)
    """The maximum probability of issuing a policy with a false bound."""
    method: MethodName = "demur"
    kind: ConfidenceKindName | None = None
    """The kind of confidence, if the table has no `kind` column. Default: softmax."""
    group_by: str | None = None
    """The column whose values are the unit of the guarantee. `subdirectory` groups a class
    directory laid out as LABEL/PATIENT/IMAGE. Default: `patient`, if the table has that column."""
    unit: Literal["image"] | None = None
    """State that each image is an independent sample. This, `group_by` or a `patient` column is
    required, unless the table has only the standard score columns."""
    subgroup: StringList = Field([])
    """Columns, such as `site`, in each of whose values the targets must hold too."""
    strictest_site: str | None = Field(None, min_length=1)
    """The column of site names. The certificate is then a provisional one for an unseen site: with
    m sites, a bound is false there with a probability of at most 1/(m + 1) + delta."""
    prevalence: Annotated[str | None, BeforeValidator(_format_range)] = None
    """The fraction of positives at which targets must hold: `5%`, or a range as `2%..10%`."""
    population: str = Field("cases like those of the calibration data", max_length=2000)
    """A description of the population that the calibration data was sampled from."""
    demonstration: bool = False
    """Mark the certificate as not for clinical use."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of the method's random split. Each seed that is tried spends δ."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.group_by and self.unit:
            raise ValueError("give either a column to group by or the unit image, not both")
        specs = self.parse_policy_specs()
        if self.strictest_site:
            self._validate_strictest_site(specs.values())
        return self

    def _validate_strictest_site(self, specs: Iterable[PolicySpec]) -> None:
        prefix = "a certificate for an unseen site"
        if self.subgroup or self.method != "demur":
            raise BadInput(f"{prefix} needs the method demur, and takes no subgroups")
        for spec in specs:
            if not are_monotone(spec.targets):
                choices = ", or only on ".join("/".join(names) for names in MONOTONE_METRICS)
                raise BadInput(
                    f"{prefix} cannot cover {spec}: a stricter threshold can make that false. "
                    f"A policy must have targets only on {choices}. For other targets, calibrate "
                    "on the new site's own data"
                )

    def parse_policy_specs(self) -> dict[str, PolicySpec]:
        """Return the targets of each policy, by name.

        Raises:
            BadInput: A target or a policy is invalid or duplicated, or there is none.
        """
        with _name_option("prevalence"):
            prevalence = Prevalence.parse(self.prevalence) if self.prevalence else None
        specs = {}
        if self.target or self.best:
            specs["default"] = PolicySpec.parse(self.target, prevalence, self.best)
        for text in self.policy:
            match = _POLICY_PATTERN.fullmatch(text)
            if not match:
                raise BadInput(f"{text!r} is not a policy like screen:fnr<=2%,fpr<=10%")
            if match[1] in specs:
                raise BadInput(f"the policy {match[1]} is given twice")
            with _name_option("policy"):
                specs[match[1]] = PolicySpec.parse([match[2]], prevalence)
        if not specs:
            raise BadInput("give at least one target, such as fnr<=0.02")
        return specs
