"""The worker that executes one child package's tasks in a process on this machine."""

import asyncio
from collections.abc import Callable
from typing import Any, ClassVar

from packtrain.contracts import Context, Phase, TaskType, Worker
from packtrain.executors.code_archive import get_python_sources
from packtrain.executors.parent.launchers import Launched, Launcher
from packtrain.executors.parent.process_handle import WorkerProcess
from packtrain.executors.rpc import messages
from packtrain.executors.rpc.context_proxy import ContextProxy
from packtrain.executors.rpc.context_server import ContextServer
from packtrain.model import Function
from packtrain.tracing import get_traceparent


class _LocalContextProxy(ContextProxy):
    """Imports the run's snapshot of the project's Python, since the files may have been edited."""

    async def load_function(self, function: Function) -> Callable[..., Any]:
        cache = self._plugin_cache.code
        if isinstance(function, str) and not cache.get_latest(self.code_directory):
            sources = await self._parent.call(messages.GetPythonSources())
            if sources and not cache.get_latest(
                self.code_directory
            ):  # a parallel task may be first
                cache.install(self.code_directory, sources)
        return await super().load_function(function)


class _LocalContextServer(ContextServer):
    def dispatch(self, message: messages.Message[Any]) -> Any:
        if isinstance(message, messages.GetPythonSources):
            return get_python_sources(self.ctx)
        return super().dispatch(message)


class ProcessWorker(Worker):
    """Executes tasks in a process from `launcher`, started on first use and again after a crash.

    A task that has not stopped `grace` seconds after a cancellation is killed with its process.
    """

    _proxy_type: ClassVar[type[ContextProxy]] = _LocalContextProxy

    def __init__(self, launcher: Launcher, grace: float) -> None:
        self._launcher = launcher
        self._grace = grace
        self._process: WorkerProcess | None = None
        self._start_lock = asyncio.Lock()
        self._servers: set[ContextServer] = set()

    @property
    def is_waiting(self) -> bool:
        """True if there is no task, or if every task is waiting for the parent."""
        return all(server.is_waiting for server in self._servers)

    async def launch(self) -> None:
        """Start the process now, so that the delay is not part of the first task's timeout."""
        await self._ensure_process()

    async def _ensure_process(self) -> WorkerProcess:
        async with self._start_lock:
            if self._process is None or self._process.has_ended:
                await self.close()
                self._process = await WorkerProcess.start(self._launcher, self._grace)
            return self._process

    def _create_server(self, ctx: Context, launched: Launched) -> ContextServer:
        return _LocalContextServer(ctx)

    async def execute_task(self, task: TaskType, phase: Phase, ctx: Context) -> None:
        process = await self._ensure_process()
        attributes = messages.ContextAttributes(
            run_id=ctx.run_id,
            path=ctx.path,
            attempt=ctx.attempt,
            project_directory=ctx.folder,
            code_directory=ctx.code_directory,
            locator=ctx.locator,
            redirection=ctx.redirection,
        )
        request = messages.ExecuteTask(task, phase, self._proxy_type, attributes, get_traceparent())
        server = self._create_server(ctx, process.launched)
        self._servers.add(server)
        has_succeeded = False
        try:
            await process.send_request(request, server.handle, ctx.log)
            has_succeeded = True
        finally:
            self._servers.remove(server)
            await server.finalize(has_succeeded=has_succeeded)

    async def close(self) -> None:
        process = self._process
        self._process = None
        if process:
            await process.close()
