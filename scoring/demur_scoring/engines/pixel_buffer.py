"""Preprocessed images in memory that two processes share."""

import ctypes
import math
import mmap
import os
from typing import BinaryIO

import numpy as np

from demur_scoring.images.input_format import InputFormat, InputPixels

_MFD_CLOEXEC = 1


def create_memory_file() -> BinaryIO:
    """Return an empty anonymous file in RAM.

    Pixels on a disk would persist, and /dev/shm is small in a container.
    """
    # Portable builds of Python lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"pixels", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "rb")


def map_pixel_buffer(descriptor: int, image_count: int, input_format: InputFormat) -> InputPixels:
    """Size a memory file for `image_count` images and map it. The array outlives `descriptor`."""
    shape, dtype = (image_count, *input_format.shape), np.dtype(input_format.dtype)
    os.ftruncate(descriptor, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(mmap.mmap(descriptor, 0), dtype).reshape(shape)
