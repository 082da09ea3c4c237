"""The public `Daemon`: a `DaemonService` together with its web page and HTTP API."""

from collections.abc import Collection
from datetime import timedelta
from pathlib import Path
from typing import Self, Unpack

lazy from starlette.types import ASGIApp

from packtrain.daemon.scheduling.scheduler import Clock
from packtrain.daemon.service import DaemonService
from packtrain.model.base.field_types import to_seconds
from packtrain.runtime import Run, Runtime
from packtrain.runtime.request import Request
from packtrain.runtime.services.deployment import deploy_project
lazy from packtrain.daemon.api.app import create_app


class Daemon:
    """Runs the jobs of the projects deployed to the state file `state`, inside `async with`.

    At most `max_runs` runs execute at a time, each in its own process. On exit, running tasks get
    `grace` to finish. `keep_history` is the retention period of finished runs, and `clock`
    replaces the wall clock of the scheduler.

    Several daemons on one state file elect a leader, which executes all runs. Each serves the API.
    """

    def __init__(
        self,
        state: str | Path,
        *,
        max_runs: int = 32,
        grace: str | float | timedelta = 30,
        keep_history: str | float | timedelta = "90d",
        clock: Clock | None = None,
    ) -> None:
        self.runtime = Runtime(state=state, keep_history=keep_history)
        self.service = DaemonService(
            self.runtime, max_runs=max_runs, grace_seconds=to_seconds(grace), clock=clock
        )

    async def __aenter__(self) -> Self:
        await self.service.__aenter__()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.service.__aexit__(*exception_info)

    @property
    def is_leader(self) -> bool:
        """True if this daemon executes the runs. Otherwise it takes over when the leader exits."""
        return self.service.is_leader

    async def deploy(self, directory: str | Path, *, env: str | None = None) -> int:
        """Deploy the project in `directory` as `packtrain deploy` does, and return its version."""
        version, _ = await deploy_project(
            self.runtime.launcher, Path(directory), env, offline=False
        )
        await self.service.refresh_versions()
        return version.number

    async def enqueue(
        self, project_name: str, name: str | None = None, **request: Unpack[Request]
    ) -> Run:
        """Queue a job or package of the deployed `project_name`; see `Scheduler.enqueue`."""
        await self.service.refresh_versions()
        return await self.service.scheduler.enqueue(project_name, name, **request)

    def app(self, token: str, *, allow_hosts: Collection[str] = ()) -> ASGIApp:
        """Return the web page and the HTTP API as an ASGI application.

        Clients authenticate with `token`. A request is rejected unless its `Host` header is a
        loopback name or one of `allow_hosts`.
        """
        if isinstance(allow_hosts, str):
            allow_hosts = [allow_hosts]
        return create_app(self.service, token, allow_hosts)

    async def drain(self) -> None:
        """Stop starting runs, and wait up to `grace` for running tasks. The API stays usable."""
        await self.service.drain()
