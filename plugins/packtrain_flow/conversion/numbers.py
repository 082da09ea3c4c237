"""Parsing numbers with group separators, either decimal mark and accounting signs."""

import re
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType, Kind, coerce, types
from packtrain_flow.conversion.array_builders import (
    get_data_bytes,
    get_max_byte_length,
    match_full,
    nullify_unless,
)
from packtrain_flow.conversion.arrow_types import to_data_type
from packtrain_flow.conversion.parsers import ParseError, Parser

_GROUP_SEPARATORS = " '\u2019\u00a0\u2009\u202f"
"""The group separators that cannot be a decimal mark."""
_UNICODE_MINUS = "\u2212"
_ACCOUNTING_ZERO = " +- +"


def build_number_pattern(decimal_mark: str | None) -> str:
    """Return a regular expression for a number that uses `decimal_mark`.

    With None, the mark is a point, and a number with only one comma is ambiguous and is rejected.
    """
    digits = _build_unsigned_pattern(decimal_mark)
    return rf"[+{_UNICODE_MINUS}-]?{digits}|{digits}-|\({digits}\)"


def _build_unsigned_pattern(decimal_mark: str | None) -> str:
    if decimal_mark == ",":
        point = ","
        separator = r"\."
    else:
        point = r"\."
        separator = ","
    group_count = "+" if decimal_mark else "{2,}"
    grouped = f"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})"
    indian = f"[1-9][0-9]?(?:{separator}[0-9]{{2}})+{separator}[0-9]{{3}}"
    spaced = f"[1-9][0-9]{{0,2}}(?:[{_GROUP_SEPARATORS}][0-9]{{3}})+"
    integer = f"[0-9]+|{grouped}{group_count}|{indian}|{spaced}"
    mantissa = f"(?:{integer})(?:{point}[0-9]*)?|{grouped}{point}[0-9]*|{point}[0-9]+"
    return f"(?:{mantissa})(?:[eE][+-]?[0-9]{{1,3}})?"


class NumberParser(Parser):
    """Parses integers, floats and decimals that use `decimal_mark`. No value is rounded."""

    def __init__(self, target: DataType, decimal_mark: str | None) -> None:
        super().__init__(target)
        self._decimal_mark = decimal_mark
        self._castable_bytes = b"0123456789-"
        if target.is_integer:
            sign = "" if target.is_unsigned else "-?"
            safe_digit_count = len(str(target.range[-1])) - 1
            self.canonical_pattern = f"{sign}[0-9]{{1,{safe_digit_count}}}"
        elif target.is_float:
            self._castable_bytes += b"."
            self.canonical_pattern = r"-?[0-9]{1,20}(\.[0-9]{0,25})?([eE](-[0-9]{1,2}|\+?0?[0-9]))?"
        else:
            self._castable_bytes += b"."
            integer_digits, scale = to_data_type(self.result_type).digits
            integer_part = f"[0-9]{{1,{integer_digits}}}" if integer_digits else "0"
            self.canonical_pattern = rf"-?{integer_part}(\.[0-9]{{0,{scale}}})?"

    @property
    def accepts_canonical(self) -> bool:
        return self._decimal_mark != "," or self.target.is_integer

    def can_cast(self, text: pa.Array) -> bool:
        # Arrow accepts 0x10 and nan, and long decimals overflow silently.
        if get_data_bytes(text).translate(None, self._castable_bytes):
            return False
        max_length = types.MAX_PRECISION
        if self.target.is_exact:
            max_length -= self.result_type.scale
        return self.target.is_integer or get_max_byte_length(text) <= max_length

    def normalize(self, text: pa.Array) -> pa.Array:
        if b"- " in get_data_bytes(text):
            text = pc.replace_substring_regex(text, f"^{_ACCOUNTING_ZERO}$", "0")
        text = pc.utf8_trim_whitespace(text)
        text = nullify_unless(text, match_full(text, build_number_pattern(self._decimal_mark)))
        data = get_data_bytes(text)
        replacements = dict.fromkeys(f"{_GROUP_SEPARATORS}+)", "") | {_UNICODE_MINUS: "-", "(": "-"}
        if self._decimal_mark == ",":
            replacements |= {".": "", ",": "."}
        else:
            replacements[","] = ""
        for character, replacement in replacements.items():
            if character.encode() in data:
                text = pc.replace_substring(text, character, replacement)
        if pc.ends_with(text, "-").true_count:
            text = pc.replace_substring_regex(text, "^(.*)-$", r"-\1")
        if self.target.is_integer and b"." in get_data_bytes(text):
            text = pc.replace_substring_regex(text, r"([0-9])\.0*$", r"\1")
        return text

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        if normalized is None:
            raise self._build_format_error(raw_value)
        number = Decimal(normalized)
        if self.target.is_integer and number != number.to_integral_value():
            raise ParseError("is not a whole number")
        if self.target.is_integer and _has_lost_digits(number, normalized):
            raise ParseError("is a rounded number, as spreadsheets shorten long ones")
        target = self.target
        if target.kind is Kind.NUMERIC:
            target = to_data_type(self.result_type)
        try:
            return coerce(number, target)
        except ValueError:
            if target.is_exact and number.adjusted() < target.digits[0]:
                hint = "declare decimal(precision,scale) with a larger scale"
                raise ParseError(f"has more than {target.scale} decimals; {hint}") from None
            raise ParseError(f"does not fit in {target}") from None

    def _build_format_error(self, raw_value: str) -> ValueError:
        """Name `decimal_mark` in the error if `raw_value` is valid with the other mark."""
        other_mark = "." if self._decimal_mark == "," else ","
        if not re.fullmatch(build_number_pattern(other_mark), raw_value):
            return ValueError()
        if self._decimal_mark is None:
            return ParseError(
                "has a comma that may be a decimal mark; set 'decimal_mark' to '.' or ','"
            )
        return ParseError(
            f"is not a valid {self.target} when 'decimal_mark' is '{self._decimal_mark}'"
        )


def _has_lost_digits(number: Decimal, normalized: str) -> bool:
    """Return True for a long identifier that a spreadsheet has rounded, like 1.23457E+15."""
    has_exponent = "e" in normalized.lower()
    return has_exponent and number.adjusted() >= 11 and int(number.as_tuple().exponent) > 0
