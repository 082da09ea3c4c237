"""The file operations of one `transfer` task, with progress reports and error translation."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath

from packtrain import Context, NotFoundError, TaskError
from packtrain_tasks.common import paths
from packtrain_tasks.common.progress import ProgressReporter
from packtrain_tasks.common.settings import get_connection_settings
from packtrain_tasks.transfer.client import FileClient, RenameUnsupportedError
from packtrain_tasks.transfer.connections import FileServer
from packtrain_tasks.transfer.finder import FileFinder, FileSizes


@asynccontextmanager
async def open_session(
    ctx: Context, connection_name: str, *, is_ascii: bool = False
) -> AsyncIterator[TransferSession]:
    """Log in to the server of `connection_name`. `is_ascii` selects FTP's ASCII mode."""
    schemes = "ftp://, ftps:// or sftp://"
    server = await get_connection_settings(ctx, connection_name, FileServer, schemes)  # type: ignore[type-abstract]
    async with server.open_client(ctx.folder, ctx.in_thread) as client:
        if is_ascii:
            client.enable_ascii_mode()
        yield TransferSession(ctx, server, client)


class TransferSession:
    """Runs operations on `server` through the logged-in `client`. Failures raise `TaskError`."""

    def __init__(self, ctx: Context, server: FileServer, client: FileClient) -> None:
        self.resolve_path = server.resolve_path
        self._ctx = ctx
        self._client = client
        self._progress = ProgressReporter(ctx)

    async def find_files(self, pattern: PurePosixPath, max_count: int | None = None) -> FileSizes:
        """Return the sizes of up to `max_count` files that match `pattern`, in name order."""
        with self._client.translate_errors(f"look for {pattern}"):
            return await FileFinder(self._client).find_files(pattern, max_count)

    async def find_first_file(self, candidates: Iterable[PurePosixPath]) -> PurePosixPath | None:
        """Return the first of `candidates` that is an existing file, or None."""
        with self._client.translate_errors("see whether the files exist"):
            return await FileFinder(self._client).find_first_file(candidates)

    async def is_directory(self, path: PurePosixPath) -> bool:
        """Return True if `path` exists and is a directory."""
        with self._client.translate_errors(f"look at {path}"):
            return await self._client.is_directory(path)

    async def make_no_match_error(self, pattern: PurePosixPath) -> TaskError:
        """Return the error that explains why no file matches `pattern`."""
        address = self._client.address
        if not await self.is_directory(pattern.parent):
            return NotFoundError(f"{address} has no directory {pattern.parent}")
        if not paths.has_wildcard(pattern.name) and await self.is_directory(pattern):
            return TaskError(f"{pattern} is a directory; write {pattern / '*'} for its files")
        return NotFoundError(f"no file on {address} matches {pattern}")

    async def download(self, sizes: FileSizes, files: Iterable[Path]) -> None:
        """Copy each path of `sizes` to the corresponding one of `files`, and verify its size."""
        client = self._client
        for (path, size), file in zip(sizes.items(), files, strict=True):
            with client.translate_errors(f"download {path}"):
                byte_count = await client.download(path, size, file, self._record_bytes)
                is_truncated = client.is_binary and size not in (byte_count, None)
                if is_truncated or await self._has_different_size(path, size):
                    raise TaskError(f"{path} was truncated, or changed while it was downloaded")
            self._progress.add(files=1)
        self._progress.report()

    async def upload(
        self, files: Mapping[PurePosixPath, Path], temporary_path: PurePosixPath
    ) -> None:
        """Copy each value of `files` to `temporary_path`, and then rename it to its key."""
        client = self._client
        await self._make_upload_directory(temporary_path.parent)
        can_rename = True
        for target, file in files.items():
            if can_rename:
                with client.translate_errors(f"upload {file} to {target}"):
                    await self._upload_file(file, temporary_path)
                    can_rename = await self._publish_upload(temporary_path, target)
            if not can_rename:
                with client.translate_errors(f"upload {file} to {target}, which may be incomplete"):
                    await self._upload_file(file, target)
            self._progress.add(files=1)
        self._progress.report()

    async def _upload_file(self, file: Path, path: PurePosixPath) -> None:
        size = await self._get_local_size(file)
        await self._client.upload(file, path, self._record_bytes)
        is_truncated = self._client.is_binary and await self._has_different_size(path, size)
        if is_truncated or await self._get_local_size(file) != size:
            raise TaskError(f"{file} was truncated, or changed while it was uploaded")

    async def _publish_upload(self, temporary_path: PurePosixPath, target: PurePosixPath) -> bool:
        """Rename `temporary_path` to `target`. If renaming is unsupported, return False."""
        client = self._client
        try:
            await client.replace(temporary_path, target)
            return True
        except RenameUnsupportedError as error:
            self._ctx.log.warning(
                f"{client.address} does not support renaming ({error}), so each file is written "
                "under its final name, and is visible before it is complete"
            )
        try:
            await client.delete(temporary_path)
        except client.rejection_errors:
            self._ctx.log.warning(f"the temporary file {temporary_path} remains on the server")
        return False

    async def _make_upload_directory(self, path: PurePosixPath) -> None:
        """Create `path`. If the server hides whether it exists, the upload itself will show it."""
        client = self._client
        with client.translate_errors(f"create the directory {path}"):
            try:
                await client.make_directories(path)
            except client.rejection_errors:
                status = await client.get_status(path)
                if status.kind != "denied":
                    raise

    async def _has_different_size(self, path: PurePosixPath, expected_size: int | None) -> bool:
        """Return False if a size is unknown, as it is in a write-only directory."""
        if expected_size is None:
            return False
        status = await self._client.get_status(path)
        return status.size not in (expected_size, None)

    async def _get_local_size(self, file: Path) -> int:
        status = await self._ctx.in_thread(file.stat)
        return status.st_size

    def _record_bytes(self, byte_count: int) -> None:
        self._progress.add(bytes=byte_count)

    async def delete(self, files: Iterable[PurePosixPath]) -> None:
        """Delete each of the remote `files`."""
        for path in files:
            with self._client.translate_errors(f"delete {path}"):
                await self._client.delete(path)
            self._progress.add(files=1)
        self._progress.report()

    async def make_directories(self, path: PurePosixPath) -> None:
        """Create the directory `path` and its parents, unless they exist."""
        with self._client.translate_errors(f"create the directory {path}"):
            await self._client.make_directories(path)

    async def remove_directory(self, path: PurePosixPath) -> None:
        """Remove the empty directory `path`, unless nothing of that name exists."""
        client = self._client
        with client.translate_errors(f"remove the directory {path}, which must be empty"):
            if await FileFinder(client).may_exist(path):
                await client.remove_directory(path)
