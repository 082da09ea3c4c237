"""Readers for the Excel source and destination."""

import re

from packtrain.expressions import Family
from packtrain_ssis.data_flow.component_model import Component
from packtrain_ssis.data_flow.components.source_destination import (
    SourceBuilder,
    add_write_step,
    get_destination_fields,
    read_access_mode,
)
from packtrain_ssis.data_flow.expressions import format_reference
from packtrain_ssis.data_flow.flow_builder import FlowBuilder, shorten_mapping
from packtrain_ssis.data_flow.table_metadata import IDENTIFIER_PATTERN
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    create_expression,
    format_operand,
)

_IGNORED_PROPERTIES = (
    "CommandTimeout",
    "DefaultCodePage",
    "AlwaysUseDefaultCodePage",
    "ParameterMapping",
)
_FAST_LOAD = ("KeepIdentity", "KeepNulls", "Options", "MaxInsertCommitSize")
_SELECT = re.compile(
    rf"(?is)\s*select\s*(?P<columns>.+?)\s*\bfrom\s*(?P<table>{IDENTIFIER_PATTERN})"
    r"(?:\s*where\b(?P<where>.+?))?[\s;]*"
)
_SELECT_ITEM = re.compile(
    rf"(?i)\s*(?:{IDENTIFIER_PATTERN}\.)?({IDENTIFIER_PATTERN}|\*)(?:\s+as\s+({IDENTIFIER_PATTERN}))?\s*(?:,|$)"
)
_CONDITION_TOKEN = re.compile(
    rf"(?i)({IDENTIFIER_PATTERN})\s*(?:is\s+(not\s+)?null|(=|<>)\s*'([^']*)')|\b(and|or)\b|[()]"
)


def uses_workbook(component: Component) -> bool:
    """Return whether `component` uses an Excel connection manager."""
    manager = component.context.managers.get(component.connection.removesuffix(":external"))
    return bool(manager and manager.kind == "EXCEL")


def read_workbook_settings(manager_name: str, context: TranslationContext) -> RawSettings:
    """Return the `file`, `format` and `header` settings for the Excel manager `manager_name`."""
    manager = context.get_manager(manager_name, "EXCEL")
    manager.data.ignore("ConnectRetryCount", "ConnectRetryInterval", "Retain", "ExcelVersionNumber")
    connection_string = context.get_connection_string(manager)
    overrides = [
        context.get_setting(manager.node, name) for name in ("ExcelFilePath", "ServerName")
    ]
    path = next(filter(None, overrides), None) or _extract_data_source(connection_string)
    if not path:
        raise manager.data.create_error(
            f"the connection manager '{manager.name}' names no workbook"
        )
    settings: RawSettings = {"file": path}
    if not (isinstance(path, str) and path.lower().endswith((".xlsx", ".xlsm", ".xls"))):
        settings["format"] = "excel"
    header_match = re.search(
        r"(?i)HDR\s*=\s*(yes|no)", f"{connection_string} {manager.data.get('ConnectionString')}"
    )
    has_header = str(not header_match or header_match[1].lower() == "yes")
    has_header = context.get_constant(manager.node, "FirstRowHasColumnName", has_header)
    if not manager.node.parse_flag("FirstRowHasColumnName", has_header):
        settings["header"] = False
    return settings


def _extract_data_source(connection_string: Setting) -> Setting:
    """Return the Data Source of `connection_string`, or an expression that extracts it."""
    if isinstance(connection_string, str):
        match = re.search(r'(?i)Data Source\s*=\s*(?:"([^"]*)"|([^;]*))', connection_string)
        return (match[1] or match[2]).strip() if match else ""
    text = format_operand(connection_string)
    remainder = f'SUBSTRING({text}, FINDSTRING(UPPER({text}), "DATA SOURCE", 1) + 11, 4000)'
    value = f'SUBSTRING({remainder}, FINDSTRING({remainder}, "=", 1) + 1, 4000)'
    return create_expression(f'TRIM(REPLACE(TOKEN({value}, ";", 1), "\\"", ""))')


class SheetRange:
    """The sheet or range that `table_or_query` selects. Only a simple SELECT is supported.

    `settings` has the step's `sheet` or `range`, `headers` maps each alias to its header, and
    `where` is the text of the WHERE clause.
    """

    def __init__(self, table_or_query: RawSettings) -> None:
        self.headers: dict[str, str] = {}
        self.where = ""
        table = table_or_query.get("table")
        if table is None:
            query = table_or_query["query"]
            match = _SELECT.fullmatch(query) if isinstance(query, str) else None
            if not match or _SELECT_ITEM.sub("", match["columns"]):
                raise _create_query_error()
            table = match["table"]
            self.where = match["where"] or ""
            items = [
                map(unquote_identifier, item) for item in _SELECT_ITEM.findall(match["columns"])
            ]
            self.headers = {alias: name for name, alias in items if alias}
        is_sheet = isinstance(table, str) and not re.search(r"\$[A-Za-z]+[0-9]*:", table)
        self.settings = (
            {"sheet": unquote_identifier(table).removesuffix("$")} if is_sheet else {"range": table}
        )

    def translate_where(self, names: dict[str, str]) -> str:
        """Return `where` as an expression. `names` maps a case-folded header to its flow column."""
        if _CONDITION_TOKEN.sub("", self.where).strip():
            raise _create_query_error()

        def translate_token(token: re.Match[str]) -> str:
            if not token[1]:
                return {"and": "&&", "or": "||"}.get(token[0].lower(), token[0])
            name = names.get(unquote_identifier(token[1]).casefold())
            if name is None:
                raise _create_query_error()
            if not token[3]:
                negation = "!" if token[2] else ""
                return f"{negation}ISNULL({format_reference(name)})"
            operator = "==" if token[3] == "=" else "!="
            return f"UPPER({format_reference(name)}) {operator} {format_operand(token[4].upper())}"

        return _CONDITION_TOKEN.sub(translate_token, self.where).strip()


def unquote_identifier(name: str) -> str:
    """Return the SQL identifier `name` without its brackets or quotes."""
    return name.strip().strip('[]`"').strip("'")


def _create_query_error() -> UnsupportedError:
    detail = "it can pick columns of one sheet or range, and test them for NULL or for a text"
    return UnsupportedError("unsupported query on a workbook", detail)


def read_source(component: Component, flow: FlowBuilder) -> None:
    """Add a `read` step for the Excel Source `component` to `flow`, and a `filter` for WHERE."""
    component.ignore(*_IGNORED_PROPERTIES)
    settings = read_workbook_settings(component.connection, component.context)
    sheet_range = SheetRange(read_access_mode(component))
    builder = SourceBuilder(component)
    names = {}
    for external, column in component.output.get_column_mappings():
        header = sheet_range.headers.get(external.name, external.name)
        names[header.casefold()] = builder.add_by_name(column, header)
    # The Excel provider returns NULL for a cell whose type differs from its column's.
    builder.dispositions.ignore_errors(
        builder.stream[column].name
        for external, column in component.output.get_column_mappings()
        if external.type.family is not Family.TEXT
    )
    step = builder.add_read_step(flow, settings | sheet_range.settings)
    if sheet_range.where:
        name = f"{component.name} where"
        condition = sheet_range.translate_where(names)
        filtered = flow.chain_step(builder.stream, name, "filter", condition, on_error="ignore")
        flow.connect(component.output, filtered)
    builder.connect_errors(flow, step)


def read_destination(component: Component, flow: FlowBuilder) -> None:
    """Add an appending `write` step for the Excel Destination `component` to `flow`."""
    component.ignore(*_IGNORED_PROPERTIES, *(f"FastLoad{name}" for name in _FAST_LOAD))
    settings = read_workbook_settings(component.connection, component.context)
    path = settings["file"]
    if isinstance(path, str) and path.lower().endswith((".xls", ".xlsb")):
        raise UnsupportedError("Excel destination that is not .xlsx", path)
    sheet_range = SheetRange(read_access_mode(component, is_destination=True))
    if sheet_range.where or sheet_range.headers:
        raise _create_query_error()
    fields = get_destination_fields(component, flow)
    columns = shorten_mapping({name: field.name for name, field in fields.items()})
    settings |= {**sheet_range.settings, "mode": "append", "columns": columns}
    add_write_step(component, flow, settings)
