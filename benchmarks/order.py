"""The five orders side by side, on random warehouse graphs that run through the engine.

python benchmarks/order.py

Each graph has 30 staging tables, 12 dimensions, 6 facts and 3 cubes, each a child package that
waits for its log-normal duration, on 4 threads. The timed orders learn from one earlier run. The
lower bound is the longer of the longest path and the total work over the threads.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
from pathlib import Path

from packtrain import Child, Expr, Package, Project, Runtime, Task

THREADS = 4
ORDERS = ("serial", "execution_number", "classification", "execution_time", "critical_path")
TABLE = Package(
    name="table", parameters={"seconds": 0.0}, tasks={"load": Task(wait=Expr("@seconds"))}
)
# name, how many, median seconds, and how many tables of each earlier layer one needs
LAYERS = (
    ("stage", 30, 0.08, {}),
    ("dimension", 12, 0.1, {"stage": 2}),
    ("fact", 6, 0.3, {"stage": 2, "dimension": 4}),
    ("cube", 3, 0.25, {"fact": 2}),
)


def generate_warehouse(rng):
    """Return a package and the lower bound of its duration."""
    tasks, layers, ends, total = {}, {}, {}, 0
    for layer, count, median, needs in LAYERS:
        layers[layer] = [f"{layer}_{number}" for number in range(count)]
        for name in layers[layer]:
            seconds = median * rng.lognormvariate(0, 0.8)
            after = [
                table for source, n in needs.items() for table in rng.sample(layers[source], n)
            ]
            size = "large_" if seconds > 1.5 * median else ""
            classification = size + layer if layer in ("dimension", "fact") else None
            call = Child(TABLE, parameters={"seconds": seconds})
            tasks[name] = Task(call, after=after, classification=classification)
            ends[name] = seconds + max((ends[table] for table in after), default=0)
            total += seconds
    return Package(name="load", tasks=tasks), max(*ends.values(), total / THREADS)


async def measure_ratios(runtime, seed):
    package, bound = generate_warehouse(random.Random(seed))
    jobs = {order: {"package": "load", "order": order, "max_threads": THREADS} for order in ORDERS}
    project = Project(name=f"warehouse_{seed}", packages=[package], jobs=jobs)
    found = {}
    for order in ORDERS:
        for _ in range(2 if order in ("execution_time", "critical_path") else 1):
            (result := await runtime.run(project, order)).raise_for_status()
        found[order] = result.duration / bound
    return found


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--graphs", type=int, default=20)
    graphs = parser.parse_args().graphs
    with tempfile.TemporaryDirectory() as directory:
        async with Runtime(state=Path(directory, "state.db")) as runtime:
            found = await asyncio.gather(*(measure_ratios(runtime, seed) for seed in range(graphs)))
    print(f"Run time over the lower bound, {graphs} graphs, {THREADS} threads")
    for order in ORDERS:
        values = [graph_ratios[order] for graph_ratios in found]
        mean = statistics.fmean(values)
        result = f"  target 1.05: {'met' if mean <= 1.05 else 'MISSED'}" * (order == ORDERS[-1])
        print(f"  {order:17} mean {mean:.3f}, worst {max(values):.3f}{result}")


asyncio.run(main())
