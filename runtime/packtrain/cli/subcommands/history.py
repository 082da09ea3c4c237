"""The commands `runs`, `show`, `logs`, `cancel` and `abandon`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import click
from rich.console import Console

from packtrain import events
from packtrain.cli import options, output, state_paths
from packtrain.cli.rendering.line_renderer import JsonRenderer, LineRenderer, format_failure
from packtrain.cli.rendering.tree_renderer import render_tree
from packtrain.engine.ledger.record import is_within
from packtrain.errors import RefusedError, format_unknown_name
from packtrain.runtime import Runtime
from packtrain.runtime.runs.run_view import RunView
from packtrain.state.journal.queries import CLOSED_STATUSES, IN_PROGRESS_STATUSES, RunSummary
lazy from packtrain.daemon.web.html_export import export_run_page

_LOG_LEVELS = get_args(events.Level.__value__)
_RUN_STATUSES = tuple(dict.fromkeys(IN_PROGRESS_STATUSES + get_args(events.RunStatus.__value__)))
_RUN_TITLES = ("RUN", "PROJECT", "NAME", "STATUS", "STARTED", "TOOK", "CAUSE")
_MAX_CAUSE_LENGTH = 100

_run_arguments = options.combine(click.argument("run", required=False), options.state)


@asynccontextmanager
async def _open_run(
    run_id: str | None, state_file: Path
) -> AsyncIterator[tuple[Runtime, RunSummary]]:
    """Yield a runtime on `state_file`, and the summary of `run_id` or else of the latest run."""
    async with Runtime(state=state_file) as runtime:
        if run_id:
            summary = await runtime.summary(run_id)
        elif latest_runs := await runtime.runs(1):
            summary = latest_runs[0]
        else:
            raise RefusedError(f"there is no run in {state_file}")
        yield runtime, summary


@click.command()
@click.option("--project", metavar="NAME", help="Only this project's.")
@click.option("--job", metavar="NAME", help="Only this job's.")
@click.option("--status", type=click.Choice(_RUN_STATUSES))
@click.option("--unresolved", is_flag=True, help="Only those in progress or in need of action.")
@options.listing
@options.run_async
async def runs(directory: str | None, state: Path | None, as_json: bool, **filters: Any) -> None:
    """List runs, newest first."""
    async with Runtime(state=state_paths.find_state_file(directory, state)) as runtime:
        history = runtime.launcher.require_repository().history
        summaries = await history.search(**filters, before=None)
    output.print_records(summaries, as_json, _RUN_TITLES, _format_run_row)


def _format_run_row(run: RunSummary) -> tuple[str, ...]:
    duration = ""
    if run.finished:
        duration = output.format_duration((run.finished - run.started).total_seconds())
    cause = ""
    if run.error:
        cause = f"{output.shorten_path(run.error.path)}: {run.error.message}"
    return (
        run.id,
        run.project,
        run.job or run.package,
        _format_run_status(run),
        output.format_time(run.started),
        duration,
        cause.partition("\n")[0][:_MAX_CAUSE_LENGTH],
    )


def _format_run_status(run: RunSummary) -> str:
    if run.attempt > 1:
        return f"{run.status} (attempt {run.attempt})"
    return run.status


@click.command()
@_run_arguments
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the run's web page to this file.",
)
@options.as_json
@options.run_async
async def show(run: str | None, state: Path | None, html: Path | None, as_json: bool) -> None:
    """Show one run as a tree with timings; by default the latest."""
    if html and as_json:
        raise click.UsageError("choose --html or --json, not both")
    run_id, state_file = state_paths.find_run_and_state_file(run, state)
    async with _open_run(run_id, state_file) as (runtime, summary):
        if html:
            await export_run_page(runtime.launcher, summary, html)
            output.print_line(f"Wrote run {summary.id} to {html}")
            return
        view = await runtime.build_view(summary)
    if as_json:
        details = asdict(summary) | {
            "parameters": view.parameters,
            "tasks": list(view.describe_tasks()),
        }
        output.print_json(events.to_json_value(details))
    else:
        _print_run(summary, view, state_file)


def _print_run(run: RunSummary, view: RunView, state_file: Path) -> None:
    origin = f"{run.project}/{run.job or run.package}"
    if run.version:
        origin += f", deployed version {run.version}"
    start_time = output.format_time(run.started)
    output.print_line(f"Run {run.id} {_format_run_status(run)}, started {start_time} ({origin})")
    for name, value in view.parameters.items():
        output.print_line(f"  {name} = {value}")
    console = Console(highlight=False, soft_wrap=True)
    for line in render_tree(view):
        if console.is_terminal:
            console.print(line)
        else:
            output.print_line(line.plain)
    for text in format_failure(run.error):
        output.print_line(text)
    if run.attempt and run.status not in (*IN_PROGRESS_STATUSES, *CLOSED_STATUSES):
        output.print_line(f"Resume: {state_paths.format_resume_command(run.id, state_file)}")


@click.command()
@_run_arguments
@click.option("-f", "--follow", is_flag=True, help="Continue until the run ends.")
@click.option("--task", metavar="PATH", help="Only this task and what is inside it.")
@click.option("--level", type=click.Choice(_LOG_LEVELS), help="Only log lines, from this level up.")
@options.as_json
@options.run_async
async def logs(
    run: str | None,
    state: Path | None,
    follow: bool,
    task: str | None,
    level: str | None,
    as_json: bool,
) -> None:
    """Print what a run logged and did; by default the latest."""
    renderer = JsonRenderer() if as_json else LineRenderer(debug=level == "debug")
    async with _open_run(*state_paths.find_run_and_state_file(run, state)) as (runtime, summary):
        prefixes = [task, f"{summary.package}/{task}"] if task else [summary.package]
        seen_paths: dict[str, None] = {}
        has_matching_path = False
        async for event in runtime.history(summary.id, follow=follow):
            seen_paths[event.path] = None
            if any(is_within(event.path, prefix) for prefix in prefixes):
                has_matching_path = True
                if level is None or _is_log_at_level(event, level):
                    await renderer.handle(event)
    renderer.flush()
    if task and not has_matching_path:
        names = (path.removeprefix(f"{summary.package}/") for path in seen_paths if "/" in path)
        raise RefusedError(
            f"in the log of run {summary.id}: {format_unknown_name('task', task, names)}"
        )


def _is_log_at_level(event: events.Event, min_level: str) -> bool:
    if not isinstance(event, events.Log):
        return False
    return _LOG_LEVELS.index(event.level) >= _LOG_LEVELS.index(min_level)


@click.command()
@click.argument("run")
@options.state
@options.run_async
async def cancel(run: str, state: Path | None) -> None:
    """Stop a run, and wait until it has stopped. It can be resumed."""
    async with _open_run(*state_paths.find_run_and_state_file(run, state)) as (runtime, summary):
        if not summary.is_in_progress:
            raise RefusedError(f"run {summary.id} is not running: it is {summary.status}")
        active_run = await runtime.get(summary.id)
        active_run.cancel()
        output.print_line(f"Cancelling run {summary.id}")
        result = await active_run.wait()
        output.print_line(f"Run {summary.id} {result.status}")


@click.command()
@click.argument("run")
@options.state
@options.run_async
async def abandon(run: str, state: Path | None) -> None:
    """Close an unfinished run, so that nothing resumes it. Its committed writes stay."""
    async with _open_run(*state_paths.find_run_and_state_file(run, state)) as (runtime, summary):
        await runtime.abandon(summary.id)
    output.print_line(f"Run {summary.id} abandoned")
