"""The directories that a move or a delete must never remove."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from packtrain import TaskError
from packtrain_tasks.common import paths


class RemovalGuard:
    """Protects `project_directory`, the home directory and their ancestors from `action`.

    A path expression with an empty component can resolve to one of these by accident.
    """

    def __init__(self, project_directory: Path, action: str) -> None:
        self._action = action
        self._reasons_by_file_id: dict[tuple[int, int], str] = {}
        home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises if there is none)
        self._protect(home, "the home directory")
        self._protect(project_directory, "the project directory")

    def validate_removal(self, path: Path, matches: Iterable[Path]) -> None:
        """Raise if the `matches` of `path` may not be moved or deleted."""
        if paths.is_pattern(path) and path.parent.is_dir():
            parent = path.parent.resolve()
            is_root = parent == parent.parent
            matches_everything = not path.name.strip("*?.")
            if is_root or matches_everything:
                self._ensure_unprotected(parent)
        for match in matches:
            self._ensure_unprotected(match)

    def validate_clear(self, directory: Path) -> None:
        """Raise if the contents of `directory` may not be deleted."""
        if directory.is_symlink():
            raise TaskError(
                f"cannot {self._action}: it is a link to {directory.resolve()}; "
                "set 'clear' to that directory if it is the one to clear"
            )
        self._ensure_unprotected(directory)

    def _protect(self, directory: Path, description: str) -> None:
        with suppress(OSError):
            resolved = directory.resolve()
            for ancestor in resolved.parents:
                self._reasons_by_file_id[_get_file_id(ancestor)] = f"it contains {description}"
            self._reasons_by_file_id[_get_file_id(resolved)] = f"it is {description}"

    def _ensure_unprotected(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            if reason := self._reasons_by_file_id.get(_get_file_id(path)):
                raise TaskError(f"cannot {self._action}: {path.resolve()} is protected: {reason}")


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return the device and inode, which are equal for all paths to one file."""
    status = path.lstat()
    return status.st_dev, status.st_ino
