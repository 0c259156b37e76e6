"""A table of cells with their line numbers, and the limits on a table's size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from demur_calibration.tables.column_text import format_values, normalize_column_name
from demur_calibration.validation import NULL_TOKENS
from demur_core.errors import BadInput

MAX_TABLE_BYTES = 2 * 2**30  # Also bounds a workbook once unzipped.
MAX_TABLE_ROWS = 20_000_000
MAX_TABLE_COLUMNS = 5_000
MAX_WORKBOOK_CELLS = 50_000_000  # A sheet's bounding rectangle is held in memory.
MAX_TITLE_LINES = 50

# A spreadsheet evaluates a cell that starts like this, unless an apostrophe precedes it.
FORMULA_START = r"'*\s*[=+\-@]"


def check_table_size(row_count: int, column_count: int) -> None:
    """Raise BadInput if a table of this shape is over a limit."""
    if row_count > MAX_TABLE_ROWS:
        raise BadInput(f"The table has {row_count:,} rows; the limit is {MAX_TABLE_ROWS:,}.")
    if column_count > MAX_TABLE_COLUMNS:
        raise BadInput(
            f"The table has {column_count:,} columns; the limit is {MAX_TABLE_COLUMNS:,}."
        )


@dataclass(frozen=True, eq=False)
class Table:
    """Column names and cells as they were saved, with the line number of each row."""

    frame: pl.DataFrame
    line_numbers: NDArray[np.int64]
    is_directory_listing: bool = False
    """Whether the rows are the files of a directory. Errors then cite a path, not a line."""
    original_names: Mapping[str, str] = field(default_factory=dict)
    """The file's name of each column that a ColumnMapping has renamed, by its new name."""

    @classmethod
    def from_cells(
        cls, column_names: Sequence[str], cells: pl.DataFrame, first_line: int = 2
    ) -> Table:
        """Name the columns of `cells`, and drop empty rows and empty unnamed columns.

        Args:
            column_names: One name for each column; an empty one becomes `column_N`.
            cells: The rows below the header.
            first_line: The line number of the first row.

        Raises:
            BadInput: The table is too large or empty, or two columns have one name.
        """
        check_table_size(*cells.shape)
        columns: dict[str, pl.Series] = {}
        for position, (column_name, column) in enumerate(zip(column_names, cells, strict=True), 1):
            if not column_name.strip() and not _is_nonempty(column).any():
                continue
            name = column_name.strip() or f"column_{position}"
            if normalize_column_name(name) in columns:
                raise BadInput(
                    f"Two columns are named {format_values([name])}. Rename one of them."
                )
            columns[normalize_column_name(name)] = column.alias(name)
        frame = pl.DataFrame(list(columns.values()))
        has_content = pl.repeat(False, frame.height, eager=True)
        for column in frame:
            has_content |= _is_nonempty(column)
            if has_content.all():
                break
        if not has_content.any():
            raise BadInput("The table has a header but no rows.")
        return cls(frame.filter(has_content), np.flatnonzero(has_content.to_numpy()) + first_line)

    @property
    def column_names(self) -> dict[str, str]:
        """Each column's name as saved, by its normalised name."""
        return {
            normalize_column_name(column_name): column_name for column_name in self.frame.columns
        }

    def __contains__(self, name: str) -> bool:
        return normalize_column_name(name) in self.column_names

    def make_unique_name(self, name: str) -> str:
        """Return `name`, prefixed with `input_` until no column has that name."""
        return self.make_unique_name(f"input_{name}") if name in self else name

    def get_cells(self, name: str) -> pl.Series:
        """Return the column `name`. Raises BadInput if it is absent, nested or binary."""
        if name not in self:
            raise BadInput(
                f"The table has no column {format_values([name])}; "
                f"it has {format_values(self.frame.columns)}."
            )
        column = self.frame[self.column_names[normalize_column_name(name)]]
        if column.dtype.is_nested() or column.dtype == pl.Binary:
            raise BadInput(
                f"Column {format_values([name])} holds {column.dtype}, not text or numbers."
            )
        return column

    def get_text(self, name: str) -> pl.Series:
        """Return a column as stripped strings, with the empty string for an empty cell."""
        text = self.get_cells(name).cast(pl.String).fill_null("").str.strip_chars()
        if text.str.starts_with("'").any():
            text = text.str.replace(f"^'({FORMULA_START})", "$1")
        return text

    def get_optional_text(self, name: str) -> pl.Series:
        """Like `get_text`, but an absent column and null tokens such as `NA` are empty."""
        if name not in self:
            return pl.repeat("", self.frame.height, eager=True)
        text = self.get_text(name)
        return text.set(text.str.to_lowercase().is_in(NULL_TOKENS), "")

    def get_required_column(self, name: str) -> NDArray[np.str_]:
        """Like `get_text`, but raises BadInput for an empty cell."""
        text = self.get_text(name)
        self.raise_for_invalid_rows(name, text == "", "Every row needs a value there.")
        return np.asarray(text.to_numpy(), dtype=np.str_)

    def raise_for_invalid_rows(
        self, name: str, is_invalid: pl.Series | NDArray[np.bool_], hint: str
    ) -> None:
        """Raise BadInput for the first invalid row, with its line, its `name` cell and `hint`."""
        rows = np.flatnonzero(np.asarray(is_invalid))
        if rows.size == 0:
            return
        more_rows = f" (and {rows.size - 1:,} more)" if rows.size > 1 else ""
        location = f"{self.describe_row(int(rows[0]))}{more_rows}"
        if self.is_directory_listing:
            raise BadInput(f"{location}: {hint}")
        cell = self.get_text(name)[int(rows[0])]
        name = self.original_names.get(name, name)
        raise BadInput(
            f"{location}: {name} is {format_values([cell]) if cell else 'empty'}. {hint}"
        )

    def describe_row(self, row_index: int) -> str:
        """Return `Line 5`, or `File 'tumor/a.png'` for a directory listing."""
        if self.is_directory_listing:
            return f"File {self.get_cells('path')[row_index]!r}"
        return f"Line {self.line_numbers[row_index]}"


def _is_nonempty(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        return (column.str.strip_chars() != "").fill_null(False)
    return column.is_not_null()
