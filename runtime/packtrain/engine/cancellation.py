"""The cancellation and timeout state of one frame."""

import asyncio
import time
from collections.abc import Callable
from enum import IntEnum

from packtrain.contracts import Session
from packtrain.engine.resources.session_watchdog import SessionWatchdog
from packtrain.errors import TaskError


class FrameStopped(BaseException):
    """Unwinds a frame that was cancelled, timed out, or halted before it started.

    Like `asyncio.CancelledError`, it must pass through a task's `except Exception`.
    """


class StopLevel(IntEnum):
    """How far a frame was asked to stop. The level only rises."""

    NONE = 0
    HALTED = 1
    """It starts no new work. Running work may finish."""
    CANCELLED = 2
    """Running work is interrupted too."""


class Cancellation:
    """The stop requests of a frame, initially at `level`.

    As a context manager it marks the only block that a request interrupts, so the engine's own
    bookkeeping always completes. The block then raises `FrameStopped`.
    """

    __slots__ = (
        "_is_task_cancelled",
        "_task",
        "_timer",
        "_watchdog",
        "deadline",
        "level",
        "timeout_reason",
    )

    def __init__(self, level: StopLevel) -> None:
        self.level = level
        self.timeout_reason: str | None = None
        self.deadline: float | None = None
        """The timestamp at which the current attempt times out."""
        self._task: asyncio.Task[object] | None = None
        self._is_task_cancelled = False
        self._timer: asyncio.TimerHandle | None = None
        self._watchdog: SessionWatchdog | None = None

    @property
    def is_cancelled(self) -> bool:
        return self.level is StopLevel.CANCELLED

    @property
    def is_halted(self) -> bool:
        """True for a cancelled frame too."""
        return self.level is not StopLevel.NONE

    @property
    def is_stopped(self) -> bool:
        """True if the frame was cancelled or has timed out."""
        return self.level is StopLevel.CANCELLED or self.timeout_reason is not None

    @property
    def is_interruptible(self) -> bool:
        """True inside the `with` block."""
        return self._task is not None

    def halt(self) -> None:
        self.level = max(self.level, StopLevel.HALTED)

    def cancel(self) -> None:
        self.level = StopLevel.CANCELLED
        self._interrupt()

    def expire(self, reason: str) -> None:
        """Time out, with `reason` as the error message."""
        self.timeout_reason = reason
        self._interrupt()

    def clear_timeout(self) -> None:
        self.timeout_reason = None

    def start_timer(
        self, timeout: float, on_timeout: Callable[[str], None], deadline: float | None = None
    ) -> None:
        """Call `on_timeout` with a reason after `timeout` seconds, unless `stop_timer` is first.

        `deadline` is given if the `timeout` began in an earlier process.
        """
        now = time.time()
        self.deadline = deadline or now + timeout
        reason = f"timed out after {timeout:g}s"
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self.deadline - now, on_timeout, reason)

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def watch_session(self, session: Session) -> None:
        """Abort `session` if it does not reply after the frame is stopped."""
        if self._watchdog is None:
            self._watchdog = SessionWatchdog(asyncio.get_running_loop())
        self._watchdog.sessions.add(session)
        if self.is_stopped:
            self._watchdog.start()

    def unwatch_session(self, session: Session) -> None:
        if self._watchdog:
            self._watchdog.sessions.discard(session)

    def stop_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.stop()
            self._watchdog = None

    def _interrupt(self) -> None:
        if self._watchdog:
            self._watchdog.start()
        if self._task and not self._is_task_cancelled:
            self._is_task_cancelled = True
            self._task.cancel()

    def __enter__(self) -> None:
        if self.is_stopped:
            raise FrameStopped
        self._task = asyncio.current_task()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        task = self._task
        assert task
        self._task = None
        if self.is_stopped:
            self._is_task_cancelled = False
            task.uncancel()
            raise FrameStopped from error
        if isinstance(error, asyncio.CancelledError) and not task.cancelling():
            raise TaskError("something that the task awaited was cancelled") from error
