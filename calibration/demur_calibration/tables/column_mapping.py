"""The options that map a score table's own column names to the standard ones."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from demur_calibration.class_labels import build_class_index_map, normalize_label
from demur_calibration.tables.column_text import format_values, normalize_column_name
from demur_core.base_model import BaseOptions
from demur_core.errors import BadInput

if TYPE_CHECKING:  # The service imports this module, and its workers must not load polars.
    from demur_calibration.tables.table import Table

_STANDARD_NAME_BY_OPTION = {
    "label_column": "y_true",
    "probability_column": "probability",
    "prediction_column": "y_pred",
    "confidence_column": "confidence",
}
# These only select the example in an error message. A column is never mapped by a guess.
_COMMON_NAME_PATTERNS = {
    "label_column": r"y|y_test|gt|class|target|actual|observed|outcome|(\w+_)?(labels?|truth)",
    "probability_column": r"p|(\w+_)?(score|prob|proba|probs|probability)(_\w+)?|\.pred_\w+",
    "prediction_column": r"y_?hat|(y_)?pred(s|icted|iction)?(_class|_label)?|\.pred_class",
    "confidence_column": r"conf|certainty",
}

ColumnName = Annotated[str, Field(min_length=1, max_length=256)]


class ColumnMapping(BaseOptions):
    """The names of a table's score columns, where they differ from the standard ones."""

    label_column: ColumnName | None = None
    """The column of true classes. Default: `y_true`."""
    probability_column: ColumnName | None = None
    """The column with the probability of the positive class. Default: `probability`."""
    prediction_column: ColumnName | None = None
    """The column of predicted classes. Default: `y_pred`."""
    confidence_column: ColumnName | None = None
    """The column with the confidence in the predicted class. Default: `confidence`."""

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if len(set(self.column_keys.values())) < len(self.column_keys):
            raise ValueError("Two options map the same column. Give each its own.")
        if self.probability_column and self.confidence_column:
            raise ValueError("Give either `probability_column` or `confidence_column`, not both.")
        return self

    @classmethod
    def pop_from_options(cls, options: dict[str, Any]) -> Self:
        """Remove the mapping's keys from `options`, and return them validated."""
        return cls.from_options(**{name: options.pop(name, None) for name in cls.model_fields})

    @property
    def column_keys(self) -> dict[str, str]:
        """The normalised name of each mapped column, by standard name."""
        return {
            _STANDARD_NAME_BY_OPTION[option]: normalize_column_name(name)
            for option, name in self
            if name
        }

    def rename_columns(self, table: Table, labels: Sequence[str] | None) -> Table:
        """Return `table` with the standard names. A column that would compete is `input_NAME`.

        Raises:
            BadInput: A mapped column is absent, or is named for the negative class.
        """
        keys = self.column_keys
        if not keys:
            return table
        renamed = {table.get_cells(key).name: name for name, key in keys.items()}
        if self.probability_column:
            _check_positive_class(self.probability_column, labels)
        has_score = self.probability_column or self.confidence_column
        competing_names = {*keys, *(("confidence", "kappa") if has_score else ())}
        for name, saved_name in table.column_names.items():
            if name in competing_names and saved_name not in renamed:
                renamed[saved_name] = table.make_unique_name(name)
        original_names = {new_name: saved_name for saved_name, new_name in renamed.items()}
        return replace(table, frame=table.frame.rename(renamed), original_names=original_names)

    def format_hint(self, column_names: Sequence[str]) -> str:
        """Return the options to give for a table with `column_names`, as a sentence."""
        keys = {normalize_column_name(name) for name in column_names}
        mapped_keys = self.column_keys
        if missing_keys := [key for key in mapped_keys.values() if key not in keys]:
            return f"Check the spelling of the mapped column {format_values(missing_keys)}."
        present = {*keys, *mapped_keys} | ({"confidence"} if "kappa" in keys else set())
        candidates = [
            name for name in column_names if normalize_column_name(name) not in mapped_keys.values()
        ]
        matches = {
            option: _find_common_names(option, candidates) for option in _COMMON_NAME_PATTERNS
        }
        has_confidence = "confidence" in present or (
            matches["confidence_column"] and not matches["probability_column"]
        )
        score_options = (
            ["prediction_column", "confidence_column"] if has_confidence else ["probability_column"]
        )
        example = " and ".join(
            f"`{option}={matches[option][0] if len(matches[option]) == 1 else 'COLUMN'}`"
            for option in ["label_column", *score_options]
            if _STANDARD_NAME_BY_OPTION[option] not in present
        )
        if not example:
            return ""
        note = " The probability must be that of the positive class."
        return f"Name your columns, as with {example}.{note if 'probability' in example else ''}"


STANDARD_MAPPING = ColumnMapping()


def _find_common_names(option: str, column_names: Sequence[str]) -> list[str]:
    """Return the names that suit `option`. A predicted class suits no other option."""
    pattern, excluded = _COMMON_NAME_PATTERNS[option], _COMMON_NAME_PATTERNS["prediction_column"]
    return [
        name.strip()
        for name in column_names
        if len(key := normalize_column_name(name)) <= 60
        and re.fullmatch(pattern, key)
        and (pattern == excluded or not re.fullmatch(excluded, key))
    ]


def _check_positive_class(column_name: str, labels: Sequence[str] | None) -> None:
    """Reject a column such as `.pred_normal`, whose name ends with the negative label."""
    index_by_label = build_class_index_map(labels)
    name = normalize_label(column_name.replace(".", "_"))
    # `prob_1` is the second output of a model, even if its labels are 1 and 2.
    suffixes = [key for key in index_by_label if not key.isdecimal() and name.endswith(f"-{key}")]
    if suffixes and index_by_label[label := max(suffixes, key=len)] == 0:
        raise BadInput(
            f"The column {format_values([column_name])} is named for the negative class {label!r}. "
            "`probability_column` must hold the probability of the positive class."
        )
