"""The worker that executes one child package's tasks in a process on another machine.

That process lacks the project's Python, may not see the parent's files, and may still be alive
after the parent considers it lost. It therefore confirms each task before starting it, and never
receives the path of a file that will be committed.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from packtrain.contracts import Context
from packtrain.errors import TaskError
from packtrain.executors.code_archive import Archives
from packtrain.executors.parent.launchers import Launched, Launcher
from packtrain.executors.parent.local_worker import ProcessWorker
from packtrain.executors.rpc import messages
from packtrain.executors.rpc.context_proxy import ContextProxy
from packtrain.executors.rpc.context_server import ContextServer
from packtrain.model import Function
lazy from packtrain.archive import extract_archive
lazy from packtrain.file_changes import FileChange


class _RemoteContextProxy(ContextProxy):
    async def prepare(self) -> None:
        # The request may have waited in a socket buffer while this machine was suspended.
        await self._parent.call(messages.ConfirmTask())

    async def load_function(self, function: Function) -> Callable[..., Any]:
        if isinstance(function, str):
            self.code_directory = Path(await self._parent.call(messages.GetCodeDirectory()))
            if not self.code_directory.is_dir():
                archive = await self._parent.call(messages.GetCodeArchive())
                await self.in_thread(extract_archive, archive, self.code_directory)
        return await super().load_function(function)

    async def stage_file(
        self, path: str | Path, *, append: bool = False, header: int = 0, merge: str | None = None
    ) -> Path:
        attempt_file = await super().stage_file(path, append=append, header=header, merge=merge)
        if not await self.in_thread(attempt_file.exists):
            raise TaskError(
                f"cannot write {self.locate(path)}: the worker does not see the parent's files "
                "there; mount one shared file system at the same path on both"
            )
        return attempt_file

    async def stage_changes(self, changes: Sequence[FileChange], *, defer: bool = True) -> None:
        # The parent applies the changes, and would treat a path that it cannot see as deleted.
        paths = [change.removed_path for change in changes if change.removed_path]
        if paths and not await self._parent.call(messages.PathExists(paths[0])):
            raise TaskError(
                f"cannot move or delete {paths[0]}: the parent does not see the worker's files "
                "there; mount one shared file system at the same path on both"
            )
        await super().stage_changes(changes, defer=defer)


class _RemoteContextServer(ContextServer):
    def __init__(self, ctx: Context, archives: Archives, scratch_directory: str | None) -> None:
        super().__init__(ctx)
        self._archives = archives
        self._scratch_directory = scratch_directory
        self._attempt_files: dict[Path, Path] = {}

    def dispatch(self, message: messages.Message[Any]) -> Any:
        match message:
            case messages.ConfirmTask():
                return None  # the messages of an abandoned task do not reach its server
            case messages.PathExists(path):
                return self.ctx.in_thread(os.path.lexists, path)
            case messages.GetCodeDirectory():
                return self._get_code_directory()
            case messages.GetCodeArchive():
                return self._get_code_archive()
        return super().dispatch(message)

    async def _get_code_directory(self) -> str:
        if self._scratch_directory is None:
            raise TaskError(
                "cannot send the project's Python: the launcher set no scratch directory"
            )
        archive = await self._archives.get_archive(self.ctx)
        return f"{self._scratch_directory}/packtrain-code/{archive.digest}"

    async def _get_code_archive(self) -> bytes:
        archive = await self._archives.get_archive(self.ctx)
        return archive.content

    async def stage_file(self, request: messages.StageFile) -> Path:
        """Return a path unique to this attempt, since all attempts share the staged file's name."""
        staged_file = await super().stage_file(request)
        attempt_file = Path(f"{staged_file}.d", f".{os.urandom(8).hex()}.tmp")
        self._attempt_files[staged_file] = attempt_file
        await self.ctx.in_thread(_create_attempt_file, attempt_file)
        return attempt_file

    async def finalize(self, *, has_succeeded: bool) -> None:
        try:
            await super().finalize(has_succeeded=has_succeeded)
        finally:
            if self._attempt_files:
                await self.ctx.in_thread(
                    _finalize_attempt_files, self._attempt_files, has_succeeded
                )


def _create_attempt_file(attempt_file: Path) -> None:
    shutil.rmtree(attempt_file.parent, ignore_errors=True)  # left by a crash
    attempt_file.parent.mkdir(exist_ok=True)
    attempt_file.touch()


def _finalize_attempt_files(attempt_files: dict[Path, Path], has_succeeded: bool) -> None:
    try:
        if has_succeeded:
            for staged_file, attempt_file in attempt_files.items():
                attempt_file.replace(staged_file)
    finally:
        for attempt_file in attempt_files.values():
            with suppress(OSError):  # over NFS, a lost worker may hold a file open in it
                shutil.rmtree(attempt_file.parent)


class DistantWorker(ProcessWorker):
    """A `ProcessWorker` for another machine, which gets the project's Python from `archives`.

    `launcher` must set `Launched.scratch`, and kill a process that loses contact with the parent.
    """

    _proxy_type = _RemoteContextProxy

    def __init__(self, launcher: Launcher, grace: float, archives: Archives) -> None:
        super().__init__(launcher, grace)
        self._archives = archives

    def _create_server(self, ctx: Context, launched: Launched) -> ContextServer:
        return _RemoteContextServer(ctx, self._archives, launched.scratch)
