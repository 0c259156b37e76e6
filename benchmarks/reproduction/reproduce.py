"""Regenerate docs/reproduction.md and its figures.

    python -m benchmarks.reproduction.reproduce DATA [--out docs]

DATA holds scores/, the five tables of held-out predictions published with the paper.
"""

import platform
from pathlib import Path

import click
import jinja2
import numpy as np

from benchmarks.reproduction import plots, published_results, run_time, tightness
from benchmarks.reproduction.splits import DELTA, SPLIT_COUNT, TABLES, iter_splits, read_samples
from demur_calibration.baselines.bounds import compute_hoeffding_bound, compute_proposition_bound
from demur_calibration.baselines.grid import GRID_POINTS, build_grid_thresholds
from demur_calibration.targets import Target
from demur_scoring.cpu_count import get_available_cpu_count

# The lowest bounds on the FPR that the paper states for CIFAR.
LOWEST_FPR = {
    "grid": (0.034, compute_proposition_bound),
    "hoeffding": (0.065, compute_hoeffding_bound),
}


@click.command(help=__doc__)
@click.argument(
    "data_directory", metavar="DATA", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--out", "output_directory", type=click.Path(file_okay=False, path_type=Path), default="docs"
)
def main(data_directory: Path, output_directory: Path) -> None:
    samples = read_samples(data_directory)
    splits = {table: list(iter_splits(samples[table])) for table in plots.LEVEL_RANGES}
    studies = {table: tightness.measure_tightness(sample) for table, sample in samples.items()}
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    plots.plot_coverage(splits).savefig(
        output_directory / "images" / "reproduction-coverage.png", dpi=90
    )
    plots.plot_tightness(studies).savefig(
        output_directory / "images" / "reproduction-tightness.png", dpi=90
    )
    comparisons = [
        {
            "published": published,
            "paper": published_results.evaluate_method(
                published.method, published.targets, splits[published.table]
            ),
            "default": published_results.evaluate_method(
                "demur", published.targets, splits[published.table]
            ),
            "bounds": published_results.compute_published_bounds(
                published, samples[published.table], splits[published.table]
            ),
        }
        for published in published_results.PUBLISHED_RESULTS
    ]
    cifar, cifar_splits = samples["cifar-cnn-sr"], splits["cifar-cnn-sr"]
    thresholds = build_grid_thresholds(np.linspace(0, 1, GRID_POINTS), cifar.kind)
    lowest_fpr = [
        {
            "method": method,
            "level": level,
            "default": published_results.evaluate_method("demur", f"fpr<={level}", cifar_splits),
            "bounds": published_results.compute_bound_variants(
                Target.parse(f"fpr<={level}"), thresholds, cifar, cifar_splits, GRID_POINTS, bound
            ),
        }
        for method, (level, bound) in LOWEST_FPR.items()
    ]
    page = _load_template().render(
        comparisons=comparisons,
        lowest_fpr=lowest_fpr,
        studies=studies,
        times_ms=run_time.measure_search_times(),
        tables=TABLES,
        split_count=SPLIT_COUNT,
        delta=DELTA,
        tightness=tightness,
        run_time=run_time,
        plots=plots,
        machine=f"{get_available_cpu_count()} {platform.machine()} cores",
    )
    (output_directory / "reproduction.md").write_text(page, encoding="utf-8")


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "median": lambda values: np.quantile(values, 0.5, method="nearest"),
        "quantile": np.quantile,
        "percent": lambda fraction, digits=1: f"{fraction:.{digits}%}",
        "threshold": lambda value: "all" if np.isneginf(value) else f"{value:.3f}",
    }
    return environment.get_template("page.md.jinja")


if __name__ == "__main__":
    main()
