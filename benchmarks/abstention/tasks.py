"""Benchmark tasks: a table that represents the population, targets, and a sample size."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur_calibration.metrics import METRICS
from demur_calibration.sample import Sample
from demur_calibration.tables.score_table import read_score_table
from demur_calibration.targets import Target, parse_targets
from demur_calibration.thresholds import ACCEPT_ALL

SIMULATED_METRICS = ["risk", "fnr", "fpr", "ppv", "npv", "fp", "fnr fpr", "ppv npv", "fp fnr"]


@dataclass(frozen=True)
class Task:
    name: str
    population: Sample
    targets: tuple[Target, ...]
    sample_size: int


def load_table_tasks(scores_directory: Path, tasks_path: Path, fraction: float) -> list[Task]:
    """Read tasks from a CSV with the columns table,targets. Table names end in `sr` or `mcd`."""
    tasks = []
    with tasks_path.open() as file:
        for row in csv.DictReader(file):
            table = read_score_table(scores_directory / f"{row['table']}.csv")
            kind = "mc-dropout" if row["table"].endswith("mcd") else "softmax"
            population = Sample.from_arrays(table.y_true, table.y_pred, table.confidence, kind)
            targets = parse_targets(row["targets"])
            tasks.append(Task(row["table"], population, targets, int(fraction * len(table))))
    return tasks


def simulate_tasks(count: int) -> list[Task]:
    """Simulate margins with random prevalence, separation, bias and tails. A third have ties."""
    tasks = []
    for index in range(count):
        rng = np.random.default_rng([2027, index])
        prevalence = rng.choice([0.03, 0.1, 0.3, 0.5])
        y_true = rng.random(50_000) < prevalence
        noise = rng.standard_t(rng.choice([5, 30]), len(y_true))
        margin = (y_true - 0.5) * rng.uniform(2, 4) + noise + rng.normal(0, 0.4)
        has_ties = rng.random() < 1 / 3
        confidence = np.round(abs(margin) * 3) / 3 if has_ties else abs(margin)
        population = Sample.from_arrays(y_true, margin > 0, confidence, "margin")
        table, targets = population.count_cells(ACCEPT_ALL, ACCEPT_ALL), []
        for name in SIMULATED_METRICS[index % len(SIMULATED_METRICS)].split():
            rate = METRICS[name].count_failures(table) / METRICS[name].count_trials(table)
            tolerance = np.clip(rate * rng.uniform(0.5, 1.2), 0.01, 0.5)
            targets.append(Target(METRICS[name], 0.5).with_rounded_tolerance(tolerance, digits=2))
        sample_size = int(rng.choice([300, 1000, 3000, 10_000]))
        name = f"{prevalence:.0%} positive{', tied' if has_ties else ''}"
        tasks.append(Task(name, population, tuple(targets), sample_size))
    return tasks
