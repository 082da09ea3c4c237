"""One execution of the commit protocol."""

from collections.abc import Sequence

from packtrain.engine.commit.database import DatabaseParticipant, InDoubtError
from packtrain.engine.commit.staged_files import StagedFiles
from packtrain.engine.run_state import RunState
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import StateError, TaskError
from packtrain.events import CommitFinished, CommitStarted, PendingSignal, Write
from packtrain.file_changes import Delete, FileChange, MakeDirectory, Move, commit_changes
from packtrain.file_changes.records import encode_change


class Commit:
    """Commits `database` and `files` for the frame at `path`. Call `prepare`, then `execute`.

    `is_declared` is true for the commit of a `transaction: required`.
    """

    def __init__(
        self,
        run: RunState,
        path: str,
        database: DatabaseParticipant | None,
        files: StagedFiles | None,
        *,
        is_declared: bool,
    ) -> None:
        self._run = run
        self._path = path
        self._is_declared = is_declared
        self._database = database
        self._files = files
        self._changes = files.changes if files else []
        self.is_in_doubt = False
        """True while recovery may have to complete it, and so needs its staged files."""

    async def prepare(self) -> None:
        if self._files and self._changes:
            try:
                await self._run.threads.run(self._files.prepare, self._run.expected_headers)
            except OSError as error:
                raise TaskError(f"cannot commit the files: {error}") from None
            self._changes = self._files.changes
        if self._database:
            await self._database.prepare()

    async def execute(self, writes: tuple[Write, ...], signals: tuple[PendingSignal, ...]) -> None:
        """Record, decide and apply. The variable `writes` and the `signals` commit with it."""
        self.is_in_doubt = True
        try:
            started = await self._record(writes, signals)
            await self._decide()
            await self._apply()
        except BaseException:
            self._run.in_doubt_count += self.is_in_doubt
            raise
        self.is_in_doubt = False
        # These events are stored in one batch, so the signals are sent exactly once.
        for sent in started.create_signal_events():
            self._run.publish(sent)
            self._run.coordinator.apply(sent)
        self._run.publish(CommitFinished(run=self._run.id, path=self._path, committed=True))

    async def _record(
        self, writes: tuple[Write, ...], signals: tuple[PendingSignal, ...]
    ) -> CommitStarted:
        run = self._run
        database = self._database.describe() if self._database else None
        files = run.protect_value(Value(tuple(map(encode_change, self._changes))))
        started = CommitStarted(
            run=run.id,
            path=self._path,
            database=database,
            files=files,
            writes=writes,
            signals=signals,
        )
        run.publish(started)
        if database or self._changes:
            # If this fails the record may still be on disk, so the commit stays in doubt.
            await run.bus.wait_until_stored()
        return started

    async def _decide(self) -> None:
        if self._database is None:
            return
        try:
            await self._database.commit()
        except InDoubtError:
            raise
        except Exception:
            await self._abort()
            raise

    async def _apply(self) -> None:
        if not self._changes:
            return
        try:
            await self._run.threads.run(commit_changes, self._changes)
        except Exception as error:
            if self._database or self._is_declared or not _can_replan(self._changes):
                raise InDoubtError(
                    f"cannot finish committing the files: {error}; fix that, and resume"
                ) from None
            await self._abort()
            raise TaskError(f"cannot commit the files: {error}") from None

    async def _abort(self) -> None:
        """Store the outcome before the staged files go, or recovery would take them for applied."""
        self._run.publish(CommitFinished(run=self._run.id, path=self._path, committed=False))
        try:
            if self._changes:
                await self._run.bus.wait_until_stored()
        except StateError:
            return
        self.is_in_doubt = False


def _can_replan(changes: Sequence[FileChange]) -> bool:
    """True if a task that failed after some of `changes` can find the rest when it runs again."""
    return all(isinstance(change, Move | Delete | MakeDirectory) for change in changes)
