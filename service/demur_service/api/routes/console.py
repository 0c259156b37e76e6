"""Serves the console's static files. They hold no data, so they are public."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from demur_service.api.route_options import PUBLIC, declare_route

_STATIC_DIRECTORY = Path(__file__).parents[2] / "console"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# With no Trusted Types policy allowed, no script can turn a string into markup.
_PAGE_CSP = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; frame-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
# A report has inline styles, so it is shown in a frame that has a policy of its own.
_REPORT_FRAME_PATH = "/console/report-frame.html"
_FRAME_CSP = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'self'"
)

FILES_BY_PATH = {
    "/"
    if file.name == "index.html"
    else f"/console/{file.relative_to(_STATIC_DIRECTORY).as_posix()}": file
    for file in _STATIC_DIRECTORY.rglob("*")
    if file.suffix in _MEDIA_TYPES
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
@router.api_route("/console/{name:path}", methods=["GET", "HEAD"])
@declare_route(roles=PUBLIC)
def get_console_file(request: Request) -> Response:
    """Return a static file, with its content security policy."""
    path = request.scope["path"]
    if path not in FILES_BY_PATH:
        raise HTTPException(404)
    headers = {
        "Content-Security-Policy": _FRAME_CSP if path == _REPORT_FRAME_PATH else _PAGE_CSP,
        "Referrer-Policy": "no-referrer",
        "Cross-Origin-Resource-Policy": "same-origin",
    }
    return Response(
        FILES_BY_PATH[path].read_bytes(), 200, headers, _MEDIA_TYPES[FILES_BY_PATH[path].suffix]
    )
