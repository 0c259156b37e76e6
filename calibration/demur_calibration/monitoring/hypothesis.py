"""One target in one subgroup at one prevalence, and how a unit becomes a bet against it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import Field

from demur_calibration.metrics import NEGATIVE_CELLS, POSITIVE_CELLS, Cell
from demur_calibration.monitoring.e_process import EProcess
from demur_calibration.monitoring.sampling_unit import AuditedImage, Unit
from demur_calibration.monitoring.stored import StoredState, make_stored_field
from demur_calibration.policy import Policy
from demur_calibration.target_text import format_percent
from demur_calibration.targets import Target

_CELLS_BY_CLASS = (NEGATIVE_CELLS, POSITIVE_CELLS)


class Sums(StoredState):
    observations: int = 0
    failures: float = 0.0
    trials: float = 0.0

    def add(self, observations: int, failures: float, trials: float) -> None:
        self.observations += observations
        self.failures += failures
        self.trials += trials


class ClassPool(Sums):
    """The observations of one true class in the current step, at a stated prevalence."""

    unknown_count: int = 0
    """Images with an unknown label, which may belong to this class."""
    min_unknown_excess: float = 1.0
    """The least excess that those images can bring. No excess is above 1."""

    def get_min_excess(self, tolerance: float, is_averaged: bool) -> float:
        """The least mean excess over all assignments of the unknown labels.

        `is_averaged` says that unknown images can only join the mean, and not replace it.
        """
        total = self.failures - tolerance * self.trials
        alternative = self.min_unknown_excess
        if is_averaged:
            count = self.observations + self.unknown_count
            alternative = (total + self.unknown_count * alternative) / count
        return min(total / self.observations, alternative)


def _make_pools() -> tuple[ClassPool, ClassPool]:
    return ClassPool(), ClassPool()


class HypothesisState(StoredState):
    e_process: EProcess = make_stored_field("wager")
    totals: Sums = make_stored_field("seen", default_factory=Sums)
    pools: tuple[ClassPool, ClassPool] = Field(default_factory=_make_pools)


@dataclass(frozen=True)
class Hypothesis:
    """The null hypothesis that `target` holds. Its `str` is the key of its stored state."""

    target: Target
    subgroup: str | None
    prevalence: float | None
    by_image: bool

    @property
    def target_text(self) -> str:
        suffix = f" at a prevalence of {format_percent(self.prevalence)}" if self.prevalence else ""
        return f"{self.target}{suffix}"

    def __str__(self) -> str:
        return f"{self.target_text} in {self.subgroup}" if self.subgroup else self.target_text

    @property
    def needs_single_images(self) -> bool:
        """Whether groups of several images leave it without a valid test."""
        return self.by_image and self.prevalence is not None

    def create_state(self) -> HypothesisState:
        return HypothesisState(e_process=EProcess.from_tolerance(self.target.tolerance))

    def observe(
        self, state: HypothesisState, unit: Unit, start_weight: float, size_limit: int
    ) -> None:
        """Update `state` with `unit`.

        `start_weight` is the total weight of the start times so far. With bounds on images,
        `size_limit` is at least the size of `unit`, and was fixed before `unit` began.
        """
        images = [
            image
            for image in unit.images
            if self.subgroup is None or self.subgroup in image.subgroups
        ]
        if self.prevalence:
            self._observe_by_class(state, images, start_weight, self.prevalence)
            return
        cells = [image.get_best_cell(self.target.metric) for image in images]
        failures, trials = self._count_failures_and_trials(cells)
        if not trials:  # The wealth would not change, so the start times can be added later.
            return
        if not self.by_image:
            failures, trials, size_limit = failures / trials, 1, 1
        state.e_process.add_start_weight(start_weight)
        state.e_process.update_wealth((failures - self.target.tolerance * trials) / size_limit)
        state.totals.add(trials, failures, trials)

    def _observe_by_class(
        self,
        state: HypothesisState,
        images: Sequence[AuditedImage],
        start_weight: float,
        prevalence: float,
    ) -> None:
        """Once both true classes have occurred, bet on their rates, weighted by `prevalence`."""
        had_observations = [bool(pool.observations) for pool in state.pools]
        for y_true, pool in enumerate(state.pools):
            # A group's rates may depend on its classes, and so on when the step ends.
            if self.by_image or not pool.observations:
                self._add_to_pool(pool, images, y_true)
        if not all(pool.observations for pool in state.pools):
            return
        metric, excess, max_successes = self.target.metric, 0.0, 0.0
        for y_true, weight in enumerate((1 - prevalence, prevalence)):
            pool, is_averaged = state.pools[y_true], self.by_image and had_observations[y_true]
            excess += weight * pool.get_min_excess(self.target.tolerance, is_averaged)
            max_successes += weight * bool(
                _CELLS_BY_CLASS[y_true] & metric.denominator_cells - metric.failure_cells
            )
            factor = weight / pool.observations
            state.totals.add(pool.observations, factor * pool.failures, factor * pool.trials)
        # Unscaled, the PPV of a rare class would hardly move the wealth.
        state.e_process.update_wealth(excess / max_successes)
        # Afterwards, because the end of a step is not known in advance.
        state.e_process.add_start_weight(start_weight)
        state.pools = _make_pools()

    def _add_to_pool(self, pool: ClassPool, images: Sequence[AuditedImage], y_true: int) -> None:
        # A label that replaced `unknown` would move step boundaries, making a replay a new test.
        labelled = [(image, None if image.was_unknown else image.y_true) for image in images]
        cells = [image.get_cell(y_true) for image, label in labelled if label == y_true]
        failures, trials = self._count_failures_and_trials(cells)
        if cells:
            pool.add(1, failures / len(cells), trials / len(cells))
        unknown_cells = [image.get_cell(y_true) for image, label in labelled if label is None]
        if unknown_cells:
            # The least mean takes in either all unknown images with the least excess, or none.
            excesses = [self._excess_by_cell[cell] for cell in unknown_cells]
            total = failures - self.target.tolerance * trials + len(excesses) * min(excesses)
            mean = total / (len(cells) + len(excesses))
            pool.min_unknown_excess = min(pool.min_unknown_excess, mean)
            pool.unknown_count += len(excesses)

    @cached_property
    def _excess_by_cell(self) -> dict[Cell, float]:
        metric, tolerance = self.target.metric, self.target.tolerance
        return {
            c: (c in metric.failure_cells) - tolerance * (c in metric.denominator_cells)
            for c in Cell
        }

    def _count_failures_and_trials(self, cells: Sequence[Cell]) -> tuple[float, int]:
        metric = self.target.metric
        return sum(map(cells.count, metric.failure_cells)), sum(
            map(cells.count, metric.denominator_cells)
        )


def build_hypotheses(policy: Policy) -> Iterator[Hypothesis]:
    """The hypotheses of `policy`. A range of prevalences needs a test only at its two ends."""
    for subgroup in (None, *policy.subgroups):
        for target in policy.targets:
            stated = target.prevalence
            for prevalence in sorted({stated.low, stated.high}) if stated else [0]:
                yield Hypothesis(target, subgroup, prevalence or None, policy.unit == "image")
