"""Applies a package's `checkpoint` setting: locks the checkpoint, and finds the run to resume."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packtrain.engine import Execution
from packtrain.errors import RefusedError
from packtrain.model import Checkpoint
from packtrain.runtime.launch.resume_planner import ResumePlanner
from packtrain.runtime.launch.run_locks import RunLocks, compute_digest
from packtrain.runtime.launch.run_metadata import find_first_start
from packtrain.state.checkpoint_file import read_checkpoint
from packtrain.state.file_locks import FileLock
from packtrain.state.journal.event_codec import EventCodec
from packtrain.state.journal.queries import CLOSED_STATUSES
from packtrain.state.repository import StateRepository
from packtrain.state.secret_cipher import NullCipher
from packtrain.subscribers.checkpoint_writer import CheckpointWriter


@dataclass(kw_only=True)
class CheckpointResolver:
    """Resolves `checkpoint` for `execution`, and loads the run that it selects into `planner`.

    A checkpoint is stored in a file or, if it names none, in the journal of `repository`, where it
    is the latest run with the same `identity` and `inputs_digest`.
    """

    checkpoint: Checkpoint
    execution: Execution
    identity: str
    inputs_digest: str
    repository: StateRepository | None
    locks: RunLocks
    planner: ResumePlanner
    file: Path | None = field(default=None, init=False)
    warnings: list[str] = field(default_factory=list, init=False)

    async def resolve(self, *, is_explicit_resume: bool, is_fresh: bool) -> None:
        """Set `file` and lock the checkpoint. Load its run, unless either argument is True."""
        self.file = await self._resolve_file(is_explicit_resume)
        usage = self.checkpoint.usage
        if self.file is None and usage == "never":
            return
        lock = await self._lock_checkpoint()
        content = await self._read_file()
        if not is_explicit_resume and not is_fresh and usage != "never":
            if self.file is None:
                await self._load_latest_run()
            elif content:
                await self._load_run_from_file(content)
            if usage == "always" and not self.planner.previous_events:
                missing = f"checkpoint file {self.file}" if self.file else "unfinished run"
                raise RefusedError(
                    f"checkpoint usage is 'always', but there is no {missing}; "
                    "use --fresh for a first run"
                )
        lock.write_holder(self.execution.state.id)

    def create_writer(self) -> CheckpointWriter | None:
        """Return the subscriber that saves `file`, or None if no file is to be saved."""
        if self.file is None or not self.checkpoint.save:
            return None
        run_in_thread = self.execution.state.threads.run
        return CheckpointWriter(
            self.file, self._get_codec(), self.planner.previous_events, run_in_thread
        )

    def _get_codec(self) -> EventCodec:
        if self.repository:
            return self.repository.codec
        return EventCodec(NullCipher())

    async def _resolve_file(self, is_explicit_resume: bool) -> Path | None:
        if is_explicit_resume:
            stored_path = self.planner.get_previous_metadata().checkpoint_file
            if stored_path:
                return self.execution.project.folder / stored_path
        return await self.execution.resolve_checkpoint_file()

    async def _lock_checkpoint(self) -> FileLock:
        if self.file:
            lock_file = self.file.with_name(f".{self.file.name}.lock")
            return await self.locks.lock_file(lock_file, f"the checkpoint {self.file} is in use")
        if self.repository is None:
            raise RefusedError(
                "a checkpoint needs a storage location: a 'file', or Runtime(state=...)"
            )
        digest = compute_digest([self.identity, self.inputs_digest])
        lock_file = self.repository.lock_directory / f"checkpoint-{digest}"
        return await self.locks.lock_file(lock_file, f"the checkpoint of {self.identity} is in use")

    async def _read_file(self) -> dict[str, Any] | None:
        if self.file is None:
            return None
        content = await self.execution.state.threads.run(read_checkpoint, self.file)
        if content and content["package"] != self.execution.package.name:
            raise RefusedError(
                f"{self.file} is the checkpoint of another package, {content['package']}"
            )
        return content

    async def _load_latest_run(self) -> None:
        assert self.repository
        run = await self.repository.history.find_latest(self.identity, self.inputs_digest)
        if run and run.status not in CLOSED_STATUSES:
            await self.planner.load_from_journal(run.id, None)

    async def _load_run_from_file(self, content: dict[str, Any]) -> None:
        if self.repository:
            for run in await self.repository.history.list_runs(1, "id = ?", content["run"]):
                if run.status in CLOSED_STATUSES:
                    return
                await self.planner.load_from_journal(run.id, None)
        codec = self._get_codec()
        try:
            events = [codec.decode(body) for body in content["journal"]]
            self.execution.state.id = find_first_start(events).run
        except ValueError, KeyError, TypeError, AttributeError, StopIteration:
            raise RefusedError(f"the checkpoint file {self.file} is damaged") from None
        # The file may have attempts that ran elsewhere, with another journal or none.
        has_later_attempts = self.planner.add_later_attempts(events)
        if has_later_attempts and content["status"] == "running":
            self.warnings.append(
                f"{self.file} was written when its run began, and the journal of that run is "
                "not here, so whatever it did after that runs again"
            )
