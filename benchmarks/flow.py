"""A 1M-row CSV through a derive and a lookup into a table, beside dlt, Polars and pandas.

uv run --group peers python benchmarks/flow.py [--large]

Each load is a whole process, imports included, and the tools alternate. packtrain runs from its
command line, journal and all. Peak memory leaves out the PostgreSQL server.
"""

import argparse
import compileall
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.databases import Database, postgres_server

PEERS = Path(__file__).with_name("flow_peers.py")
QUIET = {"DO_NOT_TRACK": "1", "RUNTIME__DLTHUB_TELEMETRY": "false"}
CUSTOMERS = 50_000
MEMORY_LIMIT = 450
# How many times as fast as each peer packtrain must be; None is for comparison only.
TARGETS = {
    "sqlite": {"dlt": 5, "polars": None, "pandas": 2},
    "postgresql": {"dlt": 2, "polars": 1, "pandas": None},
}
ORDERS = f"""
    SELECT i AS id, printf('C%06d', i * 7919 % {CUSTOMERS}) AS customer,
        'P' || i % 997 AS product, i % 9 + 1 AS qty, (i % 9973) / 4 AS price,
        DATE '2020-01-01' + CAST(i % 2000 AS INT) AS day,
        ['north', 'south', 'east', 'west'][i % 4 + 1] AS region,
        ['web', 'shop', 'phone'][i % 3 + 1] AS channel,
        ['open', 'paid', 'sent', 'returned', 'lost'][i % 5 + 1] AS status,
        'order number ' || i AS note
    FROM range(?) AS numbers(i)
"""
SALES = """
    CREATE TABLE sales (id BIGINT, customer TEXT, product TEXT, qty BIGINT, price FLOAT8, day DATE,
        region TEXT, channel TEXT, status TEXT, note TEXT, total FLOAT8, customer_key BIGINT)
"""
SUMMARY = """
    SELECT count(*), sum(id), sum(total), sum(customer_key * qty), CAST(max(date(day)) AS TEXT),
        sum(length(customer || product || region || channel || status || note))
    FROM {}sales
"""
PACKAGE = """
connections: {dw: "%s"}
tasks:
  load:
    flow:
      orders: {read: {file: orders.csv, columns: {id: int, qty: int, price: float, day: date}}}
      priced: {derive: {total: qty * price}}
      keyed:
        lookup: {connection: dw, table: customer, keys: {customer: code}, columns: [customer_key]}
      save: {write: {connection: dw, table: sales}}
"""
# In a process of its own, since a child's peak memory starts from that of its parent.
GENERATE = """
import sys, duckdb
duckdb.execute("SET enable_progress_bar = false")
duckdb.execute(f"COPY ({sys.argv[1]}) TO 'orders.csv'", [int(sys.argv[2])])
"""


def write_orders(directory, rows):
    subprocess.run([sys.executable, "-c", GENERATE, ORDERS, str(rows)], cwd=directory, check=True)


def add_customers(database):
    database.run_sql("CREATE TABLE customer (code TEXT, customer_key BIGINT)")
    values = ", ".join(f"('C{number:06}', {number + 1})" for number in range(CUSTOMERS))
    database.run_sql(f"INSERT INTO customer VALUES {values}")


@contextmanager
def create_database(kind, directory, server):
    if kind == "sqlite":
        file = directory / "dw.db"
        yield Database(
            kind, f"sqlite:///{file}", lambda: sqlite3.connect(file, isolation_level=None)
        )
        file.unlink()
        return
    name = server.create_database()
    yield Database(kind, server.get_url(name), lambda: server.connect(name))
    with server.connect() as connection:
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def run_process(command, directory):
    """Return the elapsed seconds and the peak memory in MB."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *command], cwd=directory, env=os.environ | QUIET, stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def load(tool, kind, directory, server):
    with create_database(kind, directory, server) as database:
        add_customers(database)
        if tool != "dlt":  # which makes its own table
            database.run_sql(SALES)
        (directory / "load.yaml").write_text(PACKAGE % database.url)
        packtrain_arguments = ["-m", "packtrain", "run", "load.yaml"]
        cost = run_process(
            packtrain_arguments if tool == "packtrain" else [PEERS, tool, database.url], directory
        )
        schema = "warehouse." if (tool, kind) == ("dlt", "postgresql") else ""
        return *cost, tuple(database.run_sql(SUMMARY.format(schema))[0])


def compare(kind, tools, directory, server, arguments):
    runs = {tool: [] for tool in tools}
    for _ in range(arguments.repeats):
        for tool in tools:
            runs[tool].append(load(tool, kind, directory, server))
    summaries = {
        tool: {summary for *_, summary in measurements} for tool, measurements in runs.items()
    }
    if len(agreed := set.union(*summaries.values())) != 1 or agreed.pop()[0] != arguments.rows:
        sys.exit(f"the outputs differ: {summaries}")
    print(f"\n{kind}, {arguments.rows:,} rows, median of {arguments.repeats}; the outputs agree")
    seconds = {
        tool: statistics.median(run[0] for run in measurements)
        for tool, measurements in runs.items()
    }
    for tool in tools:
        peak, ratio = max(run[1] for run in runs[tool]), seconds[tool] / seconds["packtrain"]
        if tool == "packtrain":
            remark = format_result(f"under {MEMORY_LIMIT} MB", peak < MEMORY_LIMIT)
        else:
            target = TARGETS[kind][tool]
            remark = f"{ratio:.2f}x" + (
                f"  {format_result(f'{target}x', ratio >= target)}" if target else ""
            )
        print(f"  {tool:10}{seconds[tool]:7.2f} s {peak:6.0f} MB   {remark}", flush=True)


def format_result(target, is_met):
    return f"target {target}: {'met' if is_met else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--databases", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--peers", nargs="*", default=["dlt", "polars", "pandas"])
    parser.add_argument("--large", action="store_true", help="also measure memory at 10M rows")
    arguments = parser.parse_args()
    for sources in ("runtime", "plugins"):  # as an installer has done for the peers
        compileall.compile_dir(Path(__file__).parents[1] / sources, quiet=1)
    with tempfile.TemporaryDirectory() as name, postgres_server() as server:
        directory = Path(name)
        write_orders(directory, arguments.rows)
        for kind in arguments.databases:
            compare(kind, ["packtrain", *arguments.peers], directory, server, arguments)
        if arguments.large:
            arguments.rows, arguments.repeats = 10_000_000, 1
            write_orders(directory, arguments.rows)
            for kind in arguments.databases:
                compare(kind, ["packtrain"], directory, server, arguments)


if __name__ == "__main__":
    main()
