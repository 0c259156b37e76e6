"""Scores that are computed in this process, in the form that a checkpoint stores."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from demur_calibration.certificate import Certificate
from demur_core.ood_check import OodCheck
from demur_scoring.file_scorer import FileScore, FileScorer
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model

ModelSource = Model | str | os.PathLike[str]
CertificateSource = Certificate | str | os.PathLike[str]


def load_model(model: ModelSource | None) -> Model:
    """Return `model`, or the model in that directory. Default: the bundled model."""
    return model if isinstance(model, Model) else Model.load(Path(model or BUNDLED_MODEL_DIRECTORY))


def load_certificate(certificate: CertificateSource) -> Certificate:
    """Return `certificate`, or the certificate in that file."""
    if isinstance(certificate, Certificate):
        return certificate
    return Certificate.load(Path(certificate))


class LocalScores:
    """A ResultSource of scores. The arguments and errors are those of `FileScorer`."""

    def __init__(self, model: Model, device: str, ood_check: OodCheck | None) -> None:
        self._scorer = FileScorer(model, device, ood_check)
        self.ood_check = self._scorer.ood_check

    @property
    def identity(self) -> object:
        """Thresholds are no part of it, since they are applied to stored scores too."""
        check_json = self.ood_check.model_dump_json() if self.ood_check else None
        return [self._scorer.model.fingerprint, self._scorer.scorer.device, check_json]

    def iter_results(self, files: Iterable[Path | bytes], file_count: int) -> Iterator[FileScore]:
        return self._scorer.iter_scores(files, file_count)

    def encode_result(self, result: FileScore) -> bytes | None:
        if result.error:
            return None
        fields = [result.y_pred, result.confidence, result.reason, result.image_hash]
        return json.dumps([*fields, result.ood_distance]).encode()

    def decode_result(self, content: bytes) -> FileScore:
        y_pred, confidence, reason, image_hash, distance = json.loads(content)
        return FileScore(y_pred, confidence, reason, image_hash, ood_distance=distance)
