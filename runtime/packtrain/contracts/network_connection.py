"""The base classes of connections to mail, web and file servers."""

import asyncio
import os
import socket
import ssl
from abc import abstractmethod
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pydantic import Field, field_validator

from packtrain.concurrency import run_in_thread
from packtrain.contracts.connection import Connection
from packtrain.errors import TaskError
from packtrain.model import Interval, Text

_UNKNOWN_AUTHORITY_HINT = (
    "the connection's ca_file must contain its authority, and any intermediate certificate that "
    "the server does not send"
)
# The keys are OpenSSL's X509_V_ERR codes.
_HINTS_BY_VERIFY_CODE = {
    **dict.fromkeys((9, 10), "check this machine's clock, or have the certificate renewed"),
    **dict.fromkeys((62, 64), "use a host name that is in the certificate's subjectAltName"),
    **dict.fromkeys((66, 67, 68), "have it reissued with a stronger key and digest"),
}


class ServerConnection(Connection):
    """A connection whose URL is `scheme://user:password@host:port/path`."""

    password: Text | None = Field(default=None, repr=False)
    timeout: Interval = 60.0
    """The maximum seconds to wait for a response from the server."""

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url.strip())
            if parts.hostname and parts.hostname.encode("idna") and parts.port != 0:
                return url.strip()
        except ValueError:
            pass  # its message could quote a part of the password
        raise ValueError(
            "expected scheme://user@host:port; give a password that has punctuation in 'password'"
        )

    @property
    @abstractmethod
    def default_port(self) -> int:
        """The port to use if the URL has none."""

    @property
    def scheme(self) -> str:
        return urlsplit(self.url).scheme

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or self.default_port

    @property
    def user(self) -> str:
        return unquote(urlsplit(self.url).username or "")

    @property
    def effective_password(self) -> str:
        """The password, from the `password` setting or else from the URL."""
        return self.password or unquote(urlsplit(self.url).password or "")

    @property
    def display_address(self) -> str:
        """`scheme://host:port`, without credentials, for error messages."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    async def open_socket(self) -> socket.socket:
        """Connect to the first address that accepts, and return the non-blocking socket.

        This avoids the event loop's resolver, whose thread would outlive the run.
        """
        addresses = await run_in_thread(
            socket.getaddrinfo, self.host, self.port, 0, socket.SOCK_STREAM
        )
        for family, *_, address in addresses[:-1]:
            try:
                return await self._connect(family, address)
            except OSError:
                continue
        return await self._connect(addresses[-1][0], addresses[-1][-1])

    async def _connect(self, family: int, address: Any) -> socket.socket:
        connection_socket = socket.socket(family)
        try:
            connection_socket.setblocking(False)
            connection_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(self.timeout):
                await asyncio.get_running_loop().sock_connect(connection_socket, address)
        except BaseException:
            connection_socket.close()
            raise
        return connection_socket


class TlsServerConnection(ServerConnection):
    """A server connection that can use TLS, and trust the authority in `ca_file`."""

    ca_file: Text | None = None
    allow_invalid_certificate: bool = False

    def create_tls_context(self, project_directory: Path) -> ssl.SSLContext:
        """Return the TLS context. `ca_file` is relative to `project_directory`. Blocks."""
        file = None
        if self.ca_file:
            file = project_directory / Path(self.ca_file).expanduser()
        try:
            context = ssl.create_default_context(cafile=file)
        except OSError as error:
            reason = format_os_error(error)
            if isinstance(error, ssl.SSLError):
                reason = "it is not a PEM file"
            raise TaskError(f"cannot read the ca_file {file}: {reason}") from None
        # The strict profile rejects an authority that lacks optional extensions, such as one from
        # `openssl req -x509`. The chain, the validity period and the host name are still verified.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.allow_invalid_certificate:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def format_os_error(error: BaseException) -> str:
    """Return a short description of the network or file system `error`, for users."""
    match error:
        case ssl.SSLCertVerificationError():
            hint = _HINTS_BY_VERIFY_CODE.get(error.verify_code, _UNKNOWN_AUTHORITY_HINT)
            return f"its certificate cannot be trusted ({error.verify_message}); {hint}"
        case ssl.SSLError(reason="WRONG_VERSION_NUMBER" | "RECORD_LAYER_FAILURE"):
            return "this port does not speak TLS"
        case ssl.SSLError():
            return f"TLS failed: {error.strerror or error}"
        case socket.gaierror():
            return f"the host name cannot be looked up ({error.strerror})"
        case TimeoutError():
            return "no answer came within the timeout"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
        case EOFError():
            return "the server closed the connection"
    return str(error) or type(error).__name__
