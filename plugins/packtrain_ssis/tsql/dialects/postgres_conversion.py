"""SQL Server's type conversions as PostgreSQL expressions.

SQL has no expression that raises an error, so these force one with a cast that must fail.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from packtrain_ssis.tsql.dialects.base import SqlDialect, quote_string
from packtrain_ssis.tsql.types import date_formats, sql_types
from packtrain_ssis.tsql.types.conversion import (
    DATETIME_RANGES,
    GUID_PATTERN,
    NUMBER_PATTERNS,
    get_number_substitutions,
    rounds_to_integer,
)
from packtrain_ssis.tsql.types.date_formats import Substitution
from packtrain_ssis.tsql.types.sql_types import SqlType

_EPOCH_SQL = "timestamp '1900-01-01'"


@dataclass(frozen=True)
class PostgresConversion:
    """A conversion from `source` to `target`; the SQL counterpart of `convert_value`."""

    dialect: SqlDialect
    source: SqlType
    target: SqlType
    style: int | None
    """The style argument of CONVERT."""
    null_on_error: bool
    """True if an invalid value gives NULL instead of an error."""

    def format_sql(self, sql: str) -> str:
        """Return the expression that converts the expression `sql`."""
        target = self.target
        if sql_types.is_subtype(self.source, target):
            if not target.is_number:
                return sql
        elif target.family == "text":
            return self._resize_text(self._to_text(sql))
        elif target.is_number:
            sql = self._narrow_number(self._to_number(sql))
        elif target.family == "guid":
            if self.null_on_error:
                sql = f"substring(lower({sql}) FROM '^[{{]?({GUID_PATTERN})')"
        else:
            sql = self._narrow_timestamp(self._to_timestamp(sql), sql)
        return self.dialect.annotate_type(sql, target)

    def _to_text(self, sql: str) -> str:
        source = self.source
        if source.family in ("timestamp", "time"):
            template = quote_string(date_formats.get_style_template(source, self.style))
            return self.dialect.format_call("format_datetime", [self._to_timestamp(sql), template])
        if source.family == "float":
            return self.dialect.format_call("format_float", [sql])
        if source.family == "guid":
            return f"upper(CAST({sql} AS text))"
        if source.name == "money":
            sql = f"round({sql}, 2)"
        elif source.family == "exact":
            sql = self.dialect.annotate_type(sql, source)
        return f"CAST({sql} AS text)"

    def _resize_text(self, text: str) -> str:
        """Truncate or pad `text` to the target's length. A number or GUID is never truncated."""
        source = self.source
        size = self.target.size
        if not size:
            return text
        # The 3 characters are a sign, a leading zero and a decimal point.
        can_overflow = not source.digits or source.digits.precision + 3 > size
        if can_overflow and (source.is_number or source.family == "guid"):
            on_error = self._format_failure(
                f"CAST(CAST('too long: ' || {text} AS integer) AS text)"
            )
            text = f"CASE WHEN length({text}) > {size} THEN {on_error} ELSE {text} END"
        if self.target.name == "char":
            return f"rpad({text}, {size})"
        return f"left({text}, {size})"

    def _to_number(self, sql: str) -> str:
        """Return `sql` as a number, which has no fraction if the target is an integer type."""
        source = self.source
        target = self.target
        if source.family == "text":
            text = _format_substitutions(sql, get_number_substitutions(target))
            if self.null_on_error:
                return f"CAST(substring({text} FROM '{NUMBER_PATTERNS[target.family]}') AS numeric)"
            if target.family == "integer":
                return f"CAST({text} AS bigint)"
            return f"CAST({text} AS numeric)"
        if source.family == "timestamp":
            sql = f"(CAST(extract(epoch FROM {sql} - {_EPOCH_SQL}) AS numeric) / 86400)"
        if target.name == "bit" or target.family != "integer" or source.family == "integer":
            return sql
        if rounds_to_integer(source):
            return f"round({sql})"
        return f"trunc({sql})"

    def _narrow_number(self, number: str) -> str:
        """Add to `number` the range checks that the final cast does not make."""
        target = self.target
        if target.name == "bit":
            return f"{number} <> 0"
        if target.name == "tinyint" and not self.null_on_error:
            # A TINYINT is stored as a smallint, so scale an invalid value until that overflows.
            return f"{number} * CASE WHEN {number} BETWEEN 0 AND 255 THEN 1 ELSE 100000 END"
        digits = target.digits
        if not (self.null_on_error and digits):
            return number
        if target.family == "integer":
            valid_range = sql_types.INTEGER_RANGES[target.name]
            in_range = f"{number} BETWEEN {valid_range[0]} AND {valid_range[-1]}"
        else:
            magnitude = f"abs(round(CAST({number} AS numeric), {digits.scale}))"
            in_range = f"{magnitude} < 1e{digits.integral}"
        return f"CASE WHEN {in_range} THEN {number} END"

    def _to_timestamp(self, sql: str) -> str:
        if self.source.family == "time":
            return f"(date '1900-01-01' + {sql})"
        if self.source.is_number:
            return f"({_EPOCH_SQL} + {sql} * interval '24 hours')"
        if self.source.family == "text":
            sql = _format_substitutions(sql, date_formats.get_date_substitutions(self.style))
            if self.null_on_error:
                sql = f"substring({sql} FROM '{date_formats.CANONICAL_PATTERN}')"
        return f"CAST({sql} AS timestamp)"

    def _narrow_timestamp(self, timestamp: str, source_sql: str) -> str:
        """Give `timestamp` the target's range and resolution. An error quotes `source_sql`."""
        target = self.target
        if self.source.family == "text" and target.name in DATETIME_RANGES:
            earliest, latest = DATETIME_RANGES[target.name]
            in_range = f"{timestamp} BETWEEN '{earliest}' AND '{latest}'"
            on_error = self._format_failure(f"CAST('out of range: ' || {source_sql} AS timestamp)")
            timestamp = f"CASE WHEN {in_range} THEN {timestamp} ELSE {on_error} END"
        if target.name == "datetime":
            # A DATETIME counts ticks of 1/300 second.
            ticks = f"round(CAST(extract(microseconds FROM {timestamp}) AS numeric) * 0.0003)"
            return f"date_trunc('minute', {timestamp}) + {ticks} * interval '10 ms' / 3"
        if target.name == "smalldatetime":
            return f"date_trunc('minute', {timestamp} + interval '30 s')"
        return timestamp

    def _format_failure(self, failing_cast: str) -> str:
        if self.null_on_error:
            return "NULL"
        return failing_cast


def _format_substitutions(text: str, substitutions: Iterable[Substitution]) -> str:
    """Return an expression that trims and lower-cases `text`, then applies `substitutions`."""
    text = f"lower(btrim({text}))"
    for pattern, replacement in substitutions:
        text = f"regexp_replace({text}, {quote_string(pattern)}, {quote_string(replacement)}, 'g')"
    return text
