"""The file changes of one unit of work, and the conflicts between them."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from packtrain.engine.commit.pending_deletes import FileSnapshot
from packtrain.engine.ledger.input_files import iterate_ancestors
from packtrain.errors import TaskError
from packtrain.file_changes import Append, Delete, FileChange, MakeDirectory, Merge, Move, Replace
from packtrain.file_changes.base import sync_directories

DEFERRAL_HINT = (
    "appends, moves and deletes in a transaction take effect at its commit; do this after the "
    "transaction, or give the earlier task transaction: not_supported"
)


class StagedFiles:
    """File changes in commit order, and the temporary paths that they need."""

    def __init__(self) -> None:
        self.temporary_paths: list[str] = []
        self._is_deferred: dict[FileChange, bool] = {}
        self._removals: dict[str, FileChange] = {}
        self._writes: dict[str, FileChange] = {}
        self._snapshots: dict[FileChange, FileSnapshot] = {}
        self._has_reported_removal = False

    @property
    def changes(self) -> list[FileChange]:
        return list(self._is_deferred)

    @property
    def has_appends(self) -> bool:
        return any(isinstance(change, Append | Merge) for change in self._is_deferred)

    @property
    def has_content_writes(self) -> bool:
        return any(isinstance(change, Append | Merge | Replace) for change in self._is_deferred)

    @property
    def has_moves(self) -> bool:
        return any(isinstance(change, Move) for change in self._is_deferred)

    @property
    def written_paths(self) -> Iterable[str]:
        return self._writes.keys()

    def add(self, change: FileChange, *, is_deferred: bool) -> None:
        """Append `change`. If `is_deferred`, it waits for the enclosing transaction's commit."""
        earlier_write = self._writes.get(change.written_path or "")
        if isinstance(change, Merge) and isinstance(earlier_write, Merge):
            earlier_write.parts += change.parts
            return
        self._is_deferred[change] = is_deferred
        if change.removed_path:
            self._removals[change.removed_path] = change
        if change.written_path:
            self._writes[change.written_path] = change

    def take_unreported_removal(self) -> str | None:
        """Return a path whose removal is pending, at most once for this object, or else None."""
        if self._has_reported_removal or not self._removals:
            return None
        self._has_reported_removal = True
        return next(iter(self._removals))

    def get_write(self, path: str) -> FileChange | None:
        """Return the last change that writes `path`, or None."""
        return self._writes.get(path)

    def get_removal(self, path: str) -> FileChange | None:
        """Return the change that removes `path`, or that moves a directory that contains it."""
        if not self._removals:
            return None
        if path in self._removals:
            snapshot = self._snapshots.get(self._removals[path])
            if snapshot and snapshot.is_rewritten():
                return None
            return self._removals[path]
        removals = map(self._removals.get, iterate_ancestors(path))
        return next((change for change in removals if isinstance(change, Move)), None)

    def is_moved(self, path: str) -> bool:
        """Return whether `path` is the source of a pending move, even across file systems."""
        removal = self.get_removal(path)
        if isinstance(removal, Delete):
            return removal.is_move_source and bool(removal.version)
        return removal is not None

    def take_snapshots(self) -> None:
        """Record the files that these deferred changes delete. This blocks."""
        for change in self._removals.values():
            if isinstance(change, Delete) and not change.is_move_source:
                snapshot = FileSnapshot.take(Path(change.path))
                if snapshot:
                    self._snapshots[change] = snapshot

    def split_deferred(self, shared: StagedFiles) -> StagedFiles:
        """Remove and return the changes that wait for `shared`, with the temporary paths if any do.

        A file whose old content has yet to be moved away cannot be written earlier either.
        """
        deferred = StagedFiles()
        all_changes = self._is_deferred
        self._is_deferred = {}
        self._removals = {}
        self._writes = {}
        for change, is_deferred in all_changes.items():
            is_deferred = is_deferred or shared.is_moved(change.written_path or "")
            destination = deferred if is_deferred else self
            destination.add(change, is_deferred=is_deferred)
        if deferred._is_deferred:
            deferred.temporary_paths = self.temporary_paths
            self.temporary_paths = []
        return deferred

    def extend(self, deferred: StagedFiles) -> None:
        """Add a participant's `deferred` changes to this shared transaction."""
        for change in deferred.changes:
            self.admit(change, is_deferred=True)
        for change in deferred.changes:
            self.add(change, is_deferred=True)
        self.temporary_paths += deferred.temporary_paths
        self._snapshots |= deferred._snapshots

    def admit(self, change: FileChange, *, is_deferred: bool) -> None:
        """Check a participant's `change` against the changes of this shared transaction.

        A write supersedes a pending delete of its target, unless it appends.
        """
        if change.removed_path:
            self._reject_pending_write(change.removed_path)
            if isinstance(change, Move) and self.get_removal(change.removed_path):
                raise TaskError(f"{change.removed_path} is already moved or deleted")
        path = change.written_path
        if path is None:
            return
        is_append = isinstance(change, Append | Merge)
        earlier_write = self._writes.get(path)
        overwrites = isinstance(change, Replace) or (isinstance(change, Move) and change.overwrite)
        is_compatible = isinstance(change, MakeDirectory) or (overwrites and is_deferred)
        if not is_compatible and not (is_append and type(earlier_write) is type(change)):
            self._reject_pending_write(path)
        removal = self.get_removal(path)
        if isinstance(removal, Move) and removal.source != path:
            raise TaskError(f"cannot write {path} before its directory is moved: {DEFERRAL_HINT}")
        if isinstance(removal, Delete) and not is_append:
            del self._removals[path]
            del self._is_deferred[removal]

    def _reject_pending_write(self, path: str) -> None:
        if not isinstance(self._writes.get(path), MakeDirectory | None):
            raise TaskError(f"{path} has an uncommitted change: {DEFERRAL_HINT}")

    def prepare(self, expected_headers: dict[str, bytes]) -> None:
        """Prepare every change. This blocks.

        `expected_headers` has the header of each file that a prepared append of this run starts.
        """
        self._drop_superseded_deletes()
        changes = self.changes
        for change in changes:
            if isinstance(change, Append) and change.header_size and change.is_first:
                _check_header(change, expected_headers)
            change.prepare()
        sync_directories([change for change in changes if not isinstance(change, Move | Delete)])

    def _drop_superseded_deletes(self) -> None:
        """A file that a program has replaced since its delete is a new file, and is retained."""
        for change, snapshot in self._snapshots.items():
            if change not in self._is_deferred or not snapshot.is_rewritten():
                continue
            if snapshot.is_appended():
                raise TaskError(
                    f"{snapshot.path} has grown since it was deleted, and still has its old "
                    f"content: {DEFERRAL_HINT}"
                )
            del self._is_deferred[change]


def _check_header(append: Append, expected_headers: dict[str, bytes]) -> None:
    """Appends that each expect to start the target must have the same header."""
    header = _read_prefix(append.staged, append.header_size)
    target_header = _read_prefix(append.target, append.header_size)
    if len(target_header) < len(header) and header.startswith(target_header):
        target_header = b""  # another append is in the middle of writing it
    if header != (target_header or expected_headers.setdefault(append.target, header)):
        raise TaskError(
            f"cannot append to {append.target}: another task has begun it with other columns"
        )


def _read_prefix(path: str, size: int) -> bytes:
    with suppress(FileNotFoundError), Path(path).open("rb") as stream:
        return stream.read(size)
    return b""


def remove_temporary_paths(paths: Sequence[str]) -> None:
    """Remove each staged file or directory, and what was derived from it. This blocks.

    Errors are ignored, since an unreachable directory must not change the outcome of a commit.
    """
    for path in paths:
        # A worker on another machine writes its draft in the directory `<path>.d`.
        for candidate in map(Path, (path, f"{path}.d", *Merge.get_output_paths(path))):
            with suppress(OSError):
                if candidate.is_dir():
                    shutil.rmtree(candidate)
                else:
                    candidate.unlink()
