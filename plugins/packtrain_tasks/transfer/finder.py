"""Finding files on a server that may not report the status of every path."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from packtrain import TaskError
from packtrain_tasks.common import paths
from packtrain_tasks.transfer.client import FileClient, PathStatus

type FileSizes = dict[PurePosixPath, int | None]
"""The size of each file, or None if the server does not report it."""


class FileFinder:
    """One search through `client`. It caches listings, so it must not outlive the search.

    A path that may be a file is never skipped: the operation on it reports the server's error.
    """

    def __init__(self, client: FileClient) -> None:
        self._client = client
        self._names_by_directory: dict[PurePosixPath, set[str] | None] = {}
        self._subdirectories_by_directory: dict[PurePosixPath, set[str]] = {}

    async def find_files(self, pattern: PurePosixPath, max_count: int | None) -> FileSizes:
        """Return up to `max_count` files that match `pattern`, in name order."""
        if paths.has_wildcard(str(pattern.parent)):
            raise TaskError(f"in {pattern}, only the last name may hold wildcards")
        is_listed = paths.has_wildcard(pattern.name)
        candidates = await self._expand_pattern(pattern) if is_listed else [pattern]
        sizes: FileSizes = {}
        for path in candidates:
            status = await self._client.get_status(path)
            if is_listed and status.kind == "missing":  # deleted since, or a broken link
                status = status._replace(kind="failed")
            status = await self._resolve_status(path, status)
            if status.kind not in ("missing", "directory"):
                sizes[path] = status.size
            if len(sizes) == max_count:
                break
        return sizes

    async def find_first_file(self, candidates: Iterable[PurePosixPath]) -> PurePosixPath | None:
        """Return the first of `candidates` that is a file. Raise if the server hides that."""
        for path in candidates:
            status = await self._resolve_status(path, await self._client.get_status(path))
            if status.kind == "file":
                return path
            if status.is_hidden:
                raise TaskError(
                    f"{self._client.address} does not report whether {path} exists "
                    f"({status.reply}); set overwrite: true to upload it regardless"
                )
        return None

    async def may_exist(self, path: PurePosixPath) -> bool:
        """Return False only if the server shows that there is no file or directory `path`."""
        status = await self._resolve_status(path, await self._client.get_status(path))
        return status.kind != "missing"

    async def _expand_pattern(self, pattern: PurePosixPath) -> list[PurePosixPath]:
        directory = pattern.parent
        if not await self._may_be_directory(directory):
            return []
        names = set(await self._client.list_names(directory)) - {"", ".", ".."}
        matching_names = sorted(filter(paths.compile_pattern(pattern.name), names))
        for name in matching_names:
            self._validate_listed_name(name)
        return [directory / name for name in matching_names]

    def _validate_listed_name(self, name: str) -> None:
        prefix = f"{self._client.address} lists {name!r}"
        if "\\" in name or "\0" in name or Path(name).name != name:
            raise TaskError(f"{prefix}, which is not a file's name")
        try:
            name.encode()
        except UnicodeEncodeError:
            raise TaskError(
                f"{prefix}, which cannot be decoded; set the connection's 'encoding'"
            ) from None

    async def _may_be_directory(self, path: PurePosixPath) -> bool:
        """Return True if `path` is a directory, or may exist though the login cannot enter it."""
        if not path.name or await self._client.is_directory(path):
            return True
        return await self.may_exist(path)

    async def _resolve_status(self, path: PurePosixPath, status: PathStatus) -> PathStatus:
        """Look up `path` in its parent's listing if `status` does not say whether it exists."""
        if status.kind in ("file", "directory", "missing"):
            return status
        names = await self._list_names(path.parent)
        if names and path.name in names:
            is_directory = path.name in await self._list_subdirectories(path.parent)
            return PathStatus("directory" if is_directory else "file")
        may_be_unlisted = names is None or path.name.startswith(".")
        if may_be_unlisted and status.is_hidden:
            return status
        return PathStatus("missing")

    async def _list_names(self, directory: PurePosixPath) -> set[str] | None:
        """Return the names in `directory`, or None if the server rejects the listing."""
        if directory not in self._names_by_directory:
            names: set[str] | None = set()
            if await self._may_be_directory(directory):
                names = None
                with suppress(*self._client.rejection_errors):
                    names = set(await self._client.list_names(directory))
            self._names_by_directory[directory] = names
        return self._names_by_directory[directory]

    async def _list_subdirectories(self, directory: PurePosixPath) -> set[str]:
        if directory not in self._subdirectories_by_directory:
            subdirectories = await self._client.list_subdirectories(directory)
            self._subdirectories_by_directory[directory] = subdirectories
        return self._subdirectories_by_directory[directory]
