"""The interface of task plugins."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

from packtrain.contracts.context import Context
from packtrain.model import Action, Settings


class TaskType(Settings):
    """A kind of task. Its fields are its settings, with expressions already evaluated."""

    checks_in_run: ClassVar[bool] = False
    """True if `run` begins with all that `check` does, so the second validation pass skips it."""

    writes_only_through_sessions: ClassVar[bool] = False
    """True if `run` changes nothing but variables and the databases of `ctx.connection`.

    Such a task may start before its predecessors' results are stored; see `Database`.
    """

    always_fails: ClassVar[bool] = False
    """True if `run` always raises. Validation then rejects a success edge from the task."""

    async def check(self, ctx: Context) -> None:
        """Validate against external systems without changing them, and raise on a problem.

        Called before the run starts, unless validation is delayed, and again just before `run`. An
        `ExceptionGroup` reports several problems at once.
        """

    @property
    def needs_check(self) -> bool:
        """False if `check` has nothing to do, so that both calls are skipped."""
        return type(self).check is not TaskType.check

    @abstractmethod
    async def run(self, ctx: Context) -> None:
        """Do the work; raise to fail. A timeout or a cancel arrives as `CancelledError`."""

    def get_source_file(self) -> str | None:
        """Return the path of a file that contains the task's code, such as its SQL, or None.

        The engine reads it, from the deployed version if that has it, and calls `bind_source`.
        A resume notices an edit to it.
        """
        return None

    def bind_source(self, file: Path, content: bytes) -> Self:
        """Return a copy of the task that runs `content` instead of reading `file`. May block."""
        return self

    @classmethod
    def delays_successors(cls, raw_settings: Any) -> bool:
        """Return True if a task with `raw_settings` must run before successors are validated."""
        return False

    @classmethod
    def get_sent_signals(cls, raw_settings: Any) -> list[str]:
        """Return the signals that the task is known to send, for finding cycles of triggers."""
        return []

    @classmethod
    def get_inner_steps(cls, raw_settings: Any) -> dict[str, tuple[str, list[str]]]:
        """Return the type and inputs of each step in `raw_settings`, for the web page to draw.

        An input is `step` or `step.output`, and is labelled with the `progress` count of that name.
        """
        return {}

    @classmethod
    def replace_inner_step(cls, raw_settings: Any, name: str, replacement: Any) -> Any:
        """Return `raw_settings` with the step `name` replaced, for the run option `replace`.

        Raise ValueError if that step, which is one of `get_inner_steps`, cannot take `replacement`.
        """
        raise ValueError("this type of task cannot replace its steps")

    @classmethod
    def using(cls, **settings: Any) -> Action:
        """Return an action for `Task(...)`, whose `settings` may be expressions or functions."""
        return Action(cls.__name__.lower(), settings, cls)
