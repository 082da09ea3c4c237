"""Many scheduled runs through a real daemon, a tenth of them failing, with 1,000 schedules loaded.

python benchmarks/soak.py --runs 20000

It watches the daemon's memory, threads and open files and the time to list runs. At the end,
each firing must be in the history exactly once, as a run or as a recorded skip. Linux only.
"""

import argparse
import asyncio
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from packtrain import Runtime
from packtrain.runtime.services.operations import Operations

PROJECTS, JOBS = 50, 20
PACKAGES = {
    "good": "variables: {n: 0}\ntasks: {a: {set: {n: 1}}, b: {after: a, set: {n: '@n + 1'}}}",
    "bad": "variables: {n: 0}\ntasks: {a: {set: {n: 0}}, b: {after: a, set: {n: '1 / @n'}}}",
}


def write_project(directory, every):
    jobs = {
        f"job_{n}": {"package": "good" if n % 10 else "bad", "schedules": [{"every": every}]}
        for n in range(JOBS)
    }
    (directory / "packages").mkdir(parents=True)
    (directory / "project.yaml").write_text(json.dumps({"jobs": jobs}))
    for name, text in PACKAGES.items():
        (directory / "packages" / f"{name}.yaml").write_text(text)


async def deploy_all(scratch, state, every):
    async with Runtime(state=state) as runtime:
        for number in range(PROJECTS):
            write_project(directory := scratch / f"project_{number}", every)
            await Operations(runtime.launcher).deploy(directory, None, offline=False)


def get_process_metrics(pid):
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"]), files


def measure_listing_time(address):
    request = Request(f"{address}/api/runs", headers={"Authorization": "Bearer soak"})
    began = time.perf_counter()
    with build_opener(ProxyHandler({})).open(request) as response:
        response.read()
    return (time.perf_counter() - began) * 1000


def run_query(state, sql):
    with closing(sqlite3.connect(f"file:{state}?mode=ro", uri=True)) as connection:
        return connection.execute(sql).fetchall()


def watch(daemon, address, state, runs):
    print("    runs    MB  threads  files  listing ms: median, worst")
    samples, times, shown, done = [], [], 0, 0
    while done < runs:
        time.sleep(0.25)
        samples.append(get_process_metrics(daemon.pid))
        times.append(measure_listing_time(address))
        ((done,),) = run_query(state, "SELECT count(*) FROM runs WHERE finished IS NOT NULL")
        if done * 10 // runs > shown:
            shown = done * 10 // runs
            memory, threads, files = map(max, zip(*samples, strict=True))
            listing = f"{statistics.median(times):8.1f} {max(times):8.1f}"
            print(f"{done:8} {memory:5.0f} {threads:8} {files:6} {listing}", flush=True)
            samples, times = [], []


def check_history(state, every):
    firings = {}
    for identity, scheduled in run_query(state, "SELECT identity, scheduled FROM runs"):
        firings.setdefault(identity, []).append(int(scheduled))
    skipped = 0
    for identity, first, last in run_query(state, "SELECT identity, first, last FROM skips"):
        firings.setdefault(identity, []).extend(span := range(int(first), int(last) + 1, every))
        skipped += len(span)
    gaps = Counter(b - a for times in firings.values() for a, b in pairwise(sorted(times)))
    lost = sum(count for gap, count in gaps.items() if gap > every)
    print(dict(run_query(state, "SELECT status, count(*) FROM runs GROUP BY 1")))
    print(f"{len(firings)} schedules: {skipped} firings skipped, {lost} lost, {gaps[0]} doubled")
    return len(firings) == PROJECTS * JOBS and not lost and not gaps[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--every", type=int, default=60, help="seconds between a job's firings")
    parser.add_argument("--max-runs", default="4")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        state = Path(directory, "state.db")
        asyncio.run(deploy_all(Path(directory), state, arguments.every))
        options = ["--state", state, "--port", "0", "--max-runs", arguments.max_runs]
        with subprocess.Popen(
            [sys.executable, "-m", "packtrain", "serve", *options],
            env=os.environ | {"PACKTRAIN_TOKEN": "soak"},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as daemon:
            try:
                watch(daemon, daemon.stdout.readline().split()[-1], state, arguments.runs)
            finally:
                daemon.terminate()
                daemon.communicate()
        sys.exit(0 if check_history(state, arguments.every) else 1)


if __name__ == "__main__":
    main()
