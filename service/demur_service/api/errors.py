"""Error responses, in the format of the caller's protocol."""

import json
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from demur_core.errors import AuthenticationError, DemurError
from demur_service.api.problems import build_problem, get_http_status
from demur_service.api.routes.open_inference import PREFIX
from demur_service.protocols.content_negotiation import FHIR, JSON, select_media_type
from demur_service.protocols.fhir import build_operation_outcome
from demur_service.schemas.problem import PROBLEM_MEDIA_TYPE


def build_error_response(
    scope: Scope, error: DemurError, headers: Mapping[str, str] | None = None
) -> Response:
    """Return `error` as a v2 error, a FHIR OperationOutcome or a problem document.

    The path and the `Accept` header in `scope` select the format. `error` must have passed
    `sanitize_error`.
    """
    headers = dict(headers or {})
    if error.retry_after_s:
        headers["Retry-After"] = str(error.retry_after_s)
    if isinstance(error, AuthenticationError):
        headers["WWW-Authenticate"] = "Bearer"
    accept = scope["state"]["headers"].get(b"accept", b"").decode("latin-1")
    if f"{scope['path']}/".startswith(f"{PREFIX}/"):
        content, media_type = json.dumps({"error": error.format_with_code()}), JSON
    elif select_media_type(accept, JSON, FHIR) == FHIR:
        content, media_type = json.dumps(build_operation_outcome(error)), FHIR
    else:
        content, media_type = build_problem(error).model_dump_json(), PROBLEM_MEDIA_TYPE
    return Response(content, get_http_status(error), headers, media_type)
