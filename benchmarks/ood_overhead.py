"""The CPU time that the out-of-distribution check adds to the scoring of one JPEG tile.

    python benchmarks/ood_overhead.py MODEL...

Each model's check is fitted to random embeddings, with the largest number of clusters.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from demur_scoring.engines import openvino_engine
from demur_scoring.input_checks.ood_fit import fit_ood_check
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model
from demur_scoring.scorer import Scorer

IMAGE_COUNT = 320


def measure_overhead(directory: Path, batch_size: int) -> str:
    """Alternate between a scorer whose engine has no embedding, and one that applies a check."""
    model = Model.load(directory)
    model = replace(model, config=model.config.model_copy(update={"ood_check": None}))
    with patch.object(openvino_engine, "_build_embedding", return_value=None):
        baseline = Scorer(model, "cpu")
    scorer = Scorer(model, "cpu")
    reference = scorer.compute_reference_embedding()
    embeddings = np.random.default_rng(0).normal(size=(600, len(reference)))
    scorers = baseline, scorer.with_ood_check(fit_ood_check(embeddings, reference, "training"))
    tile = (BUNDLED_MODEL_DIRECTORY / "sample.jpg").read_bytes()
    durations_s = np.zeros((IMAGE_COUNT // batch_size, len(scorers)))
    for round_index, index in np.ndindex(durations_s.shape):
        start_s = time.thread_time()
        score = scorers[index].score_images([tile] * batch_size)[0]
        durations_s[round_index, index] = (time.thread_time() - start_s) / batch_size
    if getattr(score, "ood_distance", None) is None:
        raise ValueError(f"{directory} rejects the tile before the check: {score}")
    without_ms, with_ms = 1000 * np.median(durations_s, axis=0)
    return f"{without_ms:.2f} ms without, {with_ms:.2f} ms with: {with_ms / without_ms - 1:+.1%}"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for batch_size in (1, 8):
            print(f"{name}, batches of {batch_size}: {measure_overhead(Path(name), batch_size)}")
