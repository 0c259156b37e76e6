"""Synthetic score tables with known rates, in memory and as CSV, and their certificates."""

import numpy as np
import polars as pl

from demur_calibration.calibrate import calibrate_table
from demur_calibration.options import CalibrationOptions
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.tables.table import Table


def sample_score_table(seed, row_count=3000, prevalence=0.4, error=0.3, **columns):
    """A row of confidence c is an error with probability `error` × 2(1 − c); 0.3 gives 10%."""
    rng = np.random.default_rng(seed)
    y_true = (rng.random(row_count) < prevalence).astype(int)
    error_weight = rng.random(row_count) ** 2
    y_pred = y_true ^ (rng.random(row_count) < error * error_weight)
    frame = pl.DataFrame({"y_true": y_true, "y_pred": y_pred, "confidence": 1 - error_weight / 2})
    frame = frame.with_columns(
        **{name: np.resize(values, row_count) for name, values in columns.items()}
    )
    return ScoreTable.from_table(Table.from_cells(frame.columns, frame))


def calibrate_for_targets(table, *targets, **options):
    return calibrate_table(table, CalibrationOptions.from_options(target=list(targets), **options))


def make_score_csv(row_count, fingerprint="", seed=0):
    rng = np.random.default_rng(seed)
    confidence = 1 - rng.beta(1, 12, row_count) / 2
    y_pred = rng.integers(0, 2, row_count)
    y_true = np.where(rng.random(row_count) < confidence, y_pred, 1 - y_pred)
    lines = [
        f"{t},{p},{c},{fingerprint}" for t, p, c in zip(y_true, y_pred, confidence, strict=True)
    ]
    return "\n".join(["y_true,y_pred,confidence,model", *lines]).encode()


def write_scores(path, arrays, **columns):
    scores = dict(zip(("y_true", "y_pred", "confidence"), arrays, strict=True))
    pl.DataFrame(scores | columns).write_csv(path)
    return path
