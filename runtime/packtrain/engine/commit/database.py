"""The database's part in a commit: its receipt, its decision, and asking for that afterwards."""

import asyncio
import os
from contextlib import suppress

from packtrain.contracts import Session
from packtrain.engine.cancellation import Cancellation
from packtrain.engine.resources.session_pool import ResolvedConnection
from packtrain.engine.run_state import RunState
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import TaskError

_RESTART_TIMEOUT = 60.0
_POLL_INTERVAL = 0.25


class InDoubtError(TaskError):
    """A commit began and its outcome is open. Only a resume may touch this work again."""


class DatabaseParticipant:
    """The open transaction of `session`, whose commit `cancellation` can abort."""

    def __init__(
        self,
        run: RunState,
        cancellation: Cancellation,
        resolved: ResolvedConnection,
        session: Session,
    ) -> None:
        self._run = run
        self._cancellation = cancellation
        self._resolved = resolved
        self._session = session
        self.receipt: object = None
        """None if the transaction changed nothing, or if nobody could ask about it."""
        self.is_session_closed = False

    async def prepare(self) -> None:
        run = self._run
        self._cancellation.watch_session(self._session)
        self._session.pause = asyncio.sleep
        # The connection to a server can be lost in mid-commit, which a file's cannot.
        if (
            run.bus.is_durable
            or self._resolved.database.writer_lock(self._resolved.directory) is None
        ):
            self.receipt = await self._session.prepare(self._get_marker_key(), os.urandom(8).hex())

    def _get_marker_key(self) -> str:
        """A database keeps one marker for each key, so a commit in doubt retires its key."""
        run = self._run
        if run.in_doubt_count:
            return f"{run.id}.{run.in_doubt_count}"
        return run.id

    def describe(self) -> dict[str, object] | None:
        """Return what recovery needs to ask for the decision, or None if there is none."""
        if self.receipt is None:
            return None
        return {
            "name": self._resolved.name,
            "folder": self._resolved.directory,
            "settings": self._run.protect_value(Value(self._resolved.settings)),
            "receipt": self.receipt,
        }

    async def commit(self) -> None:
        """Return if the transaction committed, even though the reply was lost.

        Raise `InDoubtError` if that cannot be known, and otherwise the database's error.
        """
        try:
            await self._session.commit()
        except Exception as error:
            self.is_session_closed = True
            await self._run.session_pool.discard(self._resolved, self._session)
            if self.receipt is None:
                raise
            is_committed = await self._poll_commit_status()
            if is_committed is None:
                raise InDoubtError(
                    f"cannot tell whether the commit on '{self._resolved.name}' went through: "
                    f"{error}"
                ) from None
            if not is_committed:
                raise

    async def _poll_commit_status(self) -> bool | None:
        """Call `was_committed` until it returns, since a lost server may be restarting.

        Return None after `_RESTART_TIMEOUT`, or after one failure for a file database or a frame
        that is stopped.
        """
        database = self._resolved.database
        loop = self._run.loop
        deadline = loop.time() + _RESTART_TIMEOUT
        while True:
            with suppress(Exception):
                return await database.was_committed(self._resolved.directory, self.receipt)
            is_file = database.writer_lock(self._resolved.directory) is not None
            if is_file or self._cancellation.is_stopped or loop.time() > deadline:
                return None
            await asyncio.sleep(_POLL_INTERVAL)
