"""Sources, which store cells without packtrain. Each row has an `id` and one other value."""

import csv
import json
import math
import re
from contextlib import closing
from datetime import date, datetime, time
from decimal import Decimal
from uuid import UUID

import duckdb
import openpyxl

from support.type_matrix.column_types import get_columns

FIELD_WIDTH = 90
_PYTHON_PARSERS = {
    "boolean": lambda text: text == "true",
    "binary": bytes.fromhex,
    "calendar_date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "instant": datetime.fromisoformat,
    "clock": time.fromisoformat,
    "guid": UUID,
    "integers": json.loads,
    **dict.fromkeys(("int32", "int64", "uint64", "int128"), int),
    **dict.fromkeys(("float32", "float64"), float),
    **dict.fromkeys(("money", "wide_decimal", "unconstrained"), Decimal),
}


def build_rows(cells, convert):
    """Return the column names, and a row for each of `cells` with the value `convert(cell)`."""
    names = [cell.column for cell in get_columns(cells)]
    rows = [
        [cell.row_id, *(convert(cell) if name == cell.column else None for name in names)]
        for cell in cells
    ]
    return ["id", *names], rows


def declare_columns(cells):
    return {"id": "int"} | {cell.column: cell.type.declared for cell in cells}


def exists_in_python(cell):
    """Return False for the dates and times that only some databases have."""
    return cell.type.kind not in ("timestamp", "time") or not re.match("inf|10000|24:", cell.value)


def to_python_value(cell):
    return _PYTHON_PARSERS.get(cell.type.name, str)(cell.value)


class Source:
    def __init__(self, environment):
        self.environment = environment

    def can_store(self, cell):
        return True

    def store(self, cells):
        """Store `cells`, and return the settings of the `read` step."""
        raise NotImplementedError


class CsvSource(Source):
    def store(self, cells):
        path = self.environment.create_path("csv")
        names, rows = build_rows(cells, lambda cell: cell.value)
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, quoting=csv.QUOTE_NOTNULL).writerows([names, *rows])
        return {"file": str(path), "columns": declare_columns(cells)}


class FixedWidthSource(Source):
    def can_store(self, cell):
        """The format has no line breaks in a value, and its spaces are padding."""
        return bool(re.fullmatch(r"\S([^\r\n]*\S)?", cell.value))

    def store(self, cells):
        path = self.environment.create_path("txt")
        names, rows = build_rows(cells, lambda cell: cell.value)
        lines = [
            "".join(("" if value is None else str(value)).ljust(FIELD_WIDTH) for value in row)
            for row in [names, *rows]
        ]
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        columns = {
            name: {"type": type_name, "width": FIELD_WIDTH}
            for name, type_name in declare_columns(cells).items()
        }
        return {"file": str(path), "header": True, "columns": columns}


class JsonLinesSource(Source):
    def store(self, cells):
        path = self.environment.create_path("jsonl")
        lines = [
            f'{{"id": {cell.row_id}, "{cell.column}": {self._format_value(cell)}}}\n'
            for cell in cells
        ]
        path.write_text("".join(lines), encoding="utf-8")
        flat_cells = [cell for cell in cells if cell.type.kind not in ("json", "list")]
        return {"file": str(path), "columns": declare_columns(flat_cells)}

    def _format_value(self, cell):
        is_number = cell.type.kind in ("number", "float32", "float64")
        if is_number and cell.type.declared != "string" and Decimal(cell.value).is_finite():
            return cell.value
        if cell.type.kind in ("boolean", "json", "list"):
            return cell.value.replace("\n", " ")
        return json.dumps(cell.value)


class ExcelSource(Source):
    def can_store(self, cell):
        """openpyxl cannot write a blank string, a control character or Excel's own escapes."""
        return bool(cell.value.strip()) and not re.search("[\0\x01\r]|_x[0-9A-F]{4}_", cell.value)

    def store(self, cells):
        path = self.environment.create_path("xlsx")
        names = ["id", *(cell.column for cell in get_columns(cells))]
        workbook = openpyxl.Workbook()
        workbook.active.append(names)
        for row_number, cell in enumerate(cells, 2):
            workbook.active.cell(row_number, 1, cell.row_id)
            value = self._to_cell_value(cell)
            sheet_cell = workbook.active.cell(row_number, names.index(cell.column) + 1, value)
            if isinstance(value, str):
                sheet_cell.data_type = "s"
        workbook.save(path)
        return {"file": str(path), "columns": declare_columns(cells)}

    def _to_cell_value(self, cell):
        """Return a typed value if a cell of that type is exact, and otherwise text."""
        if not exists_in_python(cell):
            return cell.value
        value = to_python_value(cell)
        if isinstance(value, bool):
            return value
        if isinstance(value, int | float | Decimal) and math.isfinite(value):
            number = float(value)
            if Decimal(f"{number:.15g}") == Decimal(cell.value):
                return number
        if isinstance(value, date | time):
            is_coarse = not getattr(value, "microsecond", 0) and not getattr(value, "tzinfo", None)
            if is_coarse and getattr(value, "year", 2000) > 1900:
                return value
        return cell.value


class VariableSource(Source):
    def can_store(self, cell):
        return exists_in_python(cell)

    def store(self, cells):
        name = self.environment.create_name()
        self.environment.variables[name] = self._build_records(cells)
        text_cells = [cell for cell in cells if cell.type.name not in _PYTHON_PARSERS]
        return {"variable": name, "columns": declare_columns(text_cells)}

    def _build_records(self, cells):
        names, rows = build_rows(cells, to_python_value)
        return [dict(zip(names, row, strict=True)) for row in rows]


class FunctionSource(VariableSource):
    def store(self, cells):
        records = self._build_records(cells)
        return {"function": lambda: records, "columns": declare_columns(cells)}


class DatabaseSource(Source):
    def __init__(self, environment, kind):
        super().__init__(environment)
        self._kind = kind
        self._dialect = kind.replace("odbc", "postgresql")

    def can_store(self, cell):
        if self._dialect == "postgresql":
            return "\0" not in cell.value
        return self._dialect != "sqlite" or (cell.type.kind, cell.value) != ("float64", "NaN")

    def store(self, cells):
        table = self.environment.create_name()
        with closing(self.environment.get_database(self._kind).connect()) as connection:
            self._create_table(connection, table, cells)
        return {"connection": self._kind, "table": table, "columns": self._declare_columns(cells)}

    def _declare_columns(self, cells):
        return declare_columns(cell for cell in cells if self._dialect not in cell.type.native)

    def _create_table(self, connection, table, cells):
        columns = ", ".join(f"{cell.column} {self._get_type(cell)}" for cell in get_columns(cells))
        connection.execute(f"CREATE TABLE {table} (id integer, {columns})")
        connection.execute("BEGIN")
        for column in get_columns(cells):
            rows = ", ".join(
                f"({cell.row_id}, {self._format_literal(cell)})"
                for cell in cells
                if cell.column == column.column
            )
            connection.execute(f"INSERT INTO {table} (id, {column.column}) VALUES {rows}")
        connection.execute("COMMIT")

    def _get_type(self, cell):
        return cell.type.native.get(self._dialect, "text")

    def _format_literal(self, cell):
        value = cell.value
        kind = cell.type.kind
        if kind == "binary":
            templates = {"postgresql": "decode('{}', 'hex')", "duckdb": "from_hex('{}')"}
            return templates.get(self._dialect, "x'{}'").format(value)
        if self._dialect == "sqlite" and kind in ("boolean", "float64"):
            return value.replace("Infinity", "9e999")
        if self._dialect == "postgresql" and kind == "list":
            value = "{" + value[1:-1] + "}"
        literal = "'" + value.replace("'", "''") + "'"
        if self._dialect == "sqlite":
            return literal.replace("\0", "' || char(0) || '")
        literal = literal.replace("\0", "' || chr(0) || '")
        return f"CAST({literal} AS {self._get_type(cell)})"


class ParquetSource(DatabaseSource):
    """DuckDB writes the file."""

    def __init__(self, environment):
        super().__init__(environment, "duckdb")

    def store(self, cells):
        path = self.environment.create_path("parquet")
        with duckdb.connect() as connection:
            self._create_table(connection, "cells", cells)
            connection.execute(f"COPY cells TO '{path}'")
        return {"file": str(path), "columns": self._declare_columns(cells)}

    def _get_type(self, cell):
        """DuckDB would write a hugeint as a double."""
        return super()._get_type(cell).replace("hugeint", "decimal(38,0)")
