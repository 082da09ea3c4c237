"""The notification channel `webhook`."""

import hmac
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from packtrain import TaskError
from packtrain.concurrency import run_in_thread
from packtrain.contracts.channel import Channel, ChannelContext, ChannelMessage, DeliveryError
from packtrain.model import Notification, to_text
from packtrain_tasks.http.client import Request, send_request
from packtrain_tasks.http.connection import HttpServer

# With every status expected, no redirect is followed: it would send the message elsewhere.
_ALL_STATUSES = range(1000)
_TRANSIENT_CLIENT_ERRORS = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_EARLY,
    HTTPStatus.TOO_MANY_REQUESTS,
)


class _WebhookRequest(Request):
    """Its string form omits the path too, since the path of a chat's webhook is a credential."""

    def __str__(self) -> str:
        return f"{self.method} {URL(self.url).origin()}"


@dataclass(frozen=True)
class _WebhookContext:
    """Implements `RequestContext` outside a run."""

    folder: Path

    async def in_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await run_in_thread(function, *arguments)


class WebhookChannel(Channel):
    """Posts a notification as JSON to an http connection, optionally with an HMAC signature."""

    async def resolve_address(
        self, notification: Notification, ctx: ChannelContext
    ) -> dict[str, Any]:
        resolved = await ctx.resolve_connection(str(notification.connection))
        if not isinstance(resolved.connection, HttpServer):
            raise TaskError(
                f"the connection '{notification.connection}' is not an http:// or https:// one"
            )
        secret = None
        if notification.secret is not None:
            secret = await ctx.evaluate_settings(notification.secret)
            if secret in (None, ""):
                raise TaskError("the webhook's 'secret' is empty; remove the key to send unsigned")
            secret = to_text(secret)
        return {"server": resolved.settings, "directory": resolved.directory, "secret": secret}

    async def send(self, message: ChannelMessage, address: Mapping[str, Any]) -> None:
        server = HttpServer.model_validate(dict(address["server"]))
        request = _build_request(server, message, address["secret"])
        ctx = _WebhookContext(address["directory"])
        try:
            async with send_request(
                ctx, server, request, _ALL_STATUSES, needs_body=False
            ) as response:
                status = response.status
        except TaskError as error:
            raise DeliveryError(str(error), is_unavailable=True) from None
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            is_transient = (
                status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT_CLIENT_ERRORS
            )
            raise DeliveryError(f"{request}: status {status}", is_transient=is_transient)


def _build_request(server: HttpServer, message: ChannelMessage, secret: str | None) -> Request:
    fields = {
        "text": f"{message.subject}\n{message.text}",
        "id": message.id,
        "subject": message.subject,
        "status": message.status,
        **message.details,
    }
    body = json.dumps(fields).encode()
    headers = {**server.get_auth_headers(), **server.headers}
    if secret:
        timestamp = str(int(time.time()))
        digest = hmac.digest(secret.encode(), f"{timestamp}.".encode() + body, "sha256")
        headers["Packtrain-Timestamp"] = timestamp
        headers["Packtrain-Signature"] = f"sha256={digest.hex()}"
    payload = aiohttp.BytesPayload(body, content_type="application/json")
    return _WebhookRequest("POST", server.url, headers, payload)
