"""The parent's handle on one child process: calls, output and termination."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from itertools import count
from typing import Any, Self

from packtrain.contracts import Logger
from packtrain.errors import TaskError, WorkerLostError
from packtrain.executors.parent.launchers import Launched, Launcher
from packtrain.executors.rpc.channel import Channel, ChannelClosedError, serialize
from packtrain.executors.rpc.messages import Envelope, Message

_OUTPUT_TAIL_LINES = 10
_MAX_LINE_BYTES = 1 << 17  # the log truncates a line further
_OUTPUT_DRAIN_TIMEOUT = 1

type MessageHandler = Callable[[Message[Any]], Any]


class WorkerProcess:
    """A running child process. Create it with `start`, and always `close` it."""

    def __init__(self, launched: Launched, exit_stack: AsyncExitStack, grace: float) -> None:
        self.has_ended = False
        self.launched = launched
        self._exit_stack = exit_stack
        self._grace = grace
        self._call_ids = count()
        self._handlers: dict[int, MessageHandler] = {}
        self._overdue_call_ids: set[int] = set()
        self._log: Logger | None = None
        self._output_tail: deque[str] = deque(maxlen=_OUTPUT_TAIL_LINES)
        self._channel = Channel(launched.reader, launched.writer, self._route_message)
        self._monitor_task = asyncio.create_task(self._monitor_process())

    @classmethod
    async def start(cls, launcher: Launcher, grace: float) -> Self:
        """Launch a process, which is killed if a cancelled call lasts `grace` more seconds."""
        exit_stack = AsyncExitStack()
        try:
            launched = await exit_stack.enter_async_context(launcher.launch())
        except OSError as error:
            raise WorkerLostError(f"cannot start a child process: {error}") from None
        return cls(launched, exit_stack, grace)

    async def send_request(
        self, request: Message[Any], handler: MessageHandler, log: Logger
    ) -> Any:
        """Send `request` and return the reply, or raise `WorkerLostError` if the process exits.

        Meanwhile, `handler` receives the child's messages for this request, and `log` its output.
        """
        call_id = next(self._call_ids)
        self._handlers[call_id] = handler
        self._log = log
        grace_timer: asyncio.TimerHandle | None = None

        def start_grace_timer() -> None:
            nonlocal grace_timer
            loop = asyncio.get_running_loop()
            grace_timer = loop.call_later(self._grace, self._mark_overdue, call_id)

        try:
            payload = serialize(Envelope(call_id, request))
            return await self._channel.call(payload, on_cancel=start_grace_timer)
        except ChannelClosedError:
            raise WorkerLostError(await asyncio.shield(self._monitor_task)) from None
        finally:
            if grace_timer:
                grace_timer.cancel()
            del self._handlers[call_id]
            self._kill_if_only_overdue()

    def _route_message(self, envelope: Envelope) -> Any:
        if envelope.call_id not in self._handlers:
            raise TaskError("this context belongs to a task that has ended")
        return self._handlers[envelope.call_id](envelope.message)

    def _mark_overdue(self, call_id: int) -> None:
        self._overdue_call_ids.add(call_id)
        self._kill_if_only_overdue()

    def _kill_if_only_overdue(self) -> None:
        """Kill the process of a task that ignores its cancellation, once no other task uses it."""
        if self._handlers and self._handlers.keys() <= self._overdue_call_ids:
            self._kill()

    def _kill(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.launched.kill()

    async def _monitor_process(self) -> str:
        """Read the channel and the output until the process exits, and describe the exit."""
        readers = asyncio.gather(self._channel.listen(), self._relay_output())
        description = await self.launched.ending()
        self.has_ended = True
        with suppress(TimeoutError):  # a process that it detached may hold its output open
            await asyncio.wait_for(readers, _OUTPUT_DRAIN_TIMEOUT)
        if self._output_tail:
            description += "; its last output:\n" + "\n".join(self._output_tail)
        return description

    async def _relay_output(self) -> None:
        partial_line = b""
        with suppress(OSError):
            while chunk := await self.launched.read_output():
                lines = (partial_line + chunk).split(b"\n")
                partial_line = lines.pop()[:_MAX_LINE_BYTES]
                await self._log_lines(lines)
        await self._log_lines([partial_line])

    async def _log_lines(self, lines: list[bytes]) -> None:
        for line in filter(bytes.strip, lines):
            text = line.decode(errors="backslashreplace").rstrip()
            self._output_tail.append(text)
            if self._log:
                self._log.info(text, stream="stdout")
        if self._log:
            await self._log.wait_for_capacity()

    async def close(self) -> None:
        """Kill the process, wait for its exit and release the launcher's resources."""
        self._channel.close()
        self._kill()
        async with self._exit_stack:
            await self._monitor_task
