"""The scheduling of one job: which fire times are due, and whether each runs or is skipped."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import anyio

from packtrain.daemon.background_tasks import BackgroundTasks, log_errors, run_with_single_cancel
from packtrain.daemon.scheduling.resumption import Resumer
from packtrain.daemon.scheduling.run_request import RequestExecutor, RunRequest
from packtrain.errors import DuplicateFiringError, OverlapError, UnfinishedRunError
from packtrain.log import get_logger
from packtrain.model import Job, Project
from packtrain.model.fire_times import get_last_fire_times, get_timezone, merge_fire_times, to_utc
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.target_selection import Target, format_job_identity
from packtrain.state.journal.queries import RunSummary
from packtrain.state.schedule_store import Cursor, Skip

MAX_CATCH_UP = 1_000
"""The maximum number of past fire times that run under `catch_up: all`."""
MAX_START_DELAY = timedelta(minutes=1)
"""The delay after which a fire time counts as missed under `catch_up: none`."""

_STILL_RUNNING = "the job was still running"
_RETRY_SECONDS = 1.0


class JobScheduler:
    """Queues the due fire times of the job `job_name` of `project`, and runs them in order.

    Each run is a request for `target`, passed to `request_executor` from a task in `tasks`.
    Fire times up to `now` are ignored.
    """

    def __init__(
        self,
        project: Project,
        job_name: str,
        *,
        target: Target,
        launcher: RunLauncher,
        request_executor: RequestExecutor,
        tasks: BackgroundTasks,
        now: datetime,
    ) -> None:
        self.project_name = project.name
        self.job_name = job_name
        self.identity = format_job_identity(project.name, job_name)
        self.display_name = f"{project.name}/{job_name}"
        self.is_owned = False
        """True if this scheduler, of all those on the state file, fires the job."""
        self.resumer = Resumer(project, job_name, target, launcher, request_executor)
        self._schedule_store = launcher.require_repository().schedules
        self._request_executor = request_executor
        self._tasks = tasks
        self._queue: deque[datetime] = deque()
        self._queue_task: anyio.TaskHandle[None] | None = None
        self._current_fire_time: datetime | None = None
        self._is_stopping = False
        self.move_cursor(now)

    @property
    def job(self) -> Job:
        """The job's current definition."""
        return self.resumer.job

    @property
    def _catches_up_all(self) -> bool:
        return any(schedule.catch_up == "all" for schedule in self._schedules)

    @property
    def _skips_overlaps(self) -> bool:
        return self.job.overlap == "skip" and not self._catches_up_all

    def update_project(self, project: Project, target: Target, now: datetime) -> None:
        """Use the job's definition in `project`, loaded from `target`, for times after `now`."""
        self.resumer.project = project
        self.resumer.target = target
        self.move_cursor(now)

    def take_ownership(self, cursor: Cursor, now: datetime) -> None:
        """Continue from the `cursor` that the job's previous scheduler stored."""
        self.is_owned = True
        self.move_cursor(min(cursor.time, now))
        if cursor.pending and cursor.pending <= self.cursor and self._schedules:
            self._queue.append(cursor.pending.astimezone(get_timezone(self._schedules[0])))

    def release_ownership(self) -> None:
        """Leave the job's fire times to the scheduler that owns it."""
        self.is_owned = False
        self._queue.clear()

    def is_due(self, now: datetime) -> bool:
        """Return True if `advance(now)` has a fire time to process."""
        if self._queue and not self._queue_task:
            return True
        return self.next_fire_time is not None and to_utc(self.next_fire_time) <= now

    def move_cursor(self, cursor: datetime) -> None:
        """Treat the fire times up to `cursor` as processed, and compute `next_fire_time`."""
        self._schedules = [schedule for schedule in self.job.schedules if schedule.enabled]
        self.cursor = cursor
        self.next_fire_time = next(merge_fire_times(self._schedules, cursor), None)

    async def advance(self, now: datetime) -> None:
        """Move the cursor to `now`. Queue each fire time up to it, or record it as skipped."""
        due_times, selected_times = self._find_due_times(now)
        first_fire_time = self.next_fire_time
        self.move_cursor(now)

        missed_times = sorted(due_times.keys() - selected_times)
        if due_times and first_fire_time and to_utc(first_fire_time) not in due_times:
            # More than `MAX_CATCH_UP` were due. A skip records only the two ends of its range.
            if not missed_times:
                missed_times.append(min(due_times) - timedelta(seconds=1))
            missed_times.insert(0, first_fire_time)
        await self._record_skip(missed_times, "it was missed")
        await self._enqueue([due_times[utc_time] for utc_time in sorted(selected_times)])

    def resume_if_interrupted(self, run: RunSummary) -> None:
        """Resume `run` in the background, if the job is idle and its `on_interrupt` allows it."""
        if not self._queue_task and self.resumer.should_resume_interrupted(run):
            self._queue_task = self._tasks.start_soon(self._process_queue, run)

    def stop(self) -> None:
        """Start no more runs. The job's next owner catches up on the queued fire times."""
        self._is_stopping = True
        self.resumer.is_stopping = True

    async def wait_until_idle(self) -> None:
        """Wait until the current run and the queued fire times have been processed."""
        if self._queue_task:
            await self._queue_task.wait()

    def _find_due_times(self, now: datetime) -> tuple[dict[datetime, datetime], set[datetime]]:
        """Return the due fire times by UTC time, and the UTC times that `catch_up` selects."""
        due_times: dict[datetime, datetime] = {}
        selected_times: set[datetime] = set()
        latest_times: list[datetime] = []
        for schedule in self._schedules:
            fire_times = get_last_fire_times(schedule, self.cursor, now, MAX_CATCH_UP)
            if not fire_times:
                continue
            due_times |= {to_utc(fire_time): fire_time for fire_time in fire_times}
            if schedule.catch_up == "all":
                selected_times.update(map(to_utc, fire_times))
            elif schedule.catch_up == "latest" or now - fire_times[-1] <= MAX_START_DELAY:
                latest_times.append(to_utc(fire_times[-1]))
        if latest_times:
            selected_times.add(max(latest_times))
        return due_times, selected_times

    async def _enqueue(self, fire_times: Sequence[datetime]) -> None:
        if self._current_fire_time and self._skips_overlaps:
            await self._record_skip(fire_times, _STILL_RUNNING)
            return
        self._queue.extend(fire_times)
        max_queue_length = MAX_CATCH_UP if self._catches_up_all else 1
        excess_count = len(self._queue) - max_queue_length
        dropped_times = [self._queue.popleft() for _ in range(excess_count)]
        await self._record_skip(dropped_times, _STILL_RUNNING)
        if self._queue and not self._queue_task:
            self._queue_task = self._tasks.start_soon(self._process_queue, None)

    async def _process_queue(self, interrupted_run: RunSummary | None) -> None:
        """Resume `interrupted_run`, if there is one, and then run the queued fire times."""
        try:
            if interrupted_run and not self._is_stopping:
                # A fire time that becomes due meanwhile is queued. After an overlap, the next
                # `Scheduler.recover_runs` retries.
                with log_errors("cannot run job", job=self.display_name), suppress(OverlapError):
                    await run_with_single_cancel(self.resumer.resume_interrupted(interrupted_run))
            while self._queue and not self._is_stopping:
                self._current_fire_time = self._queue.popleft()
                with log_errors("cannot run job", job=self.display_name):
                    await run_with_single_cancel(self._run_with_retries(self._current_fire_time))
        finally:
            self._queue_task = None
            self._current_fire_time = None

    async def _run_with_retries(self, fire_time: datetime) -> None:
        """Call `_run_or_skip` for `fire_time`, again and again while a manual run prevents it."""
        request = RunRequest(
            target=self.resumer.target,
            name=self.job_name,
            options={"scheduled_time": fire_time, "trigger": "schedule"},
        )
        while not self._is_stopping and not await self._has_run(fire_time):
            try:
                await self._run_or_skip(request, fire_time)
                return
            except DuplicateFiringError:
                return
            except OverlapError as error:  # a manual run is in progress
                if self._skips_overlaps and not await self._has_run(fire_time):
                    await self._record_skip([fire_time], str(error))
                    return
            except UnfinishedRunError:
                pass  # a manual run failed after `finish_open_runs` had returned
            await anyio.sleep(_RETRY_SECONDS)

    async def _run_or_skip(self, request: RunRequest, fire_time: datetime) -> None:
        if self.identity in await self._schedule_store.get_paused_jobs():
            await self._record_skip([fire_time], "the job was paused")
            return
        skip_reason = await self.resumer.finish_open_runs(fire_time)
        if self._is_stopping:
            return  # the job's next owner catches up on `fire_time`
        if skip_reason:
            await self._record_skip([fire_time], skip_reason)
        else:
            await self._request_executor(request)

    async def _has_run(self, fire_time: datetime) -> bool:
        return await self._schedule_store.has_run(self.identity, fire_time)

    async def _record_skip(self, fire_times: Sequence[datetime], reason: str) -> None:
        """Store and log one skip that covers `fire_times`, which are sorted and may be empty."""
        if not fire_times:
            return
        current_fire_time = self._current_fire_time
        if current_fire_time and to_utc(current_fire_time) < to_utc(fire_times[0]):
            # The skip moves the stored cursor past a fire time whose run may not have started.
            await self._schedule_store.mark_pending(self.identity, current_fire_time)
        elif current_fire_time == fire_times[0]:
            self._current_fire_time = None
        skip = Skip(
            project=self.project_name,
            job=self.job_name,
            first=fire_times[0],
            last=fire_times[-1],
            reason=reason,
        )
        await self._schedule_store.record_skip(self.identity, skip)
        get_logger().warning(
            "skipped fire time", job=self.display_name, fire_time=str(skip.last), reason=reason
        )
