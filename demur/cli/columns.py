"""The options that map a score table's own column names, for every command that reads one."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

_HELP_BY_OPTION = {
    "--label-column": "The score table's true classes.  [default: y_true]",
    "--probability-column": "Its probabilities of the positive class.  [default: probability]",
    "--prediction-column": "Its predicted classes.  [default: y_pred]",
    "--confidence-column": "Its confidences in the predicted class.  [default: confidence]",
}


def add_column_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them to `command` as the ColumnMapping `columns`."""

    @wraps(command)
    def run_command(**options: Any) -> Any:
        from demur_calibration.tables.column_mapping import ColumnMapping

        columns = ColumnMapping.pop_from_options(options)
        if columns.column_keys and not (options["scores"] or options.get("test")):
            raise click.UsageError("the column options describe a score table: give --scores")
        return command(columns=columns, **options)

    decorated: Callable[..., Any] = run_command
    for option, help_text in reversed(_HELP_BY_OPTION.items()):
        decorated = click.option(option, metavar="COLUMN", help=help_text)(decorated)
    return decorated
