"""Fourteen data flows beside the fastest script for each, with their time and peak memory.

uv run --group peers python benchmarks/workloads.py [WORKLOAD ...] [--shape wide] [--database sqlite]

Each run is a whole process, imports included, and the tools alternate. packtrain runs from its
command line, with its journal. The outputs must agree. Memory leaves out the PostgreSQL server.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(__file__).with_name("flow_workloads")
sys.path[:0] = [str(SCRIPTS), str(Path(__file__).parents[1] / "tests")]

from packages import create_workloads  # noqa: E402
from shapes import SHAPES  # noqa: E402

from support.databases import postgres_server  # noqa: E402

DUCKDB_WORKLOADS = ("derive", "sort", "aggregate")
MEAN_TARGET = 1.1
WORST_TARGET = 0.7


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def run_process(command, directory):
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, cwd=directory, stdout=output, stderr=output) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if status:
            output.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{output.read().decode()[-3000:]}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * bytes_per_unit / 1e6)


def measure_workload(name, workload, url, directory, options):
    """Return the median cost of each tool."""
    arguments = [name, options.shape, url]
    package = {
        "connections": {"dw": url} if workload.tables else {},
        "tasks": {name: workload.task},
    }
    (directory / f"{name}.yaml").write_text(json.dumps(package))
    commands = {"packtrain": [sys.executable, "-m", "packtrain", "run", f"{name}.yaml"]}
    if not options.alone:
        commands["Polars"] = [options.peer_python, SCRIPTS / "with_polars.py", *arguments]
    if name in DUCKDB_WORKLOADS and not options.alone:
        commands["DuckDB"] = [options.peer_python, SCRIPTS / "with_duckdb.py", *arguments]

    def run_tables_script(action):
        command = [sys.executable, SCRIPTS / "tables.py", action, *arguments]
        return subprocess.run(
            command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    costs = {tool: [] for tool in commands}
    checksums = {}
    for _ in range(options.repeats):
        for tool, command in commands.items():
            (directory / workload.output).unlink(missing_ok=True)
            if workload.tables:
                run_tables_script("prepare")
            costs[tool].append(run_process(command, directory))
            if tool not in checksums and not options.alone:
                checksums[tool] = run_tables_script("checksum")
    if len(set(checksums.values())) > 1:
        sys.exit(f"the outputs of {name} differ in row count or checksum: {checksums}")
    return {
        tool: Cost(*map(statistics.median, zip(*runs, strict=True))) for tool, runs in costs.items()
    }


def format_cost(cost):
    return f"{cost.seconds:6.2f} s ({cost.cpu_seconds:5.2f} CPU) {cost.megabytes:5.0f} MB"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(create_workloads(SHAPES["plain"])))
    parser.add_argument("--shape", choices=SHAPES, default="plain")
    parser.add_argument(
        "--database", choices=("postgresql", "sqlite", "duckdb"), default="postgresql"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave the scripts out")
    parser.add_argument("--directory", type=Path, help="keeps the inputs for later runs")
    parser.add_argument("--peer-python", default=sys.executable, help="the scripts' interpreter")
    return parser.parse_args()


def main():
    options = parse_options()
    shape = SHAPES[options.shape]
    workloads = create_workloads(shape)
    for sources in ("runtime", "plugins"):  # as an installer has done for the scripts' libraries
        compileall.compile_dir(Path(__file__).parents[1] / sources, quiet=1)
    with ExitStack() as stack:
        parent = options.directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory = parent.resolve() / f"{options.shape}-{options.scale:g}"
        if not (directory / "orders.xlsx").exists():
            directory.mkdir(parents=True)
            scale = str(options.scale * shape.scale)
            run_process([sys.executable, SCRIPTS / "inputs.py", options.shape, scale], directory)
        names = options.workloads or list(workloads)
        url = f"{options.database}:///{directory}/dw.db"
        if options.database == "postgresql" and any(workloads[name].tables for name in names):
            url = stack.enter_context(postgres_server()).get_url()
        print(f"{options.shape} rows, {options.database}, median of {options.repeats}")
        ratios = []
        for name in names:
            costs = measure_workload(name, workloads[name], url, directory, options)
            own_cost = costs.pop("packtrain")
            line = f"{workloads[name].title:30}{format_cost(own_cost)}"
            if costs:
                tool = min(costs, key=costs.get)
                ratios.append(costs[tool].seconds / own_cost.seconds)
                line += f"   {tool} {format_cost(costs[tool])}   {ratios[-1]:.2f}x"
            print(line, flush=True)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"geometric mean {mean:.2f}x, target {MEAN_TARGET}x; worst {min(ratios):.2f}x, target {WORST_TARGET}x"
        )


if __name__ == "__main__":
    main()
