"""The workloads between files, as one DuckDB query each: `with_duckdb.py WORKLOAD SHAPE`.

A join is omitted, since DuckDB's does not keep the order of its rows.
"""

import sys

import duckdb
from shapes import SHAPES

TYPES = {name: column.sql_type for name, column in SHAPES[sys.argv[2]].columns.items()}
QUERIES = {
    "derive": f"SELECT *, qty * price AS total FROM read_csv('orders.csv', columns = {TYPES}, header = true)",
    "sort": "FROM 'orders.parquet' ORDER BY customer, id",
    "aggregate": (
        "SELECT customer, count(*) AS orders, CAST(sum(qty) AS BIGINT) AS units "
        "FROM 'orders.parquet' GROUP BY customer ORDER BY customer"
    ),
}

duckdb.execute("SET enable_progress_bar = false")
duckdb.execute(f"COPY ({QUERIES[sys.argv[1]]}) TO 'out.parquet'")
