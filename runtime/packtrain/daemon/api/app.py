"""The ASGI application: the web page, the routes of the API and the authentication middleware."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from pydantic import Field
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from packtrain import errors
from packtrain.daemon.api.auth_middleware import AuthMiddleware
from packtrain.daemon.api.endpoint import EmptyRequest, Endpoint, create_json_response
from packtrain.daemon.api.job_routes import JobRoutes
from packtrain.daemon.api.run_routes import RunRoutes
from packtrain.daemon.api.signal_routes import SignalRoutes
from packtrain.daemon.api.signed_tokens import MAX_AGE_SECONDS, CredentialSigner
from packtrain.daemon.service import DaemonService
from packtrain.daemon.web.static_routes import create_static_routes
from packtrain.model import Settings
lazy from packtrain.daemon.api.metrics import render_metrics

_PUBLIC_API_PATHS = ("/api/health", "/api/sign-in", "/api/sign-out")
_STATUS_CODES: frozendict[type[Exception], int] = frozendict(
    {
        errors.UnknownRunError: 404,
        errors.UnknownTargetError: 404,
        errors.OverlapError: 409,
        errors.UnfinishedRunError: 409,
        errors.IdempotencyKeyError: 422,
        errors.StateError: 503,
        errors.WorkerLostError: 500,
    }
)


def create_app(service: DaemonService, token: str, allowed_hosts: Collection[str]) -> ASGIApp:
    """Return the page and API of `service`, protected by `token` and `allowed_hosts`."""
    signer = CredentialSigner(token)
    endpoints = [
        *MonitoringRoutes(service).endpoints,
        *SessionRoutes(signer).endpoints,
        *JobRoutes(service).endpoints,
        *RunRoutes(service).endpoints,
        *SignalRoutes(service.runtime).endpoints,
    ]
    api_routes = [
        Route(endpoint.path, endpoint.handle_request, methods=[endpoint.method])
        for endpoint in endpoints
    ]
    api_routes.append(Route("/api/openapi.json", partial(_get_openapi_document, endpoints)))
    static_routes = create_static_routes()
    app = Starlette(
        routes=[*api_routes, *static_routes],
        exception_handlers={HTTPException: _handle_error, errors.PacktrainError: _handle_error},
    )
    public_paths = {*_PUBLIC_API_PATHS, *(route.path for route in static_routes)}
    return AuthMiddleware(app, signer, allowed_hosts, public_paths)


class MonitoringRoutes:
    """The health check and the metrics of `service`."""

    def __init__(self, service: DaemonService) -> None:
        self._service = service
        self.endpoints = [
            Endpoint("GET", "/api/health", "health", self.get_health),
            Endpoint("GET", "/api/metrics", "metrics", self.get_metrics),
        ]

    async def get_health(self, _: EmptyRequest) -> dict[str, str]:
        """Check that the daemon is up and can read its state file."""
        await self._service.runtime.runs(1)
        return {"status": "ok"}

    async def get_metrics(self, _: EmptyRequest) -> Response:
        """Return the metrics in the Prometheus text format."""
        return PlainTextResponse(await render_metrics(self._service))


class SignInRequest(Settings):
    """The credential that a browser exchanges for a cookie."""

    key: str = Field(description="The token, or the key in the link that 'serve' prints")
    secure: bool = Field(False, description="Whether the cookie is restricted to HTTPS")


class SessionRoutes:
    """The routes that set and delete the page's cookie, which `signer` creates."""

    def __init__(self, signer: CredentialSigner) -> None:
        self._signer = signer
        self.endpoints = [
            Endpoint("POST", "/api/sign-in", "sign_in", self.sign_in, SignInRequest),
            Endpoint("POST", "/api/sign-out", "sign_out", self.sign_out),
        ]

    async def sign_in(self, body: SignInRequest) -> Response:
        """Set a cookie that authenticates the browser in place of the token."""
        signer = self._signer
        if not (signer.verify_token(body.key) or signer.verify_credential("link", body.key)):
            raise HTTPException(403, "the key is neither the token nor a link from the last hour")
        cookie = signer.create_credential("cookie")
        return self._create_cookie_response(cookie, MAX_AGE_SECONDS["cookie"], secure=body.secure)

    async def sign_out(self, _: EmptyRequest) -> Response:
        """Delete the cookie."""
        return self._create_cookie_response("", max_age=0, secure=False)

    def _create_cookie_response(self, cookie: str, max_age: int, *, secure: bool) -> Response:
        response = create_json_response({})
        response.set_cookie(
            self._signer.cookie_name,
            cookie,
            max_age,
            path=None,  # restricts the cookie to `api/`, under any prefix of a host or proxy
            secure=secure,
            httponly=True,
            samesite="strict",
        )
        return response


async def _get_openapi_document(endpoints: Sequence[Endpoint], request: Request) -> Response:
    paths: dict[str, dict[str, Any]] = {}
    schemas: dict[str, Any] = {}
    for endpoint in endpoints:
        operation = endpoint.describe_operation(schemas)
        if endpoint.path in _PUBLIC_API_PATHS:
            operation["security"] = []
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    security_schemes = {"token": {"type": "http", "scheme": "bearer"}}
    return create_json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": "packtrain", "version": "1"},
            "servers": [{"url": request.scope.get("root_path") or "/"}],
            "paths": paths,
            "security": [{"token": []}],
            "components": {"schemas": schemas, "securitySchemes": security_schemes},
        }
    )


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_json_response({"error": error.detail}, error.status_code)
    return create_json_response({"error": str(error)}, _STATUS_CODES.get(type(error), 400))
