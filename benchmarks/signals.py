"""The latency and throughput of signals, and the cost of an idle daemon.

uv run --group peers python benchmarks/signals.py
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from engine import measure_workload
from packtrain import Package, Project, Runtime, Scheduler, Task
from packtrain.events import RunFinished, RunStatusChanged, TaskStarted

SAMPLE_COUNT = 30
PAUSE_SECONDS = 0.2  # so that each signal finds the scheduler idle
TOKEN = "benchmark-token-0123456789"
PROJECT = """
name: shop
jobs:
  triggered: {package: work, triggers: [{signal: start}]}
"""
WORK = "tasks: {work: {log: done}}"
WAITING = """
parameters: {number: 0}
tasks:
  arrived: {wait: {signal: {expr: '"continue." + (DT_WSTR, 9)@[$Package::number]'}}, timeout: 7d}
  work: {after: arrived, log: done}
"""


def write_project(directory, project=PROJECT):
    (directory / "packages").mkdir()
    (directory / "project.yaml").write_text(project)
    (directory / "packages/work.yaml").write_text(WORK)
    (directory / "packages/waiting.yaml").write_text(WAITING)


async def measure_latency(label, target_ms, runtime, send_signal, start_waiting_run=None):
    """Time from before `send_signal` to the start of the task that it leads to."""
    events = asyncio.Queue()

    async def wait_for(predicate):
        while not predicate(event := await events.get()):
            pass
        return event

    latencies = []
    async with runtime.subscribe(events.put, TaskStarted, RunFinished, RunStatusChanged):
        for _ in range(SAMPLE_COUNT + 1):
            if start_waiting_run:
                await start_waiting_run()
                await wait_for(lambda event: getattr(event, "status", None) == "waiting")
            await asyncio.sleep(PAUSE_SECONDS)
            sent_time = time.time()
            await send_signal("continue.0" if start_waiting_run else "start")
            started = await wait_for(
                lambda event: event.path.endswith("/work") and event.event == "task_started"
            )
            latencies.append((started.time.timestamp() - sent_time) * 1000)
            await wait_for(lambda event: isinstance(event, RunFinished))
    median = statistics.median(latencies[1:])
    verdict = "met" if median < target_ms else "MISSED"
    print(
        f"{label:36} {median:6.1f} ms, worst {max(latencies[1:]):.0f}; target {target_ms}: {verdict}"
    )


async def measure_embedded(directory):
    write_project(directory)
    async with (
        Runtime(state=directory / "state.db") as runtime,
        Scheduler(runtime, directory) as scheduler,
    ):
        send_signal = runtime.send_signal
        await measure_latency("embedded, trigger", 20, runtime, send_signal)
        await measure_latency(
            "embedded, wait", 20, runtime, send_signal, lambda: runtime.start(directory, "waiting")
        )
        await measure_latency(
            "embedded, suspended wait",
            20,
            runtime,
            send_signal,
            lambda: scheduler.enqueue("shop", "waiting"),
        )


@asynccontextmanager
async def serve_project(directory):
    """Yield the daemon's process and a function that posts to its API."""
    command = [sys.executable, "-m", "packtrain", "serve", directory, "--port", "0"]
    with subprocess.Popen(
        command,
        env=os.environ | {"PACKTRAIN_TOKEN": TOKEN},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        try:
            line = next(line for line in process.stdout if "http://" in line)
            url = "http://" + line.partition("http://")[2].split("/")[0].split()[0]
            async with aiohttp.ClientSession(
                url, headers={"Authorization": f"Bearer {TOKEN}"}, raise_for_status=True
            ) as session:

                async def post(path, **body):
                    async with session.post(path, json=body):
                        pass

                yield process, post
        finally:
            process.terminate()


async def measure_daemon(directory):
    write_project(directory)
    async with (
        serve_project(directory) as (_, post),
        Runtime(state=directory / ".packtrain/state.db", keep_history=None) as runtime,
    ):

        def send_signal(name):
            return post("/api/signals", name=name)

        await measure_latency("daemon, trigger", 150, runtime, send_signal)
        await measure_latency(
            "daemon, suspended wait",
            150,
            runtime,
            send_signal,
            lambda: post("/api/runs", project="shop", package="waiting"),
        )


def read_usage(pid):
    """Return the CPU seconds and the proportional MB of `pid` and its descendants."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    megabytes = (
        int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]) / 1024
    )
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child_pid in children.read_text().split():
            child_seconds, child_megabytes = read_usage(child_pid)
            seconds += child_seconds
            megabytes += child_megabytes
    return seconds, megabytes


async def measure_idle_daemon(directory, run_count=10_000, trigger_count=1_000, seconds=30):
    """A third of the triggers are of each kind, and each file trigger has a directory."""
    jobs = {"first": {"package": "work"}}
    for index in range(trigger_count):
        (directory / f"in/{index}").mkdir(parents=True)
        triggers = ({"file": f"in/{index}/*.csv"}, {"signal": f"start.{index}"}, {"job": "first"})
        jobs[f"job{index}"] = {"package": "work", "triggers": [triggers[index % 3]]}
    write_project(directory, json.dumps({"name": "shop", "jobs": jobs}))
    wait = Task(wait={"signal": lambda ctx: f"continue.{ctx.run_id}"}, timeout="7d")
    project = Project("shop", packages=[Package("waiting", tasks={"arrived": wait})])
    async with Runtime(state=directory / ".packtrain/state.db") as runtime:
        for _ in range(run_count // 100):
            await asyncio.gather(
                *(runtime.run(project, suspend_when_waiting=True) for _ in range(100))
            )
        async with serve_project(directory) as (process, _):
            await asyncio.sleep(8)
            start_seconds, _ = read_usage(process.pid)
            await asyncio.sleep(seconds)
            end_seconds, megabytes = read_usage(process.pid)
        assert len(await runtime.list_waits()) == run_count
    percentage = (end_seconds - start_seconds) / seconds * 100
    verdict = "met" if megabytes < 150 and percentage < 2 else "MISSED"
    print(
        f"idle with {run_count:,} waiting runs and {trigger_count:,} triggers: {megabytes:.0f} MB, "
        f"{percentage:.1f}% of a core; targets 150 MB and 2%: {verdict}"
    )


async def measure_throughput(directory, signal_count=500, round_count=5):
    """One sender and one receiving run, each storing every signal durably."""
    runtimes = ("packtrain", "dbos")
    rounds = [
        [measure_workload(name, "signals", signal_count, sys.executable)[0] for name in runtimes]
        for _ in range(round_count)
    ]
    ours, theirs = (1000 / statistics.median(column) for column in zip(*rounds, strict=True))
    verdict = "met" if ours >= 2 * theirs else "MISSED"
    print(
        f"signals a second: packtrain {ours:.0f}, dbos {theirs:.0f}; {ours / theirs:.1f}x, target 2x: {verdict}"
    )


MEASUREMENTS = {
    "embedded": measure_embedded,
    "daemon": measure_daemon,
    "idle": measure_idle_daemon,
    "throughput": measure_throughput,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=list(MEASUREMENTS), help=", ".join(MEASUREMENTS)
    )
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(MEASUREMENTS[name](Path(directory)))


if __name__ == "__main__":
    main()
