"""Work that takes effect together: one database's changes, staged files, signals and variables."""

import asyncio
from collections.abc import Collection
from contextlib import nullcontext

from packtrain.contracts import Session
from packtrain.engine.cancellation import Cancellation
from packtrain.engine.commit.database import DatabaseParticipant
from packtrain.engine.resources.session_pool import ResolvedConnection
from packtrain.engine.run_state import RunState
from packtrain.engine.transactions.variable_commits import (
    commit_variables,
    compact_cells,
    discard_changes,
    save_changes,
)
from packtrain.engine.values.variable_cell import VariableCell, VariableChange
from packtrain.events import Failure, PendingSignal, Write
lazy from packtrain.engine.commit.coordinator import Commit
lazy from packtrain.engine.commit.staged_files import StagedFiles, remove_temporary_paths


class UnitOfWork:
    """The uncommitted work of the frame at `path`, whose `cancellation` can abort a commit.

    Every frame has one. With `transaction: required` it `is_declared`, and the frames inside
    share it as their transaction.
    """

    def __init__(
        self, run: RunState, path: str, cancellation: Cancellation, is_declared: bool = False
    ) -> None:
        self._run = run
        self._cancellation = cancellation
        self.path = path
        self.is_declared = is_declared
        self.mutex = asyncio.Lock() if is_declared else None
        """Held by the one participant that may use `session`."""
        self.changes: list[VariableChange] = []
        self.cells: dict[tuple[str, str], VariableCell] = {}
        """The variables that participants declared, by path and name."""
        self.files: StagedFiles | None = None
        self.signals: tuple[PendingSignal, ...] = ()
        self.resolved: ResolvedConnection | None = None
        self.session: Session | None = None
        self.writer_lock: str | None = None
        """The name of the lock that it holds on a single-writer database."""
        self.planned_connection: ResolvedConnection | None = None
        """The connection that validation expects it to write to."""
        self.failure: Failure | None = None
        """The failure that aborted it."""

    def get_files(self) -> StagedFiles:
        """Return `files`, created on first use."""
        if self.files is None:
            self.files = StagedFiles()
        return self.files

    async def commit_within(self, shared: UnitOfWork) -> None:
        """Commit what takes effect when the task succeeds, and transfer the rest to `shared`."""
        deferred = None
        if self.files:
            deferred = self.files.split_deferred(shared.get_files())
        changes = self._take_changes()
        signals = self.signals
        self.signals = ()
        try:
            if self.files and deferred:
                for change in self.files.changes:
                    shared.get_files().admit(change, is_deferred=False)
            await self.commit()
            if deferred and deferred.changes:
                await self._run.threads.run(deferred.take_snapshots)
                shared.get_files().extend(deferred)
        except BaseException:
            self.changes = changes
            if deferred:
                self.get_files().temporary_paths += deferred.temporary_paths
            raise
        shared.changes += changes
        shared.signals += signals

    async def commit(self) -> tuple[Write, ...]:
        """Commit, and return the variable writes that no event has carried yet.

        The caller must publish those before any await.
        """
        has_file_changes = self.files and self.files.changes
        if self.session or self.is_declared or has_file_changes or self.signals:
            await self._run_commit_protocol()
            await self._release(reusable=True)
            return ()
        if self.writer_lock or self.files:
            await self._release()
        if not self.changes:
            return ()
        return await commit_variables(self._run, self._take_changes())

    async def _run_commit_protocol(self) -> None:
        database = None
        if self.resolved and self.session:
            database = DatabaseParticipant(
                self._run, self._cancellation, self.resolved, self.session
            )
        commit = Commit(self._run, self.path, database, self.files, is_declared=self.is_declared)
        try:
            await commit.prepare()
            async with self._run.commit_lock if self.changes else nullcontext():
                await self._execute_commit(commit)
        finally:
            if self.session:
                self._cancellation.unwatch_session(self.session)
            if database and database.is_session_closed:
                self.session = None
            if commit.is_in_doubt:
                self.files = None  # they stay on disk for the resume

    async def _execute_commit(self, commit: Commit) -> None:
        changes = self._take_changes()
        try:
            await commit.execute(save_changes(self._run, changes), self.signals)
        except BaseException:
            discard_changes(self._run, changes)
            raise
        compact_cells(self._run, changes)

    def _take_changes(self) -> list[VariableChange]:
        changes = self.changes
        self.changes = []
        return changes

    def discard_writes_of(self, writer_paths: Collection[str]) -> None:
        """Undo the variable writes and the signals of the tasks at `writer_paths`."""
        self.signals = tuple(signal for signal in self.signals if signal.sender not in writer_paths)
        discarded = [change for change in self.changes if change.writer in writer_paths]
        self.changes = [change for change in self.changes if change.writer not in writer_paths]
        discard_changes(self._run, discarded)

    async def roll_back_except(self, variables: Collection[tuple[str, str]]) -> None:
        """Roll back everything but the writes to `variables`, given by scope and name."""
        kept = [
            change for change in self.changes if (change.cell.scope, change.cell.name) in variables
        ]
        self.changes = [change for change in self.changes if change not in kept]
        await self.roll_back()
        self.changes = kept

    def mark_failed(self, failure: Failure) -> None:
        """Reject all further writes, because of `failure` or an earlier one."""
        if self.failure is None:
            self.failure = failure

    async def abort(self, failure: Failure) -> None:
        """Roll the database back now, so that its locks do not block what handles `failure`."""
        self.mark_failed(failure)
        if self.mutex:
            async with self.mutex:
                await self._release_session()

    async def roll_back(self) -> None:
        self.signals = ()
        discard_changes(self._run, self._take_changes())
        await self._release()

    async def _release(self, *, reusable: bool = False) -> None:
        """Release the session and its lock, and remove the remaining staged files."""
        files = self.files
        self.files = None
        await self._release_session(reusable=reusable)
        if files and files.temporary_paths:
            await self._run.threads.run(remove_temporary_paths, files.temporary_paths)

    async def _release_session(self, *, reusable: bool = False) -> None:
        session = self.session
        self.session = None
        if session and self.resolved:
            if reusable:
                self._run.session_pool.release(self.resolved, session)
            else:
                await self._run.session_pool.discard(self.resolved, session)
        if self.writer_lock:
            self._run.writer_locks.release(self.writer_lock)
            self.writer_lock = None
