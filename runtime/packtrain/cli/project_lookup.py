"""Resolves the PROJECT argument, which is a deployed project's name or a project's directory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import click

from packtrain.cli import options, output, state_paths
from packtrain.errors import RefusedError, UnknownTargetError, format_unknown_name
from packtrain.loading import project_files
from packtrain.runtime import Runtime
from packtrain.runtime.services.deployment import load_project
from packtrain.runtime.target_selection import CATALOG_PREFIX, format_job_identity, get_job
from packtrain.state.catalog import Catalog
from packtrain.state.repository import StateRepository

project_arguments = options.combine(click.argument("project", required=False), options.state)
job_arguments = options.combine(
    click.argument("names", nargs=-1, metavar="[PROJECT] JOB"), options.state
)


class ResolvedJob(NamedTuple):
    """A job that was named on the command line, and the open repository that holds its state."""

    repository: StateRepository
    identity: str
    display_name: str


def create_runtime(project: str | None, state_file: Path | None) -> Runtime:
    """Return a runtime on `state_file`, the directory `project`'s state file, or the nearest."""
    if project and not Path(project, state_paths.DEFAULT_STATE_FILE).is_file():
        project = None
    return Runtime(state=state_paths.find_state_file(project, state_file))


async def find_deployed_name(catalog: Catalog, project: str | None) -> str:
    """Return the name under which `project` is deployed in `catalog`.

    The default is the project in the working directory or, outside a project, the only one.
    """
    versions = await catalog.list_versions()
    deployed_names = list(dict.fromkeys(version.project for version in versions))
    if project and not _is_project_directory(project):
        name = project.removeprefix(CATALOG_PREFIX)
        if name not in deployed_names:
            raise UnknownTargetError(format_unknown_name("deployed project", name, deployed_names))
        return name
    directory = project_files.get_project_directory(Path(project or "."))
    candidates = [version for version in versions if Path(version.folder) == directory]
    if not candidates and not project and not _is_project_directory("."):
        candidates = versions
    # A directory that was deployed under two names refers to the one that is served.
    current_versions = [version for version in candidates if version.is_current]
    names = {version.project for version in current_versions or candidates}
    if len(names) > 1:
        raise RefusedError(f"name a project: {', '.join(sorted(names))}")
    if not names:
        hint = f"; name one of {', '.join(deployed_names)}" if deployed_names else ""
        raise UnknownTargetError(f"{directory} has not been deployed{hint}")
    return names.pop()


@asynccontextmanager
async def open_job(names: tuple[str, ...], state_file: Path | None) -> AsyncIterator[ResolvedJob]:
    """Yield the job in `names`, `[PROJECT] JOB`. A deployed version precedes the directory."""
    if len(names) not in (1, 2):
        raise click.UsageError("name a job, or a project and a job")
    project_argument = names[0] if len(names) == 2 else None
    job_name = names[-1]
    async with create_runtime(project_argument, state_file) as runtime:
        repository = runtime.launcher.require_repository()
        try:
            deployed_name = await find_deployed_name(repository.catalog, project_argument)
            project = await load_project(runtime.launcher, CATALOG_PREFIX + deployed_name)
        except UnknownTargetError:
            directory = project_argument or "."
            if not _is_project_directory(directory):
                raise
            project = await load_project(runtime.launcher, Path(directory))
            output.print_error(
                f"warning: {project.name} is not deployed to {repository.database.file}; "
                "if a daemon serves it, name that daemon's file with --state"
            )
        get_job(project, job_name)  # raises if there is no such job
        identity = format_job_identity(project.name, job_name)
        yield ResolvedJob(repository, identity, f"{project.name}/{job_name}")


def _is_project_directory(path: str) -> bool:
    return bool(project_files.find_project_file(Path(path)))
