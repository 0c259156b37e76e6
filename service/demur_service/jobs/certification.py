"""The last step of every job that issues a certificate."""

from demur_calibration.calibrate import calibrate_table
from demur_calibration.demonstration import iter_demonstration_datasets
from demur_calibration.options import CalibrationOptions
from demur_calibration.tables.score_table import ScoreTable
from demur_scoring.model.artifact import Model
from demur_service.jobs.certificate_report import store_report
from demur_service.jobs.runner import JobContext
from demur_service.jobs.specs import AnyTask
from demur_service.storage.attempt_log import DatabaseAttemptLog
from demur_service.storage.model_registry import iter_certificates


def finish_calibration[Task: AnyTask](
    job: JobContext[Task],
    table: ScoreTable,
    options: CalibrationOptions,
    model: Model | None,
    has_charts: bool,
    labels: tuple[str, str] | None = None,
) -> None:
    """Calibrate on `table`, record the attempt, register the certificate and end `job`.

    `labels` names the classes if there is no `model`.

    Raises:
        NotCertifiable: The data do not support the targets.
        BadInput: The table is invalid.
    """
    attempt_log = DatabaseAttemptLog(job.database)
    demonstration_datasets = iter_demonstration_datasets(
        iter_certificates(job.database), attempt_log
    )
    certificate = calibrate_table(
        table, options, model, attempt_log, labels, demonstration_datasets
    )
    if has_charts:
        store_report(job.database, certificate, table)
    job.jobs.finish_calibration(job.spec.job_id, certificate, job.spec.actor)
