"""A child process: it executes the tasks that its parent sends, and exits with the parent.

Tasks run on the main thread's event loop. The channel has a dedicated thread and loop, so that
even an async task can block on a variable, and a blocked task cannot hide the parent's exit.
"""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Coroutine
from typing import Any, NoReturn

from packtrain import system, tracing
from packtrain.concurrency import ThreadPool
from packtrain.errors import RefusedError
from packtrain.executors.rpc.channel import Channel, make_serializable, serialize
from packtrain.executors.rpc.context_proxy import ContextProxy
from packtrain.executors.rpc.messages import (
    CallFunction,
    Envelope,
    ExecuteTask,
    Message,
    SetEnvironment,
)
from packtrain.loading import PluginCache


async def _run_on_loop[T](
    loop: asyncio.AbstractEventLoop,
    coroutine: Coroutine[Any, Any, T],
    cancel_event: threading.Event | None = None,
) -> T:
    """Run `coroutine` on another thread's `loop`.

    A cancellation sets `cancel_event`, is forwarded, and is raised once `coroutine` has stopped.
    """
    caller_loop = asyncio.get_running_loop()
    finished_task: asyncio.Future[asyncio.Task[T]] = caller_loop.create_future()
    task: asyncio.Task[T]

    def start_task() -> None:
        nonlocal task
        task = loop.create_task(coroutine)
        task.add_done_callback(
            lambda _: caller_loop.call_soon_threadsafe(finished_task.set_result, task)
        )

    def cancel_task() -> None:
        task.cancel()

    loop.call_soon_threadsafe(start_task)
    try:
        await asyncio.wait([finished_task])
    except asyncio.CancelledError:
        if cancel_event:
            cancel_event.set()
        loop.call_soon_threadsafe(cancel_task)
        await asyncio.wait([finished_task])
        raise
    return finished_task.result().result()


class _ChannelClient:
    """The `ParentClient` for the call `call_id`. Create it on the channel's event loop."""

    def __init__(self, channel: Channel, call_id: int) -> None:
        self._channel = channel
        self._channel_loop = asyncio.get_running_loop()
        self._call_id = call_id

    def notify(self, message: Message[None]) -> None:
        self._channel_loop.call_soon_threadsafe(self._channel.notify, self._serialize(message))

    def call_blocking(self, message: Message[Any]) -> Any:
        call = self._channel.call(self._serialize(message))
        return asyncio.run_coroutine_threadsafe(call, self._channel_loop).result()

    async def call(self, message: Message[Any]) -> Any:
        return await _run_on_loop(self._channel_loop, self._channel.call(self._serialize(message)))

    def _serialize(self, message: Message[Any]) -> bytes:
        return serialize(Envelope(self._call_id, message))


class _ChildProcess:
    def __init__(self) -> None:
        self.task_loop = asyncio.new_event_loop()
        self._plugin_cache = PluginCache()
        self._threads = ThreadPool()

    async def listen(self, parent_socket: socket.socket) -> NoReturn:
        """Handle messages until the parent disconnects, then kill the process group."""
        reader, writer = await asyncio.open_connection(sock=parent_socket)
        self._channel = Channel(reader, writer, self._dispatch)
        await self._channel.listen()
        system.kill_group(os.getpid())
        os._exit(1)

    def _dispatch(self, message: SetEnvironment | Envelope) -> Any:
        match message:
            case SetEnvironment():
                return _set_environment(message)
            case Envelope(call_id, ExecuteTask() as request):
                return self._execute_task(_ChannelClient(self._channel, call_id), request)
            case Envelope(call_id, CallFunction() as request):
                return self._call_function(_ChannelClient(self._channel, call_id), request)
        raise TypeError(f"unexpected message {message!r}")

    async def _execute_task(self, parent: _ChannelClient, request: ExecuteTask) -> None:
        ctx = request.proxy_type(parent, request.attributes, self._plugin_cache, self._threads)
        await _run_on_loop(self.task_loop, _run_phase(request, ctx), ctx.cancel_event)

    async def _call_function(self, parent: _ChannelClient, request: CallFunction) -> Any:
        return await _run_on_loop(self.task_loop, request.function(parent, *request.arguments))


def _set_environment(request: SetEnvironment) -> None:
    if request.variables != os.environ:
        os.environ.clear()
        os.environ.update(request.variables)
    os.chdir(request.working_directory)
    sys.path[:] = request.import_path


async def _run_phase(request: ExecuteTask, ctx: ContextProxy) -> None:
    try:
        await ctx.prepare()
        if request.traceparent:
            _continue_trace(request.traceparent, ctx)
        await getattr(request.task, request.phase)(ctx)
    except BaseException as error:
        raise make_serializable(error, ctx.path) from None
    finally:
        sys.stdout.flush()
        if request.traceparent:
            await ctx.in_thread(tracing.flush_spans, tracing.find_tracer_provider())


def _continue_trace(traceparent: str, ctx: ContextProxy) -> None:
    """A worker on another machine may lack the tracing setup, which must not fail the task."""
    try:
        tracing.set_up_tracing()
    except RefusedError as error:
        ctx.log.info(f"the task's own spans are not exported: {error}")
    if tracing.is_opentelemetry_installed():
        tracing.attach_traceparent(traceparent)


def serve_parent(parent_socket: socket.socket) -> None:
    """Serve the parent at the other end of `parent_socket`, until the process is killed."""
    child = _ChildProcess()
    threading.Thread(target=asyncio.run, args=[child.listen(parent_socket)], daemon=True).start()
    child.task_loop.run_forever()


if __name__ == "__main__":
    serve_parent(system.receive_socket(sys.stdin.buffer.readline()))
