"""The errors of parsing, translating and executing T-SQL."""

from packtrain_sql.errors import DatabaseError, RejectedRowError

_MAX_QUOTED_LENGTH = 20_000


class UnsupportedError(Exception):
    """An unsupported construct, which the message names.

    The caller that knows the enclosing statement converts it to a `TranslationError`.
    """


class TranslationError(DatabaseError):
    """The `statement` on `line` uses a `construct` that cannot behave as it does on SQL Server."""

    def __init__(self, construct: object, statement: str, line: int) -> None:
        if len(statement) >= _MAX_QUOTED_LENGTH:
            # Omitted, not truncated: a truncated secret would not be masked.
            statement = "a very long statement"
        super().__init__(f"cannot translate {construct}, on line {line} of the T-SQL: {statement}")

    def __reduce__(self) -> tuple[type[DatabaseError], tuple[str]]:
        return DatabaseError, (str(self),)


class RaisedError(RejectedRowError):
    """An error that the script raised with RAISERROR or THROW."""
