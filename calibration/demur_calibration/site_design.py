"""The design of a site sample, which is fixed before any label is seen."""

import secrets
from typing import Self

from pydantic import Field

from demur_calibration.label_scope import check_label_scope, select_label_scope
from demur_calibration.options import CalibrationOptions
from demur_calibration.stats.confidence_bounds import compute_min_trials
from demur_core.base_model import FrozenModel
from demur_core.constants import LabelScope
from demur_core.errors import BadInput


class SiteDesign(FrozenModel):
    """The targets, the sample size, and the rows that need a label."""

    options: CalibrationOptions
    """Its `seed` also selects the sample."""
    units: int = Field(ge=1)
    """The number of sampled images or groups, with those withheld to fit the input check."""
    label_scope: LabelScope

    @classmethod
    def create(
        cls, options: CalibrationOptions, unit_count: int, label_scope: LabelScope | None = None
    ) -> Self:
        """Return a design with the smallest label scope, unless `label_scope` is given.

        If `options` state no seed, a random one is recorded.

        Raises:
            BadInput: The targets need labels outside `label_scope`, or more than `unit_count`.
        """
        specs = options.parse_policy_specs().values()
        label_scope = label_scope or select_label_scope(specs)
        check_label_scope(label_scope, specs)
        check_unit_count(options, unit_count, "the sample would have")
        if "seed" not in options.model_fields_set:
            options = options.model_copy(update={"seed": secrets.randbits(32)})
        return cls(options=options, units=unit_count, label_scope=label_scope)


def check_unit_count(options: CalibrationOptions, unit_count: int, subject: str) -> None:
    """Raise BadInput if `unit_count` units fail an error target even without errors.

    `subject` precedes `unit_count` in the message.
    """
    for spec in options.parse_policy_specs().values():
        for target in spec.targets:
            min_count = compute_min_trials(target.tolerance, options.delta)
            if unit_count < min_count and target.metric.is_error_rate and not target.prevalence:
                raise BadInput(
                    f"even with no error, {target} needs {min_count:,} independent units in its "
                    f"denominator at δ = {options.delta:g}, and {subject} {unit_count:,}: take a "
                    "larger sample, or a looser target",
                    code="sample_too_small",
                )
