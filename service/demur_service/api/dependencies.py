"""FastAPI dependencies and accessors for the request state that the middleware stores."""

from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request

from demur_core.errors import BadInput
from demur_core.ids import generate_id
from demur_service.inference.deployment_manager import Deployment
from demur_service.inference.prediction_service import hash_idempotency_key
from demur_service.limits import MAX_TEXT_CHARACTERS
from demur_service.runtime import Runtime
from demur_service.schemas.api_keys import ApiKey
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT, DEPLOYMENT_NAME_PATTERN

IDEMPOTENCY_PARAMETER: dict[str, Any] = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A retry with the same key gets the first result, and is not recorded again.",
    "schema": {"type": "string", "maxLength": MAX_TEXT_CHARACTERS},
}
DEPLOYMENT_PARAMETER: dict[str, Any] = {
    "name": "deployment",
    "in": "query",
    "description": "A deployment's name. A key that is bound to one needs no parameter.",
    "schema": {"type": "string", "pattern": DEPLOYMENT_NAME_PATTERN},
}
_DeploymentQuery = Annotated[
    str | None,
    Query(description=DEPLOYMENT_PARAMETER["description"], pattern=DEPLOYMENT_NAME_PATTERN),
]


async def get_runtime(request: Request) -> Runtime:
    """Return the worker's components. Async, so that FastAPI uses no thread for it."""
    runtime: Runtime = request.scope["state"]["runtime"]
    return runtime


async def get_caller(request: Request) -> ApiKey:
    """Return the authenticated key. The route must not be public."""
    key: ApiKey = request.scope["state"]["key"]
    return key


async def get_requested_deployment(
    request: Request,
    deployment: _DeploymentQuery = None,
) -> str | None:
    """Return the name in the query, or else the key's binding, or else None."""
    name: str | None = request.scope["state"].get("deployment")
    return name


def get_deployment_name(request: Request) -> str:
    """Return the name in the query, or else the key's binding, or else `default`."""
    return request.scope["state"].get("deployment") or DEFAULT_DEPLOYMENT


def get_deployment(request: Request) -> Deployment:
    """Return the deployment of `get_deployment_name`. Raises as `DeploymentManager` does."""
    runtime: Runtime = request.scope["state"]["runtime"]
    return runtime.deployment_manager.get_deployment(get_deployment_name(request))


def _get_deployment_filter(runtime: RuntimeDependency, name: RequestedDeployment) -> str | None:
    if name:
        runtime.registry.deployments.check_known(name)
    return name


async def _get_known_deployment_name(name: DeploymentFilter) -> str:
    return name or DEFAULT_DEPLOYMENT


def get_header(request: Request, name: bytes) -> str:
    """Return the value of the header with the lower-case `name`, or an empty string."""
    value: bytes = request.scope["state"]["headers"].get(name, b"")
    return value.decode("latin-1")


def get_idempotency_key(request: Request) -> str | None:
    """Return the request's Idempotency-Key, if any. Raises BadInput if it is too long."""
    return validate_short_text(get_header(request, b"idempotency-key"), "Idempotency-Key")


def derive_job_id(request: Request, caller: ApiKey, kind: str) -> str:
    """Return a new id, or with an Idempotency-Key the same id for each retry of a `kind`."""
    idempotency_key = get_idempotency_key(request)
    if not idempotency_key:
        return generate_id()
    return hash_idempotency_key(caller.id, idempotency_key, get_deployment_name(request), kind)


def validate_short_text(text: object, name: str) -> str | None:
    """Return `text`, or None if it is None or empty.

    Raises:
        BadInput: It is not a string, or is too long. The message calls it `name`.
    """
    if text is not None and not (isinstance(text, str) and len(text) <= MAX_TEXT_CHARACTERS):
        detail = f"`{name}` must be text of at most {MAX_TEXT_CHARACTERS} characters."
        raise BadInput(detail)
    return text or None


RuntimeDependency = Annotated[Runtime, Depends(get_runtime)]
CallerDependency = Annotated[ApiKey, Depends(get_caller)]
RequestedDeployment = Annotated[str | None, Depends(get_requested_deployment)]
"""Declares the query parameter. The name is valid, but may be that of no deployment."""
DeploymentFilter = Annotated[str | None, Depends(_get_deployment_filter)]
"""Like RequestedDeployment, but 404 unless that deployment exists or is retired."""
DeploymentName = Annotated[str, Depends(_get_known_deployment_name)]
"""Like DeploymentFilter, with `default` in place of None."""
IdParameter = Annotated[str, Path(pattern=r"^[ -~]{1,256}$")]
