"""Fitting the out-of-distribution check that a new model holds in `model.json`."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.images.input_format import InputPixels
from demur_scoring.images.preprocessing import Rejection
from demur_scoring.input_checks.ood_fit import (
    MAX_OOD_FIT_IMAGE_COUNT,
    MIN_OOD_FIT_IMAGE_COUNT,
    fit_ood_check,
)
from demur_scoring.model.artifact import CONFIG_FILE, Model
from demur_scoring.scorer import Scorer


def add_ood_check(
    model: Model,
    get_pixels: Callable[[int], InputPixels | Rejection],
    units: NDArray[Any],
    device: str = "cpu",
) -> Model:
    """Fit a check on the training images, and write it to the directory of the new `model`.

    Args:
        model: A model that has no certificate yet, since its fingerprint changes.
        get_pixels: Returns the preprocessed training image of an index.
        units: The group of each training image.
        device: Where the embeddings are computed.

    Returns:
        The model with its check; or `model`, if it has no embedding or too few images.
    """
    if len(units) < MIN_OOD_FIT_IMAGE_COUNT:
        return model
    scorer = Scorer(model, device).with_embeddings()
    if not scorer.embedding_width:
        return model
    input_checks = scorer.config.input_checks

    def embed_images(indices: Sequence[int]) -> dict[int, NDArray[np.float32]]:
        passed = {
            index: pixels
            for index, pixels in zip(indices, map(get_pixels, indices), strict=True)
            if not isinstance(pixels, Rejection) and not input_checks.get_rejection_reason(pixels)
        }
        scores = zip(passed, scorer.score_pixels(list(passed.values())), strict=True)
        return {index: score.embedding for index, score in scores if score.embedding is not None}

    sampled = np.random.default_rng(0).permutation(len(units))[:MAX_OOD_FIT_IMAGE_COUNT].tolist()
    with ThreadPoolExecutor(get_available_cpu_count()) as executor:
        chunks = executor.map(embed_images, batched(sampled, scorer.chunk_size, strict=False))
        embeddings = {index: row for chunk in chunks for index, row in chunk.items()}
    check = fit_ood_check(
        np.reshape(list(embeddings.values()), (-1, scorer.embedding_width)),
        scorer.compute_reference_embedding(),
        "training",
        units[list(embeddings)],
    )
    if check is None:
        return model
    path = model.directory / CONFIG_FILE
    content = json.loads(path.read_bytes()) | {"ood_check": check.model_dump()}
    path.write_text(json.dumps(content, indent=2) + "\n")
    return Model.load(model.directory)
