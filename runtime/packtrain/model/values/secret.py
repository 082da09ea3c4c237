"""The wrapper that marks a value as sensitive."""

from dataclasses import dataclass
from typing import Any

MASK = "***"


@dataclass(frozen=True, slots=True, repr=False)
class Secret:
    """A sensitive `value` that is written to or read from the journal. It prints as `MASK`."""

    value: Any

    def __repr__(self) -> str:
        return MASK
