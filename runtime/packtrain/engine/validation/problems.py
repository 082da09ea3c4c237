"""Converting the exceptions of a check into problems."""

import re

from packtrain.engine.failures import create_failure
from packtrain.engine.frame import Frame
from packtrain.errors import (
    NotDefinedError,
    NotFoundError,
    Problem,
    UnavailableError,
    UnresolvedValueError,
)
from packtrain.model.base.source_location import SourceLocation

_INTERPOLATION_PATTERN = re.compile(r"(?:^|[\s/\\'])@[\w\[]|\$\{|\{\{")


def is_unresolved(error: BaseException) -> bool:
    """Return whether `error` is an `UnresolvedValueError`, or was raised to wrap one."""
    context: BaseException | None = error
    # `from None` marks a replacement, as when a type error is found in an unresolved expression.
    while context and not isinstance(context, UnresolvedValueError):
        context = context.__cause__
    return context is not None


def create_problem(frame: Frame, error: BaseException, location: SourceLocation) -> Problem:
    """Return `error` as a problem of `frame`, whose definition is at `location`."""
    message = create_failure(frame, error).message
    may_appear_later = False
    if isinstance(error, NotFoundError):
        may_appear_later = not isinstance(error, NotDefinedError)
        message += _get_not_found_hint(message, may_appear_later)
    file, line = location
    return Problem(
        message=message,
        path=frame.path,
        file=file,
        line=line,
        is_transient=may_appear_later,
        severity="warning" if isinstance(error, UnavailableError) else "error",
    )


def _get_not_found_hint(message: str, may_appear_later: bool) -> str:
    has_suggestion = message.endswith("?")
    if _INTERPOLATION_PATTERN.search(message):
        hint = "text is never interpolated, so to use a variable write {expr: ...}"
    elif has_suggestion and not may_appear_later:
        return ""
    else:
        hint = "if an earlier task creates it, set delay_validation: true"
    if has_suggestion:
        return f" {hint[0].upper()}{hint[1:]}"
    return f"; {hint}"
