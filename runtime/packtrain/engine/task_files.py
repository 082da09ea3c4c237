"""A task's access to the files of its unit of work: staging them, and asking for their state."""

import asyncio
import hashlib
from collections.abc import Iterable, Mapping
from itertools import batched, count
from pathlib import Path

from packtrain.contracts import FileListing, FileState
from packtrain.engine.commit.staged_files import DEFERRAL_HINT, StagedFiles
from packtrain.engine.frame import Frame
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import TaskError
from packtrain.events import FileStaged, InputsRecorded
from packtrain.file_changes import (
    Append,
    FileChange,
    FileVersion,
    MakeDirectory,
    Merge,
    Move,
    Replace,
)

_FILES_PER_LOOP_ITERATION = 1_000


class TaskFiles:
    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._path_numbers = count()

    async def stage_file(
        self, path: Path, append: bool, header_size: int, merge_function: str | None
    ) -> Path:
        """Implements `Context.stage_file`."""
        files = self._frame.unit_of_work.get_files()
        target = path.resolve()  # noqa: ASYNC240 (faster than a thread)
        if target.is_dir():
            raise TaskError(f"cannot write {target}: it is a folder")
        staged = self._name_temporary_path(target.parent, target.name[:40])
        change: FileChange
        if merge_function:
            change = Merge([str(staged)], str(target), merge_function)
        elif append:
            is_first = not target.exists() or not target.stat().st_size
            change = Append(str(staged), str(target), header_size, is_first)
        else:
            change = Replace(str(staged), str(target))
        earlier = files.get_write(str(target))
        if earlier and (isinstance(change, Replace) or type(earlier) is not type(change)):
            raise TaskError(f"{target} is written twice by one task")
        files.add(change, is_deferred=not isinstance(change, Replace))
        await self._register_temporary_path(staged)
        await self._frame.run.threads.run(_create_empty_file, staged)
        return staged

    async def create_staging_directory(self, parent: Path) -> Path:
        directory = self._name_temporary_path(parent, "packtrain")
        await self._register_temporary_path(directory)
        await self._frame.run.threads.run(directory.mkdir, 0o777, True, True)
        return directory

    def _name_temporary_path(self, parent: Path, prefix: str) -> Path:
        """The name is the same at every attempt, so that one without a journal reuses it."""
        frame = self._frame
        task = hashlib.blake2s(frame.path.encode(errors="replace"), digest_size=8).hexdigest()
        number = next(self._path_numbers)
        shared_files = self._get_shared_files()
        if shared_files and shared_files.temporary_paths:
            # An earlier attempt of this task may have left a file to the transaction.
            task += f"-{len(shared_files.temporary_paths)}"
        return parent / f".{prefix}.{frame.run.id}.{task}.{number}.tmp"

    async def _register_temporary_path(self, path: Path) -> None:
        """Store `path` in the journal before it exists, so that recovery can remove it."""
        run = self._frame.run
        self._frame.unit_of_work.get_files().temporary_paths.append(str(path))
        value = run.protect_value(Value(str(path)))
        run.publish(FileStaged(run=run.id, path=self._frame.path, value=value))
        await run.bus.wait_until_stored()

    def _get_shared_files(self) -> StagedFiles | None:
        frame = self._frame
        if frame.transaction is None or frame.owns_transaction:
            return None
        return frame.transaction.files

    def reject_uncommitted_inputs(self, paths: Iterable[str]) -> None:
        """Raise for a file that the task would read differently after its transaction commits."""
        shared_files = self._get_shared_files()
        for path in paths if shared_files else ():
            assert shared_files
            if shared_files.get_removal(path) or isinstance(
                shared_files.get_write(path), Move | Replace
            ):
                raise TaskError(f"cannot read {path}, which is moved or deleted: {DEFERRAL_HINT}")

    async def get_states(self, versions: Mapping[str, FileVersion | None]) -> dict[str, FileState]:
        """Implements `Context.get_file_states`."""
        states: dict[str, FileState] = {}
        if self._get_shared_files() is None and self._frame.run.ledger.inputs is None:
            return states
        for batch in batched(versions.items(), _FILES_PER_LOOP_ITERATION, strict=False):
            for path, version in batch:
                state = self._get_state(path, version)
                if state:
                    states[path] = state
            await asyncio.sleep(0)
        return states

    def _get_state(self, path: str, version: FileVersion | None) -> FileState | None:
        shared_files = self._get_shared_files()
        if shared_files:
            if not isinstance(shared_files.get_write(path), MakeDirectory | None):
                return "pending"
            if shared_files.get_removal(path):
                return "moved" if shared_files.is_moved(path) else "deleted"
        inputs = self._frame.run.ledger.inputs
        return inputs.get_state(path, version, self._frame.path) if inputs else None


def record_inputs(
    frame: Frame, reader: str, versions: Mapping[str, FileVersion], listing: FileListing | None
) -> None:
    """Publish that the task or loop pass with the path `reader` reads `versions`."""
    run = frame.run
    content = (tuple(listing) if listing else None, dict(versions))
    run.publish(InputsRecorded(run=run.id, path=reader, value=run.protect_value(Value(content))))


def _create_empty_file(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"")
