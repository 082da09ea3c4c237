"""The commands `run` and `resume`."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click

from packtrain.cli import options, output, state_paths
from packtrain.cli.attending import run_in_foreground
from packtrain.runtime import Result, Runtime
from packtrain.runtime.target_selection import get_deployed_name

run_options = options.combine(
    options.overrides,
    click.option("--max-threads", type=click.IntRange(1), help="How many tasks may work at once."),
    click.option("--force", is_flag=True, help="Resume despite an edit or a later success."),
    options.keep_history,
    options.state,
    options.as_json,
)


@click.command()
@options.target
@click.option("--fresh", is_flag=True, help="Ignore a checkpoint, or a job's unfinished run.")
@click.option(
    "--idempotency-key", metavar="KEY", help="If a run has this key, report it and start nothing."
)
@run_options
def run(target: str, name: str | None, state: Path | None, **settings: Any) -> None:
    """Run a package file, or a project's job or package."""

    async def run_once(runtime: Runtime, **request: Any) -> AsyncIterator[Result]:
        if project_name := get_deployed_name(target):
            await _print_deployed_version(runtime, project_name)
        yield await runtime.run(target, name, **request)

    run_in_foreground(run_once, state or state_paths.prepare_state_file(target), **settings)


@click.command()
@click.argument("run", required=False)
@click.option("--done", multiple=True, metavar="PATH", help="Count this task as finished.")
@click.option("--redo", multiple=True, metavar="PATH", help="Run this task again.")
@run_options
def resume(run: str | None, state: Path | None, **settings: Any) -> None:
    """Continue a run that failed or was interrupted; by default the latest."""
    run_id, state_file = state_paths.find_run_and_state_file(run, state)

    async def resume_once(runtime: Runtime, **request: Any) -> AsyncIterator[Result]:
        summary = await runtime.launcher.require_repository().history.find_resumable(run_id)
        if summary.version:
            await _print_deployed_version(runtime, summary.project)
        yield await runtime.resume(summary.id, **request)

    run_in_foreground(resume_once, state_file, **settings)


async def _print_deployed_version(runtime: Runtime, project_name: str) -> None:
    catalog = runtime.launcher.require_repository().catalog
    for version in await catalog.list_versions(project_name, current=True):
        env_suffix = output.format_env_suffix(version.env)
        output.print_error(f"Using deployed version {version.number} of {project_name}{env_suffix}")
        if version.has_changes():
            output.print_error(
                f"warning: {version.folder} has changes that are not deployed, "
                "so this run does not see them"
            )
