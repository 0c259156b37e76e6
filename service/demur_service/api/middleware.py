"""ASGI middleware, outermost first. Each rejects what it can before the body is read.

They share `scope["state"]`: the connection sets `disconnected`, RequestContextMiddleware sets
`runtime`, `headers` and `route`, ObservabilityMiddleware `status`, ErrorMiddleware `error`,
AuthenticationMiddleware `key` and `deployment`, which ParameterValidationMiddleware may replace.
"""

import asyncio
import logging
import random
import re
import time
from collections import Counter

from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur_core.errors import (
    BadInput,
    DemurError,
    InternalError,
    LimitExceededError,
    PermissionDeniedError,
    QueueFullError,
    sanitize_error,
)
from demur_service import limits, logging_config
from demur_service.api.errors import build_error_response
from demur_service.api.route_table import RouteSpec, RouteTable
from demur_service.fair_executor import Requester, current_requester
from demur_service.runtime import Runtime
from demur_service.schemas.deployments import validate_deployment_name

_REQUEST_ID_PATTERN = re.compile(rb"[\w.:-]{1,128}")
_STATUS_CLIENT_CLOSED = 499
_PRIVACY_HEADERS = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))
_IMAGE_BODIES = ("image", "batch")
_THROTTLE_INTERVAL_S = 0.004
_MAX_THROTTLE_DELAY_S = 2


class _Middleware:
    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime


class RequestContextMiddleware(_Middleware):
    """Finds the route, and indexes the headers."""

    def __init__(self, app: ASGIApp, runtime: Runtime, routes: RouteTable) -> None:
        super().__init__(app, runtime)
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.find_route(scope["method"], scope["path"])
        scope["state"].update(runtime=self._runtime, headers=dict(scope["headers"]), route=route)
        await self._app(scope, receive, send)


class ResponseHeadersMiddleware(_Middleware):
    """Assigns the request id, and adds it and the privacy headers to the response."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["state"]["headers"].get(b"x-request-id")
        if not (request_id and _REQUEST_ID_PATTERN.fullmatch(request_id)):
            request_id = random.randbytes(8).hex().encode()
        logging_config.request_id.set(request_id.decode())

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                id_header = (b"x-request-id", request_id)
                message["headers"] = [*message["headers"], id_header, *_PRIVACY_HEADERS]
            await send(message)

        await self._app(scope, receive, send_with_headers)


class ObservabilityMiddleware(_Middleware):
    """Counts, times and logs each request."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at, state = time.perf_counter(), scope["state"]

        async def send_and_record_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                state["status"] = message["status"]
            await send(message)

        await self._app(scope, receive, send_and_record_status)
        duration_s = time.perf_counter() - started_at
        status = state.get("status", _STATUS_CLIENT_CLOSED)
        route: RouteSpec = state["route"]
        self._runtime.metrics.get_request_counter(route.template, status).inc()
        self._runtime.metrics.get_latency_histogram(route.template).observe(duration_s)
        # Decisions are in the audit log, and a line for each 429 would add to the overload.
        is_decision = status == 200 and route.options.body in _IMAGE_BODIES
        is_routine = is_decision or status == 429 or route.options.roles is None
        level = logging.DEBUG if is_routine else logging.INFO
        if logging_config.log.isEnabledFor(level):
            key, error = state.get("key"), state.get("error")
            fields = {
                "method": scope["method"],
                "route": route.template,
                "status": status,
                "code": error and error.code,
                "key": key and key.id,
                "ms": round(1000 * duration_s, 2),
            }
            logging_config.log.log(level, "request", extra={"fields": fields})


class ErrorMiddleware(_Middleware):
    """Turns an exception into an error response, unless a response has started."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect as error:
            _drop_tracebacks(error)
        except Exception as error:
            sanitized_error = scope["state"]["error"] = sanitize_error(error)
            if isinstance(sanitized_error, InternalError) and sanitized_error is not error:
                logging_config.log.exception("a request failed")
            _drop_tracebacks(error)
            if "status" not in scope["state"]:
                await build_error_response(scope, sanitized_error)(scope, receive, send)


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames would hold the request's body in a reference cycle, outside the budget."""
    while error:
        error.__traceback__ = None
        error = error.__context__


class AuthenticationMiddleware(_Middleware):
    """Requires an active API key with one of the route's roles."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        roles = state["route"].options.roles
        if roles is not None:
            authorization = state["headers"].get(b"authorization", b"")
            key = state["key"] = await self._runtime.authenticator.authenticate(authorization)
            if key.role != "admin" and key.role not in roles:
                raise _build_role_error(key.role, is_admin_route=not roles)
            state["deployment"] = key.deployment
            current_requester.set(Requester(key.id, state["disconnected"]))
        await self._app(scope, receive, send)


def _build_role_error(role: str, is_admin_route: bool) -> DemurError:
    if is_admin_route:
        return PermissionDeniedError(
            "This route needs a key with the role `admin`.", code="admin_only"
        )
    if role == "reviewer":
        return PermissionDeniedError(
            "A reviewer's key may use only the review routes.", code="reviewer_limited"
        )
    return PermissionDeniedError(
        "This route needs the role `reviewer` or `admin`.", code="reviewer_only"
    )


class ThrottleMiddleware(_Middleware):
    """While other keys send images, spaces out a key's work that the scheduler does not limit.

    That is its rejected requests and its requests without images. A client that repeats them in
    a tight loop, ignoring Retry-After, would otherwise saturate the event loop.
    """

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        super().__init__(app, runtime)
        self._next_slot_at: dict[str, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = scope["state"].get("key")
        has_images = scope["state"]["route"].options.body in _IMAGE_BODIES
        if key and not has_images:
            await self._wait_for_slot(key.id)
        try:
            await self._app(scope, receive, send)
        except DemurError as error:
            if has_images:
                _drop_tracebacks(error)
                await self._wait_for_slot(key.id)
            raise

    async def _wait_for_slot(self, key_id: str) -> None:
        if self._runtime.scoring_queue.activity.count_other_keys(key_id):
            now = time.monotonic()
            delay_s = min(max(0, self._next_slot_at.get(key_id, 0) - now), _MAX_THROTTLE_DELAY_S)
            self._next_slot_at[key_id] = now + delay_s + _THROTTLE_INTERVAL_S
            if delay_s:
                await asyncio.sleep(delay_s)


class RateLimitMiddleware(_Middleware):
    """Rejects a key that is over its rate limit or whose scoring queue is full."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if key := scope["state"].get("key"):
            body = scope["state"]["route"].options.body
            if body in _IMAGE_BODIES:  # First, so that a full queue costs no token.
                self._runtime.scoring_queue.check_capacity(key.id, is_batch=body == "batch")
            self._runtime.rate_limiter.consume_request(key)
        await self._app(scope, receive, send)


class ParameterValidationMiddleware(_Middleware):
    """Rejects what would be silently ignored: an unknown or repeated parameter, or a body.

    It also reads the parameter `deployment` for all routes, so that none can omit a key's binding.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route: RouteSpec = scope["state"]["route"]
        if not route.takes_body:
            content_length = int(scope["state"]["headers"].get(b"content-length", 0))
            if content_length > len("null"):  # Some clients always send `{}` or `null`.
                raise BadInput("This route takes no body.")
        declared = route.query_parameters
        if scope["query_string"] and declared is not None:
            seen_names = set()
            for name, value in QueryParams(scope["query_string"]).multi_items():
                if name not in declared:
                    expected = f"This route takes: {', '.join(declared) or 'none'}."
                    detail = f"The query parameter {name[:64]!r} is unknown. {expected}"
                    raise BadInput(detail)
                if name in seen_names and not declared[name]:
                    detail = f"The query parameter `{name}` is given more than once."
                    raise BadInput(detail)
                seen_names.add(name)
                if name == "deployment":
                    _select_deployment(scope, validate_deployment_name(value))
        await self._app(scope, receive, send)


def _select_deployment(scope: Scope, name: str) -> None:
    bound_name = scope["state"].get("deployment")
    if bound_name not in (None, name):
        detail = f"This key is bound to the deployment `{bound_name}`, and reaches no other."
        raise PermissionDeniedError(detail, code="wrong_deployment")
    scope["state"]["deployment"] = name


class BodyLimitMiddleware(_Middleware):
    """Enforces the route's `max_body_bytes`, on the declared length and on the bytes received."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = scope["state"]["headers"]
        max_bytes = scope["state"]["route"].options.max_body_bytes
        if b"content-length" in headers:  # The parser delivers no more than this.
            _check_body_size(int(headers[b"content-length"]), max_bytes)
            await self._app(scope, receive, send)
            return
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            _check_body_size(received_bytes, max_bytes)
            return message

        await self._app(scope, receive_within_limit, send)


def _check_body_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        limit = f"{max_bytes // limits.MIB} MiB" if max_bytes > limits.MIB else f"{max_bytes} bytes"
        raise LimitExceededError(
            f"The body is over this route's limit of {limit}.", code="body_too_large"
        )


class MemoryBudgetMiddleware(_Middleware):
    """Keeps the bodies that are buffered in memory within MAX_BUFFERED_BYTES.

    A key may hold at most twice what is still free, so no set of keys leaves another with nothing.
    """

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        super().__init__(app, runtime)
        self._free_bytes = limits.MAX_BUFFERED_BYTES
        self._bytes_by_key: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key, body = scope["state"].get("key"), scope["state"]["route"].options.body
        if not key or body == "upload":
            await self._app(scope, receive, send)
            return
        expansion = limits.JSON_EXPANSION if body == "json" else 1
        buffered_bytes = 0

        async def receive_within_budget() -> Message:
            nonlocal buffered_bytes
            message = await receive()
            size_bytes = expansion * len(message.get("body", b""))
            buffered_bytes += size_bytes
            self._bytes_by_key[key.id] += size_bytes
            self._free_bytes -= size_bytes
            if size_bytes and self._bytes_by_key[key.id] > 2 * self._free_bytes:
                raise QueueFullError("large requests")
            return message

        try:
            await self._app(scope, receive_within_budget, send)
        finally:
            self._bytes_by_key[key.id] -= buffered_bytes
            self._free_bytes += buffered_bytes


class FastPathMiddleware(_Middleware):
    """Calls the busiest endpoints directly, without FastAPI's routing and dependency injection."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if handler := scope["state"]["route"].fast_path_handler:
            response = await handler(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)
