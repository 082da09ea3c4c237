"""Readers for the OLE DB, ADO.NET and ODBC sources and destinations, and for OLE DB Command."""

import re

from packtrain.expressions import Family
from packtrain_ssis.data_flow import locales
from packtrain_ssis.data_flow.column_types import can_hold, format_type
from packtrain_ssis.data_flow.component_model import Component
from packtrain_ssis.data_flow.components import excel
from packtrain_ssis.data_flow.components.source_destination import (
    SourceBuilder,
    add_write_step,
    get_destination_fields,
    get_text_format_types,
    read_access_mode,
    select_text_fields,
)
from packtrain_ssis.data_flow.dispositions import get_row_disposition
from packtrain_ssis.data_flow.flow_builder import ErrorCodes, FlowBuilder, shorten_mapping
from packtrain_ssis.data_flow.table_metadata import find_table_name, get_column_types, record_table
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.output_values import Expression, RawSettings, Setting, omit_defaults

_TUNING_PROPERTIES = ("CommandTimeout", "DefaultCodePage", "AlwaysUseDefaultCodePage", "BatchSize")
_ODBC_TUNING_PROPERTIES = (
    *("StatementTimeout", "LobChunkSize", "FetchMethod", "InsertMethod", "TransactionSize"),
    *("BindNumericAs", "BindCharColumnsAs", "ExposeCharColumnsAsUnicode"),
)
_REJECTED_ROW_CODES = ErrorCodes(-1071607685, -1071607685)
_RETURN_MARKER = re.compile(r"(?i)^(\s*exec(?:ute)?\s+)\?\s*=\s*")
_MAPPING = re.compile(r'\s*"([^"]*?)(?::(\w+))?"\s*,\s*([^;]+)(?:;|$)\s*')


def read_oledb_source(component: Component, flow: FlowBuilder) -> None:
    """Add a `read` step for the OLE DB Source `component`, on a database or workbook, to `flow`."""
    if excel.uses_workbook(component):
        excel.read_source(component, flow)
        return
    table_or_query = read_access_mode(component)
    mapping = component.get_text("ParameterMapping")
    query = table_or_query.get("query", "")
    if not isinstance(query, str) or "?" in query:
        table_or_query["parameters"] = _read_parameters(component, mapping)
    _add_source(component, flow, omit_defaults(table_or_query))


def _read_parameters(component: Component, mapping: str) -> list[Expression]:
    if _MAPPING.sub("", mapping).strip():
        raise component.node.create_error(f"ParameterMapping cannot be read: '{mapping[:80]}'")
    entries = _MAPPING.findall(mapping)
    if any(direction not in ("", "Input") for _, direction, _ in entries):
        raise UnsupportedError("output parameter in a data flow")
    order = _get_marker_order([name for name, _, _ in entries])
    return [
        component.context.reference_variable(entries[index][2], component.node) for index in order
    ]


def _get_marker_order(names: list[str]) -> list[int]:
    """Return the indices of the parameters `names` in the order of their `?` markers.

    Numbered parameters are sorted by number. A procedure's named parameters keep their order.
    """
    numbers = [re.fullmatch(r"(?i)(?:param(?:eter|_))?([0-9]{1,9})", name) for name in names]
    keys = [int(number[1]) for number in numbers if number]
    indices = list(range(len(names)))
    if len(keys) == len(names):
        indices.sort(key=lambda index: keys[index])
    return indices


def read_ado_source(component: Component, flow: FlowBuilder) -> None:
    """Add a `read` step for the ADO.NET Source `component` to `flow`."""
    component.ignore("AllowImplicitStringConversion")
    modes = {0: "TableOrViewName", 2: "SqlCommand"}
    _add_source(component, flow, read_access_mode(component, modes, default=2))


def read_odbc_source(component: Component, flow: FlowBuilder) -> None:
    """Add a `read` step for the ODBC Source `component` to `flow`."""
    component.ignore(*_ODBC_TUNING_PROPERTIES)
    _add_source(component, flow, read_access_mode(component, {0: "TableName", 1: "SqlCommand"}))


def _add_source(component: Component, flow: FlowBuilder, table_or_query: RawSettings) -> None:
    component.ignore(*_TUNING_PROPERTIES)
    connection = component.context.get_database_connection(component.connection)
    builder = SourceBuilder(component)
    for column in component.output.columns:
        builder.add_by_name(column, (component.output.find_external(column) or column).name)
    table = table_or_query.get("table") or find_table_name(table_or_query["query"])
    record_table(component.context, table, get_column_types(component.output.externals))
    step = builder.add_read_step(flow, {"connection": connection, **table_or_query})
    builder.connect_errors(flow, step)


def read_oledb_destination(component: Component, flow: FlowBuilder) -> None:
    """Add a `write` step for the OLE DB Destination `component` to `flow`."""
    if excel.uses_workbook(component):
        excel.read_destination(component, flow)
        return
    component.ignore("FastLoadOptions", "FastLoadMaxInsertCommitSize")
    keeps_nulls = component.get_flag("FastLoadKeepNulls")
    keeps_identity = component.get_flag("FastLoadKeepIdentity")
    is_fast_load = component.get_integer("AccessMode") in (3, 4)
    options = _get_bulk_options(keeps_nulls, keeps_identity) if is_fast_load else {}
    table_or_query = read_access_mode(component, is_destination=True)
    table = table_or_query.get("table") or find_table_name(table_or_query["query"])
    if not table:
        raise UnsupportedError("destination that is not one table", "name the table instead")
    _add_destination(component, flow, table, options)


def _get_bulk_options(keeps_nulls: bool, keeps_identity: bool) -> RawSettings:
    options: RawSettings = {"identity": "keep" if keeps_identity else "generate"}
    if not keeps_nulls:
        options["default_for_null"] = True
    return options


def read_sql_server_destination(component: Component, flow: FlowBuilder) -> None:
    """Add a `write` step for the SQL Server Destination `component` to `flow`."""
    component.ignore("BulkInsertCheckConstraints", "BulkInsertFireTriggers", "BulkInsertOrder")
    component.ignore("BulkInsertTablock", "MaxInsertCommitSize", "Timeout")
    for name in ("BulkInsertFirstRow", "BulkInsertLastRow", "BulkInsertMaxErrors"):
        component.get_choice(name, dict.fromkeys((-1, 0)))
    keeps_nulls = component.get_flag("BulkInsertKeepNulls")
    keeps_identity = component.get_flag("BulkInsertKeepIdentity")
    options = _get_bulk_options(keeps_nulls, keeps_identity)
    _add_destination(component, flow, component.get_setting("BulkInsertTableName"), options)


def read_ado_destination(component: Component, flow: FlowBuilder) -> None:
    """Add a `write` step for the ADO.NET Destination `component` to `flow`."""
    is_bulk = component.get_flag("UseBulkInsertWhenPossible", True)
    options = _get_bulk_options(keeps_nulls=False, keeps_identity=False) if is_bulk else {}
    _add_destination(component, flow, component.get_setting("TableOrViewName"), options)


def read_odbc_destination(component: Component, flow: FlowBuilder) -> None:
    """Add a `write` step for the ODBC Destination `component` to `flow`."""
    component.ignore(*_ODBC_TUNING_PROPERTIES)
    _add_destination(component, flow, component.get_setting("TableName"), {})


def _add_destination(
    component: Component, flow: FlowBuilder, table: Setting, options: RawSettings
) -> None:
    component.ignore(*_TUNING_PROPERTIES)
    if not table:
        raise component.node.create_error("the destination table name is empty")
    fields = get_destination_fields(component, flow)
    record_table(component.context, table, get_column_types(component.input.externals))
    settings = {
        "connection": component.context.get_database_connection(component.connection),
        "table": table,
        "lenient": True,
        **_get_locale_settings(component, flow),
        **options,
        "columns": shorten_mapping({name: field.name for name, field in fields.items()}),
        "types": get_text_format_types(select_text_fields(component, fields)),
    }
    add_write_step(component, flow, omit_defaults(settings), _REJECTED_ROW_CODES)


def _get_locale_settings(component: Component, flow: FlowBuilder) -> RawSettings:
    """Return the locale's settings if `component` converts any column to or from text."""
    stream = flow.get_input_stream(component.input)
    families = [
        {external.type.family, stream[column].column.type.family}
        for external, column in component.input.get_column_mappings()
    ]
    converts_text = any(Family.TEXT in pair and len(pair) > 1 for pair in families)
    return locales.get_locale_settings(component.locale) if converts_text else {}


def read_oledb_command(component: Component, flow: FlowBuilder) -> None:
    """Add a `sql` step for the OLE DB Command `component` to `flow`."""
    component.ignore(*_TUNING_PROPERTIES)
    stream = flow.get_input_stream(component.input)
    port = component.input
    query = component.get_setting("SqlCommand")
    if not query:
        raise component.node.create_error("the property SqlCommand is empty")
    columns_by_parameter = dict(port.get_column_mappings())
    parameters = []
    types = {}
    for index in _get_marker_order([external.name for external in port.externals]):
        external = port.externals[index]
        is_input = external.get_integer("DBParamInfoFlags", 1) & 1
        if external not in columns_by_parameter:
            # SSIS lists a procedure's return value even if the command has no marker for it.
            if is_input and isinstance(query, str) and query.count("?") > len(columns_by_parameter):
                raise external.node.create_error(
                    f"no column is mapped to the parameter {external.name}"
                )
            if isinstance(query, str):
                query = _RETURN_MARKER.sub(r"\1", query)
            continue
        if not is_input or columns_by_parameter[external].is_changed:
            raise UnsupportedError("output parameter in a data flow", external.name)
        name, column = stream[columns_by_parameter[external]]
        parameters.append(name)
        if not can_hold(external.type, column.type):
            types[name] = format_type(external.type._replace(length=None))
    settings = {
        "connection": component.context.get_database_connection(component.connection),
        "query": query,
    }
    settings = omit_defaults({**settings, "parameters": parameters, "types": types})
    result = flow.chain_step(stream, component.name, "sql", settings, **get_row_disposition(port))
    for output in component.regular_outputs:
        flow.connect(output, result)
    flow.connect_errors(component, result.outlet, stream, _REJECTED_ROW_CODES)
