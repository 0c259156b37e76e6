"""The paper's score tables, and their random calibration/test splits."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur_calibration.sample import Sample
from demur_calibration.tables.score_table import read_score_table

DELTA = 0.005
SPLIT_COUNT = 50
# The tables hold the paper's calibration images (1/2 of all) and its test images (1/6).
CALIBRATION_FRACTION = 0.75
TABLES = {
    "he-cnn-sr": "H&E, softmax",
    "he-cnn-mcd": "H&E, MC dropout",
    "cifar-cnn-sr": "CIFAR, softmax",
    "cifar-cnn-mcd": "CIFAR, MC dropout",
    "cifar-resnet18-sr": "CIFAR, ResNet-18",
}


@dataclass(frozen=True)
class Split:
    calibration: Sample
    test: Sample

    @classmethod
    def from_sample(cls, sample: Sample, seed: int) -> Split:
        rows = np.random.default_rng(seed).permutation(len(sample))
        calibration_size = int(CALIBRATION_FRACTION * len(sample))
        return cls(
            sample.select_rows(rows[:calibration_size]), sample.select_rows(rows[calibration_size:])
        )


def read_samples(data_directory: Path) -> dict[str, Sample]:
    samples = {}
    for name in TABLES:
        table = read_score_table(data_directory / "scores" / f"{name}.csv")
        kind = "mc-dropout" if name.endswith("mcd") else "softmax"
        samples[name] = Sample.from_arrays(table.y_true, table.y_pred, table.confidence, kind)
    return samples


def iter_splits(sample: Sample, count: int = SPLIT_COUNT) -> Iterator[Split]:
    return (Split.from_sample(sample, seed) for seed in range(count))
