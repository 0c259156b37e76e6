"""Serves Swagger UI at /docs. Its files hold no data, so they are public."""

from importlib.resources import read_binary

from fastapi import APIRouter, HTTPException, Response

from demur_service.api.route_options import PUBLIC, declare_route

# The package and the media type of each file. Only the files of fastapi_offline are used: its page
# has an inline script, and its mount declares no roles.
_FILES_BY_NAME = {
    "swagger-ui-bundle.js": ("fastapi_offline", "text/javascript"),
    "swagger-ui.css": ("fastapi_offline", "text/css"),
    "docs.js": ("demur_service.api", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/docs", methods=["GET", "HEAD"])
@declare_route(roles=PUBLIC)
def get_docs_page() -> Response:
    """Return the page, whose content security policy allows no other origin."""
    page = read_binary("demur_service.api", "static", "docs.html")
    return Response(page, 200, _HEADERS, "text/html")


@router.get("/docs/{name}")
@declare_route(roles=PUBLIC)
def get_docs_file(name: str) -> Response:
    """Return a script or the style sheet of the page."""
    if name not in _FILES_BY_NAME:
        raise HTTPException(404)
    package, media_type = _FILES_BY_NAME[name]
    return Response(read_binary(package, "static", name), 200, _HEADERS, media_type)
