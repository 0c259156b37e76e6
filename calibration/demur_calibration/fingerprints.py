"""A set of images as sorted 64-bit hashes, from which no image or file name can be recovered."""

import base64
import hashlib
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from demur_core.base_model import FrozenModel

# 2.8 MB of base64. A complete set of 10 million images would be 107 MB.
MAX_CERTIFICATE_FINGERPRINTS = 2**18
_BYTE_COUNT = 8

type Fingerprints = NDArray[np.uint64]
"""Sorted and distinct."""


def compute_fingerprints(image_hashes: Iterable[str]) -> Fingerprints:
    """Return the distinct values of `compute_fingerprint_array`, sorted."""
    values = compute_fingerprint_array(image_hashes)
    values.sort()
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def compute_fingerprint_array(image_hashes: Iterable[str]) -> NDArray[np.uint64]:
    """Return the first 8 bytes of the SHA-256 of each `image_hash`, which may be any text."""
    digests = (hashlib.sha256(text.encode()).digest()[:_BYTE_COUNT] for text in image_hashes)
    return np.fromiter(digests, f"S{_BYTE_COUNT}").view(">u8").astype(np.uint64)


def encode_fingerprints(fingerprints: Fingerprints) -> bytes:
    """Return the stored form: 8 big-endian bytes each."""
    return fingerprints.astype(">u8").tobytes()


def decode_fingerprints(content: bytes) -> Fingerprints:
    """Invert `encode_fingerprints`. Raises ValueError if the length is not a multiple of 8."""
    return np.frombuffer(content, ">u8").astype(np.uint64)


class ImageFingerprints(FrozenModel):
    """The scored calibration images, for overlap detection."""

    base64: str = Field(repr=False)
    """The first 8 bytes of the SHA-256 of each `image_hash`, sorted and concatenated."""
    complete: bool
    """False if some images had no hash, or only the smallest 262,144 values are listed."""

    @field_validator("base64")
    @classmethod
    def _check_encoding(cls, text: str) -> str:
        decode_fingerprints(base64.b64decode(text, validate=True))
        return text

    @classmethod
    def from_array(cls, fingerprints: Fingerprints, covers_all_images: bool) -> Self:
        """Keep the smallest values, which are a uniform sample of the images."""
        content = encode_fingerprints(fingerprints[:MAX_CERTIFICATE_FINGERPRINTS])
        complete = covers_all_images and len(fingerprints) <= MAX_CERTIFICATE_FINGERPRINTS
        return cls(base64=base64.b64encode(content).decode(), complete=complete)

    def to_array(self) -> Fingerprints:
        """Decode `base64`."""
        return decode_fingerprints(base64.b64decode(self.base64))
