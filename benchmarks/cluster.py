"""What a child costs on a Dask cluster, and where one parent stops scaling.

python benchmarks/cluster.py

It starts a scheduler and workers of one thread on loopback, and keeps durable state. The last two
tables are those of docs/dask.md. Figures are medians, and need a quiet machine with two cores.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from packtrain import Child, Foreach, Package, Project, Runtime, Task
from support.cluster import create_certificates, dask_cluster
from support.databases import postgres_server

CHILDREN, TASKS, CALLS, ROWS = 100, 200, 2_000, 1_000_000


async def do_nothing(ctx):
    pass


async def read_variable(ctx):
    for _ in range(CALLS):
        ctx.variables["n"]


def burn_cpu(ctx):
    sum(n * n for n in range(10_000_000))


def build_chain(action, length):
    return {f"t{n}": Task(action, after=[f"t{n - 1}"] if n else []) for n in range(length)}


def build_child(tasks):
    return Child(Package(name="child", tasks=tasks), executor="dask")


class Cost(NamedTuple):
    """Elapsed time, parent CPU time and scheduler CPU time, in seconds."""

    wall: float
    parent: float
    scheduler: float


class Bench:
    def __init__(self, runtime, cluster, repeats):
        self.runtime, self.cluster, self.repeats = runtime, cluster, repeats

    def get_times(self):
        scheduler = psutil.Process(self.cluster.scheduler.pid).cpu_times()
        return time.perf_counter(), time.process_time(), scheduler.user + scheduler.system

    async def measure_cost(self, tasks, units=1, **keys):
        """Return the cost of `tasks` divided by `units`, after one warm-up run."""
        project = Project(
            name="bench",
            folder=self.cluster.directory,
            executors={"dask": {"address": self.cluster.address, "tls": self.cluster.tls}},
            packages=[Package(name="main", variables={"n": 0}, tasks=tasks, **keys)],
        )
        samples = []
        for _ in range(1 + self.repeats):
            began = self.get_times()
            (await self.runtime.run(project)).raise_for_status()
            samples.append([(b - a) / units for a, b in zip(began, self.get_times(), strict=True)])
        return Cost(*map(statistics.median, zip(*samples[1:], strict=True)))

    async def measure_child_cost(self):
        return await self.measure_cost(
            build_chain(build_child(build_chain(do_nothing, 1)), CHILDREN), CHILDREN
        )

    async def cpu_bound(self):
        loop = Foreach(
            items=list(range(12)),
            parallel=True,
            tasks=build_chain(build_child(build_chain(burn_cpu, 1)), 1),
        )
        return (await self.measure_cost({"loop": Task(loop)}, max_parallel=12)).wall

    async def measure_million_rows(self):
        with (self.cluster.directory / "rows.csv").open("w") as file:
            file.write("id,customer,qty,price\n")
            file.writelines(f"{n},C{n % 9973},{n % 9},{n % 997}.25\n" for n in range(ROWS))
        columns = {"id": "int", "customer": "string", "qty": "int", "price": "decimal(12,2)"}
        create = (
            "DROP TABLE IF EXISTS t; CREATE TABLE t (id INT, customer TEXT, qty INT, price NUMERIC)"
        )
        steps = {
            "rows": {"read": {"file": "rows.csv", "columns": columns}},
            "save": {"write": {"connection": "dw", "table": "t"}},
        }
        tasks = {
            "create": Task(sql={"connection": "dw", "query": create}),
            "load": Task(build_child({"flow": Task(flow=steps)}), after=["create"]),
        }
        with postgres_server() as postgres:
            return await self.measure_cost(
                tasks, ROWS / 1e6, connections={"dw": postgres.get_url()}
            )


def report_limits(costs):
    print("\n| Work | The parent's CPU | So one core carries, each second |\n|---|--:|--:|")
    for name, cost in costs.items():
        rate = 1 / cost.parent
        print(f"| {name} | {cost.parent * 1e3:.3g} ms | {rate:,.{0 if rate >= 10 else 1}f} |")
    one, task, read, rows = (cost.parent for cost in costs.values())
    print("\n| A child that | Costs the parent | Threads |\n|---|--:|--:|")
    for example, seconds, cost in [
        ("has one task, of a second", 1, one),
        ("has ten tasks, reads 100 variables and takes a minute", 60, one + 9 * task + 100 * read),
        ("loads a million rows in five seconds", 5, one + rows),
    ]:
        print(f"| {example} | {cost * 1e3:.3g} ms | {seconds / cost:,.0f} |")


async def main(directory, repeats):
    with dask_cluster(directory / "plain", 1) as cluster:
        async with Runtime(state=directory / "state.db") as runtime:
            bench = Bench(runtime, cluster, repeats)
            on_one = await bench.cpu_bound()
            cluster.scale_to(2)
            on_two, plain = await bench.cpu_bound(), await bench.measure_child_cost()
    with dask_cluster(directory / "secure", 2, create_certificates(directory / "pems")) as cluster:
        async with Runtime(state=directory / "state.db") as runtime:
            bench = Bench(runtime, cluster, repeats)
            costs = {
                "A child with one task": (secure := await bench.measure_child_cost()),
                "A further task": await bench.measure_cost(
                    build_chain(build_child(build_chain(do_nothing, TASKS)), 1), TASKS
                ),
                "A variable read": await bench.measure_cost(
                    build_chain(build_child(build_chain(read_variable, 1)), 1), CALLS
                ),
                "A million rows into PostgreSQL": await bench.measure_million_rows(),
            }
    print("| Workload | Measured | Goal |\n|---|--:|--:|")
    print(f"| A child, once warm | {plain.wall * 1e3:.0f} ms | 40 ms |")
    print(f"| The same under mutual TLS | {secure.wall * 1e3:.0f} ms | 40 ms |")
    print(f"| CPU-bound children, two workers over one | {on_one / on_two:.2f}x | 1.7x |")
    report_limits(costs)
    print(f"\nThe scheduler's CPU for each child: {secure.scheduler * 1e3:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), parser.parse_args().repeats))
