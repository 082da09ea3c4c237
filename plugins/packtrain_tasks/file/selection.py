"""Selecting the files to move or delete, so that no input is removed before it is loaded."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packtrain import Context, TaskError
from packtrain.contracts import FileState
from packtrain.file_changes import FileVersion, get_file_version, get_status_version

REMOVED_STATES = ("deleted", "moved")
_MAX_REPORTED_FILES = 5


class Entry(NamedTuple):
    """A directory entry as it was when the task selected it. `path` is normalized."""

    path: Path
    status: os.stat_result
    state: FileState | None

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def version(self) -> FileVersion:
        return get_status_version(self.status)


class FileSelector:
    """Selects entries. With `protects_inputs`, skips files that were listed but not loaded."""

    def __init__(self, ctx: Context, *, protects_inputs: bool) -> None:
        self._ctx = ctx
        self._protects_inputs = protects_inputs
        self._level_sizes: list[int] = []
        self.skipped_files: list[Path] = []

    @property
    def top_level_count(self) -> int:
        """The number of selected paths among the task's matches, excluding their descendants."""
        return self._level_sizes[0] if self._level_sizes else 0

    async def select(self, paths: Sequence[Path], *, is_named: bool) -> list[Entry]:
        """Return the selected entries of `paths`. `is_named` means that no wildcard was used."""
        statuses, versions = await self._ctx.in_thread(_inspect_paths, paths)
        states = await self._ctx.get_file_states(versions)
        entries = []
        for path, status in statuses.items():
            entry = Entry(path, status, states.get(str(path)))
            if entry.state == "pending":
                raise TaskError(
                    f"{path} has a change that takes effect when the transaction commits; "
                    "move this task after the transaction"
                )
            if entry.state in REMOVED_STATES and not entry.is_directory:
                continue
            if self._protects_inputs and is_protected_input(path, entry.state, is_named=is_named):
                self.skipped_files.append(path)
            else:
                entries.append(entry)
        self._level_sizes.append(len(entries))
        return entries


def is_protected_input(path: object, state: FileState | None, *, is_named: bool) -> bool:
    """Return True if `path`, whose input state is `state`, must not be removed. Raise if ambiguous.

    With `is_named`, a file that failed to load can be moved, as to a directory of rejected files.
    """
    if is_named and state == "changed":
        reason = "it has changed since this run read it"
    elif not is_named and state == "ambiguous":
        reason = "this run may have loaded it only in part, or in another version"
    else:
        return state == "redelivered" or (not is_named and state in ("changed", "unread"))
    raise TaskError(
        f"cannot tell whether to remove {path}: {reason}. To remove it, set include_unread: true. "
        "To have the next run load it, resume with --done for this task, and archive any other "
        "files manually"
    )


def report_skipped_files(ctx: Context, files: Sequence[object]) -> None:
    """Log a warning to `ctx` that lists the first of `files`, if there are any."""
    if not files:
        return
    names = ", ".join(map(str, files[:_MAX_REPORTED_FILES]))
    if len(files) > _MAX_REPORTED_FILES:
        names += f" and {len(files) - _MAX_REPORTED_FILES:,} more"
    ctx.log.warning(
        f"left in place, because this run has not loaded the current version: {names}; "
        "set include_unread: true to include such files"
    )


def _inspect_paths(
    paths: Sequence[Path],
) -> tuple[dict[Path, os.stat_result], dict[str, FileVersion | None]]:
    """Return the status of each existing path, and the version that a reader of it would see."""
    statuses = {}
    versions = {}
    for path in paths:
        try:
            status = path.lstat()
        except FileNotFoundError:
            continue
        statuses[path] = status
        version: FileVersion | None = get_status_version(status)
        if stat.S_ISLNK(status.st_mode) and path.is_file():
            version = get_file_version(path, follow_symlinks=True)
        versions[str(path)] = version
    return statuses, versions
