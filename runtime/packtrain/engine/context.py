"""The implementation of the `Context` that user code and plugins receive."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from packtrain import events
from packtrain.contracts import (
    Connection,
    FileListing,
    FileState,
    Logger,
    Variables,
)
from packtrain.engine.frame import Frame, FrameContext
from packtrain.engine.ledger.run_ledger import NOTE_KEY
from packtrain.engine.ledger.write_history import MISSING
from packtrain.engine.scope import connections, name_resolution, variables
from packtrain.engine.sessions.acquirer import SessionAcquirer
from packtrain.engine.values.variable_cell import Value, VariableCell, VariableChange
from packtrain.errors import TaskError, UnknownNameError, format_unknown_name
from packtrain.expressions import DataType, Variable
from packtrain.model import Formula, Function
from packtrain.model.path_mapping import PathResolver
from packtrain.model.values.increment import Increment
from packtrain.model.values.serialization import encode_value
lazy from packtrain.contracts.coordination import Decision
lazy from packtrain.engine.coordination import signals, waits
lazy from packtrain.engine.task_files import TaskFiles, record_inputs
lazy from packtrain.file_changes import FileChange, FileVersion

MAX_MESSAGE_LENGTH = 64_000


class TaskContext(FrameContext):
    """The `Context` of `frame`. That class documents the methods."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.run_id = frame.run.id
        self.path = frame.path
        self.attempt = frame.attempt.number
        self.folder = frame.package.project.folder
        self.code_directory = frame.package.project.code_directory
        self.resources = frame.run.options.resources
        self._variables = _Variables(frame)
        self.variables = self._variables

    def wrap_value(self, content: Any) -> Value:
        return self._variables.wrap_value(content)

    @cached_property
    def parameters(self) -> Mapping[str, Any]:  # type: ignore[override]
        return _Parameters(self.frame, self._variables)

    @cached_property
    def log(self) -> Logger:  # type: ignore[override]
        return FrameLogger(self.frame)

    @cached_property
    def locator(self) -> PathResolver:  # type: ignore[override]
        return self.frame.run.get_locator(self.frame.package.project)

    @cached_property
    def redirection(self) -> Mapping[str, Any]:  # type: ignore[override]
        run = self.frame.run
        environment = run.get_environment(self.frame.package.project)
        overrides = dict(environment.connections) if environment else {}
        overrides |= run.options.connections
        constant_settings = {
            name: {
                key: value
                for key, value in definition.settings.items()
                if isinstance(value, str | int | float)
            }
            for name, definition in overrides.items()
        }
        return {"connections": constant_settings, "translate_sql": run.options.translate_sql}

    @property
    def cancelled(self) -> bool:
        return self.frame.cancellation.is_stopped

    def progress(self, counts: Mapping[str, int]) -> None:
        run = self.frame.run
        masked = {run.secrets.mask(str(name)): count for name, count in counts.items()}
        self.frame.attempt.counts = masked
        event = events.Progress(run=run.id, path=self.path, counts=masked)
        if run.is_on_loop:
            run.publish(event)
        else:
            run.loop.call_soon_threadsafe(run.publish, event)

    def is_secret(self, text: str) -> bool:
        return self.frame.run.secrets.occurs_in(text)

    def mask_values(self, values: list[str]) -> None:
        self.frame.run.secrets.mask_values(values)

    def reserve_memory(self, byte_count: int) -> int:
        return self.frame.run.memory_budget.reserve(byte_count)

    def release_memory(self, byte_count: int) -> None:
        self.frame.run.memory_budget.release(byte_count)

    @asynccontextmanager
    async def connection(
        self, name: str, *, writes: bool = True, autocommit: bool = False
    ) -> AsyncIterator[Any]:
        self._require_active(f"use the connection '{name}'")
        acquirer = self._create_session_acquirer()
        yield await acquirer.acquire(name, writes=writes, autocommit=autocommit)

    def _create_session_acquirer(self) -> SessionAcquirer:
        return SessionAcquirer(self.frame)

    async def connection_settings(self, name: str, *, to_connect: bool = True) -> Connection:
        resolved = await connections.resolve_connection(self.frame, name)
        return resolved.connection

    @cached_property
    def _files(self) -> TaskFiles:
        return TaskFiles(self.frame)

    async def stage_file(
        self, path: str | Path, *, append: bool = False, header: int = 0, merge: str | None = None
    ) -> Path:
        self._require_active(f"write {path}")
        return await self._files.stage_file(self.locate(path), append, header, merge)

    async def create_staging_directory(self, parent: Path) -> Path:
        self._require_active(f"write in {parent}")
        return await self._files.create_staging_directory(parent)

    async def stage_changes(self, changes: Sequence[FileChange], *, defer: bool = True) -> None:
        self._require_active("change files")
        for change in changes:
            self.frame.unit_of_work.get_files().add(change, is_deferred=defer)

    async def record_inputs(
        self, versions: Mapping[str, FileVersion], listing: FileListing | None = None
    ) -> None:
        self._files.reject_uncommitted_inputs(versions)
        record_inputs(self.frame, self.path, versions, listing)

    async def get_file_states(
        self, versions: Mapping[str, FileVersion | None]
    ) -> dict[str, FileState]:
        return await self._files.get_states(versions)

    def _require_active(self, operation: str) -> None:
        """Reject `operation` after the task has ended, since nothing would commit it."""
        if self.frame.has_ended:
            raise TaskError(f"cannot {operation}: this context belongs to a task that has ended")

    async def remember(self, value: Any) -> None:
        run = self.frame.run
        note = run.protect_value(Value(value))
        run.publish(events.Decided(run=run.id, path=self.path, key=NOTE_KEY, value=note))
        await run.bus.wait_until_stored()

    async def recall(self) -> Any:
        note = self.frame.run.ledger.get_note(self.path)
        return None if note is MISSING else self.frame.run.restore_value(note).content

    async def send_signal(
        self, name: str, payload: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> None:
        self._require_active(f"send the signal '{name}'")
        signals.stage_signal(self.frame, name, {} if payload is None else payload, key)

    async def check_wait(self, *, notify: str | None = None) -> None:
        waits.check_wait(self.frame, notify)

    async def wait_for_signal(self, name: str) -> Mapping[str, Any]:
        self._require_active(f"wait for the signal '{name}'")
        payload = await waits.wait_for_signal(self.frame, name)
        self._variables.has_read_secret |= payload.sensitive
        content: Mapping[str, Any] = payload.content
        return content

    async def wait_for_approval(self, message: str, *, notify: str | None = None) -> Decision:
        self._require_active("wait for an approval")
        return await waits.wait_for_approval(self.frame, message, notify)

    async def load_function(self, function: Function) -> Callable[..., Any]:
        if isinstance(function, str):
            return await self.frame.run.library.load_function(self.code_directory, function)
        return function

    async def in_thread[T](
        self,
        function: Callable[..., T],
        *arguments: Any,
        interrupt: Callable[[], Any] | None = None,
    ) -> T:
        on_overdue = partial(
            self.log.warning, "cannot stop a blocking call; waiting for it to return"
        )
        threads = self.frame.run.threads
        return await threads.run(function, *arguments, interrupt=interrupt, on_overdue=on_overdue)

    def idle(self) -> AbstractAsyncContextManager[None]:
        return self.frame.idle()


class _Variables(Variables):
    """The variables visible in `frame`. Writes join its unit of work."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self.has_read_secret = False
        self._read_cells: set[VariableCell] = set()

    def read_cell(self, cell: VariableCell) -> Any:
        value = name_resolution.read_cell(cell)
        self._read_cells.add(cell)
        self.has_read_secret |= value.sensitive
        return value.content

    def wrap_value(self, content: Any) -> Value:
        """Python code cannot be traced, so only a copy of a secret makes `content` sensitive."""
        is_sensitive = self.has_read_secret and self._frame.run.secrets.occurs_in(content)
        return Value(content, is_sensitive)

    def __getitem__(self, name: str) -> Any:
        return self.read_cell(
            name_resolution.get_cell(self._frame, name_resolution.parse_reference(name))
        )

    def __iter__(self) -> Iterator[str]:
        return iter(name_resolution.get_visible_variables(self._frame))

    def __len__(self) -> int:
        return len(name_resolution.get_visible_variables(self._frame))

    def __setitem__(self, name: str, value: Any) -> None:
        cell = variables.get_writable_cell(self._frame, name)
        change = variables.write_variable(
            self._frame, cell, lambda _: self.wrap_value(value), pure=False
        )
        change.is_overwrite = cell not in self._read_cells
        self._record_change(change)

    def update(self, name: str, function: Callable[[Any], Any]) -> Any:
        def compute(current: Value) -> Value:
            content, sensitive = self.wrap_value(function(current.content))
            return Value(content, sensitive or current.sensitive)

        cell = variables.get_writable_cell(self._frame, name)
        return self._record_change(variables.write_variable(self._frame, cell, compute, pure=True))

    def assign(self, name: str, formula: Formula) -> None:
        self._record_change(variables.assign_variable(self._frame, name, formula))

    def check(self, name: str, formula: Formula | None = None) -> None:
        variables.check_assignment(self._frame, name, formula)

    def read(self, reference: Variable) -> tuple[DataType, Any]:
        cell = name_resolution.get_cell(self._frame, reference)
        content = self.read_cell(cell)
        return cell.get_type(content), content

    def _record_change(self, change: VariableChange) -> Any:
        content = change.after.content
        self._frame.unit_of_work.changes.append(change)
        if self._frame.run.bus.is_durable:
            increment = Increment.from_difference(change.before.content, content)
            try:
                encode_value(increment or content)
            except (TypeError, RecursionError) as error:
                self._frame.run.has_unsaved_values = True
                FrameLogger(self._frame).warning(
                    f"{change.cell.name} holds {error}, which cannot be saved; "
                    "a resume will run this task again"
                )
        return content


class _Parameters(Mapping[str, Any]):
    """The parameters of the package and of the project. Those of the package take precedence."""

    def __init__(self, frame: Frame, reader: _Variables) -> None:
        self._package = frame.package
        self._reader = reader

    @property
    def _cells(self) -> dict[str, VariableCell]:
        return self._package.project_parameters | self._package.parameters

    def __getitem__(self, name: str) -> Any:
        cells = self._cells
        if name not in cells:
            raise UnknownNameError(format_unknown_name("parameter", name, cells))
        return self._reader.read_cell(cells[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)


class FrameLogger(Logger):
    """Publishes masked log lines at the path of `frame`, from any thread."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def write(self, level: events.Level, message: str, fields: Mapping[str, Any]) -> None:
        run = self._frame.run
        message = run.secrets.mask(str(message))
        if len(message) > MAX_MESSAGE_LENGTH:
            omitted_count = len(message) - MAX_MESSAGE_LENGTH
            message = f"{message[:MAX_MESSAGE_LENGTH]}... ({omitted_count} characters cut)"
        masked = run.secrets.mask_all(events.to_json_value(fields)) if fields else {}
        event = events.Log(
            run=run.id, path=self._frame.path, level=level, message=message, fields=masked
        )
        if run.is_on_loop:
            self._frame.publish_log(event)
            return
        run.loop.call_soon_threadsafe(self._frame.publish_log, event)
        if run.bus.is_over_capacity:
            asyncio.run_coroutine_threadsafe(self.wait_for_capacity(), run.loop).result()

    async def wait_for_capacity(self) -> None:
        await self._frame.run.bus.wait_for_capacity()
