"""Readers for the Execute SQL and Execute T-SQL Statement tasks."""

import re
from typing import Any

from packtrain_ssis.control_flow.connections import is_sql_client, reject_azure_flags
from packtrain_ssis.control_flow.tasks.common_settings import (
    SOURCE_TYPES,
    get_file_path,
    get_file_validation_delay,
    read_timeout,
    resolve_output_variable,
)
from packtrain_ssis.control_flow.tasks.excel_sql import read_statements
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import DATABASE_KINDS, TranslationContext
from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    concatenate,
    create_expression,
    format_operand,
    omit_defaults,
)

_RESULT_TYPES = {
    "ResultSetType_None": None,
    "ResultSetType_SingleRow": "row",
    "ResultSetType_Rowset": "rows",
}
_DIRECTIONS = {"Input": "in", "Output": "out", "ReturnValue": "return"}
_DBDATE_TYPE = "133"
_NEEDS_AUTOCOMMIT = re.compile(
    r"(?i)\b(EXEC|EXECUTE|CALL|TRAN|TRANSACTION|COMMIT|ROLLBACK|TRY|RAISERROR|THROW|DATABASE"
    r"|FULLTEXT|BACKUP|RESTORE|RECONFIGURE|DBCC|OPENQUERY|OPENROWSET|VACUUM)\b"
    r"|^\s*(?!(SELECT|INSERT|UPDATE|DELETE|MERGE|TRUNCATE|WITH|IF|CREATE|ALTER|DROP|DECLARE|SET|USE)\b)[\[\w]"
)


def read_sql(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Execute SQL task `node` into a `sql` task, or into flows for a workbook."""
    data = node.require_child("ObjectData", "SqlTaskData")
    data.ignore("BypassPrepare", "TypeConversionMode")
    node.ignore_properties("BypassPrepare", "TypeConversionMode")
    reject_azure_flags(data, "ExecuteOnProxy")
    reference = context.get_constant(node, "Connection", data.get("Connection"))
    manager = context.get_manager(reference, *DATABASE_KINDS, "EXCEL")
    source = _read_source(node, data, context)
    if manager.kind == "EXCEL":
        data.ignore("IsStoredProc")
        timeout = read_timeout(node, data, context)
        return timeout | read_statements(reference, source.get("query"), context)
    bindings = data.get_children("ParameterBinding")
    is_procedure = data.get_flag("IsStoredProc") and manager.kind in ("ADO.NET", "ADO")
    if is_procedure and "query" in source:
        source["query"] = _build_procedure_call(source["query"], bindings)
    parameters: Any
    if is_procedure or is_sql_client(manager):
        parameters = {
            _get_marker(binding): _read_parameter(binding, context) for binding in bindings
        }
    else:
        parameters = [_read_parameter(binding, context) for binding in _sort_bindings(bindings)]
    # An implicit transaction makes the task run exactly once, but changes what some statements do.
    query = source.get("query")
    autocommit = not isinstance(query, str) or bool(_NEEDS_AUTOCOMMIT.search(query))
    settings = {"connection": manager.name, **source, "parameters": parameters}
    settings |= _read_result_bindings(data, context) | {"autocommit": autocommit}
    delay = get_file_validation_delay(context) if "file" in source else {}
    timeout = read_timeout(node, data, context)
    return delay | timeout | {"sql": omit_defaults(settings, autocommit=False)}


def read_maintenance_sql(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Execute T-SQL Statement task `node` of a maintenance plan, like Execute SQL."""
    node.require_child("ObjectData", "SqlTaskData").ignore(
        "LocalConnectionForLogging", "TaskName", "IgnoreDatabasesInNotOnlineState", "RunId",
        "ServerVersion", "ExtendedLogging", "DatabaseSelectionType",
    )  # fmt: skip
    return read_sql(node, context)


def _read_source(node: Node, data: Node, context: TranslationContext) -> RawSettings:
    """Return the `query` or the `file` of the task `node`, whose settings are in `data`."""
    kind = data.get_choice("SqlStmtSourceType", SOURCE_TYPES, "text")
    saved = data.get("SqlStatementSource")
    code_page = context.get_constant(node, "CodePage", data.get("CodePage", "1252"))
    if kind == "text":
        query = context.get_setting(node, "SqlStatementSource", saved)
        if not query:
            raise data.create_error("the task has no SQL")
        if isinstance(query, str) and "'" not in query:  # No string literal can contain a line end.
            query = query.replace("\r\n", "\n")
        return {"query": query}
    reference = context.get_constant(node, "SqlStatementSource", saved)
    if kind == "variable":
        return {"query": context.reference_variable(reference, data)}
    # The designer saves 1252 by default, and most such scripts are in fact UTF-8.
    encoding = {} if code_page in ("1252", "65001") else {"encoding": f"cp{code_page}"}
    return {"file": get_file_path(reference, context), **encoding}


def _get_marker(binding: Node) -> str:
    return "@" + binding.get("ParameterName").removeprefix("@")


def _sort_bindings(bindings: list[Node]) -> list[Node]:
    """Sort `bindings` by number if all are numbered. Otherwise keep their document order."""
    if all(binding.get("ParameterName").strip().isdecimal() for binding in bindings):
        return sorted(bindings, key=lambda binding: binding.get_integer("ParameterName"))
    for binding in bindings:
        binding.ignore("ParameterName")
    return bindings


def _read_parameter(binding: Node, context: TranslationContext) -> Any:
    binding.ignore("ParameterSize")
    name = binding.require("DtsVariableName")
    data_type = binding.get("DataType")
    if binding.get_choice("ParameterDirection", _DIRECTIONS, "in") != "in":
        return {"output": resolve_output_variable(name, binding, context)}
    value = context.reference_variable(name, binding)
    return (
        create_expression(f"(DT_DBDATE){format_operand(value)}")
        if data_type == _DBDATE_TYPE
        else value
    )


def _build_procedure_call(name: Setting, bindings: list[Node]) -> Setting:
    """Return an EXEC statement for the procedure `name`, with a marker for each of `bindings`."""
    return_assignment = ""
    arguments = []
    for binding in bindings:
        direction = binding.get_choice("ParameterDirection", _DIRECTIONS, "in")
        marker = _get_marker(binding)
        if direction == "return":
            return_assignment = f"{marker} = "
        elif direction == "out":
            arguments.append(f" {marker} = {marker} OUTPUT")
        else:
            arguments.append(f" {marker} = {marker}")
    return concatenate(f"EXEC {return_assignment}", name, ",".join(arguments))


def _read_result_bindings(data: Node, context: TranslationContext) -> RawSettings:
    kind = data.get_choice("ResultType", _RESULT_TYPES, None)
    bindings = data.get_children("ResultBinding")
    columns = {}
    for binding in bindings:
        column = binding.get("ResultName").strip()
        name = binding.require("DtsVariableName")
        if kind and context.is_assignable(name, binding):
            columns[context.resolve_variable(name)] = int(column) if column.isdecimal() else column
    if not columns:
        return {}
    if kind == "row":
        return {"into": columns, "first_row": True, "allow_null": False, "result": "first"}
    if len(columns) > 1:
        raise UnsupportedError("several result sets", "", data.location)
    return {"rows": next(iter(columns)), "result": "first"}
