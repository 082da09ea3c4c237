"""The interface between the translator and a target database."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from packtrain_sql.session.interface import SqlSession
from packtrain_ssis.tsql.schema import Table, TableName
from packtrain_ssis.tsql.types.sql_types import SqlType


class SqlDialect(ABC):
    """Generates the SQL that gives SQL Server's behaviour on one kind of database.

    Every SQL expression that a method takes or returns can be used as an operand without added
    parentheses. Inside expressions, a BIT is an integer.
    """

    local_now_sql: ClassVar[str]
    utc_now_sql: ClassVar[str]
    new_guid_sql: ClassVar[str]
    no_limit_sql: ClassVar[str]
    """The LIMIT value that selects all rows."""
    row_id_template: ClassVar[str]
    """An expression that identifies a row of the table with the alias `{0}`."""
    identity_is_primary_key: ClassVar[bool]
    """True if an identity column must be the table's primary key."""
    optimizes_expression_joins: ClassVar[bool]
    """True if a join on expressions is as efficient as a join on columns."""

    # Expressions

    @abstractmethod
    def format_literal(self, value: Any, sql_type: SqlType) -> str:
        """Return the literal for `value`, which has the type `sql_type`."""

    def annotate_type(self, sql: str, sql_type: SqlType) -> str:
        """Return `sql` with `sql_type` made explicit, if the database could infer another type."""
        return sql

    def annotate_type_and_collation(self, sql: str, sql_type: SqlType) -> str:
        """Return `sql` with `sql_type` made explicit, and for text also the collation."""
        sql = self.annotate_type(sql, sql_type)
        if sql_type.family == "text":
            return self.apply_collation(sql)
        return sql

    @abstractmethod
    def decode_column(self, column: str, sql_type: SqlType) -> str:
        """Return the expression that reads `column`, a table's column of type `sql_type`."""

    def encode_value(self, sql: str, sql_type: SqlType) -> str:
        """Return the expression `sql` as a column or a result of type `sql_type` represents it."""
        return sql

    def decode_result(self, value: Any, sql_type: SqlType) -> Any:
        """Return a fetched `value` of type `sql_type` as SQL Server's driver would return it."""
        return value

    @abstractmethod
    def format_conversion(
        self, sql: str, source: SqlType, target: SqlType, style: int | None, *, null_on_error: bool
    ) -> str:
        """Return the expression that converts `sql` from `source` to `target` with `style`.

        With `null_on_error`, an invalid value gives NULL, as in TRY_CONVERT.
        """

    @abstractmethod
    def format_comparison_key(self, sql: str, sql_type: SqlType) -> str:
        """Return an expression that compares and sorts as `sql`, a `sql_type`, would in T-SQL."""

    @abstractmethod
    def apply_collation(self, sql: str) -> str:
        """Return the text expression `sql` with a collation in which MIN and MAX ignore case."""

    @abstractmethod
    def format_any_value(self, sql: str) -> str:
        """Return an aggregate that selects one value of `sql` from a group.

        The values in a group have equal comparison keys, but can differ in case or trailing spaces.
        """

    @abstractmethod
    def format_call(self, function_name: str, arguments: Sequence[str]) -> str:
        """Return a call of `SCALAR_FUNCTIONS[function_name]` with `arguments`."""

    @abstractmethod
    def format_arithmetic(self, operator: str, left: str, right: str, result_type: SqlType) -> str:
        """Return `left operator right`, computed in `result_type`."""

    @abstractmethod
    def format_sum(self, sql: str, result_type: SqlType, quantifier: str, over_clause: str) -> str:
        """Return `SUM(quantifier sql) over_clause`, computed in `result_type`.

        `quantifier` is "DISTINCT " or empty. `over_clause` is empty for a grouped aggregate.
        """

    def evaluate_once(self, sql: str) -> str:
        """Return the expression `sql` such that it has the same value for all rows."""
        return sql

    def format_scalar_subquery(self, query: str, column: str) -> str:
        """Return an expression for the `column` of `query`, which fails if it has several rows."""
        return f"({query})"

    # Tables and indexes

    @abstractmethod
    async def fetch_table(self, name: TableName, session: SqlSession) -> Table:
        """Look up the table `name` through `session`. A missing table has no columns."""

    @abstractmethod
    def format_column_type(self, sql_type: SqlType) -> str:
        """Return the column type that stores `sql_type`."""

    @abstractmethod
    def format_identity_type(self, sql_type: SqlType, seed: int, increment: int) -> str:
        """Return the type and options of a column declared `sql_type IDENTITY(seed, increment)`."""

    def format_column_constraints(self, column: str, sql_type: SqlType) -> str:
        """Return the end of the definition of `column` that makes it behave as a `sql_type`."""
        return ""

    @abstractmethod
    def format_index_key(self, column: str, sql_type: SqlType) -> str:
        """Return the index key for `column`, a `sql_type`, that comparisons can use.

        For text, the key is case-insensitive.
        """

    def qualify_index_name(self, table: Table, index_name: str) -> str:
        """Return `index_name`, with the schema of `table` if DROP INDEX requires it."""
        return index_name

    @abstractmethod
    def format_last_identity_query(self, table: Table) -> str:
        """Return a query for the identity value that this session last generated for `table`."""

    @abstractmethod
    def build_truncate_commands(self, table: Table) -> list[str]:
        """Return the commands that empty `table` and reset its identity."""

    def build_schema_commands(self, table: Table) -> list[str]:
        """Return the commands that create the schema of `table`, if it is missing."""
        return []

    def build_lock_commands(self, table: Table) -> list[str]:
        """Return the commands that block other writers of `table`, so that row ids stay valid."""
        return []

    def build_reseed_commands(self, table: Table) -> list[str]:
        """Return the commands that advance the identity of `table` past explicit values."""
        return []


def quote_string(text: str) -> str:
    """Return `text` as a standard SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    """Return `name` as a standard SQL quoted identifier."""
    return '"' + name.replace('"', '""') + '"'
