"""The commands `schedule`, `backfill` and `skips`."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import UTC, date, datetime, time, timedelta
from heapq import merge
from itertools import groupby, islice, repeat, takewhile
from pathlib import Path
from typing import Any

import click

from packtrain.cli import options, output, state_paths
from packtrain.cli.attending import run_in_foreground
from packtrain.cli.subcommands.run import run_options
from packtrain.errors import DuplicateFiringError, OverlapError, RefusedError
from packtrain.model import Job
from packtrain.model.fire_times import (
    get_timezone,
    iter_fire_times,
    merge_fire_times,
    resolve_local_time,
    to_utc,
)
from packtrain.runtime import Result, Runtime
from packtrain.runtime.services.deployment import load_project
from packtrain.runtime.target_selection import get_job
from packtrain.state.schedule_store import Skip

# Fire times are generated strictly after a start time, so subtracting this includes the start.
_EPSILON = timedelta(microseconds=1)
_OVERLAP_RETRY_INTERVAL = 0.5
_SKIP_TITLES = ("PROJECT", "JOB", "FROM", "TO", "REASON")


@click.command()
@options.target
@click.option(
    "--from", "start_time", type=datetime.fromisoformat, metavar="TIME", help="By default, now."
)
@click.option("--count", default=10, type=click.IntRange(1), show_default=True)
@options.state
@options.as_json
@options.run_async
async def schedule(
    target: str,
    name: str | None,
    state: Path | None,
    start_time: datetime | None,
    count: int,
    as_json: bool,
) -> None:
    """Print the next firings of a job, or of all jobs.

    A TIME with no offset is read in each schedule's own zone.
    """
    async with state_paths.create_loading_runtime(target, state) as runtime:
        project = await load_project(runtime.launcher, target)
    jobs: Mapping[str, Job] = {name: get_job(project, name)} if name else project.jobs
    fire_times = islice(_merge_fire_times(jobs, start_time or datetime.now(UTC)), count)
    rows = [{"time": fire_time.isoformat(), "job": job_name} for fire_time, job_name in fire_times]
    if as_json:
        output.print_json(rows)
        return
    if not name and len(jobs) == 1:
        output.print_error(f"Firings of {next(iter(jobs))}:")
    for row in rows:
        output.print_line(f"{row['time']}  {row['job']}" if len(jobs) > 1 else row["time"])


def _merge_fire_times(
    jobs: Mapping[str, Job], start_time: datetime
) -> Iterator[tuple[datetime, str]]:
    """Yield each distinct fire time and job name from `start_time` on, in chronological order."""
    streams = []
    for job_name, job in jobs.items():
        for job_schedule in job.schedules:
            if not job_schedule.enabled:
                continue
            aware_start = start_time
            if start_time.tzinfo is None:
                aware_start = resolve_local_time(
                    start_time.date(), start_time.time(), get_timezone(job_schedule)
                )
            streams.append(
                zip(iter_fire_times(job_schedule, aware_start - _EPSILON), repeat(job_name))
            )
    for _, duplicates in groupby(merge(*streams, key=_get_sort_key), _get_sort_key):
        yield next(duplicates)


def _get_sort_key(entry: tuple[datetime, str]) -> tuple[datetime, str]:
    fire_time, job_name = entry
    return to_utc(fire_time), job_name


@click.command()
@options.target
@click.option("--from", "first_day", type=date.fromisoformat, metavar="DAY", required=True)
@click.option("--to", "last_day", type=date.fromisoformat, metavar="DAY", required=True)
@click.option("--fresh", is_flag=True, help="Also run the firings that have run before.")
@run_options
def backfill(
    target: str,
    name: str | None,
    first_day: date,
    last_day: date,
    state: Path | None,
    **settings: Any,
) -> None:
    """Run a job once for each firing from one day to another, oldest first.

    It stops at the first run that fails. Repeating the command continues from there.
    """
    if not name:
        raise click.UsageError("name a job")

    async def run_all(runtime: Runtime, **request: Any) -> AsyncIterator[Result]:
        project = await load_project(runtime.launcher, target)
        fire_times = _list_fire_times(get_job(project, name), first_day, last_day)
        if not fire_times:
            raise RefusedError(f"{name} has no firing from {first_day} to {last_day}")
        for number, fire_time in enumerate(fire_times, 1):
            output.print_error(f"Firing {number} of {len(fire_times)}: {fire_time.isoformat()}")
            request["scheduled_time"] = fire_time
            try:
                result = await _run_when_job_is_idle(runtime, target, name, request)
            except DuplicateFiringError as error:
                output.print_error(f"Skipped: {error}")
            else:
                yield result

    run_in_foreground(run_all, state or state_paths.prepare_state_file(target), **settings)


def _list_fire_times(job: Job, first_day: date, last_day: date) -> list[datetime]:
    """Use the enabled schedules of `job` or, if there are none, the disabled ones."""
    enabled_schedules = [job_schedule for job_schedule in job.schedules if job_schedule.enabled]
    schedules = enabled_schedules or list(job.schedules)
    zone = get_timezone(schedules[0] if schedules else None)
    start_time = resolve_local_time(first_day, time.min, zone)
    end_time = resolve_local_time(last_day + timedelta(days=1), time.min, zone)
    fire_times = merge_fire_times(schedules, start_time - _EPSILON)
    return list(takewhile(lambda fire_time: fire_time < end_time, fire_times))


async def _run_when_job_is_idle(
    runtime: Runtime, target: str, job_name: str, request: Any
) -> Result:
    has_waited = False
    while True:
        try:
            return await runtime.run(target, job_name, trigger="backfill", **request)
        except OverlapError as error:
            if not has_waited:
                output.print_error(f"Waiting: {error}")
            has_waited = True
            await asyncio.sleep(_OVERLAP_RETRY_INTERVAL)


@click.command()
@options.listing
@options.run_async
async def skips(directory: str | None, limit: int, state: Path | None, as_json: bool) -> None:
    """List firings that did not run, and why."""
    async with Runtime(state=state_paths.find_state_file(directory, state)) as runtime:
        records = await runtime.launcher.require_repository().schedules.list_skips(limit)
    output.print_records(records, as_json, _SKIP_TITLES, _format_skip_row)


def _format_skip_row(skip: Skip) -> tuple[str, ...]:
    first_time = output.format_time(skip.first)
    last_time = output.format_time(skip.last)
    return skip.project, skip.job, first_time, last_time, skip.reason
