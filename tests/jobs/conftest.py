"""Fixtures that write a project with one job, and run a scheduler on a manual clock."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import datetime

import pytest

from packtrain import Runtime, Scheduler
from support.servers import HOST, Authority

ACTIONS_SOURCE = """
import os, signal

def note(ctx):
    words = [ctx.path.partition("/")[2], *map(str, ctx.parameters.values())]
    with ctx.locate("notes").open("a") as notes:
        notes.write(" ".join(words) + "\\n")

def gate(ctx):
    note(ctx)
    if not ctx.locate("open").exists():
        raise RuntimeError("the gate is shut")

def crash_once(ctx):
    if not ctx.locate("crashed").exists():
        ctx.locate("crashed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def project(project_directory):
    """A function that writes the project `dw`, with the package `load` and the job `nightly`.

    Its attribute `notes()` returns the lines that the action `steps:note` has written.
    """

    def write_project(tasks=None, job=None, package=None, **project_keys):
        jobs = {"nightly": {"package": "load", **(job or {})}}
        project_directory.write("steps.py", ACTIONS_SOURCE)
        project_directory.write(
            "project.yaml", json.dumps({"name": "dw", "jobs": jobs, **project_keys})
        )
        tasks = tasks or {"t": {"python": "steps:note"}}
        project_directory.write(
            "packages/load.yaml", json.dumps({"tasks": tasks, **(package or {})})
        )
        return project_directory.path

    def read_notes():
        if not (project_directory / "notes").exists():
            return []
        return project_directory.read("notes").splitlines()

    write_project.notes = read_notes
    return write_project


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


def parse_time(text):
    """Parse an ISO timestamp, or a short one such as "01T09:30", which is in January 2027, UTC."""
    if len(text) < 12:
        text = f"2027-01-{text}+00:00"
    return datetime.fromisoformat(text)


class ManualClock:
    """A scheduler clock that changes only through `set_time`."""

    def __init__(self, time):
        self._time = parse_time(time)
        self._time_changed = asyncio.Event()
        self._scheduler_sleeping = asyncio.Event()

    def now(self):
        return self._time

    async def sleep(self, seconds):
        self._time_changed.clear()
        self._scheduler_sleeping.set()
        await self._time_changed.wait()

    async def set_time(self, time):
        """Set the clock to `time`, unless that is None, and wait for one tick of the scheduler."""
        await self._scheduler_sleeping.wait()
        if time:
            self._time = parse_time(time)
        self._scheduler_sleeping.clear()
        self._time_changed.set()
        await self._scheduler_sleeping.wait()


@pytest.fixture
def scheduled(project_directory):
    """A context manager that starts a scheduler at a time, and yields `advance(*times)`.

    After it exits, its attributes `runs`, `fired` and `skips` list the history, oldest first.
    """

    @asynccontextmanager
    async def start_scheduler(start_time):
        clock = ManualClock(start_time)
        async with (
            Runtime(state=project_directory / "state.db") as runtime,
            Scheduler(runtime, project_directory.path, clock=clock) as scheduler,
        ):

            async def advance(*times, wait=True):
                for time in times:
                    await clock.set_time(time)
                    if wait:
                        await scheduler.wait_until_idle()

            async def get_latest_run():
                while not (runs := await runtime.runs(1)):  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
                return await runtime.get(runs[0].id)

            advance.runtime = runtime
            advance.get_latest_run = get_latest_run
            await advance(None)
            yield advance
            runs = reversed(await runtime.runs(99))
            start_scheduler.runs = [(f"{run.scheduled:%dT%H:%M}", run.status) for run in runs]
            start_scheduler.fired = [time for time, _ in start_scheduler.runs]
            skips = reversed(await runtime.launcher.repository.schedules.list_skips(99))
            start_scheduler.skips = [
                (f"{skip.first:%dT%H:%M}", f"{skip.last:%dT%H:%M}", skip.reason) for skip in skips
            ]

    return start_scheduler


@pytest.fixture
def load_project(project, project_directory):
    """A function that writes a job which inserts `source` into `sales`, then runs `last_task`."""
    project_directory.run_sql("CREATE TABLE sales (source TEXT)")

    def write_project(job=None, last_task=None, mail_server=None, **package):
        query = {"expr": """ "INSERT INTO sales VALUES ('" + @source + "')" """}
        tasks = {
            "insert": {"sql": {"connection": "dw", "query": query}},
            "last": {"after": "insert", **(last_task or {"python": "steps:gate"})},
        }
        job = {"schedules": {"every": "1h", "timezone": "UTC"}, **(job or {})}
        keys = {"connections": {"dw": "sqlite:///dw.db"}}
        if mail_server:
            job["notify"] = {"failure": "on_call"}
            keys["connections"]["mail"] = {
                "url": f"smtp://{HOST}:{mail_server.port}",
                "tls": "none",
            }
            on_call = {"connection": "mail", "from": "etl@example.com", "to": "ops@example.com"}
            keys["notifications"] = {"on_call": on_call}
        return project(tasks, job, {"parameters": {"source": "a"}, **package}, **keys)

    write_project.get_rows = lambda: [
        source for (source,) in project_directory.run_sql("SELECT source FROM sales")
    ]
    return write_project
