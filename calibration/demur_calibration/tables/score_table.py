"""The score table: a true class, a predicted class and a confidence for each row."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from demur_calibration.tables.column_mapping import STANDARD_MAPPING, ColumnMapping
from demur_calibration.tables.column_parsers import parse_class_column, parse_number_column
from demur_calibration.tables.column_text import format_values, normalize_column_name
from demur_calibration.tables.readers import read_table
from demur_calibration.tables.table import Table
from demur_calibration.tables.writers import write_table
from demur_calibration.validation import to_array
from demur_core.errors import BadInput
from demur_core.ood_check import OodCheck, is_calibration_check
from demur_core.score import ROUNDING_TOLERANCE

SCORE_COLUMNS = ("y_true", "y_pred", "confidence", "kappa", "probability")
STANDARD_COLUMNS = (
    *SCORE_COLUMNS,
    *("model", "kind", "image_hash", "reason", "trained_on", "ood_check", "ood_distance"),
)


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """Parsed scores. `confidence` is NaN in a row with a `reason`, which counts as abstained."""

    y_true: NDArray[np.int64]
    y_pred: NDArray[np.int64]
    confidence: NDArray[np.float64]
    kind: str | None
    model: str | None
    source: Table
    ood_check: OodCheck | None = None
    """The certificate's check that scored it. The file has only its id: see `with_ood_check`."""

    @classmethod
    def from_table(
        cls,
        table: Table,
        labels: Sequence[str] | None = None,
        columns: ColumnMapping = STANDARD_MAPPING,
    ) -> ScoreTable:
        """Parse a table's cells.

        Args:
            table: The cells.
            labels: The names of the negative and the positive class.
            columns: The table's own names of the score columns.

        Raises:
            BadInput: A score column is missing, or a cell is invalid.
        """
        mapped_table = columns.rename_columns(table, labels)
        if missing_names := _list_missing_columns(mapped_table):
            raise BadInput(
                f"The table has no column {format_values(missing_names)}. "
                "A score table has the columns y_true, y_pred and confidence, or y_true and "
                f"probability; this one has {format_values(table.frame.columns)}. "
                + columns.format_hint(table.frame.columns)
            )
        table = mapped_table
        model, kind = _get_constant_value(table, "model"), _get_constant_value(table, "kind")
        if model and set(table.get_text("y_true").unique()) <= {"0", "1"}:
            labels = (
                None  # `demur score` writes class indices, even for a model with labels 1 and 2.
            )
        is_rejected = (table.get_optional_text("reason") != "").to_numpy()
        y_true = parse_class_column(table, "y_true", labels)
        confidence_columns = [name for name in ("confidence", "kappa") if name in table]
        if len(confidence_columns) == 2:
            raise BadInput("The table has both confidence and kappa. Keep one of them.")
        if confidence_columns:
            y_pred = parse_class_column(table, "y_pred", labels, may_be_empty=is_rejected)
            confidence = _parse_finite_numbers(table, confidence_columns[0], is_rejected)
            return cls(y_true, y_pred, confidence, kind and kind.lower(), model, table)
        positive = _parse_probabilities(table, labels, is_rejected)
        confidence = np.maximum(positive, 1 - positive)
        return cls(y_true, (positive > 0.5).astype(np.int64), confidence, "softmax", model, table)

    def with_ood_check(self, check: OodCheck | None) -> ScoreTable:
        """Return the table with a certificate's `ood_check`; None stands for the model's checks.

        Raises:
            BadInput: The table was scored under another check, which rejects other images.
        """
        check_id = self.ood_check_id
        if check is None and is_calibration_check(check_id):
            raise BadInput(
                f"the table was scored under the out-of-distribution check {check_id}, which only "
                "its certificate holds: name it with --certificate, or score the images again"
            )
        if check and check.id != check_id:
            raise BadInput(
                "the certificate has its own out-of-distribution check, and the table was not "
                "scored under it: give the images, or a table from `demur score --certificate`"
            )
        return replace(self, ood_check=check)

    def __len__(self) -> int:
        return len(self.y_true)

    @property
    def image_hashes(self) -> NDArray[np.str_] | None:
        """None if the table has none; the empty string for a row without one."""
        hashes = self.source.get_optional_text("image_hash")
        return np.asarray(hashes.to_numpy(), dtype=np.str_) if (hashes != "").any() else None

    @property
    def reason_counts(self) -> Counter[str]:
        """The number of rows without a score, by `reason`."""
        reasons = self.source.get_optional_text("reason")
        return Counter(reasons.filter(reasons != ""))

    @property
    def ood_check_id(self) -> str | None:
        """The id of the out-of-distribution check that scored the table, if any."""
        return _get_constant_value(self.source, "ood_check")

    @property
    def ood_distances(self) -> NDArray[np.float64] | None:
        """Each row's `Score.ood_distance`, or NaN. None if the table has no such column."""
        if "ood_distance" not in self.source:
            return None
        return parse_number_column(self.source, "ood_distance")

    @property
    def columns(self) -> tuple[str, ...]:
        """The normalised names of the non-standard columns."""
        return tuple(name for name in self.source.column_names if name not in STANDARD_COLUMNS)

    def get_required_column(self, name: str) -> NDArray[np.str_]:
        """Return any column as strings. Raises BadInput for an empty cell."""
        return self.source.get_required_column(name)

    def write(self, path: str | Path) -> None:
        """Write `y_true,y_pred,confidence` and every other column, as `write_table` does."""
        scores = {
            "y_true": pl.Series(self.y_true),
            "y_pred": pl.Series(self.y_pred),
            "confidence": pl.Series(self.confidence).fill_nan(None),
        }
        if self.kind and "kind" not in self.source:
            scores["kind"] = pl.repeat(self.kind, len(self), eager=True)
        other_columns = [
            self.source.frame[saved_name]
            for name, saved_name in self.source.column_names.items()
            if name not in scores and name != "kappa"
        ]
        write_table(pl.DataFrame(scores).hstack(other_columns), Path(path))


def read_score_table(
    path: str | Path, labels: Sequence[str] | None = None, **column_options: str | None
) -> ScoreTable:
    """Read a score table from a CSV, TSV, xlsx or Parquet file.

    Args:
        path: The file.
        labels: The names of the negative and the positive class, if the table uses names.
        **column_options: The table's own names of its columns: `label_column`, and either
            `probability_column`, or `prediction_column` and `confidence_column`.

    Raises:
        BadInput: The file is not a valid score table. The message names the line.
    """
    return to_score_table(Path(path), labels, ColumnMapping.from_options(**column_options))


def read_score_cells(
    path: Path, columns: ColumnMapping, extra_columns: Iterable[str] = ()
) -> Table:
    """Read a score table unparsed. Its header may be recognised by `extra_columns` too."""
    expected_columns = dict.fromkeys(
        [*SCORE_COLUMNS, *columns.column_keys.values(), *extra_columns]
    )
    return read_table(path, expected_columns, columns.format_hint)


def _list_missing_columns(table: Table) -> list[str]:
    has_confidence = "confidence" in table or "kappa" in table
    names = ["y_true", "y_pred" if has_confidence else "probability"]
    return [name for name in names if name not in table]


def _get_constant_value(table: Table, name: str) -> str | None:
    if name not in table:
        return None
    text = table.get_optional_text(name)
    first: str = text[0]
    table.raise_for_invalid_rows(
        name, text != first, f"The first row has {format_values([first])}; all rows must agree."
    )
    return first or None


def _parse_finite_numbers(
    table: Table, name: str, is_rejected: NDArray[np.bool_]
) -> NDArray[np.float64]:
    numbers = parse_number_column(table, name)
    hint = "Give a finite number, or say in a column named reason why the row has no score."
    table.raise_for_invalid_rows(name, ~np.isfinite(numbers) & ~is_rejected, hint)
    # A user's notes in a column named `reason` would otherwise turn errors into abstentions.
    table.raise_for_invalid_rows(
        "reason",
        np.isfinite(numbers) & is_rejected,
        f"That says the row is never answered, yet it has a {name}. Empty that cell, or rename "
        "the column reason if it holds notes of your own.",
    )
    return np.where(is_rejected, np.nan, numbers)


def _parse_probabilities(
    table: Table, labels: Sequence[str] | None, is_rejected: NDArray[np.bool_]
) -> NDArray[np.float64]:
    positive = _parse_finite_numbers(table, "probability", is_rejected)
    is_outside = (positive < -ROUNDING_TOLERANCE) | (positive > 1 + ROUNDING_TOLERANCE)
    table.raise_for_invalid_rows("probability", is_outside, "It must lie between 0 and 1.")
    positive = np.clip(positive, 0, 1)
    if "y_pred" in table:
        y_pred = parse_class_column(table, "y_pred", labels, may_be_empty=is_rejected)
        table.raise_for_invalid_rows(
            "probability",
            np.where(y_pred == 1, positive < 0.5, positive > 0.5),
            "As the probability of the positive class, that contradicts y_pred. If it is the "
            "probability of the predicted class, name the column confidence.",
        )
    return positive


class Columns(Protocol):
    """A dict of columns, or a data frame."""

    def __getitem__(self, name: Any, /) -> Any: ...


ScoreSource = ScoreTable | str | Path | Columns


def get_group_index_levels(*containers: Any) -> dict[str, Any]:
    """Return the index levels of these pandas objects that may hold group ids, by column name.

    Those are named levels, the levels of a MultiIndex, and an index with repeated values that are
    not integers. Repeated integers are ignored, since `pandas.concat` produces them.
    """
    levels = {}
    for container in containers:
        index = getattr(container, "index", None)
        if index is None or not hasattr(index, "get_level_values"):
            continue
        for position, name in enumerate(index.names):
            if name is not None:
                column_name = normalize_column_name(str(name))
            elif index.nlevels > 1:
                column_name = f"index_level_{position}"
            elif index.dtype.kind not in "iu" and index.has_duplicates:
                column_name = "index"
            else:
                continue
            levels[column_name] = index.get_level_values(position)
    return levels


def to_score_table(
    scores: ScoreSource,
    labels: Sequence[str] | None = None,
    mapping: ColumnMapping = STANDARD_MAPPING,
) -> ScoreTable:
    """Convert a path, a data frame or a dict of columns, as `read_score_table` does a file.

    Each level of a pandas index that may hold group ids becomes a column.
    """
    if isinstance(scores, ScoreTable):
        return scores
    if isinstance(scores, str | Path):
        return ScoreTable.from_table(read_score_cells(Path(scores), mapping), labels, mapping)
    column_names: Any = getattr(scores, "columns", scores)
    columns = [(str(name), scores[name]) for name in column_names]
    column_keys = {normalize_column_name(name) for name, _ in columns}
    index_levels = get_group_index_levels(*(values for _, values in columns))
    columns += [item for item in index_levels.items() if item[0] not in column_keys]
    arrays = [to_array(values, name) for name, values in columns]
    if not arrays or {array.shape for array in arrays} != {arrays[0].shape[:1] or None}:
        raise BadInput("a score table needs columns of one length, with one value for each row")
    series = [
        pl.Series(str(index), array.astype(str) if array.dtype == object else array)
        for index, array in enumerate(arrays)
    ]
    return ScoreTable.from_table(
        Table.from_cells([name for name, _ in columns], pl.DataFrame(series)), labels, mapping
    )
