"""The exceptions to which every driver's errors are translated."""

from packtrain import NotFoundError, TaskError

AUTOCOMMIT_HINT = (
    "give the task 'autocommit: true' (and 'transaction: not_supported' if it is inside one)"
)


class DatabaseError(TaskError):
    """The database rejected a statement, or is unreachable."""


class MissingTableError(DatabaseError, NotFoundError):
    """A statement refers to a table that does not exist."""


class CorruptDatabaseError(DatabaseError):
    """The database reports that its files are corrupt."""


class LockedError(DatabaseError):
    """Another connection holds a lock on the database file."""


class ReferencedTableError(DatabaseError):
    """Emptying a table would change another table. The transaction is still usable."""


class RejectedRowError(DatabaseError):
    """A row violates a constraint, or has a value that its column cannot store.

    Other rows of the batch may be valid. `column` is the offending column's name, if known.
    """

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column


class ConstraintError(RejectedRowError):
    """A constraint or a trigger rejects a row, whose values are valid for their columns."""
