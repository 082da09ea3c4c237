"""Translation of psycopg's errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from packtrain_sql.errors import (
    AUTOCOMMIT_HINT,
    ConstraintError,
    CorruptDatabaseError,
    DatabaseError,
    MissingTableError,
    RejectedRowError,
)

# SQLSTATE prefixes: a constraint, a view's CHECK OPTION, and a trigger's RAISE.
_CONSTRAINT_STATES = ("23", "44", "P0001")
# A row that violates a security policy has the same SQLSTATE as a missing privilege.
_POLICY_CHECK_FUNCTION = "ExecWithCheckOptions"
_CORRUPTION_STATES = ("XX001", "XX002")
_MISSING_TABLE_STATES = ("42P01", "3F000")
_NON_TRANSACTIONAL_STATES = ("25001", "2D000")


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise the psycopg errors of the block as `DatabaseError` or one of its subclasses."""
    try:
        yield
    except psycopg.Error as error:
        raise _translate_error(error) from None


def _translate_error(error: psycopg.Error) -> DatabaseError:
    diagnostic = error.diag
    sqlstate = error.sqlstate or ""
    detail = diagnostic.message_detail or ""
    primary = diagnostic.message_primary or " ".join(str(error).split())
    message = _format_message(primary, detail, diagnostic.message_hint or "")
    column = diagnostic.column_name or _find_column_name(f"{detail} {diagnostic.context}")
    if sqlstate.startswith(_CONSTRAINT_STATES):
        return ConstraintError(message, column)
    is_invalid_value = sqlstate.startswith("22") or isinstance(error, psycopg.DataError)
    if is_invalid_value or diagnostic.source_function == _POLICY_CHECK_FUNCTION:
        return RejectedRowError(message, column)
    if sqlstate in _CORRUPTION_STATES:
        return CorruptDatabaseError(message)
    if sqlstate in _MISSING_TABLE_STATES:
        return MissingTableError(message)
    if sqlstate in _NON_TRANSACTIONAL_STATES:
        return DatabaseError(f"{message}; {AUTOCOMMIT_HINT}")
    return DatabaseError(message)


def create_row_error(primary: str, detail: str, hint: str, column: str) -> RejectedRowError:
    """Return the error for these diagnostic fields of the server, of which any may be empty."""
    message = _format_message(primary, detail, hint)
    return RejectedRowError(message, column or _find_column_name(detail))


def _format_message(primary: str, detail: str, hint: str) -> str:
    # The server truncates the statements and rows that it quotes, and a truncated secret would not
    # be masked, so the message omits them.
    if detail.startswith("Failing row"):
        detail = ""
    return "; ".join(part.rstrip(".") for part in (primary, detail, hint) if part)


def _find_column_name(details: str) -> str | None:
    match = re.search(r"^Key \(([^,()]+)\)=|, column (.+?): ", details)
    if not match:
        return None
    return (match[1] or match[2]).strip('"') or None


def parse_url(url: str) -> dict[str, Any]:
    """Return the libpq options in `url`. Raise `DatabaseError` if it is invalid."""
    with translate_errors():
        return dict(conninfo_to_dict(url))
