"""The subprocess that scores a site sample, or calibrates on its labels."""

from functools import partial
from pathlib import Path

import polars as pl

from demur_calibration.dataset import PATIENT_COLUMN
from demur_calibration.site_sample import SiteSample
from demur_calibration.tables.score_table import read_score_table
from demur_calibration.tables.table import Table
from demur_calibration.tables.writers import write_table
from demur_core.errors import ConflictError, NotFoundError
from demur_core.ood_check import OodCheck
from demur_scoring.network_input import NetworkInputScorer
from demur_service.jobs.certification import finish_calibration
from demur_service.jobs.runner import JobContext, run_job_process
from demur_service.jobs.specs import JobSpec, SiteSampleTask
from demur_service.pipelines.site_sample import score_site_images
from demur_service.schemas.decisions import DecisionAuditRecord
from demur_service.storage import audit_log, review_images, site_samples
from demur_service.storage.database import Database
from demur_service.storage.reviews import NewReview, insert_reviews
from demur_service.storage.site_samples import SiteSampleRecord

_DECISION_COLUMN = "decision"
_SCORES_FILE = "scores.parquet"

type _Job = JobContext[SiteSampleTask]


def run_site_sample_job(job: _Job) -> None:
    """Run the task's step."""
    with job.database.read() as connection:
        record = site_samples.get_sample(connection, job.spec.task.sample)
    if job.spec.task.step == "score":
        _score_sample(job, record)
    else:
        _calibrate_sample(job, record)


def _score_sample(job: _Job, record: SiteSampleRecord) -> None:
    """Fit the site's input check, score the other images, and queue those that need a label."""
    database = job.database
    with database.read() as connection:
        members = site_samples.list_members(connection, record.id)
        unqueued_ids = site_samples.list_unqueued_ids(connection, record.id)
    columns = {_DECISION_COLUMN: [member.id for member in members]}
    if record.is_grouped:
        columns[PATIENT_COLUMN] = [str(member.group_hash) for member in members]
    scorer = NetworkInputScorer(
        job.registry.load_model(record.model),
        job.spec.settings.device,
        partial(_read_input, database),
    )
    sample = score_site_images(
        Table.from_cells(list(columns), pl.DataFrame(columns)),
        [Path(member.id) for member in members],
        record.design,
        scorer,
        partial(job.report_progress, "Scoring"),
    )
    required_ids = set(_list_required_ids(sample))
    new_reviews = [_build_review(database, each) for each in sorted(required_ids & unqueued_ids)]
    write_table(sample.table.source.frame, path := job.spec.directory / _SCORES_FILE)
    check = sample.table.ood_check
    with database.write() as connection:
        current = site_samples.get_sample(connection, record.id)
        if not (current.ended_at or current.is_scored):
            insert_reviews(connection, new_reviews)
            site_samples.store_scores(
                connection,
                record.id,
                path.read_bytes(),
                check.model_dump_json() if check else None,
                [member.sequence for member in members if member.id in required_ids],
            )
    job.jobs.finish_job(job.spec.job_id)


def _calibrate_sample(job: _Job, record: SiteSampleRecord) -> None:
    with job.database.read() as connection:
        scores, check_json = site_samples.load_scores(connection, record.id)
        label_by_id = site_samples.load_labels(connection, record.id)
    (path := job.spec.directory / _SCORES_FILE).write_bytes(scores)
    check = OodCheck.model_validate_json(check_json) if check_json else None
    sample = SiteSample(record.design, read_score_table(path).with_ood_check(check))
    required_ids = _list_required_ids(sample)
    if missing_count := len(set(required_ids) - label_by_id.keys()):
        raise ConflictError(f"{missing_count:,} images lack a label.", code="labels_missing")
    table = sample.add_labels([label_by_id[each] for each in required_ids])
    model, has_charts = job.registry.load_model(record.model), record.design.label_scope == "all"
    finish_calibration(job, table, record.design.options, model, has_charts)


def _list_required_ids(sample: SiteSample) -> list[str]:
    return sample.table.source.get_text(_DECISION_COLUMN).filter(sample.needs_label).to_list()


def _read_input(database: Database, decision_id: str) -> bytes:
    try:
        return review_images.get_image(database, site_samples.get_input_id(decision_id))
    except NotFoundError:
        raise ConflictError(
            "Sampled images have expired, and leaving them out could bias the sample. "
            "Raise `keep_images_s`, and start a new sample.",
            code="images_expired",
        ) from None


def _build_review(database: Database, decision_id: str) -> NewReview:
    record = audit_log.find_record(database, decision_id)
    assert record is not None
    body = DecisionAuditRecord.model_validate_json(record.body)
    guarantee = body.response.guarantee
    return NewReview(
        sequence=record.sequence,
        id=record.id,
        at=record.at,
        deployment=body.deployment,
        certificate=guarantee.certificate,
        policy=guarantee.policy,
        reference=body.response.reference,
    )


if __name__ == "__main__":
    run_job_process(JobSpec[SiteSampleTask], run_site_sample_job)
