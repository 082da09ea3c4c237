"""The interface of a file change, and the order in which a list of changes is committed."""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import ClassVar

from packtrain import system

type FileVersion = tuple[int, ...]
"""The size and modification time of a file. It is empty for a directory."""


def get_file_version(path: str | Path, *, follow_symlinks: bool = False) -> FileVersion | None:
    """Return the version of `path`, or None if it does not exist."""
    try:
        status = os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116 (twice as fast)
    except FileNotFoundError, NotADirectoryError:
        return None
    return get_status_version(status)


def get_status_version(status: os.stat_result) -> FileVersion:
    """Return the version of the file or directory whose `stat` result is `status`."""
    if stat.S_ISDIR(status.st_mode):
        return ()
    return status.st_size, status.st_mtime_ns


def normalize_path(path: Path) -> str:
    """Return `path` with the symbolic links in its directory resolved. It may be a link itself."""
    if path.name == "..":
        return str(path.resolve())
    return str(path.parent.resolve() / path.name)


class FileChange(ABC):
    """A participant in a commit. Its dataclass fields are stored in the journal.

    All paths are absolute, and their directories contain no symbolic link. The methods block.
    """

    type_name: ClassVar[str]
    """The name under which the journal stores this class."""

    @property
    def removed_path(self) -> str | None:
        """The path that no longer exists after the commit."""
        return None

    @property
    def written_path(self) -> str | None:
        """The path that has new content after the commit."""
        return None

    @abstractmethod
    def prepare(self) -> None:
        """Make staged data durable, and raise if `commit` would fail. Change no visible file."""

    @abstractmethod
    def commit(self) -> None:
        """Apply the change exactly once, however often an earlier call was interrupted."""


def commit_changes(changes: Sequence[FileChange]) -> None:
    """Commit `changes` in order, and make the result durable.

    Directories are synced between writes and deletes, so that a power failure cannot persist the
    deletion of a source without its copy.
    """
    for _, group in groupby(changes, lambda change: change.written_path is None):
        consecutive_changes = list(group)
        for change in consecutive_changes:
            change.commit()
        sync_directories(consecutive_changes)


def sync_directories(changes: Sequence[FileChange]) -> None:
    """Sync the directory of each path that `changes` write or remove."""
    paths = [change.written_path for change in changes]
    paths += [change.removed_path for change in changes]
    directories = {os.path.dirname(path) for path in paths if path}  # noqa: PTH120
    for directory in directories:
        # A later change may have removed it, and a drop directory cannot be opened for reading.
        with suppress(FileNotFoundError, PermissionError):
            system.sync_directory(Path(directory))
