"""Appendix C.3: search time against row count."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.reproduction.splits import DELTA
from demur_calibration.baselines import bisection, grid
from demur_calibration.baselines.simulation import simulate_scores
from demur_calibration.sample import Sample
from demur_calibration.search import iid
from demur_calibration.targets import parse_targets
from demur_calibration.validation import Floats

ROW_COUNTS = np.arange(1, 11) * 10_000
DATASET_COUNT = 20
SEARCHES: dict[str, Callable[..., object]] = {
    "Algorithm 1": bisection.search_thresholds,
    **{
        f"Algorithm 2, K₂ = {k}": partial(grid.compute_grid_bounds, points=k)
        for k in (30, 50, 70, 90)
    },
    "Default method": iid.search_thresholds,
}


def measure_search_times() -> dict[str, Floats]:
    """Return each search's median CPU milliseconds at each size, input validation included."""
    targets = parse_targets("risk<=0.05")
    times_ms = np.empty((len(SEARCHES), len(ROW_COUNTS), DATASET_COUNT))
    for size_index, seed in np.ndindex(len(ROW_COUNTS), DATASET_COUNT):
        scores = simulate_scores(int(ROW_COUNTS[size_index]), seed=seed)
        for index, search in enumerate(SEARCHES.values()):
            start = time.process_time()
            sample = Sample.from_arrays(scores.y_true, scores.y_pred, scores.confidence, "score")
            search(sample, targets, DELTA)
            times_ms[index, size_index, seed] = 1000 * (time.process_time() - start)
    return dict(zip(SEARCHES, np.median(times_ms, axis=-1), strict=True))
