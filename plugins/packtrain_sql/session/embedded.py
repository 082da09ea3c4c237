"""The base classes for SQLite and DuckDB: files that have one writer at a time.

Each transaction writes a row to `packtrain_commits`, from which a resume learns if it committed.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pydantic import field_validator
lazy import pyarrow as pa

from packtrain import NotFoundError
from packtrain.model import Duration
from packtrain_sql.connection import SqlDatabase
from packtrain_sql.errors import DatabaseError, LockedError, MissingTableError
from packtrain_sql.script import sql_builder
from packtrain_sql.script.splitter import split_statements
from packtrain_sql.script.sql_builder import NullOrAfter
from packtrain_sql.session.base import BaseSession

_COMMITS_TABLE = "packtrain_commits"
_INITIAL_RETRY_DELAY = 0.002
_MAX_RETRY_DELAY = 0.1


class _DriverConnection(Protocol):
    def close(self) -> None: ...


class EmbeddedSession[C: _DriverConnection](BaseSession):
    """A session on `file`, with the settings of `database`.

    Only a write creates the file. Until it exists, reads use an empty in-memory database.
    """

    has_writing_functions = False

    def __init__(self, database: EmbeddedDatabase, file: Path) -> None:
        super().__init__(read_only=database.read_only)
        self._file = file
        self._lock_timeout = database.lock_timeout
        self._connection: C | None = None
        self._is_connected = False
        self._is_file_open = False
        self._is_aborted = False

    @abstractmethod
    async def _connect(self, file: Path | None) -> None:
        """Replace the current connection by one to `file`, or to an in-memory database if None."""

    @abstractmethod
    async def _call_once[T](self, function: Callable[[Any], T]) -> T:
        """Call `function` with the driver's connection, on the session's thread."""

    @abstractmethod
    async def _has_changes(self) -> bool:
        """Return True if the open transaction may have written anything."""

    async def _disconnect(self) -> None:
        connection = self._connection
        self._connection = None
        if connection is not None:
            await self._thread.run(connection.close)

    async def _call_with_retry[T](self, function: Callable[[Any], T], *, writes: bool = True) -> T:
        """Connect, and call `function`. Retry while the file is locked, up to `lock_timeout`."""
        deadline = time.monotonic() + self._lock_timeout
        retry_delay = _INITIAL_RETRY_DELAY
        while True:
            try:
                await self._ensure_connected(writes=writes)
                return await self._call_once(function)
            except LockedError as error:
                if self._is_aborted:
                    raise LockedError(f"{self._file} is locked by another connection") from None
                if time.monotonic() >= deadline:
                    raise LockedError(
                        f"{self._file} is still locked by another connection after "
                        f"{self._lock_timeout:g}s; the setting is 'lock_timeout' ({error})"
                    ) from None
            await self.pause(retry_delay)
            retry_delay = min(retry_delay * 2, _MAX_RETRY_DELAY)

    def abort(self) -> None:
        """Stop retrying a call that is waiting for the file's lock."""
        self._is_aborted = True
        self.is_reusable = False

    async def _ensure_connected(self, *, writes: bool) -> None:
        if self._is_file_open:
            return
        needs_file = writes or self._file.exists()
        if needs_file or not self._is_connected:
            self._is_connected = False
            await self._connect(self._file if needs_file else None)
            self._is_connected = True
            self._is_file_open = needs_file

    async def check_file(self) -> None:
        """Raise `DatabaseError` if the file exists and is not a database."""
        with suppress(LockedError):  # a locked file is a database, so there is no need to wait
            if self._file.exists():
                await self._ensure_connected(writes=False)

    async def _update_batch(
        self, table: str, batch: pa.RecordBatch, keys: Sequence[str], condition: NullOrAfter | None
    ) -> None:
        assigned = [name for name in batch.schema.names if name not in keys]
        condition_sql, values = sql_builder.build_update_condition(self.syntax, condition, "t.")
        target = self.quote_table(table)
        async with self._stage_rows(table, batch) as staging_table:
            sql = sql_builder.build_update(self.syntax, staging_table, target, assigned, keys)
            await self.execute(sql + condition_sql, values)

    async def check_maintenance(self, action: str, backup: Path | None) -> None:
        await super().check_maintenance(action, backup)
        if backup == self._file:
            raise DatabaseError(f"cannot back {self._file} up onto itself")
        if not self._file.exists():
            raise NotFoundError(f"the database {self._file} does not exist")

    async def prepare(self, run: str, commit: str) -> Any:
        if not await self._has_changes():
            return None
        schema, attached_file = await self._locate_commits_table()
        table = f"{schema}.{_COMMITS_TABLE}"
        columns = "run TEXT PRIMARY KEY, commit_id TEXT NOT NULL"

        def write_marker(connection: Any) -> None:
            connection.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
            connection.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", (run, commit))

        await self._call_before_commit(write_marker)
        receipt = {"run": run, "commit": commit}
        if attached_file is not None:
            receipt["file"] = attached_file
        return receipt

    async def _call_before_commit(self, function: Callable[[Any], None]) -> None:
        """Call the idempotent `function` in the open transaction, at the latest when it commits."""
        await self._call_with_retry(function)

    async def _locate_commits_table(self) -> tuple[str, str | None]:
        """Return the qualified schema of the commits table, and its file if that is attached.

        The file is empty for an attached database that is not a file of this kind.
        """
        return "main", None


class EmbeddedDatabase(SqlDatabase):
    """The settings of a database file. A subclass sets `session_class`."""

    session_class: ClassVar[type[EmbeddedSession[Any]]]

    lock_timeout: Duration = 300.0

    @field_validator("url")
    @classmethod
    def _validate_file_url(cls, url: str) -> str:
        scheme, _, path = url.partition("://")
        if path.lstrip("/") in ("", ":memory:") or path.startswith("/file:"):
            raise ValueError(
                f"expected a file, as in {scheme}:///warehouse.db; "
                "tasks could not share a :memory: database"
            )
        if not path.startswith("/"):
            raise ValueError(f"write {scheme}:///{path}, with three slashes")
        if "?" in path:
            raise ValueError("this URL takes no options after '?'; use settings such as read_only")
        return url

    def resolve_file(self, project_directory: Path) -> Path:
        """Return the absolute path of the file. A relative one starts at `project_directory`."""
        path = Path(self.url.partition(":///")[2]).expanduser()
        return (project_directory / path).resolve()

    def writer_lock(self, folder: Path) -> str:
        return str(self.resolve_file(folder))

    def is_read_only_script(self, script: str) -> bool:
        statements = split_statements(script, self.session_class.syntax)
        return all(statement.only_reads for statement in statements)

    async def open(self, folder: Path) -> EmbeddedSession[Any]:
        file = self.resolve_file(folder)
        product_name = self.session_class.product_name
        if not file.parent.is_dir():
            raise NotFoundError(f"the directory {file.parent} does not exist")
        if file.is_dir():
            raise DatabaseError(f"{file} is a directory, not a {product_name} database")
        if self.read_only and not file.exists():
            raise NotFoundError(f"the database {file} does not exist")
        session = self.session_class(self, file)
        try:
            await session.check_file()
        except BaseException as error:
            await session.close()
            if isinstance(error, DatabaseError):
                raise DatabaseError(f"cannot open {file} with {product_name}: {error}") from None
            raise
        return session

    async def was_committed(self, folder: Path, receipt: Any) -> bool | None:
        database = self
        if "file" in receipt:
            scheme = self.url.partition(":")[0]
            database = self.model_copy(update={"url": f"{scheme}:///{receipt['file']}"})
        if not database.resolve_file(folder).is_file():
            return None
        session = await database.open(folder)
        try:
            query = f"SELECT commit_id FROM {_COMMITS_TABLE} WHERE run = ?"
            result = await session.execute(query, [receipt["run"]])
        except MissingTableError:
            return False
        finally:
            await session.close()
        return result.values == [(receipt["commit"],)]
