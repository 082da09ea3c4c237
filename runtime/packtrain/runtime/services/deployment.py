"""Loading, deploying and undeploying projects."""

from dataclasses import replace
from pathlib import Path

from packtrain.errors import DefinitionError, Problem, RefusedError
from packtrain.events import Failure
from packtrain.model import Project
from packtrain.model.project import Deployment
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.request import get_default_env
from packtrain.runtime.runs.termination import end_unowned_run
from packtrain.runtime.target_selection import Target, format_job_identity, open_target
from packtrain.state.repository import StateRepository
lazy from packtrain.runtime.project_validator import ProjectValidator
lazy from packtrain.runtime.services.trigger_registration import register_triggers
lazy from packtrain.state.catalog import Version, read_project_files


async def load_project(launcher: RunLauncher, target: Target) -> Project:
    """Return the project at `target`. Raise RefusedError if `target` is a single package."""
    with launcher.open_loader() as (loader, _):
        project, package = await open_target(loader, target)
    if package is not None:
        raise RefusedError(f"{package.name} is one package; name a project's directory")
    return project


async def deploy_project(
    launcher: RunLauncher, directory: Path, env: str | None, offline: bool
) -> tuple[Version, list[Problem]]:
    """Validate the project in `directory` and store it. Return its version and the warnings.

    An `env` of None keeps the environment that the project was last served with, and "" selects
    none. With `offline`, validation opens no connection. Raise DefinitionError for any error
    other than a missing input, which may exist by the time of a run.
    """
    project = await load_project(launcher, directory)
    catalog = launcher.require_repository().catalog
    if env is None:
        last_version = await catalog.get_last_active_version(project.name)
        env = last_version.env if last_version else get_default_env(project)
    # Validated as a deployed project, so that it is checked in the environment that it will use.
    draft = Deployment(project.name, 0, project.folder, project.folder, env or None)
    with launcher.open_loader() as (loader, threads):
        files = await threads.run(read_project_files, project.folder)
        validator = ProjectValidator(loader, threads, {}, launcher.resources, offline)
        problems = await validator.validate(project.copy_with(deployment=draft), None)
        if files != await threads.run(read_project_files, project.folder):
            raise RefusedError(f"{project.folder} changed while it was checked; deploy again")
    problems = [_downgrade_if_transient(problem) for problem in problems]
    if errors := [problem for problem in problems if problem.severity == "error"]:
        raise DefinitionError(errors)
    version = await catalog.add(project.name, project.folder, draft.env, files)
    await register_triggers(launcher, project.copy_with(deployment=draft))
    return version, problems


async def undeploy_project(launcher: RunLauncher, project_name: str) -> list[str]:
    """Stop serving `project_name`, and reset its schedules and triggers. Its history remains.

    Return the ids of the queued runs that were cancelled.
    """
    repository = launcher.require_repository()
    await repository.catalog.undeploy(project_name)
    await repository.schedules.delete_cursors(format_job_identity(project_name, ""))
    await repository.triggers.register(project_name, [])
    return await cancel_queued_runs(repository, project_name)


async def cancel_queued_runs(repository: StateRepository, project_name: str) -> list[str]:
    """Cancel the queued runs of the undeployed project `project_name`, and return their ids."""
    condition = "queue_position IS NOT NULL AND project = ? AND version IS NOT NULL"
    cancelled_ids = []
    for run in reversed(await repository.history.list_runs(-1, condition, project_name)):
        message = f"the project {project_name} was undeployed while the run was queued"
        error = Failure(path=run.package, type="Undeployed", message=message)
        if await end_unowned_run(repository, run, "cancelled", error):
            cancelled_ids.append(run.id)
    return cancelled_ids


def _downgrade_if_transient(problem: Problem) -> Problem:
    if problem.is_transient:
        return replace(problem, severity="warning")
    return problem
