"""The columns and values of the orders. Each shape varies one property of `plain`."""

from typing import NamedTuple

CUSTOMER_COUNT = 80_000


class Column(NamedTuple):
    sql_type: str
    expression: str
    """In DuckDB's SQL, of the row number `i`."""


FLOW_TYPES = {"BIGINT": "int", "FLOAT8": "float", "DATE": "date", "NUMERIC(12,2)": "decimal(12,2)"}


class Shape(NamedTuple):
    columns: dict[str, Column]
    scale: float = 1
    """Multiplies each workload's number of rows."""

    def select_orders(self, start, stop):
        values = ", ".join(
            f"CAST({column.expression} AS {column.sql_type}) AS {name}"
            for name, column in self.columns.items()
        )
        return f"SELECT {values} FROM range({start}, {stop}) AS numbers(i)"

    def format_definitions(self):
        return ", ".join(f"{name} {column.sql_type}" for name, column in self.columns.items())

    def get_flow_types(self):
        columns = self.columns.items()
        return {
            name: FLOW_TYPES[column.sql_type]
            for name, column in columns
            if column.sql_type != "TEXT"
        }


PLAIN = {
    "id": Column("BIGINT", "i"),
    "customer": Column("TEXT", f"printf('C%06d', hash(i) % {CUSTOMER_COUNT})"),
    "product": Column("TEXT", "'P' || hash(i, 1) % 997"),
    "qty": Column("BIGINT", "hash(i, 2) % 9 + 1"),
    "price": Column("FLOAT8", "hash(i, 3) % 9973 / 4"),
    "day": Column("DATE", "DATE '2020-01-01' + CAST(hash(i, 4) % 2000 AS INT)"),
    "note": Column("TEXT", "'order number ' || i"),
}


def _make_nullable(name):
    column = PLAIN[name]
    return column._replace(
        expression=f"CASE WHEN hash(i, '{name}') % 10 < 3 THEN {column.expression} END"
    )


_EXTRA_COLUMNS = {
    f"extra{index}": Column(
        *(("BIGINT", f"hash(i, {index}) % 1000"), ("TEXT", f"'v' || hash(i, {index}) % 1000"))[
            index % 2
        ]
    )
    for index in range(193)
}
_LONG_TEXT = (
    """repeat('Müller, "Škoda" 東京 ', CAST(hash(i, 5) % 20 AS INT)) || md5(CAST(i AS TEXT))"""
)
_SKEWED_KEY = f"printf('C%06d', CASE WHEN i % 10 < 9 THEN 7 ELSE hash(i) % {CUSTOMER_COUNT} END)"

SHAPES = {
    "plain": Shape(PLAIN),
    "wide": Shape(PLAIN | _EXTRA_COLUMNS, 0.05),
    "text": Shape(PLAIN | {"note": Column("TEXT", _LONG_TEXT)}, 0.25),
    "decimal": Shape(PLAIN | {"price": PLAIN["price"]._replace(sql_type="NUMERIC(12,2)")}),
    "nulls": Shape(
        PLAIN | {name: _make_nullable(name) for name in ("product", "price", "day", "note")}
    ),
    "skewed": Shape(PLAIN | {"customer": Column("TEXT", _SKEWED_KEY)}),
}
