"""A runtime's single SQLite connection to the state file."""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import aiosqlite

from packtrain import system
from packtrain.errors import StateError
from packtrain.state.changes import ChangeNotifier
from packtrain.state.migrations import APPLICATION_ID, MIGRATIONS

_BUSY_TIMEOUT = 60
_DESCRIPTIONS_BY_ERROR_CODE = {
    sqlite3.SQLITE_NOTADB: "is not a state file, or is damaged; restore it, or move it away",
    sqlite3.SQLITE_CORRUPT: "is damaged; restore it from a backup, or move it away",
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full; free some space, then resume",
    sqlite3.SQLITE_IOERR: "cannot be written; is the disk full?",
}


class StateDatabase:
    """Executes statements on the state file `file`. SQLite and OS errors raise StateError."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.changes = ChangeNotifier(self._read_data_version, Path(f"{file}-wal"))
        self._connection = aiosqlite.Connection(self._connect, iter_chunk_size=64)
        self._worker_thread: threading.Thread | None = None

    @classmethod
    async def open(cls, file: Path) -> Self:
        """Connect to `file`, creating it and applying pending migrations if necessary."""
        database = cls(file)
        try:
            await database._connection
        except (sqlite3.Error, OSError, StateError) as error:
            await database._join_worker_thread()
            raise _translate_error(error, file) from None
        return database

    async def execute(self, statement: str, parameters: Iterable[Any] = ()) -> list[Any]:
        """Execute and commit `statement` in one call to the worker thread. Return its rows.

        Unless it starts with SELECT, it counts as a write, and wakes the waiters of `changes`.
        """
        try:
            return list(await self._connection.execute_fetchall(statement, tuple(parameters)))
        except (sqlite3.Error, OSError) as error:
            raise _translate_error(error, self.file) from None
        finally:
            if not statement.startswith("SELECT"):  # a cancelled call may still commit
                self.changes.notify()

    async def insert(self, statement: str, parameters: Iterable[Any]) -> int:
        """Execute and commit the INSERT `statement`, and return the id of its last row."""
        try:
            cursor = await self._connection.execute(statement, tuple(parameters))
        except (sqlite3.Error, OSError) as error:
            raise _translate_error(error, self.file) from None
        self.changes.notify()
        assert cursor.lastrowid is not None
        return cursor.lastrowid

    async def close(self) -> None:
        """Close the connection, and wait for its worker thread to exit."""
        await self.changes.close()
        await self._connection.close()
        await self._join_worker_thread()

    async def _read_data_version(self) -> int:
        """Return a number that changes when another connection commits."""
        [(data_version,)] = await self.execute("SELECT data_version FROM pragma_data_version")
        return int(data_version)

    def _connect(self) -> sqlite3.Connection:
        """Open the SQLite connection. aiosqlite calls this in its worker thread."""
        self._worker_thread = threading.current_thread()
        return _SerializedConnection(self.file)

    async def _join_worker_thread(self) -> None:
        """aiosqlite does not join its thread, which raises if the event loop closes first."""
        while self._worker_thread and self._worker_thread.is_alive():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


class _SerializedConnection(sqlite3.Connection):
    """A connection that holds a lock file during each write, so writers of all processes queue.

    This avoids SQLite's "database is locked", and the WAL-reset bug of SQLite before 3.51.3,
    which requires two connections writing or checkpointing concurrently.
    """

    def __init__(self, file: Path) -> None:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not file.exists():  # closing a second descriptor would drop SQLite's POSIX locks
            file.touch(mode=0o600)
        super().__init__(file, timeout=_BUSY_TIMEOUT, isolation_level=None)
        self._lock_descriptor = os.open(f"{file}-lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with self._hold_write_lock():
                self._migrate(file)
        except BaseException:
            self.close()
            raise

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        if sql.startswith("SELECT"):
            return super().execute(sql, parameters)
        with self._hold_write_lock():
            return super().execute(sql, parameters)

    def close(self) -> None:
        try:
            with self._hold_write_lock():  # closing the last connection checkpoints the WAL
                super().close()
        finally:
            os.close(self._lock_descriptor)

    @contextmanager
    def _hold_write_lock(self) -> Iterator[None]:
        system.lock(self._lock_descriptor)
        try:
            yield
        finally:
            system.unlock(self._lock_descriptor)

    def _migrate(self, file: Path) -> None:
        execute = super().execute
        [application_id] = execute("PRAGMA application_id").fetchone()
        [version] = execute("PRAGMA user_version").fetchone()
        if application_id != APPLICATION_ID and execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StateError(
                f"{file} is some other database, not a state file; it was not modified"
            )
        if version > len(MIGRATIONS):
            raise StateError(
                f"{file} was written by a newer packtrain (format {version}; this one reads up to "
                f"{len(MIGRATIONS)}); upgrade packtrain, or choose another state file"
            )
        execute("PRAGMA journal_mode = WAL").fetchall()
        execute("PRAGMA synchronous = FULL")
        if version < len(MIGRATIONS):
            execute("BEGIN IMMEDIATE")
            for migration in MIGRATIONS[version:]:
                for statement in migration:
                    execute(statement)
            execute(f"PRAGMA application_id = {APPLICATION_ID}")
            execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            execute("COMMIT")


def _translate_error(error: Exception, file: Path) -> Exception:
    if isinstance(error, sqlite3.Error):
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        description = _DESCRIPTIONS_BY_ERROR_CODE.get(primary_code, "cannot be used")
        return StateError(f"the state file {file} {description} ({error})")
    if isinstance(error, OSError):
        return StateError(f"the state file {file} cannot be opened: {error.strerror}")
    return error
