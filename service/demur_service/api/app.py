"""The ASGI application: the FastAPI routes, their OpenAPI schema, and the middleware stack."""

import contextlib
import json
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from demur_core.errors import (
    BadInput,
    DemurError,
    MalformedRequestError,
    MethodNotAllowedError,
    NotFoundError,
)
from demur_service.api import middleware
from demur_service.api.errors import build_error_response
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_table import Handler, RouteTable
from demur_service.api.routes import (
    api_keys,
    calibrations,
    certificates,
    console,
    deployments,
    dicomweb,
    docs,
    explorations,
    guarantees,
    health,
    models,
    monitoring,
    open_inference,
    predictions,
    reviews,
    site_samples,
    slides,
)
from demur_service.protocols.open_inference.response import MODEL_NAME
from demur_service.runtime import Runtime
from demur_service.schemas import examples

_ERROR_BY_STATUS = {404: (NotFoundError, "unknown_route"), 405: (MethodNotAllowedError, "")}
_COMMON_ERROR_STATUSES = (401, 403, 413, 422, 429, 503)
_AUTHENTICATED_ROUTERS = (
    predictions.router,
    guarantees.router,
    slides.router,
    reviews.router,
    dicomweb.router,
    calibrations.router,
    explorations.router,
    certificates.router,
    site_samples.router,
    deployments.router,
    monitoring.router,
    models.router,
    api_keys.router,
)
_PUBLIC_ROUTERS = (health.router, open_inference.health_router, console.router, docs.router)
_FAST_PATH_HANDLERS: dict[str, Handler] = {
    predictions.PREDICT_PATH: predictions.predict,
    open_inference.INFER_PATH: partial(open_inference.infer, MODEL_NAME),
}
# Outermost first, inside RequestContextMiddleware.
_MIDDLEWARE = (
    middleware.ResponseHeadersMiddleware,
    middleware.ObservabilityMiddleware,
    middleware.ErrorMiddleware,
    middleware.AuthenticationMiddleware,
    middleware.ThrottleMiddleware,
    middleware.RateLimitMiddleware,
    middleware.ParameterValidationMiddleware,
    middleware.BodyLimitMiddleware,
    middleware.MemoryBudgetMiddleware,
    middleware.FastPathMiddleware,
)


class _DemurApi(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        # Added afterwards, since FastAPI drops the nulls from examples that it is given.
        response = schema["paths"][predictions.PREDICT_PATH]["post"]["responses"]["200"]
        response["content"]["application/json"]["examples"] = examples.DECISIONS
        return schema


def create_asgi_app(runtime: Runtime) -> ASGIApp:
    """Return a worker's application: the routes of `create_app` behind the middleware."""
    api = create_app()
    app: ASGIApp = api
    for middleware_class in reversed(_MIDDLEWARE):
        app = middleware_class(app, runtime)
    return middleware.RequestContextMiddleware(app, runtime, RouteTable(api, _FAST_PATH_HANDLERS))


def create_app() -> FastAPI:
    """Return the routes without the middleware, which they need in order to serve requests."""
    app = _DemurApi(
        title="demur",
        version=version("demur"),
        summary="A label with certified error rates, or `abstain`.",
        docs_url=None,  # FastAPI's page loads scripts from other hosts: see `routes.docs`.
        redoc_url=None,
        redirect_slashes=False,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={
            HTTPException: _handle_http_exception,
            RequestValidationError: _handle_validation_error,
            Exception: _reraise_error,
        },
    )
    bearer_scheme = HTTPBearer(scheme_name="key", auto_error=False)  # Only for the schema.
    dependencies = [Depends(bearer_scheme), Depends(_check_json_fields)]
    error_responses = describe_error_responses(*_COMMON_ERROR_STATUSES)
    for router in _AUTHENTICATED_ROUTERS:
        app.include_router(router, dependencies=dependencies, responses=error_responses)
    app.include_router(open_inference.router, dependencies=dependencies)  # Its errors differ.
    for router in _PUBLIC_ROUTERS:
        app.include_router(router)
    return app


async def _check_json_fields(request: Request) -> None:
    """Reject a repeated field in a JSON body, of which FastAPI would silently take the last."""

    def check_unique(fields: list[tuple[str, object]]) -> None:
        if len(dict(fields)) < len(fields):
            raise BadInput("A field of the JSON body is given more than once.")

    if request.scope["route"].body_field:
        with contextlib.suppress(json.JSONDecodeError, UnicodeError, RecursionError):
            json.loads(await request.body(), object_pairs_hook=check_unique)


async def _handle_http_exception(request: Request, error: HTTPException) -> Response:
    if isinstance(error.__cause__, DemurError | ClientDisconnect):  # Raised while it read the body.
        raise error.__cause__
    error_type, code = _ERROR_BY_STATUS.get(error.status_code, (MalformedRequestError, ""))
    translated = error_type(f"{error.detail}.", code=code)
    return build_error_response(request.scope, translated, error.headers)


async def _handle_validation_error(_request: Request, error: RequestValidationError) -> Response:
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"])).encode(errors="replace").decode()
    raise BadInput(f"{location}: {first_error['msg']}")


async def _reraise_error(_request: Request, error: Exception) -> Response:
    raise error
