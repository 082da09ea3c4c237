"""The base class of step types."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from packtrain.model import Settings
from packtrain_flow.execution.step_context import MAIN, StepContext, StepPlan
from packtrain_flow.files import Disposition


class StepType(Settings):
    """The settings and the implementation of one type of step, such as `read` or `sort`.

    The class methods are called when the definition is loaded. Their `raw_settings` is an instance
    or an unvalidated value, which may contain unevaluated expressions.
    """

    dispositions: ClassVar[tuple[Disposition, ...]] = ("fail",)
    """The valid values of `on_error`."""
    can_truncate: ClassVar[bool] = False
    """Whether the step accepts `on_truncation`."""
    has_side_effects: ClassVar[bool] = False
    """Whether the step is useful even if no step reads its rows."""
    takes_input: ClassVar[bool] = True
    """Whether the step reads its `input`, which defaults to the previous step."""

    @classmethod
    def get_extra_inputs(cls, raw_settings: Any) -> list[Any]:
        """Return the names of the outputs that the step reads in addition to `input`."""
        return []

    @classmethod
    def get_outputs(cls, raw_settings: Any) -> Mapping[str, bool]:
        """Return, for each output other than `errors`, whether some step must read it."""
        return {MAIN: False}

    def get_write_connection(self) -> tuple[str, bool] | None:
        """Return the name of the connection that the step writes to, and its `autocommit`."""
        return None

    @abstractmethod
    async def plan(self, context: StepContext) -> StepPlan:
        """Validate the step against the inputs in `context`, its files and its databases.

        This must not modify anything, since validation calls it too.
        """

    async def check_without_inputs(self, context: StepContext) -> None:
        """Validate what needs no input schema. It replaces `plan` if an input has no plan."""


def get_raw_setting(raw_settings: Any, key: str) -> Any:
    """Return `key` of `raw_settings`, which is a mapping or a `Settings` object, or else None."""
    if isinstance(raw_settings, dict):
        return raw_settings.get(key)
    return getattr(raw_settings, key, None)


def get_with_input(raw_settings: Any) -> list[Any]:
    """Return the input that `raw_settings` names under `with`, as a list of zero or one items."""
    name = get_raw_setting(raw_settings, "with") or get_raw_setting(raw_settings, "with_")
    return [name] if name else []
