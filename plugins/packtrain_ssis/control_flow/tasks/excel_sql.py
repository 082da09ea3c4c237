"""Execute SQL on a workbook: CREATE TABLE creates a sheet, and DROP TABLE empties it."""

import re

from packtrain_ssis.data_flow.components.excel import read_workbook_settings, unquote_identifier
from packtrain_ssis.data_flow.table_metadata import IDENTIFIER_PATTERN
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings

_STATEMENT = re.compile(
    rf"(?is)(?:drop\s+table\s*(?P<dropped>{IDENTIFIER_PATTERN})"
    rf"|create\s+table\s*(?P<created>{IDENTIFIER_PATTERN})\s*\((?P<columns>.+)\))[\s;]*"
)
_COLUMN = re.compile(rf"\s*+({IDENTIFIER_PATTERN})[^,(]*+(?:\([^)]*+\))?+[^,]*+,?")
_EMPTY_ROWS_VARIABLE = "Sheet::rows"


def read_statements(reference: str, query: object, context: TranslationContext) -> RawSettings:
    """Translate each statement in `query` into a flow that writes a sheet with no rows.

    `reference` identifies the Excel connection manager.
    """
    if not isinstance(query, str):
        raise _create_error()
    workbook_settings = read_workbook_settings(reference, context)
    workbook_settings.pop("header", None)
    tasks: dict[str, RawSettings] = {}
    for batch in re.split(r"(?im)^[ \t]*GO[ \t\r]*$", query):
        if not batch.strip():
            continue
        match = _STATEMENT.fullmatch(batch.strip())
        if not match:
            raise _create_error()
        column_names = map(unquote_identifier, _COLUMN.findall(match["columns"] or "F1"))
        read = {"variable": _EMPTY_ROWS_VARIABLE, "columns": dict.fromkeys(column_names, "string")}
        mode = {"mode": "append"} if match["created"] else {"mode": "replace", "header": False}
        sheet = unquote_identifier(match["created"] or match["dropped"]).removesuffix("$")
        write = {**workbook_settings, "sheet": sheet, **mode}
        steps = {"nothing": {"read": read}, "sheet": {"write": write}}
        after = {"after": [f"Statement {len(tasks)}"]} if tasks else {}
        tasks[f"Statement {len(tasks) + 1}"] = {**after, "flow": steps}
    variables = {_EMPTY_ROWS_VARIABLE: {"type": "object", "value": []}}
    return {"variables": variables, "delay_validation": True, "sequence": {"tasks": tasks}}


def _create_error() -> UnsupportedError:
    return UnsupportedError("unsupported SQL on a workbook", "it can only create or drop a table")
