"""Health checks and metrics. They are public, hold no patient data and bypass the queues."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from demur_service.api.dependencies import RequestedDeployment, RuntimeDependency
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import PUBLIC, declare_route

router = APIRouter(tags=["probes"], responses=describe_error_responses(422))


class Health(BaseModel):
    status: Literal["alive"] = "alive"


class Readiness(BaseModel):
    status: Literal["ready"] = "ready"
    deployment: str
    device: str = Field(examples=["cpu"])
    model: str
    certificate: str
    demonstration: bool
    suspended_policies: list[str] = Field(
        description="Policies of the served certificate that abstain on every image."
    )
    not_ready_deployments: list[str] = Field(description="Other deployments that cannot answer.")


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
@declare_route(roles=PUBLIC)
async def check_liveness() -> Health:
    """Return 200 while the process runs."""
    return Health()


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", responses=describe_error_responses(404, 503))
@declare_route(roles=PUBLIC)
async def check_readiness(runtime: RuntimeDependency, name: RequestedDeployment) -> Readiness:
    """Return 200 if a prediction can be made and recorded, else 503 with the cause.

    Without `deployment`, any one that is ready suffices, and `default` is preferred.
    """
    deployment = runtime.check_ready(name)
    return Readiness(
        deployment=deployment.name,
        device=deployment.scorer.device,
        model=deployment.scorer.model.fingerprint,
        certificate=deployment.certificate.id,
        demonstration=deployment.certificate.demonstration,
        suspended_policies=sorted(deployment.suspended_policies),
        not_ready_deployments=runtime.deployment_manager.not_ready_names,
    )


@router.get("/metrics", response_class=PlainTextResponse)
@declare_route(roles=PUBLIC)
async def get_metrics(runtime: RuntimeDependency) -> Response:
    """Return the Prometheus metrics, aggregated over this replica's workers."""
    text = await asyncio.to_thread(runtime.metrics.render_exposition)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
