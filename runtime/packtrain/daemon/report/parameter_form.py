"""The form for the parameters of a start, without the value of any secret."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from packtrain.engine.scope.parameters import PROJECT_PREFIX, ParameterSource, get_parameter_source
from packtrain.engine.values.secret_registry import SecretRegistry
from packtrain.events import to_json_value
from packtrain.model import Parameter
from packtrain.model.base.template import iter_deferred
from packtrain.runtime.target_selection import RunTarget


class _Field(NamedTuple):
    name: str
    parameter: Parameter
    source: str | None
    """The origin of `value`, which applies if the user enters none. None if one is required."""
    value: Any


def build_parameter_form(selection: RunTarget) -> list[dict[str, Any]]:
    """Return one JSON object for each parameter of the package and project of `selection`."""
    fields = list(_iterate_fields(selection))
    secrets = SecretRegistry()
    for field in fields:
        if field.parameter.sensitive:
            secrets.add([field.value, field.parameter.default])
        secrets.add_from_url(str(field.value))
    return [_serialize_field(field, secrets) for field in fields]


def _serialize_field(field: _Field, secrets: SecretRegistry) -> dict[str, Any]:
    name, parameter, source, value = field
    is_hidden = parameter.sensitive or secrets.occurs_in(value) or any(iter_deferred(value))
    return {
        "name": name,
        "type": parameter.data_type and str(parameter.data_type),
        "description": parameter.description,
        "sensitive": parameter.sensitive,
        "source": source,
        "default": None if is_hidden else to_json_value(value),
    }


def _iterate_fields(selection: RunTarget) -> Iterator[_Field]:
    project = selection.project
    package = selection.package
    job_arguments = selection.job.parameters if selection.job else {}
    for name, parameter in package.parameters.items():
        yield _create_field(name, parameter, job_arguments, {})
    environment_name = project.deployment and project.deployment.env
    environment = project.environments.get(environment_name or "")
    overrides = environment.parameters if environment else {}
    for name, parameter in project.parameters.items():
        qualified_name = PROJECT_PREFIX + name
        is_shadowed = name in package.parameters
        arguments = {} if is_shadowed else job_arguments
        if qualified_name in job_arguments:
            arguments = {name: job_arguments[qualified_name]}
        field = _create_field(name, parameter, arguments, overrides)
        yield field._replace(name=qualified_name) if is_shadowed else field


def _create_field(
    name: str, parameter: Parameter, job_arguments: Mapping[str, Any], overrides: Mapping[str, Any]
) -> _Field:
    match get_parameter_source(name, parameter, job_arguments, overrides):
        case ParameterSource.ARGUMENT:
            return _Field(name, parameter, "job", job_arguments[name])
        case ParameterSource.ENVIRONMENT_VARIABLE:
            return _Field(name, parameter, "variable", None)
        case ParameterSource.ENVIRONMENT:
            return _Field(name, parameter, "environment", overrides[name])
        case ParameterSource.MISSING:
            source = "nothing" if parameter.required == "if_used" else None
            return _Field(name, parameter, source, parameter.default)
        case ParameterSource.DEFAULT:
            return _Field(name, parameter, "default", parameter.default)
