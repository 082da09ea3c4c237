"""The `file` task: its settings, and the validation and planning of its operation."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Literal, Self

from pydantic import model_validator

from packtrain import Context, NotFoundError, TaskError, TaskType
from packtrain.file_changes import FileChange, MakeDirectory, normalize_path
from packtrain_tasks.common import paths
from packtrain_tasks.common.paths import PathText
from packtrain_tasks.common.settings import get_exclusive_field
from packtrain_tasks.file.delete import plan_deletes
from packtrain_tasks.file.guard import RemovalGuard
from packtrain_tasks.file.selection import REMOVED_STATES, FileSelector, report_skipped_files
from packtrain_tasks.file.transfer_plan import TransferPlan

_TRANSFER_OPERATIONS = ("copy_", "move", "rename")
_OPERATIONS = (*_TRANSFER_OPERATIONS, "delete", "clear", "make_folder")


class File(TaskType):
    """Copies, moves, renames or deletes files and directories, or makes or clears a directory."""

    copy_: PathText | None = None
    move: PathText | None = None
    rename: PathText | None = None
    delete: PathText | None = None
    clear: PathText | None = None
    make_folder: PathText | None = None
    to: PathText | None = None
    only: Literal["files", "folders"] | None = None
    overwrite: bool = False
    missing_ok: bool = False
    include_unread: bool = False

    @model_validator(mode="after")
    def _validate_operation(self) -> Self:
        needs_target = get_exclusive_field(self, *_OPERATIONS) in _TRANSFER_OPERATIONS
        if needs_target and self.to is None:
            raise ValueError("missing key 'to'")
        if self.to is not None and not needs_target:
            raise ValueError("'to' requires copy, move or rename")
        return self

    @property
    def _path_text(self) -> str:
        """The value of the operation's key."""
        return str(getattr(self, get_exclusive_field(self, *_OPERATIONS)))

    @property
    def _action(self) -> str:
        """The operation and its path, for error messages."""
        operation = get_exclusive_field(self, *_OPERATIONS).replace("_", " ").strip()
        return f"{operation} {self._path_text}"

    @property
    def _is_move(self) -> bool:
        return bool(self.move or self.rename)

    async def check(self, ctx: Context) -> None:
        await self._find_sources(ctx)

    async def run(self, ctx: Context) -> None:
        sources = await self._find_sources(ctx)
        with paths.translate_os_errors(self._action):
            if self.make_folder:
                await _make_directory(ctx, ctx.locate(self.make_folder))
                return
            selector = FileSelector(ctx, protects_inputs=not (self.copy_ or self.include_unread))
            changes = await self._plan_changes(ctx, selector, sources)
        await ctx.stage_changes(changes, defer=not self.copy_)
        report_skipped_files(ctx, selector.skipped_files)
        ctx.progress({"files": selector.top_level_count})

    async def _plan_changes(
        self, ctx: Context, selector: FileSelector, sources: list[Path]
    ) -> Sequence[FileChange]:
        is_named = sources == [ctx.locate(self._path_text)]
        if not self.to:
            normalized_paths = await ctx.in_thread(_normalize_siblings, sources)
            return await plan_deletes(ctx, selector, normalized_paths, is_named=is_named)
        pairs = await ctx.in_thread(self._pair_with_targets, ctx, sources)
        plan = TransferPlan(ctx, selector, is_move=self._is_move, overwrite=self.overwrite)
        changes = await plan.build_changes(pairs, is_named=is_named)
        if is_named and not (selector.top_level_count or selector.skipped_files or self.missing_ok):
            raise NotFoundError(f"{sources[0]} is already moved or deleted in this transaction")
        if self._is_move and changes:
            _, last_target = pairs[-1]
            await ctx.remember({self._path_text: str(last_target)})
        return changes

    async def _find_sources(self, ctx: Context) -> list[Path]:
        """Return the paths that the operation applies to, or raise if it is not permitted."""
        # A file at the target may be from an earlier run. Only this run's record proves a move.
        recorded_targets = None
        if self._is_move:
            recorded_targets = await ctx.recall()
        recorded_target = (recorded_targets or {}).get(self._path_text)
        with paths.translate_os_errors(self._action):
            return await ctx.in_thread(self._list_sources, ctx, recorded_target)

    def _list_sources(self, ctx: Context, recorded_target: str | None) -> list[Path]:
        path = ctx.locate(self._path_text)
        if self.make_folder or self.clear:
            return self._list_entries_to_clear(ctx, path)
        sources = paths.expand_pattern(
            path, directories=paths.has_trailing_separator(self._path_text)
        )
        if self.only == "files" and any(source.is_dir() for source in sources):
            raise TaskError(f"cannot {self._action}: it is not a file")
        if self.only == "folders" and not all(source.is_dir() for source in sources):
            raise TaskError(f"cannot {self._action}: it is not a directory")
        if self.copy_:
            for link in filter(Path.is_symlink, sources):
                ctx.locate(link)  # a copy follows it, so reject a link out of the permitted paths
        else:
            RemovalGuard(ctx.folder, self._action).validate_removal(path, sources)
        if self.rename and paths.is_pattern(path):
            raise TaskError("rename takes no wildcards; use move")
        is_already_moved = recorded_target is not None and os.path.lexists(recorded_target)
        if not (sources or is_already_moved or self.delete or self.missing_ok):
            raise paths.build_not_found_error(path)
        return sources

    def _list_entries_to_clear(self, ctx: Context, directory: Path) -> list[Path]:
        """Validate `directory` for `clear` or `make_folder`. The latter clears nothing."""
        if paths.is_pattern(directory):
            raise TaskError(f"cannot {self._action}: expected one directory, with no wildcards")
        if os.path.lexists(directory) and not directory.is_dir():
            raise TaskError(f"cannot {self._action}: it is a file")
        if self.make_folder or (self.missing_ok and not directory.exists()):
            return []
        if not directory.exists():
            raise paths.build_not_found_error(directory)
        RemovalGuard(ctx.folder, self._action).validate_clear(directory)
        return list(directory.iterdir())

    def _pair_with_targets(self, ctx: Context, sources: list[Path]) -> list[tuple[Path, Path]]:
        assert self.to
        path = ctx.locate(self._path_text)
        target = ctx.locate(self.to)
        if paths.is_pattern(target):
            raise TaskError("'to' takes no wildcards")
        if self.rename and PureWindowsPath(self.to).name == self.to:
            return [(source, source.with_name(self.to)) for source in sources]
        # A directory's target must not depend on whether `to` exists, or a retry would nest it.
        is_parent = paths.has_trailing_separator(self.to) or paths.is_pattern(path)
        if is_parent or (target.is_dir() and not path.is_dir()):
            return [(source, target / source.name) for source in sources]
        return [(source, target) for source in sources]


def _normalize_siblings(siblings: list[Path]) -> list[Path]:
    """Normalize paths that share their directory, which is resolved only once."""
    if not siblings:
        return []
    first = Path(normalize_path(siblings[0]))
    return [first, *(first.with_name(path.name) for path in siblings[1:])]


async def _make_directory(ctx: Context, directory: Path) -> None:
    """Create `directory` immediately, and cancel any delete of it that is pending a commit."""
    await ctx.in_thread(os.makedirs, directory, 0o777, True)
    path = await ctx.in_thread(normalize_path, directory)
    states = await ctx.get_file_states({path: ()})
    if states.get(path) in REMOVED_STATES:
        await ctx.stage_changes([MakeDirectory(path)], defer=False)
