"""The transaction state of a session, including nested attempts (savepoints)."""

from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import ClassVar

from packtrain.contracts.database_session import QueryResult
from packtrain.model.package import Isolation
from packtrain_sql.dialect import Dialect
from packtrain_sql.errors import DatabaseError
from packtrain_sql.script.splitter import Statement
from packtrain_sql.session.interface import SqlSession


class Transactional(SqlSession):
    """Implements transactions and attempts on a driver's `_execute_statement` and `_begin`."""

    syntax: ClassVar[Dialect]

    def __init__(self, *, read_only: bool) -> None:
        self._read_only = read_only
        self._transaction_depth = 0
        """0 outside a transaction; otherwise 1 plus the number of open savepoints."""

    @abstractmethod
    async def _execute_statement(self, statement: Statement) -> QueryResult:
        """Send `statement` to the driver, and return its result."""

    @abstractmethod
    async def _begin(self, isolation: Isolation | None) -> None:
        """Start a transaction at level `isolation`, or at the database's default level."""

    async def _commit(self) -> None:
        await self._execute_sql("COMMIT")

    async def _roll_back(self) -> None:
        await self._execute_sql("ROLLBACK")

    async def _execute_sql(self, sql: str, *values: object) -> QueryResult:
        """Run one generated statement without parsing it, binding `values` to its `?` markers."""
        parts = tuple(sql.split("?")) if values else (sql,)
        return await self._execute_statement(Statement(parts, values))

    async def begin(self, isolation: Isolation | None) -> None:
        if self._transaction_depth:
            raise DatabaseError("a transaction is already open on this connection")
        await self._begin(isolation)
        self._transaction_depth = 1

    async def commit(self) -> None:
        await self._commit()
        self._transaction_depth = 0

    async def begin_attempt(self) -> None:
        if self._transaction_depth:
            await self._execute_savepoint(self.syntax.savepoint_template, self._transaction_depth)
        else:
            await self._begin(None)
        self._transaction_depth += 1

    async def end_attempt(self, *, keep: bool) -> None:
        if not self._transaction_depth:
            raise DatabaseError("there is no attempt to end")
        if self._transaction_depth == 1:
            await self._end_transaction(commit=keep)
            return
        self._transaction_depth -= 1
        depth = self._transaction_depth
        if not keep:
            await self._execute_savepoint(self.syntax.rollback_savepoint_template, depth)
        await self._execute_savepoint(self.syntax.release_savepoint_template, depth)

    async def _end_transaction(self, *, commit: bool) -> None:
        """Commit if `commit` is true. Roll back if it is false, or if the commit fails."""
        try:
            if commit:
                await self.commit()
        finally:
            if self._transaction_depth:
                self._transaction_depth = 0
                with suppress(DatabaseError):  # the database may have rolled back already
                    await self._roll_back()

    async def _execute_savepoint(self, template: str, depth: int) -> None:
        """Run one of the dialect's savepoint templates for the savepoint at `depth`."""
        if template:
            await self._execute_sql(template.format(f"packtrain_{depth}"))

    @asynccontextmanager
    async def _ensure_write_transaction(self) -> AsyncIterator[None]:
        self._ensure_writable()
        async with self._ensure_transaction():
            yield

    @asynccontextmanager
    async def _ensure_transaction(self) -> AsyncIterator[None]:
        """Run the block in the open transaction, or else in a new one."""
        if self._transaction_depth:
            yield
            return
        await self.begin(None)
        has_succeeded = False
        try:
            yield
            has_succeeded = True
        finally:
            await self._end_transaction(commit=has_succeeded)

    @asynccontextmanager
    async def _roll_back_on_exit(self) -> AsyncIterator[None]:
        """Run the block in an attempt that is rolled back, so its errors abort nothing else."""
        await self.begin_attempt()
        try:
            yield
        finally:
            await self.end_attempt(keep=False)

    def _ensure_writable(self) -> None:
        if self._read_only:
            raise DatabaseError("cannot write: the connection is read_only")
