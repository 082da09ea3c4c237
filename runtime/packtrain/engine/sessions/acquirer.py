"""Choosing the database session for a task: that of its transaction, or one of its own."""

import asyncio

from packtrain.contracts import Database, Session
from packtrain.engine.frame import Frame
from packtrain.engine.resources.session_pool import ResolvedConnection
from packtrain.engine.scope.connections import resolve_connection, wrap_connection_errors
from packtrain.engine.sessions.deadlock_detector import iterate_outer_owners, watch_for_deadlock
from packtrain.engine.transactions.unit_of_work import UnitOfWork
from packtrain.errors import TaskError


class SessionAcquirer:
    """Acquires sessions and locks for `frame`, and stores them in its `SessionLeases`."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._leases = frame.resources.get_leases(frame.run, frame.running_frame.cancellation)

    async def acquire(self, name: str, *, writes: bool, autocommit: bool) -> Session:
        """Return a session of the connection `name`. Implements `Context.connection`."""
        frame = self._frame
        resolved = await self._resolve(name)
        if not isinstance(resolved.connection, Database):
            raise TaskError(
                f"the connection '{name}' is not a database; "
                "a task gets any other kind with ctx.connection_settings"
            )
        writes = writes and not resolved.connection.read_only
        joins = writes and (frame.transaction is not None or not autocommit)
        sequence_number = frame.attempt.required_sequence_number
        is_undoable = resolved.connection.is_fully_transactional and (joins or not writes)
        if sequence_number and not is_undoable:
            await frame.run.bus.wait_until_stored(sequence_number)
        async with self._leases.acquisition_lock:
            session = await self._get_transaction_session(resolved, joins)
            if session is None:
                session = await self._get_own_session(resolved, writes)
        session.pause = frame.pause
        self._leases.record_use(session, resolved, writes=writes, joins=joins)
        monitors = self._leases.deadlock_monitors
        if session not in monitors and any(iterate_outer_owners(frame, session)):
            monitor = watch_for_deadlock(frame, session, self._get_wait_limit())
            monitors[session] = asyncio.create_task(monitor)
        return session

    async def _resolve(self, name: str) -> ResolvedConnection:
        return await resolve_connection(self._frame, name)

    def _get_wait_limit(self) -> float | None:
        """Return the seconds after which a wait counts as a deadlock without proof, or None."""
        return None

    async def _open_session(self, resolved: ResolvedConnection) -> Session:
        run = self._frame.run
        with wrap_connection_errors(self._frame, resolved):
            return await run.session_pool.acquire(resolved, run.ledger.get_setting_changes)

    async def _get_transaction_session(
        self, resolved: ResolvedConnection, joins: bool
    ) -> Session | None:
        transaction = self._frame.transaction or self._frame.unit_of_work
        if joins:
            await self._join(transaction, resolved)
        elif resolved.is_retained:  # its one session may be about to begin the transaction
            await self._acquire_mutex(transaction)
        # A reader too must see what its transaction has written, and must not wait for its locks.
        is_same_database = transaction.resolved and transaction.resolved.key == resolved.key
        if transaction.session and is_same_database:
            await self._acquire_mutex(transaction)
            return transaction.session
        return None

    async def _acquire_mutex(self, transaction: UnitOfWork) -> None:
        if transaction.mutex and not self._leases.transaction_mutex:
            async with self._frame.idle():
                await transaction.mutex.acquire()
                self._leases.transaction_mutex = transaction.mutex

    async def _join(self, transaction: UnitOfWork, resolved: ResolvedConnection) -> None:
        """Join as a writer. The first one begins `transaction`, so it locks nothing earlier."""
        await self._acquire_mutex(transaction)
        if transaction.failure:
            failed_path = transaction.failure.path
            raise TaskError(f"the transaction was rolled back when {failed_path} failed")
        self._check_writer(transaction, resolved, transaction.resolved)
        if transaction.session is None:
            await self._begin(transaction, resolved)

    async def _begin(self, transaction: UnitOfWork, resolved: ResolvedConnection) -> None:
        frame = self._frame
        *_, owner = frame.iterate_to_owner(transaction)
        held_lock = self._leases.transfer_writer_lock(resolved)
        if held_lock:
            frame.run.writer_locks.transfer(held_lock, owner, frame)
            transaction.writer_lock = held_lock
        if transaction.writer_lock is None:
            transaction.writer_lock = await self._acquire_writer_lock(resolved, owner)
        session = await self._open_session(resolved)
        try:
            frame.cancellation.watch_session(session)
            session.pause = frame.pause
            await session.begin(owner.definition.isolation)
        except BaseException:
            await frame.run.session_pool.discard(resolved, session)
            raise
        transaction.resolved = resolved
        transaction.session = session

    def _check_writer(
        self,
        transaction: UnitOfWork,
        resolved: ResolvedConnection,
        previous: ResolvedConnection | None,
    ) -> None:
        """Raise if `resolved` is a second database, or if the writer could be retried alone."""
        if previous and previous.key != resolved.key:
            remedy = "transaction: not_supported" if transaction.is_declared else "autocommit: true"
            raise TaskError(
                f"a transaction writes to one database, but {transaction.path} has both "
                f"'{previous.name}' and '{resolved.name}'; mark one read_only, or use {remedy}"
            )
        *participants, _ = self._frame.iterate_to_owner(transaction)
        for participant in participants:
            if participant.definition.retries:
                raise TaskError(
                    f"{participant.path} writes inside a transaction, so it cannot be retried "
                    f"alone; put 'retries' on {transaction.path}"
                )

    async def _get_own_session(self, resolved: ResolvedConnection, writes: bool) -> Session:
        leases = self._leases
        if (writes or resolved.is_retained) and resolved.key not in leases.writer_locks:
            lock = await self._acquire_writer_lock(resolved, self._frame)
            leases.writer_locks[resolved.key] = lock
        if resolved.key not in leases.own_sessions:
            leases.own_sessions[resolved.key] = (resolved, await self._open_session(resolved))
        _, session = leases.own_sessions[resolved.key]
        return session

    async def _acquire_writer_lock(self, resolved: ResolvedConnection, holder: Frame) -> str | None:
        """Acquire the lock of `resolved` for `holder` and return its name, if it has one."""
        lock = resolved.writer_lock
        writer_locks = holder.run.writer_locks
        if lock is None or writer_locks.try_acquire(lock, holder):
            return lock
        is_acquired = False
        try:
            async with self._frame.idle():
                await writer_locks.acquire(lock, holder, self._frame)
                is_acquired = True
        except BaseException:
            if is_acquired:
                writer_locks.release(lock)
            raise
        return lock
