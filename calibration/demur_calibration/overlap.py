"""Overlap detection: whether two datasets have an image in common.

Image fingerprints decide it if both datasets have them all. Otherwise their scores are compared.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import bdtrc

from demur_calibration.certificate import CalibrationData
from demur_calibration.confidence_profile import ConfidenceProfile
from demur_calibration.fingerprints import Fingerprints
from demur_calibration.score_sketch import MAX_SKETCH_CODES, ConfidenceCodes, hash_confidences

if TYPE_CHECKING:
    import polars as pl

SKETCH_SIZE = 32
_SKETCH_DIGITS = 10
# Fewer matches can be a coincidence if rows are identified by their confidence alone.
_MIN_SKETCH_MATCHES = 4
# The significance level of the tests on confidences.
_ALPHA = 1e-6
# Added to a count of tied rows, since a count of 0 does not show that ties cannot occur.
_TIE_PSEUDO_COUNT = 20
# With fewer distinct deciles, independent tables can have equal profiles.
_MIN_DISTINCT_DECILES = 6


@dataclass(frozen=True, eq=False)
class DatasetSignature:
    """The information about a dataset that overlap detection uses.

    Attributes:
        hash: As in `CalibrationData`.
        sketch: As in `CalibrationData`.
        fingerprints: Of the scored images. Rejected ones are excluded: blank tiles recur.
        is_complete: Whether `fingerprints` lists every scored image.
        score_hash: As in `ScoreSketch`. None for data that release 0.1.0 recorded.
        confidence_codes: All of them, or those of a `ScoreSketch`. None as for `score_hash`.
        profile: The deciles of confidence, which release 0.1.0 did record in a certificate.
    """

    hash: str
    sketch: tuple[str, ...]
    fingerprints: Fingerprints | None = None
    is_complete: bool = False
    score_hash: str | None = None
    confidence_codes: ConfidenceCodes | None = None
    profile: ConfidenceProfile | None = None

    @staticmethod
    def from_data(data: CalibrationData) -> DatasetSignature:
        """Return the signature of a certificate's calibration data."""
        data = load_bundled_data().get(data.hash, data)
        images, scores = data.image_fingerprints, data.score_sketch
        return DatasetSignature(
            data.hash,
            data.sketch,
            fingerprints=images.to_array() if images else None,
            is_complete=bool(images and images.complete),
            score_hash=scores.hash if scores else None,
            confidence_codes=scores.to_codes() if scores else None,
            profile=data.confidences,
        )

    def overlaps(self, other: DatasetSignature) -> bool:
        """Return whether a common row is detected. False rules it out only if both are complete."""
        if self.hash == other.hash:
            return True
        if self.fingerprints is not None and other.fingerprints is not None:
            if _intersects(self.fingerprints, other.fingerprints):
                return True
            if self.is_complete and other.is_complete:
                return False
        elif self._contains_sketched_image(other) or other._contains_sketched_image(self):
            return True
        if len(set(self.sketch) & set(other.sketch)) >= _MIN_SKETCH_MATCHES:
            return True
        if self.confidence_codes is None or other.confidence_codes is None:
            return self._contains_deciles(other.profile) or other._contains_deciles(self.profile)
        return self.score_hash == other.score_hash or _have_common_confidences(
            self.confidence_codes[:MAX_SKETCH_CODES], other.confidence_codes[:MAX_SKETCH_CODES]
        )

    def _contains_sketched_image(self, other: DatasetSignature) -> bool:
        """A sketch of image hashes holds the leading digits of some fingerprints."""
        if self.fingerprints is None:
            return False
        prefixes = np.array([int(digits, 16) for digits in other.sketch], np.uint64)
        return _intersects(prefixes, self.fingerprints >> np.uint64(64 - 4 * _SKETCH_DIGITS))

    def _contains_deciles(self, profile: ConfidenceProfile | None) -> bool:
        """Each decile is one row's confidence, so the deciles are a small sample of rows."""
        if profile is None:
            return False
        deciles = np.unique(np.array([*profile.edges[0], *profile.edges[1]], np.float64))
        if profile == self.profile and len(deciles) >= _MIN_DISTINCT_DECILES:
            return True
        if (codes := self.confidence_codes) is None:
            return False
        match_count = int(np.isin(hash_confidences(deciles), codes).sum())
        tie_count = _count_ties(codes)
        # Good–Turing: an independent row equals a unique confidence about as often as rows tie.
        match_rate = (2 * tie_count + _TIE_PSEUDO_COUNT) / max(1, len(codes) - tie_count)
        return _is_significant(match_count, len(deciles), min(1, match_rate))


def datasets_overlap(first: CalibrationData, second: CalibrationData) -> bool:
    """Return whether the calibration data of two certificates is known to overlap."""
    return DatasetSignature.from_data(first).overlaps(DatasetSignature.from_data(second))


@cache
def load_bundled_data() -> Mapping[str, CalibrationData]:
    """Return the `data` of each release's bundled certificate, by its hash.

    That of release 0.1.0 has the fingerprints and score sketch that its certificate lacks.
    """
    paths = (resources.files("demur_calibration") / "bundled_data").iterdir()
    datasets = (CalibrationData.model_validate_json(path.read_bytes()) for path in paths)
    return {data.hash: data for data in datasets}


def compute_sketch(row_ids: pl.Series) -> tuple[str, ...]:
    """Return short hashes of the smallest `row_ids`. Tables with many common rows share some."""
    digests = (hashlib.sha256(text.encode()).hexdigest() for text in row_ids.bottom_k(SKETCH_SIZE))
    return tuple(sorted(digest[:_SKETCH_DIGITS] for digest in digests))


def _have_common_confidences(first: ConfidenceCodes, second: ConfidenceCodes) -> bool:
    """A sign test: in independent tables, at most half of all tied pairs span the two tables."""
    match_count = len(np.intersect1d(first[first % 2 == 0], second))
    return _is_significant(match_count, match_count + _count_ties(first) + _count_ties(second), 0.5)


def _count_ties(codes: ConfidenceCodes) -> int:
    return int(np.count_nonzero(codes % 2))


def _is_significant(success_count: int, trial_count: int, probability: float) -> bool:
    return success_count > 0 and bool(bdtrc(success_count - 1, trial_count, probability) < _ALPHA)


def _intersects(values: Fingerprints, sorted_values: Fingerprints) -> bool:
    indices = np.searchsorted(sorted_values, values)
    in_range = indices < len(sorted_values)
    return bool((sorted_values[indices[in_range]] == values[in_range]).any())
