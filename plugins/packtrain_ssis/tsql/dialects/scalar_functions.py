"""The scalar functions that the target databases lack, or define differently from SQL Server.

Each has two implementations: one in Python, which SQLite calls, and one in PostgreSQL's SQL.
A NULL argument gives a NULL result.
"""

import calendar
import math
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import ROUND_DOWN
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

from packtrain_ssis.tsql.types.conversion import EPOCH, format_float, round_decimal
from packtrain_ssis.tsql.types.date_formats import TILDE_SUBSTITUTIONS, format_datetime
from packtrain_ssis.tsql.types.sql_types import (
    BIGINT,
    BIT,
    DATE,
    DATETIME2,
    DECIMAL,
    FLOAT,
    INT,
    TEXT,
    SqlType,
)

ICU_COLLATION = 'COLLATE "und-x-icu"'
"""The PostgreSQL clause for Unicode case mapping and order, independent of the database locale."""
UNIT_DURATIONS = frozendict(
    week=timedelta(weeks=1),
    day=timedelta(days=1),
    hour=timedelta(hours=1),
    minute=timedelta(minutes=1),
    second=timedelta(seconds=1),
    millisecond=timedelta(milliseconds=1),
)
_SIX_DIGITS = "ltrim(to_char({0}, '9.99999EEEE'))"
_ISNUMERIC_PATTERN = (
    r"(?=.)[-+]?[$£€¥]?[-+]?[0-9,]*\.?[0-9,]*|[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eEdD][-+]?[0-9][0-9]?"
)
_MONTH_NUMBER = "(extract(year FROM {0}) * 12 + extract(month FROM {0}) - 1)"


class ScalarFunction(NamedTuple):
    """The signature and the two implementations of a function."""

    parameter_types: tuple[SqlType, ...]
    result_type: SqlType
    python_function: Callable[..., Any]
    postgres_template: str
    """A `str.format` template, in which `{0}` is the first argument."""


def _get_substring(text: str, start: int, length: int) -> str:
    if length < 0:
        raise ValueError("negative substring length not allowed")
    return text[max(start - 1, 0) : max(start - 1 + length, 0)]


def _find_substring(substring: str, text: str, start: int) -> int:
    """Return the 1-based position of `substring` in `text`, ignoring case; 0 if it is absent."""
    match = re.compile(re.escape(substring), re.IGNORECASE).search(text, max(start - 1, 0))
    if match and substring:
        return match.start() + 1
    return 0


def _replace_text(text: str, old: str, new: str) -> str:
    if not old:
        return text
    return re.sub(re.escape(old), lambda _: new, text, flags=re.IGNORECASE)


def _repeat_text(text: str, count: int) -> str | None:
    if count < 0:
        return None
    return text * count


def _splice_text(text: str, start: int, length: int, new: str) -> str | None:
    if length < 0 or not 0 < start <= len(text):
        return None
    return text[: start - 1] + new + text[start - 1 + length :]


@lru_cache(maxsize=64)
def _compile_like_pattern(pattern: str) -> re.Pattern[str]:
    segments = [""]  # the regular expressions between the `%` wildcards
    for match in re.finditer(r"\[(\^?)([^\]]+)\]|.", pattern, re.DOTALL):
        negation, characters = match.groups()
        if characters is not None:
            characters = re.escape(characters).replace(r"\-", "-")
            segments[-1] += f"[{negation}{characters}]"
        elif match[0] == "%":
            segments.append("")
        elif match[0] == "_":
            segments[-1] += "."
        else:
            segments[-1] += re.escape(match[0])
    regex = segments[0]
    # Atomic groups prevent exponential backtracking. The earliest match of a segment is enough.
    regex += "".join(f"(?>.*?{segment})" for segment in segments[1:-1])
    if len(segments) > 1:
        regex += f".*{segments[-1]}"
    return re.compile(f"{regex} *", re.IGNORECASE | re.DOTALL)


def _add_months(timestamp: datetime, month_count: int) -> datetime:
    year, month_index = divmod(timestamp.year * 12 + timestamp.month - 1 + month_count, 12)
    month = month_index + 1
    last_day = calendar.monthrange(year, month)[1]
    return timestamp.replace(year, month, min(timestamp.day, last_day))


def _increment_depth(depth: int, max_depth: int) -> int:
    if depth >= max_depth:
        raise ValueError(f"the maximum recursion {max_depth} has been exhausted")
    return depth + 1


def _get_week_number(timestamp: datetime) -> int:
    """Return the week of the year. Week 1 contains January 1, and weeks start on Sunday."""
    first_weekday = timestamp.replace(month=1, day=1).isoweekday() % 7
    return (timestamp.timetuple().tm_yday + first_weekday + 6) // 7


def _define_date_part(function: Callable[[datetime], int], template: str) -> ScalarFunction:
    return ScalarFunction((DATETIME2,), INT, function, f"CAST({template} AS integer)")


def _define_unit_count(function: Callable[[datetime], int], template: str) -> ScalarFunction:
    return ScalarFunction((DATETIME2,), BIGINT, function, f"CAST(floor({template}) AS bigint)")


def _define_duration_count(duration: timedelta, start: datetime = EPOCH) -> ScalarFunction:
    """Return a function that counts the complete `duration`s from `start` to its argument."""
    seconds = f"CAST(extract(epoch FROM {{0}} - timestamp '{start}') AS numeric)"
    return _define_unit_count(
        lambda timestamp: (timestamp - start) // duration,
        f"{seconds} / {duration.total_seconds()}",
    )


def _build_to_char_template() -> str:
    template = "to_char({0}, {1})"
    for pattern, replacement in TILDE_SUBSTITUTIONS:
        template = f"regexp_replace({template}, '{pattern}', '{replacement}', 'g')"
    return template


SCALAR_FUNCTIONS: frozendict[str, ScalarFunction] = frozendict(
    {
        "len": ScalarFunction(
            (TEXT,), INT, lambda text: len(text.rstrip(" ")), "length(rtrim({0}))"
        ),
        "lower": ScalarFunction((TEXT,), TEXT, str.lower, f"lower({{0}} {ICU_COLLATION})"),
        # SQL Server leaves ß unchanged, where Unicode maps it to SS.
        "upper": ScalarFunction(
            (TEXT,),
            TEXT,
            lambda text: "ß".join(map(str.upper, text.split("ß"))),
            f"translate(upper(translate({{0}}, 'ß', chr(65535)) {ICU_COLLATION}), chr(65535), 'ß')",
        ),
        "ltrim": ScalarFunction((TEXT,), TEXT, lambda text: text.lstrip(" "), "ltrim({0})"),
        "rtrim": ScalarFunction((TEXT,), TEXT, lambda text: text.rstrip(" "), "rtrim({0})"),
        "trim": ScalarFunction((TEXT,), TEXT, lambda text: text.strip(" "), "btrim({0})"),
        "reverse": ScalarFunction((TEXT,), TEXT, lambda text: text[::-1], "reverse({0})"),
        "substring": ScalarFunction(
            (TEXT, INT, INT), TEXT, _get_substring, "substr({0}, {1}, {2})"
        ),
        "left": ScalarFunction(
            (TEXT, INT),
            TEXT,
            lambda text, length: _get_substring(text, 1, length),
            "substr({0}, 1, {1})",
        ),
        "right": ScalarFunction(
            (TEXT, INT),
            TEXT,
            lambda text, length: _get_substring(text[::-1], 1, length)[::-1],
            "reverse(substr(reverse({0}), 1, {1}))",
        ),
        "charindex": ScalarFunction(
            (TEXT, TEXT, INT),
            INT,
            _find_substring,
            "CASE WHEN {0} || {1} || {2} IS NOT NULL THEN coalesce(greatest({2}, 1) - 1 + "
            "nullif(strpos("
            f"lower(substr({{1}}, {{2}}) {ICU_COLLATION}), "
            f"lower(nullif({{0}}, '') {ICU_COLLATION})), 0), 0) END",
        ),
        # In PostgreSQL, `***=` makes a pattern literal, and `a^` matches nothing.
        "replace": ScalarFunction(
            (TEXT, TEXT, TEXT),
            TEXT,
            _replace_text,
            f"regexp_replace({{0}} {ICU_COLLATION}, "
            "CASE {1} WHEN '' THEN 'a^' ELSE '***=' || {1} END, "
            r"replace({2}, '\', '\\'), 'gi')",
        ),
        "replicate": ScalarFunction(
            (TEXT, INT),
            TEXT,
            _repeat_text,
            "CASE WHEN {1} >= 0 THEN repeat({0}, {1}) END",
        ),
        "stuff": ScalarFunction(
            (TEXT, INT, INT, TEXT),
            TEXT,
            _splice_text,
            "CASE WHEN {2} >= 0 AND {1} BETWEEN 1 AND length({0}) "
            "THEN overlay({0} PLACING {3} FROM {1} FOR {2}) END",
        ),
        "like": ScalarFunction(
            (TEXT, TEXT),
            BIT,
            lambda text, pattern: bool(_compile_like_pattern(pattern).fullmatch(text)),
            f"CAST(lower({{0}} {ICU_COLLATION}) SIMILAR TO "
            f"regexp_replace(regexp_replace(lower({{1}} {ICU_COLLATION}), "
            r"'([|*+?{{}}()\\])', '\\\1', 'g'), '(\[[^]]*)\[', '\1\\[', 'g') || ' *' AS integer)",
        ),
        "format_float": ScalarFunction(
            (FLOAT,),
            TEXT,
            format_float,
            f"CASE WHEN {{0}} = 0 OR abs(CAST({_SIX_DIGITS} AS numeric)) BETWEEN 1e-4 AND 999999 "
            f"THEN CAST(trim_scale(CAST({_SIX_DIGITS} AS numeric)) AS text) ELSE regexp_replace("
            rf"regexp_replace({_SIX_DIGITS}, '\.?0*e', 'e'), '(e.)(..)$', '\10\2') END",
        ),
        "isnumeric": ScalarFunction(
            (TEXT,),
            INT,
            lambda text: int(bool(re.fullmatch(_ISNUMERIC_PATTERN, text.strip(" ")))),
            f"CAST(btrim({{0}}) ~ '^({_ISNUMERIC_PATTERN})$' AS integer)",
        ),
        "increment_depth": ScalarFunction(
            (INT, INT),
            INT,
            _increment_depth,
            "CASE WHEN {0} < {1} THEN {0} + 1 "
            "ELSE CAST('the maximum recursion ' || {0} || ' has been exhausted' AS integer) END",
        ),
        "round": ScalarFunction((DECIMAL, INT), DECIMAL, round_decimal, "round({0}, {1})"),
        "truncate": ScalarFunction(
            (DECIMAL, INT), DECIMAL, partial(round_decimal, rounding=ROUND_DOWN), "trunc({0}, {1})"
        ),
        "floor": ScalarFunction((DECIMAL,), DECIMAL, math.floor, "floor({0})"),
        "ceiling": ScalarFunction((DECIMAL,), DECIMAL, math.ceil, "ceil({0})"),
        "sqrt": ScalarFunction((FLOAT,), FLOAT, math.sqrt, "sqrt({0})"),
        "power": ScalarFunction((FLOAT, FLOAT), FLOAT, math.pow, "power({0}, {1})"),
        "format_datetime": ScalarFunction(
            (DATETIME2, TEXT), TEXT, format_datetime, _build_to_char_template()
        ),
        "datefromparts": ScalarFunction(
            (INT, INT, INT),
            DATE,
            lambda *parts: datetime(*parts).date(),
            "make_date({0}, {1}, {2})",
        ),
        "add_months": ScalarFunction(
            (DATETIME2, INT), DATETIME2, _add_months, "({0} + {1} * interval '1 month')"
        ),
        "add_milliseconds": ScalarFunction(
            (DATETIME2, BIGINT),
            DATETIME2,
            lambda timestamp, count: timestamp + timedelta(milliseconds=count),
            "({0} + CAST({1} || ' milliseconds' AS interval))",
        ),
        **{
            f"part_{unit}": _define_date_part(
                attrgetter(unit), f"floor(extract({unit} FROM {{0}}))"
            )
            for unit in ("year", "month", "day", "hour", "minute", "second")
        },
        "part_quarter": _define_date_part(
            lambda timestamp: (timestamp.month + 2) // 3, "extract(quarter FROM {0})"
        ),
        "part_dayofyear": _define_date_part(
            lambda timestamp: timestamp.timetuple().tm_yday, "extract(doy FROM {0})"
        ),
        "part_weekday": _define_date_part(
            lambda timestamp: timestamp.isoweekday() % 7 + 1, "extract(dow FROM {0}) + 1"
        ),
        "part_iso_week": _define_date_part(
            lambda timestamp: timestamp.isocalendar().week, "extract(week FROM {0})"
        ),
        "part_millisecond": _define_date_part(
            lambda timestamp: timestamp.microsecond // 1000, "to_char({0}, 'MS')"
        ),
        "part_week": _define_date_part(
            _get_week_number,
            "floor((extract(doy FROM {0}) + extract(dow FROM date_trunc('year', {0})) + 6) / 7)",
        ),
        # DATEDIFF counts the unit boundaries between two values, so it subtracts two of these
        # counts. A week starts on Sunday, the day before `EPOCH`.
        **{
            f"count_{unit}": _define_duration_count(duration)
            for unit, duration in UNIT_DURATIONS.items()
        },
        "count_week": _define_duration_count(UNIT_DURATIONS["week"], EPOCH - timedelta(days=1)),
        "count_month": _define_unit_count(
            lambda timestamp: timestamp.year * 12 + timestamp.month - 1, _MONTH_NUMBER
        ),
        "count_quarter": _define_unit_count(
            lambda timestamp: timestamp.year * 4 + (timestamp.month - 1) // 3,
            f"{_MONTH_NUMBER} / 3",
        ),
        "count_year": _define_unit_count(attrgetter("year"), "extract(year FROM {0})"),
    }
)
