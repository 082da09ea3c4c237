"""Committing and discarding writes to variables."""

from packtrain.engine.run_state import RunState
from packtrain.engine.values.variable_cell import Value, VariableChange, group_by_cell
from packtrain.events import Write
from packtrain.model.values.increment import Increment


async def commit_variables(run: RunState, changes: list[VariableChange]) -> tuple[Write, ...]:
    """Commit `changes`. The caller must publish the returned writes before any await."""
    if not changes:
        return ()
    async with run.commit_lock:
        writes = save_changes(run, changes)
        compact_cells(run, changes)
    return writes


def discard_changes(run: RunState, changes: list[VariableChange]) -> None:
    """Undo `changes`, and apply the later writes to the same variables again."""
    with run.variable_lock:
        for cell, cell_changes in group_by_cell(changes).items():
            cell.discard(cell_changes)


def save_changes(run: RunState, changes: list[VariableChange]) -> tuple[Write, ...]:
    """Mark `changes` as committed, and return one `Write` for each variable.

    They can still be discarded until `compact_cells` is called.
    """
    writes = []
    with run.variable_lock:
        for cell, cell_changes in group_by_cell(changes).items():
            previous = cell.committed_value
            cell.commit(cell_changes)
            value = _get_stored_value(run, previous, cell_changes)
            is_overwrite = any(change.is_overwrite for change in cell_changes)
            last_writer = cell_changes[-1].writer
            writes.append(Write(str(cell.scope), cell.name, value, last_writer, is_overwrite))
    return tuple(writes)


def compact_cells(run: RunState, changes: list[VariableChange]) -> None:
    """Drop the committed history of the variables that `changes` wrote."""
    with run.variable_lock:
        for cell in group_by_cell(changes):
            cell.compact()


def _get_stored_value(run: RunState, previous: Value, changes: list[VariableChange]) -> object:
    """Return the increment over `previous` if `changes` only add, and otherwise the value."""
    current = changes[0].cell.committed_value
    if not current.sensitive and all(change.is_increment for change in changes):
        increment = Increment.from_difference(previous.content, current.content)
        if increment and not run.secrets.occurs_in(increment.amount):
            return increment
    return run.protect_value(current)
