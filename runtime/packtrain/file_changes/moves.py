"""Changes that rename, delete or create directory entries."""

import errno
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packtrain import system
from packtrain.errors import TaskError
from packtrain.file_changes.base import FileChange, FileVersion, get_file_version


@dataclass(eq=False, slots=True)
class Move(FileChange):
    """Rename `source`, a file or directory that has `version` and `inode`, to `target`."""

    type_name = "move"

    source: str
    target: str
    version: FileVersion
    inode: int
    overwrite: bool

    @property
    def removed_path(self) -> str:
        return self.source

    @property
    def written_path(self) -> str:
        return self.target

    def prepare(self) -> None:
        _require_version(self.source, self.version)
        if not self.overwrite and os.path.lexists(self.target):
            raise _create_exists_error(self.target)
        _require_writable_directory(self.source)
        _require_writable_directory(self.target)

    def commit(self) -> None:
        source = Path(self.source)
        target = Path(self.target)
        if get_file_version(source) != self.version:
            return
        has_target = os.path.lexists(target)
        if has_target and target.lstat().st_ino == self.inode != source.lstat().st_ino:
            return  # the source is another file with the same version
        _make_directory(target.parent)
        if not self.overwrite:
            # Unlike a rename, a hard link fails if another process has created the target.
            with suppress(OSError, NotImplementedError):  # not every entry can be linked
                os.link(source, target, follow_symlinks=False)
        if os.path.lexists(target):
            if os.path.samestat(source.lstat(), target.lstat()):
                source.unlink()
                return
            if not self.overwrite:
                raise _create_exists_error(self.target)
        try:
            source.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(source, target)  # overlayfs cannot rename a directory of a lower layer


@dataclass(eq=False, slots=True)
class Delete(FileChange):
    """Delete the file `path` if it still has `version`, or the directory `path` if it is empty.

    With `is_move_source`, a file that has another version fails the commit in `prepare`.
    """

    type_name = "delete"

    path: str
    version: FileVersion
    is_move_source: bool = False

    @property
    def removed_path(self) -> str:
        return self.path

    def prepare(self) -> None:
        if self.is_move_source:
            _require_version(self.path, self.version)
        _require_writable_directory(self.path)

    def commit(self) -> None:
        path = Path(self.path)
        if get_file_version(path) != self.version:
            return
        if self.version:
            path.unlink(missing_ok=True)
            return
        try:
            path.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise


@dataclass(eq=False, slots=True)
class MakeDirectory(FileChange):
    """Create the directory `path` with `mode`, and its parents. It may exist."""

    type_name = "make_directory"

    path: str
    mode: int = 0o777

    @property
    def written_path(self) -> str:
        return self.path

    def prepare(self) -> None:
        if not Path(self.path).is_dir():
            _require_writable_directory(self.path)

    def commit(self) -> None:
        _make_directory(Path(self.path), self.mode)


def _make_directory(directory: Path, mode: int = 0o777) -> None:
    """Create `directory` and its parents, and make their names durable."""
    if not directory.is_dir():
        _make_directory(directory.parent)
        directory.mkdir(mode, exist_ok=True)
        system.sync_directory(directory.parent)


def _require_version(path: str, expected_version: FileVersion) -> None:
    version = get_file_version(path)
    if version is None:
        raise TaskError(f"cannot move {path}: it does not exist at the time of the commit")
    if version != expected_version:
        raise TaskError(
            f"cannot move {path}: it changed before the commit; wait for it with 'stable_for'"
        )


def _require_writable_directory(path: str) -> None:
    """Raise unless the nearest existing ancestor of `path` is a writable directory."""
    ancestor = next(parent for parent in Path(path).parents if os.path.lexists(parent))
    if not ancestor.is_dir():
        raise TaskError(f"cannot create {path}: a file is in the way of a directory ({ancestor})")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise TaskError(f"cannot change {path}: the directory {ancestor} is not writable")


def _create_exists_error(target: str) -> TaskError:
    return TaskError(f"{target} already exists; set overwrite: true to replace it")
