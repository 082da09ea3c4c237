"""DuckDB's dates, times and intervals arrive unchanged, or are an error that names their column."""

import re
from datetime import date, datetime, timedelta

import pytest

from packtrain.expressions.nanoseconds import with_nanosecond
from packtrain_sql.errors import DatabaseError


@pytest.fixture
def execute(duckdb_database, run_in_session):
    async def execute(script, parameters=()):
        return await run_in_session(
            duckdb_database, lambda session: session.execute(script, parameters)
        )

    return execute


@pytest.mark.parametrize(
    ("expression", "description"),
    [
        ("'infinity'::DATE", "infinity"),
        ("'-infinity'::TIMESTAMPTZ", "-infinity"),
        ("'infinity'::TIMESTAMP_NS", "infinity"),
        ("{'days': [NULL, 'infinity'::DATE]}", "infinity"),
        ("MAP {'infinity'::DATE: 1}", "infinity"),
        ("INTERVAL 1 MONTH", "the interval '1 month'"),
        ("(1, INTERVAL 2 YEAR)", "the interval '2 years'"),
        ("to_days(2000000000)", "a value that Python lacks"),
    ],
)
async def test_unrepresentable_value_is_named_error(execute, expression, description):
    with pytest.raises(DatabaseError, match=re.escape(f"the column 'due' holds {description}")):
        await execute(f"SELECT 1 AS id, {expression} AS due")


@pytest.mark.parametrize(
    ("sql_type", "text"),
    [
        ("TIMESTAMP_NS", "2027-01-31 13:05:00.123456789"),
        ("TIMESTAMP_NS", "1969-12-31 23:59:59.999999999"),
        ("TIMESTAMP", "9999-12-31 23:59:59.999999"),
        ("TIME_NS", "23:59:59.000000001"),
        ("DATE", "0001-01-01"),
    ],
)
async def test_time_retains_every_digit(execute, sql_type, text):
    result = await execute(f"SELECT ?::{sql_type} AS a, [a] AS b", [text])
    ((value, (element,)),) = result.values
    assert (str(value), str(element)) == (text, text)


async def test_other_values_beside_times_are_unchanged(execute):
    result = await execute("SELECT {'text': 'infinity', 'span': INTERVAL 40 DAY}, NULL::DATE")
    assert result.values == [({"text": "infinity", "span": timedelta(days=40)}, None)]


async def test_returning_runs_once_and_binds_nanoseconds(execute, duckdb_database):
    duckdb_database.run_sql("CREATE TABLE t (loaded TIMESTAMP_NS, due DATE)")
    row = (with_nanosecond(datetime(2027, 1, 31), 700), date.max)
    result = await execute("INSERT INTO t VALUES (?, ?) RETURNING *", row)
    assert (result.values, result.changed) == ([row], 1)
    stored = duckdb_database.run_sql("SELECT COLUMNS(*)::VARCHAR FROM t")
    assert stored == [("2027-01-31 00:00:00.0000007", "9999-12-31")]
