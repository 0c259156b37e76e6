"""Routes for whole-slide jobs and their result files."""

import asyncio
import json
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from demur_core.errors import ConflictError, DemurError
from demur_core.extras import require_extra
from demur_service.api.dependencies import (
    DEPLOYMENT_PARAMETER,
    IDEMPOTENCY_PARAMETER,
    CallerDependency,
    DeploymentFilter,
    IdParameter,
    RuntimeDependency,
    derive_job_id,
    get_deployment,
)
from demur_service.api.forms import BINARY_SCHEMA, FormFields, get_spooled_path, is_form, read_form
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.jobs.specs import SlideTask
from demur_service.limits import MAX_TEXT_CHARACTERS, MAX_UPLOAD_BYTES
from demur_service.runtime import Runtime
from demur_service.schemas.api_keys import ApiKey
from demur_service.schemas.jobs import SLIDE_FILES, SlideJob
from demur_service.storage.blob_store import make_unknown_file_error
from demur_service.storage.jobs import JobRecord
from demur_service.storage.monitor_runs import get_suspended_policies

SLIDES_PATH = "/v1/slides"

_FORM_SCHEMA = {"type": "object", "required": ["file"], "properties": {"file": BINARY_SCHEMA}}
_BODY_CONTENT = {
    "application/octet-stream": {"schema": BINARY_SCHEMA},
    "multipart/form-data": {"schema": _FORM_SCHEMA},
}
_OPENAPI_EXTRA = {
    "parameters": [DEPLOYMENT_PARAMETER, IDEMPOTENCY_PARAMETER],
    "requestBody": {"required": True, "content": _BODY_CONTENT},
}
_TextQuery = Annotated[str | None, Query(max_length=MAX_TEXT_CHARACTERS)]
_SpacingQuery = Annotated[
    float | None, Query(gt=1e-3, lt=1e3, description="µm/px; overrides the file's metadata.")
]

router = APIRouter(tags=["slides"])


class SlideJobList(BaseModel):
    slides: list[SlideJob]


@router.post(
    SLIDES_PATH,
    status_code=202,
    responses=describe_error_responses(404, 409, 501, 507),
    openapi_extra=_OPENAPI_EXTRA,
)
@declare_route(roles={"client"}, body="upload", max_body_bytes=MAX_UPLOAD_BYTES)
async def start_slide(
    request: Request,
    response: Response,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    policy: _TextQuery = None,
    spacing: _SpacingQuery = None,
    reference: _TextQuery = None,
) -> SlideJob:
    """Queue a slide: its file, or a zip of its DICOM series. It uses the active certificate."""
    require_extra("slides")
    deployment = get_deployment(request)
    policy = deployment.resolve_policy_name(policy)
    if policy in deployment.suspended_policies:
        raise _make_suspended_error()
    task = SlideTask(
        deployment=deployment.name,
        certificate=deployment.certificate.id,
        policy=policy,
        spacing_um_px=spacing,
        reference=reference or None,
    )
    job_id = derive_job_id(request, caller, task.kind)
    async with runtime.job_scheduler.admit_upload(job_id, caller.id, task):
        if is_form(request):
            async with read_form(request, max_files=1, fields=FormFields(single=["file"])) as form:
                path = get_spooled_path(form, "file")
                await runtime.job_scheduler.submit_job(job_id, caller.id, task, path)
        else:
            await runtime.job_scheduler.submit_job(job_id, caller.id, task, request.stream())
    response.headers["Location"] = f"{SLIDES_PATH}/{job_id}"
    return await asyncio.to_thread(get_slide, job_id, runtime, caller)


@router.get(SLIDES_PATH, responses=describe_error_responses(404))
@declare_route(roles={"client"})
def list_slides(
    runtime: RuntimeDependency, caller: CallerDependency, deployment: DeploymentFilter
) -> SlideJobList:
    """The latest 200 jobs, newest first, of one deployment or all. A client sees only its own."""
    # A bound key keeps the jobs that it sent before it was bound.
    deployment = None if caller.deployment else deployment
    records = runtime.jobs.list_jobs(SlideTask.kind, _get_actor_filter(caller), deployment)
    return SlideJobList(slides=_build_responses(runtime, records))


@router.get(SLIDES_PATH + "/{id}", responses=describe_error_responses(404))
@declare_route(roles={"client"})
def get_slide(id: IdParameter, runtime: RuntimeDependency, caller: CallerDependency) -> SlideJob:
    """A job's status and progress, and finally its summary and files, or its error."""
    record = runtime.jobs.get_job(SlideTask.kind, id, _get_actor_filter(caller))
    return _build_responses(runtime, [record])[0]


@router.get(
    SLIDES_PATH + "/{id}/files/{name}",
    response_class=Response,
    responses={
        200: {"content": {media_type: {} for media_type in SLIDE_FILES.values()}},
        **describe_error_responses(404, 409),
    },
)
@declare_route(roles={"client"})
def get_slide_file(
    id: IdParameter, name: IdParameter, runtime: RuntimeDependency, caller: CallerDependency
) -> Response:
    """Download one of a job's `files`."""
    job = get_slide(id, runtime, caller)
    if job.suspended:
        raise _make_suspended_error()
    if name not in job.files:
        raise make_unknown_file_error()
    headers = {"Content-Disposition": f'attachment; filename="slide-{job.id}-{name}"'}
    return StreamingResponse(
        runtime.blob_store.iter_chunks(id, name), 200, headers, SLIDE_FILES[name]
    )


@router.post(SLIDES_PATH + "/{id}/cancel", responses=describe_error_responses(404))
@declare_route(roles={"client"})
def cancel_slide(id: IdParameter, runtime: RuntimeDependency, caller: CallerDependency) -> SlideJob:
    """Stop a job that is queued or running. One that has ended keeps its status and files."""
    get_slide(id, runtime, caller)
    runtime.jobs.cancel_slide(id, caller.id)
    return get_slide(id, runtime, caller)


@router.delete(SLIDES_PATH + "/{id}", status_code=204, responses=describe_error_responses(404))
@declare_route(roles={"client"})
def delete_slide(id: IdParameter, runtime: RuntimeDependency, caller: CallerDependency) -> None:
    """Cancel a job, or delete its files. Its summary and its audit records stay."""
    get_slide(id, runtime, caller)
    runtime.jobs.delete_slide(id, caller.id)
    runtime.blob_store.delete_namespace(id)


def _get_actor_filter(caller: ApiKey) -> str | None:
    return None if caller.role == "admin" else caller.id


def _build_responses(runtime: Runtime, records: list[JobRecord]) -> list[SlideJob]:
    tasks = [SlideTask.model_validate_json(record.task_json) for record in records]
    succeeded_ids = [record.state.id for record in records if record.state.status == "succeeded"]
    expiry_times = runtime.blob_store.get_expiry_times(succeeded_ids)
    with runtime.database.read() as connection:
        suspended_policies = {
            pair: get_suspended_policies(connection, *pair)
            for pair in {(task.deployment, task.certificate) for task in tasks}
        }

    def build_response(record: JobRecord, task: SlideTask) -> SlideJob:
        is_suspended = task.policy in suspended_policies[task.deployment, task.certificate]
        summary_json = None if is_suspended else record.summary_json
        expires_at = expiry_times.get(record.state.id)
        return SlideJob(
            **dict(record.state),
            reference=task.reference,
            deployment=task.deployment,
            certificate=task.certificate,
            policy=task.policy,
            suspended=is_suspended,
            summary=json.loads(summary_json) if summary_json else None,
            files=list(SLIDE_FILES) if expires_at and not is_suspended else [],
            expires_at=datetime.fromisoformat(expires_at) if expires_at else None,
        )

    return list(map(build_response, records, tasks, strict=True))


def _make_suspended_error() -> DemurError:
    detail = "This policy's guarantee is suspended, so no tile is answered under it."
    return ConflictError(detail, code="guarantee_suspended")
