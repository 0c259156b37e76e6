"""The worker's side of a job: store the upload, wait in the queue, and supervise the subprocess."""

import asyncio
import contextlib
import contextvars
import os
import socket
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

from demur_calibration.attempt_log import Attempt
from demur_calibration.fingerprints import Fingerprints, decode_fingerprints
from demur_calibration.options import CalibrationOptions
from demur_calibration.tables.column_mapping import STANDARD_MAPPING, ColumnMapping
from demur_core.errors import BadInput, DemurError, QueueFullError, StorageUnavailableError
from demur_service.files.temporary import create_locked_directory
from demur_service.files.uploads import Upload, save_upload
from demur_service.jobs.launcher import launch_subprocess
from demur_service.jobs.specs import (
    AnyTask,
    CalibrationTask,
    ExplorationFailure,
    ExplorationSpec,
    JobSpec,
    SiteSampleTask,
    SlideTask,
)
from demur_service.limits import MAX_WAITING_JOBS
from demur_service.settings import Settings
from demur_service.storage.jobs import JobInterruptedError, JobStore

_HEARTBEAT_INTERVAL_S = 0.5
_EXPLORATION_TIMEOUT_S = 50  # Proxies commonly time out after 60 s.
# By name, so that a worker does not import these modules' large dependencies.
_MODULE_BY_TASK_TYPE: dict[type[AnyTask], str] = {
    CalibrationTask: "demur_service.jobs.calibration",
    SlideTask: "demur_service.jobs.slide",
    SiteSampleTask: "demur_service.jobs.site_sample",
}
_EXPLORATION_MODULE = "demur_service.jobs.exploration"


@dataclass(frozen=True)
class ExplorationResult:
    """The response of an exploration, and what must be in the attempt log before it is sent."""

    response_json: bytes
    attempts: list[Attempt]
    fingerprints: Fingerprints | None


class JobScheduler:
    """Runs the jobs and explorations that are submitted to one worker."""

    def __init__(self, settings: Settings, jobs: JobStore) -> None:
        self._settings = settings
        self._jobs = jobs
        self._job_tasks: set[asyncio.Task[None]] = set()
        self._upload_counts: Counter[str] = Counter()
        self._exploration_lock = asyncio.Lock()
        self._replica_id = f"{socket.gethostname()}:{os.getppid()}"

    @contextlib.asynccontextmanager
    async def admit_upload(self, job_id: str, actor: str, task: AnyTask) -> AsyncIterator[None]:
        """Enter before reading the body, so that a rejection costs neither memory nor disk.

        Raises:
            QueueFullError: `actor` has too many unfinished jobs, or uploads to this worker.
        """
        if self._upload_counts[actor] >= MAX_WAITING_JOBS:
            raise QueueFullError("uploads of this key")
        self._upload_counts[actor] += 1
        try:
            await asyncio.to_thread(self._jobs.check_capacity, self._get_queue(task), job_id, actor)
            yield
        finally:
            self._upload_counts[actor] -= 1

    async def submit_job(self, job_id: str, actor: str, task: AnyTask, upload: Upload) -> None:
        """Store `upload` and queue its job. Raises as `save_upload` and `JobStore.add_job` do."""
        settings, queue, cleanup = self._settings, self._get_queue(task), contextlib.ExitStack()
        try:
            directory = cleanup.enter_context(
                create_locked_directory(settings.upload_directory, owner=actor)
            )
            spec = JobSpec[AnyTask](
                job_id=job_id, actor=actor, settings=settings, task=task, directory=directory
            )
            is_new = await asyncio.to_thread(
                self._jobs.add_job,
                job_id,
                kind=task.kind,
                actor=actor,
                queue=queue,
                task=task.model_dump(mode="json", exclude_unset=True),
                upload_sha256=await save_upload(upload, spec.upload_path),
            )
            if is_new:
                # An empty context, so that the job's log records lack this request's id.
                job_task = asyncio.create_task(
                    self._run_job(spec, queue, cleanup.pop_all()), context=contextvars.Context()
                )
                self._job_tasks.add(job_task)
                job_task.add_done_callback(self._job_tasks.discard)
        finally:
            await asyncio.to_thread(cleanup.close)

    async def run_exploration(
        self,
        actor: str,
        upload: Upload,
        options: CalibrationOptions,
        labels: tuple[str, str] | None,
        columns: ColumnMapping = STANDARD_MAPPING,
    ) -> ExplorationResult:
        """Explore the score table `upload` in a subprocess, and wait for the result.

        Args:
            actor: The id of the submitting key.
            upload: The score table.
            options: The targets, and how to group the rows.
            labels: The served model's class labels, if there is one.
            columns: The table's own names of the score columns.

        Raises:
            QueueFullError: This worker is already running an exploration.
            BadInput: The table or `options` cannot be used, or the exploration timed out.
            DemurError: The subprocess failed for another reason.
        """
        if self._exploration_lock.locked():
            raise QueueFullError("explorations")
        async with self._exploration_lock:
            with create_locked_directory(self._settings.upload_directory, actor) as directory:
                spec = ExplorationSpec(
                    settings=self._settings,
                    directory=directory,
                    options=options,
                    labels=labels,
                    columns=columns,
                )
                await save_upload(upload, spec.upload_path)
                exit_code = await _wait_for_exploration(spec)
                return await asyncio.to_thread(_read_exploration_result, spec, exit_code)

    async def stop(self) -> None:
        """Kill this worker's job subprocesses, and mark its unfinished jobs interrupted."""
        for job_task in self._job_tasks:
            job_task.cancel()
        await asyncio.gather(*self._job_tasks, return_exceptions=True)

    def _get_queue(self, task: AnyTask) -> str:
        # Calibrations share the attempt log, so they have one queue across all replicas.
        return self._replica_id if isinstance(task, SlideTask) else CalibrationTask.kind

    async def _run_job(
        self, spec: JobSpec[AnyTask], queue: str, cleanup: contextlib.ExitStack
    ) -> None:
        try:
            with contextlib.suppress(JobInterruptedError):
                while not await self._send_heartbeat(spec.job_id, queue):
                    await asyncio.sleep(_HEARTBEAT_INTERVAL_S)
                module_name = _MODULE_BY_TASK_TYPE[type(spec.task)]
                async with launch_subprocess(module_name, spec) as process:
                    while process.returncode is None:
                        await asyncio.sleep(_HEARTBEAT_INTERVAL_S)
                        await self._send_heartbeat(spec.job_id, queue)
        finally:
            await asyncio.to_thread(cleanup.close)
            with contextlib.suppress(StorageUnavailableError):  # The heartbeat timeout fails it.
                await asyncio.to_thread(self._jobs.fail_job, spec.job_id, JobInterruptedError())

    async def _send_heartbeat(self, job_id: str, queue: str) -> bool:
        """Return whether the job may run. Raises JobInterruptedError once it has ended."""
        try:
            return await asyncio.to_thread(self._jobs.heartbeat_and_try_start, job_id, queue)
        except StorageUnavailableError:
            return False


async def _wait_for_exploration(spec: ExplorationSpec) -> int:
    """Run the subprocess, and return its exit code."""
    async with launch_subprocess(_EXPLORATION_MODULE, spec) as process:
        try:
            return await asyncio.wait_for(process.wait(), _EXPLORATION_TIMEOUT_S)
        except TimeoutError:
            raise BadInput(
                f"The exploration took over {_EXPLORATION_TIMEOUT_S} s. "
                "Use `demur plan` on a pilot of your own.",
                code="too_slow",
            ) from None


def _read_exploration_result(spec: ExplorationSpec, exit_code: int) -> ExplorationResult:
    if exit_code:
        raise RuntimeError(f"the exploration subprocess exited with code {exit_code}")
    if spec.failure_path.exists():
        failure = ExplorationFailure.model_validate_json(spec.failure_path.read_bytes())
        if failure.code == StorageUnavailableError.code:
            raise StorageUnavailableError(failure.message)
        error_type = BadInput if failure.is_input_error else DemurError
        raise error_type(failure.message, code=failure.code)
    attempt_lines = spec.attempts_path.read_bytes().splitlines()
    has_fingerprints = spec.fingerprints_path.exists()
    return ExplorationResult(
        spec.result_path.read_bytes(),
        [Attempt.model_validate_json(line) for line in attempt_lines],
        decode_fingerprints(spec.fingerprints_path.read_bytes()) if has_fingerprints else None,
    )
