"""The entry point of the translator: translation of one `SqlStatement`."""

from collections.abc import Callable, Mapping

from sqlglot import exp

from packtrain_ssis.tsql.dialects.base import SqlDialect
from packtrain_ssis.tsql.errors import TranslationError, UnsupportedError
from packtrain_ssis.tsql.parser.script_nodes import SqlStatement
from packtrain_ssis.tsql.parser.sqlglot_adapter import get_placeholder_value
from packtrain_ssis.tsql.schema import Table, TableName
from packtrain_ssis.tsql.translator.conditions import translate_condition
from packtrain_ssis.tsql.translator.cte import translate_query
from packtrain_ssis.tsql.translator.ddl import translate_ddl, translate_select_into
from packtrain_ssis.tsql.translator.dml import translate_delete, translate_insert, translate_update
from packtrain_ssis.tsql.translator.expressions import translate_expression
from packtrain_ssis.tsql.translator.from_clause import get_table_name
from packtrain_ssis.tsql.translator.merge import translate_merge
from packtrain_ssis.tsql.translator.scope import Scope, StatementContext
from packtrain_ssis.tsql.translator.select import format_result_list, wrap_as_subquery
from packtrain_ssis.tsql.translator.translated_statement import TranslatedStatement
from packtrain_ssis.tsql.types.sql_types import SqlType

_DML_TRANSLATORS: frozendict[type, Callable[[exp.Expr, Scope], TranslatedStatement]] = frozendict(
    {
        exp.Insert: translate_insert,
        exp.Update: translate_update,
        exp.Delete: translate_delete,
        exp.Merge: translate_merge,
    }
)


def translate_statement(
    statement: SqlStatement,
    dialect: SqlDialect,
    tables: Mapping[TableName, Table] | None,
    variable_types: Mapping[str, SqlType],
) -> tuple[TranslatedStatement, list[TableName]]:
    """Translate `statement` into `dialect`. Return the result and the tables that it depends on.

    `tables` must contain all of `statement.tables`. If it is None, every table is assumed to have
    every column, and the result is good only for validation. `variable_types` has the type of each
    variable and parameter. Raise `TranslationError` for an unsupported construct.
    """
    context = StatementContext(
        dialect,
        tables,
        variable_types,
        statement.qualified_names,
        translate_expression,
        translate_condition,
        translate_query,
    )
    tree = statement.tree
    try:
        if isinstance(tree, exp.Expr):
            translate = _DML_TRANSLATORS.get(type(tree), _translate_select_statement)
            translation = translate(tree, Scope(context))
        else:
            translation = translate_ddl(tree, Scope(context))
    except UnsupportedError as error:
        raise TranslationError(error, statement.text, statement.line) from None
    except RecursionError:
        raise TranslationError("such deep nesting", statement.text, statement.line) from None
    return translation, context.referenced_tables


def _translate_select_statement(node: exp.Expr, scope: Scope) -> TranslatedStatement:
    node = node.copy()  # the parsed tree is cached, so it must not be modified
    first_select = node
    while isinstance(first_select, exp.SetOperation):
        first_select = first_select.this
    if into_clause := first_select.args.pop("into", None):
        table_name = get_table_name(into_clause.this)
        return translate_select_into(table_name, scope.translate_query(node), scope)
    variable_names = []
    if isinstance(node, exp.Select):
        variable_names = _extract_assignments(node)
    projection, from_sql = wrap_as_subquery(scope.translate_query(node), scope)
    if variable_names:
        variable_types = [scope.read_variable(name).type for name in variable_names]
        projection = [
            ("", scope.convert_term(term, variable_type))
            for (_, term), variable_type in zip(projection, variable_types, strict=True)
        ]
    select_list, columns = format_result_list(projection, scope)
    sql = f"SELECT {select_list}{from_sql}"
    return TranslatedStatement(sql, columns, assigned_variables=variable_names)


def _extract_assignments(select: exp.Expr) -> list[str]:
    """Rewrite `SELECT @a = x` in place as `SELECT x`, and return the names of the variables."""
    items = select.expressions
    names = []
    for item in items:
        if isinstance(item, exp.EQ) and (name := get_placeholder_value(item.this)):
            names.append(name)
    if not names:
        return []
    if len(names) != len(items):
        raise UnsupportedError("a SELECT that both sets variables and returns rows")
    for index, item in enumerate(items):
        # With a FROM clause, the previous row has already assigned every variable.
        assigned_names = names if select.args.get("from_") else names[:index]
        for placeholder in item.expression.find_all(exp.Placeholder):
            if get_placeholder_value(placeholder) in assigned_names:
                raise UnsupportedError("a SELECT that reads a variable while it sets it")
    select.set("expressions", [item.expression for item in items])
    return names
