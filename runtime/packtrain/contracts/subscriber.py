"""The interface of subscriber plugins."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from packtrain.events import Event
from packtrain.model import Settings


@dataclass(frozen=True, slots=True, kw_only=True)
class Gap:
    """A subscription lost events for `reason`. Their numbers are in the given range, if stored."""

    reason: str
    first_sequence: int | None = None
    last_sequence: int | None = None


class Subscriber(Settings):
    """Receives every event of a run, in order. Its fields are its settings."""

    durable: ClassVar[bool] = False
    """A durable subscriber is awaited before a successor starts; its failure fails the run."""

    when_full: ClassVar[Literal["wait", "drop"]] = "wait"
    """When a non-durable subscriber's buffer is full: block the run, or drop and count events."""

    deadline: ClassVar[float] = 10.0
    """Seconds that a non-durable subscriber may take per event before the run disables it."""

    @abstractmethod
    async def handle(self, event: Event) -> None:
        """Process one `event`."""

    async def handle_batch(self, events: Sequence[Event]) -> None:
        """Process `events` in order. A durable subscriber overrides this to commit them once."""
        for event in events:
            await self.handle(event)

    async def handle_gap(self, gap: Gap) -> None:
        """React to events that a subscription has lost. The runtime has logged a warning."""

    def resolve_paths(self, project_directory: Path) -> Self:
        """Resolve each `Path` setting against `project_directory` in place, and return `self`."""
        for name, value in self:
            if isinstance(value, Path):
                setattr(self, name, project_directory / value.expanduser())
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """Allow assignment: unlike other settings, a subscriber may have mutable state."""
        object.__setattr__(self, name, value)
