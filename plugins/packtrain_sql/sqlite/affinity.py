"""Rejection of the text that a column's affinity would convert to a different value."""

import re
from decimal import Decimal, InvalidOperation

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.errors import RejectedRowError
from packtrain_sql.sqlite.type_mapping import get_affinity, get_type_rule
from packtrain_sql.sqlite.value_conversion import EXACT_DIGITS, convert_decimal

_NUMBER = r"^[\s\v]*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?[\s\v]*$"
_LONG_NUMBER = rf"[0-9.]{{{EXACT_DIGITS + 1}}}|[eE]"
_SHORT_CANONICAL_INTEGER = r"^(0|-?[1-9][0-9]{0,17})$"


def check_text(strings: pa.Array, column: str, declared_type: str) -> None:
    """Raise `RejectedRowError` if `column`, of `declared_type`, would change one of `strings`.

    A numeric column must preserve the number, and any other column the text.
    """
    affinity = get_affinity(declared_type)
    if affinity in ("TEXT", "BLOB"):
        return
    strings = strings.cast(pa.string())
    numbers = strings.filter(pc.match_substring_regex(strings, _NUMBER))
    if get_type_rule(declared_type).is_numeric:
        for text in numbers.filter(pc.match_substring_regex(numbers, _LONG_NUMBER)).to_pylist():
            try:
                convert_decimal(Decimal(text), column, as_real=affinity == "REAL")
            except InvalidOperation:  # the exponent is out of range
                raise _make_affinity_error(text, column, declared_type) from None
        return
    is_unchanged = pc.match_substring_regex(numbers, _SHORT_CANONICAL_INTEGER)
    for text in numbers.filter(pc.invert(is_unchanged)).to_pylist():
        if not _is_canonical_number(text):
            raise _make_affinity_error(text, column, declared_type)


def _is_canonical_number(text: str) -> bool:
    """Return True if the number that SQLite stores for `text` is formatted as `text` again."""
    number = float(text)
    if not number.is_integer():
        return repr(number) == text
    if abs(number) > 2**63 or not re.fullmatch(r"0|-?[1-9]\d*", text):
        return False
    return -(2**63) <= int(text) < 2**63


def _make_affinity_error(text: str, column: str, declared_type: str) -> RejectedRowError:
    return RejectedRowError(
        f"SQLite would change the text '{text}' to a number in the column '{column}', whose type "
        f"{declared_type} has {get_affinity(declared_type)} affinity; declare the column as TEXT",
        column,
    )
