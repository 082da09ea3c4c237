"""Translation of INSERT, UPDATE and DELETE."""

from collections.abc import Sequence

from sqlglot import exp

from packtrain_sql.errors import DatabaseError
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.sqlglot_adapter import reject_other_arguments
from packtrain_ssis.tsql.schema import Column, Table, get_column
from packtrain_ssis.tsql.translator.cte import translate_with_clause
from packtrain_ssis.tsql.translator.from_clause import (
    ClauseParts,
    add_table_source,
    format_clause,
    get_table_name,
    translate_joins,
)
from packtrain_ssis.tsql.translator.scope import Query, Scope, Source, Term
from packtrain_ssis.tsql.translator.select import (
    format_result_list,
    translate_select_list,
    translate_where_clause,
    wrap_as_subquery,
)
from packtrain_ssis.tsql.translator.translated_statement import TranslatedStatement
from packtrain_ssis.tsql.types import sql_types

_ROW_ID_ALIAS = "tsql row"


def format_column_value(term: Term, column: Column, scope: Scope) -> str:
    """Return the SQL that stores `term` in `column`, in the dialect of `scope`.

    Text is not truncated, so that the column's constraint rejects a value that is too long.
    """
    if term.type == sql_types.NULL:
        return "NULL"
    target_type = sql_types.TEXT if column.type.family == "text" else column.type
    return scope.dialect.encode_value(scope.convert_term(term, target_type).sql, target_type)


def is_default_keyword(node: exp.Expr) -> bool:
    """Return True if `node` is the keyword DEFAULT in a VALUES list."""
    return isinstance(node, exp.Var) and node.name == "DEFAULT"


def is_column_assignment(node: exp.Expr) -> bool:
    """Return True if `node`, an item of a SET clause, assigns to a column and not a variable."""
    return isinstance(node, exp.EQ) and isinstance(node.this, exp.Column)


# INSERT


def translate_insert(node: exp.Expr, scope: Scope) -> TranslatedStatement:
    """Translate the INSERT statement `node` in `scope`."""
    reject_other_arguments(node, "this", "expression", "returning", "default", "with_")
    with_sql, scope = translate_with_clause(node, scope)
    target = node.this
    column_names = []
    if isinstance(target, exp.Schema) and target.expressions:
        column_names = [column.name for column in target.expressions]
        target = target.this
    table = scope.require_table(get_table_name(target))
    row_source = node.expression
    if node.args.get("default"):
        insert = TranslatedStatement(f"INSERT INTO {table.sql} DEFAULT VALUES", insert_target=table)
    elif isinstance(row_source, exp.Values):
        rows = [row.expressions for row in row_source.expressions]
        insert = _build_insert_from_values(table, column_names, rows, scope)
    elif row_source:
        query = scope.translate_query(row_source)
        insert = build_insert_from_query(table, column_names, query, scope)
    else:
        raise UnsupportedError("an INSERT without VALUES or a query")
    return _add_output_clause(insert._replace(sql=with_sql + insert.sql), node, table, scope)


def resolve_insert_columns(
    table: Table, column_names: Sequence[str], value_count: int, scope: Scope
) -> list[Column]:
    """Return the columns of `table` that an INSERT of `value_count` values fills, in `scope`.

    Without `column_names`, the identity column is included only if every column has a value.
    """
    if column_names:
        columns = [get_column(table.columns, name) for name in column_names]
    elif value_count == len(table.columns):
        columns = list(table.columns)
    else:
        columns = [column for column in table.columns if not column.is_identity]
    if not scope.has_database:
        return [table.columns[0]] * value_count
    if len(columns) != value_count:
        raise DatabaseError(f"the INSERT has {value_count} value(s) for {len(columns)} column(s)")
    return columns


def build_insert(
    table: Table, columns: Sequence[Column], rows_sql: str, scope: Scope
) -> TranslatedStatement:
    """Return an INSERT of `rows_sql`, a VALUES or SELECT in `scope`, into `columns` of `table`."""
    reseed_commands = []
    if table.identity_column in columns:
        reseed_commands = scope.dialect.build_reseed_commands(table)
    column_list = ", ".join(column.sql for column in columns)
    sql = f"INSERT INTO {table.sql} ({column_list}) {rows_sql}"
    return TranslatedStatement(sql, cleanup_commands=reseed_commands, insert_target=table)


def build_insert_from_query(
    table: Table, column_names: Sequence[str], query: Query, scope: Scope
) -> TranslatedStatement:
    """Return an INSERT of `query` in `scope` into `column_names` of `table`; if empty, into all."""
    projection, from_sql = wrap_as_subquery(query, scope)
    columns = resolve_insert_columns(table, column_names, len(projection), scope)
    values = [
        format_column_value(term, column, scope)
        for (_, term), column in zip(projection, columns, strict=True)
    ]
    return build_insert(table, columns, f"SELECT {', '.join(values)}{from_sql}", scope)


def _build_insert_from_values(
    table: Table, column_names: Sequence[str], rows: Sequence[Sequence[exp.Expr]], scope: Scope
) -> TranslatedStatement:
    if len(set(map(len, rows))) != 1:
        raise DatabaseError("the rows of the INSERT have different lengths")
    columns = resolve_insert_columns(table, column_names, len(rows[0]), scope)
    # SQLite has no DEFAULT in VALUES, so a column that is DEFAULT in every row is omitted.
    included_columns = {
        index: column
        for index, column in enumerate(columns)
        if not all(is_default_keyword(row[index]) for row in rows)
    }
    has_default = any(is_default_keyword(row[index]) for row in rows for index in included_columns)
    if has_default or not included_columns:
        raise UnsupportedError("DEFAULT for only some of a column's rows, or for every column")
    row_sql = []
    for row in rows:
        values = [
            format_column_value(scope.translate_expression(row[index]), column, scope)
            for index, column in included_columns.items()
        ]
        row_sql.append(f"({', '.join(values)})")
    values_sql = f"VALUES {', '.join(row_sql)}"
    return build_insert(table, list(included_columns.values()), values_sql, scope)


def _add_output_clause(
    translation: TranslatedStatement, node: exp.Expr, table: Table, scope: Scope
) -> TranslatedStatement:
    """Append the OUTPUT clause of `node`, if it has one, to `translation` as RETURNING."""
    output_clause = node.args.get("returning")
    if not output_clause:
        return translation
    reject_other_arguments(output_clause, "expressions")
    if any(column.table.lower() != "inserted" for column in output_clause.find_all(exp.Column)):
        raise UnsupportedError("OUTPUT of anything but inserted")
    inserted = Source("inserted", "", "", table.columns, forbids_computed_columns=True)
    output_scope = Scope(scope.context, sources=[inserted])
    projection = translate_select_list(output_clause.expressions, output_scope)
    select_list, columns = format_result_list(projection, output_scope)
    return translation._replace(sql=f"{translation.sql} RETURNING {select_list}", columns=columns)


# UPDATE and DELETE


def translate_update(node: exp.Expr, scope: Scope) -> TranslatedStatement:
    """Translate the UPDATE statement `node` in `scope`."""
    reject_other_arguments(node, "this", "expressions", "from_", "where", "returning", "with_")
    with_sql, scope = translate_with_clause(node, scope)
    from_clause = node.args.get("from_")
    target, from_parts = _resolve_target(node.this, from_clause and from_clause.this, scope)
    if not target.table_name:
        raise UnsupportedError("an UPDATE of a subquery or common table expression")
    table = scope.require_table(target.table_name)
    new_values = {}
    for assignment in node.expressions:
        if not is_column_assignment(assignment):
            raise UnsupportedError("setting a variable in an UPDATE")
        column = get_column(table.columns, assignment.this.name)
        term = scope.translate_expression(assignment.expression)
        new_values[column.sql] = format_column_value(term, column, scope)
    where_sql = translate_where_clause(node, scope)
    # In a direct UPDATE, SQLite would let a subquery read rows that are already updated.
    has_subquery = any(assignment.find(exp.Select) for assignment in node.expressions)
    if len(from_parts) == 1 and not has_subquery:
        set_list = ", ".join(f"{column} = {value}" for column, value in new_values.items())
        update = TranslatedStatement(f"{with_sql}UPDATE {target} SET {set_list}{where_sql}")
    else:
        sql = _format_update_by_row_id(table, target, new_values, [*from_parts, where_sql], scope)
        lock_commands = scope.dialect.build_lock_commands(table)
        update = TranslatedStatement(with_sql + sql, setup_commands=lock_commands)
    return _add_output_clause(update, node, table, scope)


def _format_update_by_row_id(
    table: Table, target: Source, new_values: dict[str, str], from_parts: ClauseParts, scope: Scope
) -> str:
    """Return an UPDATE that computes all `new_values` in a subquery, and joins it by row id."""
    table_alias = scope.generate_name()
    subquery_alias = scope.generate_name()
    select_items = [f"{scope.read_row_id(target)} AS tsql_row"]
    assignments = []
    for column, value in new_values.items():
        if value == "NULL":  # in a subquery, PostgreSQL would give it the type text
            assignments.append(f"{column} = NULL")
            continue
        value_alias = scope.generate_name()
        select_items.append(f"{value} AS {value_alias}")
        assignments.append(f"{column} = {value_alias}")
    subquery = f"SELECT {', '.join(select_items)} FROM {format_clause(from_parts)}"
    row_id = scope.dialect.row_id_template.format(table_alias)
    return (
        f"UPDATE {table.sql} AS {table_alias} SET {', '.join(assignments)} "
        f"FROM ({subquery}) AS {subquery_alias} WHERE {row_id} = tsql_row"
    )


def translate_delete(node: exp.Expr, scope: Scope) -> TranslatedStatement:
    """Translate the DELETE statement `node` in `scope`."""
    reject_other_arguments(node, "this", "tables", "where", "with_")
    node = node.copy()  # the parsed tree is cached, so it must not be modified
    target_nodes = node.args.get("tables") or []
    if len(target_nodes) != 1:
        raise UnsupportedError("a DELETE from several tables")
    base_table_node = _add_row_id_to_target_query(node, target_nodes[0])
    with_sql, scope = translate_with_clause(node, scope)
    target, from_parts = _resolve_target(target_nodes[0], node.this, scope)
    if target.table_name:
        table = scope.require_table(target.table_name)
    elif base_table_node:
        table = scope.require_table(get_table_name(base_table_node))
    else:
        raise UnsupportedError("a DELETE from a subquery that does not read one table's rows")
    where_sql = translate_where_clause(node, scope)
    if target.table_name and len(from_parts) == 1:
        return TranslatedStatement(f"{with_sql}DELETE FROM {target}{where_sql}")
    table_alias = scope.generate_name()
    if target.table_name:
        selected_row_id = scope.read_row_id(target)
    else:
        selected_row_id = f"{target.alias}.{target.columns[-1].sql}"
    subquery = f"SELECT {selected_row_id} FROM {format_clause(from_parts)}{where_sql}"
    row_id = scope.dialect.row_id_template.format(table_alias)
    return TranslatedStatement(
        f"{with_sql}DELETE FROM {table.sql} AS {table_alias} WHERE {row_id} IN ({subquery})",
        setup_commands=scope.dialect.build_lock_commands(table),
    )


def _add_row_id_to_target_query(delete: exp.Expr, target_node: exp.Expr) -> exp.Expr | None:
    """If the target is a CTE or subquery over one table, append the row id to its select list.

    Return the node of that table, or None for any other target.
    """
    named_queries = [query for query in delete.find_all(exp.CTE, exp.Subquery) if query.alias]
    matches = [query for query in named_queries if query.alias.lower() == target_node.name.lower()]
    if target_node.text("db") or len(matches) != 1 or matches[0].alias_column_names:
        return None
    select = matches[0].this
    if not isinstance(select, exp.Select) or not select.args.get("from_"):
        return None
    if any(select.args.get(clause) for clause in ("joins", "group", "distinct")):
        return None
    table_node: exp.Expr = select.args["from_"].this
    if any(query.alias.lower() == table_node.name.lower() for query in named_queries):
        return None
    row_id = exp.Alias(this=exp.Pseudocolumn(), alias=exp.to_identifier(_ROW_ID_ALIAS))
    select.append("expressions", row_id)
    return table_node


def _resolve_target(
    target_node: exp.Expr, from_node: exp.Expr | None, scope: Scope
) -> tuple[Source, ClauseParts]:
    """Return the source that an UPDATE or DELETE modifies, and a FROM clause that contains it.

    `target_node` matches an alias first, then the table without an alias, then the table with one.
    If nothing in `from_node` matches, the target is added to the clause.
    """
    from_parts: ClauseParts = []
    if from_node:
        from_parts = translate_joins(from_node, (), scope)
    name = get_table_name(target_node)
    alias_matches = []
    table_matches = []
    for source in scope.sources:
        has_alias = source.has_explicit_alias or not source.table_name
        if has_alias and not target_node.text("db") and source.name.lower() == name.name.lower():
            alias_matches.append(source)
        if source.table_name and source.table_name.lookup_key == name.lookup_key:
            table_matches.append(source)
    unaliased_matches = [source for source in table_matches if not source.has_explicit_alias]
    matches = alias_matches or unaliased_matches or table_matches
    if len(matches) > 1:
        raise DatabaseError(f"the table {name} is ambiguous")
    if matches:
        target = matches[0]
        if target in table_matches:
            scope.look_up_table(name)  # registers the database that qualifies `name`
    else:
        target = add_table_source(target_node, scope)
        if from_parts:
            from_parts.append(", ")
        from_parts.append(target)
    target.forbids_computed_columns = len(from_parts) == 1
    return target, from_parts
