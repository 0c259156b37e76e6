"""Array types, and the conversion and validation of user-supplied sequences."""

import re
import unicodedata
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur_calibration.class_labels import build_class_index_map, normalize_label
from demur_core.errors import BadInput

Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# The representations of a missing value in R, pandas, SQL and Excel.
NULL_TOKENS = ["", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "\\n"]
_INTEGER_WITH_DECIMALS = re.compile(r"(\d+)[.,]0+")
_DECIMAL_NUMBER = re.compile(r"\d+[.,]\d+")
_ZERO_PADDING = re.compile(r"(?<!\d)0+(?=\d)")


def to_array(values: ArrayLike, name: str, like: NDArray[Any] | None = None) -> NDArray[Any]:
    """Convert a list, array, series or tensor to an array.

    Args:
        values: The user's values.
        name: The parameter's name, for error messages.
        like: An array whose shape the result must have.

    Raises:
        BadInput: `values` is ragged, or its shape differs from that of `like`.
    """
    if hasattr(values, "detach"):  # A tensor may require a gradient, or be on a GPU.
        values = values.detach().cpu().double()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise BadInput(f"{name} must hold one value for each sample") from error
    if like is not None and array.shape != like.shape:
        raise BadInput(f"{name} has shape {array.shape}, but the expected shape is {like.shape}")
    return array


def to_class_array(
    values: ArrayLike,
    name: str,
    like: NDArray[Any] | None = None,
    labels: Sequence[Any] | None = None,
) -> Ints:
    """Convert `values` to class indices. The first three arguments are those of `to_array`.

    Strings are matched with `labels` (negative first) as in a table. Numbers are class indices,
    unless `labels` are numbers too.

    Raises:
        BadInput: A value is missing, or is neither of the two classes.
    """
    array = to_array(values, name, like)
    if array.size and isinstance(array.flat[0], str):
        return _parse_class_names(array, name, labels)
    negative, positive = labels if labels and not isinstance(labels[0], str) else (0, 1)
    try:
        is_positive = array == positive
        invalid_values = array[~is_positive & (array != negative)]
    except TypeError as error:
        raise BadInput(f"{name} has missing values") from error
    if invalid_values.size:
        raise _make_class_error(name, (negative, positive), invalid_values[:1000].tolist())
    return np.asarray(is_positive, dtype=np.int64)


def _parse_class_names(array: NDArray[Any], name: str, labels: Sequence[Any] | None) -> Ints:
    index_by_label = build_class_index_map(labels and [str(label) for label in labels])
    names = list(map(str, array.ravel().tolist()))
    keys = {value: normalize_label(value) for value in dict.fromkeys(names)}
    invalid_names = [value for value, key in keys.items() if key not in index_by_label]
    if {"0", "-1"} <= set(keys.values()) and index_by_label.get("0") == index_by_label.get("-1"):
        invalid_names.append("-1")  # Beside 0 it is a third class, not a spelling of 0.
    if invalid_names:
        hint = ". Name the classes with labels=(NEGATIVE, POSITIVE), or with positive="
        raise _make_class_error(name, labels or (0, 1), invalid_names, "" if labels else hint)
    index_by_name = {value: index_by_label[key] for value, key in keys.items()}
    return np.fromiter(map(index_by_name.__getitem__, names), np.int64).reshape(array.shape)


def _make_class_error(
    name: str, labels: Sequence[Any], invalid_values: Iterable[Any], hint: str = ""
) -> BadInput:
    examples = ", ".join(dict.fromkeys(map(repr, invalid_values)))[:80]
    return BadInput(
        f"{name} must hold {labels[0]!r} (negative) and {labels[1]!r} (positive), "
        f"but holds {examples}{hint}"
    )


def resolve_array_labels(
    labels: Sequence[Any] | None, positive: object, y_true: ArrayLike, y_pred: ArrayLike
) -> tuple[Any, Any] | None:
    """Return the negative and the positive class, from `labels` or `positive`; None if neither.

    Raises:
        BadInput: Both are given, or they do not determine two different classes.
    """
    if positive is not None:
        if labels is not None:
            raise BadInput("give either labels or positive, not both")
        values = [
            value
            for array in (to_array(y_true, "y_true"), to_array(y_pred, "y_pred"))
            for value in dict.fromkeys(array.ravel().tolist())
            if isinstance(value, str) == isinstance(positive, str)
        ]
        value_by_key = {_get_class_key(value): value for value in reversed(values)}
        positive_key = _get_class_key(positive)
        if len(value_by_key) != 2 or positive_key not in value_by_key:
            found = ", ".join(map(repr, value_by_key.values()))[:80] or "neither"
            raise BadInput(
                f"positive={positive!r} needs data with that class and one other, but they hold "
                f"{found}. Give labels=(NEGATIVE, POSITIVE)"
            )
        labels = [*(value for key, value in value_by_key.items() if key != positive_key), positive]
        if _get_class_key(labels[0]) in NULL_TOKENS:
            raise BadInput(f"{labels[0]!r} may be a missing value. If it is a class, give labels=")
    if labels is None:
        return None
    if isinstance(labels, str | Set):
        raise BadInput(f"labels must be a pair (NEGATIVE, POSITIVE), not {labels!r}")
    build_class_index_map([str(label) for label in labels])  # Raises unless they are two classes.
    negative, positive = labels
    return negative, positive


def _get_class_key(value: object) -> object:
    return normalize_label(value) if isinstance(value, str) else value


def to_confidence_array(values: ArrayLike, like: NDArray[Any]) -> Floats:
    """Convert `values` to floats with the shape of `like`.

    Raises:
        BadInput: A value is not numeric, or the shape differs.
    """
    array = to_array(values, "confidence", like)
    try:
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise BadInput(f"confidence must hold numbers: {error}") from error


def normalize_name(value: object) -> str:
    """Return the canonical form in which group ids and subgroup values are compared."""
    name = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return match[1] if (match := _INTEGER_WITH_DECIMALS.fullmatch(name)) else name


def encode_categories(values: ArrayLike, name: str, like: NDArray[Any]) -> tuple[list[str], Ints]:
    """Encode `values` as category indices. The arguments are those of `as_array`.

    Returns:
        The sorted, normalised categories, and each row's index into them.

    Raises:
        BadInput: A value is one of `NULL_TOKENS`.
    """
    raw_values = to_array(values, name, like).tolist()
    category_by_value = {value: normalize_name(value) for value in dict.fromkeys(raw_values)}
    categories = sorted(set(category_by_value.values()))
    if null_tokens := set(NULL_TOKENS).intersection(categories):
        raise BadInput(f"{name} has missing values ({min(null_tokens)!r}): every row needs one")
    index_by_category = {category: index for index, category in enumerate(categories)}
    index_by_value = {
        value: index_by_category[category] for value, category in category_by_value.items()
    }
    indices = np.fromiter(map(index_by_value.__getitem__, raw_values), np.int64, len(raw_values))
    return categories, indices


def encode_group_ids(values: ArrayLike, name: str, like: NDArray[Any]) -> tuple[list[str], Ints]:
    """Encode group ids as `encode_categories` does.

    Raises:
        BadInput: An id is missing, or two ids differ only in zero padding. A spreadsheet converts
            `007` to `7`, so the two may be one patient counted twice.
    """
    group_ids, indices = encode_categories(values, name, like)
    id_by_unpadded_id: dict[str, str] = {}
    for group_id in group_ids:
        is_decimal = _DECIMAL_NUMBER.fullmatch(group_id)
        unpadded_id = group_id if is_decimal else _ZERO_PADDING.sub("", group_id)
        if (other_id := id_by_unpadded_id.setdefault(unpadded_id, group_id)) != group_id:
            raise BadInput(
                f"{name} has the ids {other_id[:60]!r} and {group_id[:60]!r}, which differ only in "
                "zero padding. Write them identically if they are one group, or else rename one"
            )
    return group_ids, indices
