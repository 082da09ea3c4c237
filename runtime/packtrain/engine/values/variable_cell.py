"""Storage of a variable's value and of its uncommitted changes.

A write is visible at once, but is checkpointed only when its unit of work commits. A cell therefore
retains its recent changes in order, and can recompute its value without any of them.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packtrain.expressions import DataType, infer_type, types
from packtrain.model.values.increment import Increment


class Value(NamedTuple):
    """The `content` of a variable or expression, and whether it is `sensitive`."""

    content: Any
    sensitive: bool = False


@dataclass(slots=True, eq=False)
class VariableChange:
    """One write to `cell`. `recompute`, if set, derives its result from another prior value."""

    cell: VariableCell
    writer: str
    before: Value
    after: Value
    recompute: Callable[[Value], Value] | None
    committed_value: Value  # the cell's value at this point, counting only committed changes
    is_committed: bool = False
    is_overwrite: bool = False

    @property
    def is_increment(self) -> bool:
        """True if `recompute` adds the same amount to any prior value."""
        recompute = self.recompute
        if recompute is None:
            return False
        before = self.before.content
        after = self.after.content
        increment = Increment.from_difference(before, after)
        if not increment:
            return False
        return increment.matches_function(
            lambda probe: recompute(Value(probe)).content, before, after
        )

    def apply_to(self, value: Value) -> Value:
        """Return the result of this change on `value`, or `after` if it cannot be recomputed."""
        if self.recompute and value is not self.before:
            with suppress(Exception):
                return self.recompute(value)
        return self.after


@dataclass(slots=True, eq=False)
class VariableCell:
    """A variable or parameter. Its `value` includes the uncommitted changes."""

    name: str
    value: Value
    type: DataType | None = None  # None: inferred from the value
    scope: str | None = None  # the declaring path; None for a read-only cell
    sensitive: bool = False
    is_known: bool = True  # False during validation, if the value exists only at run time
    compute: Callable[[], Value] | None = None
    initial: Value = field(init=False)
    _base: Value = field(init=False)
    _changes: list[VariableChange] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.initial = self.value
        self._base = self.value

    @property
    def committed_value(self) -> Value:
        """The value that results from the committed changes alone."""
        if self._changes:
            return self._changes[-1].committed_value
        return self._base

    def get_type(self, content: Any) -> DataType:
        """Return the expression type for `content`. A `decimal` has the scale of `content`."""
        if self.type is not None and self.type != types.DECIMAL:
            return self.type
        if content is None:
            return self.type or types.STRING
        return infer_type(content)

    def write(
        self, writer: str, value: Value, recompute: Callable[[Value], Value] | None
    ) -> VariableChange:
        """Assign `value` for the task path `writer`, and return the uncommitted change."""
        change = VariableChange(self, writer, self.value, value, recompute, self.committed_value)
        self._changes.append(change)
        self.value = value
        return change

    def commit(self, changes: Collection[VariableChange]) -> None:
        """Mark `changes` as committed, and update `committed_value`."""
        for change in changes:
            change.is_committed = True
        self._update_committed_values(self._find_first_index(changes))

    def discard(self, changes: Collection[VariableChange]) -> None:
        """Remove `changes`, and replay the later ones without them."""
        start_index = self._find_first_index(changes)
        discarded = set(changes)
        value = self._changes[start_index].before
        self._changes[start_index:] = [
            change for change in self._changes[start_index:] if change not in discarded
        ]
        self._replay(start_index, value)
        self.compact()

    def reset(self, value: Value) -> None:
        """Restore the committed `value`, and replay the uncommitted changes on it."""
        self._base = value
        self._changes = [change for change in self._changes if not change.is_committed]
        self._replay(0, value)

    def compact(self) -> None:
        """Fold the leading committed changes into the base value."""
        count = 0
        for change in self._changes:
            if not change.is_committed:
                break
            count += 1
        if count:
            self._base = self._changes[count - 1].committed_value
            del self._changes[:count]

    def _find_first_index(self, changes: Collection[VariableChange]) -> int:
        missing = set(changes)
        index = len(self._changes)
        while missing:
            index -= 1
            missing.discard(self._changes[index])
        return index

    def _replay(self, start_index: int, value: Value) -> None:
        for change in self._changes[start_index:]:
            change.after = change.apply_to(value)
            change.before = value
            value = change.after
        self.value = value
        self._update_committed_values(start_index)

    def _update_committed_values(self, start_index: int) -> None:
        value = self._base
        if start_index:
            value = self._changes[start_index - 1].committed_value
        for change in self._changes[start_index:]:
            if change.is_committed:
                value = change.apply_to(value)
            change.committed_value = value


def group_by_cell(changes: Iterable[VariableChange]) -> dict[VariableCell, list[VariableChange]]:
    """Return `changes` grouped by cell, in their original order."""
    groups: dict[VariableCell, list[VariableChange]] = {}
    for change in changes:
        groups.setdefault(change.cell, []).append(change)
    return groups
