"""Collects the table metadata saved in a package, from which `ssis try` creates the tables."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from packtrain.expressions import DataType
from packtrain_ssis.data_flow.column_types import format_type
from packtrain_ssis.data_flow.component_model import Column
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.diagnostics import SavedTable
from packtrain_ssis.translation.output_values import Setting

IDENTIFIER_PATTERN = r'(?:\[[^\]]+\]|"[^"]+"|`[^`]+`|[\w#$]+)'
_QUALIFIED_NAME = rf"{IDENTIFIER_PATTERN}(?:\.{IDENTIFIER_PATTERN})*"
_SELECT_ITEM = rf"(?:{IDENTIFIER_PATTERN}\.)*(?:{IDENTIFIER_PATTERN}|\*)"
_SIMPLE_SELECT = re.compile(
    rf"(?is)\s*select\s+(?:distinct\s+)?{_SELECT_ITEM}(?:\s*,\s*{_SELECT_ITEM})*+\s*\bfrom\s*({_QUALIFIED_NAME})"
    r"(?:\s+with\s*\(\s*nolock\s*\))?(?P<rest>\s+(?:where|order)\b.*)?[\s;]*"
)


def find_table_name(query: Setting) -> str | None:
    """Return the table that `query` reads if it only selects columns of one table, else None."""
    match = _SIMPLE_SELECT.fullmatch(query) if isinstance(query, str) else None
    return match[1] if match else None


def get_column_types(columns: Iterable[Column]) -> dict[str, DataType]:
    """Return the types of `columns` by name, omitting those with an unsupported type.

    Such a column is an error only if it is used, and the component that uses it reports that.
    """
    types = {}
    for column in columns:
        with suppress(UnsupportedError):
            types[column.name] = column.type
    return types


def _get_saved_value(context: TranslationContext, expression: str) -> str | None:
    """Return the saved string value of the variable, if `expression` is only a reference to one."""
    match = re.fullmatch(r"@\[([^\]]+)\]", expression)
    declaration = context.get_declaration(match[1]) if match else {}
    value = declaration.get("value", declaration.get("default"))
    return value if isinstance(value, str) else None


def record_table(
    context: TranslationContext, table: Setting | None, columns: Mapping[str, DataType]
) -> None:
    """Record in `context` that `table` has `columns`, unless either is empty."""
    if isinstance(table, dict):
        table = _get_saved_value(context, table["expr"]) or table
    if table and columns:
        column_types = {name: format_type(data_type) for name, data_type in columns.items()}
        context.diagnostics.tables.append(SavedTable(table, column_types))
