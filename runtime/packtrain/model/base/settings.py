"""The base class of everything that users configure with keys and values."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from packtrain.model.base.error_collector import ErrorCollector


class _ExpandedKeys(dict[str, Any]):
    """Marks expanded input: pydantic may call a recursive model's wrap validator twice."""


class Settings(BaseModel):
    """A frozen record that rejects unknown keys. The field `as_` has the key `as` in a file."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.removesuffix("_"),
        validate_by_name=True,
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    short_form: ClassVar[str | None] = None
    """The field that receives a value other than a mapping, as in `wait: 5s`."""

    whole_form: ClassVar[str | None] = None
    """The field that receives the entire mapping, if the user chooses its keys."""

    @classmethod
    def _expand(cls, raw_value: Any) -> Any:
        """Convert `raw_value` from its short form to a mapping of fields. Subclasses add forms."""
        if cls.whole_form:
            return {cls.whole_form: raw_value}
        if raw_value is None:
            return {}
        if cls.short_form and not isinstance(raw_value, dict):
            return {cls.short_form: raw_value}
        return raw_value

    @classmethod
    def get_public_keys(cls) -> list[str]:
        """Return the keys that a file may contain, which excludes fields with `repr=False`."""
        return [field.alias or name for name, field in cls.model_fields.items() if field.repr]

    @model_validator(mode="wrap")
    @classmethod
    def _validate_raw_value(cls, raw_value: Any, handler: Callable[[Any], Self]) -> Self:
        if isinstance(raw_value, cls):
            return raw_value
        try:
            expanded = raw_value
            if not isinstance(raw_value, _ExpandedKeys):
                expanded = cls._expand(raw_value)
            if isinstance(expanded, dict):
                expanded = _ExpandedKeys(expanded)
            return handler(expanded)
        except ValidationError:
            errors = ErrorCollector()
            with errors.capture(get_valid_keys=cls.get_public_keys):
                raise
            errors.raise_if_any()
            raise
