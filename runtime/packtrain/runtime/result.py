"""The outcome of a run and of its tasks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from packtrain.engine import Ledger
from packtrain.errors import RunFailedError, UnknownNameError, format_unknown_name
from packtrain.events import NO_COUNTS, Failure, RunFinished, RunStatus, TaskStatus
from packtrain.model import Secret

_MAX_SUGGESTION_CANDIDATES = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskResult:
    """The outcome of the task at `path`. `duration` is in seconds."""

    path: str
    status: TaskStatus
    duration: float
    attempts: int
    error: Failure | None
    counts: Mapping[str, int]
    """The rows of each step and output of a flow. It is empty unless the work was committed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The outcome of the run `id`. `duration` is in seconds."""

    id: str
    status: RunStatus
    duration: float
    error: Failure | None
    """The first cause of a failure."""
    variables: Mapping[str, Any] = field(repr=False)
    """The final values of the top package's variables."""
    tasks: Mapping[str, TaskResult] = field(repr=False)
    """Results by task path. The top package's name may be omitted from a path."""

    def raise_for_status(self) -> None:
        """Raise RunFailedError unless the run succeeded."""
        if self.status == "succeeded":
            return
        message = f"run {self.id} {self.status}"
        if self.error:
            message += f": {self.error}"
        error = RunFailedError(message)
        if self.error and self.error.traceback:
            error.add_note(self.error.traceback)
        raise error


def create_result(finished: RunFinished, ledger: Ledger) -> Result:
    """Return the result of the run that ended with `finished`, with its tasks from `ledger`."""
    return Result(
        id=finished.run,
        status=finished.status,
        duration=finished.duration,
        error=finished.error,
        variables=unwrap_secrets(finished.variables),
        tasks=_TaskResults(ledger, finished.path),
    )


def unwrap_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` in which each `Secret` is replaced by its value."""
    return {
        name: value.value if isinstance(value, Secret) else value for name, value in values.items()
    }


class _TaskResults(Mapping[str, TaskResult]):
    """A view of the finished tasks in `ledger`, which creates each result on access."""

    def __init__(self, ledger: Ledger, root_path: str) -> None:
        self._records = ledger.records
        self._root_path = root_path

    def __getitem__(self, path: str) -> TaskResult:
        for candidate in (path, f"{self._root_path}/{path}"):
            record = self._records.get(candidate)
            if record and record.parent and record.status:
                return TaskResult(
                    path=record.path,
                    status="restored" if record.restored else record.status,
                    duration=record.duration,
                    attempts=record.attempts,
                    error=record.error,
                    counts=record.counts if record.has_durable_success else NO_COUNTS,
                )
        valid_paths = self if len(self._records) < _MAX_SUGGESTION_CANDIDATES else ()
        raise UnknownNameError(format_unknown_name("task", path, valid_paths))

    def __iter__(self) -> Iterator[str]:
        return (path for path, record in self._records.items() if record.parent and record.status)

    def __len__(self) -> int:
        return sum(1 for _ in self)
