"""Finds a request's route, with its roles and limits, before FastAPI sees the request."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

from fastapi import FastAPI
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query
from fastapi.routing import RouteContext, iter_route_contexts
from starlette.requests import Request
from starlette.responses import Response

from demur_service.api.route_options import PUBLIC, RouteOptions, get_route_options

type Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True, slots=True)
class RouteSpec:
    """What the middleware needs to know about a route."""

    template: str
    """Its name in logs and metrics, which never hold the caller's path or query."""
    options: RouteOptions
    query_parameters: Mapping[str, bool] | None = None
    """Whether each declared parameter may be repeated. None accepts any query."""
    takes_body: bool = True
    fast_path_handler: Handler | None = None


_UNKNOWN_ROUTE = RouteSpec("other", RouteOptions(roles={"client", "reviewer"}))


class RouteTable:
    """The routes of `app`, matched as its router matches them.

    Args:
        fast_path_handlers: By exact path, the POST handlers that bypass FastAPI.
    """

    def __init__(self, app: FastAPI, fast_path_handlers: Mapping[str, Handler]) -> None:
        self._routes: list[tuple[re.Pattern[str], set[str], RouteSpec]] = [
            (route.path_regex, route.methods or set(), _build_spec(route, app.openapi_url))
            for route in iter_route_contexts(app.routes)
        ]
        self._fast_paths = {
            ("POST", path): replace(
                self._match_route("POST", path), template=path, fast_path_handler=handler
            )
            for path, handler in fast_path_handlers.items()
        }

    def find_route(self, method: str, path: str) -> RouteSpec:
        """Return the request's route, or a spec that lets FastAPI answer 404 or 405."""
        return self._fast_paths.get((method, path)) or self._match_route(method, path)

    def _match_route(self, method: str, path: str) -> RouteSpec:
        matches = [(methods, spec) for regex, methods, spec in self._routes if regex.match(path)]
        for candidate in (method, "GET") if method == "HEAD" else (method,):
            for methods, spec in matches:
                if candidate in methods:
                    return spec
        if matches:
            spec = matches[0][1]
            return RouteSpec(spec.template, RouteOptions(roles=spec.options.roles))
        return _UNKNOWN_ROUTE


def _build_spec(route: RouteContext, openapi_url: str | None) -> RouteSpec:
    template = route.path or ""
    if template == openapi_url:  # FastAPI adds this route itself.
        return RouteSpec(template, RouteOptions(roles=PUBLIC), {})
    options = get_route_options(route.endpoint)
    if template == "/" or template.startswith(("/console/", "/docs")):  # Links acquire queries.
        return RouteSpec("/", options)
    parameters = {
        field.alias: False
        for field in get_flat_params(route.dependant)
        if isinstance(field.field_info, Query)
    }
    openapi_extra = route.openapi_extra or {}
    for parameter in openapi_extra.get("parameters", ()):
        if parameter["in"] == "query":
            parameters[parameter["name"]] = parameter["schema"]["type"] == "array"
    takes_body = bool(route.body_field) or "requestBody" in openapi_extra
    return RouteSpec(template, options, parameters, takes_body)
