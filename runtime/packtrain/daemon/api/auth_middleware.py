"""ASGI middleware that checks the host name, the origin and the credentials of each request."""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from packtrain.daemon.api.signed_tokens import CredentialSigner

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class AuthMiddleware:
    """Passes only same-origin requests for a loopback name or `allowed_hosts` to `app`.

    Except for `public_paths`, a request also needs a bearer token or cookie that `signer` accepts.
    """

    def __init__(
        self,
        app: ASGIApp,
        signer: CredentialSigner,
        allowed_hosts: Collection[str],
        public_paths: Collection[str],
    ) -> None:
        self._app = app
        self._signer = signer
        self._allowed_hosts = {host.lower() for host in (*_LOOPBACK_HOSTS, *allowed_hosts)}
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            error_response = self._check_request(HTTPConnection(scope))
            if error_response:
                await error_response(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _check_request(self, request: HTTPConnection) -> JSONResponse | None:
        """Return the response that rejects `request`, or None if the request is allowed."""
        host_header = request.headers.get("host", "").lower()
        host_name = _parse_host_name(host_header)
        if host_name not in self._allowed_hosts:
            hint = "add it to --allow-host or, where the daemon is mounted, to allow_hosts"
            message = f"the host name '{host_name}' is not allowed; {hint}"
            return JSONResponse({"error": message}, 403)

        origin = request.headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host_header:
            return JSONResponse({"error": "requests from other origins are not allowed"}, 403)

        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        if path in self._public_paths or self._has_token(request) or self._has_cookie(request):
            return None
        message = "send the header 'Authorization: Bearer TOKEN'"
        return JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})

    def _has_token(self, request: HTTPConnection) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and self._signer.verify_token(token)

    def _has_cookie(self, request: HTTPConnection) -> bool:
        # Browsers send the cookie automatically, so a modifying request must state its origin.
        if request.scope["method"] != "GET" and not request.headers.get("origin"):
            return False
        cookie = request.cookies.get(self._signer.cookie_name, "")
        return self._signer.verify_credential("cookie", cookie)


def _parse_host_name(host_header: str) -> str | None:
    try:
        return urlsplit(f"//{host_header}").hostname
    except ValueError:
        return None
