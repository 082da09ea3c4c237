"""The field types of settings, and the functions that convert raw values to them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator, ValidationInfo, WithJsonSchema

from packtrain.expressions import DataType, Expr, coerce, parse_type, types
from packtrain.expressions.coercion import FrozenDict

type Deferred = Expr | Callable[..., Any]
"""A value that is computed during the run: an expression, or a function of the context."""

EXPR_SCHEMA = {
    "type": "object",
    "properties": {"expr": {"type": "string"}},
    "required": ["expr"],
    "additionalProperties": False,
}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def is_deferred(value: object) -> bool:
    """Return whether `value` is an expression or a function, and so is computed later."""
    return isinstance(value, Expr) or callable(value)


def parse_deferred(raw_value: Any) -> Any:
    """Convert `{expr: "..."}` to an expression, and return any other `raw_value` unchanged."""
    if isinstance(raw_value, dict) and raw_value.keys() == {"expr"}:
        return parse_formula(raw_value["expr"])
    return raw_value


def parse_formula(raw_value: Any) -> Deferred:
    """Convert `raw_value` for a setting that is always an expression, even as a bare string."""
    raw_value = parse_deferred(raw_value)
    if isinstance(raw_value, Expr) or callable(raw_value):
        return raw_value  # type: ignore[no-any-return]
    if not isinstance(raw_value, str | int | float | Decimal):
        raise ValueError("expected an expression")
    if isinstance(raw_value, int) and raw_value not in types.I4.range:
        return Expr(f"{raw_value}L")
    return Expr(str(raw_value))


def to_seconds(raw_value: Any) -> float:
    """Convert a number, a `timedelta` or text such as `1h30m` to seconds."""
    if isinstance(raw_value, timedelta):
        raw_value = raw_value.total_seconds()
    text = str(raw_value).lower().replace(" ", "")
    if isinstance(raw_value, float) and 0 <= raw_value < 1e10:
        return float(raw_value)
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(r"(\d+(\.\d+)?(ms|s|m|h|d))+", text):
        raise ValueError(f"'{raw_value}' is not a duration; write it like 500ms, 30s, 5m or 1h30m")
    terms = re.findall(r"([\d.]+)(\D+)", text)
    return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in terms)


def to_text(raw_value: Any) -> str:
    """Convert the scalar `raw_value` to a string. None raises `ValueError`."""
    if raw_value is None:
        raise ValueError("expected text, found nothing")
    if isinstance(raw_value, bool):
        return str(raw_value).lower()
    text: str = coerce(raw_value, types.STRING)
    return text


def to_boolean(raw_value: Any) -> bool:
    """Convert `raw_value` to a boolean. None raises `ValueError`."""
    if raw_value is None:
        raise ValueError("expected true or false, found nothing")
    return bool(coerce(raw_value, types.BOOL))


def create_integer_converter(minimum: int) -> Callable[[Any], int]:
    """Return a function that converts a raw value to an integer of at least `minimum`."""

    def to_integer(raw_value: Any) -> int:
        count = coerce(raw_value, types.I8)
        if count is None or count < minimum:
            raise ValueError(f"expected a whole number, at least {minimum}")
        return int(count)

    return to_integer


@dataclass(frozen=True, slots=True)
class Computed[T]:
    """An engine setting that is evaluated on use: `convert` is applied to the `formula`'s value."""

    formula: Deferred
    convert: Callable[[Any], T]


def create_computed_annotations(convert: Callable[[Any], Any], *json_types: str) -> tuple[Any, Any]:
    """Return the annotations of a field that is a constant of `json_types` or `{expr: ...}`."""

    def validate_value(raw_value: Any) -> Any:
        raw_value = parse_deferred(raw_value)
        if is_deferred(raw_value):
            return Computed(raw_value, convert)
        return convert(raw_value)

    schema = {"anyOf": [{"type": list(json_types)}, EXPR_SCHEMA]}
    return PlainValidator(validate_value), WithJsonSchema(schema)


def _mark_unevaluated[T](value: T, info: ValidationInfo) -> T:
    """Tell the `Template` under validation that this field takes `value` without evaluation."""
    if info.context and "unevaluated_ids" in info.context:
        info.context["unevaluated_ids"].add(id(value))
    return value


def _validate_formula(raw_value: Any, info: ValidationInfo) -> Deferred:
    return _mark_unevaluated(parse_formula(raw_value), info)


def _validate_function(raw_value: Any, info: ValidationInfo) -> Any:
    if callable(raw_value):
        return _mark_unevaluated(raw_value, info)
    if not isinstance(raw_value, str) or not re.fullmatch(r"[\w.]+:[\w.]+", raw_value):
        raise ValueError("expected a function, written as module:function")
    return raw_value


def _validate_type(raw_value: Any) -> DataType:
    return raw_value if isinstance(raw_value, DataType) else parse_type(str(raw_value))


def _validate_nonzero(seconds: float) -> float:
    if not seconds:
        raise ValueError("must be greater than 0")
    return seconds


_JSON_SCALAR_TYPES = ["string", "number", "boolean"]

Frozen = AfterValidator(lambda mapping: FrozenDict(mapping))
"""Makes a mapping field immutable."""
type Text = Annotated[str, PlainValidator(to_text), WithJsonSchema({"type": _JSON_SCALAR_TYPES})]
"""Text, or a number, date or path written as text."""
type Duration = Annotated[
    float, PlainValidator(to_seconds), WithJsonSchema({"type": ["string", "number"]})
]
"""Seconds, written as a number or like `1h30m`."""
type Interval = Annotated[Duration, AfterValidator(_validate_nonzero)]
"""A duration other than zero."""
type Formula = Annotated[
    Deferred,
    PlainValidator(_validate_formula),
    WithJsonSchema({"anyOf": [{"type": _JSON_SCALAR_TYPES}, EXPR_SCHEMA]}),
]
"""An expression that the task type evaluates itself."""
type Function = Annotated[
    str | Callable[..., Any], PlainValidator(_validate_function), WithJsonSchema({"type": "string"})
]
"""A function, or `module:function`, to pass to `ctx.load_function`."""
type Type = Annotated[DataType, PlainValidator(_validate_type), WithJsonSchema({"type": "string"})]
