"""Calibration constants that the command line and the service need without importing NumPy."""

from typing import Literal

DEFAULT_DELTA = 0.005
MethodName = Literal["demur", "dichotomy", "grid", "hoeffding"]

ASSUMED_LABEL_COLUMN = "assumed_label"
"""The score table column that marks rows without a true label."""

LabelScope = Literal["all", "predicted_positives", "predicted_negatives", "confirmed_positives"]
"""The rows of a sample that have a true label."""
LABEL_SCOPE_COLUMN = "label_scope"
"""The score table column that holds the table's LabelScope, in every row. Absent: `all`."""

# The smallest sample from which a part is withheld to fit an out-of-distribution check.
MIN_IMAGE_COUNT_TO_WITHHOLD = 400
MIN_UNIT_COUNT_TO_WITHHOLD = 15
