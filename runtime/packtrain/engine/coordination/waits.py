"""A task's wait for a signal or an approval, which may outlast the run's process."""

import os
from collections.abc import Mapping

from packtrain.contracts.coordination import Decision, TimedOut, WaitOutcome, Waits
from packtrain.engine.coordination.pools import acquire_pools
from packtrain.engine.coordination.signals import check_signal_identifiers
from packtrain.engine.coordination.wait_monitor import WaitMonitor
from packtrain.engine.frame import Frame
from packtrain.engine.ledger.record import get_static_path
from packtrain.engine.run_state import PriorityClass
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import TaskError, format_unknown_name
from packtrain.events import (
    ApprovalDecided,
    ApprovalRequested,
    Log,
    OpenAttempt,
    WaitEnded,
    WaitStarted,
)
from packtrain.expressions import freeze


def check_wait(frame: Frame, notification: str | None) -> None:
    """Raise `TaskError` if `frame` cannot wait, or if its run has no `notification`."""
    for ancestor in frame.iterate_callers():
        if ancestor.transaction:
            raise TaskError(
                "cannot wait for a signal or an approval inside the transaction of "
                f"{ancestor.transaction.path}, which would hold its locks meanwhile; move the task "
                "before or after it"
            )
    notifications = frame.run.root.package.project.notifications
    if notification is not None and notification not in notifications:
        raise TaskError(format_unknown_name("notification", notification, notifications))


async def wait_for_signal(frame: Frame, name: str) -> Value:
    """Return the payload of the next signal `name`."""
    check_wait(frame, None)
    check_signal_identifiers(frame, name)
    outcome = await _TaskWait(frame, signal=name).run()
    assert isinstance(outcome, Mapping)
    values = {key: frame.run.restore_value(item) for key, item in outcome.items()}
    payload = freeze({key: value.content for key, value in values.items()})
    return Value(payload, any(value.sensitive for value in values.values()))


async def wait_for_approval(frame: Frame, message: str, notification: str | None) -> Decision:
    """Ask `message`, through `notification` if there is one, and return the answer."""
    check_wait(frame, notification)
    run = frame.run
    wait = _TaskWait(frame, message=run.secrets.mask(message), notification=notification)
    decision = await wait.run()
    assert isinstance(decision, Decision)
    decided = ApprovalDecided(
        run=run.id,
        path=frame.path,
        is_approved=decision.is_approved,
        comment=run.secrets.mask(decision.comment),
        decision_time=decision.time,
    )
    run.publish(decided)
    if decided.is_approved:  # a rejection is logged as the task's failure
        message = f"approved: {decided.comment}" if decided.comment else "approved"
        frame.publish_log(Log(run=run.id, path=frame.path, level="info", message=message))
    return decision


class _TaskWait:
    """The wait of `frame` for `signal`, or else for the answer to `message`.

    It keeps its id until the task has used its outcome, so a resume receives the same signal.
    """

    def __init__(
        self,
        frame: Frame,
        *,
        signal: str | None = None,
        message: str | None = None,
        notification: str | None = None,
    ) -> None:
        self._frame = frame
        self._signal = signal
        self._message = message
        self._notification = notification
        self._subject = f"the signal '{signal}'" if signal else "an approval"

    async def run(self) -> WaitOutcome:
        """Return a payload or a decision. The task's timeout stops the frame."""
        frame = self._frame
        run = frame.run
        self._require_no_uncommitted_work()
        frame.attempt.has_waited = True
        # The stored wait enforces the timeout, since a signal may arrive while no process runs.
        frame.cancellation.stop_timer()
        started = self._start()
        try:
            async with frame.idle():
                await run.bus.wait_until_stored()
                outcome = await self._get_outcome(await run.coordinator.get_waits(), started)
                await acquire_pools(frame)
        finally:
            is_draining = run.min_priority_class is PriorityClass.HANDLER
            is_continued_later = run.is_suspended or (is_draining and frame.cancellation.is_stopped)
            if not is_continued_later:
                ended = WaitEnded(run=run.id, path=frame.path, wait_id=started.wait_id)
                run.publish(ended)
                run.coordinator.apply(ended)
        if isinstance(outcome, TimedOut):
            duration = f" after {frame.limits.timeout:g}s" if frame.limits.timeout else ""
            reason = f"timed out{duration} while waiting for {self._subject}"
            frame.time_out(reason)
            raise TaskError(reason)
        if frame.limits.timeout:
            frame.cancellation.start_timer(frame.limits.timeout, frame.time_out)
        return outcome

    def _require_no_uncommitted_work(self) -> None:
        frame = self._frame
        if frame.attempt.has_waited:
            raise TaskError("a task can wait for only one signal or approval")
        if frame.resources.leases or frame.unit_of_work.files or frame.unit_of_work.signals:
            raise TaskError(
                f"cannot wait for {self._subject} after using a connection, writing a file or "
                "sending a signal; wait in a task of its own"
            )

    def _start(self) -> WaitStarted:
        frame = self._frame
        run = frame.run
        previous = run.ledger.records[frame.path].last_wait
        if previous and previous.signal != self._signal:
            previous = None
        is_continued = False
        if previous and frame.path in run.ledger.waits.open_waits:
            is_continued = True
            frame.cancellation.deadline = previous.attempts[0].deadline
        callers = list(frame.iterate_callers())
        deadlines = [caller.cancellation.deadline for caller in callers]
        started = WaitStarted(
            run=run.id,
            path=frame.path,
            wait_id=previous.wait_id if previous else os.urandom(8).hex(),
            static_path=get_static_path(frame.path),
            signal=self._signal,
            message=self._message,
            deadline=min(filter(None, deadlines), default=None),
            attempts=tuple(
                OpenAttempt(caller.path, caller.attempt.number, caller.cancellation.deadline)
                for caller in callers
                if caller is frame or caller.attempt.number > 1 or caller.cancellation.deadline
            ),
        )
        run.publish(started)
        run.coordinator.apply(started)
        if self._message is not None and not is_continued:
            requested = ApprovalRequested(
                run=run.id, path=frame.path, message=self._message, notify=self._notification
            )
            run.publish(requested)
        return started

    async def _get_outcome(self, waits: Waits, started: WaitStarted) -> WaitOutcome:
        frame = self._frame
        run = frame.run
        outcome = await waits.find_outcome(started.wait_id)
        if outcome is not None:
            return outcome
        message = f"waiting for {self._subject}"
        if self._message:
            message += f": {self._message}"
        frame.publish_log(Log(run=run.id, path=frame.path, level="info", message=message))
        if not isinstance(run.wait_monitor, WaitMonitor):
            run.wait_monitor = WaitMonitor(run)
        monitor = run.wait_monitor
        monitor.add(frame)
        try:
            return await waits.wait_for_outcome(started.wait_id, frame.cancellation.deadline)
        finally:
            monitor.remove(frame)
