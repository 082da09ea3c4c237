"""SQL Server's data types, and its rules for the type of an expression that combines them."""

import math
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from functools import reduce
from typing import NamedTuple
from uuid import UUID

from packtrain_ssis.tsql.errors import UnsupportedError

MAX_PRECISION = 38
INTEGER_RANGES = frozendict(
    bit=range(2),
    tinyint=range(256),
    smallint=range(-(2**15), 2**15),
    int=range(-(2**31), 2**31),
    bigint=range(-(2**63), 2**63),
)
# The family of each type name, in ascending order of type precedence.
_FAMILIES = frozendict(
    {
        "null": "null",
        "unknown": "unknown",
        "binary": "binary",
        **dict.fromkeys(("char", "varchar"), "text"),
        "uniqueidentifier": "guid",
        **dict.fromkeys(INTEGER_RANGES, "integer"),
        **dict.fromkeys(("money", "decimal"), "exact"),
        **dict.fromkeys(("real", "float"), "float"),
        "time": "time",
        **dict.fromkeys(("date", "smalldatetime", "datetime", "datetime2"), "timestamp"),
        "any": "unknown",
    }
)
_PRECEDENCE = frozendict({name: rank for rank, name in enumerate(_FAMILIES)})
_SYNONYMS = frozendict(
    integer="int",
    numeric="decimal",
    dec="decimal",
    smallmoney="money",
    nchar="char",
    character="char",
    nvarchar="varchar",
    varbinary="binary",
    image="binary",
)


class Digits(NamedTuple):
    """The precision and scale of an exact number."""

    precision: int
    scale: int

    @property
    def integral(self) -> int:
        """The number of digits before the decimal point."""
        return self.precision - self.scale


class SqlType(NamedTuple):
    """A SQL Server data type.

    Three names are pseudo-types: `null` is the NULL literal, `unknown` a column with no declared
    type, and `any` a column in a translation without a database. Any other name that SQL Server
    lacks is a native type of the target database, whose values are copied but never converted.
    """

    name: str
    size: int | None = None
    """The length or precision; None for no limit."""
    scale: int | None = None

    @property
    def family(self) -> str:
        """The group of types with the same conversion rules; "other" for a native type."""
        return _FAMILIES.get(self.name, "other")

    @property
    def is_number(self) -> bool:
        """True for an integer, exact or floating-point type."""
        return self.family in ("integer", "exact", "float")

    @property
    def is_untyped(self) -> bool:
        """True for a pseudo-type, which adopts the type of the other operand."""
        return self.name in ("null", "unknown", "any")

    @property
    def digits(self) -> Digits | None:
        """The precision and scale of an integer or exact type; None if they are unlimited."""
        if self.name in INTEGER_RANGES:
            max_value = INTEGER_RANGES[self.name][-1]
            return Digits(self.size or len(str(max_value)), 0)
        if self.size:
            return Digits(self.size, self.scale or 0)
        return None


NULL = SqlType("null")
UNKNOWN = SqlType("unknown")
ANY = SqlType("any")
TEXT = SqlType("varchar")
BIT = SqlType("bit")
INT = SqlType("int")
BIGINT = SqlType("bigint")
FLOAT = SqlType("float")
MONEY = SqlType("money", 19, 4)
DECIMAL = SqlType("decimal")
DATE = SqlType("date")
TIME = SqlType("time", scale=7)
DATETIME = SqlType("datetime", scale=3)
DATETIME2 = SqlType("datetime2", scale=7)
GUID = SqlType("uniqueidentifier")
BINARY = SqlType("binary")

_UNSIZED_TYPES = frozendict(
    {name: SqlType(name) for name in INTEGER_RANGES},
    real=SqlType("real"),
    date=DATE,
    uniqueidentifier=GUID,
    binary=BINARY,
    money=MONEY,
    datetime=DATETIME,
    smalldatetime=SqlType("smalldatetime", scale=0),
    text=TEXT,
    ntext=TEXT,
    sysname=SqlType("varchar", 128),
)
# `datetime` precedes `date`, its base class.
_PYTHON_TYPES: frozendict[type, SqlType] = frozendict(
    {
        str: TEXT,
        float: FLOAT,
        datetime: DATETIME2,
        date: DATE,
        time: TIME,
        UUID: GUID,
        bytes: BINARY,
    }
)


def resolve_type(
    type_name: str, sizes: Sequence[int | None], *, default_length: int | None
) -> SqlType:
    """Return the type that is declared as `type_name(sizes)`, where a size of None is MAX.

    `default_length` applies to a text type without a size. In T-SQL it depends on the context.
    """
    name = _SYNONYMS.get(type_name.lower(), type_name.lower())
    if name in _UNSIZED_TYPES:
        return _UNSIZED_TYPES[name]
    if name in ("char", "varchar"):
        length = sizes[0] if sizes else default_length
        if not length:
            return TEXT
        return SqlType(name, length)
    if name == "decimal":
        precision = sizes[0] if sizes else 18
        scale = sizes[1] if len(sizes) > 1 else 0
        if not (precision and 0 <= (scale or 0) <= precision <= MAX_PRECISION):
            raise UnsupportedError(f"the type {type_name}({precision},{scale})")
        return SqlType(name, precision, scale)
    if name == "float":
        if sizes and (sizes[0] or 53) <= 24:
            return SqlType("real")
        return FLOAT
    if name in ("time", "datetime2"):
        if not sizes:
            return SqlType(name, scale=7)
        return SqlType(name, scale=min(7, sizes[0] or 0))
    raise UnsupportedError(f"the type {type_name}")


def infer_type(value: object) -> SqlType:
    """Return the type of the Python `value`, or raise `UnsupportedError`."""
    match value:
        case None:
            return NULL
        case bool():
            return BIT
        case int() if value in INTEGER_RANGES["int"]:
            return INT
        case int() if value in INTEGER_RANGES["bigint"]:
            return BIGINT
        case int() | Decimal() if Decimal(value).is_finite():
            number = Decimal(value)
            scale = max(0, -int(number.as_tuple().exponent))
            integral_digits = max(0, number.adjusted() + 1)
            return _make_decimal_type(max(1, integral_digits + scale), scale)
    for python_type, sql_type in _PYTHON_TYPES.items():
        if isinstance(value, python_type):
            return sql_type
    raise UnsupportedError(f"a parameter of type {type(value).__name__}")


def _make_decimal_type(precision: int, scale: int, min_scale: int = 0) -> SqlType:
    """Return a DECIMAL. Digits beyond `MAX_PRECISION` reduce the scale, down to `min_scale`."""
    if precision > MAX_PRECISION:
        excess_digits = precision - MAX_PRECISION
        scale = max(scale - excess_digits, min(scale, min_scale))
    return SqlType("decimal", min(precision, MAX_PRECISION), scale)


def find_common_type(types: Iterable[SqlType]) -> SqlType:
    """Return the type to which a CASE, a UNION or a comparison converts values of `types`."""
    return reduce(_combine_types, types)


def _get_precedence(sql_type: SqlType) -> int:
    # A native type outranks all others, so that its values are never converted.
    return _PRECEDENCE.get(sql_type.name, len(_PRECEDENCE))


def _combine_types(left: SqlType, right: SqlType) -> SqlType:
    lower, higher = sorted((left, right), key=_get_precedence)
    if lower == UNKNOWN and higher.family in ("integer", "exact"):
        return DECIMAL
    if lower == higher or lower.is_untyped:
        return higher
    if higher.family == "text":
        return TEXT
    if higher.family == "integer":
        return SqlType(higher.name)
    if higher.name == "decimal" and lower.is_number:
        if not (lower.digits and higher.digits):
            return DECIMAL
        scale = max(lower.digits.scale, higher.digits.scale)
        integral_digits = max(lower.digits.integral, higher.digits.integral)
        return _make_decimal_type(integral_digits + scale, scale)
    if lower.name == higher.name:
        return higher._replace(scale=max(lower.scale or 0, higher.scale or 0))
    return higher


def is_subtype(source: SqlType, target: SqlType) -> bool:
    """Return True if every value of `source` is a value of `target` without conversion."""
    if target.family == source.family == "integer":
        return _PRECEDENCE[source.name] <= _PRECEDENCE[target.name]
    if target.family == "exact" and source.family in ("integer", "exact"):
        if not (target.digits and source.digits):
            return not target.digits
        return (
            target.digits.scale >= source.digits.scale
            and target.digits.integral >= source.digits.integral
        )
    if target.name == "varchar" and source.family == "text":
        return (source.size or math.inf) <= (target.size or math.inf)
    if target.name == "datetime2" and source.family == "timestamp" and source.name != "date":
        return min(source.scale or 0, 6) <= (target.scale or 0)
    return target == source


def infer_arithmetic_type(operator: str, left: SqlType, right: SqlType) -> SqlType:
    """Return the type of `left operator right`, with SQL Server's precision and scale."""
    result = find_common_type((left, right))
    if result.family == "integer":
        return SqlType(result.name)
    if result.name != "decimal":
        return result
    # An operand that is not a number is converted to the type of the other one.
    if not left.is_number:
        left = result
    if not right.is_number:
        right = result
    if not (left.digits and right.digits):
        return DECIMAL
    return _infer_decimal_type(operator, left.digits, right.digits)


def _infer_decimal_type(operator: str, left: Digits, right: Digits) -> SqlType:
    if operator == "*":
        precision = left.precision + right.precision + 1
        return _make_decimal_type(precision, left.scale + right.scale, min_scale=6)
    if operator == "/":
        scale = max(6, left.scale + right.precision + 1)
        return _make_decimal_type(left.integral + right.scale + scale, scale, min_scale=6)
    scale = max(left.scale, right.scale)
    if operator == "%":
        integral_digits = min(left.integral, right.integral)
        return _make_decimal_type(max(1, integral_digits + scale), scale)
    integral_digits = max(left.integral, right.integral)
    precision = min(integral_digits + scale + 1, MAX_PRECISION)
    return SqlType("decimal", precision, min(scale, MAX_PRECISION - integral_digits))
