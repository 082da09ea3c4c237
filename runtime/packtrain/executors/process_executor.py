"""`executor: process`: a child package's tasks run in a process of their own."""

import os
from functools import cached_property
from typing import Literal

from packtrain.contracts import Context, Executor, Worker
from packtrain.executors.parent.launchers import ForkServer, LocalLauncher, Spawner
from packtrain.executors.parent.local_worker import ProcessWorker
from packtrain.model import Duration


class ProcessExecutor(Executor):
    """Runs each child package in a dedicated process, so that a crash fails only its caller.

    The fork server imports the modules in `preload` once. A cancelled task has `grace` seconds to
    stop before its process is killed.
    """

    start_method: Literal["forkserver", "spawn"] = "forkserver" if hasattr(os, "fork") else "spawn"
    preload: tuple[str, ...] = ()
    grace: Duration = 2.0

    @cached_property
    def _launcher(self) -> LocalLauncher:
        if self.start_method == "forkserver":
            return ForkServer(self.preload)
        return Spawner()

    async def start(self, ctx: Context, execution: object) -> Worker:
        return ProcessWorker(self._launcher, self.grace)

    async def close(self) -> None:
        await self._launcher.close()
