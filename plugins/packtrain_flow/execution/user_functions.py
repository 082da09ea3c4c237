"""Loads and calls the user's Python functions for the `read` and `python` steps."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from inspect import isasyncgen, isasyncgenfunction, iscoroutinefunction, isgenerator, signature
from typing import Any

from packtrain.model import Function
from packtrain_flow.execution.step_context import StepContext

RESULT_LABEL = "the function's result"


async def load_function(
    context: StepContext, function: Function, arguments: Mapping[str, Any]
) -> Callable[..., Any]:
    """Load `function` and bind `arguments`, plus the task's context if it has a `ctx` parameter."""
    loaded_function = await context.task_context.load_function(function)
    with suppress(ValueError):  # a built-in function has no signature
        if "ctx" in signature(loaded_function).parameters:
            arguments = {"ctx": context.task_context, **arguments}
    return partial(loaded_function, **arguments)


async def call_function(context: StepContext, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with `arguments`: on the event loop if it is async, or else in a thread."""
    if iscoroutinefunction(function):
        return await function(*arguments)
    return await context.run_in_thread(function, *arguments)


async def iterate_results(context: StepContext, function: Callable[..., Any]) -> AsyncIterator[Any]:
    """Yield each item of `function` if it is a generator, or else its return value."""
    if isasyncgenfunction(function):
        result: Any = function()
    else:
        result = await call_function(context, function)
    if isgenerator(result):
        result = context.resources.iterate_in_thread(item for item in result if item is not None)
    if isasyncgen(result):
        async for item in result:
            yield item
    else:
        yield result
