"""The conversions between values and text that casts use. The locale is US English."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

from packtrain.errors import ExpressionError
from packtrain.expressions.coercion import NUMBER_PATTERN, truncate_value
from packtrain.expressions.nanoseconds import get_nanosecond, with_nanosecond
from packtrain.expressions.types import DataType, Family, Kind

_TEMPORAL_PATTERN = r"""(?xia)
    (?: (?P<year>\d{4})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)
      | (?P<us_month>\d\d?)/(?P<us_day>\d\d?)/(?P<us_year>\d{4}) )?
    (?: (?:^|[ ]+|T) (?P<hour>\d\d?):(?P<minute>\d\d?)
        (?: :(?P<second>\d\d?) (?:[.:](?P<fraction>\d{1,9}))? )?
        (?: [ ]*(?P<meridiem>[AP]M) )?
        (?: [ ]*(?P<sign>[+-])[ ]?(?P<hours>\d\d?):(?P<minutes>[0-5]\d) | (?P<utc>Z) )? )?
"""


def parse_number(text: str) -> Decimal:
    """Parse `text` as a decimal number, or raise `ExpressionError`."""
    text = text.strip(" ")
    if not NUMBER_PATTERN.fullmatch(text):
        raise ExpressionError(f"'{truncate_value(text)}' is not a number")
    return Decimal(text)


def parse_boolean(text: str) -> bool:
    """Parse `text` as `true`, `false` or a number, which is true unless it is zero."""
    word = text.strip(" ").lower()
    if word not in ("true", "false") and not NUMBER_PATTERN.fullmatch(word):
        raise ExpressionError(f"'{truncate_value(text)}' is not True, False or a number")
    return word == "true" or (word != "false" and Decimal(word) != 0)


def parse_temporal(text: str) -> datetime | time:
    """Parse `text` as a timestamp or, if it has no date, as a time."""
    match = re.fullmatch(_TEMPORAL_PATTERN, text.strip(" "))
    try:
        if not match or not match[0]:
            raise ValueError("write it as yyyy-mm-dd hh:mm:ss")
        time_of_day = _parse_time(match)
        date_parts = [match[part] or match[f"us_{part}"] for part in ("year", "month", "day")]
        result: datetime | time = time_of_day
        if date_parts[0]:
            result = datetime.combine(date(*map(int, date_parts)), time_of_day)
        if excess_digits := (match["fraction"] or "")[6:]:
            result = with_nanosecond(result, int(excess_digits.ljust(3, "0")))
        return result
    except ValueError as error:
        raise ExpressionError(f"'{truncate_value(text)}' is not a date or time: {error}") from None


def _parse_time(match: re.Match[str]) -> time:
    hour, minute, second = (int(match[part] or 0) for part in ("hour", "minute", "second"))
    if match["meridiem"]:
        if hour > 12:
            raise ValueError("AM and PM go with hours up to 12")
        hour = hour % 12 + 12 * (match["meridiem"].upper() == "PM")
    zone = UTC if match["utc"] else None
    if match["sign"]:
        offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"]))
        if offset > timedelta(hours=14):
            raise ValueError("an offset is at most 14 hours")
        zone = timezone(-offset if match["sign"] == "-" else offset)
    microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
    return time(hour, minute, second, microsecond, zone)


def format_value(value: Any, data_type: DataType) -> str:
    """Return `value`, of `data_type`, as the text that a cast to DT_WSTR gives."""
    if data_type.is_float:
        return format(value + 0.0, ".7G" if data_type.kind is Kind.R4 else ".15G")
    if data_type.is_exact:
        return format(value, "f")
    match data_type.family:
        case Family.DATE | Family.TIME:
            return _format_temporal(value, data_type)
        case Family.GUID:
            return f"{{{value}}}".upper()
        case Family.BYTES:
            return str(value.hex().upper())
    return str(value)


def _format_temporal(value: Any, data_type: DataType) -> str:
    if data_type.kind is Kind.DBDATE:
        return str(value)
    if data_type.kind is Kind.DATE:
        text = f"{value.month}/{value.day}/{value.year}"
        if value.time() != time():
            meridiem = "AM" if value.hour < 12 else "PM"
            text += f" {value.hour % 12 or 12}:{value:%M:%S} {meridiem}"
        return text
    text = str(value.replace(microsecond=0, tzinfo=None))
    fraction = f"{value.microsecond:06}{get_nanosecond(value):03}"
    if data_type.kind is Kind.FILETIME:
        return f"{text}:{fraction[:3]}"
    digit_count = data_type.scale
    if digit_count is None or data_type.kind is Kind.DBTIMESTAMP:
        digit_count = 9 if int(fraction) else 0
    if digit_count:
        text += f".{fraction[:digit_count]}"
    if data_type.kind is Kind.DBTIMESTAMPOFFSET:
        offset = f"{value:%z}" or "+0000"
        text += f" {offset[:3]}:{offset[3:5]}"
    return text
