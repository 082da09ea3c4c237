"""Starting the queued runs, in order, and continuing the waiting runs that are ready."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from packtrain.daemon.background_tasks import (
    BackgroundTasks,
    RateLimiter,
    log_errors,
    run_with_single_cancel,
)
from packtrain.daemon.scheduling.job_scheduler import JobScheduler
from packtrain.daemon.scheduling.run_limiter import RunLimiter
from packtrain.daemon.scheduling.run_request import RequestExecutor, RunRequest
from packtrain.errors import OverlapError, PacktrainError, StateError, UnfinishedRunError
from packtrain.events import Failure, RunQueued
from packtrain.log import get_logger
from packtrain.model import Project
from packtrain.runtime.launch.queued_request import QueuedRequest, get_name_in_project
from packtrain.runtime.launch.resume_planner import ResumeRequest
from packtrain.runtime.runs.termination import end_unowned_run
from packtrain.runtime.target_selection import Target, format_job_identity
from packtrain.state.journal.queries import RunSummary
from packtrain.state.repository import StateRepository
from packtrain.state.run_queue import QueueEntry

_POLL_SECONDS = 1.0  # the death of a process and the expiry of a timeout commit nothing
_RETRY_SECONDS = 0.2
_MAX_ORDERING_SECONDS = 5.0
"""The time for which a run that is slow to start delays the next run of its package or pool."""

# A waiting run of a deployed version continues even if its project has been undeployed.
_IS_AMONG_FIRST_SERVED = """id IN (
    SELECT listed.id FROM json_each(?) AS ready CROSS JOIN runs AS listed ON listed.id = ready.value
    WHERE listed.project IN (SELECT value FROM json_each(?)) OR (? AND listed.version IS NOT NULL)
    ORDER BY ready.key LIMIT ?
)"""


type _Attempt = Callable[[], Coroutine[Any, Any, bool]]
"""Tries to execute one run, and returns False if it must be tried again."""


class _JobBlockedError(Exception):
    """An unfinished run of the job must be resumed or abandoned before a queued run starts."""


@dataclass(frozen=True, slots=True)
class _Dispatch:
    task: anyio.TaskHandle[None]
    start_time: float
    identity: str


class QueueDispatcher:
    """Passes the runs in the queue of `repository` to `request_executor`, within `run_limiter`.

    It serves the projects in `targets`, by name, and the jobs in `job_schedulers` that are owned.
    With `serves_catalog` it also continues the waiting runs of all deployed versions.
    Each request runs in a task of `tasks`. The process that starts a run locks it and checks its
    status, so a run starts once even if it is dispatched twice.
    """

    def __init__(
        self,
        repository: StateRepository,
        request_executor: RequestExecutor,
        tasks: BackgroundTasks,
        *,
        targets: Mapping[str, Target],
        job_schedulers: Mapping[str, JobScheduler],
        run_limiter: RunLimiter,
        serves_catalog: bool,
    ) -> None:
        self.is_stopping = False
        self._repository = repository
        self._request_executor = request_executor
        self._tasks = tasks
        self._targets = targets
        self._job_schedulers = job_schedulers
        self._run_limiter = run_limiter
        self._max_runs = run_limiter.max_runs
        self._serves_catalog = serves_catalog
        self._dispatches: dict[str, _Dispatch] = {}
        """By run id."""
        self._pass_lock = asyncio.Lock()
        self._busy_jobs: set[str] = set()
        self._blocked_jobs: dict[str, str] = {}
        """The value of `RunQueue.get_job_states` at which each job was found to be blocked."""

    async def run(self) -> None:
        """Dispatch after each change of the state file, until cancelled."""
        changes = self._repository.changes
        rate_limiter = RateLimiter(interval_seconds=0.005, burst_count=10)
        while True:
            version = changes.version
            # Every run reports an error of the state file, so it is not logged here.
            with log_errors("cannot dispatch runs"), suppress(StateError):
                await run_with_single_cancel(self.dispatch_runs())
            await rate_limiter.wait()
            await changes.wait(version, _POLL_SECONDS)

    async def dispatch_runs(self) -> None:
        """Start as many runs as `max_runs` allows."""
        async with self._pass_lock:
            await self._run_limiter.refresh_idle_runs()
            if self._has_capacity:
                await self._dispatch_ready_runs()
            if self._has_capacity and self._targets:
                await self._dispatch_queued_runs()

    async def wait_until_idle(self) -> None:
        """Wait until no run can be dispatched, and those that were have ended."""
        await self.dispatch_runs()
        while self._dispatches:
            await next(iter(self._dispatches.values())).task.wait()
            await self.dispatch_runs()

    def unblock_jobs(self) -> None:
        """Try the blocked jobs again, since their definitions have changed."""
        self._blocked_jobs.clear()

    def get_full_pools(self) -> set[str]:
        """Return the pools for which a job's run waits. Their other jobs need no process yet."""
        pool_names = {
            self._get_job_pool(format_job_identity(run.project, run.job))
            for run in self._run_limiter.idle_runs
            if run.job and run.status == "queued"
        }
        return {name for name in pool_names if name}

    def _get_job_pool(self, identity: str) -> str | None:
        job_scheduler = self._job_schedulers.get(identity)
        return job_scheduler.job.pool if job_scheduler else None

    @property
    def _has_capacity(self) -> bool:
        if self.is_stopping:
            return False
        idle_runs = self._run_limiter.idle_runs
        idle_ids = {run.id for run in idle_runs}
        # The dispatch of a job's run may be resuming an earlier run.
        idle_jobs = {format_job_identity(run.project, run.job) for run in idle_runs if run.job}
        active_count = sum(
            run_id not in idle_ids and dispatch.identity not in idle_jobs
            for run_id, dispatch in self._dispatches.items()
        )
        return active_count < self._max_runs

    async def _dispatch_ready_runs(self) -> None:
        ready_ids = await self._repository.waits.list_ready_runs()
        run_ids = [run_id for run_id in ready_ids if run_id not in self._dispatches]
        if not run_ids:
            return
        history = self._repository.history
        runs = await history.list_runs(
            -1,
            _IS_AMONG_FIRST_SERVED,
            json.dumps(run_ids),
            json.dumps(list(self._targets)),
            self._serves_catalog,
            self._max_runs,
        )
        for run in reversed(runs):
            is_suspended = run.status == "waiting" and not await history.find_live_owner(run.id)
            if is_suspended and self._has_capacity:
                self._dispatch(run.id, partial(self._try_continuation, run))

    async def _dispatch_queued_runs(self) -> None:
        queue = self._repository.queue
        if self._blocked_jobs:
            states = await queue.get_job_states(self._blocked_jobs)
            self._blocked_jobs = dict(self._blocked_jobs.items() & states.items())
        entries = await queue.list_startable_entries(self._targets, self._max_runs)
        # The runs of one pool, or else of one identity, start one after the other.
        delayed_groups = self.get_full_pools()
        for entry in entries:
            group = self._get_job_pool(entry.identity) or entry.identity
            if dispatch := self._dispatches.get(entry.run_id):
                if time.monotonic() - dispatch.start_time < _MAX_ORDERING_SECONDS:
                    delayed_groups.add(group)
            elif group not in delayed_groups and self._can_dispatch(entry):
                if not self._has_capacity:
                    return
                delayed_groups.add(group)
                if entry.job:
                    self._busy_jobs.add(entry.identity)
                self._dispatch(entry.run_id, partial(self._try_entry, entry), entry.identity)

    def _can_dispatch(self, entry: QueueEntry) -> bool:
        if entry.project not in self._targets or entry.identity in self._busy_jobs:
            return False
        if entry.identity in self._blocked_jobs and entry.trigger != "api":
            return False
        job_scheduler = self._job_schedulers.get(entry.identity)
        return job_scheduler is None or job_scheduler.is_owned

    def _dispatch(self, run_id: str, attempt: _Attempt, identity: str = "") -> None:
        task = self._tasks.start_soon(self._process_run, run_id, attempt, identity)
        self._dispatches[run_id] = _Dispatch(task, time.monotonic(), identity)

    async def _process_run(self, run_id: str, attempt: _Attempt, identity: str) -> None:
        try:
            is_processed = False
            with log_errors("cannot start run", run=run_id):
                is_processed = await run_with_single_cancel(attempt())
            if not is_processed:
                await anyio.sleep(_RETRY_SECONDS)
        finally:
            del self._dispatches[run_id]
            self._busy_jobs.discard(identity)
            self._repository.changes.notify()

    async def _try_continuation(self, run: RunSummary) -> bool:
        """Resume the waiting `run` from its stored target, or record its rejection."""
        target = self._targets.get(run.project)
        if not isinstance(target, Project):  # the journal cannot store one that was built in Python
            target = None
        resume = ResumeRequest(id=run.id, is_automatic=True, expected_status="waiting")
        try:
            await self._request_executor(RunRequest(target=target, resume=resume))
        except OverlapError:
            return False
        except StateError:
            raise
        except PacktrainError as error:
            return await self._record_rejection(run, error)
        return True

    async def _try_entry(self, entry: QueueEntry) -> bool:
        """Execute `entry`, or record its rejection."""
        history = self._repository.history
        run = await history.find(entry.run_id)
        if not await self._repository.queue.contains_run(run.id):
            return True
        try:
            await self._execute_entry(entry, run)
        except OverlapError:
            return False
        except _JobBlockedError as error:
            self._blocked_jobs |= await self._repository.queue.get_job_states([entry.identity])
            get_logger().warning("queued run is blocked", run=run.id, reason=str(error))
        except StateError:
            raise
        except PacktrainError as error:
            if isinstance(error, UnfinishedRunError) and entry.trigger != "api":
                return False  # a manual run failed after `finish_open_runs` had returned
            return await self._record_rejection(run, error)
        return True

    async def _execute_entry(self, entry: QueueEntry, run: RunSummary) -> None:
        [(_, event)] = await self._repository.history.get_entries_at([entry.position])
        assert isinstance(event, RunQueued)
        queued = QueuedRequest.from_event(event)
        create_request = partial(
            RunRequest, target=self._targets.get(entry.project), options=queued.options
        )
        if self.is_stopping or entry.project not in self._targets:
            return
        if queued.resume:
            await self._request_executor(create_request(resume=queued.resume))
            return
        job_scheduler = self._job_schedulers.get(entry.identity)
        if job_scheduler and entry.trigger != "api" and not queued.options.get("fresh"):
            reason = await job_scheduler.resumer.finish_open_runs(None)
            if self.is_stopping:
                return
            if reason:
                raise _JobBlockedError(reason)
        name = get_name_in_project(run)
        await self._request_executor(create_request(name=name, queued_run_id=run.id))

    async def _record_rejection(self, run: RunSummary, error: PacktrainError) -> bool:
        if self.is_stopping:
            return True  # the next leader starts it
        failure = Failure(path=run.package, type=type(error).__name__, message=str(error))
        is_recorded = await end_unowned_run(self._repository, run, "failed", failure)
        if is_recorded:
            get_logger().error("run was rejected", run=run.id, error=str(error))
        return is_recorded
