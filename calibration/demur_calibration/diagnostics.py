"""Diagnostics of a failed calibration: the nearest feasible targets and the sample size needed."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy import special

from demur_calibration.certificate import DeltaSpent, format_delta_spent
from demur_calibration.sample import Sample
from demur_calibration.search.constraints import (
    MIN_CLASS_COVERAGE,
    meets_min_class_coverage,
)
from demur_calibration.search.method import Method
from demur_calibration.target_text import format_target, substitute_labels
from demur_calibration.targets import PolicySpec, Target
from demur_calibration.thresholds import ACCEPT_ALL, Thresholds
from demur_core.score import DEFAULT_LABELS

MAX_SIMULATED_ROWS = 400_000
MAX_SIMULATED_GROUPS = 30_000
_MAX_RELAXATION_LOG_ODDS = 8
_RELAXATION_BISECTION_STEPS = 9
_SIZE_BISECTION_STEPS = 5
_MAX_REPORTED_DEFICITS = 5


@dataclass(frozen=True)
class InfeasibilityReport:
    """Why `method` found no policy for `spec` on `sample`.

    The diagnostics repeat the search many times, so they are computed lazily.
    """

    sample: Sample = field(repr=False)
    spec: PolicySpec
    method: Method
    unit: str
    labels: tuple[str, str] = DEFAULT_LABELS
    policy_name: str | None = None
    delta_spent: DeltaSpent | None = None

    @cached_property
    def certifiable(self) -> tuple[Target, ...] | None:
        """The nearest targets that pass, or None.

        All targets are relaxed by the same log odds; then each is restored if the rest still pass.
        """
        low, high = 0.0, float(_MAX_RELAXATION_LOG_ODDS)
        feasible_targets = None
        for _ in range(_RELAXATION_BISECTION_STEPS):
            middle = (low + high) / 2
            targets = tuple(_relax_target(target, middle) for target in self.spec.targets)
            if self._is_certifiable(self.sample, targets):
                feasible_targets, high = targets, middle
            else:
                low = middle
        if feasible_targets is None:
            return None
        for index, requested in enumerate(self.spec.targets):
            targets = (*feasible_targets[:index], requested, *feasible_targets[index + 1 :])
            if self._is_certifiable(self.sample, targets):
                feasible_targets = targets
        return feasible_targets

    def get_certifiable_targets(self) -> list[str] | None:
        """Return `certifiable` as strings."""
        return None if self.certifiable is None else list(map(str, self.certifiable))

    def estimate_additional_cases(self) -> int | None:
        """Return `estimate_additional_count` for the rows of the sample."""
        return self.estimate_additional_count(len(self.sample))

    def estimate_additional_count(self, current_count: int) -> int | None:
        """Estimate how many rows or groups must be added to `current_count` for the spec to pass.

        Returns:
            The count, rounded up to two significant digits; None if no simulated size passes.
        """
        if self._size_factor is None:
            return None
        additional_count = math.ceil(current_count * (self._size_factor - 1))
        step: int = 10 ** max(len(str(additional_count)) - 2, 0)
        return -(-additional_count // step) * step

    def __str__(self) -> str:
        name = f" (policy {self.policy_name})" if self.policy_name else ""
        size = f"{len(self.sample):,} samples"
        if self.sample.groups is not None:
            size += f" of {self.sample.unit_count:,} {self.unit}s"
        if self.sample.sites:
            size += f", at each of {len(self.sample.sites)} sites separately"
        lines = [
            f"cannot certify {_format_spec(self.spec)}{name} at δ = {self.method.delta:g} "
            f"from {size}."
        ]
        if not meets_min_class_coverage(self.sample, ACCEPT_ALL, ACCEPT_ALL):
            lines.append(
                "The model does not predict both classes here, and a policy must "
                f"accept at least {MIN_CLASS_COVERAGE:.0%} of each."
            )
        else:
            lines += self._format_sample_deficits()
            lines += [self._format_additional_size(), self._format_certifiable_targets()]
        if self.delta_spent:
            lines.append(format_delta_spent(self.delta_spent))
        return "\n".join(lines)

    @cached_property
    def _size_factor(self) -> float | None:
        """The factor by which the sample must grow, if new data have the same distribution."""
        low, high = 1.0, 2.0
        while not self._is_certifiable(_replicate_sample(self.sample, high), self.spec.targets):
            low, high = high, 2 * high
            if high > self._max_size_factor:
                return None
        for _ in range(_SIZE_BISECTION_STEPS):
            middle = (low + high) / 2
            if self._is_certifiable(_replicate_sample(self.sample, middle), self.spec.targets):
                high = middle
            else:
                low = middle
        return high

    @property
    def _max_size_factor(self) -> int:
        factor = MAX_SIMULATED_ROWS / len(self.sample)
        if self.sample.groups is not None:
            factor = min(factor, MAX_SIMULATED_GROUPS / self.sample.unit_count)
        return int(2 ** math.floor(math.log2(max(factor, 2))))

    def _is_certifiable(self, sample: Sample, targets: tuple[Target, ...]) -> bool:
        if not all(0 < target.level < 1 for target in targets):
            return False
        return bool(self.method.find_policy(sample, replace(self.spec, targets=targets), self.unit))

    def _format_sample_deficits(self) -> list[str]:
        """Describe the constraints that have too few trials to pass even with no failures."""
        lines = []
        accept_all = Thresholds(negative=ACCEPT_ALL, positive=ACCEPT_ALL)
        whole_table = np.ones(len(self.sample), dtype=np.bool_)
        masks = self.sample.sites or {"the table": whole_table, **self.sample.subgroups}
        for (population_name, mask), target in product(masks.items(), self.spec.targets):
            metric = target.metric
            min_count = self.method.compute_min_unit_count(self.sample, self.spec, target)
            trials = metric.count_trials(
                self.sample.select_rows(mask).count_cells_by_unit(accept_all)
            )
            unit_count = int(np.count_nonzero(trials))
            if unit_count < min_count and not target.prevalence:
                denominator = substitute_labels(metric.denominator_text, self.labels)
                failure_name = "error" if metric.is_error_rate else "abstention"
                units = (
                    "of them" if self.sample.groups is None else f"{self.unit}s with such samples"
                )
                lines.append(
                    f"{format_target(target)} is measured on {denominator}. "
                    f"Even with no {failure_name} it needs {min_count:,} {units}; "
                    f"{population_name} has {unit_count:,}."
                )
        return lines[:_MAX_REPORTED_DEFICITS]

    def _format_additional_size(self) -> str:
        row_count = self.estimate_additional_count(len(self.sample))
        unit_count = self.estimate_additional_count(self.sample.unit_count)
        plan_hint = "`demur plan` estimates the probability of success."
        if row_count is None or unit_count is None:
            return (
                f"Even {self._max_size_factor:,} copies of these data would not pass. Unless that "
                f"is due to sampling error, it needs a better model or a looser target; {plan_hint}"
            )
        size = f"{row_count:,} more samples"
        if self.sample.groups is not None:
            size = f"{unit_count:,} more {self.unit}s ({size})"
        return f"About {size} are needed, if they have the same distribution; {plan_hint}"

    def _format_certifiable_targets(self) -> str:
        if not self.certifiable:
            return "No looser target is certifiable from these data either."
        relaxed_spec = replace(self.spec, targets=self.certifiable)
        policy = self.method.find_policy(self.sample, relaxed_spec, self.unit)
        assert policy
        return (
            f"Certifiable from these data: {_format_spec(relaxed_spec)}, "
            f"at a coverage of about {policy.coverage:.0%}. "
            "A target selected from these data needs new data to keep the stated δ."
        )


def _format_spec(spec: PolicySpec) -> str:
    targets = " and ".join(map(format_target, spec.targets))
    if spec.objective_metric:
        return f"a bound on {spec.objective_metric.name} at {targets}"
    return targets


def _relax_target(target: Target, log_odds: float) -> Target:
    tolerance = special.expit(special.logit(target.tolerance) + log_odds)
    return target.with_rounded_tolerance(tolerance, digits=2)


def _replicate_sample(sample: Sample, factor: float) -> Sample:
    """Return whole copies of `sample` and a random part of one more: `factor` times its units."""
    order = np.random.default_rng(0).permutation(sample.unit_count)
    return sample.resample(np.resize(order, math.ceil(factor * sample.unit_count)))
