"""Enumeration of a foreach loop's items, and their binding to each pass's variables."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath, PureWindowsPath
from typing import Any

from packtrain.engine.frame import Frame
from packtrain.engine.scope import evaluation
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import TaskError, format_unknown_name
from packtrain.expressions import freeze
from packtrain.model import Foreach
lazy from packtrain.engine.planning import loop_files


async def enumerate_items(frame: Frame, loop: Foreach) -> Value:
    """Evaluate the `files`, `rows` or `items` of `loop` in `frame`, and return the item list."""
    if loop.files is not None:
        pattern = await evaluation.evaluate_setting(frame, loop.files)
        if not pattern:  # it would list the project directory
            raise TaskError("the path in 'files' is empty; write . for the project directory")
        return Value(await loop_files.list_files(frame, pattern))
    setting = loop.items if loop.rows is None else loop.rows
    source = await evaluation.evaluate_tree(frame, setting)
    items = source.content
    if items is None:
        return Value([])
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TaskError(f"foreach needs a list to go over, not a {type(items).__name__}")
    return Value(freeze(list(items)), source.sensitive)


def get_variable_names(loop: Foreach) -> Iterable[str]:
    """Return the names of the variables that the `as` setting of `loop` binds."""
    if isinstance(loop.as_, str):
        return [loop.as_]
    return loop.as_


def unpack_item(loop: Foreach, item: Any) -> Mapping[str, Any]:
    """Return the variables that the `as` setting of `loop` binds for `item`.

    `as` is one name for `item`, a list of names for its values, or a mapping of names to columns.
    """
    names = loop.as_
    if isinstance(names, str):
        return {names: item}
    if isinstance(names, Mapping):
        return select_columns(loop, item, names)
    parts = _get_item_values(item)
    if isinstance(item, Mapping) and all(name in item for name in names):
        parts = [item[name] for name in names]
    if len(parts) < len(names):
        raise TaskError(f"'as' names {len(names)} variables, but an item has {len(parts)} values")
    return dict(zip(names, parts, strict=False))


def select_columns(
    loop: Foreach, item: Any, selectors: Mapping[str, int | str]
) -> Mapping[str, Any]:
    """Return, for each name in `selectors`, the column of `item` with that index or name.

    If `loop` lists files, the columns are `path`, `name` and `stem`.
    """
    if selectors and loop.files is not None:
        file = PureWindowsPath(item) if "\\" in item else PurePath(item)
        item = {"path": item, "name": file.name, "stem": file.stem}
    return {name: _get_column(item, column) for name, column in selectors.items()}


def _get_item_values(item: Any) -> Sequence[Any]:
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, list | tuple):
        return item
    return [item]


def _get_column(row: Any, column: int | str) -> Any:
    if isinstance(column, int):
        parts = _get_item_values(row)
        if not 0 <= column < len(parts):
            raise TaskError(f"there is no column {column}: they count from 0 to {len(parts) - 1}")
        return parts[column]
    if not isinstance(row, Mapping):
        raise TaskError(f"cannot take the column '{column}' from a {type(row).__name__}")
    if column not in row:
        raise TaskError(format_unknown_name("column", column, map(str, row)))
    return row[column]
