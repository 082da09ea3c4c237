"""Translation of MERGE into UPDATE, DELETE and INSERT commands.

The rows of every WHEN clause are first copied to a temporary staging table, so that no clause
sees the changes of another.
"""

from collections.abc import Sequence
from enum import IntEnum

from sqlglot import exp

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.sqlglot_adapter import reject_other_arguments
from packtrain_ssis.tsql.schema import Column, Table, get_column
from packtrain_ssis.tsql.translator.cte import translate_with_clause
from packtrain_ssis.tsql.translator.dml import (
    build_insert,
    format_column_value,
    is_column_assignment,
    is_default_keyword,
    resolve_insert_columns,
)
from packtrain_ssis.tsql.translator.from_clause import (
    ClauseParts,
    format_clause,
    get_table_name,
    translate_joins,
)
from packtrain_ssis.tsql.translator.scope import Scope
from packtrain_ssis.tsql.translator.translated_statement import TranslatedStatement

# The name reads as a message, because the database quotes it when the unique index is violated.
_ROW_ID_COLUMN = '"a row that the MERGE would update twice"'


class _MatchKind(IntEnum):
    """The kinds of WHEN clause, in execution order."""

    NOT_MATCHED_BY_SOURCE = 0
    MATCHED = 1
    NOT_MATCHED_BY_TARGET = 2


def translate_merge(node: exp.Expr, scope: Scope) -> TranslatedStatement:
    """Translate the MERGE statement `node` in `scope`."""
    reject_other_arguments(node, "this", "using", "on", "whens", "with_")
    with_sql, scope = translate_with_clause(node, scope)
    table_name = get_table_name(node.this)
    if table_name.name.lower() in scope.ctes and not table_name.schema:
        raise UnsupportedError("a MERGE into a common table expression")
    table = scope.require_table(table_name)
    when_clauses = sorted(node.args["whens"].expressions, key=_get_match_kind)
    setup_commands = scope.dialect.build_lock_commands(table)
    main_commands = []
    cleanup_commands = []
    for index, when in enumerate(when_clauses):
        reject_other_arguments(when, "matched", "source", "condition", "then")
        action = when.args["then"]
        when_scope = scope.create_child()
        staging_table = scope.generate_name()
        row_id, from_parts = _translate_row_source(node, _get_match_kind(when), when_scope)
        condition = _translate_when_condition(when, when_clauses[:index], when_scope)
        values = _translate_action_values(action, table, when_scope)
        select_items = [f"{row_id} AS {_ROW_ID_COLUMN}"]
        select_items += [f"{sql} AS c{number}" for number, sql in enumerate(values.values())]
        query = f"SELECT {', '.join(select_items)} FROM {format_clause(from_parts)} AND {condition}"
        setup_commands.append(f"CREATE TEMPORARY TABLE {staging_table} AS {with_sql}{query}")
        if isinstance(action, exp.Update):
            setup_commands.append(
                f"CREATE UNIQUE INDEX {staging_table}_once ON {staging_table} ({_ROW_ID_COLUMN})"
            )
        change = _build_action(action, table, values, staging_table, scope)
        main_commands.append(change.sql)
        cleanup_commands += [*change.cleanup_commands, f"DROP TABLE {staging_table}"]
    return TranslatedStatement(
        main_commands[0],
        setup_commands=setup_commands,
        additional_commands=main_commands[1:],
        cleanup_commands=cleanup_commands,
    )


def _get_match_kind(when: exp.Expr) -> _MatchKind:
    if when.args.get("source"):
        return _MatchKind.NOT_MATCHED_BY_SOURCE
    if when.args.get("matched"):
        return _MatchKind.MATCHED
    return _MatchKind.NOT_MATCHED_BY_TARGET


def _translate_when_condition(
    when: exp.Expr, earlier_clauses: Sequence[exp.Expr], scope: Scope
) -> str:
    """Return the condition that `when` applies, and none of `earlier_clauses` of its kind does."""

    def translate_and_clause(clause: exp.Expr) -> str:
        if condition := clause.args.get("condition"):
            return scope.translate_condition(condition)
        return "(1 = 1)"

    exclusions = [
        f"{translate_and_clause(clause)} IS NOT TRUE"
        for clause in earlier_clauses
        if _get_match_kind(clause) is _get_match_kind(when)
    ]
    return " AND ".join([*exclusions, translate_and_clause(when)])


def _translate_row_source(
    merge: exp.Expr, kind: _MatchKind, scope: Scope
) -> tuple[str, ClauseParts]:
    """Return the target's row id, and the FROM and WHERE clauses for the rows of `kind`."""
    if kind is _MatchKind.NOT_MATCHED_BY_TARGET:
        outer_parts = translate_joins(merge.args["using"], (), scope)
        row_id = "0"  # there is no target row
        inner_node = merge.this
    else:
        outer_parts = translate_joins(merge.this, (), scope)
        row_id = scope.read_row_id(scope.sources[0])
        inner_node = merge.args["using"]
    inner_scope = scope if kind is _MatchKind.MATCHED else scope.create_child()
    inner_parts = translate_joins(inner_node, (), inner_scope)
    inner_parts.append(f" WHERE {inner_scope.translate_condition(merge.args['on'])}")
    if kind is _MatchKind.MATCHED:
        return row_id, [*outer_parts, ", ", *inner_parts]
    return row_id, [*outer_parts, " WHERE NOT EXISTS (SELECT 1 FROM ", *inner_parts, ")"]


def _translate_action_values(action: exp.Expr, table: Table, scope: Scope) -> dict[Column, str]:
    """Return the SQL for each column of `table` that `action` sets. A DELETE sets none."""
    assignments: list[tuple[Column, exp.Expr]] = []
    if isinstance(action, exp.Update):
        reject_other_arguments(action, "expressions")
        if not all(map(is_column_assignment, action.expressions)):
            raise UnsupportedError("setting a variable in a MERGE")
        for item in action.expressions:
            assignments.append((get_column(table.columns, item.this.name), item.expression))
    elif isinstance(action, exp.Insert) and isinstance(action.expression, exp.Tuple):
        reject_other_arguments(action, "this", "expression")
        column_names = []
        if action.this:
            column_names = [column.name for column in action.this.expressions]
        value_nodes = action.expression.expressions
        columns = resolve_insert_columns(table, column_names, len(value_nodes), scope)
        for column, value in zip(columns, value_nodes, strict=True):
            if not is_default_keyword(value):
                assignments.append((column, value))
    elif action.name.upper() != "DELETE":
        raise UnsupportedError("this action of a MERGE")
    return {
        column: format_column_value(scope.translate_expression(value), column, scope)
        for column, value in assignments
    }


def _build_action(
    action: exp.Expr, table: Table, values: dict[Column, str], staging_table: str, scope: Scope
) -> TranslatedStatement:
    """Return the command that applies `action` to `table`, for the rows of `staging_table`."""
    # A NULL is not read from the staging table, where PostgreSQL gives it the type text.
    staged_values = {
        column: "NULL" if sql == "NULL" else f"{staging_table}.c{number}"
        for number, (column, sql) in enumerate(values.items())
    }
    if isinstance(action, exp.Insert):
        query = f"SELECT {', '.join(staged_values.values())} FROM {staging_table}"
        return build_insert(table, list(staged_values), query, scope)
    alias = scope.generate_name()
    row_id = scope.dialect.row_id_template.format(alias)
    if isinstance(action, exp.Update):
        set_list = ", ".join(f"{column.sql} = {sql}" for column, sql in staged_values.items())
        return TranslatedStatement(
            f"UPDATE {table.sql} AS {alias} SET {set_list} "
            f"FROM {staging_table} WHERE {row_id} = {_ROW_ID_COLUMN}"
        )
    return TranslatedStatement(
        f"DELETE FROM {table.sql} AS {alias} "
        f"WHERE {row_id} IN (SELECT {_ROW_ID_COLUMN} FROM {staging_table})"
    )
