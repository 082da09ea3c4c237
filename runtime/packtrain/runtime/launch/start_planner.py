"""Decides whether an execution is a new run or a further attempt of an earlier one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packtrain.engine import Execution
from packtrain.engine.ledger.record import get_static_path
from packtrain.errors import OverlapError, RefusedError
from packtrain.event_bus import Listener
from packtrain.events import Event, Failure, RunFinished, to_json_value
from packtrain.model import Package, Project, Secret
from packtrain.runtime.launch.resume_planner import ResumePlanner, ResumeRequest, ensure_resumable
from packtrain.runtime.launch.run_locks import RunLocks, compute_digest
from packtrain.runtime.launch.run_metadata import RunMetadata
from packtrain.runtime.request import Request, resolve_path_mappings
from packtrain.runtime.target_selection import CATALOG_PREFIX, RunTarget, Target
from packtrain.state.repository import StateRepository
lazy from packtrain.runtime.launch.admission import (
    Admission,
    ensure_fire_time_is_new,
    ensure_job_is_idle,
)
lazy from packtrain.runtime.launch.checkpoint_resolver import CheckpointResolver
lazy from packtrain.runtime.launch.idempotency import claim_idempotency_key

_REPEATED_REQUEST_KEYS = (
    "translate_sql",
    "max_threads",
    "order",
    "warn_as_error",
    "trigger_data",
    "traceparent",
)
_TRIGGERS_WITHOUT_DATA = ("api", "application", "schedule")


@dataclass(kw_only=True)
class StartPlan:
    """What the launcher needs, besides the execution, to begin attempt number `attempt`."""

    attempt: int = 1
    inputs_digest: str
    unstored_events: list[Event] = field(default_factory=list)
    """Events that the journal must store before `run_started`."""
    warnings: list[str] = field(default_factory=list)
    checkpoint_file: Path | None = None
    checkpoint_writer: Listener | None = None
    superseded_ids: list[str] = field(default_factory=list)
    fire_timestamp: float | None = None
    """The fire time that this start consumes, even if a checkpoint resumes an earlier run."""
    stored_key: dict[str, str] | None = None


class StartPlanner:
    """Acquires the `locks` of `execution`, and restores its id and ledger if it resumes a run.

    The run to resume is named by an explicit request, by the package's checkpoint, or by an
    unfinished backfill of the same fire time, in that order of precedence.
    """

    def __init__(
        self,
        execution: Execution,
        run_target: RunTarget,
        request: Request,
        repository: StateRepository | None,
        locks: RunLocks,
    ) -> None:
        self._execution = execution
        self._run_target = run_target
        self._identity = run_target.identity
        self._request = request
        self._repository = repository
        self._locks = locks
        self._resume_planner = ResumePlanner(
            execution, self._identity, repository, locks, force=request.get("force", False)
        )
        # `to_json_value` masks secrets, so a corrected password does not change the digest.
        inputs = [execution.state.options.env, to_json_value(execution.parameters)]
        self._plan = StartPlan(inputs_digest=compute_digest(inputs))

    async def prepare(
        self, resume: ResumeRequest | None, *, is_rejection: bool, queued_run_id: str | None
    ) -> StartPlan:
        """Return the plan, or raise RefusedError if the run must not start.

        With `is_rejection` the run only records a failure to start, so no earlier run blocks it.
        With `queued_run_id` the execution becomes that run. It must be in the queue or, with
        `resume`, have ended without starting.
        """
        plan = self._plan
        run_state = self._execution.state
        if self._request.get("idempotency_key") is not None:
            await self._claim_idempotency_key(resume)
        if queued_run_id:
            await self._claim_queued_run(queued_run_id, resume)
            resume = None  # there is no earlier attempt
        job_lock = None
        if run_state.options.job:
            job_lock = await self._locks.lock_job(self._identity)
        if resume:
            await self._resume_planner.load_from_journal(resume.id, resume)
        elif job_lock and self._request.get("trigger") == "schedule" and not queued_run_id:
            assert self._repository
            await ensure_fire_time_is_new(
                self._repository, self._identity, run_state.scheduled_time
            )
            plan.fire_timestamp = run_state.scheduled_time.timestamp()
        checkpoint_resolver = await self._resolve_checkpoint(
            is_explicit_resume=bool(resume), is_queued=bool(queued_run_id)
        )
        if job_lock:
            assert self._repository
            await ensure_job_is_idle(
                self._repository.history,
                self._identity,
                "status = 'waiting' AND id != ?",
                run_state.id,
            )
            if not self._resume_planner.previous_events:
                await self._admit_job_run(is_rejection)
            job_lock.write_holder(run_state.id)
        if self._resume_planner.previous_events:
            await self._resume_planner.restore_execution(resume, plan.checkpoint_file)
            plan.attempt = self._resume_planner.attempt
            plan.unstored_events = self._resume_planner.unstored_events
            if queued_run_id:
                plan.unstored_events.append(self._create_replacement_event(queued_run_id))
        if checkpoint_resolver:
            plan.checkpoint_writer = checkpoint_resolver.create_writer()
        if self._repository and run_state.order in ("execution_time", "critical_path"):
            durations = await self._repository.history.get_task_durations(self._identity)
            run_state.task_durations = _average_by_static_path(durations)
        return plan

    def create_metadata(self, target: Target, owner: str) -> RunMetadata:
        """Return the metadata of the prepared attempt, which `owner` runs for `target`."""
        execution = self._execution
        run_state = execution.state
        plan = self._plan
        job = self._run_target.job
        deployment = execution.project.deployment
        source, name = _locate_definition(target, self._run_target)
        format_options = self._request.get("format_options")
        metadata = RunMetadata(
            target=source,
            name=name,
            version=deployment.version if deployment else None,
            identity=self._identity,
            inputs_digest=plan.inputs_digest,
            trigger=self._request.get("trigger", "manual"),
            owner=owner,
            has_notifications=bool(job and job.notify),
            start_time=run_state.start_time,
            scheduled_time=run_state.scheduled_time,
            env=run_state.options.env,
            options=self._get_repeated_options(),
            format_options=Secret(format_options) if format_options else None,
            parameters=execution.parameters,
            replayed_parameters=execution.parameters_to_replay,
            connection_overrides={
                connection_name: Secret(connection.settings)
                for connection_name, connection in run_state.options.connections.items()
            },
            replaced_tasks=list(run_state.options.replace),
            checkpoint_file=_format_project_path(plan.checkpoint_file, execution.project),
            superseded_ids=plan.superseded_ids,
            fire_timestamp=plan.fire_timestamp,
            stored_key=plan.stored_key,
        )
        if plan.checkpoint_writer:
            metadata.saved_checkpoint_file = str(plan.checkpoint_file)
        return metadata

    async def _claim_idempotency_key(self, resume: ResumeRequest | None) -> None:
        if resume:
            raise RefusedError("idempotency_key applies to a start, not to a resume")
        claim = await claim_idempotency_key(
            self._repository, self._locks, self._identity, self._request
        )
        self._plan.stored_key = claim.to_stored()

    async def _claim_queued_run(self, run_id: str, resume: ResumeRequest | None) -> None:
        assert self._repository
        lock_file = self._repository.get_run_lock_file(run_id)
        await self._locks.lock_file(lock_file, f"run {run_id} is being started", OverlapError)
        history = self._repository.history
        identity = await self._repository.queue.get_identity(run_id)
        if resume:
            if (await history.find(run_id)).attempt:
                raise OverlapError(f"run {run_id} has been started by another process")
            force = self._request.get("force", False)
            await ensure_resumable(history, run_id, identity, resume, force=force)
        elif not await self._repository.queue.contains_run(run_id):
            raise OverlapError(f"run {run_id} is no longer queued")
        if identity != self._identity:  # a package has the name of a job that was removed
            raise RefusedError(f"run {run_id} is a run of {identity}, not of {self._identity}")
        self._execution.state.id = run_id

    def _create_replacement_event(self, queued_run_id: str) -> RunFinished:
        """Return the end of `queued_run_id`, whose request resumes an earlier run instead."""
        path = self._run_target.package.name
        message = f"the package's checkpoint resumed run {self._execution.state.id} instead"
        error = Failure(path=path, type="Replaced", message=message)
        return RunFinished(
            run=queued_run_id, path=path, status="abandoned", duration=0, error=error
        )

    def _get_repeated_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {key: self._request.get(key) for key in _REPEATED_REQUEST_KEYS}
        options["map_paths"] = resolve_path_mappings(self._request)
        if not self._execution.project.deployment:  # a deployed version has its own environment
            options["env"] = self._execution.state.options.env
        return {key: value for key, value in options.items() if value}

    async def _resolve_checkpoint(
        self, *, is_explicit_resume: bool, is_queued: bool
    ) -> CheckpointResolver | None:
        checkpoint = self._execution.package.checkpoint
        if not checkpoint:
            return None
        resolver = CheckpointResolver(
            checkpoint=checkpoint,
            execution=self._execution,
            identity=self._identity,
            inputs_digest=self._plan.inputs_digest,
            repository=self._repository,
            locks=self._locks,
            planner=self._resume_planner,
        )
        # A trigger's occurrence needs a run of its own, which a checkpoint must not replace.
        is_triggered = is_queued and self._request.get("trigger") not in _TRIGGERS_WITHOUT_DATA
        is_fresh = self._request.get("fresh", False) or is_triggered
        await resolver.resolve(is_explicit_resume=is_explicit_resume, is_fresh=is_fresh)
        self._plan.checkpoint_file = resolver.file
        self._plan.warnings += resolver.warnings
        return resolver

    async def _admit_job_run(self, is_rejection: bool) -> None:
        run_state = self._execution.state
        assert self._repository
        assert run_state.options.job
        is_backfill = self._request.get("trigger") == "backfill"
        admission = Admission(
            history=self._repository.history,
            job=run_state.options.job,
            identity=self._identity,
            inputs_digest=self._plan.inputs_digest,
            backfill_time=run_state.scheduled_time if is_backfill else None,
            is_fresh=self._request.get("fresh", False),
            is_rejection=is_rejection,
        )
        if run := await admission.find_run_to_resume():
            resume = ResumeRequest(id=run.id, is_automatic=True)
            await self._resume_planner.load_from_journal(run.id, resume)
        else:
            self._plan.superseded_ids = await admission.admit_new_run()


def _locate_definition(target: Target, run_target: RunTarget) -> tuple[str | None, str | None]:
    """Return the target and the name with which another process can load `run_target`."""
    project = run_target.project
    name_in_project = run_target.job_name or f"packages/{run_target.package.name}"
    if project.deployment:
        return CATALOG_PREFIX + project.deployment.project, name_in_project
    if isinstance(target, Package):
        return None, run_target.job_name
    if isinstance(target, Project):
        source = str(project.folder) if target.package_folder else None
        return source, name_in_project
    path = Path(target).expanduser().resolve()
    if path.is_dir():
        return str(path), name_in_project
    return str(path), run_target.job_name


def _format_project_path(file: Path | None, project: Project) -> str | None:
    """Return `file`, relative to `project` if it is inside it, since a project may be moved."""
    if file is None:
        return None
    if file.is_relative_to(project.folder):
        return str(file.relative_to(project.folder))
    return str(file)


def _average_by_static_path(durations: list[tuple[str, float]]) -> dict[str, float]:
    samples_by_path: dict[str, list[float]] = {}
    for path, seconds in durations:
        if not path.endswith("]"):  # a loop pass has the same static path as its loop
            samples_by_path.setdefault(get_static_path(path), []).append(seconds)
    return {path: sum(samples) / len(samples) for path, samples in samples_by_path.items()}
