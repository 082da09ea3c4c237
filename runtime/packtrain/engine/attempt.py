"""The outcome of one attempt of a frame, and the limits that decide on another."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from packtrain.events import NO_COUNTS, Failure
from packtrain.model.package import HandlerEvent


@dataclass(slots=True, eq=False)
class PropagatedEvent[SourceFrame]:
    """An event that propagates from the frame `source` through the handlers of its ancestors."""

    event: HandlerEvent
    source: SourceFrame
    message: str = ""
    failure: Failure | None = None
    triggers_handlers: bool = True
    """False once it has left a handler, whose events start no other handlers."""
    absorbed: bool = False
    """True for an error whose propagation ended without failing the run."""
    counted_up_to: str | None = None
    """The path of the outermost frame that counts this error against its `max_errors`."""


@dataclass(slots=True)
class Limits:
    """A frame's `retries`, `max_errors` and `timeout`, evaluated at its first attempt."""

    retries_left: int = 0
    max_errors: int = 1
    timeout: float | None = None


@dataclass(slots=True, eq=False)
class Attempt[SourceFrame]:
    """The errors and events of attempt `number`, which counts from 1. It is 0 before the first."""

    number: int = 0
    errors: list[PropagatedEvent[SourceFrame]] = field(default_factory=list)
    """Those of the frame and its descendants that count against `max_errors`."""
    deferred_events: list[PropagatedEvent[SourceFrame]] = field(default_factory=list)
    """Events that propagate further only if this attempt is the last."""
    log_events: list[PropagatedEvent[SourceFrame]] = field(default_factory=list)
    """The frame's log lines, which reach the handlers after it releases its slot and locks."""
    forced_failure: Failure | None = None
    """Fails the frame, whatever its `max_errors`."""
    participant_failure: Failure | None = None
    """A descendant's failure, which aborts the transaction unless the frame is retried."""
    is_incomplete: bool = False
    """True if some of the frame's work was cancelled or never started."""
    deadline: float | None = None
    """The timestamp of its timeout, if it continues an attempt that was suspended."""
    counts: Mapping[str, int] = NO_COUNTS
    """The totals that the task last reported."""
    required_sequence_number: int = 0
    """The last event that must be stored before it has an effect that no rollback undoes."""
    has_waited: bool = False
    """True once it has begun to wait for a signal or an approval."""

    @property
    def cause(self) -> Failure | None:
        """The failure that is reported for the frame."""
        if self.errors:
            return self.errors[0].failure
        return self.forced_failure

    def fail(self, failure: Failure | None) -> None:
        """Set `forced_failure`, unless it is set."""
        if self.forced_failure is None:
            self.forced_failure = failure

    def mark_incomplete(self) -> None:
        self.is_incomplete = True

    def take_pending_events(self) -> list[PropagatedEvent[SourceFrame]]:
        """Remove and return the log events and the deferred events."""
        pending_events = self.log_events + self.deferred_events
        self.log_events = []
        self.deferred_events = []
        return pending_events
