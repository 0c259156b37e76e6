"""Admin routes that lead from a site's own traffic to a certificate for that site."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Literal

from fastapi import APIRouter

from demur_core.constants import MIN_IMAGE_COUNT_TO_WITHHOLD, MIN_UNIT_COUNT_TO_WITHHOLD
from demur_core.errors import BadInput, ConflictError, NotFoundError, QueueFullError
from demur_core.ids import generate_id
from demur_service.api.dependencies import (
    CallerDependency,
    DeploymentFilter,
    IdParameter,
    RequestedDeployment,
    RuntimeDependency,
)
from demur_service.api.responses import describe_error_responses
from demur_service.api.routes.certificates import activate_certificate
from demur_service.api.site_sample_state import build_state
from demur_service.jobs.specs import SiteSampleTask
from demur_service.runtime import Runtime
from demur_service.schemas.api_keys import ApiKey
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.schemas.site_samples import (
    SiteSampleList,
    SiteSampleRequest,
    SiteSampleState,
    SiteSampleStatus,
)
from demur_service.storage import api_keys, site_samples
from demur_service.storage.monitoring_settings import load_settings

_PATH = "/v1/admin/site-samples"
_STEP_ERRORS = describe_error_responses(404, 409)

router = APIRouter(tags=["site samples"])


@router.post(_PATH, status_code=201, responses=describe_error_responses(400, 404, 409))
async def start_site_sample(
    request: SiteSampleRequest,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: DeploymentFilter,
) -> SiteSampleState:
    """Fix the targets and the sample size, and sample the traffic from now on."""
    sample_id = await asyncio.to_thread(_create_sample, runtime, request, caller, deployment)
    await runtime.deployment_manager.wait_for_propagation()
    return await asyncio.to_thread(get_site_sample, sample_id, runtime)


@router.get(_PATH)
def list_site_samples(runtime: RuntimeDependency) -> SiteSampleList:
    """The latest 50 samples, newest first."""
    runtime.monitoring.process_pending_records()
    with runtime.database.read() as connection:
        records = site_samples.list_samples(connection)
    return SiteSampleList(samples=[build_state(runtime, record) for record in records])


@router.get(_PATH + "/{id}", responses=describe_error_responses(404))
def get_site_sample(id: IdParameter, runtime: RuntimeDependency) -> SiteSampleState:
    """A sample's status, and how many units and labels remain."""
    runtime.monitoring.process_pending_records()
    with runtime.database.read() as connection:
        record = site_samples.get_sample(connection, id)
    return build_state(runtime, record)


@router.post(_PATH + "/{id}/score", status_code=202, responses=_STEP_ERRORS)
async def score_site_sample(
    id: IdParameter, runtime: RuntimeDependency, caller: CallerDependency
) -> SiteSampleState:
    """Fit the site's out-of-distribution check, and queue the images that need a label."""
    return await _submit_step(runtime, caller, id, "score", {"sampled"})


@router.post(_PATH + "/{id}/calibrate", status_code=202, responses=_STEP_ERRORS)
async def calibrate_site_sample(
    id: IdParameter, runtime: RuntimeDependency, caller: CallerDependency
) -> SiteSampleState:
    """Certify the sample's targets. Repeating this after a corrected label spends δ again."""
    return await _submit_step(runtime, caller, id, "calibrate", {"labelled", "certified"})


@router.post(_PATH + "/{id}/activate", responses=_STEP_ERRORS)
async def activate_site_sample(
    id: IdParameter,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: RequestedDeployment,
) -> SiteSampleState:
    """Serve the sample's certificate in `deployment`, and bind the sampled key to it.

    A `deployment` that does not exist is created. One that serves other traffic is refused.
    """
    if deployment is None:
        raise BadInput("Give `deployment`: the name under which this site is served.")
    state = await asyncio.to_thread(_get_state_for_step, runtime, id, {"certified"})
    assert state.certificate
    await asyncio.to_thread(_check_target_deployment, runtime, state, deployment)
    await activate_certificate(state.certificate, runtime, caller, deployment)
    database = runtime.database
    if state.key:
        await asyncio.to_thread(api_keys.bind_key, database, state.key, deployment, caller.id)
    await asyncio.to_thread(site_samples.end_sample, database, id, caller.id, deployment)
    await runtime.deployment_manager.wait_for_propagation()
    return await asyncio.to_thread(get_site_sample, id, runtime)


@router.delete(_PATH + "/{id}", responses=describe_error_responses(404))
def cancel_site_sample(
    id: IdParameter, runtime: RuntimeDependency, caller: CallerDependency
) -> SiteSampleState:
    """Stop sampling and labelling. An activated sample stays as it is."""
    site_samples.end_sample(runtime.database, id, caller.id, activated_in=None)
    return get_site_sample(id, runtime)


def _create_sample(
    runtime: Runtime, request: SiteSampleRequest, caller: ApiKey, deployment: str | None
) -> str:
    design = request.build_design()
    min_count = (
        MIN_IMAGE_COUNT_TO_WITHHOLD if request.unit == "image" else MIN_UNIT_COUNT_TO_WITHHOLD
    )
    if request.units < min_count:
        raise BadInput(
            f"`units` must be at least {min_count}, because a fifth of them is withheld to fit "
            "the site's out-of-distribution check.",
            code="sample_too_small",
        )
    bound_deployment = _get_client_key(runtime, request.key).deployment if request.key else None
    if deployment and bound_deployment not in (None, deployment):
        raise BadInput(f"That `key` is bound to the deployment `{bound_deployment}`.")
    activation = runtime.registry.deployments.get_current(
        bound_deployment or deployment or DEFAULT_DEPLOYMENT
    )
    _process_log(runtime)  # A group that began before the sample must be known, to be left out.
    with runtime.database.read() as connection:
        settings = load_settings(connection)
    if not settings.keep_images_s:
        raise ConflictError(
            "A site sample needs the images' pixels. Set `keep_images_s` to at least the time "
            "that sampling and labelling will take.",
            code="images_not_stored",
        )
    return site_samples.create_sample(
        runtime.database,
        caller.id,
        deployment=activation.deployment,
        key_id=request.key,
        model=activation.model,
        design=design,
        rate=request.rate,
        window_s=settings.group_window_s,
    )


def _list_client_keys(runtime: Runtime) -> list[ApiKey]:
    keys = api_keys.load_keys_by_secret_hash(runtime.database).values()
    return [key for key in keys if key.role == "client" and key.status == "active"]


def _get_client_key(runtime: Runtime, key_id: str) -> ApiKey:
    for key in _list_client_keys(runtime):
        if key.id == key_id:
            return key
    raise NotFoundError("`key` is not the id of an active client key.", code="unknown_key")


def _process_log(runtime: Runtime) -> None:
    if not runtime.monitoring.process_pending_records():
        raise QueueFullError("audit records")


def _get_state_for_step(
    runtime: Runtime, sample_id: str, statuses: Collection[SiteSampleStatus]
) -> SiteSampleState:
    """Return a sample's state. Raises ConflictError unless it has one of `statuses`."""
    _process_log(runtime)
    state = get_site_sample(sample_id, runtime)
    if state.status not in statuses:
        expected = " or ".join(f"`{status}`" for status in sorted(statuses))
        detail = f"This step needs the status {expected}, and the sample's is `{state.status}`."
        cause = state.problem or (state.labels if state.status == "labelling" else "")
        raise ConflictError(f"{detail} {cause}".strip(), code="wrong_status")
    return state


async def _submit_step(
    runtime: Runtime,
    caller: ApiKey,
    sample_id: str,
    step: Literal["score", "calibrate"],
    statuses: Collection[SiteSampleStatus],
) -> SiteSampleState:
    async def iter_input() -> AsyncIterator[bytes]:
        yield sample_id.encode()

    state = await asyncio.to_thread(_get_state_for_step, runtime, sample_id, statuses)
    job_id = generate_id()
    task = SiteSampleTask(deployment=state.deployment, sample=sample_id, step=step)
    await runtime.job_scheduler.submit_job(job_id, caller.id, task, iter_input())
    await asyncio.to_thread(site_samples.set_job, runtime.database, sample_id, job_id)
    return await asyncio.to_thread(get_site_sample, sample_id, runtime)


def _check_target_deployment(runtime: Runtime, state: SiteSampleState, deployment: str) -> None:
    """Raise ConflictError if `deployment` serves traffic that the sample does not represent."""
    current = {each.deployment: each for each in runtime.registry.deployments.list_current()}
    if deployment not in current or current[deployment].certificate == state.certificate:
        return
    if state.key is None:
        is_sampled_traffic = deployment == state.deployment
    else:
        key_ids = {key.id for key in _list_client_keys(runtime) if key.deployment == deployment}
        is_sampled_traffic = deployment != DEFAULT_DEPLOYMENT and key_ids == {state.key}
    if not is_sampled_traffic:
        raise ConflictError(
            f"The deployment `{deployment}` serves traffic that was not sampled, which this "
            "certificate does not cover. Give a new name.",
            code="deployment_in_use",
        )
