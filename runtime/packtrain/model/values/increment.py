"""Writes that only add to a variable.

They are stored as the amount added. A resume that repeats a task can therefore undo each one
separately, and a growing list is not stored in full at every write.
"""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any


@dataclass(frozen=True, slots=True)
class Increment:
    """A number that was added to a variable, or a suffix that was appended to it."""

    amount: Any

    @classmethod
    def from_difference(cls, before: Any, after: Any) -> Increment | None:
        """Return the increment that turns `before` into exactly `after`, or None."""
        if type(before) is not type(after) and not isinstance(before, float):
            return None
        if isinstance(before, list | str):
            is_longer = len(after) > len(before) and after[: len(before)] == before
            if is_longer:
                return cls(after[len(before) :])
        elif isinstance(before, int | float | Decimal) and not isinstance(before, bool):
            difference = after - before
            if before + difference == after:
                return cls(difference)
        return None

    def matches_function(self, function: Callable[[Any], Any], before: Any, after: Any) -> bool:
        """Return whether the pure `function` also adds `amount` to values other than `before`.

        This excludes a function such as `max`, which looks like an addition only for some inputs.
        """
        if isinstance(before, list | str):
            probes = [before[:0], self.amount]
        else:
            magnitude = abs(before) + abs(after) + 1
            probes = [before * 0, magnitude, -magnitude]
        try:
            return all(function(probe) == probe + self.amount for probe in probes)
        except Exception:
            return False
