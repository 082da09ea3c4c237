"""The parent's end of a task in a child process: it handles messages with the real context."""

import asyncio
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from packtrain.contracts import Context
from packtrain.executors.rpc import messages
from packtrain.executors.rpc.channel import deserialize
from packtrain.executors.rpc.messages import Message
from packtrain.model.values.increment import Increment


class _ConcurrentWriteError(Exception):
    """Another task wrote the variable between `BeginUpdate` and `CompareAndSwap`."""


class ContextServer:
    """Handles the messages of one task's `ContextProxy` by calling `ctx`."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._sessions: list[Any] = []
        self._values_read_by_thread: dict[int, Any] = {}
        self._idle_stack: AsyncExitStack | None = None
        self._running_calls: set[asyncio.Task[Any]] = set()

    @property
    def is_waiting(self) -> bool:
        """True if the task is waiting for a reply, or is inside `ctx.idle()`."""
        return bool(self._running_calls or self._idle_stack)

    def handle(self, message: Message[Any]) -> Any:
        """Return the reply to `message`, or an asyncio task that computes it."""
        result = self.dispatch(message)
        if not isinstance(result, Coroutine):
            return result
        task = asyncio.create_task(result)
        self._running_calls.add(task)
        task.add_done_callback(self._running_calls.discard)
        return task

    def dispatch(self, message: Message[Any]) -> Any:
        """Return the reply to `message`, or a coroutine. Subclasses add message types."""
        ctx = self.ctx
        match message:
            case messages.GetValue(namespace, name):
                return getattr(ctx, namespace)[name]
            case messages.SetVariable(name, value):
                ctx.variables[name] = value
                return None
            case messages.WriteLog(level, text, fields):
                return ctx.log.write(level, text, fields)
            case messages.ReportProgress(counts):
                return ctx.progress(counts)
            case messages.CallSession(session_id, method_name, arguments, keywords):
                return getattr(self._sessions[session_id], method_name)(*arguments, **keywords)
            case messages.OpenSession():
                return self._open_session(message)
            case messages.GetConnectionSettings(name):
                return ctx.connection_settings(name)
            case messages.ListNames(namespace):
                return list(getattr(ctx, namespace))
            case messages.AssignVariable(name, formula):
                return ctx.variables.assign(name, formula)
            case messages.CheckVariable(name, formula):
                return ctx.variables.check(name, formula)
            case messages.ReadReference(reference):
                return ctx.variables.read(reference)
            case messages.BeginUpdate(name, thread_id):
                self._values_read_by_thread[thread_id] = ctx.variables[name]
                return self._values_read_by_thread[thread_id]
            case messages.CompareAndSwap():
                return self._compare_and_swap(message)
            case messages.WaitForLogCapacity():
                return ctx.log.wait_for_capacity()
            case messages.IsSecret(text):
                return ctx.is_secret(text)
            case messages.MaskValues(values):
                return ctx.mask_values(values)
            case messages.ReserveMemory(byte_count):
                return ctx.reserve_memory(byte_count)
            case messages.ReleaseMemory(byte_count):
                return ctx.release_memory(byte_count)
            case messages.StageFile():
                return self.stage_file(message)
            case messages.CreateStagingDirectory(parent):
                return ctx.create_staging_directory(parent)
            case messages.StageChanges(changes, defer):
                return ctx.stage_changes(changes, defer=defer)
            case messages.RecordInputs(versions, listing):
                return ctx.record_inputs(versions, listing)
            case messages.GetFileStates(versions):
                return ctx.get_file_states(versions)
            case messages.Remember(value):
                return ctx.remember(value)
            case messages.Recall():
                return ctx.recall()
            case messages.SendSignal(name, payload, key):
                return ctx.send_signal(name, payload, key=key)
            case messages.CheckWait(notify):
                return ctx.check_wait(notify=notify)
            case messages.WaitForSignal(name):
                return ctx.wait_for_signal(name)
            case messages.WaitForApproval(text, notify):
                return ctx.wait_for_approval(text, notify=notify)
            case messages.BeginIdle():
                return self._begin_idle()
            case messages.EndIdle():
                return self._end_idle()
        raise TypeError(f"unexpected message type {type(message).__name__}")

    async def finalize(self, *, has_succeeded: bool) -> None:
        """Cancel unfinished calls, so that none uses a session during the commit or rollback."""
        for task in self._running_calls:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._running_calls, return_exceptions=True)

    async def stage_file(self, request: messages.StageFile) -> Path:
        """Return the path that the child writes instead of `request.path`."""
        return await self.ctx.stage_file(
            request.path, append=request.append, header=request.header, merge=request.merge
        )

    def _compare_and_swap(self, request: messages.CompareAndSwap) -> tuple[bool, Any]:
        expected_value = self._values_read_by_thread.pop(request.thread_id)
        is_first_call = True

        def compute_value(current_value: Any) -> Any:
            nonlocal is_first_call
            if not is_first_call:
                return _replay_update(request, current_value)
            is_first_call = False
            if current_value is not expected_value:
                raise _ConcurrentWriteError
            return request.new_value

        try:
            return True, self.ctx.variables.update(request.name, compute_value)
        except _ConcurrentWriteError:
            return False, None

    async def _open_session(self, request: messages.OpenSession) -> tuple[int, type]:
        async with self.ctx.connection(
            request.name, writes=request.writes, autocommit=request.autocommit
        ) as session:
            if session not in self._sessions:
                self._sessions.append(session)
            return self._sessions.index(session), type(session)

    async def _begin_idle(self) -> None:
        self._idle_stack = self._idle_stack or AsyncExitStack()
        await self._idle_stack.enter_async_context(self.ctx.idle())

    async def _end_idle(self) -> None:
        idle_stack = self._idle_stack
        self._idle_stack = None
        if idle_stack:
            await idle_stack.aclose()


def _replay_update(request: messages.CompareAndSwap, current_value: Any) -> Any:
    """Apply the update of `request` to `current_value`, without the child, which may be gone."""
    if isinstance(request.replay, Increment):
        return current_value + request.replay.amount
    if request.replay:
        return deserialize(request.replay)(current_value)
    return request.new_value
