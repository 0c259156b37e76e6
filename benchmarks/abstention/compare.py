"""Compare the methods' abstention rates. A failed calibration counts as 100%.

python -m benchmarks.abstention.compare --scores DIRECTORY --tasks TASKS.csv [--fraction 0.1]
python -m benchmarks.abstention.compare --simulated 90
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.abstention import mapie_baseline
from benchmarks.abstention.tasks import Task, load_table_tasks, simulate_tasks
from demur_calibration.baselines import grid
from demur_calibration.sample import Sample
from demur_calibration.search import iid
from demur_calibration.search.constraints import meets_min_class_coverage
from demur_calibration.targets import Target
from demur_calibration.thresholds import Thresholds
from demur_core.constants import DEFAULT_DELTA

Search = Callable[[Sample, Sequence[Target], float], Thresholds | None]
SEARCHES: dict[str, Search] = {
    "demur": iid.search_thresholds,
    "MAPIE": mapie_baseline.search_thresholds,
    "paper": grid.search_thresholds,
}


def measure_abstention_rate(search: Search, task: Task, seed: int) -> float:
    population = task.population
    rows = np.random.default_rng(seed).integers(len(population), size=task.sample_size)
    thresholds = search(population.select_rows(rows), task.targets, DEFAULT_DELTA)
    if not thresholds or not meets_min_class_coverage(
        population, thresholds.negative, thresholds.positive
    ):
        return 1.0
    return float(
        population.count_cells(thresholds.negative, thresholds.positive)[4:].sum() / len(population)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scores", type=Path)
    parser.add_argument("--tasks", type=Path)
    parser.add_argument("--fraction", type=float, default=0.75, help="sample size / table size")
    parser.add_argument("--simulated", type=int, default=90, help="task count, without --scores")
    parser.add_argument("--draws", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.scores:
        tasks = load_table_tasks(arguments.scores, arguments.tasks, arguments.fraction)
    else:
        tasks = simulate_tasks(arguments.simulated)
    rates, seconds = np.zeros((len(tasks), len(SEARCHES))), np.zeros(len(SEARCHES))
    print(f"{'':56}" + "".join(f"{name:>8}" for name in SEARCHES))
    for row, task in enumerate(tasks):
        for column, search in enumerate(SEARCHES.values()):
            start = time.process_time()
            rates[row, column] = np.mean(
                [measure_abstention_rate(search, task, seed) for seed in range(arguments.draws)]
            )
            seconds[column] += time.process_time() - start
        title = f"{task.name:20} {task.sample_size:6} {' '.join(map(str, task.targets))}"
        print(f"{title:56}" + "".join(f"{rate:8.1%}" for rate in rates[row]), flush=True)
    print(f"{'mean':56}" + "".join(f"{rate:8.1%}" for rate in rates.mean(axis=0)))
    print(f"{'CPU seconds':56}" + "".join(f"{duration:8.1f}" for duration in seconds))
    print(f"demur minus MAPIE, at worst: {100 * (rates[:, 0] - rates[:, 1]).max():+.1f} points")


if __name__ == "__main__":
    main()
