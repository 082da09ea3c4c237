"""The syntax tree of a T-SQL script."""

from collections.abc import Collection
from dataclasses import dataclass, field

from sqlglot import exp

from packtrain_ssis.tsql.parser.ddl_parser import DdlNode
from packtrain_ssis.tsql.schema import TableName
from packtrain_ssis.tsql.types.sql_types import SqlType


@dataclass(eq=False)
class SqlStatement:
    """A statement that the database executes.

    An assignment or a condition is also one: the parser rewrites it as a SELECT.
    """

    tree: exp.Expr | DdlNode
    text: str
    line: int
    database: str
    """The database of the latest USE; empty if there was none."""
    qualified_names: Collection[TableName]
    """Every `a.b` in the script, as a candidate for `schema.table`."""

    # `load_script` sets the remaining fields, from a translation without a database.
    tables: list[TableName] = field(default_factory=list)
    """The tables that the translation looks up."""
    is_read_only: bool = False
    assigns_variables: bool = False


@dataclass(frozen=True)
class IfStatement:
    """IF, with an optional ELSE."""

    condition: SqlStatement
    then_body: list[ScriptNode]
    else_body: list[ScriptNode]


@dataclass(frozen=True)
class WhileStatement:
    """WHILE."""

    condition: SqlStatement
    body: list[ScriptNode]


@dataclass(frozen=True)
class TryStatement:
    """TRY and CATCH."""

    try_body: list[ScriptNode]
    catch_body: list[ScriptNode]


@dataclass(frozen=True)
class RaiseStatement:
    """RAISERROR, or THROW with arguments."""

    arguments: SqlStatement
    """A SELECT of the severity, the message, and the values to substitute into the message."""


@dataclass(frozen=True)
class WaitStatement:
    """WAITFOR DELAY."""

    seconds: float


@dataclass(frozen=True)
class ControlStatement:
    """BEGIN TRANSACTION, COMMIT, ROLLBACK, BREAK, CONTINUE, RETURN, or THROW without arguments."""

    keyword: str
    """The statement's first keyword."""


type ScriptNode = (
    SqlStatement
    | IfStatement
    | WhileStatement
    | TryStatement
    | RaiseStatement
    | WaitStatement
    | ControlStatement
)


@dataclass
class Batch:
    """The part of a script between two `GO` lines."""

    body: list[ScriptNode] = field(default_factory=list)
    variable_types: dict[str, SqlType] = field(default_factory=dict)
    """The type of each variable that the batch declares."""
    sql_statements: list[SqlStatement] = field(default_factory=list)
    """The SQL statements in `body` at any depth, in source order."""
    uses_savepoints: bool = False
    """True if the batch has a transaction or a TRY."""

    @property
    def is_read_only(self) -> bool:
        """True if the batch needs no write access to the database."""
        if self.uses_savepoints:
            return False
        return all(statement.is_read_only for statement in self.sql_statements)


@dataclass(frozen=True)
class Script:
    """A parsed T-SQL script."""

    batches: list[Batch]
    variable_names: frozenset[str]
    """Every variable and `?` marker that the script references."""

    @property
    def marker_count(self) -> int:
        """The number of `?` markers."""
        return sum(name.startswith("?") for name in self.variable_names)

    @property
    def top_level_nodes(self) -> list[ScriptNode]:
        """The bodies of all batches, concatenated."""
        return [node for batch in self.batches for node in batch.body]

    @property
    def sql_statements(self) -> list[SqlStatement]:
        """The SQL statements of all batches at any depth, in source order."""
        return [statement for batch in self.batches for statement in batch.sql_statements]
