"""The errors packtrain raises. A message states the problem, its location and the fix."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal
lazy from difflib import get_close_matches

_MAX_LISTED_NAMES = 12


class PacktrainError(Exception):
    """The base class of expected errors, which are displayed without a traceback."""


class TaskError(PacktrainError):
    """Raised by a task, or by its check, to fail with a message and no traceback."""


class NotFoundError(TaskError):
    """A file, table or other input is missing. If a task creates it, delay the validation."""


class NotDefinedError(NotFoundError):
    """A package or module is missing from the project."""


class UnavailableError(TaskError):
    """A server that few tasks need is unreachable. Validation reports only a warning."""


class WorkerLostError(TaskError):
    """The process that ran a child package's tasks has died or disconnected."""


class ExpressionError(PacktrainError, ValueError):
    """An expression cannot be parsed, typed or evaluated, or a value cannot be converted."""


class UnknownNameError(PacktrainError, KeyError):
    """No variable, parameter or task has this name."""

    def __str__(self) -> str:
        return str(self.args[0])


class UnresolvedValueError(Exception):
    """Validation needs a value or a connection that only the run can provide.

    It is not a `PacktrainError`, since it reports no problem: the check is made again when the
    task runs. Plugins must let it propagate, alone or in an exception group.
    """


class RefusedError(PacktrainError):
    """A run cannot be started, resumed or found as requested. Nothing was run."""


class UnknownRunError(RefusedError):
    """No run has this id."""


class UnknownTargetError(RefusedError):
    """There is no such file, project, job or package."""


class OverlapError(RefusedError):
    """The job is running already."""


class UnfinishedRunError(RefusedError):
    """An unfinished run of the job has committed writes, which a new run could repeat."""


class DuplicateFiringError(RefusedError):
    """The job has already run for this scheduled time."""


class IdempotencyKeyError(RefusedError):
    """The idempotency key was first used for a different request."""


class DuplicateRequestError(RefusedError):
    """The request's idempotency key has the run `run_id`, which the public API returns."""

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id


class StateError(PacktrainError):
    """The state file cannot be read or written."""


class RunFailedError(PacktrainError):
    """Raised by `Result.raise_for_status` for a run that did not succeed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """One error or warning about a definition. `path` is a task path or a dotted key."""

    message: str
    path: str = ""
    file: str | None = None
    line: int | None = None
    severity: Literal["error", "warning"] = "error"
    is_transient: bool = field(default=False, repr=False)
    """True for a missing input, which may exist by the time of a run."""

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(part for part in (location, self.path, self.message) if part)


class DefinitionError(PacktrainError):
    """A package or project is malformed. `problems` lists all of its errors."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("\n".join(map(str, self.problems)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


def find_closest_name(name: object, valid_names: Iterable[str]) -> str | None:
    """Return the one of `valid_names` that `name` probably misspells, ignoring case."""
    names_by_key = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(str(name).casefold(), names_by_key, n=1)
    return names_by_key[matches[0]] if matches else None


def format_unknown_name(kind: str, name: object, valid_names: Iterable[str]) -> str:
    """Return the error message for the unknown `name` of a `kind` of object, such as "task".

    It suggests the closest of `valid_names`, or lists them if there are few.
    """
    names = list(dict.fromkeys(valid_names))
    message = f"unknown {kind} '{name}'"
    if closest_name := find_closest_name(name, names):
        return f"{message}; did you mean '{closest_name}'?"
    if 0 < len(names) <= _MAX_LISTED_NAMES:
        return f"{message}; choose from {', '.join(names)}"
    return message
