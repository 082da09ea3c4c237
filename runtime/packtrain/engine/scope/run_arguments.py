"""Binding the parameters of the top package from the request, the job and an earlier attempt."""

from collections.abc import Mapping
from typing import Any

from packtrain.engine.frame import Frame, Run
from packtrain.engine.scope import evaluation
from packtrain.engine.scope.parameters import (
    PROJECT_PREFIX,
    Arguments,
    bind_parameters,
    create_package_scope,
)
from packtrain.engine.scope.variables import VARIABLE_PARAMETER_PREFIX
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import RefusedError, UnresolvedValueError, format_unknown_name
from packtrain.model import Package, Parameter, Project, Secret
from packtrain.model.base.field_types import is_deferred
from packtrain.model.values.serialization import UnsavedValue


class RunArguments:
    """The arguments of a run of `package`, by qualified name.

    That is the plain name of a package parameter, `$Project::name`, or `Variable::name`.
    """

    def __init__(self, run: Run, project: Project, package: Package) -> None:
        self._run = run
        self._project = project
        self._package = package
        self._declarations = dict(package.parameters)
        for name, parameter in project.parameters.items():
            self._declarations[PROJECT_PREFIX + name] = parameter
        self._replayed_names: set[str] = set()

    async def create_root_frame(self, earlier: Mapping[str, Any]) -> Frame:
        """Bind all parameters, and return the top frame. `earlier` are those of a resumed run."""
        run = self._run
        package = self._package
        arguments = self._collect_arguments(earlier)
        await self._add_job_arguments(arguments)
        package_arguments, project_arguments = _split_arguments(arguments)
        scope = await create_package_scope(run, self._project, package, project_arguments)
        run.root = Frame(run, scope, package, "top", package.name, package.name)
        declared = dict(package.parameters)
        for name in package_arguments:
            declared[name] = self._declarations[name]
        await bind_parameters(run.root, declared, package_arguments, scope.parameters)
        return run.root

    def must_replay(self, name: str, value: Any) -> bool:
        """Return whether a resume needs `value`, because the definitions would not reproduce it."""
        parameter = self._declarations[name]
        if name in self._replayed_names or parameter.is_in_environment:
            return True
        return is_deferred(parameter.default) and not isinstance(value, Secret)

    def _collect_arguments(self, earlier: Mapping[str, Any]) -> dict[str, Value | None]:
        contents = {}
        for name, content in earlier.items():
            parameter = self._find_declaration(name)
            # A secret that the environment now supplies may be the fix for the failure.
            if parameter and not (parameter.sensitive and parameter.is_in_environment):
                contents[name] = content
        contents |= self._qualify_names(self._run.options.parameters)
        self._replayed_names = set(contents)
        arguments: dict[str, Value | None] = {}
        if self._run.is_design_time:
            for name, parameter in self._declarations.items():
                if parameter.required is True and not parameter.is_in_environment:
                    arguments[name] = None
        for name, content in contents.items():
            if isinstance(content, UnsavedValue):
                bare_name = name.removeprefix(PROJECT_PREFIX)
                raise RefusedError(
                    f"the value of the parameter '{bare_name}' was not kept; give it again"
                )
            arguments[name] = self._run.restore_value(content)
        return arguments

    async def _add_job_arguments(self, arguments: dict[str, Value | None]) -> None:
        """They can read the project's parameters and `System::ScheduledTime`."""
        job = self._run.options.job
        if job is None:
            return
        trees = {
            name: tree
            for name, tree in self._qualify_names(job.parameters).items()
            if arguments.get(name) is None
        }
        if not trees:
            return
        _, project_arguments = _split_arguments(dict.fromkeys(trees) | arguments)
        scope = await create_package_scope(
            self._run, self._project, self._package, project_arguments
        )
        for name, tree in trees.items():
            try:
                value = await evaluation.evaluate_tree(scope.project_frame, tree)
            except UnresolvedValueError:
                arguments[name] = None
                continue
            arguments[name] = value
            if not value.sensitive:  # a secret is read again, since it may have been corrected
                self._replayed_names.add(name)

    def _qualify_names(self, contents: Mapping[str, Any]) -> dict[str, Any]:
        """A plain name means the package's parameter, else the project's, else a variable."""
        qualified = {}
        for key, content in contents.items():
            candidates = (
                key.removeprefix("$Package::"),
                PROJECT_PREFIX + key,
                VARIABLE_PARAMETER_PREFIX + key.removeprefix("User::"),
            )
            name = next(filter(self._find_declaration, candidates), None)
            if name is None:
                known_names = [*self._package.parameters, *self._project.parameters]
                raise RefusedError(format_unknown_name("parameter", key, known_names))
            qualified[name] = content
        return qualified

    def _find_declaration(self, name: str) -> Parameter | None:
        """Return the parameter `name`. One that overrides a variable is declared on first use."""
        if name.startswith(VARIABLE_PARAMETER_PREFIX):
            variable = self._package.variables.get(name.removeprefix(VARIABLE_PARAMETER_PREFIX))
            if variable and not variable.expr:
                self._declarations[name] = Parameter.model_construct(
                    type=variable.data_type, sensitive=variable.sensitive
                )
        return self._declarations.get(name)


def _split_arguments(arguments: Arguments) -> tuple[Arguments, Arguments]:
    """Return the arguments of the package, and those of the project without their prefix."""
    package_arguments = {}
    project_arguments = {}
    for name, value in arguments.items():
        if name.startswith(PROJECT_PREFIX):
            project_arguments[name.removeprefix(PROJECT_PREFIX)] = value
        else:
            package_arguments[name] = value
    return package_arguments, project_arguments
