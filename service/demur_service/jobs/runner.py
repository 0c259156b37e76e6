"""The main function of a queued job's subprocess."""

import time
from collections.abc import Callable

from demur_service.jobs.launcher import initialize_subprocess, report_failure
from demur_service.jobs.specs import AnyTask, JobSpec
from demur_service.storage.database import Database
from demur_service.storage.jobs import JobStore
from demur_service.storage.model_registry import Registry

_PROGRESS_INTERVAL_S = 0.5


class JobContext[Task: AnyTask]:
    """A job's spec, and its access to the service's storage."""

    def __init__(self, spec: JobSpec[Task], database: Database) -> None:
        self.spec = spec
        self.database = database
        self.registry = Registry(database, spec.settings.home)
        self.jobs = JobStore(database, spec.settings.job_silence_s)
        self._last_progress_at = 0.0

    def report_progress(self, stage: str, done: int, total: int) -> None:
        """Store that `done` of `total` items of `stage` are complete. Writes are throttled."""
        if done == total or time.monotonic() > self._last_progress_at + _PROGRESS_INTERVAL_S:
            self.jobs.update_progress(self.spec.job_id, stage, done, total)
            self._last_progress_at = time.monotonic()


def run_job_process[Task: AnyTask](
    spec_type: type[JobSpec[Task]], handler: Callable[[JobContext[Task]], None]
) -> None:
    """Read a spec from standard input and run `handler`. An exception fails the job."""
    spec = initialize_subprocess(spec_type)
    try:
        job = JobContext(spec, Database.open(spec.settings, create=False))
    except Exception as error:
        report_failure(error, spec, job=spec.job_id)
        raise SystemExit(1) from None  # The scheduler then marks the job interrupted.
    try:
        handler(job)
    except Exception as error:
        job.jobs.fail_job(spec.job_id, report_failure(error, spec, job=spec.job_id))
