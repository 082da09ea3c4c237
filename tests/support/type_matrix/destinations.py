"""Destinations, whose rows are read back without packtrain as mappings by column name."""

import csv
import json
import re
from contextlib import closing
from decimal import Decimal

import duckdb
import openpyxl

from support.type_matrix.column_types import get_columns, round_to_single
from support.type_matrix.comparison import Padded, Single
from support.type_matrix.sources import FIELD_WIDTH

_DUCKDB_TYPES = {"time(0)": "time", "numeric": "decimal(18,3)"}
_SQLITE_TYPES = {"bytea": "blob"}


class FileDestination:
    has_targets = False
    extension = ""

    def __init__(self, environment):
        self.environment = environment

    def prepare(self, cells):
        """Return the settings of the `write` step for `cells`."""
        self.path = self.environment.create_path(self.extension)
        return {"file": str(self.path)}


class CsvDestination(FileDestination):
    extension = "csv"

    def read_rows(self, result):
        with self.path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file, quoting=csv.QUOTE_NOTNULL))


class FixedWidthDestination(FileDestination):
    extension = "txt"

    def prepare(self, cells):
        names = ["id", *(cell.column for cell in get_columns(cells))]
        return super().prepare(cells) | {"widths": dict.fromkeys(names, FIELD_WIDTH)}

    def read_rows(self, result):
        header, *lines = self.path.read_bytes().decode().removesuffix("\n").split("\n")
        return [
            dict(zip(header.split(), map(Padded, self._split_fields(line)), strict=True))
            for line in lines
        ]

    def _split_fields(self, line):
        return [line[start : start + FIELD_WIDTH] for start in range(0, len(line), FIELD_WIDTH)]


class JsonLinesDestination(FileDestination):
    extension = "jsonl"

    def read_rows(self, result):
        lines = self.path.read_bytes().splitlines()
        return [json.loads(line, parse_float=Decimal) for line in lines]


class ExcelDestination(FileDestination):
    extension = "xlsx"

    def read_rows(self, result):
        with closing(openpyxl.load_workbook(self.path, read_only=True)) as workbook:
            names, *rows = workbook.active.values
        return [dict(zip(names, map(self._unescape, row), strict=False)) for row in rows]

    def _unescape(self, value):
        """openpyxl does not decode the `_xHHHH_` escapes of an inline string."""
        if not isinstance(value, str):
            return value
        return re.sub("_x([0-9A-Fa-f]{4})_", lambda match: chr(int(match[1], 16)), value)


class ParquetDestination(FileDestination):
    extension = "parquet"

    def read_rows(self, result):
        with duckdb.connect() as connection:
            return read_duckdb_rows(connection, f"'{self.path}'")


class VariableDestination:
    has_targets = False

    def __init__(self, environment):
        self.environment = environment

    def prepare(self, cells):
        return {"variable": "written_rows"}

    def read_rows(self, result):
        return result.variables["written_rows"]


class TableDestination:
    """A table that the flow creates or, if `has_targets`, one with the cells' `target` types."""

    def __init__(self, environment, kind, *, has_targets):
        self.environment = environment
        self.has_targets = has_targets
        self._kind = kind

    def prepare(self, cells):
        self._table = self.environment.create_name()
        settings = {"connection": self._kind, "table": self._table}
        if not self.has_targets:
            return settings | {"create": True}
        renamed = {"duckdb": _DUCKDB_TYPES, "sqlite": _SQLITE_TYPES}.get(self._kind, {})
        columns = ", ".join(
            f"{cell.column} {renamed.get(cell.target, cell.target)}" for cell in get_columns(cells)
        )
        database = self.environment.get_database(self._kind)
        database.run_sql(f"CREATE TABLE {self._table} (id integer, {columns})")
        return settings

    def read_rows(self, result):
        read = {"sqlite": read_sqlite_rows, "duckdb": read_duckdb_rows}.get(
            self._kind, read_postgres_rows
        )
        with closing(self.environment.get_database(self._kind).connect()) as connection:
            return read(connection, self._table)


def read_sqlite_rows(connection, table):
    cursor = connection.execute(f"SELECT * FROM {table}")
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor]


def read_duckdb_rows(connection, table):
    connection.execute("SET TimeZone = 'UTC'")
    columns = [row[:2] for row in connection.execute(f"DESCRIBE FROM {table}").fetchall()]
    return _read_as_text(connection, table, columns)


def read_postgres_rows(connection, table):
    query = "SELECT column_name, data_type FROM information_schema.columns WHERE table_name = %s"
    return _read_as_text(connection, table, connection.execute(query, [table]).fetchall())


def _read_as_text(connection, table, columns):
    """Read `columns`, pairs of name and SQL type, as text where a driver could change a value."""
    parsers = {
        **dict.fromkeys(("real", "FLOAT"), lambda text: Single(round_to_single(float(text)))),
        **dict.fromkeys(("double precision", "DOUBLE"), float),
    }
    select_list = ", ".join(
        name if type_name == "BLOB" else f"CAST({name} AS text)" for name, type_name in columns
    )
    return [
        {
            name: parsers[type_name](value) if value and type_name in parsers else value
            for (name, type_name), value in zip(columns, row, strict=True)
        }
        for row in connection.execute(f"SELECT {select_list} FROM {table}").fetchall()
    ]
