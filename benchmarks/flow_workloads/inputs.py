"""Writes the input files of the workloads: `inputs.py SHAPE SCALE`, in their directory.

It is a process of its own, since a child's peak memory starts from that of its parent.
"""

import sys
from pathlib import Path

import duckdb
import xlsxwriter
from shapes import CUSTOMER_COUNT, SHAPES


def write_inputs(shape, scale):
    database = duckdb.connect()
    database.execute("SET enable_progress_bar = false")

    def select_orders(count, start=0):
        return shape.select_orders(int(start * scale), int((start + count) * scale))

    def copy(query, file):
        database.execute(f"COPY ({query}) TO '{file}'")

    for suffix in ("csv", "jsonl"):
        copy(select_orders(1_000_000), f"orders.{suffix}")
    copy(select_orders(4_000_000), "orders.parquet")
    copy(
        f"SELECT * REPLACE (qty + 1 AS qty) FROM ({select_orders(500_000, 750_000)})", "changes.csv"
    )
    copy(f"SELECT id, qty + 1 AS qty FROM ({select_orders(100_000)})", "updates.csv")
    copy(select_orders(100_000), "base.csv")
    duplicates = "SELECT * REPLACE (CASE WHEN id % 100 = 99 THEN id - 50 ELSE id END AS id)"
    copy(f"{duplicates} FROM ({select_orders(100_000)})", "duplicates.csv")
    customers = "SELECT printf('C%06d', i) AS customer, i + 1 AS customer_key, 'segment ' || i % 7 AS segment"
    copy(f"{customers} FROM range({CUSTOMER_COUNT}) AS numbers(i)", "customers.parquet")
    members = "SELECT printf('M%07d', i) AS code, 'name ' || i AS name, {} AS city FROM range({}) AS numbers(i)"
    copy(members.format("'city ' || i % 500", int(200_000 * scale)), "members.csv")
    changed_city = "CASE WHEN i % 5 = 0 THEN 'moved ' ELSE 'city ' END || i % 500"
    copy(members.format(changed_city, int(220_000 * scale)), "member_changes.csv")
    Path("small").mkdir()
    for index in range(max(int(300 * scale), 1)):
        copy(shape.select_orders(index * 100, index * 100 + 100), f"small/{index:04}.csv")
    cursor = database.execute(shape.select_orders(0, min(int(100_000 * scale), 1_000_000)))
    options = {"default_date_format": "yyyy-mm-dd"}
    with xlsxwriter.Workbook("orders.xlsx", options) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, [column[0] for column in cursor.description])
        for number, row in enumerate(cursor.fetchall(), 1):
            sheet.write_row(number, 0, row)


if __name__ == "__main__":
    write_inputs(SHAPES[sys.argv[1]], float(sys.argv[2]))
