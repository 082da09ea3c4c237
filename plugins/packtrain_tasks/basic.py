"""The `log`, `fail` and `set` tasks."""

from collections.abc import Mapping

from packtrain import Context, TaskError, TaskType
from packtrain.events import Level
from packtrain.model import Formula, Text


class Log(TaskType):
    """Writes a line to the log."""

    short_form = "message"

    message: Text
    level: Level = "info"

    async def run(self, ctx: Context) -> None:
        ctx.log.write(self.level, self.message, {})


class Fail(TaskType):
    """Fails, with a message."""

    short_form = "message"
    always_fails = True

    message: Text

    async def run(self, ctx: Context) -> None:
        raise TaskError(self.message)


class Set(TaskType):
    """Assigns expressions to variables, in order. Each assignment is atomic."""

    whole_form = "assignments"

    assignments: Mapping[str, Formula]

    async def check(self, ctx: Context) -> None:
        errors = []
        for name, formula in self.assignments.items():
            try:
                ctx.variables.check(name, formula)
            except Exception as error:
                errors.append(error)
        if errors:
            raise ExceptionGroup("assignments", errors)

    async def run(self, ctx: Context) -> None:
        for name, formula in self.assignments.items():
            ctx.variables.assign(name, formula)
