"""The same work through Python, the command line, the HTTP API and a `.dtsx`, into SQLite.

uv run python benchmarks/interfaces.py

Python and HTTP are timed once warm, from the call to the run's end. The other two are whole
processes, and the `.dtsx` has its T-SQL translated.
"""

import asyncio
import json
import os
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from packtrain import Package, Runtime
from support import dtsx
from support.pipelines import Pipeline
from support.project_directory import COMMAND

ROUNDS = 3
TABLE = "CREATE TABLE sales (id INT, code TEXT, qty INT, price NUMERIC(9,2), total NUMERIC(18,2))"
COLUMNS = {"id": "int", "code": "string", "qty": "int", "price": "decimal(9,2)"}


def write_statements(directory, size):
    queries = {f"t{n}": f"INSERT INTO sales (id, code) VALUES ({n}, 'c{n}')" for n in range(size)}
    tasks = {name: {"sql": {"connection": "dw", "query": query}} for name, query in queries.items()}
    for earlier, name in zip(tasks, list(tasks)[1:], strict=False):
        tasks[name]["after"] = [earlier]
    executables = (dtsx.build_sql_task(name, query) for name, query in queries.items())
    return tasks, dtsx.build_package(*executables, edges=dtsx.build_chain(*queries))


def file_load(directory, size):
    with (directory / "in.csv").open("w") as file:
        file.write("id,code,qty,price\n")
        file.writelines(f"{n},c{n % 977},{n % 9},{n % 5000}.25\n" for n in range(size))
    steps = {
        "orders": {"read": {"file": str(directory / "in.csv"), "columns": COLUMNS}},
        "priced": {"derive": {"total": "qty * price"}},
        "save": {"write": {"connection": "dw", "table": "sales"}},
    }
    flow = Pipeline()
    orders = flow.add_flat_file_source(["id i4", "code wstr 20", "qty i4", "price numeric 9 2"])
    flow.add_table_destination(
        flow.add_derived_column(orders, {"total numeric 18 2": "{qty} * {price}"}), "sales"
    )
    return {"load": {"flow": steps}}, flow.build_package()


WORKLOADS = [
    ("SQL tasks in a chain", write_statements, 10),
    ("SQL tasks in a chain", write_statements, 1_000),
    ("rows from a file", file_load, 10),
    ("rows from a file", file_load, 1_000_000),
]


def run_packtrain(directory, *arguments):
    subprocess.run([*COMMAND, *arguments], cwd=directory, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def in_python(directory, written):
    with asyncio.Runner() as loop:
        runtime = loop.run(Runtime(state=directory / "python.db").__aenter__())
        yield lambda: loop.run(runtime.run(Package("main", **written))).raise_for_status()
        loop.run(runtime.__aexit__())


@contextmanager
def over_http(directory):
    environment = os.environ | {"PACKTRAIN_TOKEN": "benchmark"}
    command = [*COMMAND, "serve", ".", "--port", "0"]
    with subprocess.Popen(
        command,
        cwd=directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as daemon:
        found = next(filter(None, (re.search(r"http://[\d.:]+", line) for line in daemon.stdout)))

        def send_request(path, body=None):
            headers = {"Authorization": "Bearer benchmark", "Content-Type": "application/json"}
            request = Request(found[0] + path, body and json.dumps(body).encode(), headers)
            with build_opener(ProxyHandler({})).open(request) as response:
                return response.read()

        def run():
            started = json.loads(send_request("/api/runs", {"project": "timed", "package": "main"}))
            send_request(f"/api/runs/{started['id']}/events")

        yield run
        daemon.terminate()


def median_seconds(run, directory, size):
    times = []
    for _ in range(ROUNDS + 1):
        with closing(sqlite3.connect(directory / "dw.db", isolation_level=None)) as database:
            database.execute("DELETE FROM sales")
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
            assert database.execute("SELECT count(*) FROM sales").fetchone() == (size,)
    return statistics.median(times[1:])


def measure_workload(directory, build, size):
    url = f"sqlite:///{directory / 'dw.db'}"
    with closing(sqlite3.connect(directory / "dw.db")) as database:
        database.execute(TABLE)
    tasks, xml = build(directory, size)
    written = {"connections": {"dw": url}, "tasks": tasks}
    (directory / "packages").mkdir()
    (directory / "project.yaml").write_text("name: timed")
    (directory / "packages" / "main.yaml").write_text(json.dumps(written, indent=1))
    (directory / "Main.dtsx").write_text(xml)
    redirected = [f"--connection=dw={url}", "--translate-sql", f"--map-path=C:={directory}"]
    with in_python(directory, written) as run:
        yield median_seconds(run, directory, size)
    yield median_seconds(lambda: run_packtrain(directory, "run"), directory, size)
    with over_http(directory) as run:
        yield median_seconds(run, directory, size)
    yield median_seconds(
        lambda: run_packtrain(directory, "run", "Main.dtsx", *redirected), directory, size
    )


if __name__ == "__main__":
    print("| Work | Python | YAML, command line | HTTP | `.dtsx` |\n|---|--:|--:|--:|--:|")
    for title, build, size in WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            cells = [f"{seconds:.2f} s" for seconds in measure_workload(Path(scratch), build, size)]
        print(f"| {size:,} {title} | {' | '.join(cells)} |", flush=True)
