"""Binding values to parameters."""

import os
from collections.abc import Collection, Mapping
from enum import Enum, auto
from functools import partial

from packtrain.engine.frame import PLAIN_SCOPE, Frame, PackageScope, Run
from packtrain.engine.scope import evaluation
from packtrain.engine.scope.name_resolution import coerce_value
from packtrain.engine.values.variable_cell import Value, VariableCell
from packtrain.errors import TaskError, UnresolvedValueError, format_unknown_name
from packtrain.model import Package, Parameter, Project
from packtrain.model.base.field_types import is_deferred

PROJECT_PREFIX = "$Project::"

type Arguments = Mapping[str, Value | None]
"""The values given for parameters, by name. None is a value that validation cannot know."""


class ParameterSource(Enum):
    """The origins of a parameter's value, in order of precedence."""

    ARGUMENT = auto()
    """The request, the job, or the task that calls the package."""
    ENVIRONMENT_VARIABLE = auto()
    ENVIRONMENT = auto()
    """The selected entry of the project's `environments`."""
    MISSING = auto()
    DEFAULT = auto()


class _MissingValueError(TaskError):
    """A required parameter has no value."""


def get_parameter_source(
    name: str, parameter: Parameter, arguments: Collection[str], overrides: Collection[str]
) -> ParameterSource:
    """Return the origin of the value of `name`. `overrides` are the selected environment's."""
    if name in arguments:
        return ParameterSource.ARGUMENT
    if parameter.is_in_environment:
        return ParameterSource.ENVIRONMENT_VARIABLE
    if name in overrides:
        return ParameterSource.ENVIRONMENT
    if parameter.required:
        return ParameterSource.MISSING
    return ParameterSource.DEFAULT


async def create_package_scope(
    run: Run, project: Project, package: Package, arguments: Arguments
) -> PackageScope:
    """Return a scope for `package`, with the parameters of `project` bound to `arguments`."""
    # The project's expressions get a scope of their own, without the package's parameters.
    project_scope = PackageScope(package, project)
    frame = Frame(run, project_scope, PLAIN_SCOPE, "project", project.name, package.name)
    project_scope.project_frame = frame
    scope = PackageScope(package, project, project_scope.project_parameters)
    scope.project_frame = frame
    overrides = {}
    environment = run.get_environment(project)
    if environment:
        overrides = {name: Value(content) for name, content in environment.parameters.items()}
    await bind_parameters(frame, project.parameters, arguments, scope.project_parameters, overrides)
    return scope


async def bind_parameters(
    frame: Frame,
    declared: Mapping[str, Parameter],
    arguments: Arguments,
    cells: dict[str, VariableCell],
    overrides: Mapping[str, Value] = frozendict(),
) -> None:
    """Add a cell for each `declared` parameter to `cells`, or raise with all binding errors."""
    errors: list[Exception] = []
    for name in arguments:
        if name not in declared:
            errors.append(TaskError(format_unknown_name("parameter", name, declared)))
    for name, parameter in declared.items():
        cell = VariableCell(name, Value(None), parameter.data_type, sensitive=parameter.sensitive)
        cells[name] = cell
        try:
            value = await _resolve_value(frame, name, parameter, arguments, overrides)
            cell.value = coerce_value(frame, cell, value)
        except _MissingValueError as error:
            if parameter.required == "if_used":
                cell.compute = partial(_raise_missing_value, frame.run, str(error))
            else:
                errors.append(error)
        except UnresolvedValueError:
            cell.is_known = False
        except (TaskError, ValueError) as error:
            errors.append(error)
    if errors:
        raise TaskError("; ".join(map(str, errors)))


def _raise_missing_value(run: Run, message: str) -> Value:
    if run.is_design_time:
        raise UnresolvedValueError
    raise TaskError(message)


async def _resolve_value(
    frame: Frame,
    name: str,
    parameter: Parameter,
    arguments: Arguments,
    overrides: Mapping[str, Value],
) -> Value:
    match get_parameter_source(name, parameter, arguments, overrides):
        case ParameterSource.ARGUMENT:
            return _check_argument(name, parameter, arguments[name])
        case ParameterSource.ENVIRONMENT_VARIABLE:
            assert parameter.env
            return Value(os.environ[parameter.env])
        case ParameterSource.ENVIRONMENT:
            return overrides[name]
        case ParameterSource.MISSING:
            hint = f", or set {parameter.env}" if parameter.env else ""
            raise _MissingValueError(f"the parameter '{name}' is required; give it a value{hint}")
        case ParameterSource.DEFAULT:
            return await _evaluate_default(frame, name, parameter)


def _check_argument(name: str, parameter: Parameter, value: Value | None) -> Value:
    if value is None:
        raise UnresolvedValueError
    if value.sensitive and not parameter.sensitive:
        raise TaskError(
            f"a sensitive value cannot be bound to the plain parameter '{name}'; "
            "declare it with sensitive: true"
        )
    return value


async def _evaluate_default(frame: Frame, name: str, parameter: Parameter) -> Value:
    if not is_deferred(parameter.default):
        return Value(parameter.default)
    compute = partial(evaluation.evaluate_formula, frame, parameter.default)
    if frame.parent is None:  # the values of the top package are recorded in `RunStarted`
        return await compute()
    key = evaluation.create_decision_key(f"default {name}", parameter.default)
    return await evaluation.get_or_record_decision(frame, key, compute, replay_secrets=False)
