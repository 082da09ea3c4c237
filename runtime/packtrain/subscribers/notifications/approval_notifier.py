"""The subscriber that sends the notification which an approval request names."""

from collections.abc import Sequence

from packtrain.errors import PacktrainError, RefusedError, format_unknown_name
from packtrain.events import ApprovalRequested, Event, RunStarted
from packtrain.log import get_logger
from packtrain.subscribers.notifications.messages import NotificationContent
from packtrain.subscribers.notifications.sender import NotificationSender


class ApprovalNotifier:
    """Notifies each `ApprovalRequested` of a run of the job or package `name`, with `sender`.

    With a state file it is durable, so that a run is not suspended before the message is in the
    outbox. It logs its errors, and never fails the run.
    """

    when_full = "wait"
    deadline = 600.0

    def __init__(self, sender: NotificationSender, name: str, identity: str) -> None:
        self.durable = sender.repository is not None
        self._sender = sender
        self._name = name
        self._identity = identity
        self._attempt = 1

    async def handle(self, event: Event) -> None:
        await self.handle_batch([event])

    async def handle_batch(self, events: Sequence[Event]) -> None:
        for event in events:
            try:
                if type(event) is RunStarted:
                    self._attempt = event.attempt
                    await self._notify_open_requests(event)
                elif type(event) is ApprovalRequested:
                    await self._notify_request(event, self._attempt)
            except PacktrainError as error:
                get_logger().error("cannot send notification", run=event.run, error=str(error))

    async def _notify_open_requests(self, started: RunStarted) -> None:
        """Cover a crash just after a request was stored. The outbox ignores a repeated message."""
        repository = self._sender.repository
        open_paths = set(self._sender.execution.state.ledger.waits.open_waits)
        if started.attempt == 1 or not (repository and open_paths):
            return
        attempt = 1
        latest_requests = {}
        async for event in repository.history.read_events(started.run, include_logs=False):
            if isinstance(event, RunStarted):
                attempt = event.attempt
            elif isinstance(event, ApprovalRequested) and event.path in open_paths:
                latest_requests[event.path] = (event, attempt)
        for request, attempt in latest_requests.values():
            await self._notify_request(request, attempt)

    async def _notify_request(self, request: ApprovalRequested, attempt: int) -> None:
        project = self._sender.execution.project
        if request.notify is None:
            return
        if request.notify not in project.notifications:
            raise RefusedError(
                format_unknown_name("notification", request.notify, project.notifications)
            )
        headline = (
            f"{request.message}\n\n"
            f"The task {request.path} of {project.name} waits for approval.\nRun: {request.run}"
        )
        content = NotificationContent(
            run_id=request.run,
            attempt=attempt,
            identity=self._identity,
            job=self._name,
            status="Approval",
            headline=headline,
            approval_path=request.path,
            occurrence=str(request.sequence),
        )
        await self._sender.send([request.notify], content)
