"""Writers of CSV, TSV, xlsx and Parquet files. Text is never a formula, and floats are exact."""

import io
import uuid
from pathlib import Path

import polars as pl
import xlsxwriter

from demur_calibration.tables.table import FORMULA_START
from demur_core.errors import BadInput

MAX_SHEET_ROWS = 1_048_575


def check_row_count(row_count: int, path: Path) -> None:
    """Raise BadInput if the format of `path` cannot hold `row_count` rows."""
    if path.suffix.lower() == ".xlsx" and row_count > MAX_SHEET_ROWS:
        raise BadInput(f"A sheet holds at most {MAX_SHEET_ROWS:,} rows. Use .csv or .parquet.")


def write_table(frame: pl.DataFrame, path: Path) -> None:
    """Write `frame` atomically, in the format that the suffix of `path` names (default: CSV).

    Raises:
        BadInput: The format cannot hold the table.
    """
    check_row_count(frame.height, path)
    try:
        content = _encode_table(frame, path.suffix.lower())
    except pl.exceptions.PolarsError as error:
        raise BadInput(f"The table cannot be written as text ({error}). Use .parquet.") from None
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_bytes(content)
        return
    resolved_path = path.resolve()
    resolved_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = resolved_path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(resolved_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _encode_table(frame: pl.DataFrame, suffix: str) -> bytes:
    buffer = io.BytesIO()
    if suffix == ".parquet":
        frame.write_parquet(buffer)
    elif suffix == ".xlsx":
        _write_workbook(frame, buffer)
    else:
        frame = frame.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
        escaped = pl.DataFrame(
            [_escape_formulas(series) if series.dtype == pl.String else series for series in frame]
        )
        escaped.columns = _escape_formulas(pl.Series(frame.columns)).to_list()
        escaped.write_csv(buffer, separator="\t" if suffix == ".tsv" else ",")
    return buffer.getvalue()


def _escape_formulas(cells: pl.Series) -> pl.Series:
    is_formula = cells.str.contains(f"^{FORMULA_START}") & ~cells.str.contains(
        r"^[+\-]([\d.,]+([eE][+\-]?\d+)?)?$"
    )
    return ("'" + cells).zip_with(is_formula.fill_null(False), cells).alias(cells.name)


def _write_workbook(frame: pl.DataFrame, buffer: io.BytesIO) -> None:
    # Excel keeps 16 digits and a confidence needs 17, so floats are written as text.
    frame = pl.DataFrame(
        [series if series.dtype.is_integer() else series.cast(pl.String) for series in frame]
    )
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        for row_index, cells in enumerate([frame.columns, *frame.rows()]):
            for column_index, cell in enumerate(cells):
                if isinstance(cell, str):
                    sheet.write_string(row_index, column_index, cell)
                elif cell is not None:
                    sheet.write_number(row_index, column_index, cell)
