"""Launchers of child processes: by a fork server where the platform has `fork`, or by spawning."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from packtrain import system
from packtrain.errors import WorkerLostError
from packtrain.executors.rpc.channel import Writer, encode_notification, serialize
from packtrain.executors.rpc.messages import SetEnvironment

# -P keeps the working directory's files from shadowing modules, and -u shows prints at once.
_PYTHON_COMMAND = (sys.executable, "-P", "-u", "-m")
_CHUNK_SIZE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Launched:
    """A child process on any machine. `reader` and `writer` transport opaque bytes."""

    reader: asyncio.StreamReader
    writer: Writer
    read_output: Callable[[], Awaitable[bytes]]
    """Returns the next chunk of its stdout and stderr, or `b""` at their end."""
    ending: Callable[[], Awaitable[str]]
    """Waits for its exit, and returns a description of it for an error message."""
    kill: Callable[[], None]
    scratch: str | None = None
    """On another machine, a private directory that outlives it, for copies of projects' Python."""


class Launcher(Protocol):
    """Starts child processes. A custom executor implements this."""

    def launch(self) -> AbstractAsyncContextManager[Launched]:
        """Return a context manager that starts one process and releases it on exit."""


@asynccontextmanager
async def _open_streams(
    stream_socket: socket.socket,
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    reader, writer = await asyncio.open_connection(sock=stream_socket)
    try:
        yield reader, writer
    finally:
        writer.close()


@asynccontextmanager
async def _connect_child(
    pid: int,
    channel_socket: socket.socket,
    output: asyncio.StreamReader,
    wait_for_exit: Callable[[], Awaitable[int | None]],
) -> AsyncIterator[Launched]:
    """Open the channel to the process `pid`, and send it this process's environment."""

    async def describe_exit() -> str:
        status = await wait_for_exit()
        if status is None:
            return "the child process was lost"
        return f"the child process {system.describe_exit(status)}"

    async with _open_streams(channel_socket) as (reader, writer):
        message = SetEnvironment(dict(os.environ), os.getcwd(), sys.path)  # noqa: PTH109
        writer.write(encode_notification(serialize(message)))
        yield Launched(
            reader=reader,
            writer=writer,
            read_output=partial(output.read, _CHUNK_SIZE),
            ending=describe_exit,
            kill=partial(system.kill_group, pid),
        )


async def _read_integer(reader: asyncio.StreamReader) -> int | None:
    line = await reader.readline()
    return int(line) if line else None


class _ServerProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    control_socket: socket.socket


class ForkServer:
    """Forks each child from a server process, which imports the modules in `preload` once."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._preload = preload
        self._server: _ServerProcess | None = None

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Launched]:
        with ExitStack() as parent_sockets:
            channel_socket, output_socket, status_socket = self._request_fork(parent_sockets)
            async with (
                _open_streams(output_socket) as (output, _),
                _open_streams(status_socket) as (status_reader, _),
            ):
                read_status = partial(_read_integer, status_reader)
                pid = await read_status()
                if pid is None:
                    message = "the server that starts child processes has stopped"
                    if self._preload:
                        message += f"; can it import {', '.join(self._preload)}?"
                    raise WorkerLostError(message)
                async with _connect_child(pid, channel_socket, output, read_status) as launched:
                    yield launched

    def _request_fork(self, exit_stack: ExitStack) -> list[socket.socket]:
        """Request a child. Return its channel, output and status sockets, owned by `exit_stack`."""
        parent_sockets = []
        descriptors = []
        with ExitStack() as child_sockets:
            for _ in range(3):
                parent_socket, child_socket = socket.socketpair()
                parent_sockets.append(exit_stack.enter_context(parent_socket))
                descriptors.append(child_sockets.enter_context(child_socket).fileno())
            socket.send_fds(self._get_control_socket(), [b"!"], descriptors)
        return parent_sockets

    def _get_control_socket(self) -> socket.socket:
        """Return the socket to the server, which is started if it is not running."""
        if self._server and self._server.process.poll() is not None:
            self._server.control_socket.close()
            self._server = None
        if self._server is None:
            control_socket, child_socket = socket.socketpair()
            with child_socket:
                process = subprocess.Popen(
                    [
                        *_PYTHON_COMMAND,
                        "packtrain.executors.child.fork_server",
                        str(child_socket.fileno()),
                        *self._preload,
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[child_socket.fileno()],
                    env=_build_environment(),
                    start_new_session=True,
                )
            self._server = _ServerProcess(process, control_socket)
        return self._server.control_socket

    async def close(self) -> None:
        """Kill the server and wait for its exit."""
        if self._server:
            process, control_socket = self._server
            control_socket.close()
            process.kill()  # its children have exited, and it has nothing to save
            while process.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.002)


class Spawner:
    """Starts a new interpreter for each child."""

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Launched]:
        channel_socket, child_socket = socket.socketpair()
        with channel_socket:
            with child_socket:
                process = await asyncio.create_subprocess_exec(
                    *_PYTHON_COMMAND,
                    "packtrain.executors.child.main",
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[child_socket.fileno()] if os.name == "posix" else (),
                    env=_build_environment(),
                    start_new_session=True,
                )
                assert process.stdin
                assert process.stdout
                process.stdin.write(system.share_socket(child_socket, process.pid) + b"\n")
                process.stdin.close()
            try:
                async with _connect_child(
                    process.pid, channel_socket, process.stdout, process.wait
                ) as launched:
                    yield launched
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()

    async def close(self) -> None:
        """Do nothing, since the children share no resources."""


type LocalLauncher = ForkServer | Spawner


def local_launcher(preload: Sequence[str] = ()) -> LocalLauncher:
    """Return this platform's fastest launcher. A fork server imports `preload` in advance."""
    return ForkServer(preload) if hasattr(os, "fork") else Spawner()


def _build_environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
