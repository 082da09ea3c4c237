"""Sending of one HTTP request, including its redirects."""

import socket
import ssl
import zlib
from collections.abc import AsyncIterator, Callable, Container, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from packtrain import PacktrainError, TaskError
from packtrain.contracts.network_connection import format_os_error
from packtrain_tasks.http.body import ACCEPTED_ENCODINGS, CHUNK_BYTES
from packtrain_tasks.http.connection import HttpServer
from packtrain_tasks.http.resets import ResetMonitor

_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_MAX_HEADER_BYTES = 128 << 10
_MAX_HEADER_COUNT = 1000


class RequestContext(Protocol):
    """The part of a task's `Context` that sending a request needs."""

    @property
    def folder(self) -> Path:
        """The directory from which the paths of a server's certificates start."""

    async def in_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` with `arguments` in a thread."""


@dataclass(frozen=True)
class Request:
    """An HTTP request. Its string form omits the credentials and the query of `url`."""

    method: str
    url: str
    headers: Mapping[str, str]
    body: aiohttp.Payload | None

    def __str__(self) -> str:
        return f"{self.method} {_redact_url(self.url)}"


def _to_request_url(url: str) -> URL:
    """Remove the credentials from `url`. Preserve its escapes, since a signature may cover them."""
    parts = urlsplit(url)
    path_and_query = quote(
        f"{parts.path}?{parts.query}".removesuffix("?"), safe="%/:?[]@!$&'()*+,;="
    )
    return URL(f"{URL(url).origin()}{path_and_query}", encoded=True)


def _redact_url(url: str) -> str:
    """Remove the credentials and the query, which often contains API keys, from `url`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


@asynccontextmanager
async def send_request(
    ctx: RequestContext,
    server: HttpServer,
    request: Request,
    expected_statuses: Container[int],
    *,
    needs_body: bool,
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Send `request` to `server` and yield the response.

    A redirect is followed unless its status is in `expected_statuses`. With `needs_body`, a body
    that ends in a connection reset raises `TaskError` when the block exits.
    """
    monitor = ResetMonitor()
    tls_context = None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            resolver=_Resolver(ctx), use_dns_cache=False, socket_factory=monitor.create_socket
        ),
        timeout=aiohttp.ClientTimeout(connect=server.timeout, sock_read=server.timeout),
        headers={"User-Agent": "packtrain", "Accept-Encoding": ACCEPTED_ENCODINGS},
        auto_decompress=False,
        read_bufsize=CHUNK_BYTES,
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
        max_headers=_MAX_HEADER_COUNT,
    ) as session:
        for _ in range(_MAX_REDIRECTS + 1):
            with _translate_errors(request):
                monitor.clear_errors()
                url = _to_request_url(request.url)
                if url.scheme == "https" and not tls_context:
                    tls_context = await ctx.in_thread(server.create_tls_context, ctx.folder)
                async with session.request(
                    request.method,
                    url,
                    headers=request.headers,
                    data=request.body,
                    ssl=tls_context or True,
                    proxy=server.proxy,
                    allow_redirects=False,
                ) as response:
                    is_redirect = (
                        response.status in _REDIRECT_STATUSES and "Location" in response.headers
                    )
                    if response.status in expected_statuses or not is_redirect:
                        yield response
                        if needs_body and monitor.is_truncated(response):
                            raise TaskError(
                                f"{request}: the response was truncated by a connection reset"
                            )
                        return
                request = _follow_redirect(request, response.status, response.headers["Location"])
    raise TaskError(f"{request}: more than {_MAX_REDIRECTS} redirects")


def _follow_redirect(request: Request, status: int, location: str) -> Request:
    """Return the request to send to `location`, or raise `TaskError` if that is unsafe."""
    url = urljoin(request.url, location)
    old_url = URL(request.url)
    new_url = URL(url)
    error_prefix = f"{request}: not following the {status} redirect to {_redact_url(url)}"
    if new_url.scheme not in ("https", old_url.scheme):
        raise TaskError(f"{error_prefix}, which is not https")
    is_same_origin = (old_url.scheme, old_url.host, old_url.port) == (
        new_url.scheme,
        new_url.host,
        new_url.port,
    )
    request = replace(request, url=url)
    if not is_same_origin:
        request = replace(request, headers={})  # they may contain credentials
    if request.method in ("GET", "HEAD") and request.body is None:
        return request
    if status == 303:
        return replace(request, method="GET", body=None)
    if status in (307, 308) and is_same_origin:
        return request
    # A GET would succeed without the intended effect, and another origin must not get the body.
    raise TaskError(
        f"{error_prefix}; use that address, or add {status} to 'expect' if it means done"
    )


@contextmanager
def _translate_errors(request: Request) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError, ValueError, zlib.error) as error:
        if isinstance(error, PacktrainError):
            raise
        raise TaskError(f"{request}: {_describe_error(error)}") from None


def _describe_error(error: BaseException) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return format_os_error(error.certificate_error)
        case aiohttp.ClientProxyConnectionError():
            return f"cannot reach the proxy: {format_os_error(error.os_error)}"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {error.status} {error.message}"
        case aiohttp.ClientConnectorError():
            return format_os_error(error.os_error)
        case aiohttp.ClientPayloadError():
            return "the response was truncated"
        case aiohttp.ServerDisconnectedError():
            return "the server closed the connection without an answer"
        case aiohttp.ClientResponseError() if error.message.startswith("Got more than"):
            return f"a response header is over {_MAX_HEADER_BYTES >> 10} KB"
        case aiohttp.ClientResponseError() if error.message.startswith("Too many headers"):
            return f"the response has more than {_MAX_HEADER_COUNT} headers"
        case aiohttp.ClientResponseError():
            return "the answer is not HTTP"
        case aiohttp.InvalidURL():
            return "the address is not valid"
        case zlib.error():
            return f"the compressed response is corrupt: {error}"
    cause = error.__cause__
    if isinstance(cause, TaskError | ssl.SSLError):
        return format_os_error(cause)
    return format_os_error(error)


class _Resolver(AbstractResolver):
    """Resolves names in the run's threads. aiohttp's resolver starts one that outlives the run."""

    def __init__(self, ctx: RequestContext) -> None:
        self._ctx = ctx

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        address_infos = await self._ctx.in_thread(
            socket.getaddrinfo, host, port, family, socket.SOCK_STREAM
        )
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host,
                host=str(address[0]),
                port=port,
                family=address_family,
                proto=proto,
                flags=flags,
            )
            for address_family, _, proto, _, address in address_infos
        ]

    async def close(self) -> None:
        pass
