"""Breaks the connections of a stopped frame whose database does not reply."""

import asyncio

from packtrain.contracts import Session

GRACE_PERIOD = 3.0
"""Seconds that a statement or a commit has to end after a timeout or a cancel."""


class SessionWatchdog:
    """Calls `Session.abort` on the watched sessions once every `GRACE_PERIOD` after `start`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.sessions: set[Session] = set()
        self._loop = loop
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(GRACE_PERIOD, self._abort_sessions)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _abort_sessions(self) -> None:
        for session in self.sessions:
            session.abort()
        self._timer = None
        self.start()
