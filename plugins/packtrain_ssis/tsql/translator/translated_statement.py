"""The result of translating one T-SQL statement."""

from collections.abc import Sequence
from typing import NamedTuple

from packtrain_ssis.tsql.schema import Column, Table


class TranslatedStatement(NamedTuple):
    """The commands that implement one T-SQL statement on the target database.

    They run atomically, in this order: `setup_commands`, `sql`, `additional_commands`,
    `cleanup_commands`. Their variables are delimited by `VARIABLE_DELIMITER`.
    """

    sql: str
    """The command that produces the statement's rows and row count. Empty for DDL."""
    columns: Sequence[Column] = ()
    """The columns of the result set."""
    setup_commands: Sequence[str] = ()
    additional_commands: Sequence[str] = ()
    """Commands whose row counts are added to that of `sql`."""
    cleanup_commands: Sequence[str] = ()
    assigned_variables: Sequence[str] = ()
    """The variables that receive the values of the last row."""
    insert_target: Table | None = None
    """The table that the statement inserts into, which determines @@IDENTITY."""
    changes_schema: bool = False
    """True if the statement creates or drops a table or an index."""

    @property
    def main_commands(self) -> list[str]:
        """The commands that contribute to the statement's result."""
        if not self.sql:
            return []
        return [self.sql, *self.additional_commands]

    @property
    def is_read_only(self) -> bool:
        """True for a query."""
        return self.sql.startswith("SELECT")
