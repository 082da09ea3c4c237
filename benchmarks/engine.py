"""The engine beside LangGraph, DBOS and Dagster, all committing to SQLite with WAL and FULL sync.

uv run --group peers python benchmarks/engine.py

Each measurement is a process of its own, and the runtimes alternate, so that a slow spell of
the machine hits them alike. Tasks do nothing: what is timed is the runtime.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent / "engine_peers"
QUIET = {"DO_NOT_TRACK": "1", "LANGSMITH_TRACING": "false", "DAGSTER_DISABLE_TELEMETRY": "1"}
EMBEDDED = ["langgraph", "dbos"]
# name: (size, target ratio, peers, unit)
WORKLOADS = {
    "chain": (500, 2.5, EMBEDDED, "task"),
    "fan_out": (500, 8, EMBEDDED, "task"),
    "children": (200, 5.5, EMBEDDED, "child"),
    "small_runs": (500, 9, EMBEDDED, "run"),
    "cold_start": (3, 3, EMBEDDED, "process"),
    "process_children": (20, 20, ["dagster"], "child"),
}
THREE_TASKS = """
tasks:
  a: {python: "steps:nothing"}
  b: {python: "steps:nothing", after: [a]}
  c: {python: "steps:nothing", after: [b]}
"""


def measure_workload(runtime, workload, size, peer_python):
    """Return milliseconds per unit of work, and the peak process memory in MB."""
    with tempfile.TemporaryDirectory() as directory:
        python = sys.executable if runtime == "packtrain" else peer_python
        command = [python, HERE / f"on_{runtime}.py", workload, str(size)]
        if (runtime, workload) == ("packtrain", "cold_start"):
            Path(directory, "three.yaml").write_text(THREE_TASKS)
            Path(directory, "steps.py").write_text("async def nothing(ctx): pass")
            command = [Path(sys.executable).with_name("packtrain"), "run", "three.yaml"]
        with tempfile.TemporaryFile() as printed:
            began = time.perf_counter()
            process = subprocess.Popen(
                command, cwd=directory, env=os.environ | QUIET, stdout=printed, stderr=printed
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            took = time.perf_counter() - began
            printed.seek(0)
            output = printed.read().decode()
    if process.returncode:
        sys.exit(f"{runtime} failed on {workload}:\n{output[-3000:]}")
    if workload != "cold_start":
        took = json.loads(output.rpartition("seconds: ")[2].partition("\n")[0]) / size
    return took * 1000, usage.ru_maxrss / 1024


def count_syncs_per_task():
    """Commits of the journal in a chain; each is one sync."""
    command = [sys.executable, HERE / "on_packtrain.py", "syncs", "500"]
    with tempfile.TemporaryDirectory() as directory:
        return float(subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each workload's size")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--peer-python", default=sys.executable, help="the peers' interpreter")
    arguments = parser.parse_args()
    print(
        f"Python {platform.python_version()}, {os.cpu_count()} cores, median of {arguments.rounds}"
    )
    for workload in arguments.workloads:
        size, target, peers, unit = WORKLOADS[workload]
        size = size if workload == "cold_start" else int(size * arguments.scale)
        runtimes = ["packtrain"] if arguments.alone else ["packtrain", *peers]
        rounds = [
            [measure_workload(name, workload, size, arguments.peer_python) for name in runtimes]
            for _ in range(arguments.rounds)
        ]
        times = [statistics.median(ms for ms, _ in column) for column in zip(*rounds, strict=True)]
        line = ", ".join(f"{name} {ms:.3f}" for name, ms in zip(runtimes, times, strict=True))
        line = f"{workload:17} ms per {unit:8} {line}"
        if times[1:]:
            ratio = min(times[1:]) / times[0]
            line += f"; {ratio:.1f}x, target {target}x: {'met' if ratio >= target else 'MISSED'}"
        if workload == "cold_start":
            line += f"; {max(row[0][1] for row in rounds):.0f} MB, target 60"
        if workload == "chain":
            line += f"; {count_syncs_per_task():.3f} syncs per task"
        print(line, flush=True)


if __name__ == "__main__":
    main()
