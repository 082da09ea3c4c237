"""The interfaces through which a task accesses its run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from packtrain.contracts.connection import Connection
from packtrain.events import Level
from packtrain.expressions import DataType, Variable
from packtrain.model import Formula, Function
from packtrain.model.path_mapping import PathResolver
lazy from packtrain.contracts.coordination import Decision
lazy from packtrain.contracts.database_session import DatabaseSession
lazy from packtrain.file_changes import FileChange, FileVersion

type FileState = Literal[
    "deleted", "moved", "pending", "changed", "unread", "ambiguous", "redelivered", "has_inputs"
]
"""Why it may be unsafe to move, delete or overwrite a path.

- `deleted`, `moved`: the task's transaction removes it at its commit.
- `pending`: the task's transaction writes it at its commit.
- `changed`: this run has read it, but not the version that it has now.
- `unread`: this run has listed or read files like it, but has not loaded this version.
- `ambiguous`: this run may or may not have loaded this version, and will not try again.
- `redelivered`: this task has already removed an earlier file of that name.
- `has_inputs`: it is a directory that may contain files in the four states above.
"""


class FileListing(NamedTuple):
    """The files under `directory` whose relative path matches the regular expression `pattern`."""

    directory: str
    pattern: str
    is_recursive: bool = False


class Variables(Mapping[str, Any], ABC):
    """The variables in scope. Writes are visible immediately, and undone if the task fails."""

    @abstractmethod
    def __setitem__(self, name: str, value: Any) -> None: ...

    @abstractmethod
    def update(self, name: str, function: Callable[[Any], Any]) -> Any:
        """Atomically set the variable `name` to `function(value)`, and return the new value.

        `function` must be pure: it is called again to exclude a parallel task's uncommitted writes.
        """

    @abstractmethod
    def assign(self, name: str, formula: Formula) -> None:
        """Atomically set the variable `name` to the value of `formula`."""

    @abstractmethod
    def check(self, name: str, formula: Formula | None = None) -> None:
        """Raise unless the variable `name` is writable, and accepts the type of any `formula`."""

    @abstractmethod
    def read(self, reference: Variable) -> tuple[DataType, Any]:
        """Return the type and value of the variable or parameter that `reference` names."""


class Logger(ABC):
    """Writes to the run's log, from any thread. Secrets are masked."""

    @abstractmethod
    def write(self, level: Level, message: str, fields: Mapping[str, Any]) -> None:
        """Log `message` at `level`, with the structured `fields`."""

    @abstractmethod
    async def wait_for_capacity(self) -> None:
        """Wait while the subscribers' buffers are full. Await this between bursts of lines."""

    def debug(self, message: str, /, **fields: Any) -> None:
        self.write("debug", message, fields)

    def info(self, message: str, /, **fields: Any) -> None:
        self.write("info", message, fields)

    def warning(self, message: str, /, **fields: Any) -> None:
        self.write("warning", message, fields)

    def error(self, message: str, /, **fields: Any) -> None:
        """Log `message` as an error. This does not fail the task; to do that, raise."""
        self.write("error", message, fields)


class Context(ABC):
    """A task's view of its run."""

    run_id: str
    path: str
    attempt: int
    folder: Path
    """The project directory, which is the base of relative paths."""
    code_directory: Path
    """The directory of the project's Python: `folder`, or a deployed version's frozen copy."""
    locator: PathResolver
    redirection: Mapping[str, Any]
    """The run's `connections` overrides and `translate_sql`, for a run that the task starts."""
    parameters: Mapping[str, Any]
    variables: Variables
    resources: Mapping[str, Any]
    """The objects that the host passed to `Runtime`."""
    log: Logger

    @property
    @abstractmethod
    def cancelled(self) -> bool:
        """True once the task should stop. Code in a thread can poll it."""

    def locate(self, path: str | Path) -> Path:
        """Resolve `path` against the project directory, applying the run's path mappings."""
        return self.locator.locate(path)

    @abstractmethod
    def progress(self, counts: Mapping[str, int]) -> None:
        """Report the running totals `counts`. Any thread may call this."""

    @abstractmethod
    def is_secret(self, text: str) -> bool:
        """Return whether `text` contains a sensitive value."""

    @abstractmethod
    def mask_values(self, values: list[str]) -> None:
        """Mask `values`, which were computed from a secret, for the rest of the run.

        Values of under four characters are ignored. Any thread may call this.
        """

    @abstractmethod
    def reserve_memory(self, byte_count: int) -> int:
        """Reserve up to `byte_count` bytes of the run's memory budget, and return how many.

        The task must pass them to `release_memory` before it ends. Any thread may call both.
        """

    @abstractmethod
    def release_memory(self, byte_count: int) -> None:
        """Return `byte_count` bytes from `reserve_memory` to the run's memory budget."""

    @abstractmethod
    def connection(
        self, name: str, *, writes: bool = True, autocommit: bool = False
    ) -> AbstractAsyncContextManager[DatabaseSession]:
        """Return a context manager for the task's session on the database `name`.

        It joins the task's transaction, which commits when the work it belongs to succeeds. With
        `writes=False` it joins only a transaction that is already writing there, so open writing
        sessions first. With `autocommit`, each statement commits separately.
        """

    @abstractmethod
    async def connection_settings(self, name: str, *, to_connect: bool = True) -> Connection:
        """Return the connection `name`, of any type, with its expressions evaluated.

        In offline validation this ends the task's check, unless `to_connect` is false, which
        promises that the caller does not connect.
        """

    @abstractmethod
    async def stage_file(
        self, path: str | Path, *, append: bool = False, header: int = 0, merge: str | None = None
    ) -> Path:
        """Return a temporary path to write instead of `path`, whose directory is created.

        It replaces `path` when the task succeeds. With `append` it is added to `path`, once, when
        the work it belongs to commits; its first `header` bytes only if `path` is empty by then.
        `merge` names the function that appends it, for a format that must be rewritten: see
        `packtrain.file_changes.Merge`.
        """

    @abstractmethod
    async def create_staging_directory(self, parent: Path) -> Path:
        """Create a hidden directory in `parent`, which is removed after the commit or rollback."""

    @abstractmethod
    async def stage_changes(self, changes: Sequence[FileChange], *, defer: bool = True) -> None:
        """Apply `changes` when the task succeeds or, with `defer`, when its transaction commits."""

    @abstractmethod
    async def record_inputs(
        self, versions: Mapping[str, FileVersion], listing: FileListing | None = None
    ) -> None:
        """Record that the task reads these `versions` of files, as all that match `listing`.

        A local file's key is `normalize_path` of it.
        """

    @abstractmethod
    async def get_file_states(
        self, versions: Mapping[str, FileVersion | None]
    ) -> dict[str, FileState]:
        """Return the state of each file that has one. `versions` are the current versions."""

    @abstractmethod
    async def remember(self, value: Any) -> None:
        """Store `value` for a later attempt of this task. It is on disk when this returns."""

    @abstractmethod
    async def recall(self) -> Any:
        """Return the last value that this task passed to `remember` in this run, or None."""

    @abstractmethod
    async def send_signal(
        self, name: str, payload: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> None:
        """Send the signal `name` when the work that the task belongs to commits.

        It is ignored if a signal with the same `name` and `key` has been sent.
        """

    @abstractmethod
    async def check_wait(self, *, notify: str | None = None) -> None:
        """Raise unless the task may wait, and the project has the notification `notify`."""

    @abstractmethod
    async def wait_for_signal(self, name: str) -> Mapping[str, Any]:
        """Wait for a signal `name`, and return its payload.

        A task waits once, before it uses a connection or writes a file. The run may leave its
        process meanwhile, and then runs the task again from its beginning.
        """

    @abstractmethod
    async def wait_for_approval(self, message: str, *, notify: str | None = None) -> Decision:
        """Wait, as `wait_for_signal` does, until a person approves or rejects `message`."""

    @abstractmethod
    async def load_function(self, function: Function) -> Callable[..., Any]:
        """Import `function` if it is `module:function`, searching the project directory first."""

    @abstractmethod
    async def in_thread[T](
        self,
        function: Callable[..., T],
        *arguments: Any,
        interrupt: Callable[[], Any] | None = None,
    ) -> T:
        """Call `function` in a thread. A cancellation calls `interrupt`, then waits for it."""

    @abstractmethod
    def idle(self) -> AbstractAsyncContextManager[None]:
        """Return a context manager that releases the task's slot during a long wait."""
