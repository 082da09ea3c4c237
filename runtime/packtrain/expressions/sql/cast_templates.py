"""The DuckDB templates of casts. The compiler adds the final CAST to the target type."""

from typing import NamedTuple

from packtrain.expressions.sql.compiler import get_sql_type
from packtrain.expressions.types import DataType, Family, Kind

FLOAT_TEXT_SQL = "CAST(CAST({0} AS DOUBLE) AS VARCHAR)"
"""A float as the shortest text that round-trips, like Python's `repr`."""

_NUMBER_PATTERN = r"-?[0-9]+(\.[0-9]+)?"
_TIME_PATTERN = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{{1,6}})?"
_ISO_DATE_PATTERN = rf"[1-9][0-9]{{{{3}}}}-[0-9][0-9]-[0-9][0-9]([ T]{_TIME_PATTERN})?"
_US_DATE_PATTERN = "[0-9][0-9]?/[0-9][0-9]?/[1-9][0-9]{{3}}"


class CastTemplate(NamedTuple):
    """The `sql` of a `Call`, or None, and the condition for falling back to Python."""

    sql: str | None = None
    unless: str | None = None


def build_mismatch_sql(text: str, pattern: str) -> str:
    """Return a condition that is true unless the SQL value `text` matches all of `pattern`."""
    return f"NOT regexp_full_match({text}, '{pattern}')"


def build_number_cast(source: DataType, target: DataType) -> CastTemplate:
    """Return the template that casts `source` to the numeric type `target`."""
    if source.family is Family.BOOLEAN:
        true_value = target.range[-1] if target.is_unsigned else -1
        return CastTemplate(f"CASE WHEN {{0}} THEN {true_value} WHEN NOT {{0}} THEN 0 END")
    if source.family is Family.DATE:
        return CastTemplate()
    if target.is_float:
        return _build_float_cast(source)
    if target.is_integer:
        return _build_integer_cast(source)
    sql, unless = _build_decimal_cast(source, target.digits[1])
    if target.kind is Kind.CY:
        unless = f"abs(CAST({sql} AS {get_sql_type(target)})) > 9e14 OR {unless or 'false'}"
    return CastTemplate(sql, unless)


def _build_float_cast(source: DataType) -> CastTemplate:
    if source.family is Family.TEXT:
        pattern = _NUMBER_PATTERN + "([eE][+-]?[0-9][0-9]?)?"
        return CastTemplate(
            "CAST({0} AS DOUBLE)", f"strlen({{0}}) > 200 OR {build_mismatch_sql('{0}', pattern)}"
        )
    if source.is_exact and sum(source.digits) > 15:  # DuckDB would round twice
        return CastTemplate("CAST(CAST({0} AS VARCHAR) AS DOUBLE)")
    return CastTemplate("CAST({0} AS DOUBLE)", "NOT isfinite({0})" if source.is_float else None)


def _build_integer_cast(source: DataType) -> CastTemplate:
    if source.family is Family.TEXT:
        return CastTemplate("{0}", build_mismatch_sql("{0}", "-?[0-9]+"))
    if source.is_exact:
        to_even = "abs({0} - trunc({0})) = 0.5 AND CAST(trunc({0}) AS HUGEINT) % 2 = 0"
        return CastTemplate(
            f"CAST(CASE WHEN {to_even} THEN trunc({{0}}) ELSE round({{0}}) END AS HUGEINT)"
        )
    if source.is_float:
        return CastTemplate("CAST({0} AS BIGINT)", "abs({0}) > 9e18")
    return CastTemplate("{0}")


def _build_decimal_cast(source: DataType, scale: int) -> CastTemplate:
    if source.is_integer or source.is_exact:
        return CastTemplate("{0}" if source.digits[1] <= scale else f"trunc({{0}}, {scale})")
    text = FLOAT_TEXT_SQL if source.is_float else "{0}"
    truncated_pattern = "-?[0-9]+"
    if scale:
        truncated_pattern += rf"(\.[0-9]{{{{1,{scale}}}}})?"
    return CastTemplate(
        f"regexp_extract({text}, '{truncated_pattern}')", build_mismatch_sql(text, _NUMBER_PATTERN)
    )


def build_text_cast(source: DataType, target: DataType) -> CastTemplate:
    """Return the template that casts `source` to the text type `target`."""
    text = _build_format_sql(source)
    if text is None:
        return CastTemplate()
    fallback_conditions = []
    if target.length is not None:
        fallback_conditions.append(f"length({text}) > {target.length}")
    if target.code_page:
        pattern = "[[:ascii:]]*" if target.is_ascii_compatible else "[a-zA-Z0-9 ]*"
        fallback_conditions.append(build_mismatch_sql(text, pattern))
    return CastTemplate(text, " OR ".join(fallback_conditions))


def _build_format_sql(source: DataType) -> str | None:
    if source.family is Family.TEXT or source.is_integer or source.kind is Kind.DBDATE:
        return "CAST({0} AS VARCHAR)"
    if source.is_exact and source.digits[1] < 38:  # one digit must remain for the 0 in 0.5
        return f"CAST(CAST({{0}} AS DECIMAL(38,{source.digits[1]})) AS VARCHAR)"
    if source.is_float:
        return f"printf('%.{7 if source.kind is Kind.R4 else 15}G', CAST({{0}} AS DOUBLE) + 0)"
    if source.family is Family.BOOLEAN:
        return "CASE WHEN {0} THEN 'True' WHEN NOT {0} THEN 'False' END"
    if source.kind is Kind.DBTIMESTAMP:
        return "replace(strftime({0}, '%Y-%m-%d %H:%M:%S.%f000'), '.000000000', '')"
    return None


def build_temporal_cast(source: DataType, digits: int) -> CastTemplate:
    """Return the template that casts `source` to a timestamp with `digits` fractional digits."""
    if source.family is Family.DATE:
        sql = "CAST({0} AS TIMESTAMP)"
        unless = None
    elif source.family is Family.TEXT:
        sql = (
            "CASE WHEN contains({0}, '/') THEN strptime({0}, '%m/%d/%Y') "
            "ELSE CAST({0} AS TIMESTAMP) END"
        )
        unless = build_mismatch_sql("{0}", f"{_ISO_DATE_PATTERN}|{_US_DATE_PATTERN}")
    else:
        return CastTemplate()
    if digits < 6:
        sql = f"{sql} - to_microseconds(microsecond({sql}) % {10 ** (6 - digits)})"
    return CastTemplate(sql, unless)
