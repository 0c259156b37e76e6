"""The admin route that explores trade-offs on a pilot, at no cost in δ."""

import asyncio

from fastapi import APIRouter, Request, Response

from demur_calibration.planning.forecasts import Exploration
from demur_service.api.dependencies import CallerDependency, DeploymentName, RuntimeDependency
from demur_service.api.forms import BINARY_SCHEMA, get_spooled_path, read_form
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.api.routes.calibrations import (
    LABELS_SCHEMA,
    OPTION_SCHEMAS,
    build_form_fields,
    parse_labels,
    parse_options,
)
from demur_service.limits import MIB
from demur_service.runtime import Runtime
from demur_service.storage.attempt_log import DatabaseAttemptLog

EXPLORATIONS_PATH = "/v1/admin/explorations"
MAX_EXPLORATION_BYTES = 64 * MIB

_INPUT_SCHEMAS = {
    "scores": {**BINARY_SCHEMA, "description": "A score table."},
    "labels": LABELS_SCHEMA,
}
_FIELD_SCHEMAS = _INPUT_SCHEMAS | OPTION_SCHEMAS
_FORM_CONTENT = {"schema": {"type": "object", "required": ["scores"], "properties": _FIELD_SCHEMAS}}
_REQUEST_BODY = {"required": True, "content": {"multipart/form-data": _FORM_CONTENT}}

router = APIRouter(tags=["calibrations"])


@router.post(
    EXPLORATIONS_PATH,
    response_model=Exploration,
    responses=describe_error_responses(404, 415, 507),
    openapi_extra={"requestBody": _REQUEST_BODY},
)
@declare_route(body="upload", max_body_bytes=MAX_EXPLORATION_BYTES)
async def explore_trade_offs(
    request: Request,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: DeploymentName,
) -> Response:
    """Split off a quarter of a table as a pilot, and forecast what the remainder would certify.

    The targets that you then choose keep their δ if you calibrate on `other_table` alone. A
    calibration that includes the pilot counts each forecast as an attempt, in its `delta_spent`.
    """
    async with read_form(request, max_files=1, fields=build_form_fields(_INPUT_SCHEMAS)) as form:
        (options, columns), upload_path = parse_options(form), get_spooled_path(form, "scores")
        labels = parse_labels(form) or await asyncio.to_thread(
            _get_served_labels, runtime, deployment
        )
        result = await runtime.job_scheduler.run_exploration(
            caller.id, upload_path, options, labels, columns
        )
    attempt_log = DatabaseAttemptLog(runtime.database)
    await asyncio.to_thread(attempt_log.record, result.attempts, result.fingerprints)
    return Response(result.response_json, media_type="application/json")


def _get_served_labels(runtime: Runtime, deployment: str) -> tuple[str, str]:
    return runtime.registry.get_labels(runtime.registry.deployments.get_current(deployment).model)
