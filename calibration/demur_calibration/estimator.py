"""A wrapper that adds abstention and certified error rates to a fitted scikit-learn classifier."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur_calibration.calibrate import calibrate_scores
from demur_calibration.certificate import Certificate
from demur_calibration.dataset import PATIENT_COLUMN, resolve_array_groups
from demur_calibration.tables.column_text import format_values, normalize_column_name
from demur_calibration.tables.score_table import to_score_table
from demur_calibration.validation import Floats, Ints, to_array
from demur_core.errors import BadInput, UnitRequiredError
from demur_core.score import ABSTAIN

_CLASS_SETS_WITH_POSITIVE_ONE = ({0, 1}, {-1, 1})


class AbstainingClassifier:
    """Returns the classifier's prediction where the certificate accepts it, else `abstain`.

    Create one with `certify`, or from a saved certificate.

    Args:
        classifier: The fitted classifier that `certificate` was issued for. A scikit-learn
            classifier has no fingerprint, so this is not verified.
        certificate: A certificate from `certify`.

    Raises:
        BadInput: The certificate has other class labels, or another confidence kind.
    """

    def __init__(self, classifier: Any, certificate: Certificate) -> None:
        classes = {str(label): label for label in _get_binary_classes(classifier)}
        if classes.keys() != set(certificate.labels):
            raise BadInput(f"the certificate is for the classes {' and '.join(certificate.labels)}")
        if certificate.kind not in ("score", "margin"):
            raise BadInput(
                f"the certificate's thresholds are on {certificate.kind} confidences, but a "
                "classifier's are of the kind score: certify it with AbstainingClassifier.certify"
            )
        # Copied, so that refitting the original cannot invalidate the certificate.
        self.classifier = copy.deepcopy(classifier)
        self.certificate = certificate
        self._classes = np.array([classes[label] for label in certificate.labels], dtype=object)

    @classmethod
    def certify(
        cls,
        classifier: Any,
        features: Any,
        labels: ArrayLike,
        targets: str | Iterable[str],
        *,
        positive: object = None,
        groups: ArrayLike | None = None,
        subgroups: Mapping[str, ArrayLike] | None = None,
        **options: Any,
    ) -> Self:
        """Certify `targets` on held-out data.

        Args:
            classifier: A fitted binary classifier with `decision_function` or `predict_proba`.
            features: Samples that it was not fitted to. A column or index named `patient` groups
                them, unless `groups`, `group_by` or `unit` is given.
            labels: Their true classes.
            targets: Targets such as `fnr<=0.02`.
            positive: The positive class. Optional if the classes are 0 and 1, or -1 and 1.
            groups: Each sample's patient id.
            subgroups: Each sample's value, by column name. The targets hold for each value too.
            **options: Those of `demur.calibrate`. `group_by` may name a column of `features`.

        Raises:
            UnitRequiredError: An index or a column of `features` may identify groups, and the
                unit of independence is not stated.
            BadInput: An argument is invalid.
            NotCertifiable: No thresholds pass on these data.
        """
        classes = _get_binary_classes(classifier)
        if positive is None and set(classes) in _CLASS_SETS_WITH_POSITIVE_ONE:
            positive = 1
        if positive not in classes:
            raise BadInput(f"name the positive class: positive={classes[0]!r} or {classes[1]!r}")
        negative, positive = sorted(classes, key=lambda label: label == positive)
        y_pred, confidence = _compute_scores(classifier, features, positive)
        y_true = to_array(labels, "labels", like=y_pred)
        if unknown_labels := set(y_true.tolist()) - set(classes):
            raise BadInput(f"the label {unknown_labels.pop()!r} is not in classifier.classes_")
        columns: dict[str, ArrayLike] = {**(subgroups or {})}
        columns |= {"y_true": y_true == positive, "y_pred": y_pred, "confidence": confidence}
        unit, group_by = options.pop("unit", None), options.get("group_by")
        group_column = normalize_column_name(str(group_by or PATIENT_COLUMN))
        feature_columns = _get_named_columns(features)
        has_group_column = group_column in map(normalize_column_name, columns)
        if groups is None and unit is None and group_column in feature_columns:
            if not has_group_column:
                columns[group_column] = feature_columns[group_column]
        elif (groups := resolve_array_groups(groups, unit, features, labels)) is not None:
            columns[PATIENT_COLUMN] = groups
        elif not has_group_column and not group_by:
            if unit is None:
                _check_no_group_columns(feature_columns)
            options["unit"] = "image"
        options |= {"kind": "score", "subgroup": list(subgroups or {})}
        label_names = (str(negative), str(positive))
        table = to_score_table(columns)  # Parsed without `label_names`, which may be ("1", "0").
        return cls(classifier, calibrate_scores(table, targets, labels=label_names, **options))

    def predict(self, features: Any, policy: str | None = None) -> NDArray[np.object_]:
        """Return each sample's class or `abstain`, under the named `policy` or the default one."""
        y_pred, confidence = _compute_scores(self.classifier, features, self._classes[1])
        is_accepted = self.certificate.policy(policy).accepts(y_pred, confidence)
        return np.where(is_accepted, self._classes[y_pred], ABSTAIN)

    def __repr__(self) -> str:
        return f"{self.classifier!r}, abstaining under\n{self.certificate}"


def _get_binary_classes(classifier: Any) -> list[Any]:
    if not hasattr(classifier, "classes_"):
        raise BadInput("fit the classifier first, on data that are not used to certify it")
    classes: list[Any] = np.asarray(classifier.classes_).tolist()
    if len(classes) != 2 or ABSTAIN in classes:
        raise BadInput(f"classifier must have two classes, neither named {ABSTAIN}, not {classes}")
    return classes


def _compute_scores(classifier: Any, features: Any, positive: object) -> tuple[Ints, Floats]:
    """Return the predicted class indices, and the margin in favour of each prediction."""
    predictions = np.asarray(classifier.predict(features))
    if hasattr(classifier, "decision_function"):  # Unlike probabilities, it does not saturate.
        margins = np.asarray(classifier.decision_function(features), dtype=np.float64)
    elif hasattr(classifier, "predict_proba"):
        margins = np.diff(np.asarray(classifier.predict_proba(features), dtype=np.float64))[:, 0]
    else:
        raise BadInput("the classifier has neither decision_function nor predict_proba")
    confidence = np.where(predictions == classifier.classes_[1], margins, -margins)
    return (predictions == positive).astype(np.int64), confidence


def _get_named_columns(features: Any) -> dict[str, Any]:
    """Return the columns of a data frame by normalised name. An array has none."""
    return {
        normalize_column_name(name): features[name]
        for name in getattr(features, "columns", ())
        if isinstance(name, str)
    }


def _check_no_group_columns(feature_columns: Mapping[str, Any]) -> None:
    """Raise UnitRequiredError if the values of any column could be group ids."""
    if names := [name for name, values in feature_columns.items() if _may_hold_group_ids(values)]:
        raise UnitRequiredError(
            "the unit of independence is not stated, and a column of features may identify groups "
            f"({format_values(names)}). Give group_by= with the column of patient ids, groups= "
            'with the ids, or unit="image" if each row is an independent sample'
        )


def _may_hold_group_ids(values: Any) -> bool:
    """Return whether `values` repeat, and are neither booleans nor fractional measurements."""
    array = np.asarray(values)
    if array.dtype.kind == "b" or (
        array.dtype.kind == "f" and (np.abs(np.modf(array)[0]) > 0).any()
    ):
        return False
    return len(np.unique(array.astype(str))) < len(array)
