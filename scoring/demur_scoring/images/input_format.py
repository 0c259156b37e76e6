"""The size, shape and data type of the array that an engine takes for one image."""

import re
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator

type InputPixels = NDArray[np.uint8] | NDArray[np.float32]
"""Height × width × channels. White is 255 in either data type."""

_MIN_SIDE_PX, _MAX_SIDE_PX = 8, 4096


class InputFormat(NamedTuple):
    """The layout of a preprocessed image. float32 keeps more than 8 bits of a sample."""

    height_px: int
    width_px: int
    channel_count: int = 3
    dtype: Literal["uint8", "float32"] = "uint8"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height_px, self.width_px, self.channel_count

    @property
    def pixel_count(self) -> int:
        return self.height_px * self.width_px


def get_width_and_height(size_px: int | tuple[int, int]) -> tuple[int, int]:
    """Return the two sides of a `Size`."""
    return (size_px, size_px) if isinstance(size_px, int) else size_px


def format_size(size_px: int | tuple[int, int]) -> str:
    """Return a `Size` as it is written on the command line."""
    return str(size_px) if isinstance(size_px, int) else f"{size_px[0]}x{size_px[1]}"


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*[xX×]\s*([0-9]{1,9}))?\s*", value)
    if not match:
        raise ValueError(f"{value!r} is not a side such as 224, or WIDTHxHEIGHT such as 320x256")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _validate_size(size_px: int | tuple[int, int]) -> int | tuple[int, int]:
    if not all(_MIN_SIDE_PX <= side <= _MAX_SIDE_PX for side in get_width_and_height(size_px)):
        raise ValueError(
            f"each side must be from {_MIN_SIDE_PX} to {_MAX_SIDE_PX} px, "
            f"not {format_size(size_px)}"
        )
    return size_px


Size = Annotated[
    int | tuple[int, int], BeforeValidator(_parse_size), AfterValidator(_validate_size)
]
"""One side, or (width, height), in pixels. It is also parsed from `224` or `320x256`."""
