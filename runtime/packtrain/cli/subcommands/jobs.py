"""The commands `jobs`, `pause` and `unpause`."""

from datetime import UTC, datetime
from pathlib import Path

import click

from packtrain.cli import options, output, project_lookup
from packtrain.daemon.job_status import JobStatus, get_job_statuses
from packtrain.model import Job
from packtrain.model.fire_times import merge_fire_times
from packtrain.runtime.services.deployment import load_project
from packtrain.runtime.target_selection import CATALOG_PREFIX

_JOB_TITLES = ("PROJECT", "JOB", "NEXT FIRING", "LAST RUN", "STATUS", "STARTED")


@click.command()
@project_lookup.project_arguments
@options.as_json
@options.run_async
async def jobs(project: str | None, state: Path | None, as_json: bool) -> None:
    """List the deployed jobs, each with its next firing and its last run."""
    async with project_lookup.create_runtime(project, state) as runtime:
        repository = runtime.launcher.require_repository()
        now = datetime.now(UTC)
        name = project and await project_lookup.find_deployed_name(repository.catalog, project)
        next_fire_times = []
        for version in await repository.catalog.list_versions(name, current=True):
            deployed_project = await load_project(
                runtime.launcher, CATALOG_PREFIX + version.project
            )
            for job_name, job in deployed_project.jobs.items():
                next_fire_times.append((deployed_project, job_name, _get_next_fire_time(job, now)))
        statuses = await get_job_statuses(repository, next_fire_times)
    output.print_records(statuses, as_json, _JOB_TITLES, _format_job_row)


def _get_next_fire_time(job: Job, now: datetime) -> datetime | None:
    enabled_schedules = [schedule for schedule in job.schedules if schedule.enabled]
    return next(merge_fire_times(enabled_schedules, now), None)


def _format_job_row(job: JobStatus) -> tuple[str, ...]:
    next_firing = ""
    if job.paused:
        next_firing = "paused"
    elif job.on_hold:
        next_firing = "on hold"
    elif job.next_firing:
        next_firing = output.format_time(job.next_firing)
    run = job.last_run
    if run is None:
        return job.project, job.name, next_firing, "", "", ""
    return job.project, job.name, next_firing, run.id, run.status, output.format_time(run.started)


@click.command()
@project_lookup.job_arguments
@options.run_async
async def pause(names: tuple[str, ...], state: Path | None) -> None:
    """Skip a job's firings until it is unpaused. An active run continues."""
    async with project_lookup.open_job(names, state) as job:
        await job.repository.schedules.set_paused(job.identity, True)
    output.print_line(f"{job.display_name} is paused")


@click.command()
@project_lookup.job_arguments
@options.run_async
async def unpause(names: tuple[str, ...], state: Path | None) -> None:
    """Let a job fire again. The firings that were skipped are not run."""
    async with project_lookup.open_job(names, state) as job:
        await job.repository.schedules.set_paused(job.identity, False)
    output.print_line(f"{job.display_name} is not paused")
