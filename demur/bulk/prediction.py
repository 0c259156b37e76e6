"""Decisions on unlabelled images: the workflow of `demur predict`, and `demur.predict`."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from demur.bulk.checkpoint import open_checkpoint
from demur.bulk.inputs import ImageInput, ImageSources, check_output_path, list_inputs
from demur.bulk.predictors import Outcome, Predictor, open_predictor
from demur_calibration.decision import Decision, Guarantee
from demur_calibration.reporting.text import DRIFT_WARNING
from demur_calibration.tables.writers import check_row_count, write_table
from demur_core.score import ABSTAIN, UNREADABLE

if TYPE_CHECKING:
    from demur.bulk.local_scores import CertificateSource, ModelSource

_TABLE_SCHEMA = pl.Schema(
    {"path": pl.String, "decision": pl.String, "confidence": pl.Float64, "reason": pl.String}
)
_ROWS_PER_FRAME = 4096


@dataclass(frozen=True, slots=True)
class Prediction:
    """The result for one image.

    Attributes:
        path: The file, or None for an image in memory.
        decision: One of the model's labels, or `abstain`.
        confidence: None if the image has no score.
        reason: Why it abstained, such as `low_confidence`, `blank` or `unreadable`.
        demonstration: Whether the certificate is a demonstration, and not for clinical use.
        error: Why the image is `unreadable`.
        guarantee: The certified bounds. None if the image is unreadable.
    """

    path: str | None
    decision: str
    confidence: float | None
    reason: str | None
    demonstration: bool
    error: str | None = field(default=None, repr=False)
    guarantee: Guarantee | None = field(default=None, repr=False)


@dataclass
class PredictionSummary:
    """The totals of a run. `guarantees` holds the distinct ones, by status."""

    decision_counts: Counter[str] = field(default_factory=Counter)
    reason_counts: Counter[str] = field(default_factory=Counter)
    guarantees: dict[str, Guarantee] = field(default_factory=dict)
    resumed_count: int = 0

    def add_outcome(self, path: str | None, outcome: Outcome, demonstration: bool) -> Prediction:
        """Count `outcome`, and return it as a Prediction."""
        if isinstance(outcome, Decision):
            guarantee = self.guarantees.setdefault(outcome.guarantee.status, outcome.guarantee)
            result = outcome.decision, outcome.confidence, outcome.reason
            prediction = Prediction(path, *result, demonstration, guarantee=guarantee)
        else:
            prediction = Prediction(path, ABSTAIN, None, UNREADABLE, demonstration, outcome.detail)
        self.decision_counts[prediction.decision] += 1
        if prediction.reason:
            self.reason_counts[prediction.reason] += 1
        return prediction


class _TableBuilder:
    """Holds the rows in columnar frames, which are far smaller than Python objects."""

    def __init__(self) -> None:
        self._frames: list[pl.DataFrame] = []
        self._rows: list[tuple[object, ...]] = []

    def add_row(self, prediction: Prediction) -> None:
        self._rows.append(tuple(getattr(prediction, name) for name in _TABLE_SCHEMA))
        if len(self._rows) == _ROWS_PER_FRAME:
            self._flush_rows()

    def _flush_rows(self) -> None:
        self._frames.append(pl.DataFrame(self._rows, _TABLE_SCHEMA, orient="row"))
        self._rows = []

    def build_frame(self, demonstration: bool) -> pl.DataFrame:
        self._flush_rows()
        frame = pl.concat(self._frames)
        return frame.with_columns(demonstration=True) if demonstration else frame


def run_prediction(
    inputs: Iterable[ImageInput],
    predictor: Predictor[Any],
    output_path: Path | None,
    on_result: Callable[[Prediction, Outcome], object],
    on_progress: Callable[[int, int], object] | None = None,
) -> PredictionSummary:
    """Decide each of `inputs`, and write the table `output_path`, if that is given.

    Args:
        inputs: The result of `list_inputs`.
        predictor: The result of `open_predictor`.
        output_path: A run that was interrupted while writing it is resumed.
        on_result: Called for each image, in order.
        on_progress: Called with the number of images decided and the total.

    Raises:
        BadInput: `output_path` is an input, cannot hold the rows, or is being written already.
    """
    if output_path and isinstance(inputs, list):
        check_row_count(len(inputs), output_path)
    inputs = check_output_path(output_path, inputs)
    summary, table = PredictionSummary(), _TableBuilder()
    with open_checkpoint(predictor.source, output_path) as checkpoint:
        with closing(checkpoint.iter_results(inputs, on_progress)) as results:
            for path, result in results:
                outcome = predictor.get_outcome(result)
                prediction = summary.add_outcome(path, outcome, predictor.is_demonstration)
                on_result(prediction, outcome)
                if output_path:
                    table.add_row(prediction)
        if output_path:
            write_table(table.build_frame(predictor.is_demonstration), output_path)
    summary.resumed_count = checkpoint.resumed_count
    return summary


def predict(
    images: ImageSources,
    *,
    model: ModelSource | None = None,
    certificate: CertificateSource | None = None,
    policy: str | None = None,
    device: str = "auto",
    url: str | None = None,
    key: str | None = None,
    deployment: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> list[Prediction]:
    """Predict a label for each image, or abstain, as `demur predict` does.

    Args:
        images: A path, a directory, encoded bytes, a PIL image, an array, or an iterable of them.
        model: A model directory. Default: the bundled model.
        certificate: A Certificate or its file. Default: `certificate.json` in the model directory.
        policy: The name of one of the certificate's policies.
        device: `auto`, `cpu` or `cuda`.
        url: Send the images to this service, which chooses the model and the certificate.
        key: The service's API key. Default: DEMUR_KEY.
        deployment: The service's deployment.
        out: A table to write. An interrupted call with the same `out` is resumed.

    Returns:
        One Prediction for each image, in order. An unreadable image is an abstention.

    Raises:
        BadInput: An argument is invalid, or the service responded with an error.
        ConnectionError: The service is unreachable.

    Warns:
        UserWarning: Without `url`: the images are unlike the calibration images.
    """
    inputs = list_inputs(images)
    predictions: list[Prediction] = []
    with open_predictor(model, certificate, policy, device, url, deployment, key) as predictor:
        output_path = None if out is None else Path(out)
        run_prediction(inputs, predictor, output_path, lambda item, _: predictions.append(item))
    if predictor.is_drifted:
        warnings.warn(DRIFT_WARNING, stacklevel=2)
    return predictions
