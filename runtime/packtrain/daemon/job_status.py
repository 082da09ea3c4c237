"""The status of deployed jobs, as the HTTP API and the command line report it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from packtrain.model import Project
from packtrain.runtime.target_selection import format_job_identity
from packtrain.state.journal.queries import RunSummary
from packtrain.state.repository import StateRepository


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStatus:
    """The status of one job. The field names are JSON keys."""

    project: str
    name: str
    package: str
    description: str | None
    version: int | None
    paused: bool
    on_hold: bool
    next_firing: datetime | None
    """The next fire time. It is skipped if the job is still paused or on hold then."""
    last_run: RunSummary | None


async def get_job_statuses(
    repository: StateRepository, jobs: Iterable[tuple[Project, str, datetime | None]]
) -> list[JobStatus]:
    """Return the status of each of `jobs`: tuples of project, job name and next fire time."""
    last_runs = {
        (run.project, run.job): run for run in await repository.history.list_latest_job_runs()
    }
    paused_identities = await repository.schedules.get_paused_jobs()
    open_runs = await repository.history.list_open_runs()
    unfinished_jobs = {(run.project, run.job) for run in open_runs if not run.is_in_progress}
    statuses = []
    for project, job_name, next_fire_time in jobs:
        job = project.jobs[job_name]
        job_key = (project.name, job_name)
        statuses.append(
            JobStatus(
                project=project.name,
                name=job_name,
                package=job.package,
                description=job.description,
                version=project.deployment.version if project.deployment else None,
                paused=format_job_identity(project.name, job_name) in paused_identities,
                on_hold=job.after_failure == "hold" and job_key in unfinished_jobs,
                next_firing=next_fire_time,
                last_run=last_runs.get(job_key),
            )
        )
    return statuses
