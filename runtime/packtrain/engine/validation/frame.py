"""The frame in which validation evaluates a definition without running it."""

from collections import ChainMap
from collections.abc import MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Self, override

from packtrain.engine.attempt import PropagatedEvent
from packtrain.engine.frame import PLAIN_SCOPE, Frame, FrameContext
from packtrain.engine.values.variable_cell import VariableCell
from packtrain.errors import UnresolvedValueError
from packtrain.events import Event, Log


class ValidationFrame(Frame):
    """A frame that resolves names as a running one does, but has no effect on the run.

    Its variables have their initial values. The frames that it creates are of this class too.
    """

    @classmethod
    def create_scope(cls, parent: Frame) -> Self:
        """Return a frame inside `parent`, with the same path and no variables of its own."""
        return cls(parent.run, parent.package, PLAIN_SCOPE, "pass", "", parent.path, parent)

    @classmethod
    def copy_root(cls, frame: Frame) -> Self:
        """Return a frame with the identity of `frame`, which has no parent."""
        return cls(frame.run, frame.package, frame.definition, frame.kind, frame.name, frame.path)

    @property
    @override
    def running_frame(self) -> Frame:
        """The frame of the package that is being validated."""
        frame: Frame = self
        while isinstance(frame, ValidationFrame) and frame.caller:
            frame = frame.caller
        return frame

    @override
    def interruptible(self) -> AbstractContextManager[None]:
        """The whole traversal is interruptible through `running_frame`."""
        return nullcontext()

    @override
    def create_function_context(self) -> FrameContext:
        """A Python function may have side effects, so only the run calls it."""
        raise UnresolvedValueError

    @override
    def get_uncommitted_cells(self) -> MutableMapping[tuple[str, str], VariableCell]:
        return ChainMap({}, super().get_uncommitted_cells())

    @override
    def publish_decision(self, event: Event) -> None:
        """Discard `event`, since the run makes the decision again with the actual values."""

    @override
    def publish_log(self, event: Log) -> None:
        """Keep only warnings, which the validator reports as problems."""
        if event.level == "warning":
            self.attempt.log_events.append(PropagatedEvent("warning", self, event.message))
