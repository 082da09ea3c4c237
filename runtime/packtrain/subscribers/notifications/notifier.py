"""The subscriber that queues notifications when a job's run ends or is late."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, time
from typing import Any

from packtrain.engine import Ledger
from packtrain.errors import StateError, UnknownRunError
from packtrain.events import Event, Failure, RunFinished, RunStarted
from packtrain.model.fire_times import get_next_occurrence
from packtrain.state.journal.queries import OCCURRENCE_TRIGGERS, RunSummary
from packtrain.subscribers.notifications.messages import NotificationContent
from packtrain.subscribers.notifications.sender import NotificationSender

_CLOCK_POLL_INTERVAL = 30
_OUTCOMES_BY_STATUS = frozendict(cancelled="was cancelled", interrupted="was interrupted")
_HINTS_BY_AFTER_FAILURE = frozendict(
    hold="The job is on hold: its firings are skipped until a run of it succeeds.",
    resume="The job's next firing resumes this run first.",
    resume_if_committed="If this run has committed writes, the job's next firing resumes it first.",
)


class Notifier:
    """Sends the notifications of the job `job_name`, whose runs have `identity`, with `sender`.

    It is an observer, so its errors never fail the run.
    """

    durable = False
    when_full = "wait"
    deadline = 600.0

    def __init__(self, sender: NotificationSender, job_name: str, identity: str) -> None:
        self._sender = sender
        self._execution = sender.execution
        self._repository = sender.repository
        self._job_name = job_name
        self._job = sender.execution.project.jobs[job_name]
        self._identity = identity
        self._attempt = 1
        self._deadline_task: asyncio.Task[None] | None = None

    async def handle(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._attempt = event.attempt
            finish_by = self._job.finish_by
            if finish_by and event.attempt == 1 and event.request["trigger"] != "backfill":
                self._deadline_task = asyncio.create_task(
                    self._notify_at_deadline(event.run, finish_by)
                )
        elif isinstance(event, RunFinished):
            if self._deadline_task:
                self._deadline_task.cancel()
                await asyncio.wait([self._deadline_task])
            await self.notify_finished(event.run, self._attempt, event.status, event.error)

    async def handle_batch(self, events: Sequence[Event]) -> None:
        for event in events:
            await self.handle(event)

    async def notify_finished(
        self, run_id: str, attempt: int, status: str, error: Failure | None
    ) -> None:
        """Send `Success` or `Fail` for the `attempt` of `run_id` that ended with `status`.

        A `waiting` run has not ended, so nothing is sent for it.
        """
        assert self._job.notify
        if status == "waiting":
            return
        outcome = _OUTCOMES_BY_STATUS.get(status, status)
        if status == "succeeded":
            await self._notify(
                self._job.notify.success, run_id, outcome, attempt=attempt, status="Success"
            )
        else:
            run = await self._find_run(run_id)
            logical_attempt = run.logical_attempt if run else attempt
            is_auto_resumed = (
                self._job.should_auto_resume(status, logical_attempt) and await self._is_active()
            )
            await self._notify(
                self._job.notify.failure,
                run_id,
                outcome,
                attempt=attempt,
                status="Fail",
                error=error,
                task_failures=await self._list_task_failures(run_id),
                needs_manual_resume=not is_auto_resumed,
                hints=self._get_failure_hints(run, is_auto_resumed),
            )
        if self._repository:
            await self._repository.outbox.mark_notified(run_id)

    async def notify_late(self, run_id: str, attempt: int, status: str, reason: str) -> None:
        """Send `Late` for `run_id`, which has `status`. The outbox accepts one per `attempt`."""
        assert self._job.notify
        outcome = f"is still {status}, and {reason}"
        await self._notify(
            self._job.notify.failure, run_id, outcome, attempt=attempt, status="Late"
        )

    async def notify_blocked(
        self, run_id: str, attempt: int, fire_time: datetime | None, reason: str
    ) -> None:
        """Report that the scheduler could not finish `run_id`, and skipped `fire_time` if any."""
        assert self._job.notify
        if fire_time:
            outcome = f"skipped its firing of {fire_time:%Y-%m-%d %H:%M:%S %Z}"
            occurrence = f"blocked {fire_time.timestamp()}"
        else:
            outcome = "could not be resumed"
            occurrence = "blocked resume"
        await self._notify(
            self._job.notify.failure,
            run_id,
            outcome,
            attempt=attempt,
            status="Fail",
            hints=[f"Cause: {self._execution.mask(reason)}"],
            needs_manual_resume=True,
            occurrence=occurrence,
        )

    async def _list_task_failures(self, run_id: str) -> list[Failure]:
        """Return the failure of each task that failed itself, not through a task inside it."""
        ledger = self._execution.state.ledger
        if self._repository and self._execution.state.id != run_id:  # its process has died
            ledger = Ledger()
            with suppress(StateError):  # the notification must still be sent
                async for event in self._repository.history.read_events(run_id, include_logs=False):
                    ledger.apply(event)
        return [
            record.error
            for record in ledger.records.values()
            if record.status == "failed" and record.error and record.error.path == record.path
        ]

    async def _find_run(self, run_id: str) -> RunSummary | None:
        if self._repository is None:
            return None
        try:
            return await self._repository.history.find(run_id)
        except StateError, UnknownRunError:  # the notification must still be sent
            return None

    async def _is_active(self) -> bool:
        """Return True if a scheduler can resume the job: it has a state file and is not paused."""
        if self._repository is None:
            return False
        try:
            return self._identity not in await self._repository.schedules.get_paused_jobs()
        except StateError:  # the notification must still be sent
            return False

    def _get_failure_hints(self, run: RunSummary | None, is_auto_resumed: bool) -> list[str]:
        if is_auto_resumed:
            return ["The scheduler resumes it by itself, as on_interrupt says."]
        hints = []
        if run and run.trigger in OCCURRENCE_TRIGGERS:
            hints.append(f"No later run replaces this one, which a {run.trigger} trigger started.")
        is_started = run is None or run.attempt > 0
        if is_started and self._job.after_failure in _HINTS_BY_AFTER_FAILURE:
            hints.append(_HINTS_BY_AFTER_FAILURE[self._job.after_failure])
        if deployment := self._execution.project.deployment:
            hints.append(
                f"It ran deployed version {deployment.version}; deploy a fix before you resume."
            )
        return hints

    async def _notify_at_deadline(self, run_id: str, finish_by: time) -> None:
        deadline = get_next_occurrence(finish_by, self._execution.state.scheduled_time)
        # Polls the wall clock, which can be adjusted during a sleep.
        while (seconds := (deadline - datetime.now(UTC)).total_seconds()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(seconds, _CLOCK_POLL_INTERVAL))
        await self.notify_late(run_id, 1, "running", f"should have finished by {finish_by:%H:%M}")

    async def _notify(
        self, notification_names: Sequence[str], run_id: str, outcome: str, **content_fields: Any
    ) -> None:
        execution = self._execution
        headline = (
            f"The job {self._job_name} of {execution.project.name} {outcome}.\n"
            f"Run: {run_id}, for {execution.state.scheduled_time:%Y-%m-%d %H:%M:%S %Z}"
        )
        content = NotificationContent(
            run_id=run_id,
            identity=self._identity,
            job=self._job_name,
            headline=headline,
            **content_fields,
        )
        await self._sender.send(notification_names, content)
