"""Each workload as an engineer would script it: `with_polars.py WORKLOAD SHAPE URL`.

Tables are loaded through ADBC, which is a binary COPY on PostgreSQL.
"""

import sqlite3
import sys
from contextlib import contextmanager
from pathlib import Path

from shapes import SHAPES
lazy import polars as pl
lazy import psycopg
lazy from adbc_driver_duckdb import dbapi as duckdb_adbc
lazy from adbc_driver_postgresql import dbapi as postgresql_adbc
lazy from adbc_driver_sqlite import dbapi as sqlite_adbc

WORKLOAD, SHAPE, URL = sys.argv[1:]
COLUMNS = SHAPES[SHAPE].columns
KIND, _, FILE = URL.partition(":///")


def get_schema():
    types = {"BIGINT": pl.Int64, "FLOAT8": pl.Float64, "DATE": pl.Date, "TEXT": pl.String}
    return {name: types.get(column.sql_type, pl.Decimal(12, 2)) for name, column in COLUMNS.items()}


def read_csv(file):
    return pl.read_csv(file, schema=get_schema())


def connect():
    if KIND == "sqlite":
        return sqlite_adbc.connect(FILE)
    return duckdb_adbc.connect(FILE) if KIND == "duckdb" else postgresql_adbc.connect(URL)


@contextmanager
def open_transaction():
    with connect() as connection, connection.cursor() as cursor:
        yield cursor
        connection.commit()


def ingest(cursor, table, frame, **options):
    if KIND == "sqlite":  # its driver takes no decimals
        frame = frame.with_columns(pl.col(pl.Decimal).cast(pl.Float64))
    cursor.adbc_ingest(table, frame.to_arrow(), **({"mode": "append"} | options))


def stage(cursor, frame):
    ingest(cursor, "staged", frame, mode="create", temporary=True)


def load(frame):
    with open_transaction() as cursor:
        ingest(cursor, "sales", frame)


def read_orders(cursor):
    cursor.execute("SELECT * FROM orders")
    frame = pl.from_arrow(cursor.fetch_arrow_table())
    return frame if KIND == "sqlite" else frame.cast(get_schema())


def run_csv_load():
    load(read_csv("orders.csv"))


def run_table_copy():
    with open_transaction() as cursor:
        ingest(cursor, "sales", read_orders(cursor))


def run_upsert():
    assignments = ", ".join(f"{name} = excluded.{name}" for name in COLUMNS if name != "id")
    with open_transaction() as cursor:
        stage(cursor, read_csv("changes.csv"))
        cursor.execute(
            f"INSERT INTO sales SELECT * FROM staged WHERE true ON CONFLICT (id) DO UPDATE SET {assignments}"
        )


def run_jsonl_load():
    load(pl.read_ndjson("orders.jsonl", schema=get_schema()))


def run_csv_export():
    with open_transaction() as cursor:
        read_orders(cursor).write_csv("out.csv")


def run_derive():
    orders = pl.scan_csv("orders.csv", schema=get_schema())
    orders.with_columns(total=pl.col("qty") * pl.col("price")).sink_parquet("out.parquet")


def run_file_loop():
    with connect() as connection, connection.cursor() as cursor:
        for file in sorted(Path("small").glob("*.csv")):
            ingest(cursor, "sales", read_csv(file))
            connection.commit()


def run_sort():
    pl.read_parquet("orders.parquet").sort("customer", "id").write_parquet("out.parquet")


def run_aggregate():
    groups = pl.scan_parquet("orders.parquet").group_by("customer")
    groups.agg(orders=pl.len(), units=pl.col("qty").sum()).sort("customer").sink_parquet(
        "out.parquet"
    )


def run_dimension():
    with open_transaction() as cursor:
        stage(cursor, pl.read_csv("member_changes.csv"))
        cursor.execute(
            "UPDATE members SET valid_to = '2027-01-01' FROM staged "
            "WHERE staged.code = members.code AND valid_to IS NULL "
            "AND (staged.name, staged.city) IS DISTINCT FROM (members.name, members.city)"
        )
        cursor.execute(
            "INSERT INTO members SELECT staged.*, '2027-01-01', NULL FROM staged "
            "LEFT JOIN members ON staged.code = members.code AND valid_to IS NULL "
            "WHERE members.code IS NULL"
        )


def run_excel_load():
    load(pl.read_excel("orders.xlsx").cast(get_schema()))


def run_row_update():
    rows = pl.read_csv("updates.csv").select("qty", "id").rows()
    if KIND == "sqlite":
        with sqlite3.connect(FILE) as connection:
            connection.executemany("UPDATE sales SET qty = ? WHERE id = ?", rows)
    elif KIND == "duckdb":
        with open_transaction() as cursor:
            cursor.executemany("UPDATE sales SET qty = ? WHERE id = ?", rows)
    else:
        with psycopg.connect(URL) as connection:
            connection.cursor().executemany("UPDATE sales SET qty = %s WHERE id = %s", rows)


def run_join():
    customers = pl.scan_parquet("customers.parquet")
    orders = pl.scan_parquet("orders.parquet")
    orders.join(customers, on="customer", maintain_order="left").sink_parquet("out.parquet")


def run_duplicates():
    """It writes no file of the rejected rows."""
    with open_transaction() as cursor:
        stage(cursor, read_csv("duplicates.csv"))
        cursor.execute("INSERT INTO sales SELECT * FROM staged WHERE true ON CONFLICT DO NOTHING")


globals()[f"run_{WORKLOAD}"]()
