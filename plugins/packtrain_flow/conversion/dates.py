"""Parsing dates and times in ISO, numeric, English and `date_format` notations."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType, Kind, parse_iso_time
from packtrain_flow.conversion.array_builders import get_data_bytes, join_text, match_full
from packtrain_flow.conversion.parsers import ParseError, Parser

DAY_FIRST = "%d/%m/%Y"
MONTH_FIRST = "%m/%d/%Y"

_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_ISO_DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])"
    "|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_ISO_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,6})?)?"
_ISO_OFFSET = "(Z|[+-](0[0-9]|1[0-4]):?[0-5][0-9])"
_TIME_PATTERN = re.compile(
    r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"\s*(?:(?P<meridiem>[ap])\.?m\.?)?\s*(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?$",
    re.IGNORECASE,
)
_ISO_HOURS = {
    hour_text: f"{hour:02}"
    for hour in range(24)
    for hour_text in (f"{hour:02}", f"{hour % 12 or 12:02}{'AM' if hour < 12 else 'PM'}")
}
"""Maps both `13` and `01PM` to `13`."""
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_ORDINAL_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_DATE_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?P<year>\d{4})[-/.](?P<month>\d{1,2}|[a-z]{3,})[-/.](?P<day>\d{1,2})",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<first>\d{1,2})[-/.](?P<second>\d{1,2})[-/.](?P<year>\d{4}|\d\d)",
        rf"{_WEEKDAY}{_ORDINAL_DAY}[-/. ]*(?P<month>[a-z]{{3,}})[-/., ]*(?P<year>\d{{4}}|\d\d)",
        rf"{_WEEKDAY}(?P<month>[a-z]{{3,}})[-/. ]+{_ORDINAL_DAY}[-/, ]+(?P<year>\d{{4}}|\d\d)",
    )
)
_COMPACT_DATE_ANY_CENTURY = re.compile(r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)")
_DIGITS_BY_CODE = frozendict(Y=4, j=3, d=2, m=2, y=2, H=2, I=2, M=2, S=2)
_ADJACENT_CODES = re.compile(f"(?:%[{''.join(_DIGITS_BY_CODE)}]){{2,}}")
_NUMERIC_FORMAT = re.compile(r"(%d[-/.]%m|%m[-/.]%d)[-/.]%Y(?: %H:%M(?::%S)?)?")
_ISO_FORMAT = re.compile(r"%Y[-/.]?%m[-/.]?%d(?:[ T]%H:%M(?::%S)?)?")


class TimeParser(Parser):
    """Parses a time of day in 12-hour or 24-hour notation, with no time zone."""

    canonical_pattern = _ISO_TIME

    def can_cast(self, text: pa.Array) -> bool:
        return False

    def cast(self, text: pa.Array) -> pa.Array:
        return join_text("1970-01-01 ", text).cast(pa.timestamp("us")).cast(self.result_type)

    def normalize(self, text: pa.Array) -> pa.Array:
        return _normalize_hours(pc.utf8_trim_whitespace(text))

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        time_match = _TIME_PATTERN.match(raw_value)
        if not time_match or time_match["zone"]:
            raise ValueError
        return _parse_time(time_match, self.target)


class DateParser(Parser):
    """Parses dates and timestamps.

    A numeric `date_format` such as `%d/%m/%Y` only sets the order of day and month, so that the
    vectorized stages still apply. Any other format that is not ISO is parsed by `strptime`.
    """

    def __init__(self, target: DataType, date_format: str | None) -> None:
        super().__init__(target)
        date_format = date_format or ""
        self._is_day_first: bool | None = None
        self._strptime_format = ""
        if _NUMERIC_FORMAT.fullmatch(date_format):
            self._is_day_first = date_format.startswith("%d")
        elif not _ISO_FORMAT.fullmatch(date_format):
            self._strptime_format = date_format
        self._date_patterns = _DATE_PATTERNS
        if date_format.startswith("%Y%m%d"):
            self._date_patterns += (_COMPACT_DATE_ANY_CENTURY,)
        if target.kind is Kind.DBDATE:
            self.canonical_pattern = _ISO_DATE
        elif target.kind is Kind.DBTIMESTAMPOFFSET:
            self.canonical_pattern = f"{_ISO_DATE}[T ]{_ISO_TIME}{_ISO_OFFSET}"
        else:
            self.canonical_pattern = f"{_ISO_DATE}([T ]{_ISO_TIME})?"

    @property
    def accepts_canonical(self) -> bool:
        return not re.search("%Y.*%d.*%m", self._strptime_format)

    def can_cast(self, text: pa.Array) -> bool:
        # Arrow accepts the year 0, which Python and databases reject.
        return not pc.starts_with(text, "0000").true_count

    def normalize(self, text: pa.Array) -> pa.Array:
        text = pc.utf8_trim_whitespace(text)
        if self._strptime_format:
            return pa.nulls(len(text), pa.string())
        text = _normalize_hours(_normalize_numeric_dates(text, self._is_day_first))
        if self.target.kind is Kind.DBDATE:
            if b":" in get_data_bytes(text):
                text = pc.replace_substring_regex(text, r"[T ]00:00(:00(\.0*)?)?$", "")
            return text
        if self.target.kind is not Kind.DBTIMESTAMPOFFSET:
            text = pc.ascii_rtrim(text, "Z")
        if b"." in get_data_bytes(text):
            text = pc.replace_substring_regex(text, r"(\.[0-9]{6})0+$", r"\1")
        return text

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        timestamp = self._parse_timestamp(raw_value)
        if self.target.kind is Kind.DBTIMESTAMPOFFSET:
            if timestamp.tzinfo is None:
                raise ParseError("has no offset from UTC; declare the column as datetime")
            return timestamp.astimezone(UTC)
        if timestamp.utcoffset():
            raise ParseError(
                "has an offset from UTC; declare the column as DT_DBTIMESTAMPOFFSET(6)"
            )
        if self.target.kind is not Kind.DBDATE:
            return timestamp.replace(tzinfo=None)
        if timestamp.time() != time():
            raise ParseError("has a time of day; declare the column as datetime")
        return timestamp.date()

    def _parse_timestamp(self, raw_value: str) -> datetime:
        date_format = self._strptime_format
        if date_format:
            with suppress(ValueError):
                return _parse_with_format(raw_value, date_format)
            if time_match := _TIME_PATTERN.search(raw_value):
                with suppress(ValueError):
                    day = _parse_with_format(raw_value[: time_match.start()].rstrip(), date_format)
                    return datetime.combine(day, _parse_time(time_match, self.target))
            if not (self.accepts_canonical and re.match(r"\d{4}-\d\d-\d\d", raw_value)):
                raise ParseError(f"does not match the 'date_format' {date_format}")
        if time_match := _TIME_PATTERN.search(raw_value):
            date_text = re.sub(r"(,?\s+|T)$", "", raw_value[: time_match.start()])
            return datetime.combine(
                self._parse_date(date_text), _parse_time(time_match, self.target)
            )
        return datetime.combine(self._parse_date(raw_value), time())

    def _parse_date(self, date_text: str) -> date:
        parts = self._match_date(" ".join(date_text.lower().split()))
        if len(parts["year"]) == 2:
            raise ParseError("has a two-digit year; set 'date_format', with %y for the year")
        year = int(parts["year"])
        if "month" in parts:
            return date(year, _parse_month(parts["month"]), int(parts["day"]))
        first = int(parts["first"])
        second = int(parts["second"])
        is_day_first = self._is_day_first
        if is_day_first is None:
            if first != second and max(first, second) <= 12:
                hint = f"set 'date_format' to '{DAY_FIRST}' or '{MONTH_FIRST}'"
                raise ParseError(f"may have the day or the month first; {hint}")
            is_day_first = first > 12
        if is_day_first:
            return date(year, second, first)
        return date(year, first, second)

    def _match_date(self, date_text: str) -> dict[str, str]:
        for pattern in self._date_patterns:
            if match := pattern.fullmatch(date_text):
                return match.groupdict()
        raise ParseError(f"is not a valid {self.target}; if it is one, set 'date_format'")


def _normalize_numeric_dates(text: pa.Array, is_day_first: bool | None) -> pa.Array:
    """Rewrite the all-digit dates in `text` as ISO dates. Other values are unchanged."""
    year_group = "(?P<year>[0-9]{4})"
    month_group = "(?P<month>[0-9]{1,2})"
    day_group = "(?P<day>[0-9]{1,2})"
    if is_day_first is None:
        if not match_full(text, "[0-9]{4}[/.0-9].*").true_count:
            return text
        text = pc.replace_substring_regex(text, r"^((?:19|20)\d\d)(\d\d)(\d\d)$", r"\1-\2-\3")
        pattern = f"{year_group}[/.]{month_group}[/.]{day_group}"
    elif is_day_first:
        pattern = f"{day_group}[-/.]{month_group}[-/.]{year_group}"
    else:
        pattern = f"{month_group}[-/.]{day_group}[-/.]{year_group}"
    parts = pc.extract_regex(text, f"^{pattern}(?P<suffix>| .*)$")
    year = pc.struct_field(parts, "year")
    month = pc.ascii_lpad(pc.struct_field(parts, "month"), 2, "0")
    day = pc.ascii_lpad(pc.struct_field(parts, "day"), 2, "0")
    iso_text = join_text(year, "-", month, "-", day, pc.struct_field(parts, "suffix"))
    return pc.coalesce(iso_text, text)


def _normalize_hours(text: pa.Array) -> pa.Array:
    """Rewrite the hours in `text` as two digits in 24-hour notation. Other values are unchanged."""
    if not pc.match_substring_regex(text, "(^| )[0-9]:|[Mm]$").true_count:
        return text
    pattern = (
        "^(?P<date>[0-9-]+ |)(?P<hour>[0-9]{1,2})(?P<minutes>:[0-9:.]+) ?(?P<meridiem>[AaPp][Mm]|)$"
    )
    date_part, hour, minutes, meridiem = pc.extract_regex(text, pattern).flatten()
    hour_text = pc.ascii_upper(join_text(pc.ascii_lpad(hour, 2, "0"), meridiem))
    indices = pc.index_in(hour_text, pa.array(_ISO_HOURS, pa.string()))
    iso_hour = pa.array(_ISO_HOURS.values(), pa.string()).take(indices)
    return pc.coalesce(join_text(date_part, iso_hour, minutes), text)


def _parse_with_format(raw_value: str, date_format: str) -> datetime:
    """Call `strptime`, but require leading zeros in adjacent numbers, where it would guess."""
    digit_runs = []
    for codes in _ADJACENT_CODES.findall(date_format):
        digit_count = sum(map(_DIGITS_BY_CODE.__getitem__, codes[1::2]))
        digit_runs.append(rf"\d{{{digit_count}}}")
    if not re.search(".*".join(digit_runs), raw_value):
        raise ValueError
    return datetime.strptime(raw_value, date_format)


def _parse_month(month_text: str) -> int:
    if month_text.isdigit():
        return int(month_text)
    for month, name in enumerate(_MONTH_NAMES, 1):
        if name.startswith(month_text):
            return month
    raise ValueError


def _parse_time(time_match: re.Match[str], target: DataType) -> time:
    fraction = (time_match["fraction"] or "").rstrip("0")
    if len(fraction) > 7:
        raise ParseError("has more than 7 decimals; set 'lenient: true' to drop the rest")
    if len(fraction) > 6:
        if target.kind in (Kind.DBTIME, Kind.DBTIME2):
            kind = Kind.DBTIME2
        elif target.kind is Kind.DBTIMESTAMPOFFSET:
            kind = Kind.DBTIMESTAMPOFFSET
        else:
            kind = Kind.DBTIMESTAMP2
        raise ParseError(f"is finer than a microsecond; declare {kind}(7)")
    hour = int(time_match["hour"])
    if meridiem := time_match["meridiem"]:
        if hour > 12:
            raise ValueError
        hour %= 12
        if meridiem.lower() == "p":
            hour += 12
    zone = time_match["zone"] or ""
    if zone.isalpha():
        zone = "Z"
    seconds = f"{time_match['second'] or '00'}.{fraction[:6]:0<6}"
    return parse_iso_time(f"{hour:02}:{time_match['minute']}:{seconds}{zone}")
