"""The protocol-independent interface of a client for a file server."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal, NamedTuple

from packtrain import TaskError
from packtrain.contracts.network_connection import ServerConnection, format_os_error

type ThreadRunner = Callable[..., Awaitable[Any]]
"""`Context.in_thread` or `run_in_thread`."""

type ProgressCallback = Callable[[int], object]
"""Receives the number of bytes transferred since its previous call, on any thread."""


class RenameUnsupportedError(TaskError):
    """The server does not implement renaming. A rename that it only denies is another error."""


class PathStatus(NamedTuple):
    """The server's answer to a query about one path."""

    kind: Literal["file", "directory", "missing", "failed", "denied", "unsupported"]
    """The last three do not say whether the path exists. `failed` is an error with no known cause,
    which many servers return for a missing file."""
    size: int | None = None
    reply: str = ""

    @property
    def is_hidden(self) -> bool:
        """True if the server would give this answer whether or not the path exists."""
        return self.kind in ("denied", "unsupported")


class FileClient(ABC):
    """One login to `server`. Blocking work goes through `in_thread`.

    After a cancellation or a failed transfer, only `close` may be called.
    """

    protocol_errors: ClassVar[tuple[type[Exception], ...]]
    """The exceptions that the protocol's library raises for a server or network failure."""

    rejection_errors: ClassVar[tuple[type[Exception], ...]]
    """Those of `protocol_errors` that are the server's permanent refusal of one request."""

    def __init__(self, server: ServerConnection, in_thread: ThreadRunner) -> None:
        self.address = server.display_address
        self.is_binary = True
        """False in ASCII mode, where a file's local and remote sizes may differ."""
        self._server = server
        self._in_thread = in_thread

    def enable_ascii_mode(self) -> None:
        """Make the server send and receive files as text with CRLF line endings."""
        raise TaskError("'ascii' is for FTP only")

    @abstractmethod
    async def log_in(self, server_socket: socket.socket) -> None:
        """Perform the handshake and authentication on the connected `server_socket`."""

    @abstractmethod
    async def close(self) -> None:
        """Disconnect. This is also valid after `log_in` has failed."""

    @abstractmethod
    async def list_names(self, directory: PurePosixPath) -> list[str]:
        """Return the names that the server lists in `directory`. They are untrusted input."""

    @abstractmethod
    async def list_subdirectories(self, directory: PurePosixPath) -> set[str]:
        """Return the names that the listing of `directory` marks as directories."""

    @abstractmethod
    async def get_status(self, path: PurePosixPath) -> PathStatus:
        """Return the type of `path`, and its size if it is a file and the server reports one."""

    @abstractmethod
    async def is_directory(self, path: PurePosixPath) -> bool:
        """Return True if `path` exists and is a directory."""

    @abstractmethod
    async def download(
        self, path: PurePosixPath, size: int | None, file: Path, on_progress: ProgressCallback
    ) -> int:
        """Copy `path`, to its end, to `file`. `size` is a hint. Return the bytes written."""

    @abstractmethod
    async def upload(self, file: Path, path: PurePosixPath, on_progress: ProgressCallback) -> None:
        """Copy the local `file` to `path`."""

    @abstractmethod
    async def rename(self, path: PurePosixPath, target: PurePosixPath) -> None:
        """Rename `path` to `target`, or raise `RenameUnsupportedError`.

        Servers differ in whether this replaces an existing file.
        """

    @abstractmethod
    async def delete(self, path: PurePosixPath) -> None:
        """Delete the file `path`."""

    @abstractmethod
    async def make_directory(self, path: PurePosixPath) -> None:
        """Create the directory `path`, whose parent must exist."""

    @abstractmethod
    async def remove_directory(self, path: PurePosixPath) -> None:
        """Remove the empty directory `path`."""

    async def make_directories(self, path: PurePosixPath) -> None:
        """Create the directory `path` and its parents, unless they exist."""
        if not path.name or await self.is_directory(path):
            return
        await self.make_directories(path.parent)
        try:
            await self.make_directory(path)
        except self.protocol_errors:
            if not await self.is_directory(path):  # a parallel task may have created it
                raise

    async def replace(self, path: PurePosixPath, target: PurePosixPath) -> None:
        """Rename `path` to `target`, replacing an existing file.

        If the server's rename does not replace files, the old file is retained as a backup until
        the new one has its name.
        """
        try:
            await self.rename(path, target)
            return
        except self.protocol_errors as rename_error:
            status = await self.get_status(target)
            if status.kind != "file" and not status.is_hidden:
                raise
            backup = path.with_suffix(".old")
            with suppress(*self.protocol_errors):  # it exists only after an interrupted attempt
                await self.delete(backup)
            try:
                await self.rename(target, backup)
            except self.protocol_errors:
                raise rename_error from None
        try:
            await self.rename(path, target)
        except self.protocol_errors:
            await self.rename(backup, target)
            raise
        await self.delete(backup)

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Raise the `protocol_errors` of the block as a `TaskError` that names `action`."""
        try:
            yield
        except self.protocol_errors as error:
            raise TaskError(f"{self.address}: cannot {action}: {format_os_error(error)}") from None
