"""Admin routes that list, register and activate certificates."""

import asyncio
from datetime import datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from demur_calibration.certificate import MAX_CERTIFICATE_BYTES, Certificate
from demur_calibration.decision import Guarantee, get_certified_model
from demur_calibration.metrics import METRICS
from demur_calibration.reporting.text import METRIC_TITLES, describe_metric
from demur_core.errors import ConflictError
from demur_service.api.dependencies import (
    CallerDependency,
    DeploymentFilter,
    DeploymentName,
    IdParameter,
    RequestedDeployment,
    RuntimeDependency,
)
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.api.routes.guarantees import get_certificate_with_model_labels
from demur_service.inference.deployment_manager import check_servable
from demur_service.jobs.certificate_report import load_report
from demur_service.runtime import Runtime
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.schemas.registry import Activation
from demur_service.storage.monitor_runs import get_suspended_policies

router = APIRouter(tags=["certificates"])

_CERTIFICATE_BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Certificate"}}},
}


class CertificateSummary(BaseModel):
    id: str
    created_at: datetime
    active: bool = Field(description="Whether the requested deployment serves it.")
    deployments: list[str] = Field(description="All deployments that serve it.")
    model: str | None
    guarantees: list[Guarantee]


class CertificateList(BaseModel):
    certificates: list[CertificateSummary]


class ActivationList(BaseModel):
    activations: list[Activation]


class TargetDescription(BaseModel):
    metric: str
    title: str
    sign: Literal["<=", ">="]
    meaning: str


class TargetList(BaseModel):
    targets: list[TargetDescription]


@router.get("/v1/admin/targets", responses=describe_error_responses(404))
def list_targets(runtime: RuntimeDependency, deployment: DeploymentName) -> TargetList:
    """List the metrics that a calibration can bound, described with the deployment's labels."""
    labels = runtime.registry.get_labels(runtime.registry.deployments.get_current(deployment).model)
    targets = [
        TargetDescription(
            metric=name,
            title=METRIC_TITLES[name],
            sign=">=" if metric.higher_is_better else "<=",
            meaning=describe_metric(metric, labels),
        )
        for name, metric in METRICS.items()
    ]
    return TargetList(targets=targets)


@router.get("/v1/admin/certificates", responses=describe_error_responses(404))
def list_certificates(runtime: RuntimeDependency, deployment: DeploymentFilter) -> CertificateList:
    """List all registered certificates, newest first, with their statuses in `deployment`."""
    current = runtime.registry.deployments.list_current()
    summaries = []
    for stored in runtime.registry.list_certificates():
        certificate = stored.certificate
        serving = [each.deployment for each in current if each.certificate == certificate.id]
        summary = CertificateSummary(
            id=certificate.id,
            created_at=stored.created_at,
            active=(deployment or DEFAULT_DEPLOYMENT) in serving,
            deployments=serving,
            model=certificate.model,
            guarantees=_list_guarantees(runtime, deployment, certificate),
        )
        summaries.append(summary)
    return CertificateList(certificates=summaries)


@router.post(
    "/v1/admin/certificates",
    status_code=201,
    response_model=Certificate,
    openapi_extra={"requestBody": _CERTIFICATE_BODY},
)
@declare_route(max_body_bytes=MAX_CERTIFICATE_BYTES)
async def register_certificate(
    request: Request, runtime: RuntimeDependency, caller: CallerDependency
) -> Response:
    """Register a certificate that `demur calibrate` wrote. It is not served until activated."""
    certificate = await asyncio.to_thread(Certificate.parse, await request.body())
    await asyncio.to_thread(runtime.registry.add_certificate, certificate, caller.id)
    return Response(certificate.to_json(), 201, media_type="application/json")


@router.get(
    "/v1/admin/certificates/{id}",
    response_model=Certificate,
    responses=describe_error_responses(404),
)
def get_certificate(id: IdParameter, runtime: RuntimeDependency) -> Response:
    """Return the certificate's file, for `demur verify`."""
    return Response(runtime.registry.get_certificate(id).to_json(), media_type="application/json")


@router.get(
    "/v1/admin/certificates/{id}/report",
    response_class=HTMLResponse,
    responses=describe_error_responses(404),
)
def get_report(
    id: IdParameter, runtime: RuntimeDependency, deployment: DeploymentFilter
) -> Response:
    """Return the HTML report. It has charts if its calibration job had `charts=true`."""
    certificate = get_certificate_with_model_labels(runtime, id)
    deployment = deployment or runtime.registry.deployments.find_deployments(id)[0]
    return HTMLResponse(load_report(runtime.database, runtime.blob_store, deployment, certificate))


@router.post("/v1/admin/certificates/{id}/activate", responses=describe_error_responses(404, 409))
async def activate_certificate(
    id: IdParameter,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: RequestedDeployment,
) -> Activation:
    """Serve this certificate with its model. To roll back, activate an earlier one.

    A `deployment` that does not exist is created.
    """
    model = await asyncio.to_thread(_check_certificate, runtime, id)
    activation = await asyncio.to_thread(
        runtime.registry.deployments.activate,
        model,
        id,
        caller.id,
        deployment or DEFAULT_DEPLOYMENT,
    )
    await runtime.deployment_manager.wait_for_propagation()
    return activation


@router.get("/v1/admin/activations", responses=describe_error_responses(404))
def list_activations(runtime: RuntimeDependency, deployment: DeploymentName) -> ActivationList:
    """List a deployment's activations, newest first."""
    return ActivationList(activations=runtime.registry.deployments.list_activations(deployment))


def _list_guarantees(
    runtime: Runtime, deployment: str | None, certificate: Certificate
) -> list[Guarantee]:
    deployment = deployment or runtime.registry.deployments.find_deployments(certificate.id)[0]
    with runtime.database.read() as connection:
        suspended = get_suspended_policies(connection, deployment, certificate.id)
    return [
        Guarantee.from_certificate(certificate, name, name in suspended)
        for name in certificate.policies
    ]


def _check_certificate(runtime: Runtime, certificate_id: str) -> str:
    """Return the fingerprint of its model, which must pass its reference check on this machine."""
    certificate = runtime.registry.get_certificate(certificate_id)
    if certificate.model not in {model.fingerprint for model in runtime.registry.list_models()}:
        detail = "A certificate is served only with the model whose fingerprint it carries, and "
        cause = "that model is not registered." if certificate.model else "this one carries none."
        raise ConflictError(detail + cause, code="wrong_model")
    scorer = runtime.deployment_manager.get_scorer(get_certified_model(certificate))
    check_servable(scorer.model, certificate, runtime.settings)
    scorer.with_ood_check(certificate.ood_check)  # Raises if the engine does not reproduce it.
    return scorer.model.fingerprint
