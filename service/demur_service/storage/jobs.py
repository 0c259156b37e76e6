"""The job queue and the state of each job, shared by all workers and replicas."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from demur_calibration.certificate import Certificate
from demur_core.errors import (
    ConflictError,
    DemurError,
    IdempotencyKeyReusedError,
    NotFoundError,
    QueueFullError,
    UnavailableError,
)
from demur_service.limits import MAX_WAITING_JOBS
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.schemas.jobs import JobBase, JobProgress
from demur_service.storage.api_keys import check_actor_is_active
from demur_service.storage.audit_log import record_event
from demur_service.storage.database import Database
from demur_service.storage.model_registry import insert_certificate
from demur_service.storage.schema import format_timestamp, jobs, results

_IS_UNFINISHED = jobs.c.status.in_(["queued", "running"])
_MAX_LISTED_JOBS = 200
_MAX_QUEUE_LENGTH = 4 * MAX_WAITING_JOBS

type _QueuedJob = sa.Row[str, str, str, str]  # id, actor, status, created_at


class JobInterruptedError(UnavailableError):
    """The job ended without a result, because its process or its replica stopped."""

    code = "interrupted"

    def __init__(self) -> None:
        super().__init__("The process that ran this job stopped. Submit it again.")


@dataclass(frozen=True)
class JobRecord:
    """A stored job.

    Attributes:
        state: The id, status, progress and error, which all kinds of job have.
        task_json: The parameters, as submitted.
        certificate_id: The result of a calibration that succeeded.
        summary_json: The result of a slide job that succeeded.
    """

    state: JobBase
    task_json: str
    certificate_id: str | None
    summary_json: str | None


class JobStore:
    """The jobs of one queue run one at a time: round-robin between keys, FIFO within a key.

    An unfinished job without a heartbeat for `heartbeat_timeout_s` is marked failed.
    """

    def __init__(self, database: Database, heartbeat_timeout_s: float) -> None:
        self._database = database
        self._heartbeat_timeout = timedelta(seconds=heartbeat_timeout_s)

    def check_capacity(self, queue: str, job_id: str, actor: str) -> None:
        """Raise QueueFullError if `actor` may not add a job to `queue` now."""
        with self._database.write() as connection:
            self._check_capacity(connection, queue, job_id, actor)

    def add_job(
        self,
        job_id: str,
        *,
        kind: str,
        actor: str,
        queue: str,
        task: Mapping[str, Any],
        upload_sha256: str,
    ) -> bool:
        """Queue a job.

        Args:
            job_id: Equal for requests with the same Idempotency-Key.
            kind: Stored, and the prefix of the job's audit record kinds.
            actor: The id of the submitting key.
            queue: The name of the queue.
            task: The job's parameters, as JSON values.
            upload_sha256: The hash of the job's input.

        Returns:
            False if an identical request has already queued the job.

        Raises:
            AuthenticationError: The key is no longer active.
            IdempotencyKeyReusedError: `job_id` belongs to a different request.
            QueueFullError: The key's quota or the queue is full.
        """
        # The service selects the certificate, which may have changed before a retry.
        request = json.dumps([upload_sha256, {**task, "certificate": None}], sort_keys=True)
        now = format_timestamp()
        with self._database.write() as connection:
            check_actor_is_active(connection, actor)
            stored_request = connection.scalar(sa.select(jobs.c.request).where(jobs.c.id == job_id))
            if stored_request == request:
                return False
            if stored_request:
                raise IdempotencyKeyReusedError()
            self._check_capacity(connection, queue, job_id, actor)
            row = {"id": job_id, "created_at": now, "heard_at": now, "status": "queued", "done": 0}
            row |= {"kind": kind, "queue": queue, "task": json.dumps(task)}
            row["deployment"] = task.get("deployment", DEFAULT_DEPLOYMENT)
            connection.execute(jobs.insert(), row | {"actor": actor, "request": request})
            details = {"job": job_id, "upload_sha256": upload_sha256, **task}
            record_event(connection, f"{kind}.submitted", actor, **details)
        return True

    def list_jobs(
        self, kind: str, actor: str | None = None, deployment: str | None = None
    ) -> list[JobRecord]:
        """Return the latest 200 jobs of `kind`, newest first; optionally of a key or deployment."""
        return self._select_jobs(kind, actor, deployment, sa.true())

    def get_job(self, kind: str, job_id: str, actor: str | None = None) -> JobRecord:
        """Return a job. Raises NotFoundError if it is unknown, or not of `actor`."""
        if not (records := self._select_jobs(kind, actor, None, jobs.c.id == job_id)):
            raise NotFoundError(f"There is no {kind} with this id.", code="unknown_job")
        return records[0]

    def heartbeat_and_try_start(self, job_id: str, queue: str) -> bool:
        """Record a heartbeat, start the job if it is next, and return whether it is running.

        Raises:
            JobInterruptedError: The job has ended, for example by cancellation.
        """
        with self._database.write() as connection:
            _update_unfinished_job(connection, job_id)
            unfinished = self._list_unfinished(connection, queue)
            if all(job.id != job_id for job in unfinished):
                raise JobInterruptedError()
            is_next = _select_next_job(connection, queue, unfinished) == job_id
            return is_next and _update_unfinished_job(connection, job_id, status="running")

    def update_progress(self, job_id: str, stage: str, done: int, total: int) -> None:
        """Store that `done` of `total` items of `stage` are complete."""
        with self._database.write() as connection:
            _update_unfinished_job(connection, job_id, stage=stage, done=done, total=total)

    def finish_calibration(self, job_id: str, certificate: Certificate, actor: str) -> None:
        """Register `certificate` and mark the job succeeded, unless it has already ended."""
        with self._database.write() as connection:
            if _update_unfinished_job(connection, job_id):
                insert_certificate(connection, certificate, actor)
                _update_unfinished_job(
                    connection, job_id, status="succeeded", certificate=certificate.id
                )
                details = {"job": job_id, "certificate": certificate.id}
                record_event(connection, "calibration.succeeded", actor, **details)

    def finish_job(self, job_id: str) -> None:
        """Mark a job that has stored its own result succeeded, unless it has already ended."""
        with self._database.write() as connection:
            _update_unfinished_job(connection, job_id, status="succeeded")

    def finish_slide(
        self, job_id: str, summary: Mapping[str, Any], files_sha256: Mapping[str, str], actor: str
    ) -> None:
        """Store `summary` and mark the job succeeded, unless it has already ended."""
        with self._database.write() as connection:
            if _update_unfinished_job(
                connection, job_id, status="succeeded", summary=json.dumps(summary)
            ):
                details = {"job": job_id, "summary": summary, "files_sha256": files_sha256}
                record_event(connection, "slide.succeeded", actor, **details)

    def cancel_slide(self, job_id: str, actor: str) -> None:
        """Fail an unfinished job; its scheduler then stops it. An ended job is left unchanged."""
        with self._database.write() as connection:
            if _fail_unfinished_job(connection, job_id, _make_cancelled_error()):
                record_event(connection, "slide.cancelled", actor, job=job_id)

    def delete_slide(self, job_id: str, actor: str) -> None:
        """Cancel the job if it is unfinished, and record its deletion in the audit log."""
        with self._database.write() as connection:
            _fail_unfinished_job(connection, job_id, _make_cancelled_error())
            record_event(connection, "slide.deleted", actor, job=job_id)

    def fail_job(self, job_id: str, error: DemurError) -> None:
        """Fail an unfinished job, and delete a failed job's files. The first error is kept."""
        with self._database.write() as connection:
            _fail_unfinished_job(connection, job_id, error)
            if connection.scalar(sa.select(jobs.c.status).where(jobs.c.id == job_id)) == "failed":
                connection.execute(results.delete().where(results.c.folder == job_id))
        self._database.schedule_log_truncation()

    def _select_jobs(
        self,
        kind: str,
        actor: str | None,
        deployment: str | None,
        condition: sa.ColumnElement[bool],
    ) -> list[JobRecord]:
        query = jobs.select().where(jobs.c.kind == kind, condition)
        if actor is not None:
            query = query.where(jobs.c.actor == actor)
        if deployment is not None:
            query = query.where(jobs.c.deployment == deployment)
        query = query.order_by(jobs.c.created_at.desc()).limit(_MAX_LISTED_JOBS)
        with self._database.write() as connection:
            self._fail_stale_jobs(connection)
            return [_build_record(row) for row in connection.execute(query).mappings()]

    def _check_capacity(
        self, connection: sa.Connection, queue: str, job_id: str, actor: str
    ) -> None:
        other_jobs = [job for job in self._list_unfinished(connection, queue) if job.id != job_id]
        own_count = sum(job.actor == actor for job in other_jobs)
        if own_count >= MAX_WAITING_JOBS:
            raise QueueFullError("jobs of this key")
        # A key's first job is always accepted, so no set of other keys can lock it out.
        if own_count and len(other_jobs) >= _MAX_QUEUE_LENGTH:
            raise QueueFullError("jobs")

    def _list_unfinished(self, connection: sa.Connection, queue: str) -> Sequence[_QueuedJob]:
        """Return the unfinished jobs of `queue`, in the order of submission."""
        self._fail_stale_jobs(connection)
        query = sa.select(jobs.c.id, jobs.c.actor, jobs.c.status, jobs.c.created_at)
        query = query.where(_IS_UNFINISHED, jobs.c.queue == queue).order_by(jobs.c.created_at)
        return connection.execute(query).all()

    def _fail_stale_jobs(self, connection: sa.Connection) -> None:
        is_stale = jobs.c.heard_at < format_timestamp(datetime.now(UTC) - self._heartbeat_timeout)
        for job_id in connection.scalars(
            sa.select(jobs.c.id).where(_IS_UNFINISHED, is_stale)
        ).all():
            _fail_unfinished_job(connection, job_id, JobInterruptedError())


def _select_next_job(
    connection: sa.Connection, queue: str, unfinished: Sequence[_QueuedJob]
) -> str:
    """Return the id of the running job, or else of the job that has been eligible longest.

    A job becomes eligible once it is submitted and its key's previous job has ended.
    """
    if running := [job.id for job in unfinished if job.status == "running"]:
        return str(running[0])
    query = sa.select(jobs.c.actor, sa.func.max(jobs.c.heard_at)).group_by(jobs.c.actor)
    is_recent = jobs.c.heard_at > unfinished[0].created_at
    rows = connection.execute(query.where(~_IS_UNFINISHED, jobs.c.queue == queue, is_recent))
    ended_at: dict[str, str] = dict(rows.all())
    return str(min(unfinished, key=lambda job: max(job.created_at, ended_at.get(job.actor, ""))).id)


def _build_record(row: sa.RowMapping) -> JobRecord:
    message = row["error"]
    if row["status"] == "failed" and message is None:
        message = f"The job failed with the code `{row['error_code']}`. The details have expired."
    state = JobBase(
        id=row["id"],
        status=row["status"],
        created_at=row["created_at"],
        progress=JobProgress(stage=row["stage"], done=row["done"], total=row["total"]),
        error=message,
        error_code=row["error_code"],
    )
    return JobRecord(state, row["task"], row["certificate"], row["summary"])


def _make_cancelled_error() -> DemurError:
    return ConflictError("The job was cancelled.", code="cancelled")


def _update_unfinished_job(connection: sa.Connection, job_id: str, **values: object) -> bool:
    """Change an unfinished job. The `heard_at` of an ended job is thus the time of its end."""
    statement = jobs.update().where(jobs.c.id == job_id, _IS_UNFINISHED)
    return bool(
        connection.execute(statement.values(heard_at=format_timestamp(), **values)).rowcount
    )


def _fail_unfinished_job(connection: sa.Connection, job_id: str, error: DemurError) -> bool:
    detail = str(error).replace("\0", "")  # PostgreSQL's text cannot hold NUL.
    if not _update_unfinished_job(
        connection, job_id, status="failed", error=detail, error_code=error.code
    ):
        return False
    kind = connection.scalar(sa.select(jobs.c.kind).where(jobs.c.id == job_id))
    # The code only: the detail may quote a row of the upload.
    record_event(connection, f"{kind}.failed", "service", job=job_id, code=error.code)
    return True
