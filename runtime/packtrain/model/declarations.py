"""Declarations of parameters, variables and connections."""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Unpack

from pydantic import (
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from packtrain.expressions import DataType, Family, coerce, infer_type, types
from packtrain.model.base.definition import Definition
from packtrain.model.base.field_types import Formula, Type, is_deferred, parse_deferred
from packtrain.model.base.template import parse_tree

if TYPE_CHECKING:
    from packtrain.model import keywords

_DEFAULTS_BY_FAMILY = {Family.NUMBER: 0, Family.TEXT: "", Family.BOOLEAN: False}


def _infer_type(value: Any) -> DataType:
    data_type = infer_type(value)
    return types.DECIMAL if data_type.is_exact else data_type


class _Declaration(Definition):
    """A typed value. In the short form, which is only the value, the type is inferred."""

    type: Type | None = None
    sensitive: bool = False

    @classmethod
    def _expand(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, dict) and not raw_value.keys().isdisjoint(
            [*cls.get_public_keys(), "place"]
        ):
            return super()._expand(raw_value)
        return {cls.short_form: raw_value}

    @field_validator("value", "default", check_fields=False)
    @classmethod
    def _coerce_to_type(cls, value: Any, info: ValidationInfo) -> Any:
        value = parse_deferred(value)
        if is_deferred(value):
            return value
        try:
            return coerce(value, info.data.get("type") or _infer_type(value))
        except ValueError:
            if info.data.get("sensitive"):
                raise ValueError(f"the value is not a valid {info.data['type']}") from None
            raise

    def _resolve_type(self, value: Any) -> DataType | None:
        if self.type or value is None or is_deferred(value):
            return self.type
        return _infer_type(value)


class Parameter(_Declaration):
    """A value that is fixed when its package starts."""

    short_form = "default"

    default: Any = None
    required: bool | Literal["if_used"] = False
    env: str | None = None

    if TYPE_CHECKING:

        def __init__(
            self, first: object = ..., /, **keys: Unpack[keywords.ParameterKeys]
        ) -> None: ...

    @property
    def is_in_environment(self) -> bool:
        """True if the environment variable named by `env` is set."""
        return self.env is not None and self.env in os.environ

    @property
    def data_type(self) -> DataType | None:
        """The declared or inferred type, or None if it depends on the value at run time."""
        return self._resolve_type(self.default)


class Variable(_Declaration):
    """A value that tasks can change or, with `expr`, one that is evaluated at every read."""

    short_form = "value"

    value: Any = None
    expr: Formula | None = None
    inherit: bool = False
    from_parent: str | None = None

    if TYPE_CHECKING:

        def __init__(
            self, first: object = ..., /, **keys: Unpack[keywords.VariableKeys]
        ) -> None: ...

    @classmethod
    def _expand(cls, raw_value: Any) -> Any:
        if is_deferred(raw_value):
            return {"expr": raw_value}
        return super()._expand(raw_value)

    @model_validator(mode="after")
    def _validate_value_source(self) -> Self:
        if self.expr and (self.value is not None or self.inherit or self.from_parent):
            raise ValueError("a variable with 'expr' takes no 'value', 'inherit' or 'from_parent'")
        if self.inherit and self.from_parent:
            raise ValueError("choose 'inherit' to share a variable or 'from_parent' to copy it")
        return self

    @property
    def data_type(self) -> DataType | None:
        """The declared or inferred type, or None if it depends on the value at run time."""
        return self._resolve_type(self.value)

    @property
    def initial_value(self) -> Any:
        """`value`, or else the zero value of the declared type if it has one."""
        if self.value is None and self.type:
            return coerce(_DEFAULTS_BY_FAMILY.get(self.type.family), self.type)
        return self.value


def _parse_connection_settings(raw_value: Any) -> Any:
    if "url" not in raw_value:
        raise ValueError("missing key 'url'")
    return parse_tree(raw_value)


def _find_library_name(raw_value: Any) -> str | None:
    """Return the library of a host's pool, which is the scheme of its connection plugin."""
    for cls in reversed(type(raw_value).__mro__):
        if cls.__name__.endswith("Pool"):
            return cls.__module__.partition(".")[0]
    return None


class ConnectionDefinition(Definition):
    """A URL and its settings. The scheme selects the plugin, possibly only at run time.

    In Python, a host's connection pool may stand for the URL.
    """

    settings: Annotated[Any, PlainValidator(_parse_connection_settings), WithJsonSchema({})]
    delay_validation: bool = False
    retain: bool = False
    """Tasks share one session, one at a time, which keeps its temporary tables and settings."""

    @classmethod
    def _expand(cls, raw_value: Any) -> Any:
        if library_name := _find_library_name(raw_value):
            raw_value = {"url": f"{library_name.replace('_', '-')}://", "pool": raw_value}
        elif not isinstance(raw_value, dict) or raw_value.keys() == {"expr"}:
            raw_value = {"url": raw_value}
        keys = super()._expand(raw_value)
        fields = {key: keys.pop(key) for key in list(keys) if key in cls.model_fields}
        return {**fields, "settings": keys}

    def apply_override(self, override: ConnectionDefinition) -> ConnectionDefinition:
        """Return `override`, with the settings that it omits taken from this connection.

        Only `read_only` is inherited if the scheme changes, or if a full URL replaces one that is
        only a scheme, since the other settings then identify the old server.
        """
        old_scheme, _, old_address = str(self.settings["url"]).partition("://")
        new_scheme, _, new_address = str(override.settings["url"]).partition("://")
        inherits_all = old_scheme == new_scheme and (old_address or not new_address)
        inherited = {
            key: value for key, value in self.settings.items() if inherits_all or key == "read_only"
        }
        fields = {
            "settings": inherited | override.settings,
            "delay_validation": self.delay_validation or override.delay_validation,
            "retain": self.retain or override.retain,
        }
        return override.model_copy(update=fields)
