"""Sending a project's notifications from outside a run."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from packtrain.engine import Execution
from packtrain.errors import RefusedError, format_unknown_name
from packtrain.model import Package, Project
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.launch.run_metadata import RunMetadata
from packtrain.runtime.request import Request, create_run_options
from packtrain.runtime.result import unwrap_secrets
from packtrain.runtime.services.deployment import load_project
from packtrain.runtime.target_selection import RunTarget, Target
from packtrain.state.journal.queries import RunSummary
from packtrain.state.outbox import Delivery
lazy from packtrain.subscribers.notifications.delivery import deliver_message, load_channel
lazy from packtrain.subscribers.notifications.messages import NotificationContent, create_messages
lazy from packtrain.subscribers.notifications.notifier import Notifier


@asynccontextmanager
async def open_run_notifier(
    launcher: RunLauncher, project: Project, run: RunSummary
) -> AsyncIterator[Notifier]:
    """Yield a notifier for the job of `run`, with the parameters and overrides of `run`."""
    async with AsyncExitStack() as exit_stack:
        try:
            metadata = await _read_metadata(launcher, run.id)
            execution = await exit_stack.enter_async_context(
                _open_execution_like_run(launcher, project, metadata)
            )
        except RefusedError:  # it never started or its request is invalid, but it must notify
            request: Request = {"scheduled_time": run.scheduled}
            execution = await exit_stack.enter_async_context(
                open_project_execution(launcher, project, request)
            )
        run_target = RunTarget(project, execution.package, run.job)
        yield launcher.observers.create_notifier(execution, run_target)


async def send_test_notification(
    launcher: RunLauncher, target: Target, name: str, request: Request
) -> None:
    """Send a test of the notification `name` of `target`. A failure raises DeliveryError."""
    project = await load_project(launcher, target)
    if name not in project.notifications:
        raise RefusedError(format_unknown_name("notification", name, project.notifications))
    headline = f"This is a test of the notification {name} of {project.name}."
    content = NotificationContent(
        run_id="", attempt=1, identity="", job="test", status="Test", headline=headline
    )
    plugins = launcher.plugin_cache.plugins
    async with open_project_execution(launcher, project, request) as execution:
        for message in await create_messages(execution, plugins, name, content):
            await deliver_message(plugins, message.channel, message.content, os.urandom(16).hex())


async def resolve_current_address(launcher: RunLauncher, delivery: Delivery) -> dict[str, Any]:
    """Return the address of `delivery` under its project's current settings.

    The result is empty if the project was built in Python, and so cannot be loaded again, or
    if the run never started.
    """
    try:
        metadata = await _read_metadata(launcher, delivery.run)
    except RefusedError:
        return {}
    if not metadata.target:
        return {}
    project = await load_project(launcher, metadata.target)
    async with _open_execution_like_run(launcher, project, metadata) as execution:
        notification = project.notifications[delivery.notification]
        channel = await load_channel(launcher.plugin_cache.plugins, delivery.channel)
        return await channel.resolve_address(notification, execution)


def make_parameters_optional(project: Project) -> Project:
    """Return a copy of `project` that can be bound without any parameter values."""
    parameters = {
        name: parameter.copy_with(required=False) for name, parameter in project.parameters.items()
    }
    return project.copy_with(parameters=parameters)


async def _read_metadata(launcher: RunLauncher, run_id: str) -> RunMetadata:
    return RunMetadata.from_event(
        await launcher.require_repository().history.get_last_start(run_id)
    )


def _open_execution_like_run(
    launcher: RunLauncher, project: Project, metadata: RunMetadata
) -> AbstractAsyncContextManager[Execution]:
    """Call `open_project_execution` with the request and parameters in `metadata`."""
    request = metadata.rebuild_request({"replace": {}})
    return open_project_execution(
        launcher, project, request, unwrap_secrets(metadata.replayed_parameters)
    )


@asynccontextmanager
async def open_project_execution(
    launcher: RunLauncher,
    project: Project,
    request: Request,
    replayed_parameters: Mapping[str, Any] | None = None,
) -> AsyncIterator[Execution]:
    """Yield a bound execution of an empty package, for evaluating the settings of `project`."""
    options = create_run_options(request, project, None, launcher.resources)
    with launcher.open_loader() as (loader, threads):
        execution = Execution(
            make_parameters_optional(project), Package("notification"), options, loader, threads
        )
        try:
            await execution.bind(previous_arguments=replayed_parameters)
            yield execution
        finally:
            await execution.close()
