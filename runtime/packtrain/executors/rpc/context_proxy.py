"""The `Context` of a task in a child process, which forwards shared state to the parent."""

import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from inspect import getattr_static, iscoroutinefunction
from pathlib import Path
from typing import Any, Protocol

from packtrain import events
from packtrain.concurrency import ThreadPool
from packtrain.contracts import Connection, Context, FileListing, FileState, Logger, Variables
from packtrain.contracts.coordination import Decision
from packtrain.errors import TaskError, UnknownNameError
from packtrain.executors.rpc import messages
from packtrain.executors.rpc.channel import serialize
from packtrain.executors.rpc.messages import Message
from packtrain.expressions import DataType, Variable, freeze
from packtrain.loading import PluginCache
from packtrain.model import Formula, Function
from packtrain.model.values.increment import Increment
lazy from packtrain.file_changes import FileChange, FileVersion

_LOG_LINES_PER_CAPACITY_CHECK = 1_000


class ParentClient(Protocol):
    """Sends messages to the parent's handler for one call. Any thread may use it."""

    def notify(self, message: Message[None]) -> None:
        """Send `message` without waiting for it to be handled."""

    def call_blocking[Reply](self, message: Message[Reply]) -> Reply:
        """Send `message`, and block the thread until the reply arrives."""

    async def call[Reply](self, message: Message[Reply]) -> Reply:
        """Send `message`, and return the reply."""


class ContextProxy(Context):
    """Implements `Context` by messages to the task's `ContextServer`, through `parent`."""

    def __init__(
        self,
        parent: ParentClient,
        attributes: messages.ContextAttributes,
        plugin_cache: PluginCache,
        threads: ThreadPool,
    ) -> None:
        self.run_id = attributes.run_id
        self.path = attributes.path
        self.attempt = attributes.attempt
        self.folder = attributes.project_directory
        self.code_directory = attributes.code_directory
        self.locator = attributes.locator
        self.redirection = attributes.redirection
        self.parameters = _MappingProxy(parent, "parameters")
        self.variables = _VariablesProxy(parent, "variables")
        self.resources = _UnavailableResources()
        self.log = _LoggerProxy(parent)
        self.cancel_event = threading.Event()
        self._parent = parent
        self._plugin_cache = plugin_cache
        self._threads = threads
        self._sessions: dict[int, _SessionProxy] = {}

    async def prepare(self) -> None:
        """Called immediately before the task's code. A subclass may raise to prevent the task."""

    @property
    def cancelled(self) -> bool:
        return self.cancel_event.is_set()

    def progress(self, counts: Mapping[str, int]) -> None:
        self._parent.notify(messages.ReportProgress(dict(counts)))

    def is_secret(self, text: str) -> bool:
        return self._parent.call_blocking(messages.IsSecret(text))

    def mask_values(self, values: list[str]) -> None:
        self._parent.call_blocking(messages.MaskValues(values))

    def reserve_memory(self, byte_count: int) -> int:
        return self._parent.call_blocking(messages.ReserveMemory(byte_count))

    def release_memory(self, byte_count: int) -> None:
        self._parent.call_blocking(messages.ReleaseMemory(byte_count))

    @asynccontextmanager
    async def connection(
        self, name: str, *, writes: bool = True, autocommit: bool = False
    ) -> AsyncIterator[Any]:
        request = messages.OpenSession(name, writes, autocommit)
        session_id, session_type = await self._parent.call(request)
        if session_id not in self._sessions:
            self._sessions[session_id] = _SessionProxy(self._parent, session_id, session_type)
        yield self._sessions[session_id]

    async def connection_settings(self, name: str, *, to_connect: bool = True) -> Connection:
        return await self._parent.call(messages.GetConnectionSettings(name))

    async def stage_file(
        self, path: str | Path, *, append: bool = False, header: int = 0, merge: str | None = None
    ) -> Path:
        return await self._parent.call(messages.StageFile(path, append, header, merge))

    async def create_staging_directory(self, parent: Path) -> Path:
        return await self._parent.call(messages.CreateStagingDirectory(parent))

    async def stage_changes(self, changes: Sequence[FileChange], *, defer: bool = True) -> None:
        await self._parent.call(messages.StageChanges(changes, defer))

    async def record_inputs(
        self, versions: Mapping[str, FileVersion], listing: FileListing | None = None
    ) -> None:
        await self._parent.call(messages.RecordInputs(versions, listing))

    async def get_file_states(
        self, versions: Mapping[str, FileVersion | None]
    ) -> dict[str, FileState]:
        if not versions:  # a message would make a task that polls for a file appear busy
            return {}
        return await self._parent.call(messages.GetFileStates(versions))

    async def remember(self, value: Any) -> None:
        await self._parent.call(messages.Remember(value))

    async def recall(self) -> Any:
        return await self._parent.call(messages.Recall())

    async def send_signal(
        self, name: str, payload: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> None:
        await self._parent.call(messages.SendSignal(name, payload, key))

    async def check_wait(self, *, notify: str | None = None) -> None:
        await self._parent.call(messages.CheckWait(notify))

    async def wait_for_signal(self, name: str) -> Mapping[str, Any]:
        return await self._parent.call(messages.WaitForSignal(name))

    async def wait_for_approval(self, message: str, *, notify: str | None = None) -> Decision:
        return await self._parent.call(messages.WaitForApproval(message, notify))

    async def load_function(self, function: Function) -> Callable[..., Any]:
        if not isinstance(function, str):
            return function
        code = self._plugin_cache.get_project_code(self.code_directory)
        return code.functions.get(function) or await self.in_thread(code.load_function, function)

    async def in_thread[T](
        self,
        function: Callable[..., T],
        *arguments: Any,
        interrupt: Callable[[], Any] | None = None,
    ) -> T:
        return await self._threads.run(function, *arguments, interrupt=interrupt)

    @asynccontextmanager
    async def idle(self) -> AsyncIterator[None]:
        await self._parent.call(messages.BeginIdle())
        try:
            yield
        finally:
            if not self.cancelled:
                await self._parent.call(messages.EndIdle())

    def __reduce__(self) -> Any:
        raise TypeError("a context stays in its process")


class _MappingProxy(Mapping[str, Any]):
    def __init__(self, parent: ParentClient, namespace: messages.Namespace) -> None:
        self._parent = parent
        self._namespace = namespace

    def __getitem__(self, name: str) -> Any:
        return self._parent.call_blocking(messages.GetValue(self._namespace, name))

    def __iter__(self) -> Iterator[str]:
        yield from self._parent.call_blocking(messages.ListNames(self._namespace))

    def __len__(self) -> int:
        return len(self._parent.call_blocking(messages.ListNames(self._namespace)))


class _VariablesProxy(_MappingProxy, Variables):
    def __setitem__(self, name: str, value: Any) -> None:
        self._parent.call_blocking(messages.SetVariable(name, value))

    def update(self, name: str, function: Callable[[Any], Any]) -> Any:
        """Call `function` in this process, and repeat until the compare-and-swap succeeds."""
        thread_id = threading.get_ident()
        pickled_function = None
        with suppress(TaskError):
            pickled_function = serialize(function)
        while True:
            old_value = self._parent.call_blocking(messages.BeginUpdate(name, thread_id))
            new_value = freeze(function(old_value))
            replay: Increment | bytes | None = pickled_function
            increment = Increment.from_difference(old_value, new_value)
            if increment and increment.matches_function(function, old_value, new_value):
                replay = increment
            request = messages.CompareAndSwap(name, thread_id, new_value, replay)
            is_written, stored_value = self._parent.call_blocking(request)
            if is_written:
                return stored_value

    def assign(self, name: str, formula: Formula) -> None:
        self._parent.call_blocking(messages.AssignVariable(name, formula))

    def check(self, name: str, formula: Formula | None = None) -> None:
        self._parent.call_blocking(messages.CheckVariable(name, formula))

    def read(self, reference: Variable) -> tuple[DataType, Any]:
        return self._parent.call_blocking(messages.ReadReference(reference))


class _UnavailableResources(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise UnknownNameError(f"the resource '{name}' stays in the host's process")


class _LoggerProxy(Logger):
    def __init__(self, parent: ParentClient) -> None:
        self._parent = parent
        self._line_count = 0

    def write(self, level: events.Level, message: str, fields: Mapping[str, Any]) -> None:
        self._parent.notify(messages.WriteLog(level, str(message), events.to_json_value(fields)))
        self._line_count += 1
        if self._line_count % _LOG_LINES_PER_CAPACITY_CHECK == 0:
            self._parent.call_blocking(messages.WaitForLogCapacity())

    async def wait_for_capacity(self) -> None:
        await self._parent.call(messages.WaitForLogCapacity())


class _SessionProxy:
    """A proxy for a session that stays in the parent, and so inside the parent's transaction.

    Coroutine methods are forwarded. Other members of `session_type` are evaluated locally.
    """

    def __init__(self, parent: ParentClient, session_id: int, session_type: type) -> None:
        self._parent = parent
        self._session_id = session_id
        self._session_type = session_type

    def __getattr__(self, name: str) -> Any:
        async def forward_call(*arguments: Any, **keywords: Any) -> Any:
            request = messages.CallSession(self._session_id, name, arguments, keywords)
            return await self._parent.call(request)

        member = getattr_static(self._session_type, name)
        if iscoroutinefunction(member):
            return forward_call
        if hasattr(member, "__get__"):
            return member.__get__(self, self._session_type)
        return member
