"""The samples of a greyscale image at their stored depth, for models that take more than 8 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_16_BIT_VALUE = 2**16 - 1


@dataclass(frozen=True, eq=False)
class GreySamples:
    """References to a decoder's arrays. Nothing is converted until a model asks for it.

    Attributes:
        values: Height × width, or height × width × channels (grey or RGB, then any alpha).
        max_value: The value of white, or of black if `is_inverted`. It is 1 for float `values`.
        is_lut_output: Whether a LUT defines the range, which is then known to be used in full.
        is_inverted: Whether 0 is white.
        padding_mask: The pixels outside the image, which are black.
        orientation: The EXIF or TIFF orientation, which is still to be applied.
    """

    values: NDArray[Any]
    max_value: int
    is_lut_output: bool = False
    is_inverted: bool = False
    padding_mask: NDArray[np.bool_] | None = None
    orientation: int = 1

    @property
    def has_unknown_depth(self) -> bool:
        """Whether the samples may use fewer than their 16 bits without the file saying so."""
        return self.max_value == MAX_16_BIT_VALUE and not self.is_lut_output

    def compute_levels(self, bit_depth: int | None = None) -> tuple[NDArray[Any], int] | None:
        """Return an array (H, W) in which 0 is black, and the value of white.

        Args:
            bit_depth: The significant bits of 16-bit samples. A value that exceeds them gives a
                level outside the range from 0 to white.

        Returns:
            None if the image has colour or transparency.
        """
        levels = self._get_grey_channel()
        if levels is None:
            return None
        white = self.max_value
        if bit_depth and self.has_unknown_depth:
            white = 2**bit_depth - 1
        else:
            levels = np.clip(levels, 0, white)  # A window's output is not yet clipped.
        if self.is_inverted:
            levels = white - levels.astype(np.int32 if levels.dtype.kind in "iu" else np.float32)
        if self.padding_mask is not None:
            levels = np.where(self.padding_mask, 0, levels)
        return _orient_array(levels, self.orientation), white

    def _get_grey_channel(self) -> NDArray[Any] | None:
        channels = list(np.moveaxis(np.atleast_3d(self.values), -1, 0))
        if len(channels) in (2, 4) and channels.pop().min() < self.max_value:
            return None
        grey: NDArray[Any] = channels[0]
        return grey if all(np.array_equal(grey, other) for other in channels[1:]) else None


def _orient_array(levels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Orientations 5 to 8 are 1 to 4 after a transposition."""
    if orientation in (5, 6, 7, 8):
        levels = levels.T
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return levels[::row_step, ::column_step]
