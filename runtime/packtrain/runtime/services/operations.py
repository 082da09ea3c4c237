"""A facade over the functions in this package, for callers that hold one launcher."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from packtrain.errors import Problem
from packtrain.model import Project
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.request import Request
from packtrain.runtime.result import Result
from packtrain.runtime.services import (
    deployment,
    failure_recording,
    notifications,
    project_subscriptions,
)
from packtrain.runtime.target_selection import Target
from packtrain.state.journal.queries import RunSummary
lazy from packtrain.state.catalog import Version
lazy from packtrain.subscribers.notifications.notifier import Notifier


class Operations:
    """Calls the service functions with `launcher`."""

    def __init__(self, launcher: RunLauncher) -> None:
        self._launcher = launcher

    async def load_project(self, target: Target) -> Project:
        """See `deployment.load_project`."""
        return await deployment.load_project(self._launcher, target)

    async def deploy(
        self, directory: Path, env: str | None, offline: bool
    ) -> tuple[Version, list[Problem]]:
        """See `deployment.deploy_project`."""
        return await deployment.deploy_project(self._launcher, directory, env, offline)

    async def undeploy(self, project_name: str) -> None:
        """See `deployment.undeploy_project`."""
        await deployment.undeploy_project(self._launcher, project_name)

    async def record_rejected_start(
        self, project: Project, job_name: str, reason: str, request: Request
    ) -> Result:
        """See `failure_recording.record_rejected_start`."""
        return await failure_recording.record_rejected_start(
            self._launcher, project, job_name, reason, request
        )

    async def finalize_orphaned_run(
        self, project: Project | None, run: RunSummary, error_message: str
    ) -> None:
        """See `failure_recording.finalize_orphaned_run`."""
        await failure_recording.finalize_orphaned_run(self._launcher, project, run, error_message)

    async def serve_subscriptions(self, project: Project) -> None:
        """See `project_subscriptions.serve_subscriptions`."""
        await project_subscriptions.serve_subscriptions(self._launcher, project)

    def open_notifier(
        self, project: Project, run: RunSummary
    ) -> AbstractAsyncContextManager[Notifier]:
        """See `notifications.open_run_notifier`."""
        return notifications.open_run_notifier(self._launcher, project, run)
