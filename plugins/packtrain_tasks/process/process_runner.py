"""Running a program as a child process, and terminating it together with its descendants."""

import asyncio
import math
import os
import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

lazy import anyio
lazy from anyio.abc import ByteReceiveStream, ByteSendStream, Process

from packtrain import Context, TaskError, system
from packtrain.concurrency import wait_shielded
from packtrain_tasks.process.output import OutputSink

_LINGER_SECONDS = 1.0
"""How long descendants may keep the output pipes open after the program has exited."""
_KILL_TIMEOUT = 5.0
_MIN_POLL_INTERVAL = 0.002
_MAX_POLL_INTERVAL = 0.1
_DRAIN_POLL_COUNT = 10
_READ_AHEAD_SIZE = 512 << 10
"""More than a full pipe and the buffer of its stream can contain."""
_ARGUMENT = re.compile(r'(?:\\\\|\\"|"(?:\\\\|\\"|[^"])*"?|[^\s"])+')
_ARGUMENT_TOKEN = re.compile(r'(?P<backslashes>\\*)"|\\+|[^"\\]+')


class ProcessRunner:
    """Runs one program in a new session, with `stdin` as its input.

    After a cancellation, or an exit status outside `success_codes`, the session receives SIGTERM,
    and SIGKILL `grace` seconds later. A watchdog kills it if this process dies.
    """

    def __init__(
        self, ctx: Context, stdin: bytes, success_codes: Container[int | None], grace: float
    ) -> None:
        self._ctx = ctx
        self._stdin = stdin
        self._success_codes = success_codes
        self._grace = grace
        self._wait_scope = anyio.CancelScope()
        """Cancelled to stop waiting for the program, and terminate it."""

    async def run(
        self,
        command: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        stdout: OutputSink,
        stderr: OutputSink,
    ) -> int:
        """Run `command` in `cwd`, with `env` added to the environment, and return its exit status.

        Output goes to `stdout` and `stderr`. The program has exited when this returns or raises.
        """
        # A separate task, which is never cancelled, so that no step of the shutdown is skipped.
        task = asyncio.ensure_future(self._run_process(command, cwd, env, stdout, stderr))
        return await wait_shielded(task, interrupt=self._wait_scope.cancel)

    async def _run_process(
        self,
        command: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        stdout: OutputSink,
        stderr: OutputSink,
    ) -> int:
        with system.start_watchdog() as watchdog:
            async with await anyio.open_process(
                command,
                stdin=PIPE if self._stdin else DEVNULL,
                cwd=cwd,
                env={**os.environ, "PWD": str(cwd), **env, **watchdog.environment},
                start_new_session=True,
            ) as process:
                watchdog.watch(process.pid)
                assert process.stdout
                assert process.stderr
                readers = [
                    _PipeReader(process.stdout, stdout, self._wait_scope),
                    _PipeReader(process.stderr, stderr, self._wait_scope),
                ]
                await self._communicate(process, readers)
        for reader in readers:
            if reader.error:
                raise reader.error
        return await process.wait()

    async def _communicate(self, process: Process, readers: Sequence[_PipeReader]) -> None:
        """Transfer input and output until `process` has exited and its output is consumed."""
        async with anyio.create_task_group() as output_tasks:
            for reader in readers:
                output_tasks.start_soon(reader.read_pipe)
                output_tasks.start_soon(reader.write_to_sink)
            async with anyio.create_task_group() as input_tasks:
                if process.stdin:
                    input_tasks.start_soon(_write_input, process.stdin, self._stdin)
                await self._supervise(process, readers)
                input_tasks.cancel_scope.cancel()  # the program need not read its input
            for reader in readers:
                output_tasks.start_soon(reader.close)

    async def _supervise(self, process: Process, readers: Sequence[_PipeReader]) -> None:
        """Wait for `process` to exit, then terminate whatever must not outlive it."""
        with self._wait_scope:
            await process.wait()
            for reader in readers:
                reader.allow_read_ahead()
            with anyio.move_on_after(_LINGER_SECONDS):
                for reader in readers:
                    await reader.closed.wait()
        has_open_pipe = not all(reader.closed.is_set() for reader in readers)
        if self._wait_scope.cancel_called or process.returncode not in self._success_codes:
            for reader in readers:
                reader.allow_read_ahead()  # a slow sink must not block a graceful exit
            await self._terminate_session(process)
        elif has_open_pipe and await self._is_session_alive(process):
            self._ctx.log.warning(
                "stopping what the program left running with its output still open; "
                "redirect the output of any process that should continue"
            )
            await self._terminate_session(process)

    async def _terminate_session(self, process: Process) -> None:
        await self._ctx.in_thread(partial(system.stop_group, process.pid, force=False))
        if not await self._wait_for_session_exit(process, self._grace):
            await self._ctx.in_thread(partial(system.stop_group, process.pid, force=True))
            await self._wait_for_session_exit(process, _KILL_TIMEOUT)

    async def _wait_for_session_exit(self, process: Process, timeout_seconds: float) -> bool:
        deadline = anyio.current_time() + timeout_seconds
        poll_interval = _MIN_POLL_INTERVAL
        while await self._is_session_alive(process):
            if anyio.current_time() > deadline:
                return False
            poll_interval = min(poll_interval * 2, _MAX_POLL_INTERVAL)
            await anyio.sleep(poll_interval)
        return True

    async def _is_session_alive(self, process: Process) -> bool:
        if process.returncode is None:
            return True
        return await self._ctx.in_thread(system.is_group_alive, process.pid)


async def _write_input(stdin: ByteSendStream, data: bytes) -> None:
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
        await stdin.send(data)
        await stdin.aclose()


class _PipeReader:
    """Reads `pipe` no faster than `sink` consumes it, so that a slow sink blocks the program.

    If `sink` raises, this stores the exception in `error`, and cancels `wait_scope`.
    """

    def __init__(
        self, pipe: ByteReceiveStream, sink: OutputSink, wait_scope: anyio.CancelScope
    ) -> None:
        self.closed = anyio.Event()
        self.error: Exception | None = None
        self._pipe = pipe
        self._sink = sink
        self._wait_scope = wait_scope
        self._read_scope = anyio.CancelScope()
        self._sender, self._receiver = anyio.create_memory_object_stream[bytes](math.inf)
        self._read_ahead_size = 0
        self._resumed = anyio.Event()

    async def read_pipe(self) -> None:
        with self._sender, self._read_scope, suppress(OSError):
            async for chunk in self._pipe:
                if not self.error:
                    self._sender.send_nowait(chunk)
                self._read_ahead_size -= len(chunk)
                if self._read_ahead_size < 0:
                    self._resumed = anyio.Event()
                    await self._resumed.wait()
        self.closed.set()

    async def write_to_sink(self) -> None:
        with self._receiver:
            try:
                async for chunk in self._receiver:
                    await self._sink.write(chunk)
                    self._resumed.set()
                await self._sink.write(b"")
                return
            except UnicodeError as error:  # UTF-16 with no byte-order mark
                self.error = TaskError(f"cannot read the output: {error}; check the 'encoding'")
            except Exception as error:
                self.error = error
        self._wait_scope.cancel()

    def allow_read_ahead(self) -> None:
        """Read what is buffered without waiting for the sink, to detect the end of the stream."""
        self._read_ahead_size = _READ_AHEAD_SIZE
        self._resumed.set()

    async def close(self) -> None:
        """Read what is buffered, without waiting for a detached process to close the pipe."""
        self.allow_read_ahead()
        # Polls are counted, not timed: a busy event loop must still get to read the pipe.
        for _ in range(_DRAIN_POLL_COUNT):
            if not self.closed.is_set():
                await anyio.sleep(_MIN_POLL_INTERVAL)
        self._read_scope.cancel()


def split_command_line(command_line: str) -> list[str]:
    """Split `command_line` into arguments, by the quoting rules of Windows programs."""
    return [_unquote(argument) for argument in _ARGUMENT.findall(command_line)]


def _unquote(argument: str) -> str:
    """A backslash is special only before a quote. Inside quotes, two quotes are a literal one."""
    text = ""
    is_quoted = False
    closing_quote_end = -1
    for token in _ARGUMENT_TOKEN.finditer(argument):
        if token["backslashes"] is None:
            text += token[0]
            continue
        backslash_count, is_escaped = divmod(len(token["backslashes"]), 2)
        text += "\\" * backslash_count
        if is_escaped or closing_quote_end == token.end() - 1:
            text += '"'
        if not is_escaped:
            is_quoted = not is_quoted
            closing_quote_end = -1 if is_quoted else token.end()
    return text
