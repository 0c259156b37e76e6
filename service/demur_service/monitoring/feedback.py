"""Validation of the labels and subgroup values that reviewers send."""

from collections.abc import Mapping, Sequence

from demur_calibration.certificate import Certificate
from demur_calibration.validation import normalize_name
from demur_core.errors import BadInput

FEEDBACK_KIND = "feedback"
UNKNOWN = "unknown"
UNLISTED = "unlisted"
"""The subgroup value of an image that is in none of the certificate's subgroups of a column."""


def parse_label(label: str, labels: tuple[str, str]) -> int | None:
    """The class index of `label`, or None for `unknown`. Any other text is BadInput."""
    normalized, class_names = normalize_name(label), [normalize_name(name) for name in labels]
    if normalized in class_names:
        return class_names.index(normalized)
    if normalized != UNKNOWN:
        detail = f"The label must be {labels[0]}, {labels[1]} or {UNKNOWN}."
        raise BadInput(detail, code="unknown_label")
    return None


def format_label(y_true: int | None, labels: tuple[str, str]) -> str:
    """The model's own name for the class `y_true`, or `unknown` for None."""
    return UNKNOWN if y_true is None else labels[y_true]


def get_subgroup_values(certificate: Certificate) -> dict[str, list[str]]:
    """The valid values of each subgroup column: the certified ones, then `unlisted`."""
    names = {name for policy in certificate.policies.values() for name in policy.subgroups}
    values = {}
    for column in certificate.data.subgroup_columns:
        prefix = f"{column}="
        certified = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        values[column] = [*sorted(certified - {UNLISTED}), UNLISTED]
    return values


def parse_subgroups(
    subgroups: Mapping[str, str], valid_values: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Normalise `subgroups`. A missing or extra column, or an invalid value, is BadInput."""
    # Optional columns would be filled in more often for errors, which biases the test.
    if subgroups.keys() != valid_values.keys():
        detail = f"`subgroups` must give exactly these: {', '.join(valid_values) or 'none'}."
        raise BadInput(detail, code="wrong_subgroups")
    normalized = {column: normalize_name(subgroups[column]) for column in subgroups}
    for column, value in normalized.items():
        if value not in valid_values[column]:
            detail = f"The subgroup `{column}` must be one of: {', '.join(valid_values[column])}."
            raise BadInput(detail, code="wrong_subgroups")
    return normalized
