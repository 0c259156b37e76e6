import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from demur_calibration.sample import Sample
from demur_calibration.search.iid import ThresholdGrid
from demur_calibration.targets import parse_targets
from tests.support.populations import make_binormal_scores


def get_path_turns(y_true, y_pred, confidence, targets):
    grid = ThresholdGrid(
        Sample.from_arrays(y_true, y_pred, confidence, "score"), parse_targets(targets)
    )
    rows, columns = grid._path
    turns = np.flatnonzero(np.diff(rows, n=2)) + 1
    return np.stack([grid._negative[rows[turns]], grid._positive[columns[turns]]], axis=-1)


@settings(max_examples=40)
@given(
    st.integers(0, 1000),
    st.sampled_from(["risk<=0.05", "fp<=0.02 fnr<=0.05", "fn<=0.1 miss<=0.1 ppv>=0.9"]),
)
def test_path_turns_depend_only_on_accepted_rows(seed, targets):
    """Lemma 1's condition: resampling the rows below a turn leaves the path up to it unchanged."""
    rng = np.random.default_rng(seed)
    y_true, y_pred, confidence = make_binormal_scores(400, seed, separation=1.5)
    confidence = confidence.round(rng.choice([2, 12]))
    turns = get_path_turns(y_true, y_pred, confidence, targets)
    turns = turns[np.isfinite(turns).all(axis=1)]
    if not len(turns):
        return
    prefix = turns[: rng.integers(len(turns)) + 1]
    is_rejected = confidence < prefix[-1][y_pred]
    resampled = (rng.integers(2, size=400), rng.integers(2, size=400), rng.random(400) * 0.4)
    arrays = [
        np.where(is_rejected, *pair)
        for pair in zip(resampled, (y_true, y_pred, confidence), strict=True)
    ]
    new_turns = get_path_turns(*arrays, targets)
    assert np.array_equal(new_turns[np.isfinite(new_turns).all(axis=1)][: len(prefix)], prefix)
