"""Readers for the Data Flow and Bulk Insert tasks."""

from packtrain_ssis.control_flow.tasks.common_settings import (
    get_file_path,
    get_file_validation_delay,
)
from packtrain_ssis.data_flow.pipeline import read_pipeline
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node, unescape
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.diagnostics import SavedTable
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

_TERMINATORS = {
    "{CR}{LF}": "\r\n",
    "{CR}": "\r",
    "{LF}": "\n",
    "Semicolon {;}": ";",
    "Colon {:}": ":",
    "Comma {,}": ",",
    "Tab": "\t",
    "Tab {t}": "\t",
    "Vertical Bar {|}": "|",
}
_IGNORED_BULK_PROPERTIES = (
    "BatchSize", "CheckConstraints", "SortedData", "TableLock", "FireTriggers", "MaximumErrors",
)  # fmt: skip
_CODE_PAGES = {"RAW": "1252", "ACP": "1252", "OEM": "437"}
_IS_UNICODE = {
    "DTSBulkInsert_DataFileType_Char": False,
    "DTSBulkInsert_DataFileType_WideChar": True,
}


def read_data_flow(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Data Flow task `node` into a `flow`, or a no-op if it has no steps."""
    steps = read_pipeline(node, context)
    if not steps:
        return {"sequence": {}}
    skips_validation = any(
        child.attributes.get("validateExternalMetadata", "").casefold() == "false"
        for child in node.walk()
    )
    if skips_validation:
        return {"delay_validation": True, "flow": steps}
    if any("read" in step and "connection" not in step["read"] for step in steps.values()):
        return get_file_validation_delay(context) | {"flow": steps}
    return {"flow": steps}


def _decode_terminator(text: str) -> str:
    return _TERMINATORS.get(text, unescape(text))


def read_bulk_insert(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Bulk Insert task `node` into a `flow`.

    The flow reads the file on the client, whereas SSIS has the database server read it.
    """
    data = node.require_child("ObjectData", "BulkInsertTaskData")
    data.ignore(*_IGNORED_BULK_PROPERTIES, "FormatFile")
    node.ignore_properties(*_IGNORED_BULK_PROPERTIES)
    if data.get_flag("UseFormatFile") or data.get_integer("LastRow"):
        raise UnsupportedError("Bulk Insert with a format file or a last row", "", data.location)
    source = data.get("SourceConnectionName")
    code_page = data.get("CodePage", "RAW")
    delimiter = _decode_terminator(data.get("FieldTerminator", "Tab"))
    line_end = _decode_terminator(data.get("RowTerminator", "{CR}{LF}"))
    read_settings = {
        "file": get_file_path(source, context),
        "format": "csv",
        "encoding": "utf-16"
        if data.get_choice("DataFileType", _IS_UNICODE, False)
        else _CODE_PAGES.get(code_page, code_page),
        "delimiter": delimiter,
        "line_end": line_end if line_end.strip("\r\n") else None,
        "quote": "",
        "header": False,
        "skip_rows": max(data.get_integer("FirstRow", 1) - 1, 0),
        "skip_footer": 0,
        "trim": False,
    }
    table = context.get_setting(node, "DestinationTableName", data.get("DestinationTableName"))
    connection = context.get_database_connection(data.get("DestinationConnectionName"))
    manager = context.get_manager(source, "FILE", "FLATFILE")
    columns = manager.data.get_children("FlatFileColumns", "FlatFileColumn")
    if columns:
        types = {column.get("ObjectName"): "string" for column in columns}
        context.diagnostics.tables.append(SavedTable(table, types))
    write_settings = {
        "connection": connection,
        "table": table,
        "by_position": True,
        "lenient": True,
        "default_for_null": not data.get_flag("KeepNulls"),
        "identity": "keep" if data.get_flag("KeepIdentity") else "generate",
    }
    steps = {"file": {"read": omit_defaults(read_settings)}, "table": {"write": write_settings}}
    return get_file_validation_delay(context) | {"flow": steps}
