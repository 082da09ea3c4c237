"""Recognition of the common T-SQL tests for the existence of a table.

SQL Server's system views do not exist on the target, so these tests are evaluated during
translation.
"""

from sqlglot import exp

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.names import parse_table_name
from packtrain_ssis.tsql.schema import TableName
from packtrain_ssis.tsql.translator.scope import Scope

_SYSTEM_VIEWS = ("sys.objects", "sys.tables", "sysobjects", "information_schema.tables")
# The attribute of a table that each column of those views contains.
_COLUMN_ATTRIBUTES = frozendict(
    name="name",
    table_name="name",
    table_schema="schema",
    schema_id="schema",
    schema_name="schema",
    object_id="object",
    id="object",
    type="kind",
    xtype="kind",
    table_type="kind",
)
_ANY_SCHEMA = "*"
_USER_TABLE_KINDS = ("U", "BASE TABLE")


def evaluate_existence_test(node: exp.Expr, scope: Scope) -> bool | None:
    """Return the value of the condition `node` in `scope`, or None if it is no existence test.

    The tests are `OBJECT_ID('t') IS NULL` and `EXISTS (SELECT ... FROM system_view WHERE ...)`.
    """
    if isinstance(node, exp.Is) and (name := _match_object_id(node.this)):
        return not scope.look_up_table(name).columns
    if isinstance(node, exp.Exists) and (name := _match_system_view_query(node.this)):
        # No short circuit: each lookup registers a table that the translation depends on.
        tables = [
            scope.look_up_table(TableName.from_parts([name.database, schema, name.name]))
            for schema in _list_candidate_schemas(name, scope)
        ]
        return any(table.columns for table in tables)
    return None


def _list_candidate_schemas(name: TableName, scope: Scope) -> list[str]:
    """Return the schema of `name`; for any schema, `dbo` and those that the script uses with it."""
    if name.schema != _ANY_SCHEMA:
        return [name.schema]
    schemas = [""]
    for qualified_name in scope.context.qualified_names:
        if qualified_name.name.lower() == name.name.lower():
            schemas.append(qualified_name.schema)
    return schemas


def _match_call(node: exp.Expr, function_name: str) -> list[str]:
    """Return the arguments if `node` calls `function_name` with only strings; otherwise none."""
    is_call = isinstance(node, exp.Anonymous) and node.name.upper() == function_name
    if is_call and all(argument.is_string for argument in node.expressions):
        return [argument.name for argument in node.expressions]
    return []


def _match_object_id(node: exp.Expr) -> TableName | None:
    arguments = _match_call(node.unnest(), "OBJECT_ID")
    if not arguments:
        return None
    if len(arguments) > 1 and arguments[1].strip().upper() != "U":
        raise UnsupportedError(f"OBJECT_ID for the object type '{arguments[1]}'")
    return parse_table_name(arguments[0])


def _match_system_view_query(query: exp.Expr) -> TableName | None:
    """Return the table that `query` searches a system view for, or None for any other query."""
    clause_names = {name for name, value in query.args.items() if value}
    if clause_names - {"limit"} != {"expressions", "from_", "where"}:
        return None
    view = query.args["from_"].this
    qualified_view_name = f"{view.text('db')}.{view.name}".lower()
    if qualified_view_name not in _SYSTEM_VIEWS and view.name.lower() not in _SYSTEM_VIEWS:
        return None
    if any(item.find(exp.Anonymous) for item in query.expressions):
        return None  # an aggregate returns a row even if no table matches
    condition = query.args["where"].this.unnest()
    predicates = condition.flatten() if isinstance(condition, exp.And) else [condition]
    filters = dict(map(_parse_filter, predicates))
    if None in filters or filters.get("kind", "U") not in _USER_TABLE_KINDS:
        return None
    if "name" in filters and "object" not in filters:
        schema = filters.get("schema", _ANY_SCHEMA)
        return TableName.from_parts([str(schema), str(filters["name"])])
    table_name = filters.get("object")
    if isinstance(table_name, TableName) and filters.keys() <= {"object", "kind"}:
        return table_name
    return None


def _parse_filter(predicate: exp.Expr) -> tuple[str | None, object]:
    """Return the attribute and value that `predicate` requires. The attribute None is unknown."""
    if isinstance(predicate, exp.EQ):
        value = predicate.expression
    elif isinstance(predicate, exp.In) and len(predicate.expressions) == 1:
        value = predicate.expressions[0]
    else:
        return None, None
    operand = predicate.this
    if operand.name.upper() == "OBJECTPROPERTY":
        if operand.expressions[-1].name.upper() == "ISUSERTABLE" and value.name == "1":
            return "kind", "U"
        return "kind", ""
    attribute = _COLUMN_ATTRIBUTES.get(operand.name.lower())
    if attribute == "object":
        return attribute, _match_object_id(value)
    if arguments := _match_call(value, "SCHEMA_ID"):
        return attribute, arguments[0]
    if not value.is_string:
        return None, None
    if attribute == "kind":
        return attribute, value.name.upper()
    return attribute, value.name
