"""Targets such as `fnr<=0.02`, their parsers, and the specification of one policy."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context, Decimal
from typing import Self

from demur_calibration.metrics import METRICS, Metric, get_metric
from demur_core.errors import BadInput

_TARGET_PATTERN = re.compile(r"([a-z]+)\s*(<=|>=|≤|≥|<|>)\s*(.+)")
_FRACTION_PATTERN = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e-\d{1,2})?)\s*(%?)")
# A comma before a letter separates two targets; one before a digit is a decimal comma.
_TARGET_SEPARATOR = re.compile(r"[,;\s]+(?=[A-Za-z])")
# For each predicted class: the metrics that depend on its threshold alone, and monotonically,
# while the other class is accepted in full.
MONOTONE_METRICS = (("fnr", "sensitivity", "miss"), ("fpr", "specificity"))


def parse_fraction(text: str) -> float:
    """Parse `0.02`, `0,02` or `2%`.

    Raises:
        BadInput: `text` is not a number strictly between 0 and 1.
    """
    match = _FRACTION_PATTERN.fullmatch(text.strip().lower().replace(",", "."))
    # Decimal division, so that 1.1% gives the same float as 0.011.
    fraction = float(Decimal(match[1]) / (100 if match[2] else 1)) if match else 0
    if not 0 < fraction < 1:
        raise BadInput(f"{text!r} must be above 0 and below 1: write it like 0.02 or 2%")
    return fraction


@dataclass(frozen=True)
class Prevalence:
    """The range of positive-class fractions over which a target must hold."""

    low: float
    high: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `5%` or `2%..10%`. Raises BadInput for an invalid fraction."""
        endpoints = [parse_fraction(endpoint) for endpoint in text.split("..", 1)]
        return cls(min(endpoints), max(endpoints))


@dataclass(frozen=True)
class Target:
    """The requirement that `metric` is no worse than `level`.

    It applies at `prevalence`, or at the population's own prevalence if that is None.
    """

    metric: Metric
    level: float
    prevalence: Prevalence | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a target such as `fnr<=0.02` or `ppv>=95%`.

        Raises:
            BadInput: The syntax, the metric, the level or the comparison operator is invalid.
        """
        match = _TARGET_PATTERN.fullmatch(text.strip().lower())
        if not match:
            raise BadInput(f"{text!r} is not a target: write one like fnr<=0.02 or ppv>=95%")
        metric_name, operator, level = match.groups()
        target = cls(get_metric(metric_name), parse_fraction(level))
        if (operator[0] in ">≥") != target.metric.higher_is_better:
            raise BadInput(
                f"{text!r} bounds {metric_name} in the wrong direction: did you mean {target}?"
            )
        return target

    @property
    def tolerance(self) -> float:
        """The highest failure rate that meets the target."""
        return 1 - self.level if self.metric.higher_is_better else self.level

    def with_tolerance(self, tolerance: float) -> Self:
        """Return a copy whose level corresponds to the failure rate `tolerance`."""
        level = 1 - tolerance if self.metric.higher_is_better else tolerance
        return replace(self, level=round(level, 12))

    def with_rounded_tolerance(self, tolerance: float, digits: int) -> Self:
        """Return a copy with `tolerance`, rounded up to `digits` significant digits."""
        rounded = Context(digits, ROUND_CEILING).create_decimal(repr(round(float(tolerance), 12)))
        return self.with_tolerance(float(rounded))

    def with_prevalence(self, prevalence: Prevalence | None) -> Self:
        """Return a copy at `prevalence`, or this target if its metric does not depend on it."""
        return replace(self, prevalence=prevalence) if self.metric.depends_on_prevalence else self

    def __str__(self) -> str:
        return f"{self.metric.name}{'>=' if self.metric.higher_is_better else '<='}{self.level}"


def parse_targets(
    texts: str | Iterable[str], prevalence: Prevalence | None = None
) -> tuple[Target, ...]:
    """Parse the targets of one policy.

    Args:
        texts: One or more strings, each with one or more targets.
        prevalence: Applied to each target whose metric depends on it.

    Returns:
        The distinct targets, sorted so that the input order cannot affect a search.

    Raises:
        BadInput: A target is invalid, there is none, or two have the same metric.
    """
    texts = [texts] if isinstance(texts, str) else texts
    parts = [part for text in texts for part in _TARGET_SEPARATOR.split(text.strip())]
    targets = {Target.parse(part) for part in parts}
    if not targets:
        raise BadInput("give at least one target, such as fnr<=0.02")
    if len({target.metric for target in targets}) < len(targets):
        raise BadInput(f"a policy takes one target for each metric, not {', '.join(parts)}")
    return sort_targets(target.with_prevalence(prevalence) for target in targets)


def sort_targets(targets: Iterable[Target]) -> tuple[Target, ...]:
    """Return `targets` in the order of `METRICS`."""
    return tuple(sorted(targets, key=lambda target: list(METRICS).index(target.metric.name)))


def are_monotone(targets: Iterable[Target]) -> bool:
    """Return whether every target's true rate is monotone in the same single threshold."""
    names = {target.metric.name for target in targets}
    return any(names <= set(metrics) for metrics in MONOTONE_METRICS)


@dataclass(frozen=True)
class PolicySpec:
    """The requirements on one policy."""

    targets: tuple[Target, ...]
    objective_metric: Metric | None = None
    """If set, `targets` is one minimum coverage, and the search optimises this metric's bound."""

    @classmethod
    def parse(
        cls, texts: Iterable[str], prevalence: Prevalence | None, best: str | None = None
    ) -> Self:
        """Parse targets as `parse_targets` does. `best` names the objective metric.

        Raises:
            BadInput: A target is invalid, or `best` is not an error metric combined with exactly
                one coverage target.
        """
        if not best:
            return cls(parse_targets(texts, prevalence))
        metric = get_metric(best.strip().lower())
        targets = parse_targets(texts, prevalence) if texts else ()
        if [target.metric.name for target in targets] != ["coverage"] or not metric.is_error_rate:
            raise BadInput("best needs an error metric, and one target such as coverage>=0.7")
        return cls(targets, metric)

    def __str__(self) -> str:
        targets = " and ".join(map(str, self.targets))
        if self.objective_metric:
            return f"a bound on {self.objective_metric.name} at {targets}"
        return targets
