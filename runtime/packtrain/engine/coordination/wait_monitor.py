"""Detects that a run, or a part of it, does nothing but wait for signals and approvals."""

import asyncio

from packtrain.engine.frame import Frame, Run
from packtrain.engine.run_state import PriorityClass
from packtrain.events import RunStatusChanged, WaitEnded

_CHECK_DELAY = 0.02


class WaitMonitor:
    """Frees the pools of the parts of `run` that only wait, and reports or suspends the run.

    A frame is *dormant* if it waits, or if it is blocked on children that are all dormant.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._waiting_frames: set[Frame] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_reported = False

    def add(self, frame: Frame) -> None:
        """Note that `frame` has begun to wait."""
        self._waiting_frames.add(frame)
        self.request_check()

    def remove(self, frame: Frame) -> None:
        """Note that `frame` no longer waits."""
        run = self._run
        self._waiting_frames.remove(frame)
        if self._is_reported and not run.root.cancellation.is_cancelled:
            self._is_reported = False
            run.publish(RunStatusChanged(run=run.id, path=run.root.path, status="running"))
        if self._timer and not self._waiting_frames:
            self._timer.cancel()
            self._timer = None

    def request_check(self) -> None:
        """Examine the run shortly. A check visits every live frame, so requests are coalesced."""
        if self._waiting_frames and self._timer is None:
            self._timer = self._run.loop.call_later(_CHECK_DELAY, self._check)

    def suspend_if_dormant(self) -> bool:
        """End the run's attempt as `waiting` if that loses nothing, and return whether it did."""
        run = self._run
        dormant_frames = self._find_dormant_frames()
        if run.root not in dormant_frames or not _can_suspend(run, dormant_frames):
            return False
        waiting_paths = {frame.path for frame in self._waiting_frames}
        for wait in list(run.ledger.waits.open_waits.values()):
            if wait.path not in waiting_paths:  # it would wake the run, which would ignore it
                run.publish(WaitEnded(run=run.id, path=wait.path, wait_id=wait.wait_id))
        run.is_suspended = True
        run.root.cancel()
        return True

    def _check(self) -> None:
        self._timer = None
        run = self._run
        is_draining = run.min_priority_class is PriorityClass.HANDLER
        if (run.options.suspend_when_waiting or is_draining) and self.suspend_if_dormant():
            return
        dormant_frames = self._find_dormant_frames()
        if is_draining and run.root not in dormant_frames:
            return  # once the running tasks have finished, it may still be suspended
        blocked_frames = [frame for frame in self._waiting_frames if frame.is_blocked]
        for frame in blocked_frames:
            frame.cancel()  # or a failure elsewhere would be reported only when the wait ends
        if blocked_frames:
            return
        for frame in dormant_frames:
            for slot in frame.resources.pool_slots:
                slot.release()
        if run.root in dormant_frames and not self._is_reported:
            self._is_reported = True
            run.session_pool.start_closing_idle_sessions()
            run.publish(RunStatusChanged(run=run.id, path=run.root.path, status="waiting"))

    def _find_dormant_frames(self) -> set[Frame]:
        frames = [frame for frame in self._waiting_frames if not frame.cancellation.is_stopped]
        dormant_frames = set(frames)
        dormant_child_counts: dict[Frame, int] = {}
        while frames:
            caller = frames.pop().caller
            if caller is None:
                continue
            child_count = dormant_child_counts.get(caller, 0) + 1
            dormant_child_counts[caller] = child_count
            if child_count == caller.awaited_child_count == len(caller.children):
                dormant_frames.add(caller)
                frames.append(caller)
        return dormant_frames


def _can_suspend(run: Run, live_frames: set[Frame]) -> bool:
    """Return False if a resume would differ from continuing.

    It retries failed and unfinished tasks, repeats those whose variables were not stored, and
    cannot restore the temporary tables of a retained session.
    """
    if not run.coordinator.is_durable or run.has_unsaved_values:
        return False
    if run.session_pool.has_retained_session:
        return False
    for frame in live_frames:
        if frame.attempt.is_incomplete or frame.has_failed or frame.kind == "handler":
            return False
    records = run.ledger.records.values()
    return not any(record.status == "failed" and not record.absorbed for record in records)
