"""Propagating events from a frame to the top package: running handlers and counting errors."""

from packtrain.engine.attempt import PropagatedEvent
from packtrain.engine.frame import Frame, FrameEvent
from packtrain.engine.ledger.record import UNFINISHED_STATUSES
from packtrain.engine.planning.frame_factory import PROPAGATE_VARIABLE, create_handler_frame
from packtrain.engine.run_state import PriorityClass
from packtrain.events import Absorbed
from packtrain.model import Handler, Task
from packtrain.model.package import HandlerEvent

_LOOP_KINDS = ("for", "foreach")
_FAILURE_EVENTS = ("error", "task_failed")


async def fire_event(event: HandlerEvent, frame: Frame) -> None:
    """Run the handlers for `event` of `frame` and of its ancestors."""
    await propagate_event(PropagatedEvent(event, frame), frame)


async def propagate_event(event: FrameEvent, start: Frame, *, is_counted: bool = False) -> None:
    """Pass `event` to `start` and its ancestors, until one defers or absorbs it.

    `is_counted` continues an event that `start` has counted and deferred.
    """
    frame = start
    is_failure = event.event in _FAILURE_EVENTS
    while True:
        if is_failure:
            is_new = not (is_counted and frame is start)
            if is_new and event.event == "error":
                _count_error(event, frame)
            is_deferred = is_new and frame.defers_errors
        else:
            is_deferred = _waits_for_commit(event, frame)
        if is_deferred:
            frame.attempt.deferred_events.append(event)
            return
        if frame.parent is None and frame.has_failed:
            frame.run.mark_failing()
        is_absorbed = is_failure and _allows_failure(frame)
        handler = frame.definition.handlers.get(event.event)
        if handler and event.triggers_handlers and not await _run_handler(handler, frame, event):
            is_absorbed = True
        if is_absorbed or frame.parent is None:
            event.absorbed = is_absorbed or not frame.has_failed
            event.counted_up_to = frame.path
            _publish_late_absorption(event)
            return
        if frame.kind == "handler":
            event.triggers_handlers = False
        frame = frame.parent


def _allows_failure(frame: Frame) -> bool:
    return isinstance(frame.definition, Task) and frame.definition.allow_failure


def _count_error(error: FrameEvent, frame: Frame) -> None:
    """A loop whose `max_errors` tolerates `error` finishes, even if its job starts nothing new."""
    frame.attempt.errors.append(error)
    if (
        frame.kind in _LOOP_KINDS
        and not frame.has_failed
        and frame.priority_class < PriorityClass.RECOVERY
    ):
        for member in (frame, *frame.iterate_descendants()):
            member.priority_class = max(member.priority_class, PriorityClass.RECOVERY)


def _waits_for_commit(event: FrameEvent, frame: Frame) -> bool:
    """A handler outside the transaction of `frame` would otherwise wait for its locks."""
    if not frame.owns_transaction or event.source is frame:
        return False
    return event.event != "pre_execute" or frame.unit_of_work.writer_lock is not None


def _publish_late_absorption(event: FrameEvent) -> None:
    """A deferred error is absorbed only after the `TaskFinished` of its source was published."""
    if not (event.event == "error" and event.absorbed and event.failure and event.counted_up_to):
        return
    run = event.source.run
    record = run.ledger.records.get(event.failure.path)
    if record and record.status == "failed" and event.source.may_be_absorbed:
        run.publish(Absorbed(run=run.id, path=record.path, counted_up_to=event.counted_up_to))


async def _run_handler(handler: Handler, owner: Frame, event: FrameEvent) -> bool:
    """Run `handler` of the frame `owner`, and return whether `event` propagates further."""
    source = event.source
    if source.cancellation.is_cancelled:
        _mark_unhandled(source)
        return handler.propagate
    # A deferred event outlives its source, so the nearest live ancestor awaits the handler.
    caller = source
    while caller.caller and caller not in caller.caller.children:
        caller = caller.caller
    frame = create_handler_frame(handler, owner, event, caller)
    frame.register()
    # In a task of its own, so that nesting does not grow Python's stack.
    status = await frame.run.loop.create_task(frame.run.execute_frame(frame))
    if status in UNFINISHED_STATUSES:
        _mark_unhandled(source)
    return bool(frame.variables[PROPAGATE_VARIABLE].value.content)


def _mark_unhandled(source: Frame) -> None:
    """Keep the run from succeeding, and make a resume return to the handler of `source`."""
    source.must_run_again = True
    (source.parent or source).attempt.mark_incomplete()
    root = source.run.root
    if root.cancellation.is_cancelled:
        root.attempt.mark_incomplete()
