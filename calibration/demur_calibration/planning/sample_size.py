"""Power analysis by simulation: the sample size at which calibration succeeds."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from demur_calibration.dataset import build_dataset
from demur_calibration.options import CalibrationOptions
from demur_calibration.planning.populations import AssumedPopulation, PilotPopulation, Population
from demur_calibration.search.method import Method
from demur_calibration.stats.confidence_bounds import compute_lower_bound, compute_upper_bound
from demur_calibration.tables.column_mapping import ColumnMapping
from demur_calibration.tables.score_table import ScoreSource, to_score_table
from demur_calibration.targets import PolicySpec
from demur_core.base_model import FrozenModel
from demur_core.errors import BadInput

MAX_TRIAL_COUNT = 200
MAX_ROWS = 400_000
MAX_GROUPS = 20_000
# Two significant digits, about 6% apart, which is finer than the simulation can resolve.
SAMPLE_SIZES = sorted({int(float(f"{size:.2g}")) for size in np.geomspace(10, MAX_ROWS, 185)})
_SIZES_PER_DOUBLING = 12
_TRIAL_BATCH_SIZE = 5
_EARLY_STOPPING_ALPHA = 0.005


class SampleSizeEstimate(FrozenModel):
    """The sample size that reaches one power, and the coverage at that size."""

    power: float
    """The requested probability of a certificate."""
    units: int | None = None
    """The number of independent units. None if no size up to the limit reaches `power`."""
    cases: int | None = None
    coverage: float | None = None
    """The mean over the trials that were certified."""
    coverage_at_double: float | None = None


class Plan(FrozenModel):
    """Sample size estimates from simulated calibrations. They are not guaranteed."""

    targets: str
    delta: float
    unit: str
    largest_tried: int
    chance_at_largest: float | None = None
    """The power at `largest_tried`, if a requested power was not reached."""
    sizes: list[SampleSizeEstimate]

    def __str__(self) -> str:
        unit_name = "independent samples" if self.unit == "image" else f"{self.unit}s"
        lines = [f"To certify {self.targets} at δ = {self.delta:g}:"]
        for size in self.sizes:
            prefix = f"  with {size.power:.0%} probability:"
            if size.units is None:
                lines.append(f"{prefix} not even with {self.largest_tried:,} {unit_name}")
                continue
            rows = "" if self.unit == "image" else f" ({size.cases:,} samples)"
            lines.append(
                f"{prefix} about {size.units:,} {unit_name}{rows}, at a coverage of "
                f"{size.coverage:.0%}; with twice as many, {size.coverage_at_double:.0%}"
            )
        if self.chance_at_largest is not None:
            lines.append(
                f"At that size, the probability is about {self.chance_at_largest:.0%}. "
                "If the pilot is small, a larger one reduces the uncertainty."
            )
        lines.append(
            f"Estimated from up to {MAX_TRIAL_COUNT} simulated calibrations per size: no guarantee."
        )
        return "\n".join(lines)


@dataclass
class _CalibrationSimulator:
    population: Population
    spec: PolicySpec
    method: Method
    on_trial: Callable[[], object]
    coverages_by_size: dict[int, list[float]] = field(default_factory=dict)

    def run_trials(self, unit_count: int, trial_count: int) -> list[float]:
        """Return the coverage of each trial, or 0 where it was not certified. Trials are cached."""
        coverages = self.coverages_by_size.setdefault(unit_count, [])
        for trial in range(len(coverages), trial_count):
            rng = np.random.default_rng([self.method.seed, trial])
            sample = self.population.draw_sample(unit_count, rng)
            policy = self.method.find_policy(sample, self.spec, self.population.unit)
            coverages.append(policy.coverage if policy else 0)
            self.on_trial()
        return coverages[:trial_count]

    def has_power(self, unit_count: int, power: float) -> bool:
        """Return whether `unit_count` reaches `power`. Stops once the interval excludes `power`."""
        for trial_count in range(_TRIAL_BATCH_SIZE, MAX_TRIAL_COUNT + 1, _TRIAL_BATCH_SIZE):
            success_count = np.count_nonzero(self.run_trials(unit_count, trial_count))
            low = compute_lower_bound(success_count, trial_count, _EARLY_STOPPING_ALPHA)
            high = compute_upper_bound(success_count, trial_count, _EARLY_STOPPING_ALPHA)
            if not low < power < high:
                break
        return bool(success_count >= power * trial_count)

    def estimate_power(self, unit_count: int) -> float:
        coverages = np.array(self.run_trials(unit_count, MAX_TRIAL_COUNT // 5))
        return round(float(np.mean(coverages > 0)), 2)

    def estimate_coverage(self, unit_count: int) -> float:
        coverages = self.run_trials(unit_count, MAX_TRIAL_COUNT // 5)
        return round(float(np.mean([coverage for coverage in coverages if coverage] or [0])), 3)

    def build_estimate(self, unit_count: int, power: float) -> SampleSizeEstimate:
        return SampleSizeEstimate(
            power=power,
            units=unit_count,
            cases=round(unit_count * self.population.rows_per_unit),
            coverage=self.estimate_coverage(unit_count),
            coverage_at_double=self.estimate_coverage(2 * unit_count),
        )


def estimate_sample_sizes(
    population: Population,
    spec: PolicySpec,
    method: Method,
    powers: Sequence[float] = (0.8, 0.9),
    on_trial: Callable[[], object] = lambda: None,
) -> Plan:
    """Find the smallest sample size for each of `powers`, by doubling and then bisection.

    Args:
        population: The source of simulated calibration sets.
        spec: The targets to certify.
        method: The calibration method. Its seed also seeds the simulation.
        powers: The required probabilities of a certificate.
        on_trial: Called after each simulated calibration.
    """
    max_units = MAX_ROWS / population.rows_per_unit
    if population.unit != "image":
        max_units = min(max_units, MAX_GROUPS)
    sizes = [size for size in SAMPLE_SIZES if size <= max_units] or SAMPLE_SIZES[:1]
    simulator = _CalibrationSimulator(population, spec, method, on_trial)
    estimates, low, last_index = [], 0, len(sizes) - 1
    for power in sorted(powers):
        has_power = partial(simulator.has_power, power=power)
        high = low
        while high < last_index and not has_power(sizes[high]):
            low, high = high, min(high + _SIZES_PER_DOUBLING, last_index)
        index = bisect_left(sizes, True, low, high + 1, key=has_power)
        if index <= last_index:
            estimates.append(simulator.build_estimate(sizes[index], power))
        else:
            estimates.append(SampleSizeEstimate(power=power))
        low = min(index, last_index)
    return Plan(
        targets=str(spec),
        delta=method.delta,
        unit=population.unit,
        largest_tried=sizes[-1],
        chance_at_largest=None if estimates[-1].units else simulator.estimate_power(sizes[-1]),
        sizes=estimates,
    )


def plan(
    targets: str | Iterable[str],
    pilot: ScoreSource | None = None,
    *,
    accuracy: float | str | None = None,
    on_trial: Callable[[], object] = lambda: None,
    **kwargs: Any,
) -> Plan:
    """Estimate the sample sizes that certify `targets` with 80% and 90% probability.

    Args:
        targets: Targets such as `fnr<=0.02`.
        pilot: A score table to resample. Without it, the population is a binormal model.
        accuracy: The default of both `sensitivity` and `specificity`.
        on_trial: Called after each simulated calibration.
        **kwargs: The binormal model's `sensitivity`, `specificity`, `positive_share`,
            `cases_per_patient` and `correlation`, and the options of `demur.calibrate`.

    Raises:
        BadInput: An option is invalid, or not exactly one of a pilot and assumptions is given.
    """
    assumptions = {name: kwargs.pop(name, None) for name in AssumedPopulation.model_fields}
    for name in ("sensitivity", "specificity"):
        assumptions[name] = accuracy if assumptions[name] is None else assumptions[name]
    columns, labels = ColumnMapping.pop_from_options(kwargs), kwargs.pop("labels", None)
    options = CalibrationOptions.from_options(target=targets, **kwargs)
    population: Population
    if pilot is not None:
        if any(value is not None for value in assumptions.values()):
            raise BadInput("give a pilot table or assumptions, not both")
        dataset = build_dataset(
            to_score_table(pilot, labels, columns),
            options.kind,
            options.group_by,
            options.unit,
            options.subgroup,
            site_column=options.strictest_site,
        )
        population = PilotPopulation(dataset.sample, dataset.unit)
    elif None in (assumptions["sensitivity"], assumptions["specificity"]):
        raise BadInput("give a pilot table, an accuracy, or a sensitivity and a specificity")
    elif options.subgroup or options.group_by or options.strictest_site:
        raise BadInput(
            "subgroup, group_by and strictest_site name columns, so they need a pilot table"
        )
    else:
        population = AssumedPopulation.from_options(**assumptions)
    spec = options.parse_policy_specs()["default"]
    return estimate_sample_sizes(population, spec, Method.from_options(options), on_trial=on_trial)
