"""Validated labelled scores, and their confusion tables at given thresholds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from demur_calibration.metrics import (
    ACCEPTED_CELLS,
    Cell,
    get_abstention_cells,
    get_accepted_cells,
)
from demur_calibration.thresholds import Thresholds
from demur_calibration.validation import (
    Bools,
    Floats,
    Ints,
    encode_categories,
    encode_group_ids,
    to_class_array,
    to_confidence_array,
)
from demur_core.errors import BadInput
from demur_core.score import CONFIDENCE_KINDS, ConfidenceKind, get_confidence_kind

MAX_SUBGROUPS = 100


@dataclass(frozen=True, eq=False)
class Sample:
    """Labelled scores, one array element per row. A row with NaN confidence is never accepted."""

    y_true: Ints
    y_pred: Ints
    confidence: Floats
    kind: ConfidenceKind
    groups: Ints | None = None
    """Each row's group index, from 0, if groups (such as patients) are the independent units."""
    subgroups: Mapping[str, Bools] = field(default_factory=dict)
    """A row mask for each subgroup, keyed by names such as `site=north`."""
    max_group_size: float | None = None
    """Set if groups are the independent units but rates are per image: the maximum row count of
    a group in the population, or infinity if that is unknown. Never set for a search."""
    sites: Mapping[str, Bools] = field(default_factory=dict)
    """A row mask for each site, if the policy is to hold at an unseen site."""

    @classmethod
    def from_arrays(
        cls,
        y_true: ArrayLike,
        y_pred: ArrayLike,
        confidence: ArrayLike,
        kind: str = "softmax",
        groups: ArrayLike | None = None,
        subgroups: Mapping[str, ArrayLike] | None = None,
        sites: ArrayLike | None = None,
    ) -> Self:
        """Validate and convert user-supplied arrays.

        Args:
            y_true: True classes, 0 or 1.
            y_pred: Predicted classes, 0 or 1.
            confidence: Confidences of the predicted classes. Non-finite values become NaN.
            kind: The name of the confidence kind, which sets the valid range.
            groups: Each row's group id.
            subgroups: Each row's value, by column name.
            sites: Each row's site, for a policy that is to hold at an unseen site.

        Raises:
            BadInput: An array is empty, has the wrong shape, or has an invalid value.
        """
        labels = to_class_array(y_true, "y_true")
        if labels.ndim != 1 or not labels.size:
            raise BadInput(f"y_true must be a non-empty vector, but has shape {labels.shape}")
        predictions = to_class_array(y_pred, "y_pred", like=labels)
        confidences = to_confidence_array(confidence, like=labels)
        confidence_kind = get_confidence_kind(kind)
        confidences = _validate_confidences(confidences, confidence_kind)
        group_indices = None if groups is None else encode_group_ids(groups, "groups", labels)[1]
        if not isinstance(subgroups, Mapping | None):
            raise BadInput('subgroups must name each column, as in {"site": values}')
        masks = _build_subgroup_masks(subgroups or {}, labels)
        if subgroups and sites is not None:
            raise BadInput("a policy for an unseen site takes no subgroups")
        site_masks = {} if sites is None else _build_subgroup_masks({"site": sites}, labels)
        return cls(
            labels,
            predictions,
            confidences,
            confidence_kind,
            group_indices,
            masks,
            None,
            site_masks,
        )

    def __len__(self) -> int:
        return len(self.y_true)

    @property
    def unit_count(self) -> int:
        """The number of independent units: groups if there are any, otherwise rows."""
        return len(self) if self.groups is None else int(self.groups.max(initial=-1)) + 1

    def select_rows(self, rows: Bools | Ints) -> Self:
        """Return the rows given by a mask or by indices, with their groups renumbered from 0."""
        return type(self)(
            self.y_true[rows],
            self.y_pred[rows],
            self.confidence[rows],
            self.kind,
            None if self.groups is None else np.unique(self.groups[rows], return_inverse=True)[1],
            {name: mask[rows] for name, mask in self.subgroups.items()},
            self.max_group_size,
            {name: mask[rows] for name, mask in self.sites.items()},
        )

    def resample(self, unit_indices: Ints) -> Self:
        """Return the units at `unit_indices`. Each repeated index becomes a separate unit."""
        if self.groups is None:
            return self.select_rows(unit_indices)
        group_sizes = np.bincount(self.groups)
        new_groups = np.repeat(np.arange(len(unit_indices)), group_sizes[unit_indices])
        offsets = np.arange(len(new_groups)) - np.searchsorted(new_groups, new_groups)
        group_starts = np.cumsum(group_sizes) - group_sizes
        rows_by_group = np.argsort(self.groups, kind="stable")
        rows = rows_by_group[group_starts[unit_indices][new_groups] + offsets]
        return replace(self.select_rows(rows), groups=new_groups)

    def count_cells(self, negative: ArrayLike, positive: ArrayLike) -> Ints:
        """Return the confusion table at each pair of thresholds.

        Args:
            negative: Thresholds for negative predictions.
            positive: Thresholds for positive predictions, broadcast against `negative`.
        """
        thresholds = (negative, positive)
        tn, fp, fn, tp = np.broadcast_arrays(
            *(
                len(confidences) - np.searchsorted(confidences, thresholds[cell % 2])
                for cell, confidences in enumerate(self.sorted_confidences)
            )
        )
        negative_count = len(self) - self._positive_count
        abstentions = (negative_count - tn - fp, self._positive_count - fn - tp)
        return np.stack([tn, fp, fn, tp, *abstentions], axis=-1)

    def assign_cells(self, thresholds: Thresholds) -> Ints:
        """Return each row's `Cell` at `thresholds`."""
        return np.where(
            thresholds.accepts(self.y_pred, self.confidence),
            get_accepted_cells(self.y_true, self.y_pred),
            get_abstention_cells(self.y_true),
        )

    def count_cells_by_unit(self, thresholds: Thresholds) -> Ints:
        """Return each independent unit's confusion table, with shape (unit_count, len(Cell))."""
        unit_indices = np.arange(len(self)) if self.groups is None else self.groups
        flat_indices = len(Cell) * unit_indices + self.assign_cells(thresholds)
        counts = np.bincount(flat_indices, minlength=len(Cell) * self.unit_count)
        return counts.reshape(-1, len(Cell))

    @cached_property
    def sorted_confidences(self) -> list[Floats]:
        """The ascending confidences of the TN, FP, FN and TP rows, without NaN."""
        cells = get_accepted_cells(self.y_true, self.y_pred)
        cells[np.isnan(self.confidence)] = -1
        return [np.sort(self.confidence[cells == cell]) for cell in sorted(ACCEPTED_CELLS)]

    @cached_property
    def _positive_count(self) -> int:
        return int(self.y_true.sum())


def _validate_confidences(confidence: Floats, kind: ConfidenceKind) -> Floats:
    confidence = np.where(np.isfinite(confidence), confidence, np.nan)
    kind.check_range(confidence, f"for another scale, name its kind: {', '.join(CONFIDENCE_KINDS)}")
    return confidence


def _build_subgroup_masks(columns: Mapping[str, ArrayLike], like: Ints) -> dict[str, Bools]:
    masks: dict[str, Bools] = {}
    for column, values in columns.items():
        names, indices = encode_categories(values, column, like)
        if len(masks) + len(names) > MAX_SUBGROUPS:
            raise BadInput(
                f"{column} has {len(names)} values; the limit is {MAX_SUBGROUPS} subgroups in all"
            )
        masks |= {f"{column}={name}": indices == index for index, name in enumerate(names)}
    return masks
