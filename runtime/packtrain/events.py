"""The events that a run publishes, which are the engine's only output.

A new field also needs a stored key in `packtrain.state.journal.event_codec`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, date, datetime
from functools import partial
from math import isfinite
from typing import Any, ClassVar, Literal, NamedTuple

from packtrain.errors import Problem

type TaskStatus = Literal["succeeded", "failed", "cancelled", "disabled", "not_run", "restored"]
type RunStatus = Literal["succeeded", "failed", "cancelled", "interrupted", "abandoned", "waiting"]
type ProgressStatus = Literal["queued", "running", "waiting", "cancelling"]
type Level = Literal["debug", "info", "warning", "error"]

NO_COUNTS: Mapping[str, int] = frozendict()


class Write(NamedTuple):
    """The task `writer` assigned `value`, or an `Increment`, to the variable `name` of `scope`."""

    scope: str
    name: str
    value: Any
    writer: str
    is_overwrite: bool
    """True if `value` does not depend on the variable's previous value."""


class PendingSignal(NamedTuple):
    """The task `sender` sends the signal `name` when its work commits."""

    sender: str
    name: str
    key: str | None
    payload: Any


class OpenAttempt(NamedTuple):
    """The frame `path` is in its attempt `number`, which times out at the timestamp `deadline`."""

    path: str
    number: int
    deadline: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """An error as text. `path` is the task in which it originated, and `type` its class name."""

    path: str
    type: str
    message: str
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """An event of the run with the id `run`, about the task or package at `path`.

    Fields with `repr=False` are for the journal only, and `as_dict` omits them.
    """

    event: ClassVar[str]

    run: str
    path: str
    time: datetime = field(default_factory=partial(datetime.now, UTC))
    sequence: int | None = field(default=None, compare=False)
    """The event's unique, increasing number in the state file. None unless it is stored there."""

    def as_dict(self) -> dict[str, Any]:
        """Return the event's name and public fields as JSON-compatible values."""
        return {"event": self.event, **to_json_value(self)}


def set_sequence(event: Event, sequence: int) -> None:
    """Number the frozen `event` when it is stored, which is before any subscriber receives it."""
    object.__setattr__(event, "sequence", sequence)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunQueued(Event):
    """A start or resume was accepted, and a scheduler will execute it."""

    event = "run_queued"

    project: str
    job: str | None = None
    parameters: Mapping[str, Any]
    request: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunStarted(Event):
    """A resumed run keeps its id and starts again with the next `attempt`."""

    event = "run_started"

    project: str
    job: str | None = None
    parameters: Mapping[str, Any]
    attempt: int = 1
    request: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunStatusChanged(Event):
    """The run's status changed during an attempt. `cancelling` lasts until the attempt ends."""

    event = "run_status_changed"

    status: ProgressStatus


@dataclass(frozen=True, slots=True, kw_only=True)
class RunFinished(Event):
    """An attempt of the run ended after `duration` seconds. `error` is the first cause.

    With the status `waiting`, the run is suspended, and continues in its next attempt.
    """

    event = "run_finished"

    status: RunStatus
    duration: float
    error: Failure | None = None
    variables: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def with_failure(self, error: Exception) -> RunFinished:
        """Return a copy of this event that reports a failure with `error`."""
        failure = Failure(path=self.path, type=type(error).__name__, message=str(error))
        return replace(self, status="failed", error=failure)


@dataclass(frozen=True, slots=True, kw_only=True)
class ValidationStarted(Event):
    """Validation of the top package has started."""

    event = "validation_started"


@dataclass(frozen=True, slots=True, kw_only=True)
class ValidationFinished(Event):
    """Validation of the top package has ended, and found `problems`."""

    event = "validation_finished"

    problems: tuple[Problem, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskStarted(Event):
    """`kind` is the task's type key, or `pass`, `handler` or `child` for the scopes within one."""

    event = "task_started"

    kind: str
    attempt: int = 1
    transaction: str | None = field(default=None, repr=False)
    fingerprint: int | None = field(default=None, repr=False)
    on_resume: str | None = field(default=None, repr=False)
    after: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskFinished(Event):
    """An `absorbed` failure does not fail the run, and is not retried by a resume.

    `counts` are the last totals that a task reported, if it succeeded.
    """

    event = "task_finished"

    kind: str
    status: TaskStatus
    duration: float = 0.0
    error: Failure | None = None
    absorbed: bool = False
    counts: Mapping[str, int] = NO_COUNTS
    counted_up_to: str | None = field(default=None, repr=False)
    transaction: str | None = field(default=None, repr=False)
    after: tuple[str, ...] = field(default=(), repr=False)
    writes: tuple[Write, ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskRetrying(Event):
    """Attempt number `attempt` failed, and the next starts in `wait` seconds."""

    event = "task_retrying"

    attempt: int
    wait: float
    error: Failure | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RolledBack(Event):
    """The transaction that `path` owns was rolled back, including its successful tasks."""

    event = "rolled_back"


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress(Event):
    """Running totals, such as the number of output rows of each step of a flow."""

    event = "progress"

    counts: Mapping[str, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Log(Event):
    """A log line, with structured `fields`."""

    event = "log"

    level: Level
    message: str
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class SignalSent(Event):
    """The work of the task has committed, and with it the signal `name`."""

    event = "signal_sent"

    name: str
    key: str | None = None
    value: Any = field(default=None, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequested(Event):
    """The task waits for an answer to `message`. `notify` names a notification of the project."""

    event = "approval_requested"

    message: str
    notify: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalDecided(Event):
    """The task has received the answer that was given at `decision_time`."""

    event = "approval_decided"

    is_approved: bool
    comment: str = ""
    decision_time: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class Bookkeeping(Event):
    """The base class of events that only a resume needs. Only durable subscribers receive them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Decided(Bookkeeping):
    """A value that a resume replays: a condition's result, a loop's items or a child's bindings."""

    event = "decided"

    key: str
    value: Any = field(default=None, repr=False)
    is_repeat: bool = False
    """The value is the last list or mapping that was decided under this key."""
    writes: tuple[Write, ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Absorbed(Bookkeeping):
    """A failure whose propagation was deferred when its task ended does not fail the run."""

    event = "absorbed"

    counted_up_to: str


@dataclass(frozen=True, slots=True, kw_only=True)
class FileStaged(Bookkeeping):
    """A temporary file is about to be created. A resume removes it if a crash leaves it."""

    event = "file_staged"

    value: Any = field(default=None, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class InputsRecorded(Bookkeeping):
    """A task or loop pass read files. `value` holds a listing or None, and versions by path."""

    event = "inputs_recorded"

    value: Any = field(default=None, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class EffectsRecorded(Bookkeeping):
    """What a task did, published just before it commits.

    `value` holds the setting changes of retained sessions, by connection name.
    """

    event = "effects_recorded"

    has_written: bool = False
    has_added_rows: bool = False
    loaded_tables: Sequence[str] = field(default=(), repr=False)
    has_autocommitted: bool = False
    value: Any = field(default=None, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class CommitStarted(Bookkeeping):
    """A commit is starting. The fields suffice to complete or undo it after a crash."""

    event = "commit_started"

    database: Mapping[str, Any] | None = field(default=None, repr=False)
    files: Any = field(default=(), repr=False)
    writes: tuple[Write, ...] = field(default=(), repr=False)
    signals: tuple[PendingSignal, ...] = field(default=(), repr=False)

    def create_signal_events(self) -> list[SignalSent]:
        """Return the events that send `signals`, to be stored together with `CommitFinished`."""
        return [
            SignalSent(run=self.run, path=sender, name=name, key=key, value=payload)
            for sender, name, key, payload in self.signals
        ]


@dataclass(frozen=True, slots=True, kw_only=True)
class CommitFinished(Bookkeeping):
    """The commit of `path` was completed if `committed` is True, and otherwise undone."""

    event = "commit_finished"

    committed: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Overruled(Bookkeeping):
    """The user marked a task as finished (`--done`) or, if `done` is False, to rerun (`--redo`)."""

    event = "overruled"

    done: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitStarted(Bookkeeping):
    """The task waits for `signal`, or else for an answer to `message`, until `deadline`.

    `attempts` starts with the task's own, followed by those of the frames around it.
    """

    event = "wait_started"

    wait_id: str
    static_path: str
    signal: str | None = None
    message: str | None = None
    deadline: float | None = None
    attempts: tuple[OpenAttempt, ...] = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitEnded(Bookkeeping):
    """The task no longer waits."""

    event = "wait_ended"

    wait_id: str


def to_json_value(value: Any) -> Any:
    """Return `value` as JSON-compatible data for display. Other types become text, irreversibly."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and isfinite(value):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_value, value))
    if isinstance(value, Event | Failure | Problem):
        names = [definition.name for definition in fields(value) if definition.repr]
        return {name: to_json_value(getattr(value, name)) for name in names}
    if isinstance(value, date):
        return value.isoformat()
    return str(value)
