"""Binding of output parameters and result values to a package's variables."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from packtrain import TaskError
from packtrain.contracts import Variables
from packtrain.contracts.database_session import Parameters
from packtrain.expressions import DataType, Family, Variable
from packtrain_sql.session.interface import OutputParameter


def get_output_names(parameters: Parameters) -> list[str]:
    """Return the variable name of each `{output: name}` in `parameters`."""
    values = parameters.values() if isinstance(parameters, Mapping) else parameters
    return [value["output"] for value in values if _is_output(value)]


def bind_outputs(parameters: Parameters, variables: Variables) -> Parameters:
    """Replace each `{output: name}` in `parameters` by an `OutputParameter` of that variable."""

    def bind_value(value: Any) -> Any:
        if not _is_output(value):
            return value
        name = value["output"]
        return OutputParameter(name, _get_variable_type(name, variables), value.get("value"))

    if isinstance(parameters, Mapping):
        return {name: bind_value(value) for name, value in parameters.items()}
    return list(map(bind_value, parameters))


def assign_variable(variables: Variables, name: str, value: Any, *, allow_null: bool) -> None:
    """Set the variable `name` to the SQL `value`, converting NULLs, Booleans and decimals.

    `variables` rejects any other conversion that would change the value.
    """
    if value is None and not allow_null:
        family = _get_variable_type(name, variables).family
        if family is Family.TEXT:
            value = ""
        elif family is not Family.OBJECT:
            raise TaskError(f"cannot set {name}, which holds {family}, to NULL")
    elif isinstance(value, bool | Decimal):
        family = _get_variable_type(name, variables).family
        if family is Family.TEXT and variables[name] is not None:
            value = str(value) if isinstance(value, bool) else f"{value:f}"
        elif family in (Family.NUMBER, Family.BOOLEAN) and isinstance(value, bool):
            value = int(value)
    variables[name] = value


def _is_output(value: Any) -> bool:
    """Return True for `{output: name}`. Any other mapping is data, such as for a JSON column."""
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("output"), str)
        and value.keys() <= {"output", "value"}
    )


def _get_variable_type(name: str, variables: Variables) -> DataType:
    namespace, _, unqualified_name = name.rpartition("::")
    data_type, value = variables.read(Variable(unqualified_name, namespace or None))
    if isinstance(value, Decimal):
        # An unsized `decimal` reports the precision and scale of its current value.
        return DataType(data_type.kind)
    return data_type
