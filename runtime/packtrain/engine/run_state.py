"""The options, services and counters that all frames of one run share."""

import asyncio
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from packtrain.concurrency import ThreadPool
from packtrain.contracts import DefinitionLoader
from packtrain.engine.ledger.run_ledger import Ledger
from packtrain.engine.resources.priority_semaphore import PrioritySemaphore
from packtrain.engine.resources.session_pool import SessionPool
from packtrain.engine.resources.writer_locks import WriterLocks
from packtrain.engine.values.secret_registry import SecretRegistry
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import UnresolvedValueError
from packtrain.event_bus import EventBus
from packtrain.events import Event
from packtrain.memory import MemoryBudget
from packtrain.model import ConnectionDefinition, Environment, Job, Project, Secret, Task
from packtrain.model.package import SchedulingPolicy
from packtrain.model.path_mapping import PathResolver, UnmappedPathError
lazy from packtrain.contracts.coordination import Coordinator

_DEFAULT_SLOT_COUNT = (os.cpu_count() or 1) + 2
_MAX_RESTORES_PER_ITERATION = 32


class PriorityClass(IntEnum):
    """The class of a frame's work. A run that fails or shuts down starts only the higher ones."""

    ORDINARY = 0
    RECOVERY = 1
    """Behind a failure or completion edge, or in a loop that tolerates an error."""
    HANDLER = 2


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The arguments of the request that started a run."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    env: str | None = None
    connections: Mapping[str, ConnectionDefinition] = field(default_factory=dict)
    map_paths: Mapping[str, str] = field(default_factory=dict)
    translate_sql: bool = False
    replace: Mapping[str, Any] = field(default_factory=dict)
    resources: Mapping[str, Any] = field(default_factory=dict)
    job: Job | None = None
    scheduled_time: datetime | None = None
    max_threads: int | None = None
    order: SchedulingPolicy | None = None
    warn_as_error: bool = False
    offline: bool = False
    suspend_when_waiting: bool = False
    trigger_files: Sequence[str] = ()


class _OfflineLocator(PathResolver):
    """Postpones the check of a path on another machine until the run."""

    def locate(self, path: str | Path) -> Path:
        try:
            return super().locate(path)
        except UnmappedPathError:
            raise UnresolvedValueError from None


class RunState:
    """The shared state of a run of `project`. The subclass `Run` adds the tree of frames."""

    coordinator: Coordinator
    """Set before the run starts. Validation has none."""

    def __init__(
        self, project: Project, options: RunOptions, library: DefinitionLoader, threads: ThreadPool
    ) -> None:
        self._project = project
        self._loop_thread_id = threading.get_ident()
        self.id = ""
        self.options = options
        self.start_time = datetime.now().astimezone()
        self.scheduled_time = options.scheduled_time or self.start_time
        self.is_design_time = False

        self.loop = asyncio.get_running_loop()
        self.bus = EventBus()
        self.library = library
        self.threads = threads
        self.ledger = Ledger()
        self.secrets = SecretRegistry()
        self.session_pool = SessionPool()
        self.memory_budget = MemoryBudget()
        self.variable_lock = threading.RLock()

        self.only: list[str] = []
        """The static paths of the tasks that the job selects."""
        self.skip: list[str] = []
        """The static paths of the tasks that the job skips."""
        self.replacements: dict[str, Task] = {}
        """The tasks whose action runs instead of another's, by the end of that one's path."""
        self.min_priority_class = PriorityClass.ORDINARY
        """No frame with a lower priority class starts."""
        self.is_aborted = False
        self.is_suspended = False
        """True once its frames are being unwound so that it can wait without a process."""
        self.has_pools = False
        self.has_unsaved_values = False
        self.order: SchedulingPolicy = "execution_number"
        self.task_durations: Mapping[str, float] = {}
        """The durations in earlier runs, by static path."""
        self.activity_count = 0
        """Incremented whenever a frame starts or ends, or a traversal yields."""
        self.slots = PrioritySemaphore(_DEFAULT_SLOT_COUNT, self.get_activity_count)
        self.live_child_count = 0

        self.expected_headers: dict[str, bytes] = {}
        """The header of each file that the run appends to."""
        self.in_doubt_count = 0
        """The number of commits whose outcome is unknown."""
        self.validation_warnings: set[tuple[str, str]] = set()
        """The static path and message of each, so that a task does not log it again."""

    @cached_property
    def writer_locks(self) -> WriterLocks:
        return WriterLocks()

    @cached_property
    def commit_lock(self) -> asyncio.Lock:
        """Held while a commit that includes variable writes is undecided."""
        return asyncio.Lock()

    @cached_property
    def restore_throttle(self) -> asyncio.Semaphore:
        """Limits the loop passes that one iteration of the event loop restores."""
        return asyncio.Semaphore(_MAX_RESTORES_PER_ITERATION)

    @property
    def is_on_loop(self) -> bool:
        """True in the thread of the run's event loop."""
        return threading.get_ident() == self._loop_thread_id

    def get_activity_count(self) -> int:
        return self.activity_count

    async def yield_periodically(self, item_number: int, interval: int = 128) -> None:
        """Let the event loop run after every `interval` items of a traversal that may be long.

        `item_number` counts from 1. The pause counts as activity, so it grants no slot early.
        """
        if item_number % interval == 0:
            self.activity_count += 1
            await asyncio.sleep(0)
            self.activity_count += 1

    def get_environment(self, project: Project) -> Environment | None:
        """Return the run's environment, or the one that another `project` was deployed with."""
        name = self.options.env
        if project is not self._project and project.deployment:
            name = project.deployment.env
        return project.environments.get(name or "")

    def get_locator(self, project: Project) -> PathResolver:
        """Return the resolver of `project`'s paths, with all path mappings of the run."""
        mappings = dict(project.map_paths)
        environment = self.get_environment(project)
        if environment:
            mappings |= environment.map_paths
        mappings |= self.options.map_paths
        locator_class = _OfflineLocator if self.options.offline else PathResolver
        return locator_class(project.folder, mappings, project.windows_paths, project.is_confined)

    def mark_failing(self) -> None:
        """Note that the run cannot succeed. A job then starts no more ordinary work."""
        if self.options.job and self.options.job.on_failure == "fail_package":
            self.min_priority_class = max(self.min_priority_class, PriorityClass.RECOVERY)

    def publish(self, event: Event) -> None:
        """Apply `event` to the ledger and send it to the subscribers."""
        self.ledger.apply(event)
        self.bus.publish(event)

    def protect_value(self, value: Value) -> Any:
        """Return the content of `value` for an event: a `Secret` if it is or contains one."""
        if value.sensitive or self.secrets.occurs_in(value.content):
            return Secret(value.content)
        return value.content

    def restore_value(self, stored: Any) -> Value:
        """Reverse `protect_value`, and register a `stored` secret for masking."""
        if not isinstance(stored, Secret):
            return Value(stored)
        self.secrets.add(stored.value, derived=True)
        return Value(stored.value, sensitive=True)
