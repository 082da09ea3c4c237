"""Resolves a target and an optional name to the package, and the job, to run."""

from pathlib import Path
from typing import NamedTuple

from packtrain.errors import NotFoundError, RefusedError, UnknownTargetError, format_unknown_name
from packtrain.loading import FileLoader
from packtrain.model import Package, Project
from packtrain.model.job import Job

CATALOG_PREFIX = "catalog:"

type Target = Package | Project | str | Path
"""A definition, a path, or `catalog:NAME` for the current version of a deployed project."""


def format_job_identity(project_name: str, job_name: str) -> str:
    """Return the key under which the state file groups the runs of a job."""
    return f"{project_name}/jobs/{job_name}"


class RunTarget(NamedTuple):
    """The `package` of `project` to run, and the job that runs it, if any."""

    project: Project
    package: Package
    job_name: str | None = None

    @property
    def job(self) -> Job | None:
        return self.project.jobs[self.job_name] if self.job_name else None

    @property
    def identity(self) -> str:
        """The key that all runs of this job or package share, even if the project is moved."""
        if self.job_name:
            return format_job_identity(self.project.name, self.job_name)
        return f"{self.project.name}/{self.package.name}"


def get_deployed_name(target: Target) -> str | None:
    """Return NAME if `target` is `catalog:NAME`, and otherwise None."""
    if isinstance(target, str) and target.startswith(CATALOG_PREFIX):
        return target.removeprefix(CATALOG_PREFIX)
    return None


async def open_target(loader: FileLoader, target: Target) -> tuple[Project, Package | None]:
    """Return the project of `target`, and its package if `target` is a single package."""
    deployed_name = get_deployed_name(target)
    if deployed_name is None:
        return await loader.open(target)
    try:
        return await loader.load_deployed_project(deployed_name), None
    except NotFoundError as error:
        raise UnknownTargetError(str(error)) from None


def get_job(project: Project, name: str) -> Job:
    """Return the job `name` of `project`, or raise UnknownTargetError."""
    if name not in project.jobs:
        raise UnknownTargetError(format_unknown_name("job", name, project.jobs))
    return project.jobs[name]


async def select_run_target(loader: FileLoader, target: Target, name: str | None) -> RunTarget:
    """Resolve `name` in `target`. A job takes precedence; `packages/NAME` is always a package."""
    project, package = await open_target(loader, target)
    if package is not None:
        if name not in (None, package.name):
            raise UnknownTargetError(
                f"{package.name} is one package, so '{name}' names nothing in it"
            )
        return RunTarget(project, package)
    name = name or project.main or await _get_only_name(loader, project)
    if name in project.jobs:
        return await _select_job(loader, project, name)
    try:
        package = await loader.load_package(project, name.removeprefix("packages/"))
    except NotFoundError:
        valid_names = [*project.jobs, *await loader.list_package_names(project)]
        raise UnknownTargetError(format_unknown_name("job or package", name, valid_names)) from None
    return RunTarget(project, package)


async def _get_only_name(loader: FileLoader, project: Project) -> str:
    names = list(project.jobs) or await loader.list_package_names(project)
    if len(names) != 1:
        choices = ", ".join(names) or "it has none yet"
        raise RefusedError(f"name a job or package of {project.name} ({choices}), or set 'main'")
    return names[0]


async def _select_job(loader: FileLoader, project: Project, name: str) -> RunTarget:
    job = project.jobs[name]
    try:
        package = await loader.load_package(project, job.package)
    except NotFoundError as error:
        raise RefusedError(f"job '{name}': {error}") from None
    if job.on_failure == "retry_step":
        retries = 1 if job.retries is None else job.retries
        package = package.copy_with(retries=retries, retry_wait=job.retry_wait)
    return RunTarget(project, package, name)
