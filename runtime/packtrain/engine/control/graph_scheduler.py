"""Running the tasks of one container in the order of their precedence constraints."""

import asyncio
from collections import deque
from functools import partial
from heapq import heapify, heappop, heappush

from packtrain.concurrency import resolve_future
from packtrain.engine.attempt import PropagatedEvent
from packtrain.engine.cancellation import FrameStopped
from packtrain.engine.control.event_propagation import propagate_event
from packtrain.engine.control.lifecycle import fire_pre_execute
from packtrain.engine.control.task_action import can_defer_journal_wait
from packtrain.engine.control.task_events import start_work
from packtrain.engine.failures import create_failure
from packtrain.engine.frame import Frame
from packtrain.engine.ledger.record import UNFINISHED_STATUSES, get_static_path
from packtrain.engine.ledger.run_ledger import CONDITION_KEY_PREFIX
from packtrain.engine.planning.frame_factory import create_task_frame
from packtrain.engine.planning.task_loader import find_loaded_template
from packtrain.engine.resources.task_priority import compute_priorities
from packtrain.engine.run_state import PriorityClass
from packtrain.engine.scope import evaluation
from packtrain.events import TaskFinished, TaskStatus
from packtrain.model import Action, Container, Task
from packtrain.model.base.field_types import Deferred

_BATCH_SIZE = 128

type _ReadyTask = tuple[float, int, str]
"""The priority, position and name of a task. The lowest starts first."""

_STATUSES_BY_OUTCOME: dict[str, tuple[TaskStatus, ...]] = {
    "success": ("succeeded", "disabled"),
    "failure": ("failed",),
    "completion": ("succeeded", "disabled", "failed"),
}


async def run_container(frame: Frame) -> None:
    """The body of a sequence or a handler."""
    definition = frame.definition
    container = definition.action if isinstance(definition, Task) else definition
    assert isinstance(container, Container)
    start_work(frame)
    await fire_pre_execute(frame)
    await GraphScheduler(frame, container).run()


class GraphScheduler:
    """Runs the tasks of `container` as children of `frame`, each once its edges are satisfied.

    Ready tasks start in batches. The first task of the next batch is the *barrier*: neither it
    nor a later task gets a frame until it would get a slot. That bounds the live frames, and the
    work of one iteration of the event loop.
    """

    def __init__(self, frame: Frame, container: Container) -> None:
        self._frame = frame
        self._container = container
        run = frame.run
        order = frame.package.definition.order
        self._is_serial = "serial" in (run.order, order)
        if order == "execution_number" or run.options.order:
            order = run.order
        self._priorities = compute_priorities(
            order, container, get_static_path(frame.path), frame.priority, run.task_durations
        )
        self._unstarted_positions = {name: index for index, name in enumerate(container.tasks)}
        self._ready_heap = [
            self._create_ready_task(name)
            for name, task in container.tasks.items()
            if not task.after
        ]
        heapify(self._ready_heap)
        self._barrier: _ReadyTask | None = None
        self._barrier_waiter: asyncio.Task[None] | None = None
        self._satisfied_edges: dict[str, list[str]] = {}
        """For each task, the predecessors whose edge to it was taken."""
        self._recovery_names: set[str] = set()
        """The tasks downstream of a failure or completion edge."""
        self._failure_followers: set[str] = set()
        """The tasks downstream of a failure edge."""
        self._running_tasks: dict[str, asyncio.Task[None]] = {}
        self._results: deque[tuple[str, TaskStatus | BaseException]] = deque()
        self._result_available: asyncio.Future[None] | None = None

    async def run(self) -> None:
        """Return when no task runs and none can start."""
        frame = self._frame
        self._start_ready_tasks()
        while self._running_tasks:
            if not self._results:
                self._result_available = frame.run.loop.create_future()
                # With a barrier it awaits a slot too, so it is not dormant.
                frame.await_children(len(self._running_tasks) + bool(self._barrier))
                await self._result_available
            if self._results:
                await self._handle_result(*self._results.popleft())
            if self._barrier and not self._running_tasks:
                self._remove_barrier()  # a cancel reaches only frames
            self._start_ready_tasks()
        frame.awaited_child_count = 1
        if frame.run.is_suspended:
            return
        if self._ready_heap:
            frame.attempt.mark_incomplete()
        for number, name in enumerate(self._unstarted_positions, 1):
            self._report_not_run(name)
            await frame.run.yield_periodically(number)

    async def _handle_result(self, name: str, result: TaskStatus | BaseException) -> None:
        del self._running_tasks[name]
        if isinstance(result, BaseException):
            await self._fail_task(name, result)
        elif result in UNFINISHED_STATUSES:
            self._frame.attempt.mark_incomplete()
        else:
            await self._follow_edges(name, result)

    def _create_ready_task(self, name: str) -> _ReadyTask:
        priority = self._frame.priority
        if not self._is_serial:
            priority = self._priorities.get(name, priority)
        return priority, self._unstarted_positions[name], name

    def _start_ready_tasks(self) -> None:
        max_running_count = len(self._running_tasks) + _BATCH_SIZE
        while self._ready_heap and self._frame.may_start_work:
            if self._is_serial and self._running_tasks:
                return
            if self._barrier and self._ready_heap[0] >= self._barrier:
                return
            if len(self._running_tasks) == max_running_count:
                self._set_barrier(self._ready_heap[0])
                return
            _, position, name = heappop(self._ready_heap)
            self._start_task(name, position)

    def _set_barrier(self, barrier: _ReadyTask) -> None:
        self._remove_barrier()
        self._barrier = barrier
        self._barrier_waiter = self._frame.run.loop.create_task(self._wait_at_barrier(barrier))

    def _remove_barrier(self) -> None:
        if self._barrier_waiter:
            self._barrier_waiter.cancel()
        self._barrier = None
        self._barrier_waiter = None

    async def _wait_at_barrier(self, barrier: _ReadyTask) -> None:
        """Queue for a slot in place of the task `barrier`, and then let its batch start."""
        frame = self._frame
        priority, position, _ = barrier
        slots = frame.package.slots or frame.run.slots
        await slots.wait_for_turn((priority, frame.get_child_position_key(position)))
        self._barrier = None
        self._barrier_waiter = None
        self._wake_up()

    def _wake_up(self) -> None:
        if self._result_available:
            resolve_future(self._result_available)

    def _start_task(self, name: str, position: int) -> None:
        run = self._frame.run
        task = self._container.tasks[name]
        if isinstance(task.action, Action):
            template = find_loaded_template(self._frame, task.action)
            if not can_defer_journal_wait(template):
                run.bus.flush_results()  # starts the journal write that the task will wait for
        frame = create_task_frame(self._frame, name, task, position)
        if name in self._recovery_names:
            frame.priority_class = max(frame.priority_class, PriorityClass.RECOVERY)
        if frame.is_blocked:
            self._frame.attempt.mark_incomplete()
            return
        del self._unstarted_positions[name]
        frame.priority = self._priorities.get(name, frame.priority)
        frame.predecessors = tuple(self._satisfied_edges.get(name, ()))
        frame.follows_failure = name in self._failure_followers
        frame.register()  # now, so that a cancel before its first step reaches it
        self._running_tasks[name] = run.loop.create_task(self._execute_task(frame))

    async def _execute_task(self, frame: Frame) -> None:
        result: TaskStatus | BaseException
        try:
            result = await frame.run.execute_frame(frame)
        except (Exception, asyncio.CancelledError) as error:  # `run` needs a result in every case
            result = error
        self._results.append((frame.name, result))
        self._wake_up()

    async def _follow_edges(self, name: str, status: TaskStatus) -> None:
        """Take the edges from the task `name` that `status` satisfies."""
        edges = self._container.successors.get(name, ())
        for number, (successor, constraint) in enumerate(edges, 1):
            await self._frame.run.yield_periodically(number)
            task = self._container.tasks[successor]
            required_count = len(task.after) if task.join == "all" else 1
            satisfied = self._satisfied_edges.setdefault(successor, [])
            if len(satisfied) == required_count or successor not in self._unstarted_positions:
                continue
            has_outcome = status in _STATUSES_BY_OUTCOME[constraint.outcome]
            if not (has_outcome or constraint.or_when):
                continue
            condition = constraint.when if has_outcome else constraint.or_when
            if condition is not None and not await self._evaluate_edge(condition, name, successor):
                continue
            satisfied.append(name)
            if constraint.outcome != "success" or not has_outcome or name in self._recovery_names:
                self._recovery_names.add(successor)
            is_failure_edge = constraint.outcome == "failure" and has_outcome
            if is_failure_edge or name in self._failure_followers:
                self._failure_followers.add(successor)
            if len(satisfied) == required_count:
                heappush(self._ready_heap, self._create_ready_task(successor))

    async def _evaluate_edge(self, condition: Deferred, name: str, successor: str) -> bool:
        """Return the `condition` of the edge from `name`. An error in it fails `successor`."""
        frame = self._frame
        key = evaluation.create_decision_key(CONDITION_KEY_PREFIX + successor, condition)
        compute = partial(evaluation.evaluate_condition, frame, condition)
        path = f"{frame.path}/{name}"
        try:
            decision = await evaluation.get_or_record_decision(frame, key, compute, path=path)
            return bool(decision.content)
        except FrameStopped:
            frame.attempt.mark_incomplete()
        except Exception as error:
            del self._unstarted_positions[successor]
            self._satisfied_edges[successor].append(name)
            await self._fail_task(successor, error)
        return False

    async def _fail_task(self, name: str, error: BaseException) -> None:
        """Report an `error` outside the lifecycle of the task `name`. No edge is taken from it."""
        frame = self._frame
        path = f"{frame.path}/{name}"
        if frame.run.ledger.get_finished_record(path):
            return
        event = PropagatedEvent("error", frame, failure=create_failure(frame, error, path))
        await propagate_event(event, frame)
        finished = TaskFinished(
            run=frame.run.id,
            path=path,
            kind=self._container.tasks[name].kind,
            status="failed",
            error=event.failure,
            absorbed=event.absorbed,
            counted_up_to=event.counted_up_to,
            after=tuple(self._satisfied_edges.get(name, ())),
        )
        frame.run.publish(finished)

    def _report_not_run(self, name: str) -> None:
        run = self._frame.run
        path = f"{self._frame.path}/{name}"
        if not run.ledger.get_finished_record(path):
            kind = self._container.tasks[name].kind
            run.publish(TaskFinished(run=run.id, path=path, kind=kind, status="not_run"))
