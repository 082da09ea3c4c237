"""Name resolution for one statement, and the typed SQL fragments that the translator combines."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

from sqlglot import exp

from packtrain.errors import format_unknown_name
from packtrain_sql.errors import DatabaseError, MissingTableError, RejectedRowError
from packtrain_ssis.tsql.dialects.base import SqlDialect
from packtrain_ssis.tsql.dialects.scalar_functions import SCALAR_FUNCTIONS
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.schema import WILDCARD_COLUMN, Column, Table, TableName, find_columns
from packtrain_ssis.tsql.types import sql_types
from packtrain_ssis.tsql.types.conversion import convert_value, validate_conversion
from packtrain_ssis.tsql.types.sql_types import SqlType

VARIABLE_DELIMITER = "\0"
"""Surrounds each variable name in translated SQL. The lexer rejects this character in a script."""

SYSTEM_VARIABLE_TYPES = frozendict(
    {
        "@@rowcount": sql_types.INT,
        "@@trancount": sql_types.INT,
        "@@identity": SqlType("decimal", 38, 0),
        "@@error_message": sql_types.TEXT,
    }
)
"""The variables that the interpreter maintains. `@@error_message` backs ERROR_MESSAGE()."""


def extract_variables(sql: str) -> tuple[str, list[str]]:
    """Return the translated `sql` with a `?` marker for each variable, and the variable names."""
    fragments = sql.split(VARIABLE_DELIMITER)
    return "?".join(fragments[::2]), fragments[1::2]


class Term(NamedTuple):
    """A translated scalar expression."""

    sql: str
    type: SqlType
    constant: Any = None
    """The value, if it is known during translation and is not NULL."""


type Projection = Sequence[tuple[str, Term]]
"""The name and expression of each column in a select list."""


class Query(NamedTuple):
    """A translated query."""

    sql: str
    columns: tuple[Column, ...]


@dataclass
class Source:
    """A table or subquery in a FROM clause. `str()` returns its SQL."""

    name: str
    """The name that qualifies its columns in T-SQL."""
    alias: str
    """The name that qualifies its columns in the generated SQL."""
    sql: str
    columns: Sequence[Column]
    table_name: TableName | None = None
    """None for a subquery or a common table expression."""
    has_explicit_alias: bool = False
    is_nullable: bool = False
    """True if an outer join can produce rows in which all its columns are NULL."""
    forbids_computed_columns: bool = False
    """True if it cannot be wrapped in the subquery that `computed_columns` require."""
    computed_columns: dict[str, str] = field(default_factory=dict)
    """The name of each expression that is evaluated once per row, before any join."""

    def add_computed_column(self, sql: str) -> str:
        """Add the expression `sql` as a column of this source, and return a reference to it."""
        name = self.computed_columns.setdefault(sql, f"tsql_key_{len(self.computed_columns)}")
        return f"{self.alias}.{name}"

    def __str__(self) -> str:
        aliased_sql = f"{self.sql} AS {self.alias}"
        if not self.computed_columns:
            return aliased_sql
        select_list = ", ".join(f"{sql} AS {name}" for sql, name in self.computed_columns.items())
        # The OFFSET prevents SQLite from flattening the subquery into the join.
        return f"(SELECT *, {select_list} FROM {aliased_sql} LIMIT -1 OFFSET 0) AS {self.alias}"


@dataclass
class StatementContext:
    """The inputs and state that all scopes of one statement share."""

    dialect: SqlDialect
    tables: Mapping[TableName, Table] | None
    """None in a translation without a database, where every table has every column."""
    variable_types: Mapping[str, SqlType]
    qualified_names: Collection[TableName]
    """Every `a.b` in the script, as a candidate for `schema.table`."""

    # Expressions, conditions and queries contain each other. Their modules call one another
    # through these functions, which avoids an import cycle.
    translate_expression: Callable[[exp.Expr, Scope], Term]
    translate_condition: Callable[[exp.Expr, Scope], str]
    translate_query: Callable[[exp.Expr, Scope], Query]

    referenced_tables: list[TableName] = field(default_factory=list)
    """The tables that have been looked up."""
    alias_numbers: Iterator[int] = field(default_factory=count)


@dataclass
class Scope:
    """The names that are visible in one query, and the operations that build a `Term`."""

    context: StatementContext
    parent: Scope | None = None
    """The scope of the enclosing query."""
    sources: list[Source] = field(default_factory=list)
    ctes: Mapping[str, Table] = field(default_factory=dict)
    """The common table expressions, by lower-case name."""
    grouped_expressions: Mapping[str, str] = field(default_factory=dict)
    """For the SQL of a GROUP BY expression, the SQL that replaces it in the later clauses."""

    @property
    def dialect(self) -> SqlDialect:
        """The dialect of the target database."""
        return self.context.dialect

    @property
    def has_database(self) -> bool:
        """False while a script is validated, when the tables are unknown."""
        return self.context.tables is not None

    def create_child(self) -> Scope:
        """Return an empty scope for a subquery."""
        return Scope(self.context, self, ctes=self.ctes)

    def without_grouping(self) -> Scope:
        """Return this scope as it applies before GROUP BY, as in the argument of an aggregate."""
        return replace(self, grouped_expressions={})

    def generate_name(self) -> str:
        """Return an identifier that is unique in the statement."""
        return f"tsql_{next(self.context.alias_numbers)}"

    # Recursion

    def translate_expression(self, node: exp.Expr) -> Term:
        """Translate the scalar expression `node` in this scope."""
        return self.context.translate_expression(node, self)

    def translate_condition(self, node: exp.Expr) -> str:
        """Translate the search condition `node` in this scope."""
        return self.context.translate_condition(node, self)

    def translate_query(self, node: exp.Expr) -> Query:
        """Translate the query `node`, which can refer to the columns of this scope."""
        return self.context.translate_query(node, self)

    # Tables and columns

    def look_up_table(self, name: TableName) -> Table:
        """Return the table `name`, and record the dependency. A missing table has no columns."""
        self.context.referenced_tables.append(name)
        if self.context.tables is None:
            return Table(str(name), (WILDCARD_COLUMN,))
        return self.context.tables[name]

    def require_table(self, name: TableName) -> Table:
        """Return the table `name`, or raise `MissingTableError`."""
        table = self.look_up_table(name)
        if not table.columns:
            raise MissingTableError(f"there is no table {name}")
        return table

    def add_subquery(self, query: Query, name: str = "") -> Source:
        """Add `query` as a source with the T-SQL alias `name`, and return that source."""
        source = Source(name, self.generate_name(), f"({query.sql})", query.columns)
        self.sources.append(source)
        return source

    def resolve_column(self, node: exp.Expr) -> Term:
        """Translate the column reference `node`, using the innermost scope that has the column."""
        scope: Scope | None = self
        visible_names = []
        while scope:
            matches = []
            for source in scope.find_sources(node):
                matches += [(source, column) for column in find_columns(source.columns, node.name)]
                visible_names += [column.name for column in source.columns]
            if len(matches) > 1 and self.has_database:
                raise DatabaseError(f"the column name '{node.name}' is ambiguous")
            if matches:
                return scope.read_column(*matches[0])
            scope = scope.parent
        qualified_name = ".".join(filter(None, (node.text("table"), node.name)))
        raise DatabaseError(format_unknown_name("column", qualified_name, visible_names))

    def find_sources(self, node: exp.Expr) -> list[Source]:
        """Return the sources that match the qualifiers of `node`, a column reference or a `*`."""
        table = node.text("table").lower()
        schema = node.text("db").lower()
        sources = [source for source in self.sources if table in ("", source.name.lower())]
        if not schema:
            return sources
        return [
            source
            for source in sources
            if source.table_name and schema == (source.table_name.schema.lower() or "dbo")
        ]

    def read_column(self, source: Source, column: Column) -> Term:
        """Return the term for `column` of `source`."""
        sql = column.sql
        if source.alias:
            sql = f"{source.alias}.{sql}"
        if column.is_stored:
            sql = self.dialect.decode_column(sql, column.type)
        return Term(self.grouped_expressions.get(sql, sql), column.type)

    def read_row_id(self, source: Source) -> str:
        """Return the SQL for the row id of `source`, a table.

        A source with computed columns is a subquery, which has a row id only if it selects one.
        """
        sql = self.dialect.row_id_template.format(source.alias)
        source.forbids_computed_columns = not source.computed_columns
        if source.computed_columns:
            return source.add_computed_column(sql)
        return sql

    # Terms

    def read_variable(self, name: str) -> Term:
        """Return the term for the variable `name`, whose value is bound at execution."""
        if name not in self.context.variable_types:
            if name.startswith("@@"):
                raise UnsupportedError(name.upper())
            if self.has_database:
                raise DatabaseError(f"{name} is neither declared nor a parameter")
        sql_type = self.context.variable_types.get(name, sql_types.ANY)
        if sql_type == sql_types.NULL:
            return Term("NULL", sql_type)
        marker = f"{VARIABLE_DELIMITER}{name}{VARIABLE_DELIMITER}"
        return Term(self.dialect.annotate_type(marker, sql_type), sql_type)

    def make_constant(self, value: Any, sql_type: SqlType | None = None) -> Term:
        """Return the literal for `value`. By default, `sql_type` is inferred from it."""
        sql_type = sql_type or sql_types.infer_type(value)
        return Term(self.dialect.format_literal(value, sql_type), sql_type, value)

    def convert_term(
        self, term: Term, target: SqlType, style: int | None = None, *, null_on_error: bool = False
    ) -> Term:
        """Convert `term` to `target` with CONVERT's `style`. A constant is converted at once.

        With `null_on_error`, an invalid value gives NULL, as in TRY_CONVERT.
        """
        if target.is_untyped or term.type == target:
            return term
        if term.type == sql_types.NULL:
            return self.make_constant(None, target)
        validate_conversion(term.type, target, style)
        if term.constant is not None:
            # An invalid constant is an error only if the database evaluates it for some row.
            with suppress(RejectedRowError):
                value = convert_value(term.constant, term.type, target, style)
                return self.make_constant(value, target)
        sql = self.dialect.format_conversion(
            term.sql, term.type, target, style, null_on_error=null_on_error
        )
        return Term(sql, target)

    def translate_as(self, node: exp.Expr, target: SqlType) -> Term:
        """Translate the scalar expression `node`, and convert it to `target`."""
        return self.convert_term(self.translate_expression(node), target)

    def convert_to_common_type(self, terms: Sequence[Term]) -> list[Term]:
        """Convert all `terms` to the type with the highest precedence."""
        common_type = sql_types.find_common_type(term.type for term in terms)
        return [self.convert_term(term, common_type) for term in terms]

    def format_comparison_key(self, term: Term) -> str:
        """Return SQL that compares, groups and sorts as `term` would in T-SQL."""
        return self.dialect.format_comparison_key(term.sql, term.type)

    def call_function(self, name: str, *arguments: Term) -> Term:
        """Return a call of `SCALAR_FUNCTIONS[name]`, with `arguments` converted as it requires."""
        function = SCALAR_FUNCTIONS[name]
        argument_sql = [
            self.convert_term(argument, parameter_type).sql
            for argument, parameter_type in zip(arguments, function.parameter_types, strict=True)
        ]
        return Term(self.dialect.format_call(name, argument_sql), function.result_type)

    def apply_arithmetic(self, operator: str, left: Term, right: Term) -> Term:
        """Return `left operator right`, with SQL Server's result type."""
        result_type = sql_types.infer_arithmetic_type(operator, left.type, right.type)
        if sql_types.NULL in (left.type, right.type):
            return self.make_constant(None, result_type)
        if not left.type.is_number:
            left = self.convert_term(left, result_type)
        if not right.type.is_number:
            right = self.convert_term(right, result_type)
        sql = self.dialect.format_arithmetic(operator, left.sql, right.sql, result_type)
        return Term(sql, result_type)
