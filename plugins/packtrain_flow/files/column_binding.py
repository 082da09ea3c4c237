"""Binding the declared columns to the columns of a file, by name or by position."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from packtrain.errors import TaskError, format_unknown_name
from packtrain.expressions import DataType, types
from packtrain_flow.conversion.arrow_types import to_arrow_type
from packtrain_flow.conversion.notation import Notation
from packtrain_flow.files.settings import Column, ReadFile

MAX_COLUMNS = 16_384


class BoundColumn(NamedTuple):
    """An output column, and the zero-based `position` of its field in the file's rows."""

    name: str
    position: int
    type: DataType
    settings: Column


def normalize_name(name: str | None) -> str:
    """Return a key for `name` that ignores case, spacing and Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", name or "").casefold().split())


def get_header_names(settings: ReadFile) -> dict[str, str]:
    """Map the name of each column declared in `settings` to its name in the file's header."""
    return {name: column.header or name for name, column in settings.columns.items()}


def bind_by_name(path: Path, header: Sequence[str | None], settings: ReadFile) -> list[BoundColumn]:
    """Find the columns of `settings` in `header`, and bind the undeclared ones as text.

    The result is in the file's order, unless every column is declared. Raise for a missing or
    duplicate name.
    """
    names = [(name or "").strip() or f"column_{number}" for number, name in enumerate(header, 1)]
    if len(names) > MAX_COLUMNS:
        raise TaskError(f"{path} has more columns than the limit of {MAX_COLUMNS:,}")
    hint = "; rename one, or list the 'columns' with 'by_position: true'"
    positions = _index_names(path, names, hint)
    header_names = get_header_names(settings)
    missing = [name for name in header_names.values() if normalize_name(name) not in positions]
    if missing:
        message = f"{path}: {format_unknown_name('column', missing[0], names)}"
        if len(missing) > 1:
            message += f" (also missing: {', '.join(missing[1:])})"
        raise TaskError(message)
    columns = [
        _bind_declared(name, positions[normalize_name(header_name)], settings)
        for name, header_name in header_names.items()
    ]
    undeclared_positions = set(range(len(names))) - {column.position for column in columns}
    if undeclared_positions:
        defaults = inherit_notation(Column(), settings)
        for position in undeclared_positions:
            columns.append(BoundColumn(names[position], position, types.STRING, defaults))
        columns.sort(key=lambda column: column.position)
    _index_names(path, [column.name for column in columns], " once the declared ones are renamed")
    return columns


def bind_by_position(path: Path, field_count: int, settings: ReadFile) -> list[BoundColumn]:
    """Bind the columns of `settings` in order, or `field_count` numbered ones if it has none."""
    if not settings.columns:
        return bind_by_name(path, [None] * field_count, settings)
    return [
        _bind_declared(name, position, settings) for position, name in enumerate(settings.columns)
    ]


def build_schema(columns: Sequence[BoundColumn]) -> pa.Schema:
    """Return the Arrow schema of `columns`."""
    return pa.schema([(column.name, to_arrow_type(column.type)) for column in columns])


def inherit_notation(column: Column, settings: ReadFile) -> Column:
    """Return `column` with each unset `Notation` field taken from `settings`."""
    inherited = {
        key: getattr(settings, key) for key in Notation.model_fields if getattr(column, key) is None
    }
    return column.model_copy(update=inherited)


def _bind_declared(name: str, position: int, settings: ReadFile) -> BoundColumn:
    column = settings.columns[name]
    return BoundColumn(name, position, column.type, inherit_notation(column, settings))


def _index_names(path: Path, names: Sequence[str], message_suffix: str) -> dict[str, int]:
    """Return the position of each normalized name. Raise if `names` has a duplicate."""
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        first_position = positions.setdefault(normalize_name(name), position)
        if first_position != position:
            duplicates = f"columns {first_position + 1} and {position + 1}"
            raise TaskError(f"{path}: {duplicates} are both named '{name}'{message_suffix}")
    return positions
