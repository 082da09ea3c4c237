"""The messages between a parent and its child process. The receiver dispatches on their type.

To forward another `Context` method, add a message here, send it from `ContextProxy` and handle it
in `ContextServer.dispatch`.
"""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, dataclass_transform

from packtrain.contracts import Connection, FileListing, FileState, Phase, TaskType
from packtrain.contracts.coordination import Decision
from packtrain.events import Level
from packtrain.expressions import DataType, Variable
from packtrain.loading.python_sources import PythonSources
from packtrain.model import Formula, PathResolver
from packtrain.model.values.increment import Increment
lazy from packtrain.file_changes import FileChange, FileVersion

type Namespace = Literal["parameters", "variables"]


@dataclass_transform(frozen_default=True)
class Message[Reply]:
    """A message whose reply has the type `Reply`. Every subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(cls, frozen=True, eq=False, repr=False)


class Envelope(NamedTuple):
    """A `message` that belongs to the parent's call `call_id`, in either direction."""

    call_id: int
    message: Message[Any]


# From the parent to the child.


class SetEnvironment(Message[None]):
    """Adopt the launcher's current environment, which may be newer than the fork server's."""

    variables: dict[str, str]
    working_directory: str
    import_path: list[str]


class ContextAttributes(NamedTuple):
    """The attributes of a `Context` that are constant during a task, and so are copied."""

    run_id: str
    path: str
    attempt: int
    project_directory: Path
    code_directory: Path
    locator: PathResolver
    redirection: Mapping[str, Any]


class ExecuteTask(Message[None]):
    """Call the method `phase` of `task` with a context of the `ContextProxy` class `proxy_type`."""

    task: TaskType
    phase: Phase
    proxy_type: type[Any]
    attributes: ContextAttributes
    traceparent: str | None
    """The trace context of the task's span, if the run is traced."""


class CallFunction(Message[Any]):
    """Await `function(parent, *arguments)`, where `parent` is a `ParentClient`."""

    function: Callable[..., Coroutine[Any, Any, Any]]
    arguments: tuple[Any, ...]


# From the child to the parent: logging and secrets. Most messages from here on call the `Context`
# method of a similar name.


class ReportProgress(Message[None]):
    counts: dict[str, int]


class WriteLog(Message[None]):
    level: Level
    text: str
    fields: Mapping[str, Any]


class WaitForLogCapacity(Message[None]):
    pass


class IsSecret(Message[bool]):
    text: str


class MaskValues(Message[None]):
    values: list[str]


class ReserveMemory(Message[int]):
    byte_count: int


class ReleaseMemory(Message[None]):
    byte_count: int


# Parameters and variables.


class GetValue(Message[Any]):
    namespace: Namespace
    name: str


class ListNames(Message[list[str]]):
    namespace: Namespace


class SetVariable(Message[None]):
    name: str
    value: Any


class AssignVariable(Message[None]):
    name: str
    formula: Formula


class CheckVariable(Message[None]):
    name: str
    formula: Formula | None


class ReadReference(Message[tuple[DataType, Any]]):
    reference: Variable


class BeginUpdate(Message[Any]):
    """Read a variable, and record its value for the next `CompareAndSwap` of `thread_id`."""

    name: str
    thread_id: int


class CompareAndSwap(Message[tuple[bool, Any]]):
    """Write `new_value` if the variable is unchanged since `BeginUpdate`.

    The reply is whether it was written, and the stored value. The engine may have to repeat the
    update after the child has exited, so `replay` is the increment, or else the pickled function.
    """

    name: str
    thread_id: int
    new_value: Any
    replay: Increment | bytes | None


# Connections.


class GetConnectionSettings(Message[Connection]):
    name: str


class OpenSession(Message[tuple[int, type]]):
    """Open a session in the parent. The reply is its id for `CallSession`, and its class."""

    name: str
    writes: bool
    autocommit: bool


class CallSession(Message[Any]):
    """Await a method of a session. Plugins define those methods, so it is given by name."""

    session_id: int
    method_name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


# Files.


class StageFile(Message[Path]):
    path: str | Path
    append: bool
    header: int
    merge: str | None


class CreateStagingDirectory(Message[Path]):
    parent: Path


class StageChanges(Message[None]):
    changes: Sequence[FileChange]
    defer: bool


class RecordInputs(Message[None]):
    versions: Mapping[str, FileVersion]
    listing: FileListing | None


class GetFileStates(Message[dict[str, FileState]]):
    versions: Mapping[str, FileVersion | None]


# Signals and approvals.


class SendSignal(Message[None]):
    name: str
    payload: Mapping[str, Any] | None
    key: str | None


class CheckWait(Message[None]):
    notify: str | None


class WaitForSignal(Message[Mapping[str, Any]]):
    name: str


class WaitForApproval(Message[Decision]):
    text: str
    notify: str | None


# State between attempts, and the task's slot.


class Remember(Message[None]):
    value: Any


class Recall(Message[Any]):
    pass


class BeginIdle(Message[None]):
    pass


class EndIdle(Message[None]):
    pass


# Only from a child on the parent's machine.


class GetPythonSources(Message[PythonSources | None]):
    """Request the run's snapshot of the project's Python."""


# Only from a child on another machine.


class ConfirmTask(Message[None]):
    """Raise unless the parent is still waiting for this task."""


class PathExists(Message[bool]):
    path: str


class GetCodeDirectory(Message[str]):
    """Request the directory on the child's machine for the project's Python."""


class GetCodeArchive(Message[bytes]):
    """Request the zip archive of the project's Python."""
