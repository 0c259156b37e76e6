"""The route that describes a certificate's guarantees as text."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from demur_calibration.certificate import Certificate
from demur_calibration.decision import Guarantee
from demur_calibration.reporting.text import METRIC_TITLES
from demur_calibration.target_text import describe_target
from demur_service.api.dependencies import CallerDependency, DeploymentFilter, RuntimeDependency
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.runtime import Runtime
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.storage import drift_states
from demur_service.storage.drift_states import StreamKey
from demur_service.storage.model_registry import make_unknown_certificate_error
from demur_service.storage.monitor_runs import get_suspended_policies

router = APIRouter(tags=["guarantees"])

_Status = Literal["active", "suspended", "drifted"]


class PolicyDescription(BaseModel):
    status: _Status
    sentences: dict[str, str] = Field(description="By metric. Empty unless it is active.")
    delta: float
    delta_spent: float | None = Field(description="The total δ, after repeated calibration.")
    subgroups: list[str]
    coverage: float = Field(description="The accepted fraction of the calibration data.")


class CertificateDescription(BaseModel):
    deployment: str
    certificate: str
    labels: tuple[str, str]
    kind: str
    unit: str
    population: str
    demonstration: bool
    provisional: str | None = Field(description="The caveat of a certificate for an unseen site.")
    policies: dict[str, PolicyDescription]
    titles: dict[str, str] = Field(description="The clinical name of each metric.")


@router.get("/v1/promise", responses=describe_error_responses(403, 404))
@declare_route(roles={"client"})
def describe_guarantees(
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: DeploymentFilter,
    certificate: Annotated[str | None, Query(pattern=r"^[ -~]{1,256}$")] = None,
) -> CertificateDescription:
    """Describe the guarantees of a certificate as text. Default: the deployment's active one.

    Without `certificate`, the status is that of the caller's responses, which may be `drifted`.
    A bound key sees only the certificates that its deployment has served.
    """
    is_callers_guarantee = certificate is None
    if certificate is None:
        deployment = deployment or DEFAULT_DEPLOYMENT
        certificate = runtime.deployment_manager.get_deployment(deployment).certificate.id
    elif deployment is None:
        deployment = runtime.registry.deployments.find_deployments(certificate)[0]
    elif caller.deployment and not runtime.registry.deployments.has_served(deployment, certificate):
        raise make_unknown_certificate_error()
    selected = get_certificate_with_model_labels(runtime, certificate)
    with runtime.database.read() as connection:
        suspended = get_suspended_policies(connection, deployment, selected.id)
        state = drift_states.find_state(connection, StreamKey(deployment, caller.id, selected.id))
    status: _Status = "drifted" if is_callers_guarantee and state and state.is_drifted else "active"
    return CertificateDescription(
        deployment=deployment,
        certificate=selected.id,
        **selected.model_dump(include={"labels", "kind", "unit", "population", "demonstration"}),
        provisional=selected.provisional_notice,
        policies={
            name: _describe_policy(selected, name, "suspended" if name in suspended else status)
            for name in selected.policies
        },
        titles=METRIC_TITLES,
    )


def get_certificate_with_model_labels(runtime: Runtime, certificate_id: str) -> Certificate:
    """Return a certificate for display, with its model's class labels if that is registered."""
    certificate = runtime.registry.get_certificate(certificate_id)
    for model in runtime.registry.list_models():
        if model.fingerprint == certificate.model:
            return certificate.model_copy(update={"labels": model.labels})
    return certificate


def _describe_policy(certificate: Certificate, name: str, status: _Status) -> PolicyDescription:
    policy = certificate.policies[name]
    targets = policy.targets if status == "active" else ()
    return PolicyDescription(
        status=status,
        sentences={
            target.metric.name: describe_target(target, certificate.labels, policy.unit)
            for target in targets
        },
        delta=policy.delta,
        delta_spent=Guarantee.from_certificate(certificate, name).delta_spent,
        subgroups=list(policy.subgroups),
        coverage=policy.coverage,
    )
