"""The daemon without its HTTP interface: deployed projects, their schedules and requested runs."""

import asyncio
from contextlib import AsyncExitStack, suppress
from itertools import count
from typing import Self

import anyio

from packtrain.concurrency import run_in_thread, wait_shielded
from packtrain.daemon.background_tasks import BackgroundTasks, log_errors, run_with_single_cancel
from packtrain.daemon.scheduling.run_limiter import RunLimiter
from packtrain.daemon.scheduling.run_request import RunRequest
from packtrain.daemon.scheduling.scheduler import Clock, Scheduler
from packtrain.daemon.workers.pool import DAEMON_STOPPING, WorkerPool
from packtrain.errors import DuplicateRequestError, PacktrainError, RefusedError
from packtrain.log import get_logger
from packtrain.runtime import Runtime
from packtrain.runtime.services.deployment import cancel_queued_runs
from packtrain.runtime.services.queueing import enqueue_job, enqueue_resume, enqueue_start
from packtrain.runtime.target_selection import CATALOG_PREFIX, get_deployed_name, get_job
from packtrain.state.catalog import Version
from packtrain.state.file_locks import FileLock, LockHeldError, is_locked
from packtrain.state.repository import StateRepository

_CATALOG_POLL_SECONDS = 1.0
_ELECTION_POLL_SECONDS = 0.5
_POLLS_PER_DIRECTORY_SCAN = 30
_SHUTDOWN_DELIVERY_TIMEOUT = 2.0
_LEADER_LOCK_NAME = "daemon"


def has_leader(repository: StateRepository) -> bool:
    """Return True if a live daemon is the leader of the state file of `repository`."""
    return is_locked(repository.lock_directory / _LEADER_LOCK_NAME)


class DaemonService:
    """Executes the deployed project versions in the state file of `runtime`.

    `async with` opens and closes `runtime`. At most `max_runs` runs execute at a time, running
    tasks get `grace_seconds` to finish on shutdown, and `clock` is passed to the scheduler.

    Of the daemons on one state file, the one that holds its lock file is the leader, and executes
    all runs. The others add the requests that they accept to the queue.
    """

    # These exist only inside `async with`.
    repository: StateRepository
    worker_pool: WorkerPool
    scheduler: Scheduler

    def __init__(
        self, runtime: Runtime, *, max_runs: int, grace_seconds: float, clock: Clock | None
    ) -> None:
        self.runtime = runtime
        self.versions: dict[str, Version] = {}
        """The current version of each deployed project, by project name."""
        self.modified_projects: set[str] = set()
        """The names of the projects whose directory differs from their current version."""
        self._max_runs = max_runs
        self._grace_seconds = grace_seconds
        self._clock = clock
        self._tasks = BackgroundTasks()
        self._refresh_lock = anyio.Lock()
        self._leader_lock: FileLock | None = None

    @property
    def is_leader(self) -> bool:
        """True if this daemon executes the runs."""
        return self._leader_lock is not None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as exit_stack:
            await exit_stack.enter_async_context(self.runtime)
            self.repository = self.runtime.launcher.require_repository()
            exit_stack.callback(self._release_leader_lock)
            await self._try_acquire_leader_lock()
            outbox_dispatcher = self.runtime.launcher.outbox_dispatcher
            if outbox_dispatcher:
                exit_stack.push_async_callback(
                    outbox_dispatcher.flush, delivery_timeout=_SHUTDOWN_DELIVERY_TIMEOUT
                )

            run_limiter = RunLimiter(self.repository.history, self._max_runs)
            self.worker_pool = WorkerPool(self.runtime, run_limiter)
            exit_stack.push_async_callback(self.worker_pool.close)
            self.scheduler = Scheduler(
                self.runtime,
                clock=self._clock,
                max_runs=self._max_runs,
                run_limiter=run_limiter,
                request_executor=self._execute_or_queue_firing,
                is_standby=not self.is_leader,
            )
            await self.refresh_versions()
            await self.detect_undeployed_changes()
            await exit_stack.enter_async_context(self.scheduler)

            await exit_stack.enter_async_context(self._tasks)
            self._pollers = [self._tasks.start_soon(self._poll_catalog)]
            if self.is_leader:
                self._pollers.append(self._tasks.start_soon(self._prepare_for_signals))
            else:
                self._pollers.append(self._tasks.start_soon(self._wait_for_leadership))
            exit_stack.push_async_callback(self.drain)
            self._exit_stack = exit_stack.pop_all()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        # A shielded cancel scope would not protect the shutdown from `asyncio.Task.cancel`.
        await wait_shielded(asyncio.create_task(self._exit_stack.aclose()))

    async def drain(self) -> None:
        """Start no more runs, and wait for running tasks. Interrupted runs can be resumed."""
        for poller in self._pollers:
            poller.cancel()
        self.scheduler.stop()
        await self.worker_pool.drain(self._grace_seconds)
        for poller in self._pollers:
            await poller.wait()

    async def start_run(self, request: RunRequest) -> str:
        """Start or queue `request`, and return the run id once that is in the journal.

        The run continues if the caller is cancelled. A rejected start raises its error, and a
        repeated idempotency key returns the id of the existing run.
        """
        if self.worker_pool.is_draining:
            raise RefusedError(DAEMON_STOPPING)
        run_id = anyio.Future[str]()
        self._tasks.start_soon(self._execute_request, request, run_id)
        await run_id.wait()
        if run_id.exception:
            raise run_id.exception
        return run_id.return_value

    async def _execute_request(self, request: RunRequest, run_id: anyio.Future[str]) -> None:
        def set_run_id(value: str) -> None:
            run_id.return_value = value

        start_error: Exception = RefusedError(DAEMON_STOPPING)
        try:
            is_next = self.is_leader and await self.repository.queue.is_empty()
            if is_next and self.worker_pool.has_capacity:
                await self.worker_pool.execute_request(request, on_start=set_run_id)
            else:
                set_run_id(await run_with_single_cancel(self._enqueue_request(request)))
        except DuplicateRequestError as error:
            set_run_id(error.run_id)
        except Exception as error:
            start_error = error
            get_logger().info("run request rejected", error=str(error))
        finally:
            if run_id.status is anyio.Future.Status.PENDING:
                run_id.exception = start_error

    async def _execute_or_queue_firing(self, request: RunRequest) -> str:
        """Execute the scheduler's `request`. A firing that would have to wait is queued."""
        if not request.is_scheduled:
            return await self.worker_pool.execute_request(request)
        assert request.target
        project = self.scheduler.projects[str(get_deployed_name(request.target))]
        job = get_job(project, str(request.name))
        if self.worker_pool.has_capacity and job.pool not in self.scheduler.get_full_pools():
            return await self.worker_pool.execute_request(request)
        key = f"firing {request.options['scheduled_time'].timestamp()}"
        await enqueue_job(self.runtime.launcher, project, str(request.name), key, request.options)
        return "queued"

    async def _enqueue_request(self, request: RunRequest) -> str:
        if request.resume:
            run = await enqueue_resume(self.repository, request.resume, request.options)
            return run.id
        assert request.target
        return await enqueue_start(
            self.runtime.launcher, request.target, request.name, request.options, is_manual=True
        )

    async def _try_acquire_leader_lock(self) -> None:
        def acquire_lock() -> None:
            with suppress(LockHeldError):
                lock_file = self.repository.lock_directory / _LEADER_LOCK_NAME
                self._leader_lock = FileLock.acquire(lock_file)

        await run_in_thread(acquire_lock)

    def _release_leader_lock(self) -> None:
        if self._leader_lock:
            self._leader_lock.release()
            self._leader_lock = None

    async def _wait_for_leadership(self) -> None:
        get_logger().info("standing by; another daemon is the leader")
        while True:
            await anyio.sleep(_ELECTION_POLL_SECONDS)
            with log_errors("cannot take over as the leader"):
                if not self.is_leader and not has_leader(self.repository):
                    await self._try_acquire_leader_lock()
                if self.is_leader:
                    await run_with_single_cancel(self.refresh_versions())
                    await run_with_single_cancel(self.scheduler.activate())
                    break
        get_logger().info("took over as the leader")
        await self._prepare_for_signals()

    async def _prepare_for_signals(self) -> None:
        with log_errors("cannot start the fork server"):
            if await self.repository.history.list_runs(1, "status = 'waiting'"):
                await run_with_single_cancel(self.worker_pool.warm_up())

    async def refresh_versions(self) -> None:
        """Schedule the catalog's current versions. A running run keeps the version it has."""
        async with self._refresh_lock:
            current_versions = await self.repository.catalog.list_versions(current=True)
            deployed_projects = {version.project for version in current_versions}
            for project_name in self.versions.keys() - deployed_projects:
                await self.scheduler.remove_project(project_name)
                # The scheduler may have queued runs since `undeploy` cancelled the others.
                await cancel_queued_runs(self.repository, project_name)
                del self.versions[project_name]
                get_logger().info("no longer serving project", project=project_name)
            for version in current_versions:
                if self.versions.get(version.project) != version:
                    await self._activate_version(version)

    async def _activate_version(self, version: Version) -> None:
        self.versions[version.project] = version
        self.modified_projects.discard(version.project)
        try:
            await self.scheduler.add_project(CATALOG_PREFIX + version.project)
        except PacktrainError as error:
            get_logger().error("cannot serve project", project=version.project, error=str(error))
        else:
            get_logger().info("serving project", project=version.project, version=version.number)

    async def detect_undeployed_changes(self) -> None:
        """Update `modified_projects`, and log a warning for each project that is added to it."""
        with self.runtime.launcher.open_loader() as (_, thread_pool):
            for project_name, version in list(self.versions.items()):
                if not await thread_pool.run(version.has_changes):
                    self.modified_projects.discard(project_name)
                elif project_name not in self.modified_projects:
                    self.modified_projects.add(project_name)
                    get_logger().warning(
                        "project has changes that are not deployed",
                        project=project_name,
                        hint=f"packtrain deploy {version.folder}",
                    )

    async def _poll_catalog(self) -> None:
        for poll_number in count(1):
            await anyio.sleep(_CATALOG_POLL_SECONDS)
            # Every run reports an error of the state file, so it is not logged here.
            with log_errors("cannot poll the catalog"), suppress(PacktrainError):
                await run_with_single_cancel(self.refresh_versions())
            if poll_number % _POLLS_PER_DIRECTORY_SCAN == 0:
                with log_errors("cannot scan the project directories"):
                    await self.detect_undeployed_changes()
