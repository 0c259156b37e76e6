"""The stored form of an out-of-distribution check, which a model or a certificate holds."""

import base64
import hashlib
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from demur_core.base_model import FrozenModel

_FLOAT_BYTES = 4
_FINGERPRINT_BYTES = 8


class OodCheck(FrozenModel):
    """Accepts an embedding x if ‖whiteningₖ · (x − centreₖ)‖ ≤ 1 for some cluster k.

    Arrays are base64 of little-endian float32, in row-major order.
    """

    source: Literal["training", "calibration"]
    """The images that it was fitted on: the model's, or a part withheld from the calibration."""
    image_count: PositiveInt
    cluster_count: PositiveInt
    width: PositiveInt
    """The number of values in an embedding."""
    centres: str = Field(repr=False)
    """`cluster_count` × `width` values."""
    whitening: str = Field(repr=False)
    """The lower triangle of a `width` × `width` matrix for each cluster."""
    reference: str = Field(repr=False)
    """The embedding of a synthetic image, which an engine must reproduce."""
    withheld: str = Field("", repr=False)
    """Sorted 8-byte fingerprints that identify the units that no threshold search may use."""
    withheld_by: str | None = Field(None, exclude_if=lambda column: column is None)
    """The column whose groups were the withheld units. Absent: they were images."""

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        value_counts = {
            "centres": self.cluster_count * self.width,
            "whitening": self.cluster_count * self.width * (self.width + 1) // 2,
            "reference": self.width,
        }
        for name, count in value_counts.items():
            if len(base64.b64decode(getattr(self, name), validate=True)) != count * _FLOAT_BYTES:
                raise ValueError(f"{name} must hold {count} float32 values")
        if len(base64.b64decode(self.withheld, validate=True)) % _FINGERPRINT_BYTES:
            raise ValueError(f"withheld must hold values of {_FINGERPRINT_BYTES} bytes")
        return self

    @property
    def id(self) -> str:
        """`source` and a hash of the arrays, as in the column `ood_check` of a score table."""
        content = " ".join([self.centres, self.whitening, self.withheld]).encode()
        return f"{self.source}-{hashlib.sha256(content).hexdigest()[:16]}"


def is_calibration_check(check_id: str | None) -> bool:
    """Return whether `check_id` names a check that a certificate holds, rather than a model."""
    return check_id is not None and check_id.startswith("calibration-")
