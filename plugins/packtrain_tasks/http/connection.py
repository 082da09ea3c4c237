"""The settings of an HTTP connection."""

import asyncio
import re
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from packtrain import TaskError
from packtrain.concurrency import run_in_thread
from packtrain.contracts.network_connection import TlsServerConnection, format_os_error
from packtrain.model import Text

_DEFAULT_PORTS = {"http": 80, "https": 443}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


def _validate_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError(f"{name!r} is not the name of a header")
        if _CONTROL_CHARACTER.search(value.strip()):
            raise ValueError(f"the header {name} contains a line break or a control character")
    return {name: value.strip() for name, value in headers.items()}


type Headers = Annotated[Mapping[str, Text], AfterValidator(_validate_headers)]


class HttpServer(TlsServerConnection):
    """A web service: its base URL, headers and credentials."""

    headers: Headers = Field(default_factory=dict)
    auth: Literal["basic", "bearer"] = "basic"
    proxy: Text | None = Field(default=None, repr=False)

    @property
    def default_port(self) -> int:
        return _DEFAULT_PORTS[self.scheme]

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.scheme not in _DEFAULT_PORTS:
            raise ValueError("expected a URL that starts with http:// or https://")
        if self.proxy is not None and not self.proxy.startswith("http://"):
            raise ValueError("expected a proxy such as http://proxy.example.com:3128")
        if self.auth == "bearer" and (
            not self.effective_password
            or _CONTROL_CHARACTER.search(self.effective_password.strip())
        ):
            raise ValueError("auth: bearer needs a token on one line, as the 'password'")
        if self.auth == "basic" and self.password and not self.user:
            raise ValueError("a password needs a user, as in https://user@host, or auth: bearer")
        return self

    def get_auth_headers(self) -> dict[str, str]:
        """Return the `Authorization` header, or no header if there are no credentials."""
        if self.auth == "bearer":
            return {"Authorization": f"Bearer {self.effective_password.strip()}"}
        if not (self.user or self.effective_password):
            return {}
        credentials = f"{self.user}:{self.effective_password}".encode()
        return {"Authorization": f"Basic {b64encode(credentials).decode()}"}

    async def check(self, folder: Path) -> None:
        """Connect and verify the certificate, but send no request, which may have side effects."""
        if self.proxy:
            return await HttpServer(url=self.proxy, timeout=self.timeout).check(folder)
        is_secure = self.scheme == "https"
        tls_context = await run_in_thread(self.create_tls_context, folder) if is_secure else None
        try:
            with await self.open_socket() as server_socket:
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol,
                    sock=server_socket,
                    ssl=tls_context,
                    server_hostname=self.host if is_secure else None,
                    ssl_handshake_timeout=self.timeout if is_secure else None,
                )
                transport.abort()
                await asyncio.sleep(0)
        except OSError as error:
            raise TaskError(f"{self.display_address}: {format_os_error(error)}") from None
