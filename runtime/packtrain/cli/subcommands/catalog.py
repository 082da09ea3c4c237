"""The commands `deploy`, `undeploy`, `versions` and `rollback`."""

from pathlib import Path

import click

from packtrain.cli import options, output, project_lookup, state_paths
from packtrain.errors import DefinitionError, Problem
from packtrain.runtime import Runtime
from packtrain.runtime.services.deployment import deploy_project, undeploy_project
from packtrain.state.catalog import Version

_VERSION_TITLES = ("PROJECT", "VERSION", "DEPLOYED", "ENV", "")


@click.command()
@click.argument("directory", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
@click.option(
    "--env", metavar="NAME", help="The environment that it runs in.  [default: the last version's]"
)
@click.option("--no-env", is_flag=True, help="Run it in no environment from now on.")
@click.option("--offline", is_flag=True, help="Open no connection to validate.")
@options.state
@options.run_async
async def deploy(
    directory: Path, env: str | None, no_env: bool, offline: bool, state: Path | None
) -> None:
    """Validate a project, and store it as the version that the daemon runs."""
    if env and no_env:
        raise click.UsageError("choose --env or --no-env, not both")
    # An empty --env is probably a script's unset variable, so it keeps the last environment.
    env = "" if no_env else env or None
    async with Runtime(state=state or state_paths.prepare_state_file(directory)) as runtime:
        await deploy_and_report(runtime, directory, env, offline)


async def deploy_and_report(
    runtime: Runtime, directory: Path, env: str | None, offline: bool
) -> None:
    """Call `deploy_project`, and print its warnings and the new version."""
    try:
        version, warnings = await deploy_project(runtime.launcher, directory, env, offline)
    except DefinitionError as error:
        raise DefinitionError([*error.problems, Problem(message="nothing was deployed")]) from None
    for warning in warnings:
        output.print_line(output.format_problem(warning))
    _print_version_status(version, "is deployed")
    if any(warning.is_transient for warning in warnings):
        output.print_line(
            "A run will fail if what the warnings name is still missing when it starts"
        )


@click.command()
@project_lookup.project_arguments
@options.run_async
async def undeploy(project: str | None, state: Path | None) -> None:
    """Remove a project from the daemon. Its active runs continue, and its history is kept."""
    async with project_lookup.create_runtime(project, state) as runtime:
        catalog = runtime.launcher.require_repository().catalog
        name = await project_lookup.find_deployed_name(catalog, project)
        version = await catalog.get_current_version(name)
        cancelled_ids = await undeploy_project(runtime.launcher, name)
    for run_id in cancelled_ids:
        output.print_line(f"Cancelled the queued run {run_id}")
    output.print_line(f"{name} is undeployed; rollback --to {version.number} brings it back")


@click.command()
@project_lookup.project_arguments
@options.as_json
@options.run_async
async def versions(project: str | None, state: Path | None, as_json: bool) -> None:
    """List the deployed versions."""
    async with project_lookup.create_runtime(project, state) as runtime:
        catalog = runtime.launcher.require_repository().catalog
        name = project and await project_lookup.find_deployed_name(catalog, project)
        deployed_versions = await catalog.list_versions(name)
    output.print_records(deployed_versions, as_json, _VERSION_TITLES, _format_version_row)
    if as_json:
        return
    for version in deployed_versions:
        if version.is_current and version.has_changes():
            output.print_line(f"{version.folder} has changes that are not deployed")


def _format_version_row(version: Version) -> tuple[object, ...]:
    deploy_time = output.format_time(version.deployed)
    marker = "current" if version.is_current else ""
    return version.project, version.number, deploy_time, version.env, marker


@click.command()
@project_lookup.project_arguments
@click.option("--to", type=int, metavar="VERSION", help="By default, the one before the current.")
@click.option("--force", is_flag=True, help="Even if that version has another environment.")
@options.run_async
async def rollback(project: str | None, state: Path | None, to: int | None, force: bool) -> None:
    """Make an earlier version the current one."""
    async with project_lookup.create_runtime(project, state) as runtime:
        catalog = runtime.launcher.require_repository().catalog
        name = await project_lookup.find_deployed_name(catalog, project)
        version = await catalog.activate(name, to, force=force)
    _print_version_status(version, "is now current")


def _print_version_status(version: Version, status: str) -> None:
    env_suffix = output.format_env_suffix(version.env)
    output.print_line(f"Version {version.number} of {version.project} {status}{env_suffix}")
