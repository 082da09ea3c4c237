from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from packtrain.errors import RunFailedError
from packtrain.expressions import parse_type
from packtrain.expressions.nanoseconds import with_nanosecond
from packtrain_flow.files import Notation, convert_text, to_arrow_type, to_data_type

DAY = date(2024, 1, 31)
GUID = "694215b7-08f7-4c0d-acb1-d734ba44c0c8"


def convert(raw_value, type_, **notation):
    """Return the value or the error, and assert that neighboring values do not affect it."""
    outcomes = []
    for neighbors in ([], [None, "?" * 50]):
        text = pa.array([raw_value, *neighbors], pa.string())
        values, reasons = convert_text(text, parse_type(type_), Notation(**notation))
        outcomes.append((values[0].as_py(), None if reasons is None else reasons[0].as_py()))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


@pytest.mark.parametrize(
    ("type_", "expected", "raw_values"),
    [
        ("int", 1200, ["1200", " 1200 ", "+1200", "01200", "1200.00", "1 200", "1'200", "1.2E+3"]),
        ("int", -45, ["-45", "\u221245", "(45)", "45-"]),
        ("int", 1234567, ["1,234,567", "12,34,567", "1\u00a0234\u00a0567"]),
        ("int", 0, [" -   ", "-0"]),
        ("int", None, ["", "  "]),
        ("int", -(2**63), ["-9223372036854775808", " -9223372036854775808"]),
        ("DT_UI1", 255, ["255"]),
        ("float", 1234.5, ["1234.5", "1,234.5", "1.2345e3"]),
        ("float", 1e300, ["1e300"]),
        ("decimal", Decimal("0.000000000000000001"), ["0.000000000000000001", "1e-18"]),
        ("decimal(4,2)", Decimal("12.5"), ["12.5", "12.5000", "0012.50"]),
        ("decimal(38,0)", Decimal("9" * 38), ["9" * 38]),
        ("decimal(2,2)", Decimal("0.5"), [".5", "0.50"]),
        ("bool", True, ["true", "TRUE", "1", "Yes", " y", "t"]),
        ("bool", False, ["False", "0", "NO", "f"]),
        ("date", DAY, ["2024-01-31", "2024/1/31", "20240131", "31.01.2024", "1/31/2024"]),
        ("date", DAY, ["31 Jan 2024", "31-JAN-2024", "January 31st, 2024", "Wed, 31 Jan 2024"]),
        ("date", DAY, ["2024-01-31 00:00:00.000", "1/31/2024 12:00:00 AM"]),
        ("date", date(2024, 2, 29), ["2024-02-29"]),
        ("datetime", datetime(2024, 1, 31, 13, 5), ["2024-01-31T13:05:00Z", "2024-01-31 1:05 pm"]),
        ("datetime", datetime(2024, 1, 31, 0, 5), ["2024-01-31 0:05", "31/01/2024 12:05 AM"]),
        ("datetime", datetime(2024, 1, 31, 1, 2, 3, 400000), ["2024-01-31 01:02:03.400000000"]),
        (
            "DT_DBTIMESTAMP2(7)",
            with_nanosecond(datetime(2024, 1, 31, 0, 0, 0, 123456), 700),
            ["2024-01-31 00:00:00.1234567", "31/01/2024 0:00:00,123456700"],
        ),
        (
            "DT_DBTIMESTAMPOFFSET(6)",
            datetime(2024, 1, 31, 8, tzinfo=UTC),
            ["2024-01-31T10:00:00+02:00", "2024-01-31 03:00:00 -05:00", "2024-01-31 08:00Z"],
        ),
        ("time", time(13, 5), ["13:05", "13:05:00", "1:05 PM", "1:05 p.m."]),
        ("DT_GUID", GUID, [GUID, f"{{{GUID.upper()}}}", GUID.replace("-", "")]),
        ("bytes", b"\x01\xff", ["0x01FF", "01ff"]),
        ("string(3)", "Zoë", ["Zoë"]),
    ],
)
def test_equivalent_formats_convert_to_same_value(type_, expected, raw_values):
    for raw_value in raw_values:
        assert convert(raw_value, type_) == (expected, None), raw_value


@pytest.mark.parametrize(
    ("type_", "reason", "raw_values"),
    [
        ("int", "is not a whole number", ["1.5", "1.234", "1e-1"]),
        ("int", "is not a valid int", ["0x10", "1_000", "1 2", "--1", "-", "١٢", "1,2,3", "."]),
        ("int", "does not fit in int", ["9223372036854775808"]),
        ("int", "is a rounded number", ["1.23457E+15"]),
        ("int", "set 'decimal_mark'", ["1,234", "1,5"]),
        ("DT_UI1", "does not fit", ["256", "-1"]),
        ("float", "is not a valid float", ["nan", "inf", "$5", "5%"]),
        ("float", "set 'null_values'", ["NULL", "n/a"]),
        ("float", "does not fit", ["1e999", "9" * 350]),
        ("DT_R4", "does not fit", ["1e39", "9" * 39]),
        ("decimal", "has more than 18 decimals", ["0." + "1" * 19, "0." + "0" * 50 + "1"]),
        ("decimal", "does not fit", ["1e30", "340282366920938463464"]),
        ("decimal(12,2)", "has more than 2 decimals", ["1.005"]),
        ("decimal(12,2)", "does not fit", ["1" * 11, "340282366920938463463374607431768211457"]),
        ("bool", "is not a valid bool", ["2", "maybe"]),
        ("date", "is not a valid date", ["2023-02-29", "31/04/2024", "45306", "0000-01-01"]),
        ("date", "has a two-digit year", ["24-02-03", "31/01/24", "31-Jan-24"]),
        ("date", "may have the day or the month first", ["01/02/2024"]),
        ("date", "has a time of day", ["2024-01-31 10:00"]),
        ("datetime", "has an offset from UTC", ["2024-01-31T10:00:00+02:00"]),
        ("datetime", "is finer than a microsecond", ["2024-01-31 10:00:00.1234567"]),
        ("datetime", "is not a valid datetime", ["2024-01-31 24:00:00", "2024-01-31 13:00 PM"]),
        ("time", "is not a valid time", ["25:00", "10", "10:00+02:00"]),
        ("string(2)", "is longer than 2 characters", ["Zoë"]),
    ],
)
def test_lossy_conversion_is_rejected(type_, reason, raw_values):
    for raw_value in raw_values:
        value, error = convert(raw_value, type_)
        assert value is None, raw_value
        assert reason in error, raw_value


@pytest.mark.parametrize(
    ("raw_value", "type_", "notation", "expected"),
    [
        ("1.234", "float", {"decimal_mark": ","}, 1234),
        ("1.234,5", "decimal", {"decimal_mark": ","}, Decimal("1234.5")),
        ("1,234", "int", {"decimal_mark": "."}, 1234),
        ("01/02/2024", "date", {"date_format": "%d/%m/%Y"}, date(2024, 2, 1)),
        ("1/2/2024 9:30", "datetime", {"date_format": "%m/%d/%Y"}, datetime(2024, 1, 2, 9, 30)),
        ("99991231", "date", {"date_format": "%Y%m%d"}, date.max),
        ("00010101", "date", {"date_format": "%Y%m%d"}, date.min),
        ("31012024 9:30", "datetime", {"date_format": "%d%m%Y"}, datetime(2024, 1, 31, 9, 30)),
        ("31-Jan-24", "date", {"date_format": "%d-%b-%y"}, DAY),
        ("2024-01-31", "date", {"date_format": "%d-%b-%y"}, DAY),
        ("2024-02-01", "date", {"date_format": "%Y-%d-%m"}, date(2024, 1, 2)),
        (
            "20240131093000",
            "datetime",
            {"date_format": "%Y%m%d%H%M%S"},
            datetime(2024, 1, 31, 9, 30),
        ),
    ],
)
def test_notation_resolves_ambiguous_value(raw_value, type_, notation, expected):
    assert convert(raw_value, type_, **notation) == (expected, None)


@pytest.mark.parametrize(
    ("raw_value", "date_format"),
    [("1122027", "%d%m%Y"), ("11227", "%m%d%y"), ("01122027 130", "%d%m%Y %H%M")],
)
def test_adjacent_date_fields_require_leading_zeros(raw_value, date_format):
    assert "does not match" in convert(raw_value, "datetime", date_format=date_format)[1]


@pytest.mark.parametrize(
    "name",
    [
        "int",
        "DT_UI2",
        "float",
        "decimal(12,2)",
        "string",
        "bool",
        "date",
        "datetime",
        "time",
        "bytes",
    ],
)
def test_types_map_to_arrow_and_back(name):
    assert to_data_type(to_arrow_type(parse_type(name))) == parse_type(name)


@pytest.mark.parametrize(
    ("content", "type_", "expected"),
    [
        ("k;v\na;1.234\nb;2,5\n", "float", [1234, 2.5]),
        ("k;v\na;1.234\nb;2.5\n", "float", [1.234, 2.5]),
        ("k;v\na;1,234\nb;1,234,567\n", "int", [1234, 1234567]),
        ('k,v\na," 19,491 "\nb, 105 \n', "int", [19491, 105]),
        ("k,v\na,1.234\n", "float", [1.234]),
        ('k,v\na,1.234\nb,"2,5"\n', "float", [1234, 2.5]),
        ("k,v\na,01/02/2024\nb,13/02/2024\n", "date", [date(2024, 2, 1), date(2024, 2, 13)]),
        ("k,v\na,1/2/2024\nb,2/13/2024\n", "date", [date(2024, 1, 2), date(2024, 2, 13)]),
        ("k,v\na,02/02/2024\n", "date", [date(2024, 2, 2)]),
    ],
)
async def test_notation_is_inferred_from_column_values(files, content, type_, expected):
    assert [
        value for _, value in await files.read_tuples(content, columns={"v": type_})
    ] == expected


async def test_inference_applies_late_evidence_to_earlier_rows(files):
    content = "day;price\n" + "01/02/2024;1.234\n" * 8000 + "13/02/2024;2,5\n"
    rows = await files.read_tuples(content, columns={"day": "date", "price": "float"})
    assert set(rows) == {(date(2024, 2, 1), 1234), (date(2024, 2, 13), 2.5)}


@pytest.mark.parametrize(
    ("content", "type_", "expected"),
    [
        ("k,v\na,\nb,01/02/2024\n", "date", "line 3, column 'v': '01/02/2024' can be read in two"),
        ("k;v\na;1,234\n", "float", "set 'decimal_mark' to '.' or ','"),
        ("k\tv\na\t1.234\n", "int", "line 2, column 'v': '1.234' can be read in two ways"),
        ("k,v\na,13/01/2024\nb,01/13/2024\n", "date", "not written like '13/01/2024' on line 2"),
        ("k;v\na;1,5\nb;2.5\n", "float", "line 3, column 'v': '2.5' is not written like '1,5'"),
    ],
)
async def test_ambiguous_column_fails_despite_redirect(files, content, type_, expected):
    with pytest.raises(RunFailedError, match=expected):
        await files.read_with_rejects(content, columns={"v": type_})


async def test_column_notation_overrides_file_notation(files):
    columns = {"a": "float", "b": {"type": "float", "decimal_mark": "."}}
    rows = await files.read_tuples("a;b\n1.234;1.234\n", columns=columns, decimal_mark=",")
    assert rows == [(1234, 1.234)]
