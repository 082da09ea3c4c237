"""The lifecycle of every frame: restore or attempt it, commit or roll back, retry, and report."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from packtrain import events
from packtrain.engine.attempt import Limits, PropagatedEvent
from packtrain.engine.cancellation import FrameStopped
from packtrain.engine.commit.database import InDoubtError
from packtrain.engine.context import FrameLogger
from packtrain.engine.control.effects import publish_effects
from packtrain.engine.control.event_propagation import fire_event, propagate_event
from packtrain.engine.control.task_events import publish_finished, start_work
from packtrain.engine.coordination.pools import acquire_pools, get_pool_name
from packtrain.engine.failures import create_failure, must_propagate
from packtrain.engine.frame import Frame
from packtrain.engine.ledger.record import TaskRecord
from packtrain.engine.ledger.write_history import MISSING
from packtrain.engine.planning.pool_selection import select_pools
from packtrain.engine.scope import evaluation, variables
from packtrain.errors import NotFoundError, StateError, TaskError, WorkerLostError
from packtrain.events import Failure, TaskStatus, Write
from packtrain.model import Computed, Executable, Task

type Body = Callable[[Frame], Awaitable[None]]
"""The work of one attempt. It calls `start_work` when it no longer waits for a slot."""

_LOG_EVENTS_KEY = "notices"
_KINDS_WITHOUT_EXECUTE_EVENTS = ("pass", "handler")
_CONTAINER_KINDS = ("pass", "handler", "sequence", "for", "foreach", "child", "top")


class RunAbortedError(TaskError):
    """A failure after which no frame of the run may start."""


async def execute(frame: Frame, body: Body) -> TaskStatus:
    """Run `body` in `frame` with retries, and return the final status. A failure does not raise.

    A frame that the ledger has as done is restored, and returns its recorded status. The caller
    calls `Frame.register` first.
    """
    try:
        record = frame.run.ledger.get_finished_record(frame.path)
        if record:
            status = await _restore(frame, record)
        else:
            status = await _run_attempts(frame, body)
        if status in ("succeeded", "failed") and _has_execute_events(frame):
            await fire_event("post_execute", frame)
        return status
    finally:
        frame.mark_ended()


async def fire_pre_execute(frame: Frame) -> None:
    """Run the `pre_execute` handlers at the first attempt, and stop `frame` if they fail it."""
    if frame.attempt.number == 1 and _has_execute_events(frame):
        await fire_event("pre_execute", frame)
        if frame.has_failed:
            raise FrameStopped


def abort_run(frame: Frame, failure: Failure) -> None:
    """Fail the run of `frame` with `failure`, and start nothing more, not even handlers."""
    run = frame.run
    run.is_aborted = True
    run.root.cancellation.halt()
    run.root.force_failure(failure)


def _has_execute_events(frame: Frame) -> bool:
    return frame.handler_scope is not None and frame.kind not in _KINDS_WITHOUT_EXECUTE_EVENTS


async def _restore(frame: Frame, record: TaskRecord) -> TaskStatus:
    frame.resources.release_slots()
    frame.begin_unit_of_work()
    if frame.owns_transaction:
        frame.leave_transaction()
    if frame.handler_scope or frame.parent is None:
        with suppress(Exception):  # only its last handlers and the run's result read them
            await variables.declare_variables(frame)
    publish_finished(frame, "restored")
    if record.status == "succeeded" and _has_execute_events(frame):
        # Each handler is restored too, unless it failed or was cancelled.
        await fire_event("pre_execute", frame)
        log_events = frame.run.ledger.get_decision(frame.path, _LOG_EVENTS_KEY)
        if log_events is not MISSING:
            for event, message in log_events:
                await propagate_event(PropagatedEvent(event, frame, message), frame)
    assert record.status
    return record.status


async def _run_attempts(frame: Frame, body: Body) -> TaskStatus:
    while True:
        frame.start_attempt()
        status, writes = await _run_attempt(frame, body)
        if status != "failed" or not frame.limits.retries_left or frame.is_blocked:
            break
        if not await _wait_to_retry(frame):
            if frame.cancellation.is_cancelled:
                status = "cancelled"
            break
    if status == "failed" and frame.limits.retries_left:
        frame.must_run_again = True
    frame.limits.retries_left = 0
    if status == "failed":
        await _report_failure(frame)
    else:
        await _report_outcome(frame, status, writes)
    return status


async def _run_attempt(frame: Frame, body: Body) -> tuple[TaskStatus, tuple[Write, ...]]:
    """Return the attempt's status, and the variable writes that `TaskFinished` must carry."""
    status: TaskStatus | None = None
    writes: tuple[Write, ...] = ()
    frame.begin_unit_of_work()
    try:
        try:
            status = await _run_body(frame, body)
            if status == "succeeded":
                writes = await _commit(frame)
                frame.cancellation.clear_timeout()  # a late commit is still a success
        finally:
            frame.cancellation.stop_timer()
    except FrameStopped:
        status = _get_stopped_status(frame)
    except BaseException as error:
        if must_propagate(error):
            raise
        status = "failed"
        _record_error(frame, error)
    finally:
        if status == "failed" and not frame.limits.retries_left:
            _fail_ancestors(frame)
        if status != "succeeded":
            await _roll_back(frame)
        frame.cancellation.stop_watchdog()
        frame.resources.release_slots()
        if frame.resources.pool_slots:
            frame.resources.release_pool_slots()
        if frame.owns_transaction:
            frame.leave_transaction()  # its last handlers run outside the transaction
    return status, writes


async def _run_body(frame: Frame, body: Body) -> TaskStatus:
    attempt = frame.attempt
    definition = frame.definition
    if definition.variables:
        await variables.declare_variables(frame)
    if definition.disabled and await _is_disabled(frame):
        return "disabled"
    if attempt.number == 1:
        if definition.is_static:
            frame.limits = Limits(*_get_raw_limits(definition))
        else:
            frame.limits = await _evaluate_limits(frame)
        if frame.run.ledger.waits.continued_attempts:
            _continue_attempt(frame)
    record = frame.run.ledger.records.get(frame.path)
    if record:
        for failure in record.tolerated:
            attempt.errors.append(PropagatedEvent("error", frame, failure=failure, absorbed=True))
    if frame.run.has_pools or frame.owns_transaction or get_pool_name(frame):
        await acquire_pools(frame, await select_pools(frame))
    await body(frame)
    if frame.cancellation.timeout_reason:
        raise FrameStopped
    if frame.has_failed:
        return "failed"
    if attempt.is_incomplete:
        return "cancelled"
    if frame.owns_transaction and frame.unit_of_work.failure:
        raise TaskError(f"rolled back, because {frame.unit_of_work.failure}")
    return "succeeded"


def _get_raw_limits(definition: Executable) -> tuple[Any, Any, Any]:
    """Return the arguments of `Limits`, each of which may be a `Computed`."""
    return definition.retries, definition.max_errors, definition.timeout


async def _evaluate_limits(frame: Frame) -> Limits:
    raw_limits = _get_raw_limits(frame.definition)
    return Limits(*[await evaluation.evaluate_setting(frame, limit) for limit in raw_limits])


def _continue_attempt(frame: Frame) -> None:
    """A run's suspension must not renew the retries or the timeout of the frames around a wait."""
    open_attempt = frame.run.ledger.waits.continued_attempts.pop(frame.path, None)
    if open_attempt:
        frame.attempt.number = open_attempt.number
        frame.attempt.deadline = open_attempt.deadline
        frame.limits.retries_left = max(frame.limits.retries_left - open_attempt.number + 1, 0)


async def _is_disabled(frame: Frame) -> bool:
    disabled = frame.definition.disabled
    if not isinstance(disabled, Computed):
        return disabled
    key = evaluation.create_decision_key("disabled", disabled)
    compute = partial(evaluation.evaluate_condition, frame, disabled.formula)
    decision = await evaluation.get_or_record_decision(frame, key, compute)
    return bool(decision.content)


async def _commit(frame: Frame) -> tuple[Write, ...]:
    unit_of_work = frame.unit_of_work
    if frame.resources.leases or unit_of_work.files or unit_of_work.signals:
        publish_effects(frame)
        await frame.resources.release_leases(reusable=True)
    record = frame.run.ledger.records.get(frame.path)
    if record and record.redo_only:
        await unit_of_work.roll_back_except(record.redo_only)
    if frame.transaction and not frame.owns_transaction:
        await unit_of_work.commit_within(frame.transaction)
        return ()
    return await unit_of_work.commit()


async def _roll_back(frame: Frame) -> None:
    run = frame.run
    leases = frame.resources.leases
    holds_mutex = leases and leases.transaction_mutex
    if frame.transaction and holds_mutex and not frame.limits.retries_left:
        # Before the mutex is released, so that no participant builds on this task's partial work.
        frame.transaction.mark_failed(_get_failure(frame))
    await frame.resources.release_leases(reusable=False)
    if (
        frame.owns_transaction
        and frame.has_started
        and frame.path not in run.ledger.pending_commits
    ):
        run.publish(events.RolledBack(run=run.id, path=frame.path))
        resolved = frame.unit_of_work.resolved
        if resolved:
            FrameLogger(frame).info(f"rolled back the transaction on '{resolved.name}'")
    await frame.unit_of_work.roll_back()


async def _wait_to_retry(frame: Frame) -> bool:
    """Publish the retry and sleep for `retry_wait`. Return whether the next attempt may start."""
    run = frame.run
    frame.mark_waiting_to_retry()
    try:
        delay = await evaluation.evaluate_setting(frame, frame.definition.retry_wait)
        retrying = events.TaskRetrying(
            run=run.id,
            path=frame.path,
            attempt=frame.attempt.number,
            wait=delay,
            error=frame.attempt.cause,
        )
        run.publish(retrying)
        variables.revert_variables(frame)
        with frame.interruptible():
            await asyncio.sleep(delay)
    except FrameStopped:
        return False
    except Exception as error:
        _record_error(frame, error)
        return False
    return not frame.is_blocked


def _get_failure(frame: Frame) -> Failure:
    cancelled = Failure(path=frame.path, type="Cancelled", message="was cancelled")
    return frame.attempt.cause or cancelled


def _get_stopped_status(frame: Frame) -> TaskStatus:
    timeout_reason = frame.cancellation.timeout_reason
    if timeout_reason:
        _record_error(frame, TaskError(timeout_reason), "TimeoutError")
    if frame.has_failed:
        return "failed"
    if frame.has_started or frame.attempt.number > 1:
        return "cancelled"
    return "not_run"


def _record_error(frame: Frame, error: BaseException, type_name: str | None = None) -> None:
    """Fail the attempt with `error`, which propagates once the frame has released its resources."""
    files = frame.transaction and frame.transaction.files
    if isinstance(error, NotFoundError) and files and files.has_moves:
        error.args = (f"{error}; moves in a transaction take effect at its commit",)
    failure = create_failure(frame, error)
    if type_name:
        failure = replace(failure, type=type_name)
    if not frame.has_started:
        frame.limits.timeout = None
        start_work(frame)
    error_event = PropagatedEvent("error", frame, failure=failure)
    frame.attempt.fail(failure)
    frame.attempt.errors.append(error_event)
    frame.attempt.deferred_events.append(error_event)
    if isinstance(error, RunAbortedError | InDoubtError | StateError):
        abort_run(frame, failure)
    elif isinstance(error, WorkerLostError):
        _get_worker_root(frame).force_failure(failure)


def _get_worker_root(frame: Frame) -> Frame:
    """Return the outermost ancestor of `frame` that uses the same worker."""
    worker = frame.package.worker
    while frame.parent and frame.parent.package.worker is worker:
        frame = frame.parent
    return frame


def _fail_ancestors(frame: Frame) -> None:
    """Apply `fail_parent_on_failure` and `fail_package_on_failure` of a failed `frame`."""
    task = frame.definition
    parent = frame.parent
    cause = frame.attempt.cause
    if not (isinstance(task, Task) and parent and cause):
        return
    if task.fail_parent_on_failure:
        frame.must_run_again = True
        parent.force_failure(cause)
        if parent.kind == "pass" and parent.parent:
            parent.parent.force_failure(cause)
    if task.fail_package_on_failure:
        frame.must_run_again = True
        while parent.parent and parent.parent.package is frame.package:
            parent.must_run_again = True  # it contains the cause, even if it absorbs the error
            parent = parent.parent
        parent.force_failure(cause)


async def _report_failure(frame: Frame) -> None:
    attempt = frame.attempt
    _fail_ancestors(frame)
    await _abort_transaction(frame, _get_failure(frame))
    if not attempt.errors:
        # A descendant failed it with an error that did not propagate this far. It counts once.
        error = PropagatedEvent("error", frame, failure=attempt.cause, triggers_handlers=False)
        attempt.errors.append(error)
        attempt.deferred_events.append(error)
    if frame.handler_scope and frame.kind not in _CONTAINER_KINDS:
        attempt.deferred_events.append(PropagatedEvent("task_failed", frame, failure=attempt.cause))
    await _propagate_pending_events(frame)
    publish_finished(frame, "failed")


async def _report_outcome(frame: Frame, status: TaskStatus, writes: tuple[Write, ...]) -> None:
    """Publish any final `status` but failed."""
    run = frame.run
    attempt = frame.attempt
    if attempt.log_events:
        value = [(log_event.event, log_event.message) for log_event in attempt.log_events]
        run.publish(events.Decided(run=run.id, path=frame.path, key=_LOG_EVENTS_KEY, value=value))
    publish_finished(frame, status, writes)
    if attempt.participant_failure:
        await _abort_transaction(frame, attempt.participant_failure)
    if attempt.log_events or attempt.deferred_events:
        await _propagate_pending_events(frame)
    if status == "cancelled" and frame.transaction:
        await frame.transaction.abort(Failure(path=frame.path, type="Cancelled", message=status))


async def _abort_transaction(frame: Frame, failure: Failure) -> None:
    """Abort the transaction of `frame`, unless an ancestor inside it has a retry left."""
    transaction = frame.transaction
    if transaction is None:
        return
    ancestors = list(frame.iterate_to_owner(transaction))[1:-1]
    for ancestor in ancestors:
        if ancestor.limits.retries_left:
            ancestor.attempt.participant_failure = failure
            return
    await transaction.abort(failure)


async def _propagate_pending_events(frame: Frame) -> None:
    for event in frame.attempt.take_pending_events():
        await propagate_event(event, frame, is_counted=True)
