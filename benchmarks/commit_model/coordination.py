"""A chain of triggers, signals and a pool, with a named subscriber, and its expected outcome."""

import asyncio
import fcntl
import logging
import os
import signal
import sqlite3
from collections import Counter
from contextlib import closing, suppress

from commit_model.attempts import ATTEMPT_TIMEOUT, TIMED_OUT
from packtrain import Expr, Foreach, Package, PacktrainError, Project, Runtime, Scheduler, Task
from packtrain.errors import StateError
from packtrain.state.database import StateDatabase

FILE_NAMES = ("a.csv", "b.csv")
JOB_NAMES = ("ingest", "enrich", "publish")


async def occupy_pool(ctx):
    """The pool has one slot, so no other task of any process may hold this lock."""
    with ctx.locate("pool.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            ctx.locate("pool exceeded").touch()
        await asyncio.sleep(0.01)


def create_insert(job_name, expression, **task_keys):
    query = f"INSERT INTO facts VALUES ('{job_name}', ?)"
    return Task(
        sql={"connection": "dw", "query": query, "parameters": [Expr(expression)]}, **task_keys
    )


def create_project(directory):
    """Each file sends a signal, which starts `enrich`, whose end starts `publish`, which waits."""
    file_tasks = {
        "occupy": Task(occupy_pool, pool="dw"),
        "save": create_insert("ingest", "RIGHT(@item, 5)"),
        "announce": Task(signal={"name": "loaded", "payload": {"file": Expr("RIGHT(@item, 5)")}}),
    }
    each_file = Foreach(
        items=Expr("@[System::TriggerFiles]"),
        tasks={"file": Task(sequence={"tasks": file_tasks}, transaction="required")},
    )
    enrich_tasks = {
        "occupy": Task(occupy_pool),
        "save": create_insert("enrich", "@[$Package::file]"),
    }
    publish_tasks = {
        "released": Task(wait={"signal": "release", "into": {"file": "file"}}),
        "occupy": Task(occupy_pool, after="released"),
        "save": create_insert("publish", "@file", after="released"),
    }
    packages = [
        Package("ingest", tasks={"each": Task(each_file)}),
        Package("enrich", parameters={"file": ""}, tasks=enrich_tasks),
        Package("publish", variables={"file": ""}, tasks=publish_tasks),
    ]
    jobs = {
        "ingest": {"package": "ingest", "triggers": {"file": "in/*.csv", "stable_for": 0}},
        "enrich": {"package": "enrich", "triggers": {"signal": "loaded"}, "pool": "dw"},
        "publish": {"package": "publish", "triggers": {"job": "enrich"}, "pool": "dw"},
    }
    connections = {"dw": "sqlite:///dw.db"}
    return Project(
        "model",
        folder=directory,
        connections=connections,
        pools={"dw": 1},
        packages=packages,
        jobs=jobs,
    )


def prepare_directory(directory):
    (directory / "in").mkdir()
    for name in FILE_NAMES:
        (directory / "in" / name).write_text("id\n")
    with closing(sqlite3.connect(directory / "dw.db")) as connection:
        connection.execute("CREATE TABLE facts (job TEXT, file TEXT)")


def inject_failure(send, failure):
    """Fail before or after one write to the state file. `failure` is its index and its kind."""
    index, kind = failure or (-1, None)
    boundary_count = 0

    def pass_boundary():
        nonlocal boundary_count
        send("boundary", "state file")
        boundary_count += 1
        if boundary_count - 1 == index:
            send("injected", failure)
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise StateError("disk I/O error")

    def wrap_method(method):
        async def call_with_failure(database, statement, *arguments):
            if statement.startswith("SELECT"):
                return await method(database, statement, *arguments)
            pass_boundary()
            result = await method(database, statement, *arguments)
            pass_boundary()
            return result

        return call_with_failure

    StateDatabase.execute = wrap_method(StateDatabase.execute)
    StateDatabase.insert = wrap_method(StateDatabase.insert)


def run_attempt(send, directory, failure):
    """Serve the project until it is idle. Return "succeeded" if all its runs have."""
    logging.disable()
    inject_failure(send, failure)
    try:
        return asyncio.run(asyncio.wait_for(_serve_project(directory), ATTEMPT_TIMEOUT))
    except TimeoutError:
        return TIMED_OUT
    except PacktrainError as error:
        return f"rejected: {error}"


async def _serve_project(directory):
    project = create_project(directory)

    async def record_event(event):
        with (directory / "audit.log").open("a") as file:
            file.write(f"{os.getpid()} {event.sequence}\n")

    async with Runtime(state=directory / "state.db") as runtime:
        async with runtime.subscribe(record_event, name="audit", after=0):
            for run in reversed(await runtime.runs()):
                if run.status == "failed":  # as the operator who was notified would
                    with suppress(PacktrainError):
                        await runtime.resume(run.id, project, force=True, suspend_when_waiting=True)
            async with Scheduler(runtime, project) as scheduler:
                # One signal arrives while its wait is suspended, and one before its wait begins.
                await scheduler.wait_until_idle()
                for name in FILE_NAMES:
                    await runtime.send_signal("release", {"file": name}, key=name)
                await scheduler.wait_until_idle()
        statuses = Counter((run.job, run.status) for run in await runtime.runs())
    expected = {("ingest", "succeeded"): 1, ("enrich", "succeeded"): 2, ("publish", "succeeded"): 2}
    return "succeeded" if statuses == expected else f"the runs are {dict(statuses)}"


def find_violation(send, directory):
    """Return what is wrong with the results in `directory`, or None."""
    with closing(sqlite3.connect(directory / "dw.db")) as connection:
        rows = sorted(connection.execute("SELECT * FROM facts"))
    if rows != sorted((job, name) for job in JOB_NAMES for name in FILE_NAMES):
        return f"the rows are {rows}"
    if (directory / "pool exceeded").exists():
        return "two tasks held the pool's only slot"
    sequences_by_process = {}
    for line in (directory / "audit.log").read_text().splitlines():
        process_id, sequence = map(int, line.split())
        sequences_by_process.setdefault(process_id, []).append(sequence)
    if any(sequences != sorted(sequences) for sequences in sequences_by_process.values()):
        return "the subscriber received events out of order"
    missed = asyncio.run(_list_sequences(directory)).difference(*sequences_by_process.values())
    return f"the subscriber missed the events {sorted(missed)}" if missed else None


async def _list_sequences(directory):
    async with Runtime(state=directory / "state.db") as runtime:
        runs = await runtime.runs()
        return {event.sequence for run in runs async for event in runtime.history(run.id)}
