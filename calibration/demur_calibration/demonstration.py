"""The datasets of demonstration certificates. Data that overlaps one inherits the mark."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from demur_calibration.attempt_log import AttemptLog, load_dataset_signature
from demur_calibration.certificate import Certificate
from demur_calibration.dataset import build_dataset
from demur_calibration.overlap import DatasetSignature
from demur_calibration.tables.score_table import read_score_table


def iter_demonstration_datasets(
    certificates: Iterable[Certificate], attempt_log: AttemptLog
) -> Iterator[DatasetSignature]:
    """Yield the dataset of each of `certificates` that is a demonstration."""
    for certificate in certificates:
        if certificate.demonstration:
            yield load_dataset_signature(certificate.data, attempt_log)


def iter_model_demonstration_datasets(
    certificate_path: Path, attempt_log: AttemptLog
) -> Iterator[DatasetSignature]:
    """Yield the dataset of a model directory's certificate, if that is a demonstration.

    For a certificate of release 0.1.0, the dataset of the `scores.csv` beside it is yielded too.
    """
    if not certificate_path.is_file():
        return
    certificate = Certificate.load(certificate_path)
    scores_path = certificate_path.with_name("scores.csv")
    for dataset in iter_demonstration_datasets([certificate], attempt_log):
        yield dataset
        if dataset.score_hash is None and scores_path.is_file():
            table = read_score_table(scores_path, certificate.labels)
            yield build_dataset(table, table.kind or certificate.kind, unit="image").signature
