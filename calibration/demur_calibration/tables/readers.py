"""Readers of CSV, TSV, xlsx and Parquet files. The format is detected from the content."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

import fastexcel
import polars as pl

from demur_calibration.tables import table
from demur_calibration.tables.column_text import format_values, normalize_column_name
from demur_calibration.tables.table import Table, check_table_size
from demur_core.errors import BadInput

SEPARATORS = ",\t;|"
_MAX_HEADER_BYTES = 2**20
_ROW_NAMES_HINT = "If the first cell is a row name from R, write the table with row.names = FALSE."
_PARSE_ERRORS = (
    csv.Error,
    fastexcel.FastExcelError,
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    # zipfile raises all of these.
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError),
)


class _MissingHeaderError(Exception):
    """No row has the expected columns. `first_row` may be a header with other names."""

    def __init__(self, first_row: Sequence[str]) -> None:
        self.first_row = first_row


def read_table(
    path: Path,
    expected_columns: Collection[str],
    format_hint: Callable[[Sequence[str]], str] = lambda _: "",
) -> Table:
    """Read the table at `path`. Its header is the first row with two of `expected_columns`.

    If there is only one such column, that one suffices. If there is no header, the error ends with
    `format_hint` of the first row.

    Raises:
        BadInput: The file is too large, is damaged, or has no such header.
    """
    if _exceeds_size_limit(path.stat().st_size):
        raise BadInput(f"The table is larger than the limit of {table.MAX_TABLE_BYTES:,} bytes.")
    content = path.read_bytes()
    try:
        if content.startswith(b"PAR1"):
            return _read_parquet(content)
        if content.startswith(b"PK\x03\x04"):
            return _read_workbook(content, expected_columns)
        return _read_delimited(content, expected_columns)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"Line {line} is not UTF-8 text. Save the table as CSV UTF-8, xlsx or Parquet."
        ) from None
    except _MissingHeaderError as error:
        message = _format_missing_header(error.first_row, expected_columns)
        raise BadInput(f"{message} {format_hint(error.first_row)}".rstrip()) from None
    except BadInput:
        raise
    except _PARSE_ERRORS as error:
        cause = str(error).partition("\n")[0][:200]
        raise BadInput(f"The table is damaged or in an unknown format: {cause}") from None


def _exceeds_size_limit(size_bytes: int) -> bool:
    return size_bytes > table.MAX_TABLE_BYTES


def _is_header(row: Sequence[str], expected_columns: Collection[str]) -> bool:
    return sum(normalize_column_name(cell) in expected_columns for cell in row) >= min(
        2, len(expected_columns)
    )


def _format_missing_header(first_row: Sequence[str], expected_columns: Collection[str]) -> str:
    description = (
        f"starts with {format_values(first_row)}"
        if any(first_row)
        else "has nothing in its first row"
    )
    return (
        f"No header with columns among {', '.join(expected_columns)} was found; "
        f"the table {description}."
    )


def _read_parquet(content: bytes) -> Table:
    scan = pl.scan_parquet(io.BytesIO(content))
    check_table_size(scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
    frame = scan.collect()
    return Table.from_cells(frame.columns, frame, first_line=1)


def _read_delimited(content: bytes, expected_columns: Collection[str]) -> Table:
    if not content.isascii():
        content = content.decode().lstrip("\ufeff").encode()
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    lines = content[:_MAX_HEADER_BYTES].split(b"\n", table.MAX_TITLE_LINES + 1)
    for index, line in enumerate(lines[: table.MAX_TITLE_LINES + 1]):
        for separator in SEPARATORS:
            text = line.decode(errors="replace")
            column_names = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            if _is_header(column_names, expected_columns):
                body = content[sum(len(header_line) + 1 for header_line in lines[: index + 1]) :]
                cells = _read_cells(body, separator, len(column_names), first_line=index + 2)
                return Table.from_cells(column_names, cells, first_line=index + 2)
    first_line = lines[0].decode(errors="replace")
    separator = max(SEPARATORS, key=first_line.count)
    raise _MissingHeaderError(next(csv.reader([first_line], delimiter=separator), []))


def _read_cells(body: bytes, separator: str, column_count: int, first_line: int) -> pl.DataFrame:
    line_count = body.count(b"\n") + (not body.endswith(b"\n"))
    check_table_size(line_count, column_count)
    header = separator.join(map(str, range(column_count))).encode() + b"\n"
    with suppress(pl.exceptions.PolarsError):
        cells = pl.read_csv(
            header + body, separator=separator, infer_schema=False, truncate_ragged_lines=False
        )
        if cells.height == line_count:
            return cells
    # polars names no line in its errors, and merges the rows between two stray quotes.
    return _read_cells_strictly(body.decode(), separator, column_count, first_line)


def _read_cells_strictly(
    body: str, separator: str, column_count: int, first_line: int
) -> pl.DataFrame:
    rows: list[list[str]] = []
    try:
        for row in csv.reader(
            io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True
        ):
            if any(row[column_count:]):
                hint = f"Put quotes around a cell that holds {separator!r}."
                if not rows and len(row) == column_count + 1:
                    hint = f"{_ROW_NAMES_HINT} Otherwise: {hint}"
                raise BadInput(
                    f"Line {first_line + len(rows)} has {len(row)} cells ({format_values(row)}) "
                    f"under a header of {column_count}. {hint}"
                )
            rows.append((row + [""] * column_count)[:column_count])
    except csv.Error as error:
        raise BadInput(f"Line {first_line + len(rows)} has a stray quote ({error}).") from None
    return pl.DataFrame(rows, schema={str(i): pl.String for i in range(column_count)}, orient="row")


def _read_workbook(content: bytes, expected_columns: Collection[str]) -> Table:
    _check_workbook_size(content)
    workbook = fastexcel.read_excel(content)
    tables: dict[str, Table] = {}
    first_row: list[str] = []
    for name in workbook.sheet_names:
        cells = _read_sheet(workbook, name)
        for index, row in enumerate(cells.head(table.MAX_TITLE_LINES + 1).fill_null("").rows()):
            first_row = first_row or list(row)
            if _is_header(row, expected_columns):
                tables[name] = Table.from_cells(row, cells[index + 1 :], first_line=index + 2)
                break
    if not tables:
        raise _MissingHeaderError(first_row)
    if len(tables) > 1:
        raise BadInput(
            f"The sheets {format_values(list(tables))} each hold a table. Keep one of them."
        )
    return next(iter(tables.values()))


def _read_sheet(workbook: fastexcel.ExcelReader, name: str) -> pl.DataFrame:
    """Return every cell as text. fastexcel rounds numbers in text, so those are read again."""
    texts = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
    numbers = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    return pl.DataFrame(
        number.cast(pl.String).zip_with(
            (text.cast(pl.Float64, strict=False) != number).fill_null(False), text
        )
        for text, number in zip(texts, numbers, strict=True)
    )


def _check_workbook_size(content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if _exceeds_size_limit(sum(member.file_size for member in archive.infolist())):
            raise BadInput(f"The workbook unzips to more than {table.MAX_TABLE_BYTES:,} bytes.")
        for name in archive.namelist():
            with archive.open(name) as member:
                dimension = re.search(
                    rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', member.read(4096)
                )
            if dimension is None:
                continue
            column_count = sum(
                26**i * (letter - 64) for i, letter in enumerate(reversed(dimension[1]))
            )
            if column_count * int(dimension[2]) > table.MAX_WORKBOOK_CELLS:
                raise BadInput(
                    f"A sheet reaches cell {(dimension[1] + dimension[2]).decode()}; the limit is "
                    f"{table.MAX_WORKBOOK_CELLS:,} cells. Delete stray cells, or save it as CSV."
                )
