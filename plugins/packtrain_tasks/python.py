"""The `python` task."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from inspect import isasyncgen, isawaitable, iscoroutinefunction, isfunction, isgenerator, signature
from types import TracebackType
from typing import Any

from packtrain import Context, TaskError, TaskType
from packtrain.expressions import freeze
from packtrain.model import Function


class Python(TaskType):
    """Calls `function(ctx, **arguments)`: on the loop if it is async, or else in a thread."""

    short_form = "function"

    function: Function
    arguments: Mapping[str, Any] | None = None

    @cached_property
    def needs_check(self) -> bool:
        if isinstance(self.function, str) or self.arguments:
            return True
        return not _takes_one_argument(self.function)

    async def check(self, ctx: Context) -> None:
        with _TracebackTrimmer():
            function = await ctx.load_function(self.function)
        if self.arguments or not _takes_one_argument(function):
            self._check_signature(function, ctx)

    def _check_signature(self, function: Callable[..., Any], ctx: Context) -> None:
        try:
            signature(function).bind(ctx, **(self.arguments or {}))
        except TypeError as error:
            name = getattr(function, "__name__", "the function")
            argument_names = ", ".join(["ctx", *(self.arguments or ())])
            raise TaskError(f"cannot call {name}({argument_names}): {error}") from None
        except ValueError:
            return  # a built-in may have no signature

    async def run(self, ctx: Context) -> None:
        with _TracebackTrimmer():
            function = await ctx.load_function(self.function)
            if self.arguments:  # frozen, since later iterations and runs get the same objects
                function = partial(function, **freeze(dict(self.arguments)))
            if iscoroutinefunction(function):
                await function(ctx)
                return
            result = await ctx.in_thread(function, ctx)
            if isawaitable(result):
                await result
        if isgenerator(result) or isasyncgen(result):
            raise TaskError("the function has a yield, so calling it does nothing")


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    """Detect the common case, much faster than `signature` does."""
    if not isfunction(function) or hasattr(function, "__wrapped__"):
        return False
    code = function.__code__
    return code.co_argcount == 1 and code.co_kwonlyargcount == 0


class _TracebackTrimmer:
    """Removes this module's frame from a traceback. `contextmanager` would add its own frames."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error and traceback:
            error.__traceback__ = traceback.tb_next
