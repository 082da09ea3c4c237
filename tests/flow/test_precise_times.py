"""Timestamps and times with digits below a microsecond, in expressions and in every step."""

import pickle
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packtrain.errors import ExpressionError
from packtrain.expressions import Expr, coerce, parse_type
from packtrain.model.values.serialization import decode_value, encode_value

FIRST = "0001-01-01 00:00:00.0000001"
EARLIER = "2027-01-31 13:05:00.1234567"
LATER = "2027-01-31 13:05:00.1234568"
LAST = "9999-12-31 23:59:59.9999999"
READ_CSV = 'a: {read: {file: in.csv, columns: {id: int, at: "DT_DBTIMESTAMP2(7)"}}}\n'
SAVE = "\nsave: {write: out.csv}"


@pytest.fixture(params=["datetime2", "nanoseconds"])
def source(request, flow):
    """A `read` step of four rows, and the text of their values in ascending order."""
    if request.param == "datetime2":
        values = [FIRST, EARLIER, LATER, LAST]
        step = READ_CSV
    else:
        values = ["1969-12-31 23:59:59.999999999", EARLIER, LATER, "2262-01-01 00:00:00.000000001"]
        step = "a: {read: in.parquet}\n"
        table = pa.table({"id": range(4), "at": pa.array(values).cast(pa.timestamp("ns"))})
        pq.write_table(table, flow.project_directory / "in.parquet")
    write_csv(flow, values)
    return step, values


def write_csv(flow, values):
    lines = [f"{index},{value}\n" for index, value in enumerate(values)]
    flow.project_directory.write("in.csv", "id,at\n" + "".join(lines))


async def run_to_column(flow, steps, name="at"):
    await flow.run(f"{steps}\nonly: {{select: {name}}}{SAVE}")
    return flow.project_directory.read("out.csv").splitlines()[1:]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'(DT_WSTR,40)(DT_DBTIMESTAMP2,7)"{LAST}"', LAST),
        (f'(DT_WSTR,40)(DT_DBTIMESTAMP2,7)"{EARLIER}89"', EARLIER),
        (f'(DT_WSTR,40)(DT_DBTIMESTAMP2,6)(DT_DBTIMESTAMP2,7)"{LAST}"', LAST[:-1]),
        (f'(DT_WSTR,40)(DT_DBTIME2,7)(DT_DBTIMESTAMP2,7)"{LAST}"', "23:59:59.9999999"),
        (f'(DT_WSTR,40)(DT_DBTIMESTAMPOFFSET,7)"{EARLIER} +02:00"', f"{EARLIER} +02:00"),
        (
            f'(DT_WSTR,40)(DT_DBTIMESTAMP2,7)(DT_DBTIMESTAMPOFFSET,7)"{EARLIER} +02:00"',
            "2027-01-31 11:05:00.1234567",
        ),
        (
            f'(DT_WSTR,40)DATEADD("month", 1, (DT_DBTIMESTAMP2,7)"{EARLIER}")',
            "2027-02-28 13:05:00.123456700",
        ),
        (f'(DT_DBTIMESTAMP2,7)"{EARLIER}" < (DT_DBTIMESTAMP2,7)"{LATER}"', True),
        (f'(DT_DBTIMESTAMP)"{EARLIER}" == (DT_DBTIMESTAMP2,7)"{EARLIER}"', False),
        ('(DT_DBTIME2,3)"13:05:00" < (DT_DBTIME2,7)"13:05:00.0000001"', True),
    ],
)
def test_expression_keeps_seventh_digit(text, expected):
    assert Expr(text).evaluate([], []) == expected


@pytest.mark.parametrize(
    ("type_name", "text"), [("DT_DBTIMESTAMP2(7)", LAST), ("DT_DBTIME2(7)", "23:59:59.9999999")]
)
def test_variable_keeps_seventh_digit_when_stored(type_name, text):
    value = coerce(text, parse_type(type_name))
    assert str(decode_value(encode_value(value))) == text
    assert str(pickle.loads(pickle.dumps(value))) == text


def test_datetime_variable_rejects_seventh_digit():
    with pytest.raises(ExpressionError, match="more than the 6 decimals of a datetime"):
        coerce(EARLIER, parse_type("datetime"))
    assert coerce("2027-01-31 00:00:00.0000000", parse_type("datetime")) == datetime(2027, 1, 31)


@pytest.mark.parametrize(
    ("steps", "indices"),
    [
        ("b: {sort: {by: at desc, unique: true}}", [3, 2, 1, 0]),
        ("b: {union: [a, a]}", [0, 1, 2, 3] * 2),
        ("b: {aggregate: {by: at, columns: {n: count(*)}}}", [0, 1, 2, 3]),
        ("b: {aggregate: {columns: {at: max(at)}}}", [3]),
        ("b: {join: {with: a, keys: at, type: full, columns: {other: id}}}", [0, 1, 2, 3]),
        ("b: {lookup: {with: a, keys: at, columns: at, on_duplicate: fail}}", [0, 1, 2, 3]),
        (
            "b: {derive: {k: '1'}}\n"
            "c: {lookup: {with: b, keys: k, columns: at, as_of: {date: at, from: at}}}",
            [0, 1, 2, 3],
        ),
        ("b: {unpivot: {columns: at, values: at}}", [0, 1, 2, 3]),
        (
            "b: {derive: {k: '1'}}\nc: {pivot: {by: id, names: k, values: at, columns: {at: 1}}}",
            [0, 1, 2, 3],
        ),
        (f"b: {{filter: 'at > (DT_DBTIMESTAMP2,7)\"{EARLIER}\"'}}", [2, 3]),
        ("b: {derive: {at: 'REPLACENULL(at, GETDATE())'}}", [0, 1, 2, 3]),
        ("b: {convert: {at: string}}", [0, 1, 2, 3]),
        ("b: {python: 'steps:identity'}", [0, 1, 2, 3]),
        ("b: {write: {variable: out, unique: at}}", [0, 1, 2, 3]),
    ],
)
async def test_step_keeps_digits(flow, source, steps, indices):
    read_step, values = source
    flow.project_directory.write("steps.py", "def identity(batch):\n    return batch\n")
    assert await run_to_column(flow, read_step + steps) == [values[index] for index in indices]


async def test_expression_keeps_digits_in_large_batch(flow):
    values = ["2027-01-31 13:05:00.5"] * 2500 + [EARLIER, LAST]
    write_csv(flow, values)
    steps = "a: {read: in.csv}\nb: {derive: {at: '(DT_DBTIMESTAMP2,7)at'}}"
    assert await run_to_column(flow, steps) == values
    steps = READ_CSV.replace("file:", "batch_rows: 2500, file:")
    steps += "b: {derive: {at: 'DATEADD(\"day\", 0, at)'}}"
    assert await run_to_column(flow, steps) == values


async def test_nanosecond_column_combines_with_far_dates(flow, source):
    read_step, values = source
    flow.project_directory.write("far.csv", f"at\n9999-12-31\n{EARLIER[:-1]}\n")
    read_step += "far: {read: {file: far.csv, columns: {at: datetime}}}\n"
    combined = await run_to_column(flow, read_step + "b: {union: [a, far]}")
    assert combined == [*values, "9999-12-31 00:00:00", EARLIER[:-1]]
    assert await run_to_column(flow, read_step + "b: {join: {with: a, keys: at}}") == []


async def test_conversion_drops_seventh_digit_only_if_lenient(flow):
    write_csv(flow, [LAST])
    message = await flow.expect_failure(READ_CSV + "b: {convert: {at: datetime}}" + SAVE)
    assert f"line 2, column at: {LAST} has more decimals than a datetime" in message
    steps = READ_CSV + "b: {convert: {at: {type: datetime, lenient: true}}}"
    assert await run_to_column(flow, steps) == [LAST[:-1]]


async def test_read_drops_eighth_digit_only_if_lenient(flow):
    write_csv(flow, [f"{EARLIER}8"])
    assert "column at" in await flow.expect_failure(READ_CSV + SAVE)
    assert await run_to_column(flow, READ_CSV.replace("file:", "lenient: true, file:")) == [EARLIER]


@pytest.mark.parametrize(
    ("date_format", "expected"),
    [
        ("%d/%m/%Y", "31/12/9999 23:59:59.9999999"),
        ("%d.%m.%Y %H:%M:%S.%f", "31.12.9999 23:59:59.9999999"),
    ],
)
async def test_date_format_keeps_seventh_digit(flow, date_format, expected):
    write_csv(flow, [LAST])
    await flow.run(READ_CSV + f"b: {{write: {{file: out.csv, date_format: '{date_format}'}}}}")
    assert flow.project_directory.read("out.csv").splitlines()[1] == f"0,{expected}"


async def test_function_gets_microseconds_if_they_are_exact(flow):
    write_csv(flow, ["9999-12-31 00:00:00"])
    function = "def get_type(batch):\n    return [str(batch['at'].type)]\n"
    flow.project_directory.write("types_of.py", function)
    steps = READ_CSV + "b: {python: {function: 'types_of:get_type', adds: {name: string}}}"
    assert await run_to_column(flow, steps, "name") == ["timestamp[us]"]


async def test_text_writer_keeps_nanoseconds_of_nested_value_and_duration(flow):
    nested_type = pa.list_(pa.struct({"at": pa.timestamp("ns")}))
    columns = {"a": pa.array([[{"at": 1}]], nested_type), "b": pa.array([1], pa.duration("ns"))}
    pq.write_table(pa.table(columns), flow.project_directory / "in.parquet")
    await flow.run("a: {read: in.parquet}\nb: {write: out.jsonl}")
    expected = '{"a":[{"at":"1970-01-01 00:00:00.000000001"}],"b":"0:00:00.000000001"}\n'
    assert flow.project_directory.read("out.jsonl") == expected
