"""Selection of the model and certificate that the default deployment serves at start-up."""

from dataclasses import dataclass

from demur_calibration.certificate import Certificate
from demur_calibration.decision import get_certified_model
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE, Model
from demur_service.inference.deployment_manager import check_servable
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.schemas.registry import Activation
from demur_service.settings import Settings
from demur_service.storage.model_registry import Registry

STARTUP_ACTOR = "start-up"


@dataclass(frozen=True)
class StartupDeployment:
    """The model and certificate to serve.

    Attributes:
        is_active: Whether they are already the registry's latest activation.
        overrides_options: Whether an admin's later activation replaces what the options name.
        name: The deployment's name.
    """

    model: Model
    certificate: Certificate | None
    is_active: bool
    overrides_options: bool = False
    name: str = DEFAULT_DEPLOYMENT


def resolve_startup_deployment(settings: Settings, registry: Registry) -> StartupDeployment:
    """Return the deployment that `settings` name, unless an admin has since activated another.

    A replica that restarts with its old options must not reactivate a withdrawn certificate.

    Raises:
        BadInput: The model or certificate is invalid, or they may not be served together.
    """
    activations = registry.deployments.list_activations()
    if activations and not (settings.model or settings.certificate):
        deployment = _load_stored_deployment(activations[0], registry)
    else:
        deployment = _load_configured_deployment(settings, registry)
        configured_ids = (
            deployment.model.fingerprint,
            deployment.certificate and deployment.certificate.id,
        )
        last_startup = next(
            (activation for activation in activations if activation.actor == STARTUP_ACTOR), None
        )
        if activations and _get_ids(activations[0]) == configured_ids:
            deployment = StartupDeployment(deployment.model, deployment.certificate, is_active=True)
        elif last_startup and _get_ids(last_startup) == configured_ids:
            deployment = _load_stored_deployment(activations[0], registry, overrides_options=True)
        elif (
            activations
            and not settings.certificate
            and _has_certificate_for_model(activations[0], deployment.model)
        ):
            deployment = _load_stored_deployment(activations[0], registry)
    if deployment.certificate:
        check_servable(deployment.model, deployment.certificate, settings)
    return deployment


def resolve_stored_deployment(
    activation: Activation, settings: Settings, registry: Registry
) -> StartupDeployment:
    """Return what `activation` serves. Raises as `resolve_startup_deployment` does."""
    deployment = _load_stored_deployment(activation, registry)
    if deployment.certificate:
        check_servable(deployment.model, deployment.certificate, settings)
    return deployment


def activate_startup_deployment(deployment: StartupDeployment, registry: Registry) -> None:
    """Register and activate `deployment`, unless it is already active."""
    if deployment.is_active:
        return
    registry.add_model(deployment.model, STARTUP_ACTOR)
    if deployment.certificate:
        registry.add_certificate(deployment.certificate, STARTUP_ACTOR)
    certificate_id = deployment.certificate.id if deployment.certificate else None
    registry.deployments.activate(deployment.model.fingerprint, certificate_id, STARTUP_ACTOR)


def _load_configured_deployment(settings: Settings, registry: Registry) -> StartupDeployment:
    directory = settings.model or BUNDLED_MODEL_DIRECTORY
    certificate_path = settings.certificate or directory / CERTIFICATE_FILE
    certificate = Certificate.load(certificate_path) if certificate_path.exists() else None
    if certificate and not settings.model:
        fingerprint = get_certified_model(certificate)
        if any(model.fingerprint == fingerprint for model in registry.list_models()):
            return StartupDeployment(registry.load_model(fingerprint), certificate, is_active=False)
    return StartupDeployment(Model.load(directory), certificate, is_active=False)


def _load_stored_deployment(
    activation: Activation, registry: Registry, overrides_options: bool = False
) -> StartupDeployment:
    certificate = (
        registry.get_certificate(activation.certificate) if activation.certificate else None
    )
    return StartupDeployment(
        registry.load_model(activation.model),
        certificate,
        True,
        overrides_options,
        activation.deployment,
    )


def _get_ids(activation: Activation) -> tuple[str, str | None]:
    return activation.model, activation.certificate


def _has_certificate_for_model(activation: Activation, model: Model) -> bool:
    return activation.model == model.fingerprint and activation.certificate is not None
