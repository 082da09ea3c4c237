"""Translation of the date and time functions, for US English and weeks that start on Sunday."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial

from sqlglot import exp

from packtrain_ssis.tsql.dialects.scalar_functions import UNIT_DURATIONS
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.translator.scope import Scope, Term
from packtrain_ssis.tsql.types import sql_types
from packtrain_ssis.tsql.types.date_formats import translate_dotnet_format
from packtrain_ssis.tsql.types.sql_types import SqlType

CLOCK_FUNCTIONS = frozendict(
    getdate=sql_types.DATETIME,
    getutcdate=sql_types.DATETIME,
    sysdatetime=sql_types.DATETIME2,
    sysutcdatetime=sql_types.DATETIME2,
)
"""The result type of each function that returns the current time."""

_DATE_PART_ABBREVIATIONS = frozendict(
    year="yy yyyy",
    quarter="qq q",
    month="mm m",
    dayofyear="dy y",
    day="dd d",
    week="wk ww",
    iso_week="isowk isoww",
    weekday="dw w",
    hour="hh",
    minute="mi n",
    second="ss s",
    millisecond="ms",
)
_DATE_PARTS = frozendict(
    (name, date_part)
    for date_part, abbreviations in _DATE_PART_ABBREVIATIONS.items()
    for name in (date_part, *abbreviations.split())
)
_MONTHS_PER_UNIT = frozendict(year=12, quarter=3, month=1)
_DATENAME_TEMPLATES = frozendict(month="FMMonth", weekday="FMDay")


def get_clock_sql(function_name: str, scope: Scope) -> str:
    """Return the native expression of the dialect of `scope` for the clock `function_name`."""
    if "utc" in function_name:
        return scope.dialect.utc_now_sql
    return scope.dialect.local_now_sql


def translate_clock_function(scope: Scope, *, function_name: str) -> Term:
    """Translate a call of the clock `function_name` in `scope`. It has one value for all rows."""
    now = Term(get_clock_sql(function_name, scope), sql_types.DATETIME2)
    now = scope.convert_term(now, CLOCK_FUNCTIONS[function_name])
    return Term(scope.dialect.evaluate_once(now.sql), now.type)


def _parse_date_part(node: exp.Expr) -> str:
    if node.name.lower() not in _DATE_PARTS:
        raise UnsupportedError(f"the date part '{node.name}'")
    return _DATE_PARTS[node.name.lower()]


def _parse_interval_unit(node: exp.Expr) -> str:
    """Return the unit that the date part `node` means in DATEADD and DATEDIFF."""
    date_part = _parse_date_part(node)
    if date_part == "iso_week":
        raise UnsupportedError("an interval in ISO weeks")
    if date_part in ("dayofyear", "weekday"):
        return "day"
    return date_part


def _add_interval(scope: Scope, unit: str, count: Term, timestamp: Term) -> Term:
    # DATEADD takes an INT, but the count of milliseconds needs a BIGINT.
    count = scope.convert_term(scope.convert_term(count, sql_types.INT), sql_types.BIGINT)
    if unit in _MONTHS_PER_UNIT:
        function_name = "add_months"
        factor = _MONTHS_PER_UNIT[unit]
    else:
        function_name = "add_milliseconds"
        factor = UNIT_DURATIONS[unit] // timedelta(milliseconds=1)
    amount = scope.apply_arithmetic("*", count, scope.make_constant(factor))
    result = scope.call_function(function_name, timestamp, amount)
    if timestamp.type.name in ("datetime", "datetime2") and unit != "millisecond":
        return Term(
            result.sql, timestamp.type
        )  # the fraction is unchanged, so it needs no rounding
    return scope.convert_term(result, timestamp.type)


def _translate_dateadd(scope: Scope, date_part: exp.Expr, count: exp.Expr, value: exp.Expr) -> Term:
    unit = _parse_interval_unit(date_part)
    count_term = scope.translate_expression(count)
    timestamp = scope.translate_expression(value)
    if timestamp.type.family not in ("timestamp", "time"):
        timestamp = scope.convert_term(timestamp, sql_types.DATETIME)
    return _add_interval(scope, unit, count_term, timestamp)


def _translate_datediff(
    scope: Scope, date_part: exp.Expr, start: exp.Expr, end: exp.Expr, *, result_type: SqlType
) -> Term:
    function_name = f"count_{_parse_interval_unit(date_part)}"
    start_count = scope.call_function(function_name, scope.translate_expression(start))
    end_count = scope.call_function(function_name, scope.translate_expression(end))
    return scope.convert_term(scope.apply_arithmetic("-", end_count, start_count), result_type)


def _extract_date_part(scope: Scope, value: exp.Expr, *, date_part: str) -> Term:
    return scope.call_function(f"part_{date_part}", scope.translate_expression(value))


def _translate_datepart(scope: Scope, date_part: exp.Expr, value: exp.Expr) -> Term:
    return _extract_date_part(scope, value, date_part=_parse_date_part(date_part))


def _translate_datename(scope: Scope, date_part: exp.Expr, value: exp.Expr) -> Term:
    template = _DATENAME_TEMPLATES.get(_parse_date_part(date_part))
    if template is None:
        return scope.convert_term(_translate_datepart(scope, date_part, value), sql_types.TEXT)
    timestamp = scope.translate_expression(value)
    return scope.call_function("format_datetime", timestamp, scope.make_constant(template))


def _translate_eomonth(scope: Scope, value: exp.Expr, month_offset: exp.Expr | None = None) -> Term:
    """Translate EOMONTH as 1999-12-31 plus some months, which always gives a month's last day."""
    month_count = scope.call_function("count_month", scope.translate_expression(value))
    if month_offset:
        offset = scope.translate_as(month_offset, sql_types.INT)
        month_count = scope.apply_arithmetic("+", month_count, offset)
    month_count = scope.apply_arithmetic("-", month_count, scope.make_constant(1999 * 12 + 11))
    base_date = scope.convert_term(scope.make_constant("19991231"), sql_types.DATE)
    return _add_interval(scope, "month", month_count, base_date)


def _translate_isdate(scope: Scope, value: exp.Expr) -> Term:
    text = scope.translate_as(value, sql_types.TEXT)
    timestamp = scope.convert_term(text, sql_types.DATETIME, null_on_error=True)
    length = scope.call_function("len", text)
    is_valid = f"{length.sql} > 0 AND {timestamp.sql} IS NOT NULL"
    return Term(f"CASE WHEN {is_valid} THEN 1 ELSE 0 END", sql_types.INT)


def _translate_format(scope: Scope, value: exp.Expr, pattern: exp.Expr) -> Term:
    timestamp = scope.translate_expression(value)
    can_be_date = timestamp.type.family == "timestamp" or timestamp.type.is_untyped
    if not (can_be_date and pattern.is_string):
        raise UnsupportedError("FORMAT, other than of a date by a constant pattern")
    template = scope.make_constant(translate_dotnet_format(pattern.name))
    return scope.call_function("format_datetime", timestamp, template)


DATE_FUNCTION_TRANSLATORS: frozendict[str, Callable[..., Term]] = frozendict(
    {
        **{name: partial(translate_clock_function, function_name=name) for name in CLOCK_FUNCTIONS},
        **{name: partial(_extract_date_part, date_part=name) for name in ("year", "month", "day")},
        "dateadd": _translate_dateadd,
        "datediff": partial(_translate_datediff, result_type=sql_types.INT),
        "datediff_big": partial(_translate_datediff, result_type=sql_types.BIGINT),
        "datepart": _translate_datepart,
        "datename": _translate_datename,
        "isdate": _translate_isdate,
        "eomonth": _translate_eomonth,
        "format": _translate_format,
    }
)
"""The translator of each function. It takes the scope, and then the call's argument nodes."""
