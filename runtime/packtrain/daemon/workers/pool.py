"""One process per run, so that blocking code or a crash in one run affects no other."""

import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio

from packtrain.contracts import Logger
from packtrain.daemon.background_tasks import run_with_single_cancel
from packtrain.daemon.scheduling.run_limiter import RunLimiter
from packtrain.daemon.scheduling.run_request import (
    RunIdCallback,
    RunRequest,
    record_rejected_start,
)
from packtrain.daemon.workers.main import (
    AddSecrets,
    RunLaunched,
    RunRecorded,
    WaitForDrain,
    run_worker,
)
from packtrain.engine.values.secret_masker import Masker
from packtrain.errors import PacktrainError, RefusedError, UnknownTargetError, WorkerLostError
from packtrain.events import Level
from packtrain.executors.parent.launchers import ForkServer, Spawner
from packtrain.executors.parent.process_handle import WorkerProcess
from packtrain.executors.rpc.messages import CallFunction, Message
from packtrain.log import get_logger
from packtrain.runtime import Runtime
from packtrain.runtime.services.operations import Operations
from packtrain.runtime.target_selection import CATALOG_PREFIX
from packtrain.state.journal.queries import RunSummary

DAEMON_STOPPING = "the daemon is stopping"

_KILL_DELAY_SECONDS = 5.0
_MIN_GRACE_SECONDS = 0.001  # a grace of 0 would cancel a run instead of interrupting it
_LOG_LEVELS_BY_STATUS = frozendict(
    succeeded=logging.INFO, waiting=logging.INFO, cancelled=logging.WARNING
)


class _OutputLogger(Logger):
    """Writes the output of a worker process to the daemon's log, with secrets masked."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._logger = get_logger()

    def write(self, level: Level, message: str, fields: Mapping[str, Any]) -> None:
        self._logger.info("worker output", text=self._masker.mask(message))

    async def wait_for_capacity(self) -> None:
        """Return at once, since the daemon's log applies no backpressure."""


class _WorkerSession:
    """Answers the calls of one worker process, and stores what it has reported."""

    def __init__(
        self, wait_for_drain: Callable[[], Awaitable[float]], start_callbacks: list[RunIdCallback]
    ) -> None:
        self.masker = Masker()
        self.launched_run_id: str | None = None
        self.started_run_id: str | None = None
        self._start_callbacks = start_callbacks
        self._wait_for_drain = wait_for_drain

    def handle_message(self, message: Message[Any]) -> Any:
        match message:
            case AddSecrets(secrets, public_text):
                return self.masker.add_secrets(secrets, public_text)
            case RunLaunched(run_id):
                return self._record_launch(run_id)
            case RunRecorded(run_id):
                return self.record_start(run_id)
            case WaitForDrain():
                return self._wait_for_drain()
        raise TypeError(f"unexpected message type {type(message).__name__}")

    def record_start(self, run_id: str) -> None:
        self.started_run_id = run_id
        for callback in self._start_callbacks:
            callback(run_id)

    def _record_launch(self, run_id: str) -> None:
        self.launched_run_id = run_id


class WorkerPool:
    """Executes run requests against the state file of `runtime`, within `run_limiter`."""

    def __init__(self, runtime: Runtime, run_limiter: RunLimiter) -> None:
        self._runtime = runtime
        self._repository = runtime.launcher.require_repository()
        self._launcher = _create_process_launcher()
        self._run_limiter = run_limiter
        self._active_scopes: set[anyio.CancelScope] = set()
        self._grace_seconds = _MIN_GRACE_SECONDS
        self._drain_started = anyio.Event()
        self._drain_finished = anyio.Event()

    @property
    def active_count(self) -> int:
        """The number of requests that have a worker process."""
        return len(self._active_scopes)

    @property
    def has_capacity(self) -> bool:
        """True if `execute_request` would start a process without waiting."""
        return self._run_limiter.capacity.available_tokens > 0

    @property
    def is_draining(self) -> bool:
        """True once `drain` has been called."""
        return self._drain_started.is_set()

    async def execute_request(
        self, request: RunRequest, on_start: RunIdCallback | None = None
    ) -> str:
        """Execute `request` in a new process, and return the run's final status.

        `on_start` receives the run id once the start is in the journal. A rejected start raises.
        """
        async with self._run_limiter.capacity:
            if self.is_draining:
                raise RefusedError(DAEMON_STOPPING)
            with anyio.CancelScope() as scope:
                self._active_scopes.add(scope)
                try:
                    return await run_with_single_cancel(self._supervise_worker(request, on_start))
                finally:
                    self._active_scopes.remove(scope)
                    self._check_drain_finished()
        return "interrupted"  # `drain` cancelled the scope

    async def warm_up(self) -> None:
        """Start the fork server now, so that the next request need not wait for its imports."""
        process = await WorkerProcess.start(self._launcher, _KILL_DELAY_SECONDS)
        await process.close()

    async def drain(self, grace_seconds: float) -> None:
        """Reject further requests, and give running tasks `grace_seconds` to finish.

        A worker that is still running `_KILL_DELAY_SECONDS` after that is cancelled and killed.
        """
        if not self.is_draining:
            self._grace_seconds = max(grace_seconds, _MIN_GRACE_SECONDS)
            self._drain_started.set()
            self._check_drain_finished()
        with anyio.move_on_after(grace_seconds + _KILL_DELAY_SECONDS):
            await self._drain_finished.wait()
        for scope in self._active_scopes:
            scope.cancel()
        await self._drain_finished.wait()

    async def close(self) -> None:
        """Stop the fork server. Call `drain` first."""
        await self._launcher.close()

    def _check_drain_finished(self) -> None:
        if self.is_draining and not self._active_scopes:
            self._drain_finished.set()

    async def _wait_for_drain(self) -> float:
        """Return the grace period in seconds, once `drain` has been called."""
        await self._drain_started.wait()
        return self._grace_seconds

    async def _supervise_worker(self, request: RunRequest, on_start: RunIdCallback | None) -> str:
        with self._run_limiter.track_run() as add_run:
            start_callbacks = [add_run, on_start] if on_start else [add_run]
            session = _WorkerSession(self._wait_for_drain, start_callbacks)
            try:
                status = await self._call_worker(request, session)
            except WorkerLostError as error:
                status = await self._handle_worker_loss(request, session, error)
        if session.started_run_id:
            with suppress(PacktrainError):  # every run reports an error of the state file
                _log_finished_run(await self._repository.history.find(session.started_run_id))
        return status

    async def _call_worker(self, request: RunRequest, session: _WorkerSession) -> str:
        output_logger = _OutputLogger(session.masker)
        state_file = self._repository.database.file
        process = await WorkerProcess.start(self._launcher, _KILL_DELAY_SECONDS)
        try:
            call = CallFunction(run_worker, (state_file, request))
            status = await process.send_request(call, session.handle_message, output_logger)
        finally:
            await process.close()
        return str(status)

    async def _handle_worker_loss(
        self, request: RunRequest, session: _WorkerSession, error: WorkerLostError
    ) -> str:
        """Record the outcome of a request whose process died, and return the run's status."""
        history = self._repository.history
        if session.launched_run_id and not session.started_run_id:
            # The first task may have crashed the process before it could report the start.
            condition = "id = ? AND finished IS NULL"
            for run in await history.list_runs(1, condition, session.launched_run_id):
                session.record_start(run.id)

        error_message = session.masker.mask(str(error)).replace("child", "run's", 1)
        if session.started_run_id:
            run = await history.find(session.started_run_id)
            await self._finalize_run(run, error_message)
            return run.status
        if request.is_scheduled:
            result = await record_rejected_start(self._runtime, request, error_message)
            return result.status
        raise WorkerLostError(error_message)

    async def _finalize_run(self, run: RunSummary, error_message: str) -> None:
        operations = Operations(self._runtime.launcher)
        try:
            project = await operations.load_project(CATALOG_PREFIX + run.project)
        except UnknownTargetError:  # the project was undeployed during the run
            project = None
        await operations.finalize_orphaned_run(project, run, error_message)


def _create_process_launcher() -> ForkServer | Spawner:
    if hasattr(os, "fork"):
        return ForkServer(["packtrain.daemon.workers.preload"])
    return Spawner()


def _log_finished_run(run: RunSummary) -> None:
    fields = {"run": run.id, "job": f"{run.project}/{run.job or run.package}", "status": run.status}
    if run.error:
        fields["error"] = f"{run.error.path}: {run.error.message}".partition("\n")[0]
    level = _LOG_LEVELS_BY_STATUS.get(run.status, logging.ERROR)
    get_logger().log(level, "run finished", **fields)
