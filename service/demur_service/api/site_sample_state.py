"""Derives the status of a site sample from its images, its labels and its latest job."""

import json
from datetime import UTC, datetime, timedelta

from demur_service.jobs.specs import SiteSampleTask
from demur_service.runtime import Runtime
from demur_service.schemas.site_samples import LabelProgress, SiteSampleState, SiteSampleStatus
from demur_service.storage import site_samples
from demur_service.storage.jobs import JobRecord
from demur_service.storage.monitoring_settings import load_settings
from demur_service.storage.site_samples import MemberSummary, SiteSampleRecord


def build_state(runtime: Runtime, record: SiteSampleRecord) -> SiteSampleState:
    """Return the state of `record`. It reveals no score and no label."""
    with runtime.database.read() as connection:
        members = site_samples.summarize_members(connection, record.id)
        retention = timedelta(seconds=load_settings(connection).keep_images_s)
        has_labels = record.is_scored and not record.ended_at
        labels = site_samples.get_label_progress(connection, record.id) if has_labels else None
    job = runtime.jobs.get_job(SiteSampleTask.kind, record.job) if record.job else None
    expire_at = datetime.fromisoformat(members.first_at) + retention if members.first_at else None
    has_expired = not retention or (expire_at is not None and expire_at <= datetime.now(UTC))
    problem = _find_problem(runtime, record, members, has_expired)
    options = record.design.options
    return SiteSampleState(
        id=record.id,
        created_at=datetime.fromisoformat(record.created_at),
        status="failed" if problem else _get_status(record, labels, job),
        problem=problem,
        deployment=record.deployment,
        key=record.key_id,
        target=options.target,
        delta=options.delta,
        unit="patient" if record.is_grouped else "image",
        population=options.population,
        label_scope=record.design.label_scope,
        units=record.design.units,
        sampled_units=record.unit_count,
        sampled_images=members.image_count,
        closes_at=datetime.fromisoformat(record.closes_at) if record.closes_at else None,
        images_expire_at=expire_at,
        labels=labels,
        job=job.state if job else None,
        certificate=job.certificate_id if job else None,
        activated_in=record.activated_in,
    )


def _get_status(
    record: SiteSampleRecord, labels: LabelProgress | None, job: JobRecord | None
) -> SiteSampleStatus:
    if record.ended_at:
        return "activated" if record.activated_in else "cancelled"
    if record.is_sampling:
        return "sampling"
    if job and not job.state.is_finished:
        return "scoring" if json.loads(job.task_json)["step"] == "score" else "calibrating"
    if labels is None:
        return "sampled"
    if job and job.certificate_id:
        return "certified"
    return "labelling" if labels.remaining else "labelled"


def _find_problem(
    runtime: Runtime, record: SiteSampleRecord, members: MemberSummary, has_expired: bool
) -> str | None:
    """Return why a sample that is not yet scored cannot give a certificate, if it cannot."""
    if record.ended_at or record.is_scored:
        return None
    if members.has_repeated_group and not record.is_grouped:
        return (
            "Several sampled images have the same `group`, so they are not independent. "
            "Cancel this sample, and sample by patient."
        )
    if has_expired:
        return (
            "Sampled images have expired, or are no longer stored. "
            "Cancel this sample, raise `keep_images_s`, and start another."
        )
    served = {(each.deployment, each.model) for each in runtime.registry.deployments.list_current()}
    if record.is_sampling and (record.deployment, record.model) not in served:
        return "The deployment no longer serves the sampled model. Cancel this sample."
    return None
