"""Detecting and reporting the runs of jobs that take too long."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from datetime import datetime, timedelta
from itertools import islice
from statistics import median
from typing import NamedTuple

import anyio

from packtrain.concurrency import run_in_thread
from packtrain.errors import StateError
from packtrain.events import RunStarted
from packtrain.log import get_logger
from packtrain.model import Job, Project
from packtrain.model.fire_times import get_next_occurrence, get_timezone, merge_fire_times, to_utc
from packtrain.runtime import Runtime
from packtrain.runtime.services.operations import Operations
from packtrain.state.journal.queries import IN_PROGRESS_STATUSES, History, RunSummary
from packtrain.state.repository import StateRepository

MIN_BLOCKING_DURATION = timedelta(seconds=10)
DURATION_FACTOR = 2
DURATION_MARGIN = timedelta(minutes=5)
MIN_DURATION_COUNT = 3

_POLL_SECONDS = 1.0
# Of the runs in the queue only a firing has a deadline. A trigger may queue any number of runs.
_CAN_BECOME_LATE = f"""job IS NOT NULL AND status IN {IN_PROGRESS_STATUSES}
    AND (queue_position IS NULL OR (attempt = 0 AND trigger = 'schedule'))
    AND late_attempt < max(attempt - suspension_count, 1)"""


class Deadline(NamedTuple):
    """The `time` after which a run is late, and the `reason` for its notification."""

    time: datetime
    reason: str


class LatenessMonitor:
    """Sends `Late` once for each logical attempt of a job's run that passes a deadline.

    It checks the runs of `projects` in `repository` against the time that `get_time` returns. It
    has a dedicated thread, event loop and runtime, because a task that blocks the event loop of an
    embedded scheduler also blocks the scheduler.
    """

    def __init__(
        self,
        repository: StateRepository,
        projects: Mapping[str, Project],
        get_time: Callable[[], datetime],
    ) -> None:
        self._state_file = repository.database.file
        # Only a runtime with a retention delivers notifications. This one never prunes.
        self._keep_history = timedelta.max if repository.is_maintenance_enabled else None
        self._projects = projects
        self._get_time = get_time
        self._stop_request: Future[None] = Future()
        """Cancelled to stop the monitor. Unlike an anyio event, it is thread-safe."""
        self._deadlines: dict[tuple[str, int], Deadline | None] = {}
        """By run id and attempt. None if the attempt has no deadline."""

    async def run(self) -> None:
        """Monitor until cancelled."""
        await run_in_thread(
            lambda: asyncio.run(self._poll_until_stopped()), interrupt=self._stop_request.cancel
        )

    async def _poll_until_stopped(self) -> None:
        stopped = anyio.Event()
        asyncio.wrap_future(self._stop_request).add_done_callback(lambda _: stopped.set())
        while await _wait_for_next_poll(stopped):
            try:
                async with Runtime(
                    state=self._state_file, keep_history=self._keep_history
                ) as runtime:
                    while not stopped.is_set():
                        await self._check_runs(runtime)
                        await _wait_for_next_poll(stopped)
            except StateError as error:
                get_logger().error("cannot check for late runs", error=str(error))

    async def _check_runs(self, runtime: Runtime) -> None:
        history = runtime.launcher.require_repository().history
        runs = await history.list_runs(-1, _CAN_BECOME_LATE)
        attempts = {(run.id, run.attempt): run for run in runs if run.is_in_progress}
        for key in self._deadlines.keys() - attempts.keys():
            del self._deadlines[key]
        for key, run in attempts.items():
            try:
                await self._check_run(runtime, run)
            except StateError:
                raise
            except Exception as error:  # the other runs must still be checked
                self._deadlines[key] = None
                get_logger().error("cannot check for lateness", run=run.id, error=repr(error))

    async def _check_run(self, runtime: Runtime, run: RunSummary) -> None:
        project = self._projects.get(run.project)
        if project is None or run.job is None or run.job not in project.jobs:
            return
        key = (run.id, run.attempt)
        if key not in self._deadlines:
            history = runtime.launcher.require_repository().history
            self._deadlines[key] = await _load_deadline(history, project.jobs[run.job], run)
        deadline = self._deadlines[key]
        if deadline and deadline.time <= self._get_time():
            await _report_late_run(runtime, project, run, deadline.reason)


async def _wait_for_next_poll(stopped: anyio.Event) -> bool:
    """Sleep for `_POLL_SECONDS`. Return False, without further delay, once `stopped` is set."""
    with anyio.move_on_after(_POLL_SECONDS):
        await stopped.wait()
    return not stopped.is_set()


async def _load_deadline(history: History, job: Job, run: RunSummary) -> Deadline | None:
    deadlines = []
    scheduled_time = run.scheduled.astimezone(get_timezone(next(iter(job.schedules), None)))
    if run.attempt:
        started = await history.get_last_start(run.id)
        scheduled_time = started.request["scheduled"]
        durations = await history.get_recent_durations(started.request["identity"])
        deadlines.append(compute_deadline(job, started, durations))
    if job.finish_by and run.logical_attempt == 1 and run.trigger != "backfill":
        reason = f"should have finished by {job.finish_by:%H:%M}"
        deadlines.append(Deadline(get_next_occurrence(job.finish_by, scheduled_time), reason))
    return min(filter(None, deadlines), default=None)


def compute_deadline(job: Job, started: RunStarted, durations: Sequence[float]) -> Deadline | None:
    """Return when the attempt of `job` that began with `started` blocks a firing or is slow.

    `durations` are those of the job's recent successful runs, in seconds.
    """
    return min(_generate_deadlines(job, started, durations), default=None)


def _generate_deadlines(
    job: Job, started: RunStarted, durations: Sequence[float]
) -> Iterator[Deadline]:
    schedules = [schedule for schedule in job.schedules if schedule.enabled]
    fire_times = list(islice(merge_fire_times(schedules, started.time), 2))
    if len(fire_times) == 2:
        interval = to_utc(fire_times[1]) - to_utc(fire_times[0])
        usually_overlaps = bool(durations) and median(durations) > interval.total_seconds()
        if not usually_overlaps or len(durations) < MIN_DURATION_COUNT:
            yield Deadline(
                max(to_utc(fire_times[0]), started.time + MIN_BLOCKING_DURATION),
                f"blocks its firing of {fire_times[0]:%Y-%m-%d %H:%M:%S %Z}",
            )
    if len(durations) >= MIN_DURATION_COUNT:
        longest = timedelta(seconds=round(max(durations)))
        yield Deadline(
            started.time + DURATION_FACTOR * longest + DURATION_MARGIN,
            f"far exceeds its recent durations, of which the longest was {longest}",
        )


async def _report_late_run(
    runtime: Runtime, project: Project, run: RunSummary, reason: str
) -> None:
    # Queued before it is marked, so that a crash cannot lose it. The outbox drops a duplicate.
    if project.jobs[str(run.job)].notify:
        async with Operations(runtime.launcher).open_notifier(project, run) as notifier:
            await notifier.notify_late(run.id, run.logical_attempt, run.status, reason)
    if await runtime.launcher.require_repository().history.mark_late(run):
        job_name = f"{run.project}/{run.job}"
        get_logger().warning("run is late", job=job_name, run=run.id, reason=reason)
