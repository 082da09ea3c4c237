"""Serving a project's subscriptions while none of its runs is in this process."""

from packtrain.errors import RefusedError
from packtrain.log import get_logger
from packtrain.model import Project
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.services.notifications import open_project_execution


async def serve_subscriptions(launcher: RunLauncher, project: Project) -> None:
    """Make the open subscriptions of `project` match its definition. An error is logged."""
    subscriptions = launcher.observers.project_subscriptions
    await subscriptions.close_subscriptions(project.name, keep=project.subscriptions)
    if not project.subscriptions:
        return
    try:
        async with open_project_execution(launcher, project, {}) as execution:
            with launcher.open_loader() as (loader, _):
                await subscriptions.open_subscriptions(execution, loader)
    except RefusedError as error:
        get_logger().error("cannot open subscriptions", project=project.name, error=str(error))
