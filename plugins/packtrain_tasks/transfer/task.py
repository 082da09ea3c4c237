"""The `transfer` task."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, Self

from pydantic import model_validator

from packtrain import Context, NotFoundError, TaskError, TaskType
from packtrain.contracts import FileListing
from packtrain.file_changes import FileVersion
from packtrain_tasks.common import paths
from packtrain_tasks.common.paths import PathText
from packtrain_tasks.common.settings import get_exclusive_field
from packtrain_tasks.file.selection import is_protected_input, report_skipped_files
from packtrain_tasks.transfer.finder import FileSizes
from packtrain_tasks.transfer.session import TransferSession, open_session

_OPERATIONS = ("download", "upload", "delete", "make_folder", "remove_folder")
_CLEANUP_TIMEOUT = 5.0
_UNKNOWN_SIZE = -1


class Transfer(TaskType):
    """Downloads, uploads or deletes files on a server, or creates or removes a directory."""

    connection: str
    download: PathText | None = None
    upload: PathText | None = None
    delete: PathText | None = None
    make_folder: PathText | None = None
    remove_folder: PathText | None = None
    to: PathText | None = None
    overwrite: bool = False
    missing_ok: bool = False
    include_unread: bool = False
    ascii: bool = False
    into: str | None = None

    @model_validator(mode="after")
    def _validate_single_operation(self) -> Self:
        needs_target = get_exclusive_field(self, *_OPERATIONS) in ("download", "upload")
        if needs_target and self.to is None:
            raise ValueError("missing key 'to'")
        if not needs_target and self.to is not None:
            raise ValueError("'to' goes with download or upload")
        if paths.has_wildcard(self.make_folder or self.remove_folder or ""):
            raise ValueError("expected one directory, with no wildcards")
        if paths.has_wildcard(Path(self.to or "").name):
            raise ValueError("'to' takes no wildcards")
        return self

    async def check(self, ctx: Context) -> None:
        if self.into:
            ctx.variables.check(self.into)
        if self.upload:
            await ctx.in_thread(self._find_local_files, ctx.locate(self.upload))
        async with open_session(ctx, self.connection, is_ascii=self.ascii) as session:
            pattern = self.download or self.delete
            if pattern:
                await self._find_remote_files(ctx, session, pattern, max_count=1)

    async def run(self, ctx: Context) -> None:
        affected_paths: list[PurePosixPath] = []
        if self.upload and self.to:
            affected_paths = await self._upload(ctx, ctx.locate(self.upload), self.to)
        else:
            async with open_session(ctx, self.connection, is_ascii=self.ascii) as session:
                if self.download and self.to:
                    affected_paths = await self._download(ctx, session, self.download, self.to)
                elif self.delete:
                    affected_paths = await self._delete(ctx, session, self.delete)
                elif self.make_folder:
                    await session.make_directories(session.resolve_path(self.make_folder))
                elif self.remove_folder:
                    await session.remove_directory(session.resolve_path(self.remove_folder))
        if self.into:
            ctx.variables[self.into] = list(map(str, affected_paths))

    def _find_local_files(self, path: Path) -> list[Path]:
        try:
            return paths.find_files(path)
        except NotFoundError:
            if self.missing_ok:
                return []
            raise

    async def _find_remote_files(
        self, ctx: Context, session: TransferSession, raw_pattern: str, max_count: int | None = None
    ) -> FileSizes:
        """Return the size of each match of `raw_pattern`, up to `max_count` files.

        No match is an error, unless `missing_ok` is set or an earlier attempt began the delete.
        """
        pattern = session.resolve_path(raw_pattern)
        sizes = await session.find_files(pattern, max_count)
        is_resumed_delete = self.delete and await ctx.recall() == [str(pattern)]
        if not (sizes or is_resumed_delete or self.missing_ok):
            raise await session.make_no_match_error(pattern)
        return sizes

    async def _download(
        self, ctx: Context, session: TransferSession, raw_pattern: str, to: str
    ) -> list[PurePosixPath]:
        sizes = await self._find_remote_files(ctx, session, raw_pattern)
        target = ctx.locate(to)
        is_directory = paths.has_trailing_separator(to) or paths.has_wildcard(raw_pattern)
        is_directory = is_directory or await ctx.in_thread(target.is_dir)
        targets = [target / path.name if is_directory else target for path in sizes]
        if not self.overwrite:
            await _claim_targets(ctx, targets, partial(ctx.in_thread, _find_first_existing))
        with paths.translate_os_errors(f"write to {target}"):
            staged_files = [await ctx.stage_file(file) for file in targets]
        await session.download(sizes, staged_files)
        pattern = session.resolve_path(raw_pattern)
        directory = self._get_input_key(pattern.parent)
        listing = FileListing(directory, paths.translate_pattern(pattern.name))
        await ctx.record_inputs(self._get_versions(sizes), listing)
        return list(sizes)

    async def _delete(
        self, ctx: Context, session: TransferSession, raw_pattern: str
    ) -> list[PurePosixPath]:
        sizes = await self._find_remote_files(ctx, session, raw_pattern)
        states: Mapping[str, Any] = {}
        if not self.include_unread:
            states = await ctx.get_file_states(self._get_versions(sizes))
        is_named = not paths.has_wildcard(raw_pattern)
        selected: list[PurePosixPath] = []
        skipped: list[PurePosixPath] = []
        for path in sizes:
            state = states.get(self._get_input_key(path))
            if is_protected_input(path, state, is_named=is_named):
                skipped.append(path)
            else:
                selected.append(path)
        report_skipped_files(ctx, skipped)
        if selected:
            await ctx.remember([str(session.resolve_path(raw_pattern))])
            await session.delete(selected)
        return selected

    def _get_input_key(self, path: PurePosixPath) -> str:
        """Return the key of `path` among the run's inputs. It equals no local path."""
        return str(PurePosixPath(f"{self.connection}:", *filter(str.strip, str(path).split("/"))))

    def _get_versions(self, sizes: FileSizes) -> dict[str, FileVersion]:
        return {
            self._get_input_key(path): (_UNKNOWN_SIZE if size is None else size,)
            for path, size in sizes.items()
        }

    async def _upload(self, ctx: Context, source: Path, to: str) -> list[PurePosixPath]:
        files = await ctx.in_thread(self._find_local_files, source)
        if not files:
            return []
        temporary_path = None
        try:
            async with open_session(ctx, self.connection, is_ascii=self.ascii) as session:
                target = session.resolve_path(to)
                is_directory = paths.has_trailing_separator(to) or files != [source]
                is_directory = is_directory or await session.is_directory(target)
                files_by_target = {
                    target / file.name if is_directory else target: file for file in files
                }
                if not self.overwrite:
                    await _claim_targets(ctx, list(files_by_target), session.find_first_file)
                temporary_path = next(iter(files_by_target)).with_name(
                    paths.get_temporary_name(ctx)
                )
                await session.upload(files_by_target, temporary_path)
                return list(files_by_target)
        except TaskError, asyncio.CancelledError:
            if temporary_path:
                await self._delete_partial_upload(ctx, temporary_path)
            raise

    async def _delete_partial_upload(self, ctx: Context, temporary_path: PurePosixPath) -> None:
        """Delete `temporary_path` through a new login, since the failed one is unusable."""
        try:
            async with (
                asyncio.timeout(_CLEANUP_TIMEOUT),
                open_session(ctx, self.connection) as session,
            ):
                await session.delete(await session.find_files(temporary_path))
        except TaskError, TimeoutError:
            ctx.log.warning(f"the partial upload {temporary_path} may remain on the server")


async def _claim_targets[P: PurePath](
    ctx: Context, targets: list[P], find_first_existing: Callable[[list[P]], Awaitable[P | None]]
) -> None:
    """Raise if one of `targets` exists, unless an earlier attempt of this task claimed it."""
    claimed = set(await ctx.recall() or ())
    unclaimed = [target for target in targets if str(target) not in claimed]
    existing = await find_first_existing(unclaimed)
    if existing:
        raise paths.build_exists_error(existing)
    await ctx.remember(sorted(claimed.union(map(str, targets))))


def _find_first_existing(files: list[Path]) -> Path | None:
    return next(filter(os.path.lexists, files), None)
