"""Resuming a job's unfinished runs, as its `on_interrupt` and `after_failure` specify."""

from datetime import datetime

from packtrain.daemon.scheduling.run_request import RequestExecutor, RunRequest
from packtrain.errors import OverlapError, PacktrainError
from packtrain.log import get_logger
from packtrain.model import Job, Project
from packtrain.runtime.launch.admission import ensure_job_is_idle, has_committed_writes
from packtrain.runtime.launch.resume_planner import ResumeRequest
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.services.operations import Operations
from packtrain.runtime.target_selection import Target, format_job_identity
from packtrain.state.interruptions import PROCESS_DIED
from packtrain.state.journal.queries import RunSummary

_IS_STARTED_OR_SCHEDULED = "attempt > 0 OR trigger = 'schedule'"


class Resumer:
    """Resumes the runs of the job `job_name` of `project`, which was loaded from `target`.

    `request_executor` executes each resume. The methods raise `OverlapError` if the job is running.
    """

    def __init__(
        self,
        project: Project,
        job_name: str,
        target: Target,
        launcher: RunLauncher,
        request_executor: RequestExecutor,
    ) -> None:
        self.project = project
        self.target = target
        self.is_stopping = False
        self._job_name = job_name
        self._identity = format_job_identity(project.name, job_name)
        self._history = launcher.require_repository().history
        self._operations = Operations(launcher)
        self._request_executor = request_executor
        self._rejected_attempts: set[tuple[str, int]] = set()
        """The run id and attempt of each interruption whose resume was rejected."""

    @property
    def job(self) -> Job:
        """The job's current definition."""
        return self.project.jobs[self._job_name]

    def should_resume_interrupted(self, run: RunSummary) -> bool:
        """Return True if `run` was interrupted and `on_interrupt` allows another resume."""
        if self.is_stopping or (run.id, run.attempt) in self._rejected_attempts:
            return False
        return self.job.should_auto_resume(run.status, run.logical_attempt)

    async def resume_interrupted(self, run: RunSummary) -> None:
        """Resume `run`. If the resume is rejected, notify once and do not retry this attempt."""
        error_message = await self._resume(run)
        # An attempt that started has sent its own notification.
        if error_message and (await self._history.find(run.id)).attempt == run.attempt:
            self._rejected_attempts.add((run.id, run.attempt))
            get_logger().error("cannot resume run", run=run.id, error=error_message)
            await self._notify_blocked(run, None, error_message)

    async def finish_open_runs(self, fire_time: datetime | None) -> str | None:
        """Resume the runs that must finish before a new run. Return any reason not to start it.

        `fire_time` is None for a queued run.
        """
        if fire_time:
            await ensure_job_is_idle(self._history, self._identity, _IS_STARTED_OR_SCHEDULED)
        for run in await self._history.list_open_runs(self._identity):
            if self.should_resume_interrupted(run):
                await self.resume_interrupted(run)
        for run in await self._history.list_open_runs(self._identity):
            if run.status in ("queued", "waiting"):
                raise OverlapError(f"the job is already running; run {run.id} is {run.status}")
            if run.is_in_progress or self.is_stopping:
                continue
            if self.job.after_failure == "hold":
                return (
                    f"the job is on hold after run {run.id}: resume or abandon that, "
                    "or start the job by hand"
                )
            if not await self._must_finish(run):
                continue
            error_message = await self._resume(run)
            if error_message:
                reason = f"run {run.id} must finish first, but {error_message}"
                await self._notify_blocked(run, fire_time, reason)
                return reason
        return None

    async def _must_finish(self, run: RunSummary) -> bool:
        if self.job.after_failure == "resume_if_committed":
            return await has_committed_writes(self._history, run.id)
        return self.job.after_failure == "resume"

    async def _resume(self, run: RunSummary) -> str | None:
        """Resume `run`. Return None if it is no longer open, and otherwise the reason why it is."""
        if run.finished is None:
            await self._operations.finalize_orphaned_run(self.project, run, PROCESS_DIED)
        request = RunRequest(target=self.target, resume=ResumeRequest(id=run.id, is_automatic=True))
        try:
            status = await self._request_executor(request)
        except OverlapError:
            raise
        except PacktrainError as error:
            error_message = f"its resume was rejected: {error}"
        else:
            if status == "waiting":
                raise OverlapError(f"the job is already running; run {run.id} is waiting")
            error_message = f"its resume ended as {status}"
        open_runs = await self._history.list_open_runs(self._identity)
        is_open = any(open_run.id == run.id for open_run in open_runs)
        return error_message if is_open else None

    async def _notify_blocked(
        self, run: RunSummary, fire_time: datetime | None, reason: str
    ) -> None:
        if not self.job.notify or self.is_stopping:
            return
        try:
            async with self._operations.open_notifier(self.project, run) as notifier:
                await notifier.notify_blocked(run.id, run.attempt, fire_time, reason)
        except PacktrainError as error:
            get_logger().error("cannot send notification", run=run.id, error=str(error))
