"""Every source, step and destination on a small and a large input, and memory over many files.

python benchmarks/flow_steps.py [--rows 1000000] [NAME ...]

A step is timed between a Parquet source and a count, and so is a destination; `read parquet` is
that baseline. Times are of the whole task, validation included, in a warm runtime.
"""

import argparse
import asyncio
import resource
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

from flow import (
    PACKAGE,
    SALES,
    Database,
    add_customers,
    format_result,
    postgres_server,
    write_orders,
)
from packtrain import Runtime

TYPES = 'columns: {id: int, qty: int, price: "decimal(12,2)", day: date}'
WIDTHS = {"id": 9, "customer": 9, "product": 8, "qty": 4, "price": 10, "day": 11, "note": 24}
FIXED = ", ".join(f"{name}: {{width: {width}}}" for name, width in WIDTHS.items())
EXCEL_ROWS = 100_000
LOCATIONS = {
    "parquet": "file: o.parquet",
    "csv": "file: o.csv",
    "jsonl": "file: o.jsonl",
    "excel": "file: o.xlsx",
    **{name: f"connection: {name}, table: o" for name in ("sqlite", "postgresql", "duckdb")},
}
SOURCE = "a: {read: o.parquet}"
FEW = f"all: {{read: o.parquet}}\n      a: {{filter: id < {EXCEL_ROWS}}}"
DIMENSION = "keys: id, type1: note, type2: status, effective: day, from: since, to: till"
STEPS = {
    "derive": "derive: {total: qty * price}",
    "derive text": 'derive: {x: \'UPPER(TRIM(note)) + "-" + TOKEN(note, " ", 3)\'}',
    "derive dates": "derive: {x: 'YEAR(day) * 100 + MONTH(DATEADD(\"m\", 1, day))'}",
    "derive division": "derive: {x: 'ROUND(price / qty, 2)'}",
    "derive 1% errors": "derive: {x: 5 / (id % 100)}, on_error: ignore",
    "derive in Python": "derive: {x: 'FINDSTRING(note, \"r\", 2)'}",
    "convert": "convert: {id: string, price: float}",
    "select": "select: [id, note]",
    "filter": "filter: qty > 4",
    "split": "split: {few: qty < 3}}\n      c: {input: b.few, count: {}",
    "lookup": "lookup: {connection: sqlite, table: customer, keys: {customer: code}}",
    "union": "union: [a, a]",
    "merge": "merge: {inputs: [a, a], by: customer}",
    "sort": "sort: [customer, day desc]",
    "sort unique": "sort: {by: customer, unique: true}",
    "aggregate": "aggregate: {by: customer, columns: {n: count(*), mean: avg(price)}}",
    "join": "join: {with: a, keys: id, columns: {other: note}}",
    "pivot": "pivot: {by: id, names: channel, values: qty, columns: [web, shop, phone]}",
    "unpivot": "unpivot: [region, channel, status]",
    "python": "python: 'copy:copy'",
    "sql": "sql: {connection: sqlite, query: 'INSERT INTO log VALUES (?)', parameters: id}",
    "dimension": f"dimension: {{connection: sqlite, table: dim, {DIMENSION}}}",
    "write variable": "write: {variable: rows}",
}


def build_workloads():
    """Return the workloads, ordered so that each input is written before it is read."""
    yield "read orders.csv", f"a: {{read: {{file: orders.csv, {TYPES}}}}}", "write: o.parquet"
    for name, location in LOCATIONS.items():
        table = ", create: true, mode: replace" * location.startswith("connection")
        if name != "parquet":
            yield (
                f"write {name}",
                FEW if name == "excel" else SOURCE,
                f"write: {{{location}{table}}}",
            )
        if table:
            yield f"upsert {name}", SOURCE, f"write: {{{location}, mode: upsert, keys: id}}"
        yield f"read {name}", f"a: {{read: {{{location}, {TYPES}}}}}", "count: {}"
    fixed = "file: o.txt, format: fixed"
    yield "write fixed", SOURCE, f"write: {{{fixed}, columns: {[*WIDTHS]}, widths: {WIDTHS}}}"
    yield "read fixed", f"a: {{read: {{{fixed}, columns: {{{FIXED}}}}}}}", "count: {}"
    for name, step in STEPS.items():
        yield name, SOURCE, step
    variable = f"{SOURCE}\n      kept: {{write: {{variable: rows}}}}\n  again:\n    after: [flow]\n"
    variable += "    delay_validation: true\n    flow:\n      a: {read: {variable: rows}}"
    yield "write and read variable", variable, "count: {}"


def prepare(directory, rows, server):
    directory.mkdir()
    write_orders(directory, rows)
    file = directory / "dw.db"
    database = Database("sqlite", "", lambda: sqlite3.connect(file, isolation_level=None))
    add_customers(database)
    database.run_sql(SALES)
    database.run_sql("CREATE TABLE log (id INT)")
    database.run_sql("CREATE TABLE dim (id INT, note TEXT, status TEXT, since DATE, till DATE)")
    if rows < 1000:
        database.run_sql("DELETE FROM customer WHERE (customer_key - 1) % 7919 != 0")
        database.run_sql(
            "INSERT INTO customer VALUES ('C005433', 0), ('C013352', 0), ('C021271', 0)"
        )
    return (
        "connections: {sqlite: 'sqlite:///dw.db', duckdb: 'duckdb:///dw.duckdb', "
        f"postgresql: '{server.get_url(server.create_database())}'}}\n"
    )


async def measure_seconds(runtime, package, repeats):
    """The median of whole runs, after one to warm up if they are repeated."""
    seconds = []
    for _ in range(repeats + (repeats > 1)):
        start = time.perf_counter()
        (await runtime.run(package)).raise_for_status()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[-repeats:])


async def time_steps(runtime, root, server, arguments):
    sizes = {10: 9, arguments.rows: 1}
    connections = {rows: prepare(root / str(rows), rows, server) for rows in sizes}
    package = root / "10" / "load.yaml"
    package.write_text(PACKAGE % "sqlite:///dw.db")
    seconds = await measure_seconds(runtime, package, 51)
    print(
        f"ten rows, read to table: {seconds * 1e3:.1f} ms  {format_result('20 ms', seconds < 0.02)}\n"
    )
    print(f"{'':26}{'10 rows':>10}{arguments.rows:>12,}")
    for index, (name, source, step) in enumerate(build_workloads()):
        if index and arguments.names and name not in arguments.names:
            continue
        times = []
        for rows, repeats in sizes.items():
            steps = f"{source}\n      b: {{{step}}}\n      z: {{input: b, count: {{}}}}\n"
            used = connections[rows] if "connection" in steps else ""
            package = root / str(rows) / f"step{index}.yaml"
            variables = "variables: {rows: {type: object}}\n"
            package.write_text(f"{used}{variables}tasks:\n  flow:\n    flow:\n      {steps}")
            times.append(await measure_seconds(runtime, package, repeats))
        note = f"  (at most {EXCEL_ROWS:,} rows)" * ("excel" in name)
        print(f"{name:26}{times[0] * 1e3:7.1f} ms{times[1]:10.2f} s{note}", flush=True)


LOOP = """
connections: {dw: "sqlite:///dw.db"}
tasks:
  each:
    foreach:
      files: in/*.csv
      as: path
      tasks:
        load:
          flow:
            a: {read: {file: {expr: "@path"}, columns: {id: int}}}
            b: {derive: {twice: id * 2}}
            c: {write: {connection: dw, table: t, create: true}}
"""


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


async def loop_over_files(runtime, directory, rows):
    (directory / "in").mkdir(parents=True)
    for number in range(1000):
        (directory / "in" / f"{number}.csv").write_text("id\n" + f"{number}\n" * rows)
    (directory / "loop.yaml").write_text(LOOP)
    start, sizes = time.perf_counter(), []
    run = await runtime.start(directory / "loop.yaml")
    async for event in run.events():
        if event.event == "task_finished" and event.path.endswith("/load"):
            sizes.append(resident_megabytes())
    (await run.wait()).raise_for_status()
    print(
        f"1,000 files of {rows} rows: {time.perf_counter() - start:.1f} s; "
        f"{sizes[99]:.0f} MB after 100, {sizes[499]:.0f} after 500, {sizes[-1]:.0f} after 1,000"
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("names", nargs="*", help="only these lines of the table, or 'loop'")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, postgres_server() as server:
        async with Runtime() as runtime:
            for rows in (10, 500) if "loop" in (arguments.names or ["loop"]) else ():
                await loop_over_files(runtime, Path(name, f"loop{rows}"), rows)
            await time_steps(runtime, Path(name), server, arguments)


if __name__ == "__main__":
    asyncio.run(main())
