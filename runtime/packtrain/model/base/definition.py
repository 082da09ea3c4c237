"""The base class of the model's definitions, which are built from a file or from Python."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PlainValidator, ValidationError

from packtrain.errors import DefinitionError
from packtrain.model.base.error_collector import ErrorCollector
from packtrain.model.base.settings import Settings
from packtrain.model.base.source_location import SourceLocation

if TYPE_CHECKING:  # pydantic does not export its metaclass
    _ModelMeta = type
else:
    _ModelMeta = type(Settings)


class _DefinitionMeta(_ModelMeta):
    """Records the caller's file and line. pydantic bypasses it for nested values."""

    def __call__(cls: Any, *positional: Any, **keywords: Any) -> Any:  # noqa: N805
        caller = sys._getframe(1)
        location = SourceLocation(caller.f_code.co_filename, caller.f_lineno)
        if len(positional) > 1:
            raise TypeError(f"{cls.__name__} takes one positional argument; name the others")
        defaults = {"place": location}
        if positional:
            defaults[cls.short_form or "name"] = positional[0]
        return cls.from_raw(keywords, location, defaults)


def _validate_source_location(value: Any) -> SourceLocation:
    if not isinstance(value, SourceLocation):
        raise ValueError("unknown key 'place'")
    return value


class Definition(Settings, metaclass=_DefinitionMeta):  # type: ignore[metaclass]
    """Settings that record their source location, in `place`, for error messages."""

    place: Annotated[SourceLocation, PlainValidator(_validate_source_location)] = Field(
        SourceLocation(), repr=False
    )
    description: str = ""

    if TYPE_CHECKING:

        def __init__(self, first: Any = ..., /, **keys: Any) -> None: ...

    @classmethod
    def from_raw(
        cls,
        raw_value: Any,
        location: SourceLocation,
        defaults: dict[str, Any] | None = None,
        **context: Any,
    ) -> Self:
        """Validate `raw_value`, defined at `location`, or raise `DefinitionError` with all errors.

        `defaults` supplies keys that `raw_value` lacks, and `context` is passed to the validators.
        """
        keys = raw_value
        if defaults:
            keys = defaults | raw_value
        try:
            return cls.model_validate(keys, context=context)
        except ValidationError:
            errors = ErrorCollector()
            with errors.capture():
                raise
        raise DefinitionError(errors.to_problems(raw_value, location))

    def copy_with(self, **values: Any) -> Self:
        """Return a copy with the unvalidated field `values`, and with no cached properties."""
        copy = self.model_copy(update=values)
        for cached_name in vars(copy).keys() - type(self).model_fields.keys():
            del vars(copy)[cached_name]
        return copy

    @classmethod
    def _expand(cls, raw_value: Any) -> Any:
        location = getattr(raw_value, "place", None)
        raw_value = super()._expand(raw_value)
        if not isinstance(raw_value, dict):
            return raw_value
        # A key with a null value is treated as absent.
        keys = {key: value for key, value in raw_value.items() if value is not None}
        if location:
            return {"place": location, **keys}
        return keys
