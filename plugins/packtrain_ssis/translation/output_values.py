"""Builds and traverses raw settings: the values that a YAML package file would contain.

A setting is a constant string or an expression, `{"expr": ...}`.
"""

import re
from collections.abc import Iterator
from typing import Any

from packtrain.model.base.source_location import LocatedDict

type Expression = dict[str, str]
type Setting = str | Expression
type RawSettings = dict[str, Any]
"""A mapping in the form that the YAML reader produces."""

_CONTAINER_KEYS = ("sequence", "for", "foreach")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def create_expression(text: str) -> Expression:
    """Return a setting that evaluates the expression `text`."""
    return {"expr": text}


def format_operand(setting: Setting) -> str:
    """Return `setting` as source text that can be an operand in a larger expression."""
    if isinstance(setting, str):
        return f'"{setting.translate(_ESCAPES)}"'
    text = setting["expr"]
    return text if re.fullmatch(r"@\[[^\]]+\]", text) else f"({text})"


def concatenate(*parts: Setting) -> Setting:
    """Return the concatenation of `parts`, which is a constant if all of them are."""
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    operands: list[Setting] = []
    for part in parts:
        if operands and isinstance(part, str) and isinstance(operands[-1], str):
            operands[-1] += part
        else:
            operands.append(part)
    return create_expression(" + ".join(format_operand(part) for part in operands if part != ""))


def iterate_children(raw_settings: RawSettings) -> Iterator[tuple[str, RawSettings]]:
    """Yield the name and settings of each direct task and handler of `raw_settings`."""
    for container in (
        raw_settings,
        *(raw_settings[key] for key in _CONTAINER_KEYS if key in raw_settings),
    ):
        yield from container.get("tasks", {}).items()
    yield from raw_settings.get("handlers", {}).items()


def iterate_executables(raw_settings: RawSettings) -> Iterator[RawSettings]:
    """Yield `raw_settings`, then the settings of each of its tasks and handlers, recursively."""
    yield raw_settings
    for _, child in iterate_children(raw_settings):
        yield from iterate_executables(child)


def copy_settings(value: Any) -> Any:
    """Copy the nested mappings in `value`, preserving the source location of each."""
    if not isinstance(value, dict):
        return value
    result = LocatedDict(value.place) if isinstance(value, LocatedDict) else {}
    result.update((key, copy_settings(item)) for key, item in value.items())
    return result


def expand_declaration(declaration: Any, key: str) -> RawSettings:
    """Return the long form of a variable or parameter `declaration`, with its value at `key`."""
    if isinstance(declaration, dict):
        return declaration
    return {"type": "bool" if isinstance(declaration, bool) else "string", key: declaration}


def omit_defaults(raw_settings: RawSettings, **defaults: Any) -> RawSettings:
    """Return `raw_settings` without None, empty collections and values that equal `defaults`."""
    return {
        key: value
        for key, value in raw_settings.items()
        if not (value is None or value == [] or value == {})
        if key not in defaults or value != defaults[key]
    }


def sanitize_name(name: str) -> str:
    """Return `name` without the characters and prefix that are reserved in a task path."""
    name = name.translate(str.maketrans("/[]", "-()"))
    return re.sub(r"^on:", "on ", name) or "unnamed"


def get_package_name(file_name: str) -> str:
    """Return the name of the package in the file `file_name`."""
    return sanitize_name(re.sub(r"(?i)\.dtsx$", "", file_name))
