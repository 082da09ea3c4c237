"""The routes of the page's static files. They contain no data, so they need no authentication."""

from pathlib import PurePosixPath

from starlette.responses import Response
from starlette.routing import Route

from packtrain.daemon.web.assets import MEDIA_TYPES, build_security_policy, read_static_files

_POLICY = build_security_policy(script="'self'", style="'self'", img="'self'", connect="'self'")
_HEADERS = frozendict(
    {
        "Content-Security-Policy": f"{_POLICY}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
    }
)


def create_static_routes() -> list[Route]:
    """Return one route for each static file, which it serves from memory."""
    routes = []
    for file_path, text in read_static_files().items():
        url_path = "/" if file_path == "index.html" else f"/static/{file_path}"
        media_type = MEDIA_TYPES[PurePosixPath(file_path).suffix]
        response = Response(text, headers=_HEADERS, media_type=media_type)
        routes.append(Route(url_path, response, methods=["GET"]))
    return routes
