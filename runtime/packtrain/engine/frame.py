"""A frame is one execution of a package, task, loop pass or handler. A run is a tree of them."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, MutableMapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from hashlib import blake2s
from typing import Any, Protocol

from packtrain.contracts import Context, Worker
from packtrain.engine.attempt import Attempt, Limits, PropagatedEvent
from packtrain.engine.cancellation import Cancellation, StopLevel
from packtrain.engine.frame_resources import FrameResources
from packtrain.engine.ledger.record import get_static_path
from packtrain.engine.resources.priority_semaphore import PrioritySemaphore, WorkerSemaphore
from packtrain.engine.run_state import PriorityClass, RunState
from packtrain.engine.transactions.unit_of_work import UnitOfWork
from packtrain.engine.values.variable_cell import Value, VariableCell
from packtrain.events import Event, Failure, Level, Log, TaskStatus
from packtrain.model import Executable, Package, Project
from packtrain.model.package import HandlerEvent

PLAIN_SCOPE = Executable.model_construct()
"""The definition of a frame that has no settings of its own, such as a loop pass."""

_HANDLER_EVENTS: frozendict[Level, HandlerEvent] = frozendict(
    {"warning": "warning", "info": "information"}
)

type FrameEvent = PropagatedEvent[Frame]
type FrameFilter = Callable[[Frame], bool]


class FrameState(Enum):
    """The position of a frame in its lifecycle. docs/architecture.md draws the transitions."""

    PENDING = auto()
    """It evaluates its settings, or waits for a slot."""
    RUNNING = auto()
    WAITING_TO_RETRY = auto()
    ENDED = auto()


class FrameContext(Context):
    """The `Context` of a frame, as the evaluation of a Python function needs it."""

    @abstractmethod
    def wrap_value(self, content: Any) -> Value:
        """Return `content`, as sensitive if it contains a secret that this context has read."""


class WaitObserver(Protocol):
    """What the frames require of `WaitMonitor`."""

    def request_check(self) -> None: ...
    def suspend_if_dormant(self) -> bool: ...


class Run(RunState):
    """A `RunState` with its tree of frames.

    `Execution` sets the two callables, whose implementations import this module.
    """

    root: Frame
    create_context: Callable[[Frame], FrameContext]
    execute_frame: Callable[[Frame], Coroutine[Any, Any, TaskStatus]]
    wait_monitor: WaitObserver | None = None
    """Set when a task first waits for a signal or an approval."""


@dataclass(slots=True, eq=False)
class PackageScope:
    """The state that the frames of one call of the package `definition` share."""

    definition: Package
    project: Project
    project_frame: Frame = field(init=False)
    """The frame in which the project's own expressions are evaluated."""
    project_parameters: dict[str, VariableCell] = field(default_factory=dict)
    parameters: dict[str, VariableCell] = field(default_factory=dict)
    caller: Frame | None = None
    """The task that calls this package, if it is a child."""
    depth: int = 0
    slots: PrioritySemaphore | None = None
    """Enforces the `max_parallel` of a child."""
    worker: Worker | None = None
    """The process or cluster worker that runs its actions, if this process does not."""
    worker_semaphore: WorkerSemaphore | None = None


class Frame:
    """One execution of `definition`, identified by `path`.

    `kind` is a task's type, or one of top, child, pass, handler and project. `parent` is the
    enclosing scope, and `position` the frame's index in it. `caller` is the frame that awaits
    this one, which differs from `parent` only for a handler.
    """

    def __init__(
        self,
        run: Run,
        package: PackageScope,
        definition: Executable,
        kind: str,
        name: str,
        path: str,
        parent: Frame | None = None,
        position: int = 0,
        caller: Frame | None = None,
    ) -> None:
        caller = caller or parent
        self.run = run
        self.package = package
        self.definition = definition
        self.kind = kind
        self.name = name
        self.path = path
        self.parent = parent
        self.caller = caller
        self.children: set[Frame] = set()
        """The frames that this one awaits."""
        self.awaited_child_count = 1
        """While `children` has this size, the frame does nothing but await them."""
        self.variables: dict[str, VariableCell] = {}
        self.is_logging_enabled = self._resolve_logging()
        self.handler_scope: Frame | None = parent and parent.handler_scope
        """The nearest frame that has handlers, starting with this one."""
        if definition.handlers:
            self.handler_scope = self
        self.handler_counts: dict[str, int] = {}

        self.position_key = b""
        self.priority = 0.0
        self.priority_class = PriorityClass.ORDINARY
        if caller:
            self.position_key = caller.get_child_position_key(position)
            self.priority = caller.priority
            self.priority_class = caller.priority_class
        if kind == "handler":
            self.priority_class = PriorityClass.HANDLER
        self.predecessors: tuple[str, ...] = ()
        """The names of the tasks whose edges started this one."""
        self.follows_failure = False

        self.state = FrameState.PENDING
        self.started_at = 0.0
        self.must_run_again = False
        """True if a resume must repeat it even though its errors were absorbed."""
        self.limits = Limits()
        self.attempt: Attempt[Frame] = Attempt()
        self.cancellation = Cancellation(self._get_initial_stop_level())
        self.resources = FrameResources()
        self.transaction: UnitOfWork | None = None
        """The declared transaction that this frame takes part in."""
        self._unit_of_work: UnitOfWork | None = None

    def _get_initial_stop_level(self) -> StopLevel:
        if self.caller and self.caller.cancellation.is_stopped:
            handles_timeout = self.kind == "handler" and not self.caller.cancellation.is_cancelled
            if not handles_timeout:
                return StopLevel.CANCELLED
        if self.run.is_aborted:
            return StopLevel.HALTED
        return StopLevel.NONE

    def _resolve_logging(self) -> bool:
        """A child package always forwards its log, and its caller's setting applies to that."""
        setting = self.definition.logging
        calling_task = self.package.caller
        if setting == "inherit" or (calling_task and self.parent is calling_task):
            return self.parent is None or self.parent.is_logging_enabled
        return setting == "enabled" and (calling_task is None or calling_task.is_logging_enabled)

    # Identity and position in the tree

    @property
    def id(self) -> str:
        return self.definition.id or create_guid(self.path)

    @property
    def display_name(self) -> str:
        return self.definition.display_name or self.name

    def create_child(
        self, definition: Executable, kind: str, name: str, position: int = 0
    ) -> Frame:
        """Return a frame of the same class for a task or a loop pass inside this one."""
        separator = "" if kind == "pass" else "/"
        path = f"{self.path}{separator}{name}"
        return type(self)(self.run, self.package, definition, kind, name, path, self, position)

    def get_child_position_key(self, position: int) -> bytes:
        """Return the key that sorts the child at `position` among all frames, as written."""
        return self.position_key + position.to_bytes(4)

    def is_descendant_of(self, other: object) -> bool:
        """Return whether `other` is this frame or awaits it, directly or not."""
        return any(frame is other for frame in self.iterate_callers())

    def iterate_callers(self) -> Iterator[Frame]:
        """Yield this frame and those that await it, ending with the root."""
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.caller

    def iterate_descendants(self, is_excluded: FrameFilter | None = None) -> Iterator[Frame]:
        """Yield the live descendants, without the subtrees whose root `is_excluded`."""
        stack = list(self.children)
        while stack:
            frame = stack.pop()
            if not (is_excluded and is_excluded(frame)):
                yield frame
                stack.extend(frame.children)

    # State transitions

    def register(self) -> None:
        """Join the caller's children, through which a cancel reaches this frame."""
        if self.caller:
            self.caller.children.add(self)
        self.run.activity_count += 1

    def await_children(self, count: int) -> None:
        """Note that the frame is blocked until one of its `count` children ends."""
        self.awaited_child_count = count
        if self.run.wait_monitor:
            self.run.wait_monitor.request_check()

    def mark_running(self) -> None:
        """PENDING to RUNNING. The timeout starts now."""
        self.state = FrameState.RUNNING
        if not self.started_at:
            self.started_at = self.run.loop.time()
        if self.limits.timeout:
            self.cancellation.start_timer(self.limits.timeout, self.time_out, self.attempt.deadline)

    def mark_waiting_to_retry(self) -> None:
        """RUNNING to WAITING_TO_RETRY."""
        self.state = FrameState.WAITING_TO_RETRY
        self.cancellation.clear_timeout()

    def start_attempt(self) -> None:
        """Begin the first attempt, or go from WAITING_TO_RETRY to PENDING with a new one."""
        if self.state is FrameState.WAITING_TO_RETRY:
            self.state = FrameState.PENDING
            self.limits.retries_left -= 1
            self.attempt = Attempt(self.attempt.number, log_events=self.attempt.log_events)
        self.attempt.number += 1

    def mark_ended(self) -> None:
        """Any state to ENDED."""
        self.state = FrameState.ENDED
        self.run.activity_count += 1
        if self.caller:
            self.caller.children.discard(self)

    @property
    def has_started(self) -> bool:
        """True if the current attempt has begun its work."""
        return self.state is not FrameState.PENDING

    @property
    def has_ended(self) -> bool:
        return self.state is FrameState.ENDED

    # Failure and cancellation

    @property
    def has_failed(self) -> bool:
        if self.attempt.forced_failure is not None:
            return True
        return 0 < self.limits.max_errors <= len(self.attempt.errors)

    @property
    def defers_errors(self) -> bool:
        """True if errors must not propagate further before its retry or its rollback."""
        return self.limits.retries_left > 0 or self.owns_transaction

    @property
    def may_start_work(self) -> bool:
        cancellation = self.cancellation
        is_stopping = cancellation.is_halted or cancellation.timeout_reason is not None
        return not is_stopping and self.attempt.forced_failure is None

    @property
    def is_blocked(self) -> bool:
        """True if it is halted, or if its priority class is below the minimum of the run."""
        return self.cancellation.is_halted or self.priority_class < self.run.min_priority_class

    @property
    def may_be_absorbed(self) -> bool:
        """True if its failure is final, provided that none of its errors fails the run."""
        is_unfinished = self.attempt.is_incomplete and self.is_blocked
        return not (self.must_run_again or self.run.is_aborted or is_unfinished)

    def force_failure(self, failure: Failure) -> None:
        """Fail with `failure` and halt the descendants.

        Child packages and handlers run to their end, unless the run is aborted.
        """

        def is_independent(frame: Frame) -> bool:
            is_separate = frame.package is not self.package or frame.kind == "handler"
            return is_separate and not self.run.is_aborted

        self.attempt.fail(failure)
        for descendant in self.iterate_descendants(is_independent):
            descendant.cancellation.halt()

    def cancel(self) -> None:
        """Cancel this frame and its descendants."""
        self.cancellation.cancel()
        # Nested cancel scopes would do this too, but would limit the depth of child packages.
        for descendant in self.iterate_descendants():
            descendant.cancellation.cancel()

    def time_out(self, reason: str) -> None:
        """Fail with `reason`, and cancel the descendants.

        A handler of this frame or of an ancestor continues, since it may be sending an alert.
        """

        def is_outer_handler(frame: Frame) -> bool:
            return frame.kind == "handler" and self.is_descendant_of(frame.parent)

        self.cancellation.expire(reason)
        for descendant in self.iterate_descendants(is_outer_handler):
            descendant.cancellation.cancel()

    # Transactions

    @property
    def unit_of_work(self) -> UnitOfWork:
        """The uncommitted work of the frame itself."""
        if self._unit_of_work is None:
            self._unit_of_work = UnitOfWork(self.run, self.path, self.cancellation)
        return self._unit_of_work

    @property
    def owns_transaction(self) -> bool:
        return self.transaction is not None and self.transaction is self._unit_of_work

    def begin_unit_of_work(self) -> None:
        """Start a new unit of work, and join or declare a transaction as `definition` says."""
        setting = self.definition.transaction
        outer = self.parent.transaction if self.parent else None
        if outer and (setting == "not_supported" or self._handles_failure_of(outer)):
            outer = None
        is_declared = setting == "required" and outer is None
        self._unit_of_work = UnitOfWork(self.run, self.path, self.cancellation, is_declared)
        self.transaction = self._unit_of_work if is_declared else outer

    def leave_transaction(self) -> None:
        self.transaction = None

    def iterate_to_owner(self, unit_of_work: UnitOfWork) -> Iterator[Frame]:
        """Yield this frame and its ancestors, up to and including the owner of `unit_of_work`."""
        frame: Frame | None = self
        while frame:
            yield frame
            if frame._unit_of_work is unit_of_work:
                return
            frame = frame.parent

    def _handles_failure_of(self, transaction: UnitOfWork) -> bool:
        """A handler, or a move of a rejected file, must outlast the rollback of `transaction`."""
        if transaction.failure is None or self.kind not in ("handler", "file"):
            return False
        *participants, _ = self.iterate_to_owner(transaction)
        return self.kind == "handler" or any(frame.follows_failure for frame in participants)

    # Concurrency slots

    async def acquire_slot(self) -> None:
        """Wait for a slot of the child package, if it has a limit, and then one of the run."""
        root = self.run.root
        try:
            for semaphore in filter(None, (self.package.slots, self.run.slots)):
                is_only_task = self.caller is root and len(root.children) == 1
                if not (is_only_task and semaphore.acquire_if_unused()):
                    await semaphore.acquire((self.priority, self.position_key))
                self.resources.add_slot(semaphore)
        except BaseException:
            self.resources.release_slots()
            raise

    @asynccontextmanager
    async def idle(self) -> AsyncIterator[None]:
        """Release the slots for the duration of the block."""
        frame = self.running_frame
        had_slot = bool(frame.resources.slots)
        frame.resources.release_slots()
        try:
            yield
        finally:
            # The task may catch the error and continue, unless the frame is being stopped.
            if had_slot and not frame.cancellation.is_stopped:
                await frame.acquire_slot()

    async def pause(self, seconds: float) -> None:
        """Sleep for `seconds` without a slot."""
        async with self.idle():
            await asyncio.sleep(seconds)

    # The effects of a frame, which `ValidationFrame` overrides

    @property
    def running_frame(self) -> Frame:
        """The frame whose slot and timeout apply to this one's work."""
        return self

    def interruptible(self) -> AbstractContextManager[None]:
        """Return the context in which a cancel or a timeout interrupts the frame. It may nest."""
        if self.cancellation.is_interruptible:
            return nullcontext()
        return self.cancellation

    def create_function_context(self) -> FrameContext:
        """Return the argument for a Python function that computes a setting or a variable."""
        return self.run.create_context(self)

    def get_uncommitted_cells(self) -> MutableMapping[tuple[str, str], VariableCell]:
        """Return the variables declared in its transaction, by path and name."""
        if self.transaction is None:
            return {}
        return self.transaction.cells

    def publish_decision(self, event: Event) -> None:
        """Publish `event`, which a retry or a resume replays."""
        self.run.publish(event)

    def publish_log(self, event: Log) -> None:
        """Publish `event` if logging is enabled, and queue it for the handlers."""
        if self.handler_scope and event.level in _HANDLER_EVENTS:
            log_event = PropagatedEvent(_HANDLER_EVENTS[event.level], self, event.message)
            self.attempt.log_events.append(log_event)
        warnings = self.run.validation_warnings
        is_repeated = warnings and (get_static_path(self.path), event.message) in warnings
        if self.is_logging_enabled and not is_repeated:
            self.run.publish(event)


def create_guid(text: str, suffix: str = "") -> str:
    """Return a hash of `text` that ends in `suffix`, in the format of an SSIS GUID."""
    digest = blake2s(text.encode(errors="replace"), digest_size=16).hexdigest()
    digits = (digest[len(suffix) :] + suffix).upper()
    return f"{{{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}}}"
