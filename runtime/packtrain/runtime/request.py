"""The keyword arguments of a run, and their conversion to the engine's options."""

import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict

from packtrain.engine import RunOptions
from packtrain.errors import RefusedError
from packtrain.model import ConnectionDefinition, Project
from packtrain.model.base.source_location import SourceLocation
from packtrain.model.fire_times import get_timezone
from packtrain.model.job import Job
from packtrain.model.package import SchedulingPolicy


class Request(TypedDict, total=False):
    """The keyword arguments of `Runtime.run`, `start`, `resume` and `validate`."""

    parameters: Mapping[str, Any]
    env: str | None
    """One of the project's environments. `PACKTRAIN_ENV` is the default."""
    connections: Mapping[str, Any]
    """URLs or settings that override the declared connections."""
    map_paths: Mapping[str, str | Path]
    """Local directories, by the path prefix that each one replaces."""
    translate_sql: bool
    """Treat SQL as T-SQL on every connection that can translate it."""
    format_options: Mapping[str, Any]
    """Options for the plugin that reads a package format other than YAML."""
    replace: Mapping[str, Any]
    """Functions or actions to run instead of the tasks with these names or paths.

    For `task/step`, the rows, file, function or `Read` that is a flow's source instead.
    """
    max_threads: int | None
    order: SchedulingPolicy | None
    warn_as_error: bool
    fresh: bool
    """Start a new run despite a checkpoint, or an unfinished run of the job."""
    force: bool
    """Resume although a finished task has changed, or a later run has succeeded."""
    password: str | None
    """Decrypts protected packages. `PACKTRAIN_PASSWORD` is the default."""
    scheduled_time: datetime
    """The value of `System::ScheduledTime`; by default the current time."""
    trigger: str
    """The cause of the run, as shown in the history, such as `manual`, `schedule` or `api`."""
    trigger_data: Mapping[str, Any]
    """The details of the occurrence that triggered the run. A resume repeats them."""
    idempotency_key: str | None
    """A start that repeats this key returns the run of the first, and starts nothing."""
    traceparent: str | None
    """The W3C trace context of the span under which the run is traced, if not the current one."""
    suspend_when_waiting: bool
    """Return with the status `waiting` once all work waits for signals or approvals."""


def create_run_options(
    request: Request,
    project: Project,
    job: Job | None,
    resources: Mapping[str, Any],
    *,
    offline: bool = False,
) -> RunOptions:
    """Return the engine's options for `request`, with defaults from `job` and `project`."""
    if unknown_keys := request.keys() - Request.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{unknown_keys.pop()}'")
    max_threads = request.get("max_threads")
    if max_threads is not None and max_threads < 1:
        raise RefusedError(f"max_threads must be at least 1, not {max_threads}")
    order = request.get("order")
    if job:
        max_threads = max_threads or job.max_threads
        order = order or job.order
    connections = request.get("connections") or {}
    return RunOptions(
        parameters=request.get("parameters") or {},
        env=request.get("env") or get_default_env(project),
        connections={
            name: ConnectionDefinition.from_raw(settings, SourceLocation())
            for name, settings in connections.items()
        },
        map_paths=resolve_path_mappings(request),
        translate_sql=request.get("translate_sql", False),
        replace=request.get("replace") or {},
        resources=resources,
        job=job,
        scheduled_time=resolve_scheduled_time(request.get("scheduled_time"), job),
        max_threads=max_threads,
        order=order,
        warn_as_error=request.get("warn_as_error", False),
        offline=offline,
        trigger_files=(request.get("trigger_data") or {}).get("files", ()),
        suspend_when_waiting=request.get("suspend_when_waiting", False),
    )


def get_default_env(project: Project) -> str | None:
    """Return the environment of a deployed `project`, or else `PACKTRAIN_ENV` if it applies."""
    if project.deployment:
        return project.deployment.env or None
    if project.environments:
        return os.environ.get("PACKTRAIN_ENV") or None
    return None


def resolve_path_mappings(request: Request) -> dict[str, str]:
    """Return `map_paths` of `request`, with absolute directories."""
    mappings = request.get("map_paths") or {}
    return {
        prefix: str(Path(directory).expanduser().absolute())
        for prefix, directory in mappings.items()
    }


def resolve_scheduled_time(scheduled_time: datetime | None, job: Job | None) -> datetime | None:
    """A naive or missing `scheduled_time` gets the time zone of the first schedule of `job`."""
    if scheduled_time and scheduled_time.tzinfo:
        return scheduled_time
    schedule = job.schedules[0] if job and job.schedules else None
    if scheduled_time:
        return scheduled_time.replace(tzinfo=get_timezone(schedule))
    if schedule:
        return datetime.now(get_timezone(schedule))
    return None
