"""One attempt at a generated project, and a snapshot of its results, each in a forked process."""

import asyncio
import logging
import os
import pickle
import sqlite3
import traceback
import warnings
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from importlib import import_module

import duckdb
import openpyxl
import psycopg

from commit_model.failures import FailureInjector
from commit_model.projects import SCHEMA
from packtrain import PacktrainError, Runtime, Scheduler

# Imported once, so that each forked attempt starts at once.
for module_name in (
    "packtrain_flow.task",
    "packtrain_flow.files.delimited.reader",
    "packtrain_flow.files.excel.appender",
    "packtrain_flow.steps.dimension.step",
    "packtrain_flow.steps.read",
    "packtrain_flow.steps.write",
    "packtrain_sql.duckdb",
    "packtrain_sql.postgres.copy_loader",
    "packtrain_sql.sqlite",
    "packtrain_sql.tasks.sql",
    "packtrain_tasks.file",
    "pyarrow.dataset",
):
    import_module(module_name)

FIRST_FIRING = datetime(2027, 1, 1, 10, tzinfo=UTC)
ATTEMPT_TIMEOUT = 60
TIMED_OUT = "timed out"


@dataclass
class Report:
    result: object = "killed"
    boundaries: list = field(default_factory=list)
    injected: list = field(default_factory=list)

    @property
    def is_finished(self):
        return self.result == "succeeded"


def call_in_child(function, *arguments):
    """Call `function(send, *arguments)` in a forked process, which may be killed."""
    read_descriptor, write_descriptor = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()  # the only other threads are the idle ones of native libraries
    if pid == 0:
        with os.fdopen(write_descriptor, "wb", 0) as pipe:

            def send(kind, value):
                pipe.write(pickle.dumps((kind, value)))

            try:
                send("result", function(send, *arguments))
            except BaseException:
                send("result", traceback.format_exc())
        os._exit(0)
    os.close(write_descriptor)
    report = Report()
    with os.fdopen(read_descriptor, "rb") as pipe:
        while pipe.peek():
            match pickle.load(pipe):
                case "result", result:
                    report.result = result
                case "boundary", boundary:
                    report.boundaries.append(boundary)
                case "injected", failure:
                    report.injected.append(failure)
    os.waitpid(pid, 0)
    return report


def run_attempt(send, directory, url, attempt, uses_scheduler, failures, seed):
    """Return "succeeded" if the project has finished, and otherwise why it has not."""
    logging.disable()
    if attempt == 0:
        with closing(_connect(url)) as connection:
            for table, columns in SCHEMA.items():
                connection.execute(f"DROP TABLE IF EXISTS {table}")
                connection.execute(f"CREATE TABLE {table} ({columns})")
    FailureInjector(failures, seed, send).install()
    run = _fire_job if uses_scheduler else _run_by_hand
    try:
        return asyncio.run(asyncio.wait_for(run(directory, attempt), ATTEMPT_TIMEOUT))
    except TimeoutError:
        return TIMED_OUT


async def _run_by_hand(directory, attempt):
    async with Runtime(state=directory / ".packtrain" / "state.db") as runtime:
        runs = await runtime.runs()
        if runs and runs[0].status == "succeeded":
            return "succeeded"  # the fault came after its end was stored
        try:
            result = await (runtime.resume() if attempt else runtime.run(directory, "nightly"))
        except PacktrainError as error:
            return f"rejected: {error}"
    return f"{result.status}: {result.error}" if result.error else result.status


class FiringClock:
    """Moves to `firing` after the scheduler's first tick, and then waits until it is idle."""

    def __init__(self, firing):
        self.scheduler = None
        self.idle = asyncio.Event()
        self._firing = firing
        self._time = firing - timedelta(minutes=1)

    def now(self):
        return self._time

    async def sleep(self, seconds):
        await self.scheduler.wait_until_idle()
        if self._time == self._firing:
            self.idle.set()
            await asyncio.Future()
        self._time = self._firing


async def _fire_job(directory, attempt):
    """Start a scheduler just before the firing of day number `attempt`."""
    clock = FiringClock(FIRST_FIRING + timedelta(days=attempt))
    async with Runtime(state=directory / ".packtrain" / "state.db") as runtime:
        clock.scheduler = Scheduler(runtime, directory, clock=clock)
        try:
            async with clock.scheduler:
                await clock.idle.wait()
        except PacktrainError as error:
            return f"rejected: {error}"
        latest, *_ = await runtime.runs()
    return f"{latest.status}: {latest.error}" if latest.error else latest.status


def _connect(url):
    scheme, _, path = url.partition(":///")
    if scheme == "sqlite":
        return sqlite3.connect(path, isolation_level=None)
    if scheme == "duckdb":
        return duckdb.connect(path)
    return psycopg.connect(url, autocommit=True)


def take_snapshot(send, directories, url):
    """Return the sorted rows of each table and file, hidden files included."""
    snapshot = {}
    with closing(_connect(url)) as connection:
        for table in SCHEMA:
            snapshot[table] = sorted(
                map(str, connection.execute(f"SELECT * FROM {table}").fetchall())
            )
    for index, directory in enumerate(directories):
        for path in directory.rglob("*"):
            name = path.relative_to(directory)
            if name.parts[0] in (".packtrain", "packages", "project.yaml") or "dw.db" in path.name:
                continue
            if path.is_file():
                snapshot[f"{index}/{name}"] = _read_rows(path)
            elif path.name.startswith("."):
                snapshot[f"{index}/{name}"] = ["a hidden directory"]
    return snapshot


def _read_rows(path):
    """The first line of a CSV file or a sheet must stay first. Parallel appends have any order."""
    if path.suffix == ".xlsx":
        lines = list(map(str, openpyxl.load_workbook(path).active.values))
    else:
        lines = path.read_text(errors="replace").splitlines(keepends=True) or ["an empty file"]
    header_count = 0 if path.suffix == ".jsonl" else 1
    return lines[:header_count] + sorted(lines[header_count:])
