"""Reading `weights.safetensors`: a small file into memory, a large one as a memory map."""

import hashlib
import json
import math
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from demur_core.errors import ModelError

type Weights = dict[str, NDArray[Any]]

LARGE_WEIGHTS_BYTES = 64 * 2**20
"""Above this size, the weights are mapped, and threads and workers share one compiled model."""

MAX_WEIGHTS_BYTES = 5 * 2**30

_HEADER_LENGTH_BYTES = 8
_DTYPES = {"BOOL": "?"} | {
    f"{kind}{8 * item_size}": f"<{kind.lower()}{item_size}"
    for kind, item_sizes in {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}.items()
    for item_size in item_sizes
}


class WeightsMapping:
    """A memory map of a safetensors file. Its pages are resident only while in use."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._name = path.name
        self._version = self._get_version()
        # Copy-on-write, since OpenVINO refuses a read-only array. Nothing writes to it.
        self.buffer = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY)

    def release_pages(self) -> None:
        """Drop the resident pages from this process. A later access reads them again."""
        self.buffer.madvise(mmap.MADV_DONTNEED)

    def check_unchanged(self) -> None:
        """Raise ModelError if the file was written to, since the map would show the new bytes."""
        if self._get_version() != self._version:
            raise ModelError(f"{self._name} was changed while it was in use")

    def _get_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def check_weights_size(size_bytes: int) -> None:
    """Raise ModelError if `size_bytes` exceeds `MAX_WEIGHTS_BYTES`."""
    if size_bytes > MAX_WEIGHTS_BYTES:
        raise ModelError(
            f"the weights take {size_bytes:,} bytes, and the limit is "
            f"{MAX_WEIGHTS_BYTES // 2**30} GiB: about 1.3 billion parameters in fp32"
        )


def read_weights(path: Path) -> tuple[Weights, WeightsMapping | None]:
    """Return the tensors by name and, for a large file, the mapping of which they are views.

    Raises:
        ModelError: The file is corrupt, or over `MAX_WEIGHTS_BYTES`.
    """
    size_bytes = path.stat().st_size
    check_weights_size(size_bytes)
    try:
        if size_bytes <= LARGE_WEIGHTS_BYTES:
            return safetensors.numpy.load(path.read_bytes()), None
        mapping = WeightsMapping(path)
        return _create_views(path, mapping.buffer), mapping
    except (safetensors.SafetensorError, KeyError) as error:
        raise ModelError(f"{path.name} is corrupt: {error}") from error


def _create_views(path: Path, buffer: mmap.mmap) -> Weights:
    """The library validates the header, but returns only copies of the tensors."""
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
    data_offset = _HEADER_LENGTH_BYTES + int.from_bytes(buffer[:_HEADER_LENGTH_BYTES], "little")
    header = json.loads(buffer[_HEADER_LENGTH_BYTES:data_offset])
    weights = {}
    for name in names:
        shape, dtype = header[name]["shape"], _DTYPES[header[name]["dtype"]]
        offset = data_offset + header[name]["data_offsets"][0]
        weights[name] = np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape)
    return weights


def hash_weights(weights: Weights, mapping: WeightsMapping | None) -> dict[str, list[object]]:
    """Return the dtype, shape and SHA-256 of each tensor, with one tensor resident at a time."""
    hashes: dict[str, list[object]] = {}
    for name, array in weights.items():
        hashes[name] = [array.dtype.str, array.shape, hashlib.sha256(array.ravel()).hexdigest()]
        if mapping:
            mapping.release_pages()
    return hashes
