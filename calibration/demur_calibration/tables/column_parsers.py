"""Parsers of class columns and numeric columns."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from demur_calibration.class_labels import build_class_index_map, normalize_label
from demur_calibration.tables.column_text import format_values
from demur_calibration.tables.table import Table


def parse_class_column(
    table: Table,
    name: str,
    labels: Sequence[str] | None,
    may_be_empty: NDArray[np.bool_] | None = None,
) -> NDArray[np.int64]:
    """Return the column `name` as class indices, 0 and 1.

    Args:
        table: The table to read.
        name: The column's name.
        labels: The names of the negative and the positive class, if known.
        may_be_empty: A mask of the rows in which an empty cell is allowed, and gives 0.

    Raises:
        BadInput: A cell is empty or is not one of the two classes.
    """
    index_by_label = build_class_index_map(labels)
    text = table.get_text(name)
    if may_be_empty is not None and may_be_empty.any():
        text = text.zip_with(~pl.Series(may_be_empty), table.get_optional_text(name))
    is_empty = (text == "").to_numpy()
    table.raise_for_invalid_rows(
        name,
        is_empty if may_be_empty is None else is_empty & ~may_be_empty,
        "Give the row its label.",
    )
    normalized_labels = {value: normalize_label(value) for value in text.unique().sort() if value}
    unknown_values = [
        value for value, key in normalized_labels.items() if key not in index_by_label
    ]
    values_text = f"The column holds {format_values(list(normalized_labels))}"
    if unknown_values:
        hint = (
            f"{values_text}, so it is not clear which is the positive label. Write 0 and 1 "
            "(or false and true), or name the two labels, negative first."
            if labels is None
            else f"{values_text}. Write {labels[0]!r} (negative) or {labels[1]!r} (positive)."
        )
        table.raise_for_invalid_rows(name, text.is_in(unknown_values), hint)
    if {"0", "-1"} <= set(normalized_labels.values()) and index_by_label["0"] == index_by_label[
        "-1"
    ]:
        minus_one = [value for value, key in normalized_labels.items() if key == "-1"]
        table.raise_for_invalid_rows(
            name, text.is_in(minus_one), f"{values_text}: more than two classes."
        )
    positive = [value for value, key in normalized_labels.items() if index_by_label[key] == 1]
    return np.asarray(text.is_in(pl.Series(positive, dtype=pl.String).implode()), dtype=np.int64)


def parse_number_column(table: Table, name: str) -> NDArray[np.float64]:
    """Return the column `name` as floats, with NaN for a cell that is not a number.

    A decimal comma and a percent sign are accepted.

    Raises:
        BadInput: The meaning of the commas is ambiguous.
    """
    cells = table.get_cells(name)
    if not cells.dtype.is_numeric():
        cells = cells.cast(pl.String)
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        numbers = _normalize_decimal_notation(table, name).cast(pl.Float64, strict=False)
    return np.array(numbers.fill_null(np.nan).to_numpy(), dtype=np.float64)


def _normalize_decimal_notation(table: Table, name: str) -> pl.Series:
    text = table.get_text(name).str.replace("−", "-", literal=True).str.replace(r"\s*%$", "e-2")
    has_comma = text.str.contains(",", literal=True)
    if text.str.contains(".", literal=True).any():
        table.raise_for_invalid_rows(
            name, has_comma, "The column mixes points and commas. Use a point throughout."
        )
    if text.filter(has_comma).str.contains(r"^[+\-]?[1-9]\d{0,2},\d{3}$").all():
        table.raise_for_invalid_rows(
            name, has_comma, "The comma may mark decimals or thousands. Use a point."
        )
    return text.str.replace(",", ".", literal=True)
