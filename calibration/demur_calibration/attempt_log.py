"""The log of calibration attempts. Each attempt on the same data spends δ again."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from pydantic import Field, ValidationError

from demur_calibration.certificate import CalibrationData, Sketch
from demur_calibration.confidence_profile import ConfidenceProfile
from demur_calibration.fingerprints import Fingerprints, decode_fingerprints, encode_fingerprints
from demur_calibration.overlap import DatasetSignature, load_bundled_data
from demur_calibration.score_sketch import ScoreSketch
from demur_core.base_model import FrozenModel
from demur_core.errors import BadInput


class Attempt(FrozenModel):
    """One requested policy, issued or refused, with the `CalibrationData` fields of its dataset."""

    key: str
    """The same request on the same data has the same key, and spends no further δ."""
    delta: float
    hash: str
    sketch: Sketch
    score_sketch: ScoreSketch | None = Field(None, exclude_if=lambda value: value is None)
    confidences: ConfidenceProfile | None = Field(None, exclude_if=lambda value: value is None)
    """Only if there is no `score_sketch`."""
    demonstration: bool = Field(False, exclude_if=lambda value: not value)
    """Whether the policy was issued as a demonstration."""
    site_probability: float = Field(0, exclude_if=lambda value: not value)
    """What a policy for an unseen site adds to `delta`, at that site only."""

    @classmethod
    def from_data(cls, key: str, delta: float, data: CalibrationData) -> Self:
        """Return the attempt `key`, which spends `delta` on the dataset that `data` describes."""
        return cls(
            key=key,
            delta=delta,
            hash=data.hash,
            sketch=data.sketch,
            score_sketch=data.score_sketch,
            confidences=None if data.score_sketch else data.confidences,
        )


class AttemptLog(Protocol):
    """A store of attempts, and of the image fingerprints of each dataset."""

    def record(
        self, attempts: Sequence[Attempt], fingerprints: Fingerprints | None = None
    ) -> list[Attempt]:
        """Store one dataset's `attempts` and `fingerprints`. Return all attempts, one per key."""

    def load_fingerprints(self, data_hash: str) -> Fingerprints | None:
        """Return None for an unknown dataset, or one without image hashes."""


class FileAttemptLog:
    """An `AttemptLog` as JSON lines at `path`, and a file per dataset in `image-fingerprints`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fingerprint_directory = path.with_name("image-fingerprints")

    def record(
        self, attempts: Sequence[Attempt], fingerprints: Fingerprints | None = None
    ) -> list[Attempt]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if fingerprints is not None:
            self._store_fingerprints(attempts[0].hash, fingerprints)
        with self.path.open("a+b") as file:
            file.write("".join(f"{attempt.model_dump_json()}\n" for attempt in attempts).encode())
            file.seek(0)
            try:
                stored = [Attempt.model_validate_json(line) for line in file]
            except ValidationError as error:
                raise BadInput(f"{self.path} has a damaged line: remove that line") from error
        # Of the lines with one key, the last is kept, unless an earlier one is a demonstration.
        stored.sort(key=lambda attempt: attempt.demonstration)
        return list({attempt.key: attempt for attempt in stored}.values())

    def load_fingerprints(self, data_hash: str) -> Fingerprints | None:
        # A certificate's hash is untrusted text, so it is never used as a file name.
        for path in self._fingerprint_directory.glob("*.bin"):
            if path.stem == data_hash:
                try:
                    return decode_fingerprints(path.read_bytes())
                except ValueError as error:
                    raise BadInput(f"{path} is damaged: remove that file") from error
        return None

    def _store_fingerprints(self, data_hash: str, fingerprints: Fingerprints) -> None:
        self._fingerprint_directory.mkdir(exist_ok=True)
        temporary_path = self._fingerprint_directory / f"{uuid.uuid4().hex}.part"
        try:
            temporary_path.write_bytes(encode_fingerprints(fingerprints))
            temporary_path.replace(self._fingerprint_directory / f"{data_hash}.bin")
        finally:
            temporary_path.unlink(missing_ok=True)


def load_dataset_signature(
    data: CalibrationData, attempt_log: AttemptLog | None
) -> DatasetSignature:
    """Return the signature of a certificate's `data`, with all fingerprints in `attempt_log`."""
    signature = DatasetSignature.from_data(data)
    if signature.is_complete or not attempt_log:
        return signature
    fingerprints = attempt_log.load_fingerprints(data.hash)
    if fingerprints is None:
        return signature
    is_complete = len(fingerprints) == data.cases - data.turned_away
    return replace(signature, fingerprints=fingerprints, is_complete=is_complete)


@dataclass(frozen=True)
class AttemptSummary:
    """The known attempts on a dataset, and on all data that overlaps it."""

    total: float
    """The sum of their δ. For a policy for an unseen site, it includes their `site_probability`."""
    attempts: int
    has_demonstration: bool


def record_attempts(
    attempts: Sequence[Attempt], dataset: DatasetSignature, attempt_log: AttemptLog | None
) -> AttemptSummary:
    """Store `attempts` on `dataset`, and summarise them with the logged ones that overlap it."""
    new_keys = {attempt.key for attempt in attempts}
    counted = list(attempts)
    has_demonstration = False
    if attempt_log:
        overlaps_by_dataset: dict[tuple[object, ...], bool] = {}
        for attempt in attempt_log.record(attempts, dataset.fingerprints):
            dataset_key = (attempt.hash, attempt.sketch, attempt.score_sketch, attempt.confidences)
            if dataset_key not in overlaps_by_dataset:
                signature = _load_attempt_signature(attempt, attempt_log)
                overlaps_by_dataset[dataset_key] = dataset.overlaps(signature)
            if overlaps_by_dataset[dataset_key]:
                has_demonstration |= attempt.demonstration
                if attempt.key not in new_keys:
                    counted.append(attempt)
    total = sum(attempt.delta for attempt in counted)
    if any(attempt.site_probability for attempt in attempts):
        total += sum(attempt.site_probability for attempt in counted)
    return AttemptSummary(round(total, 12), len(counted), has_demonstration)


def _load_attempt_signature(attempt: Attempt, attempt_log: AttemptLog) -> DatasetSignature:
    if bundled_data := load_bundled_data().get(attempt.hash):
        return DatasetSignature.from_data(bundled_data)
    scores = attempt.score_sketch
    return DatasetSignature(
        attempt.hash,
        attempt.sketch,
        fingerprints=attempt_log.load_fingerprints(attempt.hash),
        score_hash=scores.hash if scores else None,
        confidence_codes=scores.to_codes() if scores else None,
        profile=attempt.confidences,
    )
