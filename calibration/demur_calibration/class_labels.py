"""The spellings of the two classes, and their class indices."""

import re
import unicodedata
from collections.abc import Sequence

from demur_core.errors import BadInput

DEFAULT_CLASS_INDEX_BY_LABEL = {
    **dict.fromkeys(["0", "-1", "false", "no", "negative"], 0),
    **dict.fromkeys(["1", "+1", "true", "yes", "positive"], 1),
}


def normalize_label(label: str) -> str:
    """Return a label's canonical form: `Non_Tumor` gives `non-tumor`, and `1.0` gives `1`."""
    key = re.sub(r"(?<=\d)[.,]0+$", "", unicodedata.normalize("NFKC", label).strip().casefold())
    return re.sub(r"(?<=\w)[\s_\-]+(?=\w)", "-", key)


def build_class_index_map(labels: Sequence[str] | None) -> dict[str, int]:
    """Return the class index of each normalised label.

    The default spellings are included, unless they conflict with `labels`, as `1` and `2` do.

    Raises:
        BadInput: `labels` is not two different names.
    """
    if labels is None:
        return DEFAULT_CLASS_INDEX_BY_LABEL
    custom_indices = {normalize_label(label): index for index, label in enumerate(labels)}
    if len(labels) != 2 or len(custom_indices) != 2:
        names = ", ".join(map(repr, labels))[:200]
        raise BadInput(f"Two different labels are needed, negative first; got {names}.")
    has_conflict = any(
        DEFAULT_CLASS_INDEX_BY_LABEL.get(key, index) != index
        for key, index in custom_indices.items()
    )
    return custom_indices if has_conflict else DEFAULT_CLASS_INDEX_BY_LABEL | custom_indices
