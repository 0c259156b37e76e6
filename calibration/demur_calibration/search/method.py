"""A calibration method with its settings: dispatches to a search and builds the policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from demur_calibration.baselines import bisection, grid
from demur_calibration.options import CalibrationOptions
from demur_calibration.policy import Counts, Policy, Provisional, build_bounds
from demur_calibration.sample import Sample
from demur_calibration.search import grouped, grouped_monotone, iid, strictest_site
from demur_calibration.search.best_bound import search_best_bound
from demur_calibration.search.constraints import meets_min_class_coverage
from demur_calibration.search.group_counts import MeanBound
from demur_calibration.stats.confidence_bounds import compute_mean_upper_bound, compute_min_trials
from demur_calibration.stats.poisson_binomial import compute_poisson_binomial_bound
from demur_calibration.targets import PolicySpec, Target, sort_targets
from demur_calibration.thresholds import Thresholds
from demur_core.errors import BadInput

# Increment with any change that gives different thresholds on the same data. Earlier revisions
# stay, to verify their certificates. Revision 1 differs only by group: it always has a pilot, and
# bounds a mean by a mixture of bets.
METHOD_REVISION = 2
_BASELINE_SEARCHES = {
    "dichotomy": bisection.search_thresholds,
    "grid": grid.search_thresholds,
    "hoeffding": grid.search_hoeffding_thresholds,
}


@dataclass(frozen=True)
class Method:
    """A method's name, its error probability `delta`, its pilot's seed, and its revision."""

    name: str
    delta: float
    seed: int
    revision: int = METHOD_REVISION

    @classmethod
    def from_options(cls, options: CalibrationOptions) -> Self:
        """Return the method that `options` select."""
        return cls(options.method, options.delta, options.seed)

    def find_policy(self, sample: Sample, spec: PolicySpec, unit: str) -> Policy | None:
        """Search for a policy that meets `spec`.

        Args:
            sample: The calibration data. If it has `sites`, the policy is a provisional one for an
                unseen site, and `spec` must have passed the validation of `CalibrationOptions`.
            spec: The targets, and optionally the metric whose bound is optimised.
            unit: The name of the unit of independence, which the policy records.

        Returns:
            None if no thresholds pass on `sample`.

        Raises:
            BadInput: This method does not support `spec`, or the groups or subgroups of `sample`.
        """
        targets, objective = spec.targets, spec.objective_metric
        provisional, delta = None, self.delta
        if sample.sites:
            search_site = partial(self._search_thresholds, targets=targets)
            thresholds = strictest_site.search_thresholds(sample, search_site)
            provisional = Provisional(
                site_count=len(sample.sites),
                site_probability=strictest_site.compute_site_probability(len(sample.sites)),
            )
            delta = round(delta + provisional.site_probability, 12)
        elif not objective:
            thresholds = self._search_thresholds(sample, targets)
        elif self.name != "demur":
            raise BadInput(f"best needs the method demur, not {self.name}")
        elif best := search_best_bound(
            sample, objective, targets[0], self.delta, self.seed, self._mean_bound
        ):
            thresholds, targets = best.thresholds, sort_targets([best.target, *targets])
        else:
            return None
        if thresholds is None:
            return None
        pair = (thresholds.negative, thresholds.positive)
        return Policy(
            thresholds=thresholds,
            bounds=build_bounds(targets),
            counts=Counts.from_array(sample.count_cells(*pair)),
            subgroups={
                name: Counts.from_array(sample.select_rows(mask).count_cells(*pair))
                for name, mask in sample.subgroups.items()
            },
            delta=delta,
            unit=unit,
            best=objective.name if objective else None,
            provisional=provisional,
        ).with_kind(sample.kind.name)

    def compute_min_unit_count(self, sample: Sample, spec: PolicySpec, target: Target) -> int:
        """Return the units with trials that `target` of `spec` needs, even with no failure."""
        if sample.groups is None:
            return compute_min_trials(target.tolerance, self.delta)
        if spec.objective_metric or self._needs_pilot(spec.targets):
            return grouped.compute_min_group_count(target.tolerance, self.delta)
        delta = grouped_monotone.allocate_delta(spec.targets, self.delta)[target]
        return compute_min_trials(target.tolerance, delta)

    @property
    def _mean_bound(self) -> MeanBound:
        return compute_mean_upper_bound if self.revision == 1 else compute_poisson_binomial_bound

    def _needs_pilot(self, targets: Sequence[Target]) -> bool:
        return self.revision == 1 or not grouped_monotone.supports_targets(targets)

    def _search_thresholds(self, sample: Sample, targets: Sequence[Target]) -> Thresholds | None:
        if self.name in _BASELINE_SEARCHES:
            result = _BASELINE_SEARCHES[self.name](sample, targets, self.delta)
            if result and meets_min_class_coverage(sample, result.negative, result.positive):
                return result
            return None
        if sample.groups is None:
            return iid.search_thresholds(sample, targets, self.delta)
        if self._needs_pilot(targets):
            return grouped.search_thresholds(
                sample, targets, self.delta, self.seed, self._mean_bound
            )
        return grouped_monotone.search_thresholds(sample, targets, self.delta, self._mean_bound)
