"""The roles and limits that a route declares, and that the middleware enforces."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Final, Literal

from demur_service.limits import MAX_JSON_BYTES

PUBLIC: Final = None
"""The `roles` of a route that needs no API key."""

type BodyKind = Literal["json", "image", "batch", "upload"]

_ATTRIBUTE = "route_options"


@dataclass(frozen=True, slots=True)
class RouteOptions:
    """See `declare_route`. The defaults apply to a route that declares nothing."""

    roles: Collection[str] | None = ()
    body: BodyKind = "json"
    max_body_bytes: int = MAX_JSON_BYTES


def declare_route[Endpoint: Callable[..., object]](
    *,
    roles: Collection[str] | None = (),
    body: BodyKind = "json",
    max_body_bytes: int = MAX_JSON_BYTES,
) -> Callable[[Endpoint], Endpoint]:
    """Return a decorator that attaches roles and limits to an endpoint function.

    Args:
        roles: The roles allowed in addition to `admin`, or PUBLIC.
        body: How the body is held. `json`, `image` and `batch` bodies are buffered and count
            against the worker's memory budget; `image` and `batch` also need space in the scoring
            queue. An `upload` is streamed to disk.
        max_body_bytes: The largest body accepted. A larger one gets 413.
    """

    def decorate(endpoint: Endpoint) -> Endpoint:
        setattr(endpoint, _ATTRIBUTE, RouteOptions(roles, body, max_body_bytes))
        return endpoint

    return decorate


def get_route_options(endpoint: object) -> RouteOptions:
    """Return what `endpoint` declares. By default it is for admins, with a small JSON body."""
    return getattr(endpoint, _ATTRIBUTE, RouteOptions())
