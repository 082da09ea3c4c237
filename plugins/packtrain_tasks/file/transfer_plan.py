"""Planning a copy or a move as file changes. Nothing is visible until they are committed."""

import errno
import os
import stat
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from packtrain import Context, TaskError
from packtrain.contracts import FileState
from packtrain.file_changes import Delete, FileChange, MakeDirectory, Move
from packtrain_tasks.common.paths import build_exists_error
from packtrain_tasks.file.copier import Copier
from packtrain_tasks.file.selection import Entry, FileSelector


class _Transfer(NamedTuple):
    source: Entry
    target: Path
    overwrite: bool


class TransferPlan:
    """Plans a copy, or with `is_move` a move, of the entries that `selector` selects.

    A move within a file system is a rename. Any other move is a copy and a delete. Without
    `overwrite`, an existing target with different content is an error.
    """

    def __init__(
        self, ctx: Context, selector: FileSelector, *, is_move: bool, overwrite: bool
    ) -> None:
        self._ctx = ctx
        self._selector = selector
        self._is_move = is_move
        self._overwrite = overwrite
        self._copier = Copier()
        self._can_rename = cache(_can_rename)
        self._directories: list[MakeDirectory] = []
        self._renames: list[_Transfer] = []
        self._copies: list[_Transfer] = []
        self._existing_sources: list[Entry] = []
        """Files whose content is already at their target."""
        self._merged_sources: list[Entry] = []
        """Directories whose children are planned one by one, parents first."""

    async def build_changes(
        self, pairs: Iterable[tuple[Path, Path]], *, is_named: bool
    ) -> list[FileChange]:
        """Raise for the first conflict among the source and target `pairs`, then stage copies."""
        ctx = self._ctx
        targets = await ctx.in_thread(self._normalize_pairs, pairs)
        while targets:
            sources = await self._selector.select(list(targets), is_named=is_named)
            target_paths = [str(target) for source in sources for target in targets[source.path]]
            states = await ctx.get_file_states(dict.fromkeys(target_paths))
            targets = await ctx.in_thread(
                self._plan_level, sources, targets, states, interrupt=self._copier.stop
            )
            is_named = False
        staged_pairs = await self._assign_staged_paths()
        copied = await ctx.in_thread(
            self._copier.copy_all, staged_pairs, interrupt=self._copier.stop
        )
        return await ctx.in_thread(self._list_changes, staged_pairs, copied)

    def _normalize_pairs(self, pairs: Iterable[tuple[Path, Path]]) -> dict[Path, list[Path]]:
        """Return the targets of each source. Two links that are copied may have one source."""
        resolve = cache(Path.resolve)
        targets: dict[Path, list[Path]] = {}
        for source, target in pairs:
            # Moving a link moves the link, but copying one copies the file that it refers to.
            if source.name == ".." or (not self._is_move and source.is_symlink()):
                real_source = source.resolve(strict=True)
            else:
                real_source = resolve(source.parent) / source.name
            real_target = resolve(target.parent) / target.name
            if _is_real_directory(real_source) and real_target.is_dir():
                real_target = real_target.resolve()
            is_link_to_target = real_source.is_symlink() and real_source.resolve() == real_target
            if real_source == real_target or is_link_to_target:
                raise TaskError(f"{source} and {target} are the same")
            if real_source.is_dir() and (
                real_target.is_relative_to(real_source) or real_source.is_relative_to(real_target)
            ):
                raise TaskError(f"one of {source} and {target} is inside the other")
            targets.setdefault(real_source, []).append(real_target)
        return targets

    def _plan_level(
        self,
        sources: list[Entry],
        targets: Mapping[Path, list[Path]],
        target_states: Mapping[str, FileState],
    ) -> dict[Path, list[Path]]:
        """Plan `sources`, and return the targets of the children of the merged directories."""
        child_targets: dict[Path, list[Path]] = {}
        for source in sources:
            for target in targets[source.path]:
                self._copier.raise_if_stopped()
                if self._plan_entry(source, target, target_states.get(str(target))):
                    continue
                mode = stat.S_IMODE(source.status.st_mode) | stat.S_IRWXU
                self._directories.append(MakeDirectory(str(target), mode))
                self._merged_sources.append(source)
                for child in sorted(source.path.iterdir()):
                    child_targets.setdefault(child, []).append(target / child.name)
        return child_targets

    def _plan_entry(self, source: Entry, target: Path, target_state: FileState | None) -> bool:
        """Return False for a directory whose children must be planned one by one."""
        if target_state == "moved" or not os.path.lexists(target):
            if source.is_directory and source.state and self._is_move:
                return False
            self._add_transfer(source, target, self._overwrite or target_state == "moved")
        elif source.is_directory != _is_real_directory(target):
            raise TaskError(f"cannot replace {target} with {source.path}: only one is a directory")
        elif source.is_directory:
            return False
        elif self._is_move and _is_same_entry(source.path, target):
            raise TaskError(f"{source.path} and {target} are the same")
        elif target_state == "deleted":
            self._add_transfer(source, target, overwrite=True)
        elif target_state != "pending" and self._copier.has_same_content(source, target):
            self._existing_sources.append(source)
        elif self._overwrite:
            self._add_transfer(source, target, overwrite=True)
        else:
            raise build_exists_error(target)
        return True

    def _add_transfer(self, source: Entry, target: Path, overwrite: bool) -> None:
        is_rename = self._is_move and self._can_rename(source.path.parent, target.parent)
        transfers = self._renames if is_rename else self._copies
        transfers.append(_Transfer(source, target, overwrite))

    async def _assign_staged_paths(self) -> list[tuple[Entry, Path]]:
        """A directory is staged beside its target, since a read-only one cannot change parents."""
        staging_directories: dict[Path, Path] = {}
        pairs = []
        for index, (source, target, _) in enumerate(self._copies):
            parent = target.parent
            if source.is_directory:
                pairs.append((source, await self._ctx.create_staging_directory(parent)))
                continue
            if parent not in staging_directories:
                staging_directories[parent] = await self._ctx.create_staging_directory(parent)
            pairs.append((source, staging_directories[parent] / str(index)))
        return pairs

    def _list_changes(
        self, staged_pairs: list[tuple[Entry, Path]], copied: list[Entry]
    ) -> list[FileChange]:
        transfers = list(self._renames)
        for transfer, (_, staged) in zip(self._copies, staged_pairs, strict=True):
            transfers.append(transfer._replace(source=Entry(staged, staged.lstat(), None)))
        changes: list[FileChange] = list(self._directories)
        for source, target, overwrite in transfers:
            inode = source.status.st_ino
            changes.append(Move(str(source.path), str(target), source.version, inode, overwrite))
        if self._is_move:
            for source in (*copied, *self._existing_sources, *reversed(self._merged_sources)):
                changes.append(Delete(str(source.path), source.version, is_move_source=True))
        return changes


def _is_real_directory(path: Path) -> bool:
    return path.is_dir(follow_symlinks=False)


def _is_same_entry(source: Path, target: Path) -> bool:
    """Detect one entry with two paths, through a second mount or a case-insensitive name."""
    return (
        source.name.casefold() == target.name.casefold()
        and os.path.samestat(source.lstat(), target.lstat())
        and source.parent.samefile(target.parent)
    )


def _can_rename(source_directory: Path, target_directory: Path) -> bool:
    """Return whether both directories are on one mount. `target_directory` need not exist."""
    candidates = (target_directory, *target_directory.parents)
    existing_directory = next(path for path in candidates if path.exists())
    if source_directory.stat().st_dev != existing_directory.stat().st_dev:
        return False
    # Two bind mounts can share a device. Linux compares the mounts before it resolves the name.
    missing_name = f".packtrain.{os.urandom(8).hex()}"
    try:
        (source_directory / missing_name).rename(existing_directory / missing_name)
    except OSError as error:
        return error.errno != errno.EXDEV
    return True
