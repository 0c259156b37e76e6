"""Admin routes that list and retire deployments. Activating a certificate creates one."""

import asyncio
from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Path

from demur_core.errors import NotFoundError, UnavailableError
from demur_service.api.dependencies import CallerDependency, RuntimeDependency
from demur_service.api.responses import describe_error_responses
from demur_service.runtime import Runtime
from demur_service.schemas.deployments import (
    DEPLOYMENT_NAME_PATTERN,
    DeploymentList,
    DeploymentSummary,
)
from demur_service.schemas.registry import Activation
from demur_service.storage.api_keys import load_keys_by_secret_hash
from demur_service.storage.drift_states import list_drifted_key_ids

router = APIRouter(tags=["deployments"])


@router.get("/v1/admin/deployments")
def list_deployments(runtime: RuntimeDependency) -> DeploymentList:
    """List the deployments that are not retired: `default`, then the others by name."""
    keys = load_keys_by_secret_hash(runtime.database).values()
    key_counts = Counter(key.deployment for key in keys if key.status == "active")
    summaries = [
        _build_summary(runtime, activation, key_counts[activation.deployment])
        for activation in runtime.registry.deployments.list_current()
    ]
    return DeploymentList(deployments=summaries)


@router.delete("/v1/admin/deployments/{name}", responses=describe_error_responses(404, 409))
async def retire_deployment(
    name: Annotated[str, Path(pattern=DEPLOYMENT_NAME_PATTERN)],
    runtime: RuntimeDependency,
    caller: CallerDependency,
) -> Activation:
    """Stop serving a deployment. Its records stay, and activating a certificate restores it."""
    activation = await asyncio.to_thread(runtime.registry.deployments.retire, name, caller.id)
    await runtime.deployment_manager.wait_for_propagation()
    return activation


def _build_summary(runtime: Runtime, activation: Activation, key_count: int) -> DeploymentSummary:
    deployment, not_ready_cause = None, None
    try:
        deployment = runtime.deployment_manager.get_deployment(activation.deployment)
    except UnavailableError as error:
        not_ready_cause = str(error)
    except NotFoundError:
        not_ready_cause = "Not ready: it is being loaded."
    with runtime.database.read() as connection:
        certificate_id = activation.certificate or ""
        drifted_key_ids = list_drifted_key_ids(connection, activation.deployment, certificate_id)
    return DeploymentSummary(
        name=activation.deployment,
        model=activation.model,
        certificate=activation.certificate,
        population=deployment.certificate.population if deployment else None,
        activated_at=activation.at,
        ready=deployment is not None,
        not_ready_cause=not_ready_cause,
        suspended_policies=sorted(deployment.suspended_policies if deployment else ()),
        drifted_keys=len(drifted_key_ids),
        bound_keys=key_count,
    )
