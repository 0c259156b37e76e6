"""Column names and cell values as text. The service imports this, so it must not need polars."""

import re
from collections.abc import Sequence


def normalize_column_name(column_name: str) -> str:
    """Return the name by which a column is looked up: `Patient ID` gives `patient_id`."""
    return re.sub(r"[\s\-]+", "_", column_name.strip().lower())


def format_values(values: Sequence[object], max_count: int = 8) -> str:
    """Return the first `max_count` of a user's `values`, quoted and truncated for a message."""
    text = ", ".join(repr(str(value)[:60]) for value in values[:max_count])
    return text if len(values) <= max_count else f"{text} and {len(values) - max_count} more"
