"""Declaring the variables of a frame, restoring them from the ledger, and writing to them."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from packtrain.engine.frame import Frame
from packtrain.engine.ledger.write_history import MISSING
from packtrain.engine.scope import evaluation
from packtrain.engine.scope.name_resolution import (
    BoundExpression,
    coerce_value,
    evaluate_inline,
    find_cell,
    get_cell,
    get_result_type,
    get_visible_variables,
    parse_reference,
    read_cell,
)
from packtrain.engine.values.variable_cell import Value, VariableCell, VariableChange
from packtrain.errors import ExpressionError, TaskError, UnresolvedValueError
from packtrain.expressions import Expr, Family, Variable
from packtrain.model import Variable as Declaration
from packtrain.model.base.field_types import Deferred, is_deferred

VARIABLE_PARAMETER_PREFIX = "Variable::"
"""The prefix of a parameter that overrides the initial value of a top package's variable."""


async def declare_variables(frame: Frame) -> None:
    """Create the variables that the definition of `frame` declares, with their restored values."""
    declarations = frame.definition.variables
    # The ledger has no writes of an open transaction, so a retry in it must reuse the cells.
    uncommitted_cells = frame.get_uncommitted_cells()
    writable_cells = {}
    for name, declaration in declarations.items():
        cell = _find_outer_cell(frame, name) if declaration.inherit else None
        if cell is None:
            cell = uncommitted_cells.get((frame.path, name))
        if cell is None:
            cell = _create_cell(frame, name, declaration)
            if cell.scope:
                writable_cells[frame.path, name] = cell
        frame.variables[name] = cell
    # All cells exist by now, so one initial value may read another.
    for cell in writable_cells.values():
        try:
            cell.initial = await _get_initial_value(frame, cell, declarations[cell.name])
        except UnresolvedValueError:
            cell.is_known = False
        cell.compute = None
        restore_variable(frame, cell)
    uncommitted_cells.update(writable_cells)


def restore_variable(frame: Frame, cell: VariableCell) -> None:
    """Set `cell` to its last value in the ledger, or to its initial value."""
    with frame.run.variable_lock:
        cell.reset(coerce_value(frame, cell, _get_recorded_value(frame, cell)))


def rewind_variables(loop_pass: Frame) -> None:
    """Give a repeated `loop_pass` private copies of the variables that later passes overwrote."""
    writes = loop_pass.run.ledger.writes
    for name, cell in get_visible_variables(loop_pass).items():
        if isinstance(cell.compute, _Computation):  # it must read those copies
            copy = replace(cell)
            copy.compute = _Computation(loop_pass, copy, cell.compute.formula)
            loop_pass.variables[name] = copy
        elif cell.scope and writes.is_overwritten_after((cell.scope, cell.name), loop_pass.path):
            value = _get_recorded_value(loop_pass, cell, as_of=loop_pass.path)
            copy = VariableCell(name, value, cell.type, loop_pass.path, cell.sensitive)
            loop_pass.variables[name] = copy
            restore_variable(loop_pass, copy)


def revert_variables(frame: Frame) -> None:
    """Undo, in the ancestors of a retried `frame`, the writes of the tasks that it will repeat."""
    ledger = frame.run.ledger
    if frame.transaction and ledger.repeated_paths:
        frame.transaction.discard_writes_of(set(ledger.repeated_paths))
    ancestor = frame.parent
    while ancestor and ledger.reverted_variables:
        for name, cell in ancestor.variables.items():
            if cell.scope == ancestor.path and (ancestor.path, name) in ledger.reverted_variables:
                restore_variable(ancestor, cell)
        ancestor = ancestor.parent


def get_writable_cell(frame: Frame, name: str) -> VariableCell:
    """Return the variable `name`, or raise if `frame` may not write to it."""
    if frame.has_ended:
        raise TaskError(f"cannot set {name}: this context belongs to a task that has ended")
    cell = get_cell(frame, parse_reference(name))
    if cell.scope is None:
        reason = "is computed by its expression" if cell.compute else "is read-only"
        raise TaskError(f"cannot set {name}: it {reason}; declare a variable to hold the value")
    return cell


def write_variable(
    frame: Frame, cell: VariableCell, compute: Callable[[Value], Value], *, pure: bool
) -> VariableChange:
    """Atomically set `cell` to `compute(current value)`.

    A `pure` function is applied again if an earlier write to the cell is discarded.
    """

    def compute_coerced(current: Value) -> Value:
        return coerce_value(frame, cell, compute(current))

    recompute = compute_coerced if pure else None
    with frame.run.variable_lock:
        return cell.write(frame.path, compute_coerced(cell.value), recompute)


def assign_variable(frame: Frame, name: str, formula: Deferred) -> VariableChange:
    """Atomically set the variable `name` to the result of `formula`."""
    cell = get_writable_cell(frame, name)
    with frame.run.variable_lock:
        if not isinstance(formula, Expr):
            return write_variable(
                frame, cell, lambda _: evaluate_inline(frame, formula), pure=False
            )
        expression = BoundExpression(frame, formula)
        reads_target = expression.depends_on(cell)
        change = write_variable(
            frame, cell, lambda current: expression.evaluate({cell: current}), pure=reads_target
        )
        change.is_overwrite = not reads_target
        return change


def check_assignment(frame: Frame, name: str, formula: Deferred | None) -> None:
    """Raise if the variable `name` is not writable, or cannot hold the type of `formula`."""
    target = get_writable_cell(frame, name).type
    source = get_result_type(frame, formula) if isinstance(formula, Expr) else None
    if source is None or target is None or Family.OBJECT in (source.family, target.family):
        return
    if source.family is not target.family:
        raise ExpressionError(
            f"cannot set {name}, which holds {target.family}, to {source.family}; add a cast"
        )


def _get_recorded_value(frame: Frame, cell: VariableCell, as_of: str | None = None) -> Value:
    """Return the ledger's value of `cell`, at the end or at the loop pass `as_of`."""
    stored, increments = frame.run.ledger.writes.get_value((str(cell.scope), cell.name), as_of)
    value = cell.initial if stored is MISSING else frame.run.restore_value(stored)
    if not increments or value.content is None:
        return value
    start = value.content
    if isinstance(start, list):
        start = list(start)
    return Value(reduce(operator.iadd, increments, start), value.sensitive)


def _find_outer_cell(frame: Frame, name: str) -> VariableCell | None:
    if frame.parent is None:
        return None
    reference = parse_reference(name)
    return find_cell(frame.parent, Variable(reference.name, reference.namespace or "User"))


def _create_cell(frame: Frame, name: str, declaration: Declaration) -> VariableCell:
    initial = None if is_deferred(declaration.value) else declaration.initial_value
    cell = VariableCell(
        name, Value(initial), declaration.data_type, frame.path, declaration.sensitive
    )
    if declaration.expr is not None:
        cell.scope = None
        cell.compute = _Computation(frame, cell, declaration.expr)
    elif is_deferred(declaration.value) or declaration.from_parent:
        cell.compute = partial(_raise_uninitialized, name)
    return cell


def _raise_uninitialized(name: str) -> Value:
    raise ExpressionError(f"{name} has no value yet; declare it above the variable that reads it")


async def _get_initial_value(frame: Frame, cell: VariableCell, declaration: Declaration) -> Value:
    if frame.definition is frame.package.definition:
        override = frame.package.parameters.get(VARIABLE_PARAMETER_PREFIX + cell.name)
        if override:
            return override.value
    if not declaration.from_parent and not is_deferred(declaration.value):
        return cell.initial
    compute = partial(_compute_initial_value, frame, declaration)
    definition = [declaration.from_parent, declaration.value]
    key = evaluation.create_decision_key(f"initial {cell.name}", definition)
    return await evaluation.get_or_record_decision(frame, key, compute, replay_secrets=False)


async def _compute_initial_value(frame: Frame, declaration: Declaration) -> Value:
    if declaration.from_parent and frame.parent:
        return read_cell(get_cell(frame.parent, parse_reference(declaration.from_parent)))
    return await evaluation.evaluate_tree(frame, declaration.initial_value)


class _Computation:
    """Evaluates `formula` in `frame` at each read of the computed variable `cell`."""

    def __init__(self, frame: Frame, cell: VariableCell, formula: Deferred) -> None:
        self.formula = formula
        self._frame = frame
        self._cell = cell
        self._is_running = False

    def __call__(self) -> Value:
        with self._frame.run.variable_lock:
            if self._is_running:
                raise ExpressionError(f"the variable {self._cell.name} depends on itself")
            self._is_running = True
            try:
                value = evaluate_inline(self._frame, self.formula)
            finally:
                self._is_running = False
        return coerce_value(self._frame, self._cell, value)
