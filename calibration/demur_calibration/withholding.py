"""The random part of a score table on which an out-of-distribution check is fitted.

No threshold search may use that part. The check lists it, so any table can be filtered.
"""

import base64
import hashlib

import numpy as np
import polars as pl
from numpy.typing import NDArray

from demur_calibration.fingerprints import (
    compute_fingerprint_array,
    decode_fingerprints,
    encode_fingerprints,
)
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.validation import Bools, Ints
from demur_core.errors import BadInput
from demur_core.score import UNFAMILIAR

_UNITS_PER_WITHHELD_UNIT = 5
_SUFFICIENT_IMAGE_COUNT = 1000
_SUFFICIENT_UNIT_COUNT = 30


def select_withheld_rows(table: ScoreTable, groups: Ints | None, seed: int) -> Ints:
    """Return the rows of a fifth of the units, or of fewer units if those have enough images.

    Units are taken in a pseudorandom order that does not depend on the order of the rows, and the
    number taken depends only on the sizes of those taken. The rows are in a pseudorandom order too.

    Args:
        table: Scores with image hashes.
        groups: The group of each row, or None if each distinct image is a unit.
        seed: Determines both orders.
    """
    row_keys = _get_row_keys(table, groups).to_list()
    row_ranks = _rank_randomly(row_keys, seed)
    ranks = row_ranks if groups is None else _rank_randomly([str(g) for g in groups], seed)
    image_counts = np.cumsum(np.bincount(ranks))
    sufficient_count = int(np.searchsorted(image_counts, _SUFFICIENT_IMAGE_COUNT)) + 1
    unit_count = min(
        len(image_counts) // _UNITS_PER_WITHHELD_UNIT, max(sufficient_count, _SUFFICIENT_UNIT_COUNT)
    )
    rows = np.flatnonzero(ranks < unit_count)
    return rows[np.argsort(row_ranks[rows], kind="stable")]


def encode_withheld_rows(
    table: ScoreTable, groups: Ints | None, rows: Ints, fitted_rows: Ints
) -> str:
    """Return `OodCheck.withheld`: every row of `fitted_rows`, and one of each unit of `rows`."""
    if groups is not None:
        rows = np.union1d(fitted_rows, rows[np.unique(groups[rows], return_index=True)[1]])
    fingerprints = compute_fingerprint_array(_get_row_keys(table, groups).gather(rows))
    return base64.b64encode(encode_fingerprints(np.unique(fingerprints))).decode()


def find_withheld_rows(table: ScoreTable, groups: Ints | None, group_column: str | None) -> Bools:
    """Return whether each row's unit was withheld for `table.ood_check`.

    `groups` holds each row's group in `group_column`. Both are None if images are the units.

    Raises:
        BadInput: `table` has withheld rows, which were selected by another unit.
    """
    is_withheld = np.zeros(len(table), np.bool_)
    if not table.ood_check or not table.ood_check.withheld:
        return is_withheld
    withheld = decode_fingerprints(base64.b64decode(table.ood_check.withheld))
    is_listed = np.isin(compute_fingerprint_array(_get_row_keys(table, groups)), withheld)
    # Blank images recur in unrelated tables, so they alone do not identify the withheld part.
    if not (is_listed & ~_is_pixel_rejected(table)).any():
        return is_withheld
    # A large group is more likely to hold a withheld image, so the rest would be mostly small ones.
    if (withheld_by := table.ood_check.withheld_by) != group_column:
        raise BadInput(
            "the out-of-distribution check was fitted on a part of these images, withheld by "
            f"{withheld_by or 'image'}, so the rest is no random sample by "
            f"{group_column or 'image'}: calibrate from the images again, with that unit"
        )
    return is_listed if groups is None else np.isin(groups, groups[is_listed])


def _is_pixel_rejected(table: ScoreTable) -> Bools:
    return ~table.source.get_optional_text("reason").is_in(["", UNFAMILIAR]).to_numpy()


def _get_row_keys(table: ScoreTable, groups: Ints | None) -> pl.Series:
    """Return the image hash, numbered for rejected rows: copies of those are separate samples."""
    frame = pl.DataFrame(
        {
            "hash": table.source.get_optional_text("image_hash").str.to_lowercase(),
            "y_true": table.y_true,
            "group": np.zeros(len(table), np.int64) if groups is None else groups,
            "is_rejected": _is_pixel_rejected(table),
        }
    )
    occurrence = pl.col("group").rank("ordinal").over("hash", "y_true")
    numbered = pl.format("{} {} {}", "hash", "y_true", occurrence)
    return frame.select(pl.when("is_rejected").then(numbered).otherwise("hash")).to_series()


def _rank_randomly(keys: list[str], seed: int) -> NDArray[np.intp]:
    """Return the rank of each key among the distinct keys, in the order of a seeded hash."""
    digests = [hashlib.sha256(f"withhold {seed} {key}".encode()).digest()[:8] for key in keys]
    return np.unique(np.frombuffer(b"".join(digests), ">u8"), return_inverse=True)[1]
