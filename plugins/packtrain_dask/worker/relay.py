"""Relaying bytes between a child process on a Dask worker and its parent."""

import asyncio
from contextlib import suppress

import anyio

from packtrain.executors import Launched
from packtrain_dask.protocol import MessageStream, MessageType
from packtrain_dask.worker.pool_thread import PoolThread

_CHUNK_SIZE = 1 << 20
_MAX_UNACKNOWLEDGED_CHUNKS = 4


class Relay:
    """Connects `process` to the parent at the other end of `stream`.

    It releases `thread` while the child is idle. `lost_after` is the parent's timeout for a silent
    worker.
    """

    def __init__(
        self, stream: MessageStream, process: Launched, thread: PoolThread, lost_after: float
    ) -> None:
        self._stream = stream
        self._process = process
        self._thread = thread
        # It expires well before the parent's timeout, so that a retry never overlaps this child.
        self._lease_seconds = lost_after * 2 / 3
        self._output_window = anyio.Semaphore(_MAX_UNACKNOWLEDGED_CHUNKS)
        self._has_ended = False

    async def run(self) -> None:
        """Relay until the parent disconnects or misses its heartbeats, then kill the process."""
        async with anyio.create_task_group() as senders:
            senders.start_soon(self._send_heartbeats)
            senders.start_soon(self._send_bytes)
            senders.start_soon(self._send_output)
            senders.start_soon(self._send_exit)
            try:
                with suppress(TimeoutError):
                    await self._receive_messages()
            finally:
                self._kill()
                self._stream.close()
                senders.cancel_scope.cancel()

    async def _receive_messages(self) -> None:
        async with asyncio.timeout(self._lease_seconds) as lease:
            async for message_type, content in self._stream:
                match message_type:
                    case MessageType.DATA if not self._process.writer.is_closing():
                        self._thread.reacquire()
                        self._process.writer.write(content)
                    case MessageType.RELEASE_THREAD:
                        self._thread.release()
                    case MessageType.HEARTBEAT:
                        lease.reschedule(content + self._lease_seconds)
                    case MessageType.OUTPUT:
                        self._output_window.release()
                    case MessageType.KILL:
                        self._kill()

    def _kill(self) -> None:
        if not self._has_ended:  # its process id may have been reused
            self._process.kill()

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._lease_seconds / 8)
            self._stream.send(MessageType.HEARTBEAT, asyncio.get_running_loop().time())

    async def _send_bytes(self) -> None:
        with suppress(OSError):
            while data := await self._process.reader.read(_CHUNK_SIZE):
                self._stream.send_bytes(data)
        self._stream.send(MessageType.DATA, b"")

    async def _send_output(self) -> None:
        with suppress(OSError):
            while chunk := await self._process.read_output():
                self._stream.send(MessageType.OUTPUT, chunk)
                await self._output_window.acquire()
        self._stream.send(MessageType.OUTPUT, b"")

    async def _send_exit(self) -> None:
        description = await self._process.ending()
        self._has_ended = True
        self._stream.send(MessageType.EXITED, description)
