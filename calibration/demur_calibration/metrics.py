"""The layout of a confusion table, and the metrics as ratios of its cells.

A confusion table is an array whose last axis is indexed by `Cell`.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur_calibration.validation import Floats, Ints
from demur_core.errors import BadInput


class Cell(IntEnum):
    """An index into a confusion table. The first four cells hold accepted predictions."""

    TN = 0
    FP = 1
    FN = 2
    TP = 3
    ABSTAINED_NEGATIVE = 4
    ABSTAINED_POSITIVE = 5


CellSet = frozenset[Cell]

TN, FP, FN, TP = Cell.TN, Cell.FP, Cell.FN, Cell.TP
ALL_CELLS = frozenset(Cell)
ACCEPTED_CELLS = frozenset({TN, FP, FN, TP})
NEGATIVE_CELLS = frozenset({TN, FP, Cell.ABSTAINED_NEGATIVE})
POSITIVE_CELLS = frozenset({FN, TP, Cell.ABSTAINED_POSITIVE})
CELLS_BY_PREDICTED_CLASS = (frozenset({TN, FN}), frozenset({FP, TP}))
ERROR_CELL_BY_PREDICTED_CLASS = (FN, FP)


def get_accepted_cells(y_true: Ints, y_pred: Ints | int) -> Ints:
    """Return the `Cell` of each row if its prediction is accepted."""
    return 2 * y_true + y_pred


def get_abstention_cells(y_true: Ints) -> Ints:
    """Return the `Cell` of each row if the policy abstains on it."""
    return y_true + Cell.ABSTAINED_NEGATIVE.value


def sum_cells(counts: NDArray[Any], cells: CellSet) -> NDArray[Any]:
    """Sum `cells` in each confusion table of `counts`."""
    return np.asarray(counts[..., sorted(cells)].sum(axis=-1))


@dataclass(frozen=True)
class Metric:
    """The ratio of the count in `numerator_cells` to that in `denominator_cells`.

    The two texts describe those cells in a guarantee, with the placeholders `{negative}` and
    `{positive}` for the class labels. Each method takes confusion tables, and returns one value
    for each.
    """

    name: str
    numerator_cells: CellSet
    denominator_cells: CellSet
    higher_is_better: bool
    denominator_text: str
    numerator_text: str

    @property
    def failure_cells(self) -> CellSet:
        """The cells that worsen the metric. Every target is an upper bound on their rate."""
        if self.higher_is_better:
            return self.denominator_cells - self.numerator_cells
        return self.numerator_cells

    @property
    def success_cells(self) -> CellSet:
        """The cells of the denominator that are not failures."""
        return self.denominator_cells - self.failure_cells

    @property
    def is_error_rate(self) -> bool:
        """Whether its failures are wrong predictions. Those of `coverage` are abstentions."""
        return self.failure_cells <= ACCEPTED_CELLS

    @property
    def depends_on_prevalence(self) -> bool:
        """Whether the denominator includes both true classes."""
        cells = self.denominator_cells
        return bool(cells & NEGATIVE_CELLS and cells & POSITIVE_CELLS)

    def count_events(self, counts: NDArray[Any]) -> NDArray[Any]:
        """Return the numerator."""
        return sum_cells(counts, self.numerator_cells)

    def count_failures(self, counts: NDArray[Any]) -> NDArray[Any]:
        """Return the count in `failure_cells`."""
        return sum_cells(counts, self.failure_cells)

    def count_trials(self, counts: NDArray[Any]) -> NDArray[Any]:
        """Return the denominator."""
        return sum_cells(counts, self.denominator_cells)

    def compute_rate(self, counts: NDArray[Any]) -> Floats:
        """Return the observed rate, or NaN where the denominator is 0."""
        with np.errstate(invalid="ignore"):
            rates = self.count_events(counts) / self.count_trials(counts)
        return np.asarray(rates, dtype=np.float64)


_ACCEPTED = "the samples that it answers"
_ACCEPTED_NEGATIVES = "the {negative} samples that it answers"
_ACCEPTED_POSITIVES = "the {positive} samples that it answers"
_FALSE_NEGATIVES = "are missed (called {negative})"
_FALSE_POSITIVES = "are wrongly called {positive}"

METRICS = {
    name: Metric(name, frozenset(numerator), frozenset(denominator), higher_is_better, *texts)
    for name, numerator, denominator, higher_is_better, texts in [
        ("risk", {FP, FN}, ACCEPTED_CELLS, False, (_ACCEPTED, "get the wrong label")),
        ("fp", {FP}, ACCEPTED_CELLS, False, (_ACCEPTED, _FALSE_POSITIVES)),
        ("fn", {FN}, ACCEPTED_CELLS, False, (_ACCEPTED, "are wrongly called {negative}")),
        ("fpr", {FP}, {FP, TN}, False, (_ACCEPTED_NEGATIVES, _FALSE_POSITIVES)),
        ("fnr", {FN}, {FN, TP}, False, (_ACCEPTED_POSITIVES, _FALSE_NEGATIVES)),
        ("sensitivity", {TP}, {TP, FN}, True, (_ACCEPTED_POSITIVES, "are called {positive}")),
        ("specificity", {TN}, {TN, FP}, True, (_ACCEPTED_NEGATIVES, "are called {negative}")),
        ("ppv", {TP}, {TP, FP}, True, ("the samples that it calls {positive}", "are {positive}")),
        ("npv", {TN}, {TN, FN}, True, ("the samples that it calls {negative}", "are {negative}")),
        ("coverage", ACCEPTED_CELLS, ALL_CELLS, True, ("all samples", "are answered")),
        (
            "miss",
            {FN},
            POSITIVE_CELLS,
            False,
            ("all {positive} samples, answered or not", _FALSE_NEGATIVES),
        ),
    ]
}


def get_metric(name: str) -> Metric:
    """Return the metric called `name`.

    Raises:
        BadInput: `name` is not a key of `METRICS`.
    """
    if name not in METRICS:
        raise BadInput(f"{name!r} is not a metric: choose from {', '.join(METRICS)}")
    return METRICS[name]
