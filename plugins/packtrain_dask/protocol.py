"""The connection between a parent and the Dask worker that hosts one of its children.

It goes directly to the worker's port, with the cluster's TLS settings, and bypasses the scheduler.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from enum import IntEnum
from functools import cache
from importlib.metadata import version
from typing import Any

from distributed.comm.core import Comm

PLUGIN_NAME = "packtrain"
"""The name of the handler on a worker, and of the topic on which reservations are offered."""

_CHUNK_SIZE = 1 << 22


class MessageType(IntEnum):
    """The first element of each message on a `MessageStream`."""

    DATA = 0  # bytes of the child's channel, in either direction; empty at end of stream
    HEARTBEAT = 1  # the worker's time, which the parent sends back
    OUTPUT = 2  # the child's output; the parent acknowledges each chunk with an empty one
    EXITED = 3  # a description of the child's exit
    KILL = 4
    RELEASE_THREAD = 5  # the child is idle, so another may use its Dask thread


@cache
def get_versions() -> str:
    """Return the versions that must be equal at both ends for pickling to work."""
    return f"packtrain {version('packtrain')} on Python {sys.version_info[0]}.{sys.version_info[1]}"


class MessageStream:
    """Sends messages over `comm` in order, and iterates over the received ones."""

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._send_queue: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._sender_task = asyncio.create_task(self._send_queued())

    def send(self, message_type: MessageType, content: Any = None) -> None:
        """Queue one message, without blocking."""
        self._send_queue.put_nowait((int(message_type), content))

    def send_bytes(self, data: bytes) -> None:
        """Queue `data` as `DATA` messages of limited size."""
        for start in range(0, len(data), _CHUNK_SIZE):
            self.send(MessageType.DATA, data[start : start + _CHUNK_SIZE])

    async def _send_queued(self) -> None:
        with suppress(OSError):  # the reader detects the closed connection
            while True:
                await self._comm.write(await self._send_queue.get())

    async def __aiter__(self) -> AsyncIterator[tuple[int, Any]]:
        """Yield each message's type and content, until the connection closes."""
        with suppress(OSError):
            while True:
                yield await self._comm.read()

    def close(self) -> None:
        self._sender_task.cancel()
        self._comm.abort()
