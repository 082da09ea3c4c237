"""Starts and resumes runs, and owns them and their resources until they end."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from packtrain.concurrency import ThreadPool
from packtrain.contracts import Reading
from packtrain.engine import Execution
from packtrain.errors import RefusedError
from packtrain.event_bus import FlushTimers, Listener
from packtrain.loading import FileLoader, PluginCache
from packtrain.model import Package, Project
from packtrain.model.project import Deployment
from packtrain.runtime.coordinator import RuntimeCoordinator
from packtrain.runtime.launch.observers import RunObservers
from packtrain.runtime.launch.resume_planner import ResumeRequest
from packtrain.runtime.launch.run_locks import RunLocks
from packtrain.runtime.launch.run_metadata import RunMetadata
from packtrain.runtime.launch.start_planner import StartPlan, StartPlanner
from packtrain.runtime.launch.unfinished_commits import recover_earlier_runs
from packtrain.runtime.request import Request, create_run_options, resolve_path_mappings
from packtrain.runtime.result import Result, create_result, unwrap_secrets
from packtrain.runtime.runs.live_run import LiveRun
from packtrain.runtime.target_selection import RunTarget, Target, select_run_target
from packtrain.state.journal.queries import RunSummary
from packtrain.state.repository import CancelCallbacks, StateRepository
from packtrain.subscribers.event_buffer import EventBuffer
from packtrain.subscribers.journal_writer import JournalWriter
from packtrain.subscribers.notifications.outbox_dispatcher import AddressResolver, OutboxDispatcher
lazy from packtrain.runtime.launch.queued_request import (
    QueuedRequest,
    find_unstarted_request,
    get_name_in_project,
)

_MAX_CACHE_SIZE = 100
_RUN_ID_BYTES = 6


class RunLauncher:
    """The services and active runs of one open `Runtime`.

    `repository` is None without a state file. Every run receives `resources`, and reports to
    `subscribers`. The outbox dispatcher calls `resolve_address` before it retries a message.
    """

    def __init__(
        self,
        repository: StateRepository | None,
        resources: Mapping[str, Any],
        subscribers: Sequence[Listener],
        resolve_address: AddressResolver,
    ) -> None:
        self.repository = repository
        self.plugin_cache = PluginCache()
        plugins = self.plugin_cache.plugins
        self.resources = resources
        self.coordinator = RuntimeCoordinator(repository)
        self.journal: JournalWriter | None = None
        self.outbox_dispatcher: OutboxDispatcher | None = None
        if repository:
            self.journal = JournalWriter(repository)
            if repository.is_maintenance_enabled:
                self.outbox_dispatcher = OutboxDispatcher(
                    repository.outbox, plugins, resolve_address
                )
        self.active_runs: dict[str, LiveRun] = {}
        self.launch_count = 0
        self.observers = RunObservers(repository, plugins, subscribers, self._wake_dispatcher)
        self._alarms = FlushTimers()
        # With consecutive ids, runs that commit together share pages of the journal's index.
        self._run_numbers = count(int.from_bytes(os.urandom(_RUN_ID_BYTES)))
        self._running_jobs: set[str] = set()
        self._recovered_identities: set[str] = set()
        self._recent_runs: dict[str, LiveRun] = {}
        """By id. Used only without a journal."""
        self._python_definitions: dict[str, Package | Project] = {}
        """By identity. The journal cannot store a path for them."""
        self._is_closing = False

    async def close(self) -> None:
        """Stop the active runs, try the pending notifications, and close the state file."""
        self._is_closing = True
        try:
            await asyncio.gather(*(run.shut_down() for run in list(self.active_runs.values())))
            await self.observers.subscriptions.close()
            await self.plugin_cache.close()
            await self.coordinator.close()
            if self.outbox_dispatcher:
                await self.outbox_dispatcher.flush()
        finally:
            if self.repository:
                await self.repository.close()

    def start_maintenance(self) -> None:
        """Start pruning and delivering notifications now, instead of with the first run."""
        self.require_repository().start_maintenance(self._get_cancel_callbacks)
        self._wake_dispatcher()

    def require_repository(self) -> StateRepository:
        """Return the repository, or raise RefusedError if the runtime has no state file."""
        if self.repository is None:
            raise RefusedError("this runtime keeps no history; give it one with Runtime(state=...)")
        return self.repository

    def find_run(self, run_id: str) -> LiveRun | None:
        """Return `run_id` if it is active or, in a runtime without a journal, recent."""
        return self.active_runs.get(run_id) or self._recent_runs.get(run_id)

    @contextmanager
    def open_loader(
        self, request: Request | None = None
    ) -> Iterator[tuple[FileLoader, ThreadPool]]:
        """Yield a definition loader for `request`, and its threads, for use outside a run."""
        with closing(ThreadPool()) as threads:
            yield self._create_loader(request or {}, threads), threads

    async def resume(
        self,
        resume: ResumeRequest,
        target: Target | None,
        overrides: Request,
        *,
        buffer_events: bool,
    ) -> LiveRun:
        """Start the next attempt of a stored run, with its stored request and `overrides`.

        `target` replaces the stored target. See `start` for `buffer_events`. A waiting run keeps
        its deployed version, and any other takes the current one.
        """
        history = self.require_repository().history
        summary = await history.find_resumable(resume.id)
        resume = replace(resume, id=summary.id)
        if summary.attempt == 0:  # it was rejected or cancelled in the queue
            queued = await find_unstarted_request(history, resume)
            target = target or queued.request["target"]
            return await self.start(
                target or self._get_python_definition(summary, queued.request["identity"]),
                get_name_in_project(summary),
                QueuedRequest.from_event(queued).apply_overrides(overrides),
                resume=resume,
                buffer_events=buffer_events,
                queued_run_id=summary.id,
            )
        metadata = RunMetadata.from_event(await history.get_last_start(summary.id))
        target = (
            target or metadata.target or self._get_python_definition(summary, metadata.identity)
        )
        pinned_versions = {}
        if summary.status == "waiting" and summary.version:
            pinned_versions[summary.project] = summary.version
        return await self.start(
            target,
            None if isinstance(target, Package) else metadata.name,
            metadata.rebuild_request(overrides),
            resume=resume,
            replayed_parameters=unwrap_secrets(metadata.replayed_parameters),
            pinned_versions=pinned_versions,
            buffer_events=buffer_events,
        )

    async def start(
        self,
        target: Target,
        name: str | None,
        request: Request,
        *,
        resume: ResumeRequest | None = None,
        replayed_parameters: Mapping[str, Any] | None = None,
        pinned_versions: Mapping[str, int] = frozendict(),
        buffer_events: bool = False,
        is_rejection: bool = False,
        queued_run_id: str | None = None,
    ) -> LiveRun:
        """Start `name` of `target` in a new asyncio task, or raise RefusedError.

        With `buffer_events`, `Run.events` reads from memory. The method `resume` passes `resume`,
        `replayed_parameters`, and `pinned_versions` by project name. See `StartPlanner.prepare`
        for the other keywords.
        """
        async with AsyncExitStack() as exit_stack:
            threads = ThreadPool()
            exit_stack.callback(threads.close)
            event_buffer = None
            if buffer_events:
                event_buffer = EventBuffer()
                exit_stack.callback(event_buffer.close)
            loader = self._create_loader(request, threads, pinned_versions)
            run_target = await select_run_target(loader, target, name)
            project = run_target.project
            options = create_run_options(request, project, run_target.job, self.resources)
            execution = Execution(project, run_target.package, options, loader, threads)
            execution.state.coordinator = self.coordinator
            exit_stack.push_async_callback(execution.close)
            await execution.bind(previous_arguments=replayed_parameters)
            if project.notifications and not is_rejection:
                await self.observers.validate_channels(project, threads)
            observers = await self.observers.create_listeners(execution, loader, run_target)
            self.observers.connect_bus(execution, request.get("traceparent"))

            execution.state.id = self.generate_run_id()
            locks = RunLocks(self.repository, self._running_jobs, threads, exit_stack)
            planner = StartPlanner(execution, run_target, request, self.repository, locks)
            plan = await planner.prepare(
                resume, is_rejection=is_rejection, queued_run_id=queued_run_id
            )
            if plan.unstored_events and self.journal:
                await self.journal.handle_batch(plan.unstored_events)
            if plan.attempt == 1:
                plan.warnings += await self._recover_earlier_runs(execution, run_target)
            if self._is_closing:
                raise RefusedError("the runtime is closing")

            owner = self._register_run(execution, exit_stack)
            metadata = planner.create_metadata(target, owner)
            listeners = [self.journal, plan.checkpoint_writer, *observers, event_buffer]
            execution.add_listeners([listener for listener in listeners if listener], self._alarms)
            task = asyncio.create_task(
                self._execute(execution, run_target, plan, metadata, exit_stack.pop_all())
            )
        run = LiveRun(execution, task, event_buffer, self.repository)
        self.active_runs[run.id] = run
        self.launch_count += 1
        if self.repository is None:
            _add_to_cache(self._recent_runs, run.id, run)
        elif isinstance(target, Package | Project) and not is_rejection:
            _add_to_cache(self._python_definitions, run_target.identity, target)
        return run

    def _get_python_definition(self, run: RunSummary, identity: str) -> Package | Project:
        if identity not in self._python_definitions:
            raise RefusedError(
                f"{run.package} was built in Python, so resume it from there: "
                f"runtime.resume('{run.id}', package)"
            )
        return self._python_definitions[identity]

    def _register_run(self, execution: Execution, exit_stack: AsyncExitStack) -> str:
        """Return the owner name of `execution`, which is registered until `exit_stack` closes."""
        repository = self.repository
        if repository is None:
            return ""
        repository.start_maintenance(self._get_cancel_callbacks)
        owner = repository.register_run()
        exit_stack.callback(
            lambda: repository.unregister_run(owner, is_end_stored=execution.is_end_stored)
        )
        return owner

    async def _execute(
        self,
        execution: Execution,
        run_target: RunTarget,
        plan: StartPlan,
        metadata: RunMetadata,
        exit_stack: AsyncExitStack,
    ) -> Result:
        try:
            async with exit_stack:
                finished = await execution.run(
                    plan.attempt, run_target.job_name, metadata.to_stored(), plan.warnings
                )
                if finished.status != "succeeded":
                    self._recovered_identities.discard(run_target.identity)
                result = create_result(finished, execution.state.ledger)
        finally:
            self.active_runs.pop(execution.state.id).detach_execution()
        return result

    def generate_run_id(self) -> str:
        """Return a new run id."""
        number: int = next(self._run_numbers) % 256**_RUN_ID_BYTES
        return number.to_bytes(_RUN_ID_BYTES).hex()

    def _create_loader(
        self,
        request: Request,
        threads: ThreadPool,
        pinned_versions: Mapping[str, int] = frozendict(),
    ) -> FileLoader:
        async def open_deployment(project_name: str) -> Deployment:
            catalog = self.require_repository().catalog
            return await catalog.open(project_name, pinned_versions.get(project_name))

        password = request.get("password") or os.environ.get("PACKTRAIN_PASSWORD")
        reading = Reading(resolve_path_mappings(request), request.get("format_options") or {}, True)
        return FileLoader(self.plugin_cache, threads.run, password, open_deployment, reading)

    async def _recover_earlier_runs(self, execution: Execution, run_target: RunTarget) -> list[str]:
        """To save a query, a package is checked again only after it fails in this runtime."""
        identity = run_target.identity
        if not (self.repository and self.journal) or identity in self._recovered_identities:
            return []
        if run_target.job is None:
            self._recovered_identities.add(identity)
        return await recover_earlier_runs(execution, self.repository, self.journal, identity)

    def _get_cancel_callbacks(self) -> CancelCallbacks:
        return {run_id: run.cancel for run_id, run in self.active_runs.items()}

    def _wake_dispatcher(self) -> None:
        if self.outbox_dispatcher:
            self.outbox_dispatcher.wake()


def _add_to_cache[T](cache: dict[str, T], key: str, value: T) -> None:
    """Make `key` the newest entry of `cache`, and evict the oldest beyond `_MAX_CACHE_SIZE`."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > _MAX_CACHE_SIZE:
        del cache[next(iter(cache))]
