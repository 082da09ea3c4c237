"""The scheduler that runs jobs on their schedules, in a host application or in the daemon."""

import os
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from typing import Self, Unpack

import anyio
from anyio.lowlevel import checkpoint

from packtrain.daemon.background_tasks import BackgroundTasks, log_errors, run_with_single_cancel
from packtrain.daemon.scheduling.job_scheduler import JobScheduler
from packtrain.daemon.scheduling.lateness import LatenessMonitor
from packtrain.daemon.scheduling.queue_dispatcher import QueueDispatcher
from packtrain.daemon.scheduling.run_limiter import RunLimiter
from packtrain.daemon.scheduling.run_request import RequestExecutor, RunRequest, execute_request
from packtrain.daemon.scheduling.triggers.dispatcher import TriggerDispatcher
from packtrain.daemon.scheduling.triggers.file_watcher import FileWatcher
from packtrain.errors import (
    DuplicateRequestError,
    PacktrainError,
    RefusedError,
    StateError,
    UnknownTargetError,
    format_unknown_name,
)
from packtrain.model import Project
from packtrain.model.fire_times import to_utc
from packtrain.model.job import MAX_RESUMES
from packtrain.model.values.fingerprint import compute_fingerprint
from packtrain.runtime import Run, Runtime
from packtrain.runtime.launch.resume_planner import ResumeRequest
from packtrain.runtime.request import Request
from packtrain.runtime.runs.stored_run import StoredRun
from packtrain.runtime.services import queueing
from packtrain.runtime.services.operations import Operations
from packtrain.runtime.services.trigger_registration import register_triggers
from packtrain.runtime.target_selection import Target, format_job_identity
from packtrain.state.file_locks import FileLock
from packtrain.state.interruptions import PROCESS_DIED
from packtrain.state.journal.queries import RunSummary

_MAX_SLEEP_SECONDS = 1.0  # so that a change of the system clock is detected
_RECOVERY_INTERVAL_SECONDS = 5.0
_IS_INTERRUPTED_PACKAGE_RUN = (
    "status = 'interrupted' AND job IS NULL AND trigger = 'application' "
    f"AND attempt - suspension_count <= {MAX_RESUMES}"
)


class Clock:
    """The wall clock. A test can pass a replacement to `Scheduler`."""

    def now(self) -> datetime:
        """Return the current time in UTC."""
        return datetime.now(UTC)

    async def sleep(self, seconds: float) -> None:
        """Wait for `seconds`."""
        await anyio.sleep(seconds)


class Scheduler:
    """Runs the jobs of `projects` on their schedules, and their queued runs, inside `async with`.

    Runs execute in `runtime`, unless `request_executor` executes them elsewhere. `clock` replaces
    the wall clock. On exit, the runs in progress end as `interrupted`, for a scheduler to resume.

    At most `max_runs` runs from the queue execute at a time, besides those that only wait.
    A `request_executor` reports its runs to `run_limiter`.

    Several schedulers may share a state file. Each job, and each project's queue, is owned by one
    of them, which alone starts and resumes its runs. Ownership ends with the owner's lock file,
    and another scheduler then claims it and continues from the stored cursor. One that
    `is_standby` claims nothing until `activate` is called.
    """

    def __init__(
        self,
        runtime: Runtime,
        *projects: Target,
        clock: Clock | None = None,
        max_runs: int = 32,
        run_limiter: RunLimiter | None = None,
        request_executor: RequestExecutor | None = None,
        is_standby: bool = False,
    ) -> None:
        if max_runs < 1:
            raise ValueError(f"max_runs must be at least 1, not {max_runs}")
        self.projects: dict[str, Project] = {}
        """The scheduled projects, by name."""
        self.job_schedulers: dict[str, JobScheduler] = {}
        """The scheduler of each job, by job identity."""
        self._runtime = runtime
        self._initial_targets = projects
        self._repository = runtime.launcher.require_repository()
        self._operations = Operations(runtime.launcher)
        self._clock = clock or Clock()
        self._request_executor = request_executor or self._execute_in_process
        self._run_limiter = run_limiter or RunLimiter(self._repository.history, max_runs)
        self._last_tick_time = self._clock.now()
        self._jobs_lock = anyio.Lock()
        self._tasks = BackgroundTasks()
        self._periodic_tasks: list[anyio.TaskHandle[None]] = []
        self._lock_file = self._repository.lock_directory / f"scheduler-{os.urandom(6).hex()}"
        self._unclaimed_jobs: set[str] = set()
        """The identities of the jobs that this scheduler does not own, or must claim again."""
        self._is_standby = is_standby
        self._has_new_claims = anyio.Event()
        self._targets: dict[str, Target] = {}
        """By project name."""
        self._led_targets: dict[str, Target] = {}
        """The items of `_targets` whose queue this scheduler owns."""
        self._dispatcher = QueueDispatcher(
            self._repository,
            self._request_executor,
            self._tasks,
            targets=self._led_targets,
            job_schedulers=self.job_schedulers,
            run_limiter=self._run_limiter,
            serves_catalog=request_executor is not None,
        )
        self._trigger_dispatcher = TriggerDispatcher(runtime.launcher, self.job_schedulers)
        self._file_watcher = FileWatcher(self._repository.triggers, self.job_schedulers)

    @property
    def is_leader(self) -> bool:
        """True if this scheduler starts the queued runs of all its projects."""
        return not self._is_standby and self._led_targets.keys() == self._targets.keys()

    async def __aenter__(self) -> Self:
        self._runtime.launcher.start_maintenance()
        for target in self._initial_targets:
            await self.add_project(target)
        async with AsyncExitStack() as exit_stack:
            exit_stack.callback(self._acquire_lock_file().release)
            await exit_stack.enter_async_context(self._tasks)
            exit_stack.callback(self.stop)
            if not self._is_standby:
                await self.activate()
            self._periodic_tasks.append(self._tasks.start_soon(self._tick_periodically))
            self._exit_stack = exit_stack.pop_all()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self._exit_stack.aclose()

    async def activate(self) -> None:
        """Claim the jobs and queues that have no live owner, and recover their runs."""
        self._is_standby = False
        async with self._jobs_lock:
            await self._claim_jobs()
        self._has_new_claims = anyio.Event()
        await self.recover_runs()
        self._periodic_tasks += [
            self._tasks.start_soon(self._dispatcher.run),
            self._tasks.start_soon(self._trigger_dispatcher.run),
            self._tasks.start_soon(self._file_watcher.run),
            self._tasks.start_soon(self._recover_runs_periodically),
            self._tasks.start_soon(self._monitor_lateness),
        ]

    async def enqueue(
        self, project_name: str, name: str | None = None, **request: Unpack[Request]
    ) -> Run:
        """Queue the job or package `name` of `project_name`, and return the run once it is stored.

        The leader starts it, after any run of the same job. An invalid `request` raises
        RefusedError, and a repeated `idempotency_key` returns the existing run.
        """
        if project_name not in self._targets:
            raise UnknownTargetError(format_unknown_name("project", project_name, self._targets))
        target = self._targets[project_name]
        request["trigger"] = "application"
        try:
            run_id = await queueing.enqueue_start(
                self._runtime.launcher, target, name, request, is_manual=False
            )
        except DuplicateRequestError as error:
            run_id = error.run_id
        return StoredRun(run_id, self._repository)

    def get_full_pools(self) -> set[str]:
        """See `QueueDispatcher.get_full_pools`."""
        return self._dispatcher.get_full_pools()

    def stop(self) -> None:
        """Start no more runs. Those in progress continue."""
        self._dispatcher.is_stopping = True
        for task in self._periodic_tasks:
            task.cancel()
        for job_scheduler in self.job_schedulers.values():
            job_scheduler.stop()

    async def wait_until_idle(self) -> None:
        """Wait until each job has processed its fire times and triggers, and no run can start."""
        for job_scheduler in list(self.job_schedulers.values()):
            await job_scheduler.wait_until_idle()
        await self._file_watcher.poll_directories()
        firing_count = -1
        while firing_count != self._trigger_dispatcher.firing_count:  # a run may trigger another
            firing_count = self._trigger_dispatcher.firing_count
            await self._dispatcher.wait_until_idle()
            await self._trigger_dispatcher.dispatch_firings()

    async def add_project(self, target: Target) -> None:
        """Schedule the jobs of the project `target`, replacing any project of the same name."""
        project = await self._operations.load_project(target)
        await self._operations.serve_subscriptions(project)
        await register_triggers(self._runtime.launcher, project)
        job_names = {format_job_identity(project.name, name): name for name in project.jobs}
        schedule_digests = {
            identity: str(compute_fingerprint(project.jobs[job_name].schedules))
            for identity, job_name in job_names.items()
        }
        schedule_digests[_format_queue_identity(project.name)] = ""
        async with self._jobs_lock:
            now = self._last_tick_time
            await self._repository.schedules.register_schedules(schedule_digests, now)
            await self._remove_jobs(self._get_job_identities(project.name) - job_names.keys())
            for identity, job_name in job_names.items():
                if identity in self.job_schedulers:
                    self.job_schedulers[identity].update_project(project, target, now)
                else:
                    self.job_schedulers[identity] = JobScheduler(
                        project,
                        job_name,
                        target=target,
                        launcher=self._runtime.launcher,
                        request_executor=self._request_executor,
                        tasks=self._tasks,
                        now=now,
                    )
            self._unclaimed_jobs.update(job_names)
            self.projects[project.name] = project
            self._targets[project.name] = target
            self._led_targets.pop(project.name, None)
            self._dispatcher.unblock_jobs()
            if self._periodic_tasks:
                await self._claim_jobs()

    async def remove_project(self, project_name: str) -> None:
        """Stop scheduling the jobs of `project_name`. Their runs in progress continue."""
        async with self._jobs_lock:
            await self._remove_jobs(self._get_job_identities(project_name))
            self.projects.pop(project_name, None)
            self._targets.pop(project_name, None)
            self._led_targets.pop(project_name, None)
            queue_identity = _format_queue_identity(project_name)
            await self._repository.schedules.release_jobs([queue_identity], self._lock_file)
        subscriptions = self._runtime.launcher.observers.project_subscriptions
        await subscriptions.close_subscriptions(project_name)

    async def recover_runs(self) -> None:
        """Finalize the runs whose process died, and resume those that `on_interrupt` allows."""
        history = self._repository.history
        for run in await history.list_orphaned_runs():
            job_scheduler = self._find_job_scheduler(run)
            if run.project in self.projects and (job_scheduler is None or job_scheduler.is_owned):
                await self._operations.finalize_orphaned_run(
                    self.projects[run.project], run, PROCESS_DIED
                )
        paused_jobs = await self._repository.schedules.get_paused_jobs()
        for run in await history.list_open_runs():
            job_scheduler = self._find_job_scheduler(run)
            if job_scheduler is None or job_scheduler.identity in paused_jobs:
                continue
            if job_scheduler.is_owned:
                job_scheduler.resume_if_interrupted(run)
        for run in reversed(await history.list_runs(-1, _IS_INTERRUPTED_PACKAGE_RUN)):
            if run.project in self._led_targets:
                resume = ResumeRequest(id=run.id, is_automatic=True, expected_status="interrupted")
                with suppress(RefusedError):  # another process has resumed or abandoned it
                    await queueing.enqueue_resume(self._repository, resume, {})

    def _acquire_lock_file(self) -> FileLock:
        try:
            return FileLock.acquire(self._lock_file)
        except OSError as error:
            lock_directory = self._lock_file.parent
            raise StateError(f"cannot write in {lock_directory}: {error.strerror}") from None

    def _find_job_scheduler(self, run: RunSummary) -> JobScheduler | None:
        if not run.job:
            return None
        return self.job_schedulers.get(format_job_identity(run.project, run.job))

    def _get_job_identities(self, project_name: str) -> set[str]:
        return {
            identity
            for identity, job_scheduler in self.job_schedulers.items()
            if job_scheduler.project_name == project_name
        }

    async def _remove_jobs(self, identities: Collection[str]) -> None:
        if not identities:
            return
        for identity in identities:
            self.job_schedulers.pop(identity).stop()
        self._unclaimed_jobs.difference_update(identities)
        await self._repository.schedules.release_jobs(identities, self._lock_file)

    async def _claim_jobs(self) -> None:
        """Take ownership of each unclaimed job and queue that no other live scheduler owns."""
        project_names_by_queue = {
            _format_queue_identity(project_name): project_name
            for project_name in self._targets.keys() - self._led_targets.keys()
        }
        identities = self._unclaimed_jobs | project_names_by_queue.keys()
        if self._is_standby or not identities:
            return
        cursors = await self._repository.schedules.claim_jobs(identities, self._lock_file)
        for identity in project_names_by_queue.keys() & cursors.keys():
            project_name = project_names_by_queue[identity]
            self._led_targets[project_name] = self._targets[project_name]
        if cursors:
            self._has_new_claims.set()
            self._repository.changes.notify()
        for identity in self._unclaimed_jobs:
            job_scheduler = self.job_schedulers[identity]
            if identity not in cursors:
                job_scheduler.release_ownership()
            elif not job_scheduler.is_owned:
                job_scheduler.take_ownership(cursors[identity], self._last_tick_time)
        self._unclaimed_jobs.difference_update(cursors)

    async def _execute_in_process(self, request: RunRequest) -> str:
        with self._run_limiter.track_run() as add_run:
            result = await execute_request(self._runtime, request, on_start=add_run)
        return result.status

    async def _tick_periodically(self) -> None:
        while True:
            async with self._jobs_lock:
                with log_errors("cannot advance the schedules"):
                    await run_with_single_cancel(self._advance_jobs())
            await self._clock.sleep(self._compute_sleep_seconds())

    async def _advance_jobs(self) -> None:
        now = self._clock.now()
        self._last_tick_time = now
        with suppress(StateError):  # the next tick retries
            await self._claim_jobs()
        for job_scheduler in self.job_schedulers.values():
            if not job_scheduler.is_owned or now < job_scheduler.cursor:
                # If the clock was set back, a fire time that has a run does not run again.
                job_scheduler.move_cursor(now)
            elif job_scheduler.is_due(now):
                with log_errors("cannot schedule job", job=job_scheduler.display_name):
                    await job_scheduler.advance(now)
                await checkpoint()  # a thousand jobs may be due at the same time

    def _compute_sleep_seconds(self) -> float:
        """Return the time until the next fire time of any job, at most `_MAX_SLEEP_SECONDS`."""
        fire_times = [
            to_utc(job_scheduler.next_fire_time)
            for job_scheduler in self.job_schedulers.values()
            if job_scheduler.next_fire_time
        ]
        if not fire_times:
            return _MAX_SLEEP_SECONDS
        remaining_seconds = (min(fire_times) - self._clock.now()).total_seconds()
        return min(max(remaining_seconds, 0), _MAX_SLEEP_SECONDS)

    async def _recover_runs_periodically(self) -> None:
        while True:
            with anyio.move_on_after(_RECOVERY_INTERVAL_SECONDS):
                await self._has_new_claims.wait()
            self._has_new_claims = anyio.Event()
            # Every run reports an error of the state file, so it is not logged here.
            with log_errors("cannot recover runs"), suppress(PacktrainError):
                await run_with_single_cancel(self.recover_runs())

    async def _monitor_lateness(self) -> None:
        with log_errors("lateness monitor stopped"):
            await LatenessMonitor(self._repository, self.projects, self._clock.now).run()


def _format_queue_identity(project_name: str) -> str:
    """Return the key of the cursor that records the owner of the queue of `project_name`."""
    return format_job_identity(project_name, "")
