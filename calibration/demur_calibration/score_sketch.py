"""A summary of a table's scores, by which overlap is detected without image hashes."""

import base64
import hashlib
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from demur_calibration.sample import Sample
from demur_calibration.validation import Floats
from demur_core.base_model import FrozenModel

MAX_SKETCH_CODES = 2048

type ConfidenceCodes = NDArray[np.uint32]
"""Sorted hashes of the confidences that occur once (even codes) or twice (odd codes)."""


def hash_confidences(confidences: Floats) -> NDArray[np.uint32]:
    """Return an even 32-bit hash of each value. Certificates store these, so it must not change."""
    bits = (confidences + 0.0).view(np.uint64)  # + 0.0 turns -0.0 into 0.0
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return ((bits >> np.uint64(33)) << np.uint64(1)).astype(np.uint32)


def compute_confidence_codes(sample: Sample) -> ConfidenceCodes:
    """Return the codes of all of the sample's confidences that can identify a row."""
    confidences = np.sort(sample.confidence[~np.isnan(sample.confidence)])
    # Counted after hashing, so that a hash collision is a tie like any other.
    hashes, counts = np.unique_counts(hash_confidences(confidences))
    # Evenly spaced values, such as ranks, recur in every table of the same size without any tie.
    gaps = np.diff(confidences, prepend=-np.inf, append=np.inf)
    is_evenly_spaced = gaps[:-1] + gaps[1:] < 3 * gaps[gaps > 0].min(initial=np.inf)
    unique_hashes = np.setdiff1d(
        hashes[counts == 1], np.unique(hash_confidences(confidences[is_evenly_spaced])), True
    )
    return np.sort(np.concatenate([unique_hashes, hashes[counts == 2] | np.uint32(1)]))


def compute_score_hash(sample: Sample) -> str:
    """Return the SHA-256 of the scored rows' labels, predictions and confidences, in any order."""
    digest = hashlib.sha256(repr([len(cell) for cell in sample.sorted_confidences]).encode())
    for cell in sample.sorted_confidences:
        digest.update((cell + 0.0).astype("<f8").tobytes())
    return digest.hexdigest()


class ScoreSketch(FrozenModel):
    """A summary of the scores, by which overlap is detected without image hashes."""

    hash: str
    """SHA-256 of the scored rows' labels, predictions and confidences, and of no other column."""
    base64: str = Field(repr=False)
    """Up to 2,048 sorted, big-endian 32-bit hashes of confidences that occur once or twice."""

    @field_validator("base64")
    @classmethod
    def _check_encoding(cls, text: str) -> str:
        np.frombuffer(base64.b64decode(text, validate=True), ">u4")
        return text

    @classmethod
    def from_codes(cls, score_hash: str, codes: ConfidenceCodes) -> Self:
        """Keep the smallest codes, which select the same random confidences in every table."""
        content = codes[:MAX_SKETCH_CODES].astype(">u4").tobytes()
        return cls(hash=score_hash, base64=base64.b64encode(content).decode())

    def to_codes(self) -> ConfidenceCodes:
        """Decode `base64`."""
        return np.frombuffer(base64.b64decode(self.base64), ">u4").astype(np.uint32)
