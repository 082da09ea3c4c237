"""Records failures that a run cannot report itself: it did not start, or its process died."""

from packtrain.contracts import Context, TaskType
from packtrain.errors import DuplicateFiringError, OverlapError, RefusedError, TaskError
from packtrain.events import Failure, RunFinished
from packtrain.model import Package, Project, Task
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.request import Request
from packtrain.runtime.result import Result
from packtrain.runtime.services.notifications import make_parameters_optional, open_run_notifier
from packtrain.state.journal.queries import RunSummary


class _Rejection(TaskType):
    reason: str

    async def run(self, ctx: Context) -> None:
        raise TaskError(self.reason)


async def record_rejected_start(
    launcher: RunLauncher, project: Project, job_name: str, reason: str, request: Request
) -> Result:
    """Run a placeholder for `job_name` that fails with `reason`, and return its result.

    A scheduled start that was rejected thus appears in the history and sends notifications.
    """
    job = project.jobs[job_name].copy_with(
        parameters={}, only=(), skip=(), on_failure="fail_package"
    )
    package = Package(job.package, tasks={"start": Task(_Rejection(reason=reason))})
    placeholder = make_parameters_optional(project).copy_with(
        jobs={job_name: job}, packages=(package,), subscribers={}, subscriptions={}
    )
    try:
        run = await launcher.start(placeholder, job_name, request, is_rejection=True)
    except OverlapError, DuplicateFiringError:
        raise
    except RefusedError:  # the project's parameters cannot be bound
        placeholder = placeholder.copy_with(parameters={})
        run = await launcher.start(placeholder, job_name, request, is_rejection=True)
    return await run.wait()


async def finalize_orphaned_run(
    launcher: RunLauncher, project: Project | None, run: RunSummary, error_message: str
) -> None:
    """Record `run`, whose process died, as interrupted with `error_message`, unless it has ended.

    A run that was being cancelled is recorded as cancelled.
    Also queue its final notifications, if `project` is available and still has its job.
    """
    repository = launcher.require_repository()
    if run.is_in_progress:
        return  # a waiting run needs no process
    async with repository.try_lock_run(run.id) as is_locked:
        if not is_locked or await repository.history.find(run.id) != run:
            return  # another process is resuming it, or has resumed or finalized it
        error = run.error
        if run.finished is None:
            error = await _record_interruption(launcher, run, error_message)
        if project and run.job and run.job in project.jobs and project.jobs[run.job].notify:
            async with open_run_notifier(launcher, project, run) as notifier:
                await notifier.notify_finished(run.id, run.attempt, run.status, error)
        await repository.outbox.mark_notified(run.id)


async def _record_interruption(
    launcher: RunLauncher, run: RunSummary, error_message: str
) -> Failure | None:
    assert launcher.journal
    if run.status == "cancelled":
        await launcher.journal.handle(
            RunFinished(run=run.id, path=run.package, status="cancelled", duration=0)
        )
        return None
    task_path = await launcher.require_repository().history.find_last_unfinished_task(run.id)
    error = Failure(path=task_path or run.package, type="Interrupted", message=error_message)
    await launcher.journal.handle(
        RunFinished(run=run.id, path=run.package, status="interrupted", duration=0, error=error)
    )
    return error
