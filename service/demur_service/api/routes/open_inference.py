"""The Open Inference Protocol v2. The model is named `demur`, and its version is a certificate."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response

from demur_calibration.decision import Decision
from demur_core.errors import BadInput, DemurError, NotFoundError
from demur_service.api.dependencies import (
    DEPLOYMENT_PARAMETER,
    IDEMPOTENCY_PARAMETER,
    IdParameter,
    RequestedDeployment,
    RuntimeDependency,
    get_deployment,
    get_header,
)
from demur_service.api.forms import BINARY_SCHEMA
from demur_service.api.prediction import predict_inputs
from demur_service.api.route_options import PUBLIC, declare_route
from demur_service.concurrency import run_in_codec_thread_if
from demur_service.inference.deployment_manager import Deployment
from demur_service.limits import MAX_BATCH_BYTES
from demur_service.protocols.content_negotiation import JSON
from demur_service.protocols.open_inference.request import (
    HEADER_LENGTH,
    INPUTS,
    is_slow_to_parse,
    parse_request,
)
from demur_service.protocols.open_inference.response import (
    MODEL_NAME,
    OUTPUTS,
    check_outputs,
    encode_response,
)

PREFIX = "/v2"
MODELS_PATH = f"{PREFIX}/models/"
INFER_PATH = f"{MODELS_PATH}{MODEL_NAME}/infer"
LIVE_PATH, READY_PATH = f"{PREFIX}/health/live", f"{PREFIX}/health/ready"

_MODEL_PATH, _VERSION_PATH = MODELS_PATH + "{name}", MODELS_PATH + "{name}/versions/{version}"
_HEADER_LENGTH_NAME = HEADER_LENGTH.lower().encode()
_OCTET_STREAM = "application/octet-stream"
_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "string"}},
}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    statuses: {"description": "An error.", "content": {JSON: {"schema": _ERROR_SCHEMA}}}
    for statuses in ("4XX", "5XX")
}
_BODY_CONTENT = {JSON: {"schema": {"type": "object"}}, _OCTET_STREAM: {"schema": BINARY_SCHEMA}}
_POLICY_PARAMETER = {"name": "policy", "in": "query", "schema": {"type": "string"}}
_MODEL_OPERATION = {"parameters": [DEPLOYMENT_PARAMETER]}
_INFER_OPERATION = {
    "parameters": [IDEMPOTENCY_PARAMETER, _POLICY_PARAMETER, DEPLOYMENT_PARAMETER],
    "requestBody": {"required": True, "content": _BODY_CONTENT},
    "responses": {"200": {"content": _BODY_CONTENT}},
}

health_router = APIRouter(tags=["open inference protocol"], responses=_ERROR_RESPONSES)
router = APIRouter(tags=["open inference protocol"], responses=_ERROR_RESPONSES)


@health_router.get(LIVE_PATH)
@declare_route(roles=PUBLIC)
async def check_server_live() -> dict[str, bool]:
    """Return 200 while the process runs."""
    return {"live": True}


@health_router.get(READY_PATH)
@declare_route(roles=PUBLIC)
async def check_server_ready(
    runtime: RuntimeDependency, deployment: RequestedDeployment
) -> dict[str, bool]:
    """Return 200 if a prediction can be made and recorded."""
    runtime.check_ready(deployment)
    return {"ready": True}


@router.get(PREFIX)
@declare_route(roles={"client"})
async def get_server_metadata() -> dict[str, Any]:
    """Return the server's version and protocol extensions."""
    return {"name": "demur", "version": version("demur"), "extensions": ["binary_tensor_data"]}


@router.get(_MODEL_PATH, openapi_extra=_MODEL_OPERATION)
@router.get(_VERSION_PATH, openapi_extra=_MODEL_OPERATION, include_in_schema=False)
@declare_route(roles={"client"})
async def get_model_metadata(name: IdParameter, request: Request) -> dict[str, Any]:
    """Return the input and output tensors. The only version is the active certificate."""
    certificate = _resolve_deployment(name, request).certificate
    return {
        "name": name,
        "versions": [certificate.id],
        "platform": "demur",
        "inputs": INPUTS,
        "outputs": [
            {"name": output_name, "datatype": spec.datatype, "shape": [-1]}
            for output_name, spec in OUTPUTS.items()
        ],
    }


@router.get(_MODEL_PATH + "/ready", openapi_extra=_MODEL_OPERATION)
@router.get(_VERSION_PATH + "/ready", openapi_extra=_MODEL_OPERATION, include_in_schema=False)
@declare_route(roles={"client"})
async def check_model_ready(
    name: IdParameter, request: Request, runtime: RuntimeDependency
) -> dict[str, Any]:
    """Return 200 if the model exists and the server is ready."""
    runtime.check_ready(_resolve_deployment(name, request).name)
    return {"name": name, "ready": True}


@router.post(_MODEL_PATH + "/infer", openapi_extra=_INFER_OPERATION)
@router.post(_VERSION_PATH + "/infer", openapi_extra=_INFER_OPERATION, include_in_schema=False)
@declare_route(roles={"client"}, body="batch", max_body_bytes=MAX_BATCH_BYTES)
async def infer(name: IdParameter, request: Request) -> Response:
    """Decide on a tensor of image files or of pixels. It fails only if every image fails."""
    raw_request = (
        await request.body(),
        get_header(request, _HEADER_LENGTH_NAME),
        get_header(request, b"content-encoding"),
    )
    parsed = await run_in_codec_thread_if(
        is_slow_to_parse(*raw_request), parse_request, *raw_request
    )
    check_outputs(parsed)
    # No await suspends between this check and the prediction, so the version cannot change.
    _resolve_deployment(name, request)
    policies = {parsed.parameters.policy, request.query_params.get("policy")} - {None}
    if len(policies) > 1:
        raise BadInput("`policy` differs between the query and `parameters`.")
    results = await predict_inputs(request, parsed.inputs, next(iter(policies), None))
    first_decision = next(
        (result for result in results if isinstance(result, Decision)), results[0]
    )
    if isinstance(first_decision, DemurError):
        raise first_decision
    json_header, tensors = encode_response(parsed, results, first_decision)
    if not tensors:
        return Response(json_header, media_type=JSON)
    return Response(
        json_header + tensors,
        headers={HEADER_LENGTH: str(len(json_header))},
        media_type=_OCTET_STREAM,
    )


def _resolve_deployment(name: str, request: Request) -> Deployment:
    if name != MODEL_NAME:
        raise NotFoundError(f"The only model is named `{MODEL_NAME}`.", code="unknown_model")
    deployment = get_deployment(request)
    if request.path_params.get("version") not in (None, deployment.certificate.id):
        raise NotFoundError(
            "This version is not the active certificate.", code="unknown_certificate"
        )
    return deployment
