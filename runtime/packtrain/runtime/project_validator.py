"""Design-time validation of a package, a job or a whole project. Nothing is run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packtrain.concurrency import ThreadPool
from packtrain.engine import Execution, Validator
from packtrain.engine.planning.task_index import iterate_reachable_tasks
from packtrain.errors import DefinitionError, Problem, RefusedError
from packtrain.loading import FileLoader, Plugins
from packtrain.loading.encryption import ProtectionError
from packtrain.model import Child, Package, Project
from packtrain.runtime.request import Request, create_run_options
from packtrain.runtime.target_selection import RunTarget, Target, open_target, select_run_target
lazy from packtrain.runtime.launch.project_subscriptions import load_receiver
lazy from packtrain.runtime.trigger_cycles import find_signal_cycle
lazy from packtrain.subscribers.notifications.delivery import load_channel


class ProjectValidator:
    """Validates definitions as a run with `request` and `resources` would see them.

    With `offline`, no connection is opened. Use an instance for one call of `validate`.
    """

    def __init__(
        self,
        loader: FileLoader,
        threads: ThreadPool,
        request: Request,
        resources: Mapping[str, Any],
        offline: bool,
    ) -> None:
        self._loader = loader
        self._plugins = Plugins()
        self._threads = threads
        self._request = request
        self._resources = resources
        self._offline = offline
        self._validator = Validator(at_design_time=True)

    async def validate(self, target: Target, name: str | None) -> list[Problem]:
        """Return the problems of `target`, or of its job or package `name`.

        Raise DefinitionError if a definition is malformed.
        """
        project, package = await open_target(self._loader, target)
        if package is None and name is None:
            await self._validate_project(project)
        else:
            await self._validate_target(await select_run_target(self._loader, target, name), set())
        if self._validator.definition_problems:
            raise DefinitionError(dict.fromkeys(self._validator.definition_problems))
        return list(dict.fromkeys(self._validator.problems))

    async def _validate_project(self, project: Project) -> None:
        packages = await self._load_packages(project)
        parameter_names = {name for package in packages for name in package.parameters}
        if project.main or not packages:
            await select_run_target(
                self._loader, project, None
            )  # raises if there is no default target
        await self._validate_jobs(project, parameter_names)
        self._validator.problems += await find_signal_cycle(self._loader, project)
        await self._validate_remaining_packages(project, packages, parameter_names)
        empty_package = Package(project.name.replace("/", " "))
        await self._validate_target(
            RunTarget(project, empty_package), parameter_names, include_project_settings=True
        )

    async def _validate_jobs(self, project: Project, parameter_names: set[str]) -> None:
        for name, job in project.jobs.items():
            try:
                run_target = await select_run_target(self._loader, project, name)
                await self._validate_target(run_target, parameter_names)
            except RefusedError as error:
                file, line = job.place
                problem = Problem(message=str(error), path=f"jobs.{name}", file=file, line=line)
                self._validator.problems.append(problem)

    async def _validate_remaining_packages(
        self, project: Project, packages: list[Package], parameter_names: set[str]
    ) -> None:
        """Validate callers first: a child is checked at its call, with its caller's variables."""
        descendants = {
            package.name: await self._find_descendant_names(project, package)
            for package in packages
        }
        child_names = set[object]().union(*descendants.values())
        callers_first = sorted(
            packages,
            key=lambda package: (package.name in child_names, -len(descendants[package.name])),
        )
        called_names: set[object] = set()
        for package in callers_first:
            if not self._validator.has_visited(package):
                problems = self._validator.problems
                first_index = len(problems)
                await self._validate_target(RunTarget(project, package), parameter_names)
                if package.name in called_names and package.name != project.main:
                    # Every call of it is delayed or disabled, so its inputs may be created later.
                    problems[first_index:] = [
                        problem for problem in problems[first_index:] if not problem.is_transient
                    ]
            called_names |= descendants[package.name]

    async def _validate_target(
        self,
        run_target: RunTarget,
        all_parameter_names: set[str],
        *,
        include_project_settings: bool = False,
    ) -> None:
        """`all_parameter_names` covers every package; values for the other packages are ignored."""
        project = run_target.project
        package = run_target.package
        options = create_run_options(
            self._request, project, run_target.job, self._resources, offline=self._offline
        )
        ignored_names = all_parameter_names - {*package.parameters, *project.parameters}
        parameters = {
            name: value for name, value in options.parameters.items() if name not in ignored_names
        }
        options = replace(options, parameters=parameters)
        execution = Execution(project, package, options, self._loader, self._threads)
        try:
            await execution.bind(at_design_time=True)
            await execution.validate(self._validator, all_connections=include_project_settings)
            if include_project_settings:
                await self._validate_notifications(execution)
                await self._validate_subscriptions(execution)
        finally:
            await execution.close()

    async def _validate_notifications(self, execution: Execution) -> None:
        for notification in execution.project.notifications.values():
            with self._validator.collect_problems(execution.state.root, notification.place):
                for channel_name in notification.via:
                    channel = await load_channel(self._plugins, channel_name)
                    await channel.resolve_address(notification, execution)

    async def _validate_subscriptions(self, execution: Execution) -> None:
        for name, definition in execution.project.subscriptions.items():
            with self._validator.collect_problems(execution.state.root, definition.place):
                await load_receiver(execution, self._loader, self._plugins, name)

    async def _load_packages(self, project: Project) -> list[Package]:
        packages = []
        problems: list[Problem] = []
        for name in await self._loader.list_package_names(project):
            try:
                packages.append(await self._loader.load_package(project, name))
            except DefinitionError as error:
                problems += error.problems
            except ProtectionError:
                continue  # it is validated where it is called, with that call's password
        if problems:
            raise DefinitionError(problems)
        return packages

    async def _find_descendant_names(self, project: Project, package: Package) -> set[object]:
        """Return the names of the other packages that `package` calls, directly or indirectly."""
        return {
            task.action.name
            async for _, task in iterate_reachable_tasks(self._loader, project, package)
            if isinstance(task.action, Child) and task.action.name != package.name
        }
