"""The types of the matrix, with their extreme values and generators. Each value is text."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple
from uuid import UUID


@dataclass(frozen=True, eq=False)
class ColumnType:
    """A type. A source that has no native form of it supplies text, which is read as `declared`."""

    name: str
    kind: str
    declared: str
    native: dict
    """The SQL type in each dialect that has one."""
    typical: str
    """A value that every destination must accept."""
    extremes: list
    generate: Callable
    targets: list = field(default_factory=list)
    """The SQL types of the existing columns to which it is written. Most are narrower."""


class Cell(NamedTuple):
    """The only value of the row `row_id`. `target` is the SQL type of an existing column."""

    row_id: int
    column: str
    type: ColumnType
    value: str
    target: str | None = None


def name_types(postgresql=None, duckdb=None, sqlite=None):
    names = {"postgresql": postgresql, "duckdb": duckdb, "sqlite": sqlite}
    return {dialect: name for dialect, name in names.items() if name}


def generate_integer(bits, rng):
    return str(rng.getrandbits(rng.randint(1, bits)) * rng.choice((1, -1)))


def generate_decimal(integer_digits, scale, rng):
    integer = rng.randrange(10 ** rng.randint(0, integer_digits))
    fraction = "".join(rng.choices("0123456789", k=rng.randint(0, scale)))
    sign = rng.choice(("", "-")) if integer else ""
    return f"{sign}{integer}.{fraction}".rstrip(".")


def generate_double(rng):
    return repr(rng.uniform(-1, 1) * 10.0 ** rng.choice((0, 3, 17, -9, rng.randint(-300, 300))))


def round_to_single(number):
    return struct.unpack("f", struct.pack("f", number))[0]


def generate_single(rng):
    return repr(round_to_single(rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 30)))


def generate_text(rng):
    return "".join(rng.choices("aZ09 ,;|\t\n\"'\\=-.éß€😀{}_x", k=rng.randint(1, 12)))


def generate_timestamp(digit_count, rng, first_year=1, last_year=9998):
    start = datetime(rng.randint(first_year, last_year), 1, 1)
    timestamp = start + timedelta(seconds=rng.randrange(365 * 86_400))
    fraction = "".join(rng.choices("0123456789", k=rng.randint(0, digit_count)))
    return f"{timestamp}.{fraction}".rstrip(".")


def generate_json(rng):
    return json.dumps({"key": [generate_text(rng), rng.getrandbits(70), None, {"flag": True}]})


NUMBER_TARGETS = ["smallint", "bigint", "numeric(6,2)", "real", "double precision", "text"]
TIMESTAMP_TARGETS = ["date", "timestamp(0)", "timestamp(3)", "timestamp", "timestamptz", "text"]
TIME_TARGETS = ["time(0)", "time", "text"]
NON_FINITE = ["NaN", "Infinity", "-Infinity"]

# fmt: off
COLUMN_TYPES = [
    ColumnType(
        "boolean", "boolean", "bool", name_types("boolean", "boolean", "boolean"), "true",
        ["false"], lambda rng: rng.choice(("true", "false")), ["boolean", "smallint", "text"],
    ),
    ColumnType(
        "int32", "number", "DT_I4", name_types("integer", "integer", "integer"), "7",
        ["-2147483648", "2147483647", "16777217", "0"], partial(generate_integer, 31),
        ["smallint", "boolean", "real"],
    ),
    ColumnType(
        "int64", "number", "int", name_types("bigint", "bigint", "bigint"), "7",
        [str(-(2**63)), str(2**63 - 1), str(2**53 + 1), "1234567890123456"],
        partial(generate_integer, 63), NUMBER_TARGETS,
    ),
    ColumnType(
        "uint64", "number", "DT_UI8", name_types(duckdb="ubigint"), "7",
        [str(2**64 - 1), str(2**63)], lambda rng: str(rng.getrandbits(64)), ["bigint"],
    ),
    ColumnType(
        "int128", "number", "decimal(38,0)", name_types("numeric(38,0)", "hugeint"), "7",
        ["9" * 38, "-" + "9" * 38, "1" + "0" * 30], partial(generate_integer, 126),
        ["bigint", "double precision"],
    ),
    ColumnType(
        "float32", "float32", "DT_R4", name_types("real", "real"), "1.5",
        ["3.4028234663852886e+38", "1.401298464324817e-45", "0.10000000149011612", *NON_FINITE],
        generate_single, ["bigint", "numeric(6,2)", "real", "double precision", "text"],
    ),
    ColumnType(
        "float64", "float64", "float", name_types("float8", "double", "real"), "1.5",
        ["1.7976931348623157e+308", "5e-324", "0.30000000000000004", "0.1", "16777217.0",
         "9.223372036854776e+18", "1e+22", "-1e-50", "2.999", *NON_FINITE],
        generate_double, NUMBER_TARGETS,
    ),
    ColumnType(
        "money", "number", "decimal(12,2)", name_types(*["decimal(12,2)"] * 3), "1.50",
        ["9999999999.99", "-0.01", "0.00"], partial(generate_decimal, 10, 2),
        ["smallint", "numeric(4,1)", "real"],
    ),
    ColumnType(
        "wide_decimal", "number", "decimal", name_types(*["decimal(38,18)"] * 2), "1.5",
        ["9" * 20 + "." + "9" * 18, "-0.000000000000000001", "0.123456789012345678", "2.999",
         "306106552382.22"],
        partial(generate_decimal, 20, 18), NUMBER_TARGETS,
    ),
    ColumnType(
        "unconstrained", "number", "decimal", name_types("numeric"), "1.5",
        ["1" + "0" * 45, "0." + "0" * 44 + "1", "123456789012345678901234567890.123456789", "NaN"],
        partial(generate_decimal, 15, 15), ["bigint", "numeric", "double precision"],
    ),
    ColumnType(
        "string", "text", "string", name_types("text", "varchar", "text"), "Zoë",
        ["", " ", " a ", "abcd  ", "007", "1e3", "NULL", "\\N", "\\.", "a\r\nb", "a\rb", '"', "=1+1",
         "\ufeffa", "😀", "_x000D_", "a\0b", "\x01", "#N/A", "2027-01-31", "true"],
        generate_text, ["varchar(4)", "text"],
    ),
    ColumnType(
        "digits", "number", "string", name_types("text", "varchar", "text"), "7",
        ["2.999", "32768", str(2**53 + 1), "1e-400", "1e400", "0.12345678901234567890123"],
        partial(generate_decimal, 20, 6), [*NUMBER_TARGETS, "numeric"],
    ),
    ColumnType(
        "binary", "binary", "bytes", name_types("bytea", "blob", "blob"), "01ff",
        ["00", "5c7830", "ff" * 20], lambda rng: rng.randbytes(rng.randint(1, 9)).hex(), ["bytea"],
    ),
    ColumnType(
        "calendar_date", "timestamp", "date", name_types("date", "date", "date"), "2027-01-31",
        ["0001-01-01", "9999-12-31", "1582-10-10", "1900-02-28", "1899-12-30", "10000-01-01",
         "infinity"],
        lambda rng: generate_timestamp(0, rng)[:10], ["date", "timestamp", "timestamptz", "text"],
    ),
    ColumnType(
        "datetime", "timestamp", "datetime", name_types(*["timestamp"] * 3), "2027-01-31 13:05:00",
        ["0001-01-01 00:00:00", "9999-12-31 23:59:59.999999", "2027-12-31 23:59:59.6",
         "1969-12-31 23:59:59.999999", "10000-01-01 00:00:00.5", "infinity"],
        partial(generate_timestamp, 6), TIMESTAMP_TARGETS,
    ),
    ColumnType(
        "datetime7", "timestamp", "DT_DBTIMESTAMP2(7)", {}, "2027-01-31 13:05:00",
        ["9999-12-31 23:59:59.9999999", "0001-01-01 00:00:00.0000001", "9999-12-31 00:00:00",
         "2027-01-31 13:05:00.1234567", "1969-12-31 23:59:59.9999999"],
        partial(generate_timestamp, 7), TIMESTAMP_TARGETS,
    ),
    ColumnType(
        "datetime9", "timestamp", "string", name_types(duckdb="timestamp_ns"),
        "2027-01-31 13:05:00",
        ["2262-04-11 23:47:16.854775806", "1677-09-22 00:00:00.000000001",
         "1969-12-31 23:59:59.999999999"],
        partial(generate_timestamp, 9, first_year=1700, last_year=2200), TIMESTAMP_TARGETS,
    ),
    ColumnType(
        "instant", "timestamp", "DT_DBTIMESTAMPOFFSET(6)", name_types("timestamptz", "timestamptz"),
        "2027-01-31 13:05:00+02:00",
        ["0001-01-01 00:00:00+00:00", "9999-12-31 23:59:59.999999+00:00",
         "9999-12-31 23:00:00-05:00", "2027-03-28 02:30:00.5+05:45"],
        lambda rng: generate_timestamp(6, rng, first_year=2) + rng.choice(("+14:00", "-09:30")),
        TIMESTAMP_TARGETS,
    ),
    ColumnType(
        "instant7", "timestamp", "DT_DBTIMESTAMPOFFSET(7)", {}, "2027-01-31 13:05:00+02:00",
        ["9999-12-31 23:59:59.9999999+00:00", "2027-01-31 13:05:00.1234567-08:00"],
        lambda rng: generate_timestamp(7, rng, first_year=2) + "+01:00", ["timestamptz", "text"],
    ),
    ColumnType(
        "clock", "time", "time", name_types("time", "time", "time"), "13:05:00",
        ["00:00:00", "23:59:59.999999", "24:00:00"], lambda rng: generate_timestamp(6, rng)[11:],
        TIME_TARGETS,
    ),
    ColumnType(
        "clock7", "time", "DT_DBTIME2(7)", {}, "13:05:00", ["23:59:59.9999999", "00:00:00.0000001"],
        lambda rng: generate_timestamp(7, rng)[11:], TIME_TARGETS,
    ),
    ColumnType(
        "clock9", "time", "string", name_types(duckdb="time_ns"), "13:05:00",
        ["23:59:59.999999999"], lambda rng: generate_timestamp(9, rng)[11:], TIME_TARGETS,
    ),
    ColumnType(
        "guid", "uuid", "DT_GUID", name_types("uuid", "uuid"),
        "6f1c2a34-0000-4000-8000-00000000abcd", [str(UUID(int=0)), str(UUID(int=2**128 - 1))],
        lambda rng: str(UUID(int=rng.getrandbits(128))), ["uuid", "text"],
    ),
    ColumnType(
        "document", "json", "string", name_types("jsonb", "json"), '{"a": [1, "b"]}',
        ["[]", '{"n": 12345678901234567890.123456789}', '[\n"é\\n\\"", null]', '[1e-7, true]'],
        generate_json, ["json", "text"],
    ),
    ColumnType(
        "integers", "list", "string", name_types("bigint[]", "bigint[]"), "[1,2]",
        ["[]", f"[{2**63 - 1},null]"], lambda rng: f"[{generate_integer(63, rng)}]", ["text"],
    ),
]
# fmt: on


def create_cells(rng, random_count, select_targets):
    """Return a cell for each value of each type, and each of `select_targets(type.targets)`."""
    cells = []
    for column_type in COLUMN_TYPES:
        random_values = [column_type.generate(rng) for _ in range(random_count)]
        values = dict.fromkeys([column_type.typical, *column_type.extremes, *random_values])
        for index, target in enumerate(select_targets(column_type.targets)):
            column = f"{column_type.name}_{index}"
            for value in values:
                cells.append(Cell(len(cells), column, column_type, value, target))
    return cells


def get_columns(cells):
    """Return one of `cells` for each of their columns."""
    return list({cell.column: cell for cell in cells}.values())
