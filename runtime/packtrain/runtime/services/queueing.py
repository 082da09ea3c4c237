"""Adding starts and resumes to the run queue, from which a scheduler executes them."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from datetime import datetime
from typing import Any

from packtrain.engine import Execution
from packtrain.errors import OverlapError, RefusedError
from packtrain.events import RunQueued, to_json_value
from packtrain.model import Project, Secret
from packtrain.model.values.serialization import encode_value
from packtrain.runtime.launch.admission import Admission, ensure_job_is_idle
from packtrain.runtime.launch.idempotency import claim_idempotency_key
from packtrain.runtime.launch.queued_request import find_unstarted_request
from packtrain.runtime.launch.resume_planner import ResumeRequest, ensure_resumable
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.launch.run_locks import RunLocks
from packtrain.runtime.request import Request, create_run_options, resolve_scheduled_time
from packtrain.runtime.target_selection import (
    CATALOG_PREFIX,
    RunTarget,
    Target,
    format_job_identity,
    get_job,
    select_run_target,
)
from packtrain.state.interruptions import record_interrupted_attempt
from packtrain.state.journal.queries import History, RunSummary
from packtrain.state.repository import StateRepository
from packtrain.state.run_queue import BLOCKS_MANUAL_START


async def enqueue_start(
    launcher: RunLauncher, target: Target, name: str | None, request: Request, *, is_manual: bool
) -> str:
    """Check `request` as a start does, queue `name` of `target`, and return the run's id.

    If `is_manual`, a job is rejected while it has a run in progress or an unfinished run with
    committed writes. A repeated idempotency key raises DuplicateRequestError.
    """
    repository = launcher.require_repository()
    async with AsyncExitStack() as exit_stack:
        loader, threads = exit_stack.enter_context(launcher.open_loader(request))
        run_target = await select_run_target(loader, target, name)
        project = run_target.project
        options = create_run_options(request, project, run_target.job, launcher.resources)
        execution = Execution(project, run_target.package, options, loader, threads)
        exit_stack.push_async_callback(execution.close)
        await execution.bind()

        stored_key = {}
        if request.get("idempotency_key") is not None:
            locks = RunLocks(repository, set(), threads, exit_stack)
            claim = await claim_idempotency_key(repository, locks, run_target.identity, request)
            stored_key = claim.to_stored()
        is_exclusive = is_manual and run_target.job is not None
        if is_exclusive:
            await _admit_manual_start(repository.history, run_target, request)
        queued_request = request | {"scheduled_time": execution.state.scheduled_time}
        queued_request.pop("idempotency_key", None)
        stored = _describe_start(project, run_target.job_name, run_target.identity, queued_request)
        event = RunQueued(
            run=launcher.generate_run_id(),
            path=run_target.package.name,
            project=project.name,
            job=run_target.job_name,
            parameters=to_json_value(execution.parameters),
            request=stored | stored_key,
        )
        if not await repository.queue.add(event, is_exclusive=is_exclusive):
            raise OverlapError("the job is already queued")
    return event.run


async def enqueue_job(
    launcher: RunLauncher, project: Project, job_name: str, key: str, request: Request
) -> str | None:
    """Queue the job `job_name` of `project` in one statement, and return the run's id.

    Return None if the deduplication key `key` has a run. Nothing is loaded or checked, so an
    invalid `request` becomes a failed run.
    """
    job = get_job(project, job_name)
    scheduled_time = resolve_scheduled_time(request.get("scheduled_time"), job)
    request = request | {"scheduled_time": scheduled_time or datetime.now().astimezone()}
    identity = format_job_identity(project.name, job_name)
    stored = _describe_start(project, job_name, identity, request)
    stored["idempotency_key"] = f"{identity}:{key}"
    stored["trigger_data"] = request.get("trigger_data")
    event = RunQueued(
        run=launcher.generate_run_id(),
        path=job.package,
        project=project.name,
        job=job_name,
        parameters={},  # only binding shows which are sensitive
        request=stored,
    )
    is_added = await launcher.require_repository().queue.add(event)
    return event.run if is_added else None


async def enqueue_resume(
    repository: StateRepository, resume: ResumeRequest, request: Request
) -> RunSummary:
    """Queue `resume` with the overrides in `request`, or raise RefusedError. Return the run."""
    history = repository.history
    async with repository.try_lock_run(resume.id) as is_locked:
        if not is_locked:
            raise OverlapError(f"run {resume.id} is being resumed")
        run = await history.find(resume.id)
        identity = await repository.queue.get_identity(run.id)
        await ensure_resumable(history, run.id, identity, resume, force=request.get("force", False))
        if run.attempt:
            parameters = (await history.get_last_start(run.id)).parameters
            stored = {
                "identity": identity,
                "trigger": run.trigger,
                "firing": run.scheduled.timestamp(),
                "options": _protect_options(request),
                "resume": {"done": tuple(resume.done), "redo": tuple(resume.redo)},
            }
        else:
            queued = await find_unstarted_request(history, resume)
            parameters = queued.parameters
            stored = {**queued.request, "idempotency_key": None}  # the run already has its key
        event = RunQueued(
            run=run.id,
            path=run.package,
            project=run.project,
            job=run.job,
            parameters=parameters,
            request=stored,
        )
        if run.status in ("interrupted", "cancelled"):
            await record_interrupted_attempt(
                repository, run.id, run.package, run.attempt, status=run.status
            )
        await repository.queue.add(event)
    return await history.find(run.id)


async def _admit_manual_start(history: History, run_target: RunTarget, request: Request) -> None:
    assert run_target.job
    await ensure_job_is_idle(history, run_target.identity, BLOCKS_MANUAL_START)
    if run_target.package.checkpoint or request.get("fresh"):
        return  # the checkpoint may resume an unfinished run
    admission = Admission(
        history=history,
        job=run_target.job,
        identity=run_target.identity,
        inputs_digest="",
        backfill_time=None,
        is_fresh=False,
        is_rejection=False,
    )
    await admission.admit_new_run()


def _describe_start(
    project: Project, job_name: str | None, identity: str, request: Request
) -> dict[str, Any]:
    """Return the value of `RunQueued.request`. SQL triggers read its keys: keep them."""
    return {
        "target": _locate_project(project),
        "version": project.deployment.version if project.deployment else None,
        "identity": identity,
        "trigger": request.get("trigger", "manual"),
        "notifies": bool(job_name and project.jobs[job_name].notify),
        "firing": request["scheduled_time"].timestamp(),
        "options": _protect_options(request),
    }


def _locate_project(project: Project) -> str | None:
    """Return the target from which another process can load `project`, if there is one."""
    if project.deployment:
        return CATALOG_PREFIX + project.deployment.project
    return str(project.folder) if project.package_folder else None


def _protect_options(request: Request) -> Secret:
    """Return `request` as a secret, or raise RefusedError if it cannot be stored."""
    options = {}
    for key, value in request.items():
        options[key] = dict(value) if isinstance(value, Mapping) else value
        try:
            encode_value(options[key], seal=lambda encoded: encoded)
        except TypeError as error:
            raise RefusedError(f"cannot queue the run: '{key}' contains {error}") from None
    return Secret(options)
