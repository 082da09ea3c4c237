"""The open database sessions of one run."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from packtrain.contracts import Connection, Database, Session


@dataclass(eq=False)
class ResolvedConnection:
    """The connection `name` with its `settings` evaluated. Its paths start at `directory`."""

    name: str
    connection: Connection
    directory: Path
    settings: dict[str, Any]
    is_retained: bool = False
    """True for `retain: true`: all tasks of the run share one session."""

    @cached_property
    def key(self) -> str:
        """Equal for two names that have the same settings."""
        return f"{self.directory}{sorted(self.settings.items())}"

    @cached_property
    def writer_lock(self) -> str | None:
        """The name of the lock that its writers must hold, or None if they need none."""
        lock = self.database.writer_lock(self.directory)
        if not lock and self.is_retained:
            return f"the retained connection '{self.name}'"
        return lock

    @property
    def database(self) -> Database:
        assert isinstance(self.connection, Database)
        return self.connection


class SessionPool:
    """Keeps idle sessions for reuse, and caches connections that have no expressions."""

    def __init__(self) -> None:
        self.constant_connections: dict[tuple[str, int, int], tuple[ResolvedConnection, object]]
        self.constant_connections = {}
        """By name and the ids of its definition and project, which the value keeps alive."""
        self.unreachable_keys: set[str] = set()
        """The keys of the connections that the current validation has failed to open."""
        self._idle_sessions: dict[tuple[str, bool], list[Session]] = {}
        self._closing_tasks: set[asyncio.Task[None]] = set()

    @property
    def has_retained_session(self) -> bool:
        """True if a session of a `retain: true` connection is idle."""
        return any(
            is_retained and sessions for (_, is_retained), sessions in self._idle_sessions.items()
        )

    async def acquire(
        self, resolved: ResolvedConnection, get_setting_changes: Callable[[str], Sequence[Any]]
    ) -> Session:
        """Return an idle or a new session of `resolved`.

        A new retained session gets its predecessor's `get_setting_changes(resolved.name)`.
        """
        while idle_sessions := self._idle_sessions.get((resolved.key, resolved.is_retained)):
            session = idle_sessions.pop()
            if session.is_reusable or resolved.is_retained:
                return session
            await _close_sessions([session])
        session = await resolved.database.open(resolved.directory)
        if resolved.is_retained:
            try:
                await session.restore_settings(get_setting_changes(resolved.name))
            except BaseException:
                await _close_sessions([session])
                raise
        return session

    def release(self, resolved: ResolvedConnection, session: Session) -> None:
        """Make `session` available to other tasks."""
        if session.is_borrowed and not resolved.is_retained:
            self._start_closing([session])
        else:
            self._idle_sessions.setdefault((resolved.key, resolved.is_retained), []).append(session)

    async def discard(self, resolved: ResolvedConnection, session: Session) -> None:
        """Close a failed `session` and the idle ones too, since the server may have restarted."""
        idle_sessions = self._idle_sessions.pop((resolved.key, resolved.is_retained), [])
        await _close_sessions([session, *idle_sessions])

    def start_closing_idle_sessions(self) -> None:
        """Close the idle sessions that are not retained, since one may lock its file."""
        for key, is_retained in list(self._idle_sessions):
            if not is_retained:
                self._start_closing(self._idle_sessions.pop((key, is_retained)))

    def _start_closing(self, sessions: list[Session]) -> None:
        task = asyncio.create_task(_close_sessions(sessions))
        self._closing_tasks.add(task)
        task.add_done_callback(self._closing_tasks.discard)

    async def close(self) -> None:
        while self._closing_tasks:
            await self._closing_tasks.pop()
        while self._idle_sessions:
            _, sessions = self._idle_sessions.popitem()
            await _close_sessions(sessions)


async def _close_sessions(sessions: list[Session]) -> None:
    for session in sessions:
        with suppress(Exception):  # the connection may already be broken
            await session.close()
