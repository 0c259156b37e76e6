"""The figures of the reproduction page."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.reproduction import tightness
from benchmarks.reproduction.published_results import evaluate_method
from benchmarks.reproduction.splits import TABLES, Split

COLOURS = ("#0072b2", "#c85200", "#009e73", "#1a1a1a", "#cc79a7")
STYLES = ("o-", "s--", "^-.", "D-", "v:")
METHODS = ("dichotomy", "grid", "hoeffding", "demur")
PLOTTED_SPLIT_COUNT = 5
LEVEL_RANGES = {
    "he-cnn-sr": {
        "risk<=": (0.01, 0.09),
        "fpr<=": (0.01, 0.14),
        "fnr<=": (0.01, 0.08),
        "ppv>=": (0.78, 0.98),
    },
    "cifar-cnn-sr": {
        "risk<=": (0.02, 0.18),
        "fpr<=": (0.02, 0.18),
        "fnr<=": (0.04, 0.32),
        "ppv>=": (0.35, 0.75),
    },
}
FACTOR_LABELS = {"delta": "δ", "rows": "Fraction of the fitting rows", "prevalence": "Prevalence"}


def plot_coverage(splits: Mapping[str, Sequence[Split]]) -> Figure:
    """Plot each method's test coverage against the target. A failed calibration counts as 0."""
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    panels = figure.subplots(2, 4, sharey=True)
    for row, (table, level_ranges) in zip(panels, LEVEL_RANGES.items(), strict=True):
        row[0].set_ylabel(f"{TABLES[table]}\ntest samples answered")
        plotted_splits = splits[table][:PLOTTED_SPLIT_COUNT]
        for axes, (target_prefix, level_range) in zip(row, level_ranges.items(), strict=True):
            levels = np.linspace(*level_range, 9)
            for method, colour, style in zip(METHODS, COLOURS, STYLES, strict=False):
                results = [
                    evaluate_method(method, f"{target_prefix}{level:.5f}", plotted_splits)
                    for level in levels
                ]
                coverage = [result.test_coverage.sum() / len(plotted_splits) for result in results]
                axes.plot(levels, coverage, style, color=colour, markersize=4, label=method)
            axes.set_xlabel(target_prefix.replace("<=", " at most").replace(">=", " at least"))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.locator_params(steps=[1, 2, 5, 10], nbins=6)
    return _apply_style(figure)


def plot_tightness(studies: Mapping[str, Mapping[str, tightness.Series]]) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    panels = figure.subplots(len(tightness.FACTORS), len(tightness.METRIC_NAMES), sharex="row")
    for row, (factor, values) in zip(panels, tightness.FACTORS.items(), strict=True):
        row[0].set_ylabel("ADBC, percentage points")
        for column, (axes, metric) in enumerate(zip(row, tightness.METRIC_NAMES, strict=True)):
            for (table, study), colour, style in zip(studies.items(), COLOURS, STYLES, strict=True):
                series = study[factor]
                mean, margin = 100 * series.mean[:, column], 100 * series.margin[:, column]
                axes.errorbar(
                    values, mean, margin, fmt=style, color=colour, markersize=3, label=TABLES[table]
                )
            axes.set(title=metric, xlabel=FACTOR_LABELS[factor], ylim=(0, None))
            axes.set_xscale("log" if factor == "delta" else "linear")
    return _apply_style(figure)


def _apply_style(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e4e4e4")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure
