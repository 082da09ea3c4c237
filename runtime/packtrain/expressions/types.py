"""Data types, and the rules for combining them."""

import codecs
import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from packtrain.errors import ExpressionError, format_unknown_name

MAX_PRECISION = 38


class Family(StrEnum):
    """A group of kinds that convert to each other implicitly. Error messages show the value."""

    NUMBER = "a number"
    TEXT = "text"
    DATE = "a date"
    TIME = "a time"
    BOOLEAN = "a Boolean"
    GUID = "a GUID"
    BYTES = "bytes"
    OBJECT = "an object"


class Kind(StrEnum):
    """An SSIS data type without its parameters. Stored fingerprints contain its `repr`."""

    I1 = "DT_I1"
    I2 = "DT_I2"
    I4 = "DT_I4"
    I8 = "DT_I8"
    UI1 = "DT_UI1"
    UI2 = "DT_UI2"
    UI4 = "DT_UI4"
    UI8 = "DT_UI8"
    R4 = "DT_R4"
    R8 = "DT_R8"
    NUMERIC = "DT_NUMERIC"
    DECIMAL = "DT_DECIMAL"
    CY = "DT_CY"
    WSTR = "DT_WSTR"
    STR = "DT_STR"
    NTEXT = "DT_NTEXT"
    TEXT = "DT_TEXT"
    DATE = "DT_DATE"
    DBDATE = "DT_DBDATE"
    DBTIMESTAMP = "DT_DBTIMESTAMP"
    DBTIMESTAMP2 = "DT_DBTIMESTAMP2"
    DBTIMESTAMPOFFSET = "DT_DBTIMESTAMPOFFSET"
    FILETIME = "DT_FILETIME"
    DBTIME = "DT_DBTIME"
    DBTIME2 = "DT_DBTIME2"
    BOOL = "DT_BOOL"
    GUID = "DT_GUID"
    BYTES = "DT_BYTES"
    IMAGE = "DT_IMAGE"
    OBJECT = "object"


_SIGNED = {Kind.I1: 8, Kind.I2: 16, Kind.I4: 32, Kind.I8: 64}
_UNSIGNED = {Kind.UI1: 8, Kind.UI2: 16, Kind.UI4: 32, Kind.UI8: 64}
_BITS = _SIGNED | _UNSIGNED
_FLOATS = (Kind.R4, Kind.R8)
_EXACT = (Kind.NUMERIC, Kind.DECIMAL, Kind.CY)
_FAMILIES = {
    kind: family
    for family, kinds in {
        Family.NUMBER: (*_BITS, *_FLOATS, *_EXACT),
        Family.TEXT: (Kind.WSTR, Kind.STR, Kind.NTEXT, Kind.TEXT),
        Family.DATE: (
            Kind.DATE,
            Kind.DBDATE,
            Kind.DBTIMESTAMP,
            Kind.DBTIMESTAMP2,
            Kind.DBTIMESTAMPOFFSET,
            Kind.FILETIME,
        ),
        Family.TIME: (Kind.DBTIME, Kind.DBTIME2),
        Family.BOOLEAN: (Kind.BOOL,),
        Family.GUID: (Kind.GUID,),
        Family.BYTES: (Kind.BYTES, Kind.IMAGE),
        Family.OBJECT: (Kind.OBJECT,),
    }.items()
    for kind in kinds
}


class DataType(NamedTuple):
    """A kind with its parameters. Text with no length and decimals with no scale are unbounded."""

    kind: Kind
    length: int | None = None
    precision: int | None = None
    scale: int | None = None
    code_page: int | None = None

    @property
    def family(self) -> Family:
        return _FAMILIES[self.kind]

    @property
    def is_integer(self) -> bool:
        return self.kind in _BITS

    @property
    def is_unsigned(self) -> bool:
        return self.kind in _UNSIGNED

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    @property
    def is_exact(self) -> bool:
        return self.kind in _EXACT

    @property
    def is_ascii_compatible(self) -> bool:
        """False for a text type whose code page may lack or widen an ASCII character."""
        return not self.code_page or 1250 <= self.code_page <= 1258 or self.code_page == 65001

    @property
    def bits(self) -> int:
        return _BITS[self.kind]

    @property
    def range(self) -> range:
        """The values of an integer type."""
        if self.is_unsigned:
            return range(1 << self.bits)
        return range(-(1 << self.bits - 1), 1 << self.bits - 1)

    @property
    def digits(self) -> tuple[int, int]:
        """The number of digits of an integer or exact type before and after the decimal point."""
        if self.is_integer:
            return len(str(self.range.stop)), 0
        scale = self.scale or 0
        return (self.precision or MAX_PRECISION) - scale, scale

    @property
    def has_nanoseconds(self) -> bool:
        """True for a date or time type with digits below a microsecond."""
        return (self.scale or 0) > 6 and not self.is_exact

    def drop_nanoseconds(self) -> DataType:
        """Return this type, with a scale of 6 if it `has_nanoseconds`."""
        if not self.has_nanoseconds:
            return self
        return DATETIME if self.kind is Kind.DBTIMESTAMP else DataType(self.kind, scale=6)

    def __str__(self) -> str:
        if self in _NAMES_BY_TYPE:
            return _NAMES_BY_TYPE[self]
        if self.kind is Kind.NUMERIC:
            return f"decimal({self.precision},{self.scale})"
        values = (getattr(self, name) for name in _PARAMETER_NAMES.get(self.kind, ()))
        parameters = ",".join(str(value) for value in values if value is not None)
        if parameters:
            return f"{self.kind}({parameters})"
        return self.kind


BOOL = DataType(Kind.BOOL)
I4 = DataType(Kind.I4)
I8 = DataType(Kind.I8)
R8 = DataType(Kind.R8)
STRING = DataType(Kind.WSTR)
DECIMAL = DataType(Kind.NUMERIC)
DATE = DataType(Kind.DBDATE)
DATETIME = DataType(Kind.DBTIMESTAMP)
TIME = DataType(Kind.DBTIME2, scale=6)
BYTES = DataType(Kind.BYTES)
OBJECT = DataType(Kind.OBJECT)

_TYPES_BY_NAME = {
    "string": STRING,
    "int": I8,
    "float": R8,
    "decimal": DECIMAL,
    "bool": BOOL,
    "date": DATE,
    "datetime": DATETIME,
    "time": TIME,
    "bytes": BYTES,
    "object": OBJECT,
}
_NAMES_BY_TYPE = {data_type: name for name, data_type in _TYPES_BY_NAME.items()}
_PARAMETER_NAMES = {
    Kind.WSTR: ("length",),
    Kind.BYTES: ("length",),
    Kind.STR: ("length", "code_page"),
    Kind.TEXT: ("code_page",),
    Kind.NUMERIC: ("precision", "scale"),
    Kind.DECIMAL: ("scale",),
    Kind.DBTIME2: ("scale",),
    Kind.DBTIMESTAMP2: ("scale",),
    Kind.DBTIMESTAMPOFFSET: ("scale",),
}


def parse_type(text: str) -> DataType:
    """Parse a declared type: `int`, `string(20)`, `decimal(12,2)` or SSIS's, like `DT_I2`."""
    match = re.fullmatch(r"\s*(\w+)\s*(?:\(\s*(\d+(?:\s*,\s*\d+)*)\s*\))?\s*", text)
    name = text
    parameters = []
    if match:
        name = match[1].lower()
        if match[2]:
            parameters = [int(number) for number in match[2].split(",")]
    if "(" in text and ")" not in text:
        raise ExpressionError(
            f"the type '{text}' is cut short; inside {{ }} or [ ], quote one that has a comma"
        )
    if name.startswith("dt_"):
        return create_ssis_type(name, parameters)
    if name not in _TYPES_BY_NAME:
        raise ExpressionError(format_unknown_name("type", text, _TYPES_BY_NAME))
    if parameters:
        return create_ssis_type(_TYPES_BY_NAME[name].kind, parameters)
    return _TYPES_BY_NAME[name]


def create_ssis_type(name: str, parameters: Sequence[int]) -> DataType:
    """Return the SSIS type `name` with `parameters`, in the order in which a cast gives them."""
    try:
        kind = Kind(name.upper())
    except ValueError:
        raise ExpressionError(format_unknown_name("type", name, Kind)) from None
    parameter_names = _PARAMETER_NAMES.get(kind, ())
    if len(parameters) != len(parameter_names):
        labels = [f"a {label.replace('_', ' ')}" for label in parameter_names]
        raise ExpressionError(f"{kind} takes {' and '.join(labels) or 'no parameters'}")
    arguments = dict(zip(parameter_names, parameters, strict=True))
    implied = {Kind.DECIMAL: {"precision": 29}, Kind.CY: {"precision": 19, "scale": 4}}
    limits = {
        "length": range(1 << 31),
        "precision": range(1, MAX_PRECISION + 1),
        "scale": range(arguments.get("precision", 28 if kind is Kind.DECIMAL else 7) + 1),
    }
    for parameter_name, value in arguments.items():
        if parameter_name == "code_page":
            get_codec_name(value)
        elif value not in limits[parameter_name]:
            allowed = limits[parameter_name]
            raise ExpressionError(
                f"the {parameter_name} of {kind} must be {allowed[0]} to {allowed[-1]}"
            )
    return DataType(kind, **arguments, **implied.get(kind, {}))


def get_codec_name(code_page: int) -> str:
    """Return the name of Python's codec for the Windows `code_page`."""
    name = {20127: "ascii", 65001: "utf-8"}.get(code_page, f"cp{code_page:03}")
    if 28591 <= code_page <= 28605:
        name = f"iso8859-{code_page - 28590}"
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ExpressionError(f"unknown code page {code_page}") from None


def create_numeric_type(integer_digits: int, scale: int) -> DataType:
    """Return a decimal type with `integer_digits` before the point and `scale` after it.

    If the precision would exceed 38, the scale is reduced, but not below 12.
    """
    if integer_digits + scale > MAX_PRECISION:
        scale = min(scale, max(MAX_PRECISION - integer_digits, 12))
    return DataType(
        Kind.NUMERIC, precision=max(1, min(integer_digits + scale, MAX_PRECISION)), scale=scale
    )


def find_common_type(left: DataType, right: DataType) -> DataType:
    """Return the type that operands of the types `left` and `right` are converted to."""
    if left.family is not right.family:
        raise ExpressionError(f"cannot mix {left.family} with {right.family}; cast one side")
    if left.family is Family.TEXT:
        return STRING
    if left == right:
        return left
    scale = max(left.scale or 0, right.scale or 0)
    match left.family:
        case Family.NUMBER:
            return _find_common_number_type(left, right)
        case Family.DATE:
            for kind in (Kind.DBTIMESTAMPOFFSET, Kind.DBTIMESTAMP2):
                if kind in (left.kind, right.kind):
                    return DataType(kind, scale=max(7, scale))
            return DATETIME._replace(scale=scale or None)
        case Family.TIME:
            return TIME._replace(scale=max(6, scale))
    return BYTES


def _find_common_number_type(left: DataType, right: DataType) -> DataType:
    if left.is_float or right.is_float:
        return R8
    if left.is_exact or right.is_exact:
        return create_numeric_type(*map(max, left.digits, right.digits, strict=True))
    if left.is_unsigned == right.is_unsigned:
        return left if left.bits > right.bits else right
    unsigned, signed = (left, right) if left.is_unsigned else (right, left)
    for kind, bits in _SIGNED.items():
        if bits >= signed.bits and bits > unsigned.bits:
            return DataType(kind)
    raise ExpressionError("cannot mix DT_UI8 with a signed integer; cast one side")
