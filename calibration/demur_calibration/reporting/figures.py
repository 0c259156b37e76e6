"""The charts of one policy, each with its caption."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from demur_calibration.estimates import ConfusionCounts
from demur_calibration.metrics import METRICS, Metric
from demur_calibration.policy import Counts, Policy
from demur_calibration.reporting import plots
from demur_calibration.reporting.curves import Curve, ThresholdSweep, build_threshold_sweep
from demur_calibration.reporting.text import describe_metric, format_metric_title
from demur_calibration.sample import Sample
from demur_calibration.target_text import format_percent
from demur_calibration.targets import Target


@dataclass(frozen=True)
class Figure:
    """An SVG chart with its title and caption."""

    title: str
    caption: str
    svg: bytes

    @property
    def url(self) -> str:
        """The chart as a data URL."""
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


@dataclass(frozen=True)
class PolicyFigures:
    """The charts of one policy, by section of the report."""

    certified: list[Figure]
    others: list[Figure]
    trade_off: Figure
    confidence: list[Figure]

    @classmethod
    def from_policy(
        cls,
        policy: Policy,
        samples: Mapping[str, Sample],
        labels: Sequence[str],
        alpha: float,
        trade_off: Sequence[Metric] | None = None,
    ) -> Self:
        """Plot the charts of `policy`.

        Args:
            policy: The policy whose thresholds the sweep passes through.
            samples: The calibration data, the test data or both, in that order, by role.
            labels: The class names.
            alpha: The miscoverage of the intervals on test data.
            trade_off: The two metrics to plot against each other. Default: certified ones.
        """
        first_sample, last_sample = next(iter(samples.values())), list(samples.values())[-1]
        threshold_pairs = build_threshold_sweep(policy.thresholds, first_sample)
        sweeps = {
            role: ThresholdSweep.from_sample(data, threshold_pairs)
            for role, data in samples.items()
        }
        policy_index = threshold_pairs.index(policy.thresholds)
        targets = {target.metric: target for target in policy.targets}
        prevalences = {
            metric: _select_worst_prevalence(target, policy) for metric, target in targets.items()
        }
        alphas = {plots.CALIBRATION: min(2 * policy.sampling_delta, 1), plots.TEST: alpha}
        curves = {
            metric: {
                role: data.compute_curve(metric, alphas[role], prevalences.get(metric))
                for role, data in sweeps.items()
            }
            for metric in METRICS.values()
        }
        figures = {
            metric: _build_metric_figure(
                metric,
                curves[metric],
                policy_index,
                targets.get(metric),
                prevalences.get(metric),
                labels,
            )
            for metric in METRICS.values()
            if metric.name != "coverage"  # Coverage is the x axis.
        }
        pair = trade_off or _select_trade_off_metrics(list(targets))
        pairs = {role: [curves[metric][role] for metric in pair] for role in samples}
        return cls(
            certified=[figure for metric, figure in figures.items() if metric in targets],
            others=[figure for metric, figure in figures.items() if metric not in targets],
            trade_off=Figure(
                f"{pair[1].name} against {pair[0].name}",
                "Each line runs from high thresholds to none."
                + "".join(
                    f" {format_metric_title(metric.name)} is at a prevalence of "
                    f"{format_percent(prevalence)}."
                    for metric in pair
                    if (prevalence := prevalences.get(metric))
                ),
                plots.plot_trade_off(
                    pair, pairs, policy_index, [targets.get(metric) for metric in pair]
                ),
            ),
            confidence=_build_confidence_figures(policy, last_sample, labels, alpha),
        )


def _build_metric_figure(
    metric: Metric,
    curves: Mapping[str, Curve],
    policy_index: int,
    target: Target | None,
    prevalence: float | None,
    labels: Sequence[str],
) -> Figure:
    coverage = float(next(iter(curves.values())).coverage[policy_index])
    suffix = f", at a prevalence of {format_percent(prevalence)}" if prevalence else ""
    chart = plots.plot_metric(metric, curves, coverage, target)
    return Figure(
        format_metric_title(metric.name), f"{describe_metric(metric, labels)}{suffix}.", chart
    )


def _select_worst_prevalence(target: Target, policy: Policy) -> float | None:
    """Return the end of the stated range at which the calibration data is nearest the bound."""
    if target.prevalence is None:
        return None
    assert isinstance(policy.counts, Counts)  # A stated prevalence needs every label.
    counts = ConfusionCounts(policy.counts.array, None)
    select_worst = min if target.metric.higher_is_better else max
    ends = (target.prevalence.low, target.prevalence.high)
    return select_worst(ends, key=lambda end: counts.compute_rate(target.metric, end))


def _select_trade_off_metrics(certified: Sequence[Metric]) -> list[Metric]:
    """Return the first two certified metrics, filled up with rates of the other error type."""
    pair = [metric for metric in certified if metric.name != "coverage"][:2]
    for metric in (METRICS["fpr"], METRICS["fnr"]):
        if len(pair) < 2 and all(metric.failure_cells != other.failure_cells for other in pair):
            pair.append(metric)
    return pair


def _build_confidence_figures(
    policy: Policy, sample: Sample, labels: Sequence[str], alpha: float
) -> list[Figure]:
    is_scored = ~np.isnan(sample.confidence)
    figures = [
        Figure(
            f"Predictions of {label}",
            "Incorrect ones should lie to the left, where the policy abstains.",
            plots.plot_confidence_histogram(sample, y_pred, policy.thresholds),
        )
        for y_pred, label in enumerate(labels)
        if np.any(is_scored & (sample.y_pred == y_pred))
    ]
    if is_scored.any():
        caption = (
            "How often a prediction was correct, by confidence. The guarantee does not use it."
        )
        figures.append(Figure("Reliability", caption, plots.plot_reliability(sample, alpha)))
    return figures
