"""Opening of `sqlite3` connections, and translation of their errors."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packtrain_sql.errors import (
    ConstraintError,
    CorruptDatabaseError,
    DatabaseError,
    LockedError,
    MissingTableError,
    RejectedRowError,
)

BUSY_TIMEOUT_MS = 20
"""SQLite's own wait for a lock is not cancellable, so it is short and the session retries."""

_ROW_ERRORS = (sqlite3.IntegrityError, sqlite3.DataError, OverflowError, UnicodeError)
_COLUMN_IN_MESSAGE = re.compile(r"(?:(?:NULL|UNIQUE) constraint failed:| column) [^.]+\.([^,]+)$")


def open_connection(file: Path | None, *, read_only: bool) -> sqlite3.Connection:
    """Connect in autocommit mode to `file`, or to an in-memory database if it is None."""
    uri = ":memory:"
    if file:
        mode = "ro" if read_only else "rwc"
        uri = f"{file.as_uri()}?mode={mode}"
    connection = sqlite3.connect(
        uri, uri=True, isolation_level=None, timeout=BUSY_TIMEOUT_MS / 1000
    )
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise the `sqlite3` errors of the block as `DatabaseError` or one of its subclasses."""
    try:
        yield
    except (sqlite3.Error, OverflowError, UnicodeError) as error:
        raise translate_error(error) from None


def translate_error(error: Exception) -> DatabaseError:
    """Return the `DatabaseError` for the driver's `error`."""
    message = str(error)
    error_name = getattr(error, "sqlite_errorname", "")
    if error_name.startswith("SQLITE_BUSY"):
        return LockedError(message)
    if error_name.startswith("SQLITE_CORRUPT"):
        return CorruptDatabaseError(message)
    if message.startswith("no such table"):
        return MissingTableError(message)
    if isinstance(error, _ROW_ERRORS):
        match = _COLUMN_IN_MESSAGE.search(message)
        column = match[1] if match else None
        if isinstance(error, sqlite3.IntegrityError):
            return ConstraintError(message, column)
        return RejectedRowError(message, column)
    return DatabaseError(message)
