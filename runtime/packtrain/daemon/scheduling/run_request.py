"""A request to start or resume a run, and its execution in the current process."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from packtrain.errors import (
    DuplicateFiringError,
    OverlapError,
    PacktrainError,
    StateError,
    UnfinishedRunError,
)
from packtrain.runtime import Result, Runtime
from packtrain.runtime.launch.resume_planner import ResumeRequest
from packtrain.runtime.request import Request
from packtrain.runtime.runs.live_run import LiveRun
from packtrain.runtime.services.operations import Operations
from packtrain.runtime.target_selection import Target

type RunIdCallback = Callable[[str], object]

type RequestExecutor = Callable[[RunRequest], Awaitable[str]]
"""Executes a request and returns the run's final status. A rejected start raises."""


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """Starts the job or package `name` of `target`, or resumes the run that `resume` specifies."""

    target: Target | None = None
    name: str | None = None
    options: Request = field(default_factory=lambda: Request())
    """The keyword arguments of `Runtime.run`."""
    resume: ResumeRequest | None = None
    queued_run_id: str | None = None
    """The run in the queue that this request starts."""

    @property
    def is_scheduled(self) -> bool:
        """True if a schedule triggered the request, and its fire time has no run yet."""
        return self.options.get("trigger") == "schedule" and not self.queued_run_id


def _ignore_run_id(run_id: str) -> None:
    """The default `RunIdCallback`."""


async def execute_request(
    runtime: Runtime,
    request: RunRequest,
    *,
    on_launch: RunIdCallback = _ignore_run_id,
    on_start: RunIdCallback = _ignore_run_id,
) -> Result:
    """Execute `request` in `runtime`, and return the result of the run.

    `on_launch` is called once the run has an id, and `on_start` once its start is in the journal.
    A scheduled run that cannot start is recorded as a failed run, except after the errors that
    the scheduler handles itself.
    """
    try:
        run = await _launch_run(runtime, request)
    except DuplicateFiringError, OverlapError, StateError, UnfinishedRunError:
        raise
    except PacktrainError as error:
        if not request.is_scheduled:
            raise
        result = await record_rejected_start(runtime, request, str(error))
        on_start(result.id)
        return result
    try:
        on_launch(run.id)
        await run.wait_until_recorded()
        on_start(run.id)
        return await run.wait()
    finally:
        await run.shut_down(is_scheduled=True)


async def _launch_run(runtime: Runtime, request: RunRequest) -> LiveRun:
    launcher = runtime.launcher
    options = request.options | {"suspend_when_waiting": True}
    if request.resume:
        return await launcher.resume(request.resume, request.target, options, buffer_events=False)
    assert request.target
    return await launcher.start(
        request.target, request.name, options, queued_run_id=request.queued_run_id
    )


async def record_rejected_start(runtime: Runtime, request: RunRequest, reason: str) -> Result:
    """Record a failed run for `request`, with `reason` as its error message."""
    assert request.target
    operations = Operations(runtime.launcher)
    project = await operations.load_project(request.target)
    return await operations.record_rejected_start(
        project, str(request.name), reason, request.options
    )
