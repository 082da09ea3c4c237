"""The database sessions and locks that one task holds until it ends."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from packtrain.contracts import Session
from packtrain.engine.cancellation import Cancellation
from packtrain.engine.resources.session_pool import ResolvedConnection
from packtrain.engine.run_state import RunState


@dataclass(slots=True)
class DatabaseEffects:
    """The combined `SessionEffects` of all sessions of a task."""

    has_written: bool = False
    has_added_rows: bool = False
    has_autocommitted: bool = False
    loaded_tables: set[str] = field(default_factory=set)
    cleared_tables: set[str] = field(default_factory=set)
    setting_changes: dict[str, list[Any]] = field(default_factory=dict)
    """Those of retained sessions, by connection name."""


class SessionLeases:
    """What `SessionAcquirer` has acquired for a task. `cancellation` aborts the sessions."""

    def __init__(self, run: RunState, cancellation: Cancellation) -> None:
        self._run = run
        self._cancellation = cancellation
        self.acquisition_lock = asyncio.Lock()
        """Serializes the task's concurrent requests for sessions."""
        self.own_sessions: dict[str, tuple[ResolvedConnection, Session]] = {}
        """The sessions outside any transaction, by connection key."""
        self.writer_locks: dict[str, str | None] = {}
        """The name of the lock held for each connection key, or None if it needs none."""
        self.transaction_mutex: asyncio.Lock | None = None
        """The mutex of a declared transaction, while the task holds it."""
        self.deadlock_monitors: dict[Session, asyncio.Task[None]] = {}
        self._used_sessions: dict[Session, ResolvedConnection] = {}
        self._writing_sessions: set[Session] = set()
        self._has_autocommit_writer = False

    def record_use(
        self, session: Session, resolved: ResolvedConnection, *, writes: bool, joins: bool
    ) -> None:
        """Track the effects of `session`. `joins` is true if its writes are in a transaction."""
        if session not in self._used_sessions:
            self._used_sessions[session] = resolved
            session.take_effects()  # discards those of the previous task
            self._cancellation.watch_session(session)
        if writes:
            self._writing_sessions.add(session)
            self._has_autocommit_writer |= not joins

    def transfer_writer_lock(self, resolved: ResolvedConnection) -> str | None:
        """Remove and return the lock on `resolved`, which the task's transaction takes over."""
        lock = self.writer_locks.pop(resolved.key, None)
        if lock and resolved.key in self.own_sessions:
            _, session = self.own_sessions.pop(resolved.key)
            self._run.session_pool.release(resolved, session)
        return lock

    def take_effects(self) -> DatabaseEffects:
        """Return and reset the effects of all sessions."""
        total = DatabaseEffects(has_autocommitted=self._has_autocommit_writer)
        for session, resolved in self._used_sessions.items():
            effects = session.take_effects()
            if session in self._writing_sessions:
                total.has_written = True
                total.has_added_rows |= effects.has_added_rows
                total.loaded_tables.update(effects.loaded_tables)
                total.cleared_tables.update(effects.cleared_tables)
            if resolved.is_retained and effects.setting_changes:
                total.setting_changes.setdefault(resolved.name, []).extend(effects.setting_changes)
        return total

    async def release(self, *, reusable: bool) -> None:
        """Release all locks. Pool the own sessions if they are `reusable`, or else close them."""
        for monitor in self.deadlock_monitors.values():
            monitor.cancel()
        for session in self._used_sessions:
            self._cancellation.unwatch_session(session)
        for resolved, session in self.own_sessions.values():
            if reusable:
                self._run.session_pool.release(resolved, session)
            else:
                await self._run.session_pool.discard(resolved, session)
        for lock in filter(None, self.writer_locks.values()):
            self._run.writer_locks.release(lock)
        if self.transaction_mutex:
            self.transaction_mutex.release()
