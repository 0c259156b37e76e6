"""A site sample: the scores of units drawn at random, which are labelled afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from demur_calibration.dataset import (
    build_dataset,
    get_group_column,
    read_group_ids,
    read_group_indices,
    require_unit,
)
from demur_calibration.label_scope import describe_label_scope, get_scope_mask, impute_labels
from demur_calibration.site_design import SiteDesign, check_unit_count
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.tables.table import Table
from demur_calibration.validation import Bools, Ints
from demur_calibration.withholding import find_withheld_rows
from demur_core.constants import ASSUMED_LABEL_COLUMN, LABEL_SCOPE_COLUMN
from demur_core.errors import BadInput


def draw_units(table: Table, design: SiteDesign) -> Table:
    """Return the rows of `design.units` units drawn without replacement, unit by unit.

    Raises:
        BadInput: The unit is not stated, or `table` has fewer units.
    """
    options = design.options
    require_unit(table, options.group_by, options.unit)
    if column := get_group_column(table, options.group_by, options.unit):
        # Stored as a column, because `subdirectory` is otherwise derived from the labels.
        group_ids = pl.Series(table.column_names.get(column, column), read_group_ids(table, column))
        table = replace(table, frame=table.frame.with_columns(group_ids))
    unit_indices = _get_unit_indices(table, design)
    unit_count = int(unit_indices.max()) + 1
    if unit_count < design.units:
        raise BadInput(f"the sample size is {design.units:,}, but there are {unit_count:,} units")
    ranks = np.random.default_rng(options.seed).permutation(unit_count)[unit_indices]
    return _select_rows(table, np.argsort(ranks, kind="stable")[: np.sum(ranks < design.units)])


def set_column(table: Table, name: str, values: pl.Series | pl.Expr) -> Table:
    """Return `table` with `values` as the column `name`, which may exist in another spelling."""
    column = values.alias(table.column_names.get(name, name))
    return replace(table, frame=table.frame.with_columns(column))


@dataclass(frozen=True)
class SiteSample:
    """The rows that the threshold search will see. `table.y_true` holds no labels."""

    design: SiteDesign
    table: ScoreTable

    @classmethod
    def from_scores(cls, design: SiteDesign, table: ScoreTable) -> Self:
        """Remove the units that were withheld for the out-of-distribution check of `table`.

        Raises:
            BadInput: No labels could make the rest certifiable, or calibration would reject it.
        """
        options = design.options
        column = get_group_column(table.source, options.group_by, options.unit)
        is_withheld = find_withheld_rows(table, _get_groups(table.source, design), column)
        source = _select_rows(table.source, np.flatnonzero(~is_withheld))
        source = set_column(source, "y_true", pl.lit(0))
        source = set_column(source, "y_pred", pl.Series(table.y_pred[~is_withheld]))
        sample = cls(design, ScoreTable.from_table(source).with_ood_check(table.ood_check))
        # Training images and invalid columns are reported now, before anyone has labelled.
        build_dataset(sample.table, options.kind, options.group_by, options.unit, options.subgroup)
        is_trial = sample.needs_label & ~np.isnan(sample.table.confidence)
        trial_count = len(np.unique(_get_unit_indices(source, design)[is_trial]))
        scope_text = describe_label_scope(design.label_scope)
        check_unit_count(options, trial_count, f"the {scope_text} with a score come from")
        return sample

    @property
    def needs_label(self) -> Bools:
        """Whether each row is in the design's label scope."""
        return get_scope_mask(self.design.label_scope, self.table.y_pred, self.table.confidence)

    def add_labels(self, labels: Sequence[int | None]) -> ScoreTable:
        """Return the table to calibrate on.

        Args:
            labels: The class index of each row of `needs_label`, in order. None stands for an
                image that could not be labelled, whose prediction is then counted as wrong.
        """
        table, scope = self.table, self.design.label_scope
        values = np.zeros(len(table))
        values[self.needs_label] = np.array(labels, dtype=np.float64)
        is_unknown = np.isnan(values)
        y_true = np.where(is_unknown, 1 - table.y_pred, values).astype(np.int64)
        y_true = impute_labels(scope, y_true, table.y_pred, table.confidence)
        source = set_column(table.source, "y_true", pl.Series(y_true))
        source = set_column(source, LABEL_SCOPE_COLUMN, pl.lit(scope))
        assumptions = pl.Series(np.where(is_unknown, "wrong", ""))
        source = set_column(source, ASSUMED_LABEL_COLUMN, assumptions)
        return replace(table, y_true=y_true, source=source)


def _get_groups(table: Table, design: SiteDesign) -> Ints | None:
    column = get_group_column(table, design.options.group_by, design.options.unit)
    return read_group_indices(table, column) if column else None


def _get_unit_indices(table: Table, design: SiteDesign) -> Ints:
    groups = _get_groups(table, design)
    return np.arange(table.frame.height) if groups is None else groups


def _select_rows(table: Table, rows: Ints) -> Table:
    return replace(table, frame=table.frame[rows], line_numbers=table.line_numbers[rows])
