"""The report's charts, as SVG. They contain no user text, and none relies on colour alone."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter

from demur_calibration.metrics import Metric
from demur_calibration.reporting.curves import Curve
from demur_calibration.reporting.text import METRIC_TITLES
from demur_calibration.sample import Sample
from demur_calibration.stats import confidence_bounds
from demur_calibration.targets import Target
from demur_calibration.thresholds import ACCEPT_ALL, Thresholds
from demur_calibration.validation import Bools, Floats

BLUE, ORANGE, BLACK = "#0072b2", "#c85200", "#1a1a1a"
CALIBRATION, TEST = "calibration", "test"
_LINE_STYLES: dict[str, dict[str, Any]] = {
    CALIBRATION: {"color": BLUE, "linestyle": "-"},
    TEST: {"color": ORANGE, "linestyle": "--", "marker": "o", "markersize": 3},
}
_BOUND_MARKER_STYLE: dict[str, Any] = {
    "marker": "*",
    "markersize": 14,
    "color": BLACK,
    "linestyle": "",
    "zorder": 5,
}
_MAX_NINES = 6.5  # Higher confidences fall in the last bin.
_SOFTMAX_BIN_EDGES = np.array([0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
_PERCENT_FORMATTER = FuncFormatter(lambda fraction, _: f"{round(100 * fraction, 4):g}%")


def plot_metric(
    metric: Metric, curves: Mapping[str, Curve], policy_coverage: float, target: Target | None
) -> bytes:
    """Plot `metric` against coverage: limits on calibration data, and estimates on test data."""
    axes = _create_axes(METRIC_TITLES["coverage"], METRIC_TITLES[metric.name])
    plotted_values = [] if target is None else [np.array([target.level])]
    for role, curve in curves.items():
        limit = curve.low if metric.higher_is_better else curve.high
        if role == CALIBRATION:
            axes.plot(curve.coverage, limit, label="Calibration: limit", **_LINE_STYLES[role])
            axes.plot(curve.coverage, curve.value, ":", color=BLUE, label="Calibration: observed")
        else:
            axes.plot(curve.coverage, curve.value, label="Test: estimate", **_LINE_STYLES[role])
            axes.fill_between(curve.coverage, curve.low, curve.high, color=ORANGE, alpha=0.12, lw=0)
        # At low coverage the limits approach 100%, which would flatten the other values.
        plotted_values += [curve.value, limit[curve.coverage >= 0.6 * policy_coverage]]
    axes.axvline(policy_coverage, color=BLACK, linewidth=0.7, label="This policy")
    if target:
        axes.plot(
            policy_coverage,
            target.level,
            label="Certified bound",
            clip_on=False,
            **_BOUND_MARKER_STYLE,
        )
    axes.set(xlim=(0, 1.02), ylim=_compute_axis_limits(metric, plotted_values))
    return _render_svg(axes)


def plot_trade_off(
    metrics: Sequence[Metric],
    curves: Mapping[str, Sequence[Curve]],
    policy_index: int,
    targets: Sequence[Target | None],
) -> bytes:
    """Plot two metrics against each other; `policy_index` is the policy's point on the curves."""
    axes = _create_axes(
        METRIC_TITLES[metrics[0].name], METRIC_TITLES[metrics[1].name], size_inches=(6.4, 4)
    )
    axis_limits, corners = [], []
    for index, (metric, target) in enumerate(zip(metrics, targets, strict=True)):
        levels = [np.array([target.level])] if target else []
        axis_limits.append(
            _compute_axis_limits(metric, [pair[index].value for pair in curves.values()] + levels)
        )
        corners.append((float(metric.higher_is_better), target.level) if target else (-1, 2))
    for role, (x, y) in curves.items():
        axes.plot(x.value, y.value, label=f"{role.capitalize()}: estimate", **_LINE_STYLES[role])
    for point, marker, label in [(policy_index, "D", "This policy"), (-1, "s", "No threshold")]:
        points = np.array([(x.value[point], y.value[point]) for x, y in curves.values()])
        fill = BLACK if marker == "D" else "white"
        axes.plot(*points.T, marker, color=BLACK, markerfacecolor=fill, label=label, clip_on=False)
    if any(targets):
        (x_start, x_end), (y_start, y_end) = corners
        style: dict[str, Any] = {"facecolor": "#0000000d", "edgecolor": BLACK, "linewidth": 0.8}
        box = Rectangle((x_start, y_start), x_end - x_start, y_end - y_start, **style)
        axes.add_patch(box).set_label("Certified for this policy")
    axes.set(xlim=axis_limits[0], ylim=axis_limits[1])
    return _render_svg(axes)


def plot_confidence_histogram(sample: Sample, y_pred: int, thresholds: Thresholds) -> bytes:
    """Plot the confidences of the correct and the incorrect predictions of class `y_pred`."""
    rows = (sample.y_pred == y_pred) & ~np.isnan(sample.confidence)
    confidence, is_correct = sample.confidence[rows], sample.y_true[rows] == y_pred
    axes = _create_axes("Confidence", "Samples (log scale)", has_percent_axes=False)
    axes.set_yscale("log")
    threshold = thresholds.get_threshold(y_pred)
    if sample.kind.name == "softmax":  # Softmax values concentrate near 1.
        confidence, threshold = _count_nines(confidence), float(_count_nines(max(threshold, 0.5)))
        nines = range(1, 5) if confidence.max() < 5 else range(2, 7, 2)
        axes.set_xticks(
            [float(_count_nines(0.5)), *nines], ["0.5", *("0." + "9" * n for n in nines)]
        )
    low, high = confidence.min(), confidence.max()
    if thresholds.get_threshold(y_pred) != ACCEPT_ALL:
        axes.axvline(threshold, color=BLACK, label="Threshold")
        low, high = min(low, threshold), max(high, threshold)
    margin = (high - low) / 100 + 1e-6 * (1 + abs(high))
    edges = np.linspace(low - margin, high + margin, 26)
    axes.set_xlim(edges[0], edges[-1])
    heights = [np.histogram(confidence[mask], edges)[0] for mask in (is_correct, ~is_correct)]
    axes.set_ylim(0.7, 2 * max(int(np.max(heights)), 5))
    axes.stairs(heights[0], edges, fill=True, color=BLUE, alpha=0.35, label="Correct")
    axes.stairs(heights[1], edges, color=ORANGE, hatch="////", linewidth=1.2, label="Incorrect")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(which="minor", left=False, labelleft=False)
    return _render_svg(axes)


def plot_reliability(sample: Sample, alpha: float) -> bytes:
    """Plot accuracy in bins of confidence, with intervals of miscoverage `alpha`."""
    is_scored = ~np.isnan(sample.confidence)
    confidence: Floats = sample.confidence[is_scored]
    is_correct: Bools = (sample.y_true == sample.y_pred)[is_scored]
    is_softmax = sample.kind.name == "softmax"
    bin_edges = _SOFTMAX_BIN_EDGES if is_softmax else np.quantile(confidence, np.arange(1, 10) / 10)
    bin_indices = np.unique(np.searchsorted(bin_edges, confidence), return_inverse=True)[1]
    counts, correct_counts = np.bincount(bin_indices), np.bincount(bin_indices, is_correct)
    centres = np.bincount(bin_indices, confidence) / counts
    axes = _create_axes("Confidence", "Accuracy", has_percent_axes=False)
    axes.yaxis.set_major_formatter(_PERCENT_FORMATTER)
    axes.plot(centres, correct_counts / counts, "o-", color=BLUE, label="Observed")
    if sample.groups is None:  # A binomial interval is too narrow for grouped rows.
        low = confidence_bounds.compute_lower_bound(correct_counts, counts, alpha / 2)
        axes.vlines(
            centres,
            low,
            confidence_bounds.compute_upper_bound(correct_counts, counts, alpha / 2),
            color=BLUE,
        )
    if is_softmax:
        axes.plot([0.5, 1], [0.5, 1], ":", color=BLACK, label="Perfect calibration")
    return _render_svg(axes)


def _count_nines(confidence: Floats | float) -> Floats:
    """Return −log10(1 − confidence): 2 for 0.99, 3 for 0.999."""
    return np.asarray(-np.log10(np.maximum(np.subtract(1, confidence), 10.0**-_MAX_NINES)))


def _compute_axis_limits(metric: Metric, plotted_values: Sequence[Floats]) -> tuple[float, float]:
    """Return an axis from the metric's best value to just beyond the worst plotted one."""
    values = np.concatenate(plotted_values)
    failures = 1 - values if metric.higher_is_better else values
    worst = min(1.0, 1.15 * np.nanmax(np.r_[failures, 0.001]))
    return (1 - worst, 1 + worst / 40) if metric.higher_is_better else (-worst / 40, worst)


def _create_axes(
    x_label: str,
    y_label: str,
    size_inches: tuple[float, float] = (4.4, 3.1),
    has_percent_axes: bool = True,
) -> Axes:
    axes = Figure(figsize=size_inches).add_subplot(xlabel=x_label, ylabel=y_label)
    axes.set_position((0.75 / size_inches[0], 0.16, 1 - 0.95 / size_inches[0], 0.68))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e4e4e4", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)
    axes.locator_params(axis="x", nbins=6 if has_percent_axes else 4)
    if has_percent_axes:
        axes.xaxis.set_major_formatter(_PERCENT_FORMATTER)
        axes.yaxis.set_major_formatter(_PERCENT_FORMATTER)
    return axes


def _render_svg(axes: Axes) -> bytes:
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.45, 1),
        ncols=3,
        frameon=False,
        fontsize=8,
        columnspacing=1,
        handletextpad=0.4,
    )
    buffer = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return buffer.getvalue()
