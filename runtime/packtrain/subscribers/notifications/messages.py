"""Builds the text and the addresses of a notification's messages."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from packtrain.engine import Execution
from packtrain.events import Failure
from packtrain.loading import Plugins
from packtrain.model.notification import PLACEHOLDERS
from packtrain.state.outbox import OutboxMessage
from packtrain.subscribers.notifications.delivery import load_channel

_MAX_CAUSE_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class NotificationContent:
    """What a notification reports about one attempt of a run, for any channel."""

    run_id: str
    attempt: int
    identity: str
    job: str
    """The name of the job, or else of the package."""
    status: Literal["Success", "Fail", "Late", "Approval", "Test"]
    headline: str
    error: Failure | None = None
    task_failures: Sequence[Failure] = ()
    """The failure of each failed task, which may include `error`."""
    approval_path: str | None = None
    state_file: Path | None = None
    hints: Sequence[str] = ()
    needs_manual_resume: bool = False
    occurrence: str | None = None
    """Distinguishes reports about one attempt, such as each skipped fire time or approval."""

    @property
    def failures(self) -> list[Failure]:
        """`error`, followed by the failures of the other tasks."""
        if self.error is None:
            return list(self.task_failures)
        other_failures = [
            failure for failure in self.task_failures if failure.path != self.error.path
        ]
        return [self.error, *other_failures]

    def format_body(self, page_url: str | None) -> str:
        """Return the message text. `page_url` is the address of the daemon's web page, if any."""
        lines = [self.headline, ""]
        for index, failure in enumerate(self.failures):
            if "/" in failure.path:  # otherwise it is the package's path: no task is known
                lines.append(f"Failed task: {failure.path}")
            if index < _MAX_CAUSE_COUNT:
                lines += [f"Cause: {failure.message}", ""]
        if self.hints:
            lines += [*self.hints, ""]
        if self.state_file:
            state_option = f"--state {shlex.quote(str(self.state_file))}"
            arguments = f"{self.run_id} {state_option}"
            if self.needs_manual_resume:
                lines.append(f"Resume: packtrain resume {arguments}")
                lines.append(f"Abandon: packtrain abandon {arguments}")
            if self.approval_path:
                task = f"{self.run_id} {shlex.quote(self.approval_path)} {state_option}"
                lines.append(f"Approve: packtrain approve {task}")
                lines.append(f"Reject: packtrain reject {task}")
            lines.append(f"Details: packtrain show {arguments}")
            if page_url:
                lines.append(f"Page: {page_url.rstrip('/')}/#/runs/{self.run_id}")
        if self.error and self.error.traceback:
            lines += ["", self.error.traceback]
        return "\n".join(lines).rstrip() + "\n"

    def describe_details(self, project_name: str) -> dict[str, Any]:
        """Return the value of `ChannelMessage.details`."""
        return {
            "project": project_name,
            "job": self.job,
            "run": self.run_id,
            "attempt": self.attempt,
            "path": self.approval_path,
            "failures": [
                {"path": failure.path, "message": failure.message} for failure in self.failures
            ],
        }


async def create_messages(
    execution: Execution, plugins: Plugins, notification_name: str, content: NotificationContent
) -> list[OutboxMessage]:
    """Return one message for each channel of the project's notification `notification_name`.

    A message whose address cannot be resolved carries the error, so that the outbox shows it.
    """
    project = execution.project
    notification = project.notifications[notification_name]
    values = dict(zip(PLACEHOLDERS, (project.name, content.job, content.status), strict=True))
    subject = re.sub("|".join(values), lambda match: values[match[0]], notification.subject)
    text = content.format_body(notification.page)
    messages = []
    for channel_name in dict.fromkeys(notification.via):
        stored_content: dict[str, Any] = {
            "subject": subject,
            "text": text,
            "status": content.status,
            "details": content.describe_details(project.name),
            "address": {},
        }
        group_key = None
        try:
            channel = await load_channel(plugins, channel_name)
            if channel.groups_repeats:
                group_key = _get_group_key(content, notification_name, channel_name)
            stored_content["address"] = await channel.resolve_address(notification, execution)
        except Exception as error:
            stored_content["problem"] = execution.mask(str(error))
        key = (
            f"{content.run_id} {content.attempt} {content.status} "
            f"{notification_name} {channel_name}"
        )
        if content.occurrence:
            key += f" {content.occurrence}"
        message = OutboxMessage(
            key=key,
            run=content.run_id,
            identity=content.identity,
            notification=notification_name,
            channel=channel_name,
            subject=subject,
            content=stored_content,
            group_key=group_key,
        )
        messages.append(message)
    return messages


def _get_group_key(
    content: NotificationContent, notification_name: str, channel_name: str
) -> str | None:
    """Return the key that repeated messages about one cause share, or None if there is no cause."""
    prefix = f"{content.identity} {notification_name} {channel_name}"
    if content.status != "Fail":
        return None
    if content.occurrence:
        return f"{prefix} blocked by {content.run_id}"
    if content.error:
        return f"{prefix} {content.error.path}"
    return None
