"""The context of a task's `check` in the first pass, which locks nothing and begins nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import override

from packtrain.contracts import Connection, FileListing, Session
from packtrain.engine.context import TaskContext
from packtrain.engine.frame import Frame
from packtrain.engine.resources.session_pool import ResolvedConnection
from packtrain.engine.scope import connections
from packtrain.engine.sessions import deadlock_detector
from packtrain.engine.sessions.acquirer import SessionAcquirer
from packtrain.engine.transactions.unit_of_work import UnitOfWork
from packtrain.errors import TaskError, UnresolvedValueError
lazy from packtrain.file_changes import FileVersion


class ValidationContext(TaskContext):
    """Raises `UnresolvedValueError` for a connection that only the run may use."""

    @override
    async def connection_settings(self, name: str, *, to_connect: bool = True) -> Connection:
        resolved = await resolve_for_validation(self.frame, name)
        if to_connect:
            require_online(self.frame)
        return resolved.connection

    @override
    async def record_inputs(
        self, versions: Mapping[str, FileVersion], listing: FileListing | None = None
    ) -> None:
        """Record nothing, since a check loads no rows."""

    @override
    def _create_session_acquirer(self) -> SessionAcquirer:
        return _ValidationSessionAcquirer(self.frame)


class _ValidationSessionAcquirer(SessionAcquirer):
    @override
    async def _resolve(self, name: str) -> ResolvedConnection:
        return await resolve_for_validation(self._frame, name)

    @override
    def _get_wait_limit(self) -> float:
        return deadlock_detector.VALIDATION_SECONDS

    @override
    async def _join(self, transaction: UnitOfWork, resolved: ResolvedConnection) -> None:
        """Only check that the task could join. This needs no connection, so it works offline."""
        self._check_writer(transaction, resolved, transaction.planned_connection)
        transaction.planned_connection = resolved

    @override
    async def _acquire_writer_lock(self, resolved: ResolvedConnection, holder: Frame) -> None:
        return None

    @override
    async def _open_session(self, resolved: ResolvedConnection) -> Session:
        with probe_server(self._frame, resolved):
            return await super()._open_session(resolved)


async def resolve_for_validation(frame: Frame, name: str) -> ResolvedConnection:
    """Resolve the connection `name` so that a check never uses the run's retained session."""
    definition = connections.get_connection_definition(frame, name)
    # A child package may need what earlier tasks have left in a retained session.
    needs_session_state = definition.retain and frame.package.caller is not None
    if definition.delay_validation or needs_session_state:
        raise UnresolvedValueError
    resolved = await connections.resolve_connection(frame, name)
    if resolved.is_retained:
        return replace(resolved, is_retained=False)
    return resolved


def require_online(frame: Frame) -> None:
    """Raise `UnresolvedValueError` if the validation of `frame` must not connect."""
    if frame.run.options.offline:
        raise UnresolvedValueError


@contextmanager
def probe_server(frame: Frame, resolved: ResolvedConnection) -> Iterator[None]:
    """Guard a block that connects, so that an unreachable server is tried and reported once."""
    require_online(frame)
    unreachable_keys = frame.run.session_pool.unreachable_keys
    if resolved.key in unreachable_keys:
        raise UnresolvedValueError
    try:
        yield
    except TaskError:
        if connections.is_server(resolved):
            unreachable_keys.add(resolved.key)
        raise
