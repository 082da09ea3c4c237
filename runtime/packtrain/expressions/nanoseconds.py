"""Timestamps and times with digits below a microsecond, which Python's own types lack.

A value is an instance of a class of this module only if it has such digits. Arithmetic and
`replace` drop them, so restore them with `with_nanosecond`.
"""

import operator
import re
from collections.abc import Callable
from datetime import datetime, time, tzinfo
from typing import Any

_EXCESS_DIGITS = re.compile(r"[.,][0-9]{6}([0-9]+)")
_MICROSECOND_DIGITS = re.compile(r"\.[0-9]{6}")


def get_nanosecond(value: object) -> int:
    """Return the nanoseconds of `value` beyond its last whole microsecond, from 0 to 999."""
    return getattr(value, "nanosecond", 0)


def with_nanosecond(value: Any, nanosecond: int) -> Any:
    """Return the `datetime` or `time` `value` with `nanosecond` beyond its microseconds."""
    if nanosecond == get_nanosecond(value) and (nanosecond or not isinstance(value, _Precise)):
        return value
    clock = (value.hour, value.minute, value.second, value.microsecond, value.tzinfo)
    result: Any
    if isinstance(value, datetime):
        datetime_class = PreciseDatetime if nanosecond else datetime
        result = datetime_class(value.year, value.month, value.day, *clock, fold=value.fold)
    else:
        time_class = PreciseTime if nanosecond else time
        result = time_class(*clock, fold=value.fold)
    if nanosecond:
        result.nanosecond = nanosecond
    return result


def replace_zone(timestamp: datetime, zone: tzinfo | None) -> datetime:
    """Return `timestamp.replace(tzinfo=zone)`, with the nanoseconds of `timestamp`."""
    result: datetime = with_nanosecond(timestamp.replace(tzinfo=zone), get_nanosecond(timestamp))
    return result


def parse_nanosecond(text: str) -> int:
    """Return fractional digits 7 to 9 of the time in `text`. More digits raise `ValueError`."""
    match = _EXCESS_DIGITS.search(text)
    digits = match[1].rstrip("0") if match else ""
    if len(digits) > 3:
        raise ValueError("a second has at most 9 fractional digits")
    return int(digits.ljust(3, "0"))


def _create_comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def compare_precisely(left: Any, right: Any) -> Any:
        if not isinstance(right, datetime | time):
            return NotImplemented
        left_key = (with_nanosecond(left, 0), get_nanosecond(left))
        right_key = (with_nanosecond(right, 0), get_nanosecond(right))
        return compare(left_key, right_key)

    return compare_precisely


class _Precise:
    """Includes `nanosecond` in comparisons, in text and in pickles."""

    nanosecond = 0

    __eq__ = _create_comparison(operator.eq)
    __ne__ = _create_comparison(operator.ne)
    __lt__ = _create_comparison(operator.lt)
    __le__ = _create_comparison(operator.le)
    __gt__ = _create_comparison(operator.gt)
    __ge__ = _create_comparison(operator.ge)

    def __hash__(self) -> int:
        return hash(with_nanosecond(self, 0))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return with_nanosecond, (with_nanosecond(self, 0), self.nanosecond)

    def isoformat(self, *arguments: Any, **options: Any) -> str:
        """Return the ISO 8601 text, with all fractional digits unless `timespec` is set."""
        truncated = with_nanosecond(self, 0)
        if "timespec" in options or not self.nanosecond:
            return str(truncated.isoformat(*arguments, **options))
        text = truncated.isoformat(*arguments, **options, timespec="microseconds")
        digits = f"{self.nanosecond:03}".rstrip("0")
        return _MICROSECOND_DIGITS.sub(lambda match: match[0] + digits, text, count=1)


class PreciseDatetime(_Precise, datetime):
    """A `datetime` with a `nanosecond` attribute."""


class PreciseTime(_Precise, time):
    """A `time` with a `nanosecond` attribute."""
