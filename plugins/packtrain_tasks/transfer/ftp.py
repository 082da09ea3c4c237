"""The FTP and FTPS client, in passive mode. It runs the blocking `ftplib` in threads."""

import ftplib
import os
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Concatenate

from packtrain import TaskError
from packtrain.contracts.network_connection import ServerConnection
from packtrain_tasks.transfer.client import (
    FileClient,
    PathStatus,
    ProgressCallback,
    RenameUnsupportedError,
    ThreadRunner,
)
from packtrain_tasks.transfer.ftp_replies import (
    classify_size_error,
    is_empty_listing,
    is_unsupported_command,
    parse_directory_names,
)

_RECEIVE_BYTES = 1 << 20
_SEND_BYTES = 1 << 18


class _SocketInterrupter:
    """Lets one thread abort the socket calls on which another is blocked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._is_interrupted = False

    @contextmanager
    def register_socket(self, open_socket: socket.socket) -> Iterator[None]:
        """Register a duplicate of `open_socket`, since a TLS wrapper detaches the original."""
        with open_socket.dup() as duplicate:
            with self._lock:
                if self._is_interrupted:
                    raise InterruptedError
                self._sockets.add(duplicate)
            try:
                yield
            finally:
                with self._lock:
                    self._sockets.discard(duplicate)

    def interrupt(self) -> None:
        """Shut down the registered sockets, and reject later ones."""
        with self._lock:
            self._is_interrupted = True
            for registered_socket in self._sockets:
                with suppress(OSError):
                    registered_socket.shutdown(socket.SHUT_RDWR)


def _run_in_thread[**P, T](
    method: Callable[Concatenate[FtpClient, P], T],
) -> Callable[Concatenate[FtpClient, P], Coroutine[Any, Any, T]]:
    """Make the blocking `method` asynchronous. A cancellation interrupts it."""

    @wraps(method)
    async def call_async(client: FtpClient, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        def call_method() -> T:
            client._clear_tls_errors()
            return method(client, *arguments, **keywords)

        result: T = await client._in_thread(call_method, interrupt=client.interrupt)
        return result

    return call_async


class FtpClient(FileClient):
    """An FTP login, whose file names are in `encoding`.

    With `tls_context` it uses FTPS: from the first byte if `is_implicit_tls`, or else by AUTH TLS.
    """

    protocol_errors = (ftplib.Error, OSError, EOFError, ValueError)
    rejection_errors = (ftplib.error_perm,)

    def __init__(
        self,
        server: ServerConnection,
        in_thread: ThreadRunner,
        tls_context: ssl.SSLContext | None,
        *,
        is_implicit_tls: bool,
        encoding: str,
    ) -> None:
        super().__init__(server, in_thread)
        self._tls_context = tls_context
        self._is_implicit_tls = is_implicit_tls
        self._ftp = ftplib.FTP(encoding=encoding)
        self._home_directory = ""
        self._interrupter = _SocketInterrupter()
        self._exit_stack = ExitStack()

    def interrupt(self) -> None:
        """Make the call that is blocked on the server, and every later call, fail immediately."""
        self._interrupter.interrupt()

    def enable_ascii_mode(self) -> None:
        self.is_binary = False

    @_run_in_thread
    def log_in(self, server_socket: socket.socket) -> None:
        server_socket.settimeout(self._server.timeout)
        self._exit_stack.enter_context(self._interrupter.register_socket(server_socket))
        self._ftp.af = server_socket.family
        if self._is_implicit_tls:
            server_socket = self._wrap_in_tls(server_socket)
        self._set_control_socket(server_socket)
        self._ftp.getresp()
        if self._tls_context and not self._is_implicit_tls:
            try:
                self._ftp.voidcmd("AUTH TLS")
            except ftplib.error_perm as error:
                raise TaskError(f"{self.address} does not offer TLS: {error}") from None
            self._set_control_socket(self._wrap_in_tls(server_socket))
        self._ftp.login(self._server.user, self._server.effective_password)
        if self._tls_context:
            self._ftp.voidcmd("PBSZ 0")
            self._ftp.voidcmd("PROT P")
        if self._ftp.encoding == "utf-8":
            with suppress(
                ftplib.error_perm, ftplib.error_temp
            ):  # most servers use UTF-8 by default
                self._ftp.sendcmd("OPTS UTF8 ON")
        self._ftp.voidcmd("TYPE I")
        self._home_directory = self._ftp.pwd()

    @_run_in_thread
    def close(self) -> None:
        with self._exit_stack:
            if self._ftp.sock:
                with suppress(*self.protocol_errors):
                    self._ftp.putcmd("QUIT")
            self._ftp.close()

    @_run_in_thread
    def list_names(self, directory: PurePosixPath) -> list[str]:
        with self._use_directory(directory):
            names = [line.removeprefix("./") for line in self._read_listing("NLST")]
            if any(name.startswith("/") for name in names):  # some servers list absolute paths
                prefix = f"{self._ftp.pwd().rstrip('/')}/"
                names = [name.removeprefix(prefix) for name in names]
        return [name.removesuffix("/") for name in names]

    @_run_in_thread
    def list_subdirectories(self, directory: PurePosixPath) -> set[str]:
        lines = []
        with self._use_directory(directory), suppress(ftplib.error_perm):
            lines = self._read_listing("LIST")
        return parse_directory_names(lines)

    @_run_in_thread
    def get_status(self, path: PurePosixPath) -> PathStatus:
        try:
            return PathStatus("file", self._ftp.size(str(path)))
        except ftplib.error_perm as error:
            if str(error).startswith("530"):  # not logged in
                raise
            reply = str(error)
        if self._is_directory(path):
            return PathStatus("directory")
        return classify_size_error(reply)

    @_run_in_thread
    def is_directory(self, path: PurePosixPath) -> bool:
        return self._is_directory(path)

    @_run_in_thread
    def download(
        self, path: PurePosixPath, size: int | None, file: Path, on_progress: ProgressCallback
    ) -> int:
        with file.open("wb") as writer, self._use_transfer_type(is_binary=self.is_binary):
            self._receive_data(f"RETR {path}", lambda chunk: on_progress(writer.write(chunk)))
            return writer.tell()

    @_run_in_thread
    def upload(self, file: Path, path: PurePosixPath, on_progress: ProgressCallback) -> None:
        with (
            file.open("rb") as reader,
            self._use_transfer_type(is_binary=self.is_binary),
            self._open_data_connection(f"STOR {path}") as data_socket,
        ):
            while chunk := reader.read(_SEND_BYTES):
                data_socket.sendall(chunk if self.is_binary else _convert_to_crlf(chunk, reader))
                on_progress(len(chunk))

    @_run_in_thread
    def rename(self, path: PurePosixPath, target: PurePosixPath) -> None:
        try:
            self._ftp.rename(str(path), str(target))
        except ftplib.error_perm as error:
            if is_unsupported_command(str(error)):
                raise RenameUnsupportedError(str(error)) from None
            raise

    @_run_in_thread
    def delete(self, path: PurePosixPath) -> None:
        self._ftp.delete(str(path))

    @_run_in_thread
    def make_directory(self, path: PurePosixPath) -> None:
        self._ftp.mkd(str(path))

    @_run_in_thread
    def remove_directory(self, path: PurePosixPath) -> None:
        self._ftp.rmd(str(path))

    def _clear_tls_errors(self) -> None:
        """Clear this thread's OpenSSL error queue, by starting a handshake in memory.

        `ssl` leaves the error of a failed read or write in the queue, and raises it again for the
        thread's next read on any connection: https://github.com/python/cpython/issues/148594.
        """
        if self._tls_context:
            handshake = self._tls_context.wrap_bio(
                ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname=self._server.host
            )
            with suppress(ssl.SSLWantReadError):
                handshake.do_handshake()

    def _is_directory(self, path: PurePosixPath) -> bool:
        try:
            with self._use_directory(path):
                return True
        except ftplib.error_perm:
            return False

    def _read_listing(self, command: str) -> list[str]:
        """Return the output lines of `command`. Servers differ in how they treat a path in it."""
        listing = bytearray()
        try:
            with self._use_transfer_type(is_binary=False):
                self._receive_data(command, listing.extend)
        except ftplib.Error as error:
            if listing or not is_empty_listing(str(error)):
                raise
        lines = listing.decode(self._ftp.encoding, "surrogateescape").split("\n")
        return [line.removesuffix("\r") for line in lines if line.strip()]

    @contextmanager
    def _use_directory(self, directory: PurePosixPath) -> Iterator[None]:
        self._ftp.cwd(str(directory))
        with self._send_on_exit(f"CWD {self._home_directory or '.'}"):
            yield

    @contextmanager
    def _use_transfer_type(self, *, is_binary: bool) -> Iterator[None]:
        """Use ASCII mode only for the block, since servers reject SIZE in it."""
        with ExitStack() as stack:
            if not is_binary:
                self._ftp.voidcmd("TYPE A")
                stack.enter_context(self._send_on_exit("TYPE I"))
            yield

    @contextmanager
    def _send_on_exit(self, command: str) -> Iterator[None]:
        """Send `command` after the block, unless a network error has made the login unusable."""
        try:
            yield
        except ftplib.Error:
            with suppress(*self.protocol_errors):
                self._ftp.voidcmd(command)
            raise
        self._ftp.voidcmd(command)

    def _set_control_socket(self, control_socket: socket.socket) -> None:
        if self._ftp.file:
            self._ftp.file.close()
        self._ftp.sock = control_socket
        # The text of a reply may be in the server's language, and not in the encoding of names.
        self._ftp.file = control_socket.makefile(
            "r", encoding=self._ftp.encoding, errors="backslashreplace"
        )

    def _wrap_in_tls(self, tcp_socket: socket.socket) -> socket.socket:
        if not self._tls_context:
            return tcp_socket
        # Many servers require a data connection to resume the control connection's TLS session.
        tls_session = getattr(self._ftp.sock, "session", None)
        return self._tls_context.wrap_socket(
            tcp_socket, server_hostname=self._server.host, session=tls_session
        )

    def _enter_passive_mode(self) -> tuple[str, int]:
        """Return the address for a data connection. A host in the server's reply is ignored."""
        try:
            return self._ftp.makepasv()
        except ftplib.error_perm:  # some servers have only the extended command, even for IPv4
            assert self._ftp.sock
            return ftplib.parse229(self._ftp.sendcmd("EPSV"), self._ftp.sock.getpeername())

    @contextmanager
    def _open_data_connection(self, command: str) -> Iterator[socket.socket]:
        """Replace `FTP.transfercmd`, which can neither resume a TLS session nor be interrupted."""
        address = self._enter_passive_mode()
        with ExitStack() as stack:
            data_socket = stack.enter_context(socket.socket(self._ftp.af))
            data_socket.settimeout(self._server.timeout)
            # Nagle's algorithm would delay the TLS handshake of each file by 40 ms.
            data_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stack.enter_context(self._interrupter.register_socket(data_socket))
            data_socket.connect(address)
            reply = self._ftp.sendcmd(command)
            if reply.startswith(("226", "250")):  # a final reply, so no data follows
                raise ftplib.error_reply(reply)
            if reply.startswith("2"):
                self._ftp.getresp()  # some servers reply 200 before 150
            data_socket = stack.enter_context(self._wrap_in_tls(data_socket))
            yield data_socket
            if isinstance(data_socket, ssl.SSLSocket):
                try:
                    data_socket.unwrap()
                except OSError:  # the final reply and the size check detect a truncation
                    self._clear_tls_errors()
        self._ftp.voidresp()

    def _receive_data(self, command: str, write: Callable[[bytes], object]) -> None:
        with self._open_data_connection(command) as data_socket:
            while chunk := data_socket.recv(_RECEIVE_BYTES):
                write(chunk)


def _convert_to_crlf(chunk: bytes, reader: BinaryIO) -> bytes:
    """Return `chunk` with CRLF line endings, extended from `reader` so that no CRLF is split."""
    if chunk.endswith(b"\r"):
        next_byte = reader.read(1)
        if next_byte == b"\n":
            chunk += next_byte
        else:
            reader.seek(-len(next_byte), os.SEEK_CUR)
    return chunk.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
