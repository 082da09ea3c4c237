"""Prepares a workload's tables, or prints a checksum of its output, in a process of its own.

tables.py prepare|checksum WORKLOAD SHAPE URL
"""

import csv
import sqlite3
import sys
from pathlib import Path

import duckdb
import psycopg
from packages import create_workloads
from shapes import SHAPES

ACTION, WORKLOAD, SHAPE, URL = sys.argv[1:]
KIND, _, FILE = URL.partition(":///")
workload = create_workloads(SHAPES[SHAPE])[WORKLOAD]


def connect():
    if KIND == "sqlite":
        return sqlite3.connect(FILE)
    return duckdb.connect(FILE) if KIND == "duckdb" else psycopg.connect(URL, autocommit=True)


def fill_table(connection, target, file):
    if KIND == "duckdb":
        connection.execute(f"COPY {target} FROM '{file}' (HEADER)")
    elif KIND == "sqlite":
        with Path(file).open(newline="") as text:
            rows = csv.reader(text)
            markers = ", ".join(["nullif(?, '')"] * len(next(rows)))
            connection.executemany(f"INSERT INTO {target} VALUES ({markers})", rows)
    else:
        with connection.cursor().copy(f"COPY {target} FROM STDIN (FORMAT csv, HEADER)") as copy:
            copy.write(Path(file).read_bytes())


def prepare_tables():
    if FILE:
        Path(FILE).unlink(missing_ok=True)
    with connect() as connection:
        for name, table in workload.tables.items():
            connection.execute(f"DROP TABLE IF EXISTS {name}")
            connection.execute(f"CREATE TABLE {name} ({table.definitions})")
            if table.file:
                fill_table(connection, f"{name} {table.columns}", table.file)
        if not FILE:  # so that neither side pays for the other's writes
            connection.execute("VACUUM ANALYZE")
            connection.execute("CHECKPOINT")


def compute_checksum():
    """Values are compared as text, and numbers as floats. Only a file's order counts."""
    source = f"'{workload.output}'"
    position = "row_number() OVER ()"
    if workload.output in workload.tables:
        source = "'table.csv'"
        position = "0"
        with connect() as connection, Path("table.csv").open("w", newline="") as text:
            cursor = connection.execute(f"SELECT * FROM {workload.output}")
            writer = csv.writer(text)
            writer.writerow(column[0] for column in cursor.description)
            while rows := cursor.fetchmany(10_000):
                writer.writerows(rows)
    duckdb.execute("SET enable_progress_bar = false")
    values = [
        f"CAST({name} AS TEXT)" if type_name in ("VARCHAR", "DATE") else f"CAST({name} AS DOUBLE)"
        for name, type_name, *_ in duckdb.execute(f"DESCRIBE FROM {source}").fetchall()
    ]
    hashes = f"SELECT hash({position}, {', '.join(values)}) AS row_hash FROM {source}"
    return duckdb.execute(f"SELECT count(*), sum(row_hash) FROM ({hashes})").fetchone()


if ACTION == "prepare":
    prepare_tables()
else:
    print(*compute_checksum())
