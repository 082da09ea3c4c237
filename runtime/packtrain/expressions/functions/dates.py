"""Functions on dates. Weeks start on Sunday, and week 1 contains 1 January."""

from calendar import monthrange
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from packtrain.errors import ExpressionError, format_unknown_name
from packtrain.expressions.arrow.compute import Compute, Kernel, Values, build_kernel
from packtrain.expressions.casts import cast_to_timestamp
from packtrain.expressions.coercion import create_narrower
from packtrain.expressions.evaluator import evaluate_constant
from packtrain.expressions.functions.logic import make_comparable
from packtrain.expressions.nanoseconds import get_nanosecond, with_nanosecond
from packtrain.expressions.typed_tree import Call, Rule, TypedNode, require_family, require_integer
from packtrain.expressions.types import DATETIME, I4, I8, Family

_FIRST_SUNDAY = datetime(1, 1, 7)
_DAY = timedelta(days=1)
_MICROSECOND = timedelta(microseconds=1)
_UNIX_EPOCH = datetime(1970, 1, 1)


class _DatePart(NamedTuple):
    """A unit of DATEPART, DATEADD and DATEDIFF. `names` are separated by spaces."""

    names: str
    step: int | timedelta  # in months where it is a number
    extract: Callable[[datetime], int]
    extract_sql: str
    extract_kernel: Kernel | None = None

    def count_boundaries(self, timestamp: datetime) -> int:
        """Return the number of this unit's boundaries from a fixed origin to `timestamp`."""
        if isinstance(self.step, int):
            return (timestamp.year * 12 + timestamp.month - 1) // self.step
        return (timestamp.replace(tzinfo=None) - _FIRST_SUNDAY) // self.step

    def build_count_sql(self, timestamp: str) -> str:
        if isinstance(self.step, int):
            return f"(year({timestamp}) * 12 + month({timestamp}) - 1) // {self.step}"
        origin_sql = "epoch_us(TIMESTAMP '0001-01-07' - INTERVAL 7 DAY)"
        microseconds = self.step // _MICROSECOND
        return f"(epoch_us({timestamp}) - {origin_sql}) // {microseconds}"

    def compute_counts(self, compute: Compute, timestamps: Values) -> Values:
        if isinstance(self.step, int):
            months = compute("multiply", compute("year", timestamps), 12)
            months = compute("add", months, compute("subtract", compute("month", timestamps), 1))
            return compute("divide", months, self.step)
        origin = _to_unix_microseconds(_FIRST_SUNDAY) - 7 * _DAY // _MICROSECOND
        microseconds = compute("subtract", compute.cast(timestamps, I8), origin)
        return compute("divide", microseconds, self.step // _MICROSECOND)

    def add(self, count: int, timestamp: datetime) -> datetime:
        try:
            if isinstance(self.step, timedelta):
                return timestamp + count * self.step
            month_count = timestamp.year * 12 + timestamp.month - 1 + count * self.step
            year, month_index = divmod(month_count, 12)
            last_day = monthrange(year, month_index + 1)[1]
            return timestamp.replace(year, month_index + 1, min(timestamp.day, last_day))
        except OverflowError, ValueError:
            raise ExpressionError("DATEADD leaves the years 1 to 9999") from None

    def build_add_sql(self, count: str, timestamp: str) -> str:
        if isinstance(self.step, int):
            return f"to_months(CAST({count} AS INTEGER) * {self.step}) + {timestamp}"
        microseconds = self.step // _MICROSECOND
        return f"to_microseconds(CAST({count} AS BIGINT) * {microseconds}) + {timestamp}"

    def build_add_kernel(self) -> Kernel | None:
        if isinstance(self.step, int):
            return None
        step_size = self.step // _MICROSECOND

        def add_values(compute: Compute, counts: Values, timestamps: Values) -> Values:
            offsets = compute("multiply_checked", compute.cast(counts, I8), step_size)
            sums = compute("add_checked", compute.cast(timestamps, I8), offsets)
            compute.require(compute("greater_equal", sums, _to_unix_microseconds(datetime.min)))
            compute.require(compute("less_equal", sums, _to_unix_microseconds(datetime.max)))
            return sums

        return add_values


def _to_unix_microseconds(timestamp: datetime) -> int:
    return (timestamp - _UNIX_EPOCH) // _MICROSECOND


def _get_week_number(timestamp: datetime) -> int:
    return timestamp.toordinal() // 7 - timestamp.replace(month=1, day=1).toordinal() // 7 + 1


_WEEK_SQL = "(dayofyear({0}) + dayofweek(date_trunc('year', {0})) + 6) // 7"
_DATE_PARTS = {
    name: part
    for part in (
        _DatePart("year yy yyyy", 12, lambda value: value.year, "year({0})", build_kernel("year")),
        _DatePart(
            "quarter qq q",
            3,
            lambda value: (value.month + 2) // 3,
            "quarter({0})",
            build_kernel("quarter"),
        ),
        _DatePart("month mm m", 1, lambda value: value.month, "month({0})", build_kernel("month")),
        _DatePart(
            "dayofyear dy y",
            _DAY,
            lambda value: value.timetuple().tm_yday,
            "dayofyear({0})",
            build_kernel("day_of_year"),
        ),
        _DatePart("day dd d", _DAY, lambda value: value.day, "day({0})", build_kernel("day")),
        _DatePart("week wk ww", 7 * _DAY, _get_week_number, _WEEK_SQL),
        _DatePart(
            "weekday dw w",
            _DAY,
            lambda value: value.isoweekday() % 7 + 1,
            "dayofweek({0}) + 1",
            build_kernel("day_of_week", count_from_zero=False, week_start=7),
        ),
        _DatePart(
            "hour hh",
            timedelta(hours=1),
            lambda value: value.hour,
            "hour({0})",
            build_kernel("hour"),
        ),
        _DatePart(
            "minute mi n",
            timedelta(minutes=1),
            lambda value: value.minute,
            "minute({0})",
            build_kernel("minute"),
        ),
        _DatePart(
            "second ss s",
            timedelta(seconds=1),
            lambda value: value.second,
            "second({0})",
            build_kernel("second"),
        ),
        _DatePart(
            "millisecond ms",
            timedelta(milliseconds=1),
            lambda value: value.microsecond // 1000,
            "millisecond({0}) % 1000",
            build_kernel("millisecond"),
        ),
    )
    for name in part.names.split()
}


def _resolve_date_part(name: TypedNode) -> _DatePart:
    require_family(Family.TEXT, name)
    text = evaluate_constant(name, "the date part")
    if text.lower() not in _DATE_PARTS:
        raise ExpressionError(format_unknown_name("date part", text, _DATE_PARTS))
    return _DATE_PARTS[text.lower()]


def _require_timestamp(date: TypedNode) -> TypedNode:
    require_family(Family.DATE, date)
    return cast_to_timestamp(date)


def _build_datepart(part: _DatePart, date: TypedNode) -> TypedNode:
    arguments = (_require_timestamp(date),)
    return Call(I4, arguments, part.extract, part.extract_sql, kernel=part.extract_kernel)


def _build_dateadd(name: TypedNode, count: TypedNode, date: TypedNode) -> TypedNode:
    require_integer(count)
    part = _resolve_date_part(name)
    sql = part.build_add_sql("{0}", "{1}")
    unless = f"year({sql}) NOT BETWEEN 1 AND 9999"
    arguments = (count, _require_timestamp(date))
    kernel = part.build_add_kernel()
    if not date.type.has_nanoseconds:
        return Call(DATETIME, arguments, part.add, sql, fallback_condition=unless, kernel=kernel)

    def add_precisely(step_count: int, timestamp: datetime) -> Any:
        return with_nanosecond(part.add(step_count, timestamp), get_nanosecond(timestamp))

    result_type = DATETIME._replace(scale=date.type.scale)
    return Call(
        result_type, arguments, add_precisely, sql, fallback_condition=unless, kernel=kernel
    )


def _build_datediff(name: TypedNode, start: TypedNode, end: TypedNode) -> TypedNode:
    part = _resolve_date_part(name)
    narrow = create_narrower(I4)

    def apply(first: datetime, last: datetime) -> int:
        first, last = make_comparable(first, last)
        if first.tzinfo:
            last = last.astimezone(first.tzinfo)
        return int(narrow(part.count_boundaries(last) - part.count_boundaries(first)))

    def subtract_counts(compute: Compute, first: Values, last: Values) -> Values:
        last_counts = part.compute_counts(compute, last)
        return compute("subtract", last_counts, part.compute_counts(compute, first))

    sql = f"-({part.build_count_sql('{0}')}) + {part.build_count_sql('{1}')}"
    arguments = (_require_timestamp(start), _require_timestamp(end))
    return Call(I4, arguments, apply, sql, kernel=subtract_counts)


RULES: dict[str, Rule] = {
    "DATEADD": _build_dateadd,
    "DATEDIFF": _build_datediff,
    "DATEPART": lambda name, date: _build_datepart(_resolve_date_part(name), date),
    "DAY": partial(_build_datepart, _DATE_PARTS["day"]),
    "MONTH": partial(_build_datepart, _DATE_PARTS["month"]),
    "YEAR": partial(_build_datepart, _DATE_PARTS["year"]),
    "GETDATE": lambda: Call(DATETIME, (), datetime.now),
    "GETUTCDATE": lambda: Call(DATETIME, (), lambda: datetime.now(UTC).replace(tzinfo=None)),
}
