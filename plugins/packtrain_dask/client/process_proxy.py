"""The parent's proxy for a child process on a Dask worker."""

import asyncio
from collections.abc import Callable

from packtrain.executors import Launched
from packtrain_dask.protocol import MessageStream, MessageType

_POLL_INTERVAL = 0.1
_IDLE_POLLS_BEFORE_RELEASE = 2


class ProcessProxy:
    """Presents `stream`, to the worker at `address`, as the streams of a process.

    The worker is lost after `lost_after` seconds of silence. `is_waiting` returns whether the child
    is idle.
    """

    def __init__(
        self, stream: MessageStream, address: str, lost_after: float, is_waiting: Callable[[], bool]
    ) -> None:
        self._stream = stream
        self._address = address
        self._reader = asyncio.StreamReader()
        self._output: asyncio.Queue[bytes] = asyncio.Queue()
        self._exit_description: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._is_closing = False
        self._idle_poll_count = 0
        self._background_tasks = [
            asyncio.create_task(self._receive_messages(lost_after)),
            asyncio.create_task(self._release_thread_when_idle(is_waiting)),
        ]

    def to_launched(self, scratch: str) -> Launched:
        """Return the process as a `Launched`, with the worker's directory `scratch`."""
        return Launched(
            reader=self._reader,
            writer=self,
            read_output=self._read_output,
            ending=lambda: self._exit_description,
            kill=lambda: self._stream.send(MessageType.KILL),
            scratch=scratch,
        )

    def write(self, data: bytes) -> None:
        self._idle_poll_count = 0
        self._stream.send_bytes(data)

    def close(self) -> None:
        self._is_closing = True

    def is_closing(self) -> bool:
        return self._is_closing

    async def _read_output(self) -> bytes:
        if chunk := await self._output.get():
            self._stream.send(MessageType.OUTPUT)
        return chunk

    async def _receive_messages(self, lost_after: float) -> None:
        loop = asyncio.get_running_loop()
        cause = "its connection closed"
        try:
            async with asyncio.timeout(lost_after) as timeout:
                async for message_type, content in self._stream:
                    timeout.reschedule(loop.time() + lost_after)
                    self._handle_message(message_type, content)
        except TimeoutError:
            cause = f"it was silent for {lost_after:g}s"
        finally:
            # If the child is only suspended, none of its later messages may be handled.
            self._stream.close()
            self._reader.feed_eof()
            self._output.put_nowait(b"")
            if not self._exit_description.done():
                self._exit_description.set_result(
                    f"the Dask worker {self._address} was lost: {cause}"
                )

    def _handle_message(self, message_type: int, content: bytes) -> None:
        match message_type:
            case MessageType.DATA if content:
                self._reader.feed_data(content)
            case MessageType.DATA:
                self._reader.feed_eof()
            case MessageType.OUTPUT:
                self._output.put_nowait(content)
            case MessageType.HEARTBEAT:
                self._stream.send(MessageType.HEARTBEAT, content)
            case MessageType.EXITED:
                self._exit_description.set_result(
                    f"on the Dask worker {self._address}, {content!s}"
                )

    async def _release_thread_when_idle(self, is_waiting: Callable[[], bool]) -> None:
        """Release an idle child's thread, which its own child or a lock's holder may need."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            if is_waiting():
                self._idle_poll_count += 1
            else:
                self._idle_poll_count = 0
            if self._idle_poll_count == _IDLE_POLLS_BEFORE_RELEASE:
                self._stream.send(MessageType.RELEASE_THREAD)

    async def disconnect(self) -> None:
        """Close the stream, which makes the worker kill the process."""
        self._stream.close()
        for task in self._background_tasks:
            task.cancel()
        await asyncio.wait(self._background_tasks)
