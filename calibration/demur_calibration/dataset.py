"""From a score table to a calibration dataset: grouping, deduplication, leakage check and hash."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from demur_calibration.certificate import CalibrationData
from demur_calibration.confidence_profile import ConfidenceProfile
from demur_calibration.drift_reference import DriftReference
from demur_calibration.fingerprints import Fingerprints, ImageFingerprints, compute_fingerprints
from demur_calibration.label_scope import describe_label_scope, impute_labels
from demur_calibration.overlap import DatasetSignature, compute_sketch
from demur_calibration.sample import Sample
from demur_calibration.score_sketch import ScoreSketch, compute_confidence_codes, compute_score_hash
from demur_calibration.tables.column_text import format_values, normalize_column_name
from demur_calibration.tables.image_manifest import ScoringModel
from demur_calibration.tables.score_table import (
    STANDARD_COLUMNS,
    ScoreTable,
    get_group_index_levels,
)
from demur_calibration.tables.table import Table
from demur_calibration.validation import Ints, encode_group_ids
from demur_calibration.withholding import find_withheld_rows
from demur_core.constants import ASSUMED_LABEL_COLUMN, LABEL_SCOPE_COLUMN, LabelScope
from demur_core.errors import BadInput, UnitRequiredError
from demur_core.score import UNFAMILIAR

PATIENT_COLUMN = "patient"
SUBDIRECTORY_COLUMN = "subdirectory"
_ID_SUFFIX = r"[_.]?(id|no|nr|num|number|name|code|uid|key|barcode|identifier)"
_MIN_ISOLATION_STEPS = 200
# This many distinct rows are unlikely to have counts with a common divisor by coincidence.
_MIN_ROWS_TO_DETECT_COPIES = 40


def get_group_column(table: Table, group_by: str | None, unit: str | None) -> str | None:
    """Return the key of the column that groups the rows, or None if they are not grouped."""
    if group_by:
        return normalize_column_name(group_by)
    return PATIENT_COLUMN if PATIENT_COLUMN in table and not unit else None


def require_unit(table: Table, group_by: str | None, unit: str | None) -> None:
    """Check that the unit of independence is stated, before a bound is made or tested.

    `group_by`, `unit` or a `patient` column states it. A table with only the standard score
    columns is exempt. Any other column may identify groups, whatever its name.

    Raises:
        UnitRequiredError: The unit is not stated.
        BadInput: The group column is absent, or has invalid ids.
    """
    if column := get_group_column(table, group_by, unit):
        read_group_indices(table, column)
        return
    other_columns = [
        name for name in table.column_names if name not in (*STANDARD_COLUMNS, ASSUMED_LABEL_COLUMN)
    ]
    if unit or not other_columns:
        return
    grouping_hint = (
        "`group_by=subdirectory` if the images are stored as LABEL/PATIENT/IMAGE"
        if table.is_directory_listing
        else "`group_by=COLUMN` with the column of patient ids "
        f"(among {format_values(other_columns)})"
    )
    raise UnitRequiredError(
        "the unit of independence is not stated, and a bound that takes one patient's images as "
        f"independent is false. Give {grouping_hint}, or `unit=image` if each image is an "
        "independent sample"
    )


def resolve_array_groups(
    groups: ArrayLike | None, unit: str | None, *arrays: object
) -> ArrayLike | None:
    """Return each row's group id for `arrays`, or None if the rows are independent.

    Bare arrays need no unit. A pandas index that may hold group ids is treated as a column.

    Raises:
        UnitRequiredError: Such an index is not named `patient`, and no unit is stated.
        BadInput: `unit` is not `image`, or is given together with `groups`.
    """
    if unit not in (None, "image"):
        raise BadInput(f'unit must be "image", not {unit!r}: give groups for any other unit')
    if unit and groups is not None:
        raise BadInput('give either groups or unit="image", not both')
    if unit or groups is not None:
        return groups
    index_levels: dict[str, ArrayLike] = get_group_index_levels(*arrays)
    if index_levels and PATIENT_COLUMN not in index_levels:
        names = format_values(list(index_levels))
        raise UnitRequiredError(
            f"the unit of independence is not stated, and the index {names} "
            'may identify groups. Give groups= with the patient ids, or unit="image" if each row '
            "is an independent sample"
        )
    return index_levels.get(PATIENT_COLUMN)


def has_group_ids(table: Table, column: str) -> bool:
    """Return whether the table has `column`, or paths from which it can be derived."""
    if column == SUBDIRECTORY_COLUMN and column not in table and _has_labelled_paths(table):
        return bool((extract_subdirectories(table) != "").all())
    return column in table


def _has_labelled_paths(table: Table) -> bool:
    return "path" in table and "label" in table


def read_group_ids(table: Table, column: str) -> NDArray[np.str_]:
    """Return each row's value in `column`. `subdirectory` is derived from `path` if absent."""
    if column != SUBDIRECTORY_COLUMN or column in table:
        return table.get_required_column(column)
    if not _has_labelled_paths(table):
        raise BadInput(
            "`group_by=subdirectory` needs a class directory, or a table with the columns path "
            "and label"
        )
    subdirectories = extract_subdirectories(table)
    table.raise_for_invalid_rows(
        "path",
        subdirectories == "",
        "`group_by=subdirectory` needs every image in a directory below that of its label, as in "
        "LABEL/PATIENT/IMAGE.",
    )
    return np.asarray(subdirectories.to_numpy(), dtype=np.str_)


def read_group_indices(table: Table, column: str) -> Ints:
    """Return each row's group, numbered from 0 in the order of the normalised ids."""
    group_ids = read_group_ids(table, column)
    return encode_group_ids(group_ids, column, like=group_ids)[1]


def extract_subdirectories(table: Table) -> pl.Series:
    """Return the directory directly below each row's label directory; "" if there is none."""
    rows = pl.DataFrame({"path": table.get_text("path"), "label": table.get_text("label")})
    pattern = pl.format(r"(?i)(?:^|/)\s*{}\s*/([^/]+)/", pl.col("label").str.escape_regex())
    paths = pl.col("path").str.replace_all("\\", "/", literal=True)
    return rows.select(paths.str.extract(pattern).fill_null("").alias(SUBDIRECTORY_COLUMN))[:, 0]


def get_unit_name(column: str | None) -> str:
    """Return the unit that a group column stands for, such as `patient` for `patient_id`."""
    if column is None:
        return "image"
    name = re.sub(rf"(?<=[a-z]{{3}}){_ID_SUFFIX}$", "", column)
    return "image group" if name in ("image", SUBDIRECTORY_COLUMN) else name


def read_label_scope(table: Table) -> LabelScope:
    """Return which rows of `table` have labels. Raises BadInput for an invalid `label_scope`."""
    values, scopes = table.get_optional_text(LABEL_SCOPE_COLUMN), get_args(LabelScope)
    if LABEL_SCOPE_COLUMN in table:
        hint = f"Every row must have the same one of {format_values(scopes)}."
        is_invalid = (values != values[0]) | ~values.is_in(scopes)
        table.raise_for_invalid_rows(LABEL_SCOPE_COLUMN, is_invalid, hint)
    scope: LabelScope = values[0] or "all"
    return scope


@dataclass(frozen=True)
class CalibrationDataset:
    """The distinct rows of a score table, and their summary for a certificate."""

    sample: Sample
    unit: str
    data: CalibrationData
    signature: DatasetSignature
    """Unlike `data`, it is not truncated for a large table."""


def build_dataset(
    table: ScoreTable,
    kind: str | None = None,
    group_by: str | None = None,
    unit: str | None = None,
    subgroup_columns: Sequence[str] = (),
    model: ScoringModel | None = None,
    allow_partial_labels: bool = False,
    site_column: str | None = None,
) -> CalibrationDataset:
    """Return the table's distinct rows, in an order that does not depend on the table's.

    Args:
        table: The scores.
        kind: The kind of confidence. Default: the table's, or `softmax`.
        group_by: The column of group ids. Default: `patient`, if the table has it.
        unit: `image` disables that default.
        subgroup_columns: The columns that define subgroups.
        model: Supplies the hashes of its training images.
        allow_partial_labels: Accept a table with a `label_scope`. The sample then has placeholder
            labels outside that scope, and supports only the metrics within it.
        site_column: The column of site names, for a policy that is to hold at an unseen site.

    Raises:
        BadInput: The table is of another model or kind, has a training image, gives one image two
            labels, or consists of copies of the same rows.
    """
    if model and table.model and table.model != model.fingerprint:
        raise BadInput(
            f"the table was scored by the model {table.model[:12]}, not {model.fingerprint[:12]}"
        )
    if kind and table.kind and kind != table.kind:
        raise BadInput(f"the table's confidence is of the kind {table.kind}, not {kind}")
    label_scope = read_label_scope(table.source)
    if label_scope != "all" and not allow_partial_labels:
        raise BadInput(
            f"the table has labels of the {describe_label_scope(label_scope)} only: it can be "
            "calibrated and verified, but estimates need the label of every row"
        )
    column = get_group_column(table.source, group_by, unit)
    subgroup_columns = tuple(sorted({normalize_column_name(name) for name in subgroup_columns}))
    site_column = normalize_column_name(site_column) if site_column else None
    sample = Sample.from_arrays(
        impute_labels(label_scope, table.y_true, table.y_pred, table.confidence),
        np.where(np.isnan(table.confidence), 0, table.y_pred),
        table.confidence,
        kind or table.kind or "softmax",
        read_group_ids(table.source, column) if column else None,
        {name: table.get_required_column(name) for name in subgroup_columns},
        table.get_required_column(site_column) if site_column else None,
    )
    hashes = table.source.get_optional_text("image_hash").str.to_lowercase()
    has_hashes = bool((hashes != "").any())
    if not has_hashes and sample.groups is None:
        _reject_copied_table(sample)
    is_leakage_checked = _check_training_leakage(table, hashes, model)
    # Before deduplication, which the same table without its image hashes does not undergo.
    score_hash = compute_score_hash(sample)
    distinct_rows = _select_distinct_rows(table, sample, hashes)
    is_withheld = find_withheld_rows(table, sample.groups, column)
    rows = distinct_rows[~is_withheld[distinct_rows]]
    if not rows.size:
        raise BadInput("the out-of-distribution check was fitted on all these images: give others")
    sample, hashes = sample.select_rows(rows), hashes.gather(rows)
    confidence_codes = compute_confidence_codes(sample)
    confidence_sketch = compute_sketch(_select_isolated_confidences(sample))
    data = CalibrationData(
        hash=_compute_data_hash(sample, hashes),
        cases=len(sample),
        positives=int(sample.y_true.sum()),
        units=sample.unit_count,
        turned_away=int(np.isnan(sample.confidence).sum()),
        repeats=len(table) - len(distinct_rows) if has_hashes else None,
        training_overlap_checked=is_leakage_checked,
        group_column=column,
        subgroup_columns=subgroup_columns,
        site_column=site_column,
        confidences=ConfidenceProfile.from_sample(sample),
        sketch=compute_sketch(hashes.filter(hashes != "")) if has_hashes else confidence_sketch,
        score_sketch=ScoreSketch.from_codes(score_hash, confidence_codes),
    )
    if label_scope != "all":
        data = data.model_copy(update={"positives": None, "label_scope": label_scope})
    if drift_reference := _fit_drift_reference(table, rows, sample):
        data = data.model_copy(update={"drift_reference": drift_reference})
    if withheld_count := len(distinct_rows) - len(rows):
        data = data.model_copy(update={"withheld": withheld_count})
    fingerprints, is_complete = _compute_image_fingerprints(table)
    if fingerprints is not None:
        recorded = ImageFingerprints.from_array(fingerprints, is_complete)
        data = data.model_copy(update={"image_fingerprints": recorded})
    signature = replace(
        DatasetSignature.from_data(data),
        # Release 0.1.0 recorded one sketch or the other, so both are compared.
        sketch=tuple({*data.sketch, *confidence_sketch}),
        fingerprints=fingerprints,
        is_complete=is_complete,
        confidence_codes=confidence_codes,
    )
    return CalibrationDataset(sample, get_unit_name(column), data, signature)


def _fit_drift_reference(table: ScoreTable, rows: Ints, sample: Sample) -> DriftReference | None:
    """Fit the reference to `sample`, which holds the `rows` of `table`."""
    if (distances := table.ood_distances) is None:
        return None
    is_unfamiliar = (table.source.get_optional_text("reason") == UNFAMILIAR).to_numpy()
    distances = np.where(is_unfamiliar & np.isnan(distances), np.inf, distances)
    return DriftReference.fit(distances[rows], sample.y_true, sample.groups)


def _compute_image_fingerprints(table: ScoreTable) -> tuple[Fingerprints | None, bool]:
    """Return the scored images' fingerprints, if any has a hash, and whether all have one."""
    hashes = table.source.get_optional_text("image_hash").filter(~np.isnan(table.confidence))
    present = hashes.filter(hashes != "").str.to_lowercase()
    if present.is_empty():
        return None, False
    return compute_fingerprints(present), len(present) == len(hashes)


def _check_training_leakage(
    table: ScoreTable, hashes: pl.Series, model: ScoringModel | None
) -> bool:
    """Raise BadInput for a training image. Return whether every scored row could be checked."""
    flags = table.source.get_optional_text("trained_on").str.to_lowercase()
    trained_on, is_known = flags.is_in(["true", "1"]), flags != ""
    if model and model.training_hashes is not None:
        trained_on |= hashes.is_in(list(model.training_hashes))
        is_known = hashes != ""
    table.source.raise_for_invalid_rows(
        next((name for name in ("path", "image_hash") if name in table.source), "trained_on"),
        trained_on,
        "The model was trained on that image, so it is no evidence about new ones. "
        "Use held-out images only.",
    )
    return bool(np.all(is_known.to_numpy() | np.isnan(table.confidence)))


def _reject_copied_table(sample: Sample) -> None:
    """Without image hashes, only a table that is duplicated as a whole differs from one of ties."""
    cells = sample.sorted_confidences
    counts = np.concatenate([np.unique_counts(cell).counts for cell in cells])
    if len(counts) >= _MIN_ROWS_TO_DETECT_COPIES and (copy_count := np.gcd.reduce(counts)) > 1:
        raise BadInput(
            f"the table is {copy_count} copies of the same rows, and a copy is no new evidence: "
            "give each row once"
        )


def _get_hashed_columns(sample: Sample) -> list[NDArray[Any]]:
    groups = [] if sample.groups is None else [sample.groups]
    is_scored = ~np.isnan(sample.confidence)
    confidence = np.where(is_scored, sample.confidence + 0.0, -np.inf)  # + 0.0 turns -0.0 into 0.0
    masks = [*sample.subgroups.values(), *sample.sites.values()]
    return [confidence, sample.y_true, sample.y_pred, *groups, *masks]


def _select_distinct_rows(table: ScoreTable, sample: Sample, hashes: pl.Series) -> Ints:
    """Return row indices in a canonical order, with one row for each scored image."""
    columns = {str(index): column for index, column in enumerate(_get_hashed_columns(sample))}
    frame = pl.DataFrame({"hash": hashes} | columns)
    frame = frame.with_row_index("row").sort(frame.columns)
    rows = frame["row"].to_numpy().astype(np.int64)
    # Blank tiles do recur, and removing them would overstate coverage.
    is_scored = np.isfinite(sample.confidence[rows]) & (frame["hash"] != "").to_numpy()
    is_duplicate = is_scored & (frame["hash"] == frame["hash"].shift(fill_value="")).to_numpy()
    is_conflicting = is_duplicate & (sample.y_true[rows] != np.roll(sample.y_true[rows], 1))
    if is_conflicting.any():
        index = int(is_conflicting.argmax())
        first, second = map(table.source.describe_row, sorted(rows[index - 1 : index + 1].tolist()))
        raise BadInput(
            f"{second} is the same image as {first[0].lower()}{first[1:]}, with the other label "
            f"(conflicting pairs: {is_conflicting.sum():,}). Correct one of them."
        )
    return np.asarray(rows[~is_duplicate])


def _compute_data_hash(sample: Sample, hashes: pl.Series) -> str:
    digest = hashlib.sha256(repr((len(sample), list(sample.subgroups))).encode())
    digest.update(hashes.str.join(",").item().encode())
    for column in _get_hashed_columns(sample):
        digest.update(column.astype("<f8").tobytes())
    return digest.hexdigest()


def _select_isolated_confidences(sample: Sample) -> pl.Series:
    """Return, as row ids, the confidences that are unlikely to recur by coincidence.

    Their neighbours are many times further away than the table's smallest step.
    """
    values, counts = np.unique(sample.confidence[~np.isnan(sample.confidence)], return_counts=True)
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    is_isolated = (counts == 1) & (gaps[:-1] + gaps[1:] > _MIN_ISOLATION_STEPS * gaps.min())
    # Reversed digits make the smallest strings a random sample.
    return pl.Series(values[is_isolated]).cast(pl.String).str.reverse()
