"""The recorded variable writes of a run, and the values that result from them."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from packtrain.events import Write
from packtrain.model.values.increment import Increment

MISSING: Any = object()

type Variable = tuple[str, str]
"""The path that declares it, and its name."""


@dataclass(slots=True, eq=False)
class SavedWrite:
    """One recorded write of `value` to `variable`, by the task whose path is `writer`."""

    variable: Variable
    value: Any
    writer: str
    is_overwrite: bool
    is_valid: bool = True


class WriteHistory:
    """The recorded writes of each variable, oldest first."""

    def __init__(self) -> None:
        self._history: dict[Variable, list[SavedWrite]] = {}
        self._pass_indexes: dict[Variable, dict[str, _PassIndex]] = {}

    def add(self, write: Write) -> SavedWrite:
        """Append `write` to the history of its variable, and return the new entry."""
        saved_write = SavedWrite(
            (write.scope, write.name), write.value, write.writer, write.is_overwrite
        )
        self._history.setdefault(saved_write.variable, []).append(saved_write)
        return saved_write

    def invalidate(self, saved_write: SavedWrite) -> None:
        """Invalidate `saved_write`, whose writer runs again."""
        saved_write.is_valid = False
        self._pass_indexes.pop(saved_write.variable, None)

    def get_value(self, variable: Variable, as_of: str | None = None) -> tuple[Any, list[Any]]:
        """Return the last valid assignment to `variable`, or `MISSING`, and the later increments.

        If `as_of` is the path of a loop pass, the writes of later passes are ignored.
        """
        history = self._history.get(variable, ())
        increments: list[Any] = []
        loop = ""
        number = 0
        end = len(history)
        if as_of:
            loop, number = _split_pass_path(as_of)
            end = self._get_pass_index(variable, loop).get_end_index(number)
        for index in reversed(range(end)):
            saved_write = history[index]
            if not saved_write.is_valid or (
                as_of and _get_pass_number(saved_write.writer, loop) > number
            ):
                continue
            if not isinstance(saved_write.value, Increment):
                return saved_write.value, increments[::-1]
            increments.append(saved_write.value.amount)
        return MISSING, increments[::-1]

    def is_overwritten_after(self, variable: Variable, loop_pass: str) -> bool:
        """Return whether a pass after the path `loop_pass` overwrote `variable`."""
        loop, number = _split_pass_path(loop_pass)
        if variable not in self._history:
            return False
        return self._get_pass_index(variable, loop).last_overwriting_pass > number

    def _get_pass_index(self, variable: Variable, loop: str) -> _PassIndex:
        pass_index = self._pass_indexes.setdefault(variable, {}).setdefault(loop, _PassIndex())
        pass_index.update(self._history.get(variable, []), loop)
        return pass_index


@dataclass(slots=True)
class _PassIndex:
    """An index of one variable's writes by loop pass, so that a repeated pass avoids a scan."""

    indexed_count: int = 0
    last_overwriting_pass: int = 0
    numbers: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """For each of the ascending `numbers`, the history index after the last write up to it."""

    def update(self, history: list[SavedWrite], loop: str) -> None:
        """Index the new entries of `history` by their pass of `loop`."""
        for saved_write in history[self.indexed_count :]:
            self.indexed_count += 1
            if not saved_write.is_valid:
                continue
            number = _get_pass_number(saved_write.writer, loop)
            if saved_write.is_overwrite:
                self.last_overwriting_pass = max(self.last_overwriting_pass, number)
            index = bisect_right(self.numbers, number - 1)
            self.numbers[index:] = [number]
            self.ends[index:] = [self.indexed_count]

    def get_end_index(self, number: int) -> int:
        """Return the history index after the last write of the passes up to `number`."""
        count = bisect_right(self.numbers, number)
        if not count:
            return 0
        return self.ends[count - 1]


def _split_pass_path(loop_pass: str) -> tuple[str, int]:
    loop, _, number = loop_pass[:-1].rpartition("[")
    return loop, int(number)


def _get_pass_number(path: str, loop: str) -> int:
    """Return the number of the pass of `loop` that contains `path`, or 0 if none does."""
    suffix = path.removeprefix(f"{loop}[")
    if suffix == path:
        return 0
    return int(suffix.partition("]")[0])
