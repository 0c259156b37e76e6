"""Pooled and strictest-site calibration on the PANDA slides, judged at the worse hospital.

    python benchmarks/strictest_site.py TABLE

TABLE has the columns `id,site,isup_grade,predicted_grade`. Grade 0 is benign. Each trial draws
the calibration slides with replacement, so the table is the population and its rates are exact.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import demur
from demur_calibration.sample import Sample

TARGETS = ("fnr<=0.03", "fpr<=0.05")
DELTA, SLIDE_COUNT, TRIAL_COUNT = 0.05, 3000, 100


def main(path: Path) -> None:
    slides = pl.read_csv(path, schema_overrides={"id": pl.String})
    margin, sites = slides["predicted_grade"].to_numpy() - 0.5, slides["site"].to_numpy()
    arrays = (slides["isup_grade"].to_numpy() > 0, margin > 0, abs(margin))
    population = Sample.from_arrays(*arrays, kind="margin", sites=sites)
    site_populations = [population.select_rows(mask) for mask in population.sites.values()]
    print("| Target | Calibration | False at a hospital | Mean rate at the worse one | Answered |")
    print("| --- | --- | --- | --- | --- |")
    for target in TARGETS:
        for name in ("Pooled", "Strictest site"):
            results = []
            for seed in range(TRIAL_COUNT):
                rows = np.random.default_rng(seed).integers(len(slides), size=SLIDE_COUNT)
                sample = population.select_rows(rows)
                policy = demur.certify(
                    sample.y_true,
                    sample.y_pred,
                    sample.confidence,
                    targets=target,
                    delta=DELTA,
                    kind="margin",
                    sites=None if name == "Pooled" else sites[rows],
                )
                [bound], pair = policy.targets, dict(policy.thresholds).values()
                rate = max(
                    bound.metric.compute_rate(each.count_cells(*pair)) for each in site_populations
                )
                results.append((rate > bound.level, rate, policy.coverage))
            false_rate, mean_rate, coverage = np.array(results).mean(axis=0)
            print(f"| `{target}` | {name} | {false_rate:.0%} | {mean_rate:.1%} | {coverage:.0%} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
