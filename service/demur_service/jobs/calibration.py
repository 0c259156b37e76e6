"""The subprocess of a calibration job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from demur_calibration.dataset import require_unit
from demur_calibration.tables.column_text import format_values
from demur_calibration.tables.image_manifest import read_labelled_images
from demur_calibration.tables.score_table import ScoreTable, read_score_cells
from demur_core.errors import BadInput
from demur_core.ood_check import OodCheck, is_calibration_check
from demur_scoring.file_scorer import FileScorer
from demur_scoring.model.artifact import Model
from demur_service.files.archives import extract_zip
from demur_service.jobs.certification import finish_calibration
from demur_service.jobs.runner import JobContext, run_job_process
from demur_service.jobs.specs import CalibrationTask, JobSpec
from demur_service.pipelines.calibration import score_for_calibration
from demur_service.storage.database import Database
from demur_service.storage.model_registry import Registry, iter_certificates

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def run_calibration_job(job: JobContext[CalibrationTask]) -> None:
    """Calibrate on the uploaded score table or images, and register the certificate."""
    spec, task, registry = job.spec, job.spec.task, job.registry
    served_model = registry.deployments.list_activations(task.deployment)[0].model
    model: Model | None
    if task.source == "images":
        model = registry.load_model(task.model or served_model)
        table = _score_images(job, model)
    else:
        cells = read_score_cells(spec.upload_path, task.columns)
        table_fingerprint = cells.get_optional_text("model")[0]
        if task.model:
            model = registry.load_model(task.model)
        else:
            model = _find_model(registry, table_fingerprint)
        labels = model.labels if model else task.labels or registry.get_labels(served_model)
        table = ScoreTable.from_table(cells, labels, task.columns)
        table = table.with_ood_check(_find_ood_check(job.database, table.ood_check_id))
    finish_calibration(job, table, task.options, model, task.charts, task.labels)


def _find_model(registry: Registry, fingerprint: str) -> Model | None:
    """Return None for an unregistered `fingerprint`: the table is from an external classifier."""
    registered = {model.fingerprint for model in registry.list_models()}
    return registry.load_model(fingerprint) if fingerprint in registered else None


def _find_ood_check(database: Database, check_id: str | None) -> OodCheck | None:
    """Return the check `check_id`, if a registered certificate holds it."""
    if not is_calibration_check(check_id):
        return None
    checks = (certificate.ood_check for certificate in iter_certificates(database))
    return next((check for check in checks if check and check.id == check_id), None)


def _score_images(job: JobContext[CalibrationTask], model: Model) -> ScoreTable:
    root, options = job.spec.directory / "archive", job.spec.task.options
    with job.spec.upload_path.open("rb") as upload:
        label_source = _find_label_source(extract_zip(upload, root))
    job.spec.upload_path.unlink()
    with _add_manifest_name_to_error(label_source):
        images = read_labelled_images(label_source, model.labels)
        is_outside = [not Path(os.path.normpath(p)).is_relative_to(root) for p in images.paths]
        images.source.raise_for_invalid_rows(
            "path", np.array(is_outside), "That path is outside the archive."
        )
        require_unit(images.source, options.group_by, options.unit)
    scorer = FileScorer(model, job.spec.settings.device)
    on_progress = partial(job.report_progress, "Scoring")
    with _add_manifest_name_to_error(label_source):
        return score_for_calibration(label_source, scorer, options, on_progress).table


@contextmanager
def _add_manifest_name_to_error(label_source: Path) -> Iterator[None]:
    """Name the manifest in a plain BadInput, whose line numbers refer to it."""
    try:
        yield
    except BadInput as error:
        if label_source.is_file() and type(error) is BadInput:
            message = f"In {format_values([label_source.name])}: {error}"
            raise BadInput(message, code=error.code) from error
        raise


def _find_label_source(directory: Path) -> Path:
    """Return the archive's top-level manifest, or else `directory`, with a directory per class."""
    tables = [path for path in directory.iterdir() if path.suffix.lower() in _TABLE_SUFFIXES]
    if len(tables) > 1:
        names = format_values(sorted(path.name for path in tables))
        raise BadInput(
            f"the archive has several top-level tables ({names}): keep only the one with the labels"
        )
    return tables[0] if tables else directory


if __name__ == "__main__":
    run_job_process(JobSpec[CalibrationTask], run_calibration_job)
