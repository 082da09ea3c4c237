"""Collecting all validation errors of a definition, with messages for its author."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError, ValidationError

from packtrain.errors import Problem, format_unknown_name
from packtrain.model.base.source_location import SourceLocation

type KeyPath = tuple[str | int, ...]

_MAX_LISTED_KEYS = 6
_TYPE_DESCRIPTIONS = {
    "bool": "true or false",
    "dict": "a mapping of keys to values",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a mapping of keys to values",
    "string": "text",
    "tuple": "a list",
}
_KEY_SYNONYMS: dict[str | int, str] = {
    "depends_on": "after",
    "max_parallel": "max_threads",
    "max_threads": "max_parallel",
    "needs": "after",
    "retry": "retries",
}


class FieldError(NamedTuple):
    """One validation error, at `key_path` in a nested value."""

    key_path: KeyPath
    message: str
    value: Any = None  # the rejected value, if a value caused the error


class ErrorCollector(list[FieldError]):
    """Accumulates validation errors, so that they are reported together."""

    def add(self, message: str, *key_path: str | int) -> None:
        """Record `message` for the value at `key_path`."""
        self.append(FieldError(key_path, message))

    @contextmanager
    def capture(
        self, *key_path: str | int, get_valid_keys: Callable[[], list[str]] = list
    ) -> Iterator[None]:
        """Record and suppress a `ValueError` from the block, under `key_path`.

        `get_valid_keys` returns the keys that are valid there, for suggestions.
        """
        try:
            yield
        except ValidationError as error:
            details = error.errors(include_url=False)
            self.extend(_translate_error(detail, key_path, get_valid_keys) for detail in details)
        except ValueError as error:
            self.add(str(error), *key_path)

    def raise_if_any(self) -> None:
        """Raise a pydantic `ValidationError` with the recorded errors, if there are any."""
        if self:
            raise ValidationError.from_exception_data(
                "definition", list(map(_to_error_details, self))
            )

    def to_problems(self, raw_value: Any, location: SourceLocation) -> list[Problem]:
        """Return the errors in line order, with their lines in `raw_value` at `location`."""
        problems = dict.fromkeys(
            _create_problem(field_error, raw_value, location) for field_error in self
        )
        return sorted(problems, key=lambda problem: problem.line or 0)


def format_unknown_key(key: str | int, valid_keys: list[str]) -> str:
    """Return the error message for `key`, with a suggestion from `valid_keys`."""
    synonym = _KEY_SYNONYMS.get(key)
    if synonym in valid_keys:
        return f"unknown key '{key}'; did you mean '{synonym}'?"
    return format_unknown_name("key", key, valid_keys)


def _to_error_details(field_error: FieldError) -> InitErrorDetails:
    error = PydanticCustomError("reworded", "{text}", {"text": field_error.message})
    return {"type": error, "loc": field_error.key_path, "input": field_error.value}


def _translate_error(
    detail: ErrorDetails, prefix: KeyPath, get_valid_keys: Callable[[], list[str]]
) -> FieldError:
    """Convert pydantic's error `detail` to a message for the author of a definition."""
    key_path = prefix + detail["loc"]
    value = detail["input"]
    error_type = detail["type"]
    if error_type == "missing":
        return FieldError(key_path[:-1], f"missing key '{key_path[-1]}'")
    if error_type == "extra_forbidden":
        return FieldError(key_path, format_unknown_key(key_path[-1], get_valid_keys()))
    if error_type == "model_type" and not detail["loc"] and value is not None:
        valid_keys = get_valid_keys()
        if 0 < len(valid_keys) <= _MAX_LISTED_KEYS:
            message = f"expected a mapping with keys from {', '.join(valid_keys)}"
            return FieldError(key_path, message, value)
    if error_type == "literal_error":
        choices = re.findall(r"'([^']*)'", detail["ctx"]["expected"])
        return FieldError(key_path, format_unknown_name("value", value, choices), value)
    if description := _TYPE_DESCRIPTIONS.get(error_type.partition("_")[0]):
        message = f"expected {description}"
        if value is None:
            message += ", found nothing"
        return FieldError(key_path, message, value)
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return FieldError(key_path, message, value)


def _create_problem(field_error: FieldError, raw_value: Any, location: SourceLocation) -> Problem:
    """Follow the error's key path through `raw_value` to find its line."""
    line = location.line
    keys = []
    for key in field_error.key_path:
        # A key path also names union branches and expanded short forms, which the source lacks.
        is_index = isinstance(raw_value, list | tuple) and key in range(len(raw_value))
        is_key = isinstance(raw_value, dict) and key in raw_value
        if is_index or is_key:
            line = getattr(raw_value, "lines", {}).get(key, line)
            raw_value = raw_value[key]
            keys.append(str(key))
    return Problem(message=field_error.message, path=".".join(keys), file=location.file, line=line)
