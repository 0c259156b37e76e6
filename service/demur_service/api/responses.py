"""JSON responses serialised directly by pydantic, and error responses for the OpenAPI schema."""

from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from demur_service.schemas.problem import PROBLEM_MEDIA_TYPE

_DESCRIPTION_BY_STATUS = {
    400: "The body cannot be parsed.",
    401: "The key is missing, unknown, expired or revoked.",
    403: "The key's role does not allow this.",
    404: "The resource does not exist.",
    409: "The request conflicts with the current state.",
    413: "The request is over a documented limit.",
    415: "Not an image in a supported format.",
    422: "The input cannot be used; `detail` says why.",
    429: "The queue is full, or the key is over its rate limit. See `Retry-After`.",
    501: "The service lacks an optional package; `detail` names it.",
    503: "The service is not ready. See `Retry-After`.",
    507: "The service's disk has no space for the upload.",
}


def build_json_response(content: BaseModel) -> Response:
    """Return `content` as JSON, without FastAPI's second validation."""
    return Response(content.model_dump_json(), media_type="application/json")


def describe_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the `responses` of a route that gives problem documents with `statuses`."""
    content = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDocument"}}}
    return {
        status: {"description": _DESCRIPTION_BY_STATUS[status], "content": content}
        for status in statuses
    }
