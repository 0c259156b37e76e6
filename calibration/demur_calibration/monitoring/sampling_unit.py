"""The monitor's sampling unit: a single image, or all images of a patient or slide."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from demur_calibration.metrics import Cell, Metric

_CELLS = tuple(Cell)


@dataclass(frozen=True, slots=True)
class AuditedImage:
    accepted_class: int | None
    """The class that the policy answers, or None where it abstains."""
    y_true: int | None
    """None where the label is `unknown`."""
    subgroups: Set[str] = frozenset()
    was_unknown: bool = False
    """Whether `y_true` replaced an `unknown` label."""

    def get_cell(self, y_true: int) -> Cell:
        """The image's cell of the confusion table if its class is `y_true`."""
        if self.accepted_class is None:
            return _CELLS[Cell.ABSTAINED_NEGATIVE + y_true]
        return _CELLS[2 * y_true + self.accepted_class]

    def get_best_cell(self, metric: Metric) -> Cell:
        """The image's cell; for an unknown label, the one that is best for `metric`."""
        if self.y_true is not None:
            return self.get_cell(self.y_true)
        cells = map(self.get_cell, (0, 1))
        return min(
            cells,
            key=lambda cell: (
                2 * (cell in metric.failure_cells) - (cell in metric.denominator_cells)
            ),
        )


@dataclass(frozen=True, slots=True)
class Unit:
    images: Sequence[AuditedImage]
    is_group: bool = False
