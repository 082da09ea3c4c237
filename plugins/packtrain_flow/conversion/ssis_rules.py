"""The `lenient` conversions, which parse and format values as SSIS does."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType, Family, Kind, text_conversion, types
from packtrain.expressions.coercion import create_narrower
from packtrain_flow.conversion.array_builders import get_data_bytes, join_text, match_full
from packtrain_flow.conversion.arrow_types import to_arrow_type, to_data_type
from packtrain_flow.conversion.dates import MONTH_FIRST, DateParser, TimeParser
from packtrain_flow.conversion.notation import Notation
from packtrain_flow.conversion.numbers import NumberParser
from packtrain_flow.conversion.parsers import BooleanParser, ParseError, Parser
from packtrain_flow.conversion.to_text import format_values
from packtrain_sql.arrow.precise_times import (
    build_precise_array,
    get_storage,
    has_nanoseconds,
    to_python_values,
)
from packtrain_sql.arrow.scalars import to_string_scalar

_OLE_EPOCH = "1899-12-30"
_ZERO_BY_KIND = frozendict(
    {
        Kind.DATE: datetime(1899, 12, 30),
        Kind.DBDATE: date.min,
        Kind.DBTIMESTAMP: datetime(1753, 1, 1),
        Kind.FILETIME: datetime(1601, 1, 1),
        Kind.GUID: "00000000-0000-0000-0000-000000000000",
    }
)
_ZERO_BY_FAMILY = frozendict(
    {
        Family.TEXT: "",
        Family.BYTES: b"",
        Family.NUMBER: 0,
        Family.BOOLEAN: False,
        Family.DATE: datetime.min,
        Family.TIME: datetime.min.time(),
    }
)
_SUBMICROSECOND_DIGITS = re.compile(r"(:\d\d[.,]\d{6})\d+")
_TWO_DIGIT_YEAR = re.compile(r"^(\d\d?[-/. ]+\w+[-/., ]+|[^\W\d]+[-/. ]+\d\d?[-/, ]+)(\d\d)$")
_PIVOT_YEAR = 1950
"""The earliest year that a two-digit year can mean."""


def fill_with_zero(values: pa.Array, reasons: pa.Array | None, data_type: DataType) -> pa.Array:
    """Replace each NULL in `values` that has no error in `reasons` by the zero of `data_type`."""
    storage = get_storage(values)
    filled = storage.fill_null(get_zero_value(data_type))
    if reasons is not None:
        filled = pc.if_else(reasons.is_null(), filled, storage)
    return filled.cast(values.type)


def get_zero_value(data_type: DataType) -> pa.Scalar:
    """Return the storage of the value of `data_type` that replaces NULL under `zero_for_empty`."""
    zero = _ZERO_BY_KIND.get(data_type.kind, _ZERO_BY_FAMILY.get(data_type.family))
    if data_type.has_nanoseconds:
        microsecond_type = to_arrow_type(data_type.drop_nanoseconds())
        return build_precise_array([zero], microsecond_type, data_type.scale or 9).storage[0]
    return pa.scalar(zero, to_arrow_type(data_type))


def create_lenient_parser(target: DataType, notation: Notation) -> Parser | None:
    """Return the parser for `target` and `notation`, or None if the strict parser applies."""
    match target.family:
        case Family.NUMBER:
            return _LenientNumberParser(target, notation.decimal_mark or ".")
        case Family.DATE:
            return _LenientDateParser(target, notation.date_format or MONTH_FIRST)
        case Family.TIME:
            return _LenientTimeParser(target)
        case Family.BOOLEAN:
            return _LenientBooleanParser(target)
    return None


class _LenientNumberParser(NumberParser):
    """Ignores currency signs, and truncates excess decimals."""

    blank_is_null = False

    def normalize(self, text: pa.Array) -> pa.Array:
        data = get_data_bytes(text)
        if b"$" in data or not data.isascii():
            text = pc.replace_substring_regex(text, r"\s*\p{Sc}\s*", "")
        text = super().normalize(text)
        if self.target.is_exact:
            excess_decimals = rf"^(-?[0-9]*\.[0-9]{{{self.result_type.scale}}})[0-9]+$"
            text = pc.replace_substring_regex(text, excess_decimals, r"\1")
        return text

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        if normalized is None or not self.target.is_exact:
            return super().parse(raw_value, normalized)
        decimal_type = to_data_type(self.result_type)
        try:
            return create_narrower(decimal_type)(Decimal(normalized))
        except ValueError:
            raise ParseError(f"does not fit in {decimal_type}") from None


class _LenientBooleanParser(BooleanParser):
    blank_is_null = False

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        return text_conversion.parse_boolean(raw_value)


class _LenientTimeParser(TimeParser):
    """Also accepts a timestamp, and drops its date."""

    blank_is_null = False

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        return _LenientDateParser(types.DATETIME, MONTH_FIRST).parse(raw_value, None).time()


class _LenientDateParser(DateParser):
    """Accepts two-digit years and times with no date, and drops what `target` cannot store."""

    blank_is_null = False

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        if re.match(r"\d\d?:", raw_value):
            raw_value = f"{_OLE_EPOCH} {raw_value}"
        timestamp = self._parse_timestamp(_SUBMICROSECOND_DIGITS.sub(r"\1", raw_value))
        timestamp = timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
        if self.target.kind is Kind.DBTIMESTAMPOFFSET:
            return timestamp
        if self.target.kind is Kind.DBDATE:
            return timestamp.date()
        return timestamp.replace(tzinfo=None)

    def _parse_date(self, date_text: str) -> date:
        if match := _TWO_DIGIT_YEAR.match(date_text):
            year = _PIVOT_YEAR + (int(match[2]) - _PIVOT_YEAR) % 100
            date_text = f"{match[1]}{year}"
        with suppress(ValueError):
            return super()._parse_date(date_text)
        # A date that is invalid in the configured order is retried with day and month swapped.
        return super()._parse_date(re.sub(r"^(\d\d?)([-/.])(\d\d?)\b", r"\3\2\1", date_text))


def restrict_to_code_page(text: pa.Array, code_page: int) -> pa.Array:
    """Replace each character of `text` that `code_page` lacks by its unaccented form, or `?`."""
    data = get_data_bytes(text)
    if data.isascii():
        return text
    codec = types.get_codec_name(code_page)
    for character in set(data.decode()):
        is_c1_control = "\x80" <= character <= "\x9f"
        if not is_c1_control and not character.encode(codec, "ignore"):
            replacement = unicodedata.normalize("NFKD", character)[0].encode(codec, "replace")
            text = pc.replace_substring(text, character, replacement.decode(codec))
    return text


def format_as_ssis(values: pa.Array, source: DataType, notation: Notation) -> pa.Array:
    """Format `values` as SSIS formats the type `source`, with the decimal mark of `notation`.

    `source` may be more specific than the Arrow type of `values`.
    """
    if source.family is Family.BOOLEAN:
        return pc.if_else(values, to_string_scalar("True"), to_string_scalar("False"))
    if source.kind is Kind.GUID:
        return join_text("{", pc.ascii_upper(values), "}")
    if source.family is Family.TEXT or source.is_integer or source.kind is Kind.DBDATE:
        return values.cast(pa.string())
    if source.is_exact:
        text = format_values(values)
        if source.kind is Kind.NUMERIC:
            text = pc.replace_substring_regex(text, r"^(-?)0\.", r"\1.")
        elif match_full(text, r".*\..*").true_count:
            text = pc.replace_substring_regex(text, r"(\.[0-9]*[1-9])0+$|\.0+$", r"\1")
    elif values.type == pa.timestamp("us") and source.scale is None:
        text = pc.replace_substring(join_text(values.cast(pa.string()), "000"), ".000000000", "")
    elif has_nanoseconds(values.type):
        formatted = [value and _format_value(value, source) for value in to_python_values(values)]
        text = pa.array(formatted, pa.string())
    else:
        encoded = values.dictionary_encode()
        formatted = [_format_value(value, source) for value in encoded.dictionary.to_pylist()]
        text = pa.array(formatted, pa.string()).take(encoded.indices)
    if source.family is Family.NUMBER and notation.decimal_mark == ",":
        return pc.replace_substring(text, ".", ",")
    return text


def _format_value(value: Any, source: DataType) -> str:
    text = text_conversion.format_value(value, source)
    has_lost_digits = source.kind is Kind.R8 and float(text) != value
    if has_lost_digits:
        return format(value, ".17G")
    return text
