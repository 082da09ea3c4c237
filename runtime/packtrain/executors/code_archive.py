"""Archives of a project's Python, for machines that do not have it."""

import asyncio
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from packtrain.contracts import Context
from packtrain.engine.context import TaskContext
from packtrain.loading import FileLoader
from packtrain.loading.python_sources import PythonSources
lazy from packtrain.archive import compute_digest, create_archive
lazy from packtrain.state.catalog import read_python_files


class CodeArchive(NamedTuple):
    """A zip archive of a project's Python, and the digest of its files."""

    digest: str
    content: bytes


class Archives:
    """A cache of each project's archive. Use one per execution, so that a resume sees edits."""

    def __init__(self) -> None:
        self._archives: dict[Path, CodeArchive] = {}
        self._locks: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get_archive(self, ctx: Context) -> CodeArchive:
        """Return the archive of the project of `ctx`, which is built on first use."""
        directory = ctx.code_directory
        async with self._locks[directory]:
            if directory not in self._archives:
                sources = await get_python_sources(ctx)
                self._archives[directory] = await ctx.in_thread(_build_archive, directory, sources)
        return self._archives[directory]


async def get_python_sources(ctx: Context) -> PythonSources | None:
    """Return the snapshot of the project's Python that the run of `ctx` imports, if it has one."""
    if isinstance(ctx, TaskContext) and isinstance(ctx.frame.run.library, FileLoader):
        return await ctx.frame.run.library.get_python_sources(ctx.code_directory)
    return None


def _build_archive(directory: Path, sources: PythonSources | None) -> CodeArchive:
    # Definitions are excluded: only the engine reads them, and they may contain passwords.
    files = read_python_files(directory)
    if sources:
        files.update(sources.files)
    return CodeArchive(compute_digest(files), create_archive(files))
