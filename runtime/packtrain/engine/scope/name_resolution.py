"""Resolving the names of variables and parameters in a frame, and evaluating expressions there."""

import re
from collections.abc import Iterator, Mapping
from inspect import iscoroutinefunction

from packtrain.engine.frame import Frame
from packtrain.engine.scope.system_variables import SYSTEM_VARIABLES
from packtrain.engine.values.variable_cell import Value, VariableCell
from packtrain.errors import (
    ExpressionError,
    TaskError,
    UnknownNameError,
    UnresolvedValueError,
    format_unknown_name,
)
from packtrain.expressions import Column, DataType, Expr, Reference, Variable, coerce, freeze
from packtrain.model.base.field_types import Deferred

_FUNCTION_CALL_PATTERN = r"\w\s*\("
_MAX_QUOTED_LENGTH = 200


def parse_reference(name: str) -> Variable:
    """Parse `name` as Python code and settings write it: `rows` or `System::StartTime`."""
    namespace, _, bare_name = name.rpartition("::")
    return Variable(bare_name, namespace or None)


def get_cell(frame: Frame, reference: Reference) -> VariableCell:
    """Return what `find_cell` finds, or raise an error that suggests similar names."""
    if isinstance(reference, Column):
        raise ExpressionError(
            f"'{reference}' would be a column, and there are none here; "
            f'write @{reference} for a variable or "{reference}" for text'
        )
    cell = find_cell(frame, reference)
    if cell is None:
        prefix = "" if reference.namespace in (None, "User") else f"{reference.namespace}::"
        known_names = _iterate_names(frame, prefix)
        raise UnknownNameError(
            format_unknown_name("variable", prefix + reference.name, known_names)
        )
    return cell


def find_cell(frame: Frame, reference: Variable) -> VariableCell | None:
    """Return the variable or parameter that `reference` means in `frame`, or None.

    A name without a namespace is looked up in the package's variables, its parameters, the
    callers' variables, the project's parameters and the system variables, in that order.
    """
    name, namespace = reference
    package = frame.package
    match namespace:
        case None:
            return (
                _find_variable(frame, name, package.caller)
                or package.parameters.get(name)
                or _find_variable(package.caller, name)
                or package.project_parameters.get(name)
                or find_cell(frame, Variable(name, "System"))
            )
        case "User":
            return _find_variable(frame, name)
        case "$Package":
            return package.parameters.get(name)
        case "$Project":
            return package.project_parameters.get(name)
        case "System" if name in SYSTEM_VARIABLES:
            return VariableCell(f"System::{name}", Value(SYSTEM_VARIABLES[name](frame)))
    return _find_variable(frame, f"{namespace}::{name}")


def get_visible_variables(frame: Frame | None) -> dict[str, VariableCell]:
    """Return the variables of `frame` and its ancestors. An inner one shadows an outer one."""
    cells: dict[str, VariableCell] = {}
    while frame is not None:
        if frame.variables:
            cells = frame.variables | cells
        frame = frame.parent
    return cells


def read_cell(cell: VariableCell) -> Value:
    """Return the value of `cell`, or raise `UnresolvedValueError` if validation cannot know it."""
    if not cell.is_known:
        raise UnresolvedValueError
    if cell.compute:
        return cell.compute()
    return cell.value


def get_result_type(frame: Frame, expression: Expr) -> DataType | None:
    """Type-check `expression`. Return None if it reads a value whose type is unknown."""
    try:
        cells = [get_cell(frame, reference) for reference in expression.references]
        return expression.check([_get_cell_type(cell) for cell in cells]).type
    except UnresolvedValueError:
        return None
    except (ExpressionError, UnknownNameError) as error:
        raise _create_expression_error(error, expression) from None


def evaluate_inline(frame: Frame, formula: Deferred) -> Value:
    """Evaluate `formula` in the current thread, for a caller that cannot await."""
    if isinstance(formula, Expr):
        return BoundExpression(frame, formula).evaluate()
    context = frame.create_function_context()
    if iscoroutinefunction(formula):
        raise TaskError("a function that computes a variable cannot be async; use a task")
    return context.wrap_value(formula(context))


def coerce_value(frame: Frame, cell: VariableCell, value: Value) -> Value:
    """Convert `value` to the type of `cell`, and register it for masking if it is sensitive."""
    secrets = frame.run.secrets
    is_sensitive = value.sensitive or cell.sensitive
    try:
        content = coerce(value.content, cell.type) if cell.type else freeze(value.content)
    except ExpressionError as error:
        reason = f"the value is not a valid {cell.type}" if is_sensitive else error
        raise ExpressionError(f"cannot set {cell.name}: {reason}") from None
    if cell.sensitive or (is_sensitive and not secrets.occurs_in(content)):
        secrets.add(content, derived=not cell.sensitive)
    return Value(content, is_sensitive)


class BoundExpression:
    """`expression` with a snapshot of the values that its references have in `frame`."""

    def __init__(self, frame: Frame, expression: Expr) -> None:
        self._frame = frame
        self._expression = expression
        try:
            self._cells = [get_cell(frame, reference) for reference in expression.references]
            self._values = list(map(read_cell, self._cells))
        except UnresolvedValueError, ExpressionError, UnknownNameError:
            get_result_type(frame, expression)  # its errors quote the expression
            raise

    def depends_on(self, cell: VariableCell) -> bool:
        return cell in self._cells

    def evaluate(self, overrides: Mapping[VariableCell, Value] | None = None) -> Value:
        """Evaluate on the snapshot, with the values in `overrides` taking precedence."""
        cells = self._cells
        values = self._values
        if overrides:
            values = list(map(overrides.get, cells, values, strict=True))
        contents = [value.content for value in values]
        types = list(map(VariableCell.get_type, cells, contents, strict=True))
        secret_names = [
            cell.name for cell, value in zip(cells, values, strict=True) if value.sensitive
        ]
        try:
            result = self._expression.evaluate(types, contents)
        except (ValueError, ArithmeticError) as error:
            get_result_type(self._frame, self._expression)  # a type error takes precedence
            reason = str(error)
            if secret_names:
                reason = f"cannot be evaluated with the value of {secret_names[0]}"
            raise _create_expression_error(reason, self._expression) from None
        if secret_names:
            self._register_secret(result, values)
        return Value(result, bool(secret_names))

    def _register_secret(self, result: object, values: list[Value]) -> None:
        """Without a function call, a secret occurs unchanged in `result` and is masked already."""
        secrets = self._frame.run.secrets
        text = self._expression.text
        if re.search(_FUNCTION_CALL_PATTERN, text) or not secrets.occurs_in(result):
            public_contents = [value.content for value in values if not value.sensitive]
            secrets.add(result, derived=True, public_parts=[text, public_contents])


def _find_variable(
    frame: Frame | None, name: str, boundary: Frame | None = None
) -> VariableCell | None:
    """Search `frame` and its ancestors, up to and excluding `boundary`."""
    while frame is not None and frame is not boundary:
        cell = frame.variables.get(name)
        if cell is not None:
            return cell
        frame = frame.parent
    return None


def _iterate_names(frame: Frame, prefix: str) -> Iterator[str]:
    """Yield the names to suggest for an unknown one with the namespace `prefix`."""
    yield from get_visible_variables(frame)
    if prefix in ("", "$Package::"):
        yield from (prefix + name for name in frame.package.parameters)
    if prefix in ("", "$Project::"):
        yield from (prefix + name for name in frame.package.project_parameters)
    if prefix == "System::":
        yield from (prefix + name for name in SYSTEM_VARIABLES)


def _get_cell_type(cell: VariableCell) -> DataType:
    if cell.type is None:
        return cell.get_type(read_cell(cell).content)
    return cell.get_type(cell.value.content)


def _create_expression_error(reason: object, expression: Expr) -> ExpressionError:
    return ExpressionError(f"{reason} (in {expression.text.strip()[:_MAX_QUOTED_LENGTH]})")
