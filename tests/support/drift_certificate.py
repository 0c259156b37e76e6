"""Certificate fields with which the drift test runs on the tiles of `make_tile_png`."""

import numpy as np

from demur_scoring.input_checks.ood_fit import fit_ood_check
from demur_scoring.scorer import Scorer
from tests.support.certified import make_certificate
from tests.support.models import make_tile_pixels

FAMILIAR_BLUENESS, SHIFTED_BLUENESS = 1, 1.5


def build_drift_fields(model):
    """Arguments of `make_certificate`, with one drift threshold at the check's limit."""
    scorer = Scorer(model, "cpu").with_embeddings()
    scores = scorer.score_pixels([make_tile_pixels(FAMILIAR_BLUENESS, [9, i]) for i in range(99)])
    embeddings = np.array([score.embedding for score in scores])
    reference = {"thresholds": [{"distance": 1, "max_tail_fraction": 0.15}]}
    data = make_certificate(model.fingerprint).data.model_dump(exclude_unset=True)
    return {
        "ood_check": fit_ood_check(embeddings, scorer.compute_reference_embedding(), "calibration"),
        "data": data | {"drift_reference": reference},
    }
