"""Detection of a connection reset, which aiohttp treats as the end of a body with no length."""

import socket
from collections.abc import Buffer

from aiohttp import AddrInfoType, ClientResponse


class _MonitoredSocket(socket.socket):
    has_read_error = False

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        try:
            return super().recv(size, flags)
        except ConnectionError, TimeoutError:
            self.has_read_error = True
            raise

    def recv_into(self, buffer: Buffer, nbytes: int = 0, flags: int = 0) -> int:
        try:
            return super().recv_into(buffer, nbytes, flags)
        except ConnectionError, TimeoutError:
            self.has_read_error = True
            raise


class ResetMonitor:
    """Creates the sockets of one request and its redirects, and records their read errors."""

    def __init__(self) -> None:
        self._sockets: list[_MonitoredSocket] = []

    def create_socket(self, address_info: AddrInfoType) -> socket.socket:
        """Return a monitored socket for `address_info`. This is aiohttp's `socket_factory`."""
        family, socket_type, protocol, _, _ = address_info
        self._sockets.append(_MonitoredSocket(family, socket_type, protocol))
        return self._sockets[-1]

    def clear_errors(self) -> None:
        """Discard the errors of earlier requests in the redirect chain."""
        for monitored_socket in self._sockets:
            monitored_socket.has_read_error = False

    def is_truncated(self, response: ClientResponse) -> bool:
        """Return True if only the connection's end delimits `response`, and that was an error."""
        is_chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
        has_no_body = response.method == "HEAD" or response.status in (204, 304)
        if is_chunked or has_no_body or response.content_length is not None:
            return False
        return any(monitored_socket.has_read_error for monitored_socket in self._sockets)
