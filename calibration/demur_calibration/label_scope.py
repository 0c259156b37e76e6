"""Which rows need a true label for given targets (docs/second-site.md, "Why it is exact")."""

from collections.abc import Iterable

import numpy as np

from demur_calibration.metrics import CELLS_BY_PREDICTED_CLASS, POSITIVE_CELLS, CellSet
from demur_calibration.targets import PolicySpec
from demur_calibration.validation import Bools, Floats, Ints
from demur_core.constants import LabelScope
from demur_core.errors import BadInput

_CELLS_BY_SCOPE: dict[LabelScope, CellSet] = {
    "predicted_negatives": CELLS_BY_PREDICTED_CLASS[0],
    "predicted_positives": CELLS_BY_PREDICTED_CLASS[1],
    "confirmed_positives": POSITIVE_CELLS,
}
_PREDICTED_CLASS_BY_SCOPE: dict[LabelScope, int] = {
    "predicted_negatives": 0,
    "predicted_positives": 1,
}


def list_unsupported_metrics(scope: LabelScope, specs: Iterable[PolicySpec]) -> list[str]:
    """Return the metrics of `specs` whose value depends on a label outside `scope`."""
    if scope == "all":
        return []
    names = []
    for spec in specs:
        metrics = [target.metric for target in spec.targets]
        metrics += [spec.objective_metric] if spec.objective_metric else []
        names += [
            metric.name
            for metric in metrics
            if metric.is_error_rate and not metric.denominator_cells <= _CELLS_BY_SCOPE[scope]
        ]
        names += [
            f"{target.metric.name} at a stated prevalence"
            for target in spec.targets
            if target.prevalence
        ]
    return list(dict.fromkeys(names))


def check_label_scope(scope: LabelScope, specs: Iterable[PolicySpec]) -> None:
    """Raise BadInput if `specs` need a label outside `scope`."""
    if names := list_unsupported_metrics(scope, specs):
        raise BadInput(
            f"labels of the {describe_label_scope(scope)} alone cannot certify {', '.join(names)}"
        )


def select_label_scope(specs: Iterable[PolicySpec]) -> LabelScope:
    """Return the predicted class whose labels suffice for `specs`, or else `all`."""
    specs = list(specs)
    for scope in _PREDICTED_CLASS_BY_SCOPE:
        if not list_unsupported_metrics(scope, specs):
            return scope
    return "all"


def get_scope_mask(scope: LabelScope, y_pred: Ints, confidence: Floats) -> Bools:
    """Return whether each row's label is used. A row with a NaN `confidence` has no prediction."""
    if scope not in _PREDICTED_CLASS_BY_SCOPE:
        return np.ones(len(y_pred), dtype=np.bool_)
    return np.asarray((y_pred == _PREDICTED_CLASS_BY_SCOPE[scope]) & ~np.isnan(confidence))


def impute_labels(scope: LabelScope, y_true: Ints, y_pred: Ints, confidence: Floats) -> Ints:
    """Return `y_true` with each label outside `scope` replaced by a function of the row's score."""
    placeholders = np.where(np.isnan(confidence), 0, y_pred)
    return np.where(get_scope_mask(scope, y_pred, confidence), y_true, placeholders)


def describe_label_scope(scope: LabelScope) -> str:
    """Return `scope` as a plural noun phrase, such as `predicted positives`."""
    return "sampled images" if scope == "all" else scope.replace("_", " ")
