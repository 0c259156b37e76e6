"""A policy: two confidence thresholds, and the bounds that are certified for them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt, model_validator

from demur_calibration.metrics import (
    ACCEPTED_CELLS,
    METRICS,
    NEGATIVE_CELLS,
    POSITIVE_CELLS,
    Cell,
    sum_cells,
)
from demur_calibration.target_text import describe_target, format_percent, format_provisional_notice
from demur_calibration.targets import Prevalence, Target
from demur_calibration.thresholds import ACCEPT_ALL, Thresholds
from demur_calibration.validation import Bools, Ints, to_class_array, to_confidence_array
from demur_core.base_model import FrozenModel
from demur_core.score import CONFIDENCE_KINDS, DEFAULT_LABELS

OpenUnitInterval = Annotated[float, Field(gt=0, lt=1)]


def _is_none(value: object) -> bool:
    return value is None


class Bound(FrozenModel):
    """A certified bound on one metric: `at_most` or `at_least`."""

    at_most: OpenUnitInterval | None = Field(None, exclude_if=_is_none)
    at_least: OpenUnitInterval | None = Field(None, exclude_if=_is_none)
    prevalence: tuple[OpenUnitInterval, OpenUnitInterval] | None = Field(None, exclude_if=_is_none)
    """The lowest and highest prevalence at which it holds. Absent: the population's own."""

    @classmethod
    def from_target(cls, target: Target) -> Self:
        """Return the stored form of `target`."""
        ends = (target.prevalence.low, target.prevalence.high) if target.prevalence else None
        if target.metric.higher_is_better:
            return cls(at_least=target.level, prevalence=ends)
        return cls(at_most=target.level, prevalence=ends)

    def to_target(self, metric: str) -> Target:
        """Return this bound as a target on the metric named `metric`."""
        prevalence = Prevalence(*self.prevalence) if self.prevalence else None
        return Target(METRICS[metric], self.at_most or self.at_least or 0, prevalence)


def build_bounds(targets: Iterable[Target]) -> dict[str, Bound]:
    """Return the stored form of each target, by metric name."""
    return {target.metric.name: Bound.from_target(target) for target in targets}


class DecisionCounts(FrozenModel):
    """The decisions at a policy's thresholds, for data of which only a part has labels."""

    answered_negative: NonNegativeInt
    answered_positive: NonNegativeInt
    abstained: NonNegativeInt

    @property
    def coverage(self) -> float:
        """The fraction that is answered, or NaN if there are no decisions."""
        answered_count = self.answered_negative + self.answered_positive
        total_count = answered_count + self.abstained
        return answered_count / total_count if total_count else math.nan

    @property
    def decisions(self) -> DecisionCounts:
        """These counts, as `Counts.decisions` gives them."""
        return self


class Counts(FrozenModel):
    """A confusion matrix, with abstentions, at a policy's thresholds."""

    tn: NonNegativeInt
    fp: NonNegativeInt
    fn: NonNegativeInt
    tp: NonNegativeInt
    abstained_negative: NonNegativeInt
    abstained_positive: NonNegativeInt

    @classmethod
    def from_array(cls, counts: Ints) -> Self:
        """Convert an array that is indexed by `Cell`."""
        return cls(**{cell.name.lower(): int(counts[cell]) for cell in Cell})

    @property
    def array(self) -> Ints:
        """The counts, indexed by `Cell`."""
        return np.array([getattr(self, cell.name.lower()) for cell in Cell])

    @property
    def decisions(self) -> DecisionCounts:
        """The counts summed over the true classes."""
        return DecisionCounts(
            answered_negative=self.tn + self.fn,
            answered_positive=self.tp + self.fp,
            abstained=self.abstained_negative + self.abstained_positive,
        )


class Provisional(FrozenModel):
    """The mark of a policy for an unseen site that is exchangeable with the calibration sites."""

    site_count: Annotated[int, Field(ge=2)]
    site_probability: OpenUnitInterval
    """1/(site_count + 1), rounded up: the part of the policy's `delta` that is due to the site."""


@dataclass(frozen=True)
class _ClassLabels:
    """The names that `Policy.accepts` takes. Policies that differ only in them are equal."""

    values: tuple[Any, Any] | None = field(default=None, compare=False)


class Policy(FrozenModel):
    """Thresholds, and the bounds that are certified for them."""

    thresholds: Thresholds
    bounds: Annotated[dict[str, Bound], Field(min_length=1)]
    counts: Counts | DecisionCounts
    """On the calibration data. A confusion matrix only if all of it has labels."""
    subgroups: dict[str, Counts | DecisionCounts] = Field(default_factory=dict)
    """The subgroups in each of which the bounds hold too."""
    delta: OpenUnitInterval
    """The maximum probability that calibration issues this policy with any bound false."""
    unit: str
    """`image`, or the group (such as `patient`) whose average rate is bounded."""
    best: str | None = None
    """The metric whose bound was optimised at the certified coverage, if any."""
    provisional: Provisional | None = Field(None, exclude_if=_is_none)
    """Present if the bounds are for an unseen site."""
    # Not fields: a certificate stores the kind and the labels once for all its policies.
    _kind: str = "score"
    _labels: _ClassLabels = _ClassLabels()

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        for name, bound in self.bounds.items():
            if name not in METRICS or not bound.to_target(name).level:
                raise ValueError(f"{name!r} is not a metric, or has no bound")
            if Bound.from_target(bound.to_target(name)) != bound:
                raise ValueError(f"the bound on {name} has the wrong direction")
        if self.best and (self.best == "coverage" or self.bounds.keys() != {self.best, "coverage"}):
            raise ValueError("with `best`, the bounds must be on that metric and on coverage")
        return self

    @property
    def sampling_delta(self) -> float:
        """The part of `delta` that is due to the sampling of rows, and not of sites."""
        return self.delta - (self.provisional.site_probability if self.provisional else 0)

    @property
    def provisional_notice(self) -> str | None:
        """The caveat of a policy for an unseen site, or None."""
        if not self.provisional:
            return None
        return format_provisional_notice(self.provisional.site_count, self.delta)

    @property
    def targets(self) -> tuple[Target, ...]:
        """The certified bounds, as targets."""
        return tuple(bound.to_target(metric) for metric, bound in self.bounds.items())

    @property
    def coverage(self) -> float:
        """The fraction of the calibration data that is answered. It is an estimate."""
        return self.counts.decisions.coverage

    def accepts(self, y_pred: ArrayLike, confidence: ArrayLike) -> Bools:
        """Return, for each prediction, whether it is answered.

        Args:
            y_pred: The predicted classes, as 0 and 1, or as the labels that were certified.
            confidence: The confidence in each predicted class.

        Raises:
            BadInput: A finite confidence is outside the range of the kind that was certified, as
                a percentage is for `softmax`.
        """
        predicted = to_class_array(y_pred, "y_pred", labels=self._labels.values)
        confidences = to_confidence_array(confidence, like=predicted)
        hint = "give it on the scale used in calibration"
        CONFIDENCE_KINDS[self._kind].check_range(confidences, hint)
        return self.thresholds.accepts(predicted, confidences)

    def with_kind(self, kind: str) -> Self:
        """Return a copy whose `accepts` checks confidences against the range of `kind`."""
        policy = self.model_copy()
        policy._kind = kind
        return policy

    def with_labels(self, labels: tuple[Any, Any] | None) -> Self:
        """Return a copy whose `accepts` takes `labels`, the negative and the positive class."""
        policy = self.model_copy()
        policy._labels = _ClassLabels(labels)
        return policy

    def without_confusion_counts(self) -> Self:
        """Return a copy without the counts that need the label of every row."""
        subgroups = {name: counts.decisions for name, counts in self.subgroups.items()}
        return self.model_copy(update={"counts": self.counts.decisions, "subgroups": subgroups})

    def __str__(self) -> str:
        return format_policy(self, [str(name) for name in self._labels.values or DEFAULT_LABELS])


def format_policy(policy: Policy, labels: Sequence[str] = DEFAULT_LABELS) -> str:
    """Return a policy's bounds, thresholds and coverage, with `labels` as the class names."""
    lines = [f"Certified, except with a probability of at most {format_percent(policy.delta)} (δ):"]
    for target in policy.targets:
        lines.append(f"  {describe_target(target, labels, policy.unit)} ({target})")
    if policy.provisional_notice:
        lines.append(f"  {policy.provisional_notice}")
    if policy.unit != "image":
        lines.append(f"  These bound the average {policy.unit}'s rate, not the rate among images.")
    if policy.subgroups:
        lines.append(f"  {format_subgroups(policy.subgroups)}")
    lines.append("Thresholds:")
    for y_pred, label in enumerate(labels):
        threshold = policy.thresholds.get_threshold(y_pred)
        condition = "always" if threshold == ACCEPT_ALL else f"from a confidence of {threshold:.8g}"
        lines.append(f"  {label} is answered {condition}")
    lines.append("The cost, estimated on the calibration data (not certified):")
    lines += [f"  {line}" for line in _iter_coverage_lines(policy, labels)]
    return "\n".join(lines)


def format_subgroups(names: Iterable[str]) -> str:
    """Return the sentence that lists the subgroups in which a guarantee holds."""
    return f"It holds overall, and in each of {', '.join(names)}."


def _iter_coverage_lines(policy: Policy, labels: Sequence[str]) -> Iterator[str]:
    if isinstance(policy.counts, Counts):
        yield from _iter_confusion_lines(policy, policy.counts.array, labels)
    else:
        yield f"Coverage: it answers {policy.coverage:.1%} of samples, and abstains on the rest."
    for name, counts in policy.subgroups.items():
        yield f"{name}: {counts.decisions.coverage:.1%} answered"


def _iter_confusion_lines(policy: Policy, counts: Ints, labels: Sequence[str]) -> Iterator[str]:
    all_cells = frozenset(Cell)
    class_cells = (NEGATIVE_CELLS, POSITIVE_CELLS)
    overall, negative, positive = (
        _format_rate(counts, cells & ACCEPTED_CELLS, cells) for cells in (all_cells, *class_cells)
    )
    yield (
        f"Coverage: it answers {overall} of samples ({labels[0]} {negative}, "
        f"{labels[1]} {positive}), and abstains on the rest."
    )
    detected, missed, abstained = (
        _format_rate(counts, frozenset({cell}), POSITIVE_CELLS)
        for cell in (Cell.TP, Cell.FN, Cell.ABSTAINED_POSITIVE)
    )
    yield (
        f"Of all {labels[1]} samples, {detected} are found, {missed} missed "
        f"and {abstained} left to a person."
    )
    prevalences = {end for bound in policy.bounds.values() for end in bound.prevalence or ()}
    for prevalence in sorted(prevalences):
        coverage = sum(
            weight * sum_cells(counts, cells & ACCEPTED_CELLS) / max(1, sum_cells(counts, cells))
            for weight, cells in zip((1 - prevalence, prevalence), class_cells, strict=True)
        )
        yield (
            f"Where {format_percent(prevalence)} of samples are {labels[1]}, "
            f"it answers {coverage:.1%}."
        )


def _format_rate(counts: Ints, numerator: frozenset[Cell], denominator: frozenset[Cell]) -> str:
    trial_count = sum_cells(counts, denominator)
    return f"{sum_cells(counts, numerator) / trial_count:.1%}" if trial_count else "none"
