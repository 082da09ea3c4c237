"""Embedding the runtime in a host asyncio application."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import anyio
import pytest
import structlog

from packtrain import Child, Package, Runtime, Subscriber, Task, TaskError
from packtrain.errors import RefusedError, RunFailedError
from packtrain.event_bus import QUEUE_SIZE
from support.actions import fail
from support.processes import is_alive


async def test_runtimes_run_concurrently_without_shared_state(tmp_path):
    both, heard = asyncio.Barrier(2), {"a": set(), "b": set()}

    async def wait_for_peers(ctx):
        await both.wait()
        ctx.variables["who"] = ctx.resources["name"]

    async def run_host(name):
        async def listen(event):
            heard[name].add(event.run)

        state = tmp_path / f"{name}.db"
        async with Runtime(state=state, resources={"name": name}, subscribers=[listen]) as runtime:
            return await runtime.run(package)

    package = Package(name="p", variables={"who": ""}, tasks={"meet": Task(wait_for_peers)})
    a, b = await asyncio.gather(run_host("a"), run_host("b"))
    assert (a.variables["who"], b.variables["who"]) == ("a", "b")
    assert heard == {"a": {a.id}, "b": {b.id}}


@pytest.mark.parametrize("how", ["once", "twice", "anyio"])
async def test_host_cancellation_leaves_no_thread_task_or_process(tmp_path, how):
    pids, all_busy = [], asyncio.Event()

    def block_thread(ctx):
        ctx.log.info("0")
        while not ctx.cancelled:
            time.sleep(0.005)

    async def run_in_child(ctx):
        ctx.log.info(f"{os.getpid()} {os.getppid()}")
        await asyncio.Event().wait()

    async def endless_query(ctx):
        async with ctx.connection("dw") as session:
            ctx.log.info("0")
            await session.execute(
                "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n FROM c) SELECT max(n) FROM c"
            )

    async def listen(event):
        if event.event == "log":
            pids.append(event.message)
            if len(pids) == 4:
                all_busy.set()

    tasks = {
        "thread": Task(block_thread),
        "program": Task(process=["sh", "-c", "sleep 999 & echo $$ $!; wait"]),
        "child": Task(
            Child(Package(name="c", tasks={"t": Task(run_in_child)}), executor="process")
        ),
        "query": Task(endless_query),
    }
    package = Package(
        name="p", max_parallel=4, connections={"dw": f"sqlite:///{tmp_path}/dw.db"}, tasks=tasks
    )
    scope = anyio.CancelScope()

    async def run_host():
        with scope:
            async with Runtime(state=tmp_path / "state.db", subscribers=[listen]) as runtime:
                await runtime.run(package)

    before = set(threading.enumerate()), asyncio.all_tasks()
    task = asyncio.create_task(run_host())
    await all_busy.wait()
    scope.cancel() if how == "anyio" else task.cancel()
    if how == "twice":
        await asyncio.sleep(0)
        task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() == (how != "anyio")
    assert (set(threading.enumerate()), asyncio.all_tasks()) == before
    assert not any(is_alive(pid) for line in pids for pid in line.split())
    async with Runtime(state=tmp_path / "state.db") as runtime:
        assert [run.status for run in await runtime.runs()] == ["cancelled"]


async def test_started_run_outlives_the_request_that_started_it(runtime):
    go = asyncio.Event()

    async def wait_for_gate(ctx):
        await go.wait()

    run = await runtime.start(Package(name="p", tasks={"t": Task(wait_for_gate)}))
    waiter = asyncio.create_task(run.wait())
    await asyncio.sleep(0)
    waiter.cancel()
    go.set()
    await run.wait()
    found = await runtime.get(run.id)
    assert [event.event async for event in found.events()] == [
        "run_started",
        "validation_started",
        "validation_finished",
        "task_started",
        "task_finished",
        "run_finished",
    ]


@pytest.mark.parametrize("has_state", [True, False])
async def test_awaited_run_events_come_from_journal(tmp_path, has_state):
    found, go = asyncio.get_running_loop().create_future(), asyncio.Event()

    async def wait_for_gate(ctx):
        found.set_result(await runtime.get(ctx.run_id))
        await go.wait()

    async with Runtime(state=tmp_path / "state.db" if has_state else None) as runtime:
        awaited = asyncio.create_task(
            runtime.run(Package(name="p", tasks={"t": Task(wait_for_gate)}))
        )
        run = await found
        go.set()
        if has_state:
            heard = [event.event async for event in run.events()]
            assert (heard[0], heard[-2:]) == ("run_started", ["task_finished", "run_finished"])
        else:
            with pytest.raises(RefusedError, match=r"begin it with start\(\)"):
                run.events()
        assert (await awaited).status == "succeeded"


async def test_host_state_is_unchanged_by_run(project_directory, runtime, capfd):
    def get_host_state():
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        loggers = [list(logging.getLogger(name).handlers) for name in (None, "packtrain")]
        return Path.cwd(), list(sys.path), handlers, loggers, structlog.is_configured()

    project_directory.write("steps.py", "def speak(ctx): ctx.log.error('hello')")
    before = get_host_state()
    await runtime.run(project_directory.write("p.yaml", "tasks: {t: {python: 'steps:speak'}}"))
    assert (get_host_state(), tuple(capfd.readouterr())) == (before, ("", ""))
    assert {path.name for path in project_directory.path.iterdir()} <= {
        "steps.py",
        "p.yaml",
        "__pycache__",
    }


async def test_failed_run_is_a_result_that_keeps_no_data_alive(runtime):
    class Big:
        pass

    references = []

    async def build(ctx):
        references.append(weakref.ref(data := Big()))
        raise ValueError(type(data).__name__)

    result = await runtime.run(Package(name="p", tasks={"t": Task(build)}))
    with pytest.raises(RunFailedError, match="p/t: ValueError: Big"):
        result.raise_for_status()
    gc.collect()
    assert references[0]() is None


async def test_tasks_and_connections_can_be_replaced(project_directory, call_recorder):
    package = """
        connections: {dw: "sqlite:///no/such/folder.db"}
        tasks:
          extract: {process: [no-such-program]}
          load: {after: [extract], sql: {connection: dw, query: CREATE TABLE t (n)}}
    """
    fakes = {"replace": {"extract": call_recorder}, "connections": {"dw": "sqlite:///dw.db"}}
    await project_directory.expect_success(package, **fakes)
    assert (call_recorder.names, project_directory.run_sql("SELECT * FROM t")) == (["extract"], [])
    for misspelt in (
        {"replace": {"extrakt": call_recorder}},
        {"connections": {"dwh": "sqlite:///x.db"}},
    ):
        with pytest.raises(RefusedError, match="did you mean"):
            await project_directory.run(package, **fakes | misspelt)


async def log_message(ctx):
    ctx.log.info("hello", name="a field that logging also has")
    ctx.log.info("x" * 100_000)


async def test_logs_go_through_the_hosts_logging(runtime, caplog):
    caplog.set_level(logging.INFO, "packtrain")
    await runtime.run(Package(name="p", tasks={"t": Task(log_message)}))
    hello, long = (record.packtrain for record in caplog.records if "fields" in record.packtrain)
    assert (hello["event"], hello["path"], list(hello["fields"])) == ("hello", "p/t", ["name"])
    assert long["event"].endswith("x... (36000 characters cut)")


async def test_logs_go_through_structlog_where_the_host_has_configured_it(runtime):
    try:
        with structlog.testing.capture_logs() as lines:
            await runtime.run(Package(name="p", tasks={"t": Task(fail)}))
    finally:
        structlog.reset_defaults()
    assert (lines[-1]["event"], lines[-1]["log_level"]) == ("run_finished", "error")


class Collector(Subscriber):
    def __init__(self):
        self.events = []

    async def handle(self, event):
        self.events.append(event)


async def run_with(subscriber, tasks):
    async with Runtime(subscribers=[subscriber]) as runtime:
        return await runtime.run(Package(name="p", tasks=tasks))


async def test_durable_subscriber_receives_predecessor_before_successor_starts():
    class Slow(Collector):
        durable = True

        async def handle(self, event):
            await asyncio.sleep(0.002)
            await super().handle(event)

    async def run_second_task(ctx):
        assert ("task_finished", "p/a") in [(event.event, event.path) for event in slow.events]

    slow = Slow()
    result = await run_with(slow, {"a": Task(log_message), "b": Task(run_second_task, after=["a"])})
    assert result.status == "succeeded"


@pytest.mark.parametrize("breaks_on", ["task_finished", "run_finished"])
async def test_durable_subscribers_failure_fails_the_run(call_recorder, breaks_on):
    class Broken(Collector):
        durable = True

        async def handle(self, event):
            assert event.event != breaks_on

    result = await run_with(
        Broken(), {"a": Task(call_recorder), "b": Task(call_recorder, after=["a"])}
    )
    assert (result.status, "Broken could not record" in result.error.message) == ("failed", True)
    assert call_recorder.names == (["a"] if breaks_on == "task_finished" else ["a", "b"])


@pytest.mark.parametrize("error", ["raises", "stalls"])
async def test_observer_error_is_logged_and_does_not_fail_run(call_recorder, caplog, error):
    class Troubled(Subscriber):
        deadline = 0.01

        async def handle(self, event):
            assert error == "stalls"
            await asyncio.Event().wait()

    assert (await run_with(Troubled(), {"a": Task(call_recorder)})).status == "succeeded"
    assert [record.packtrain["subscriber"] for record in caplog.records] == ["Troubled"]


@pytest.mark.parametrize("policy", ["wait", "drop"])
async def test_full_queue_blocks_publisher_or_reports_dropped_events(policy):
    finished = asyncio.Event()

    class Late(Collector):
        when_full = policy

        async def handle(self, event):
            if policy == "drop":
                await finished.wait()
            await super().handle(event)

    def log_messages(ctx):
        for number in range(QUEUE_SIZE * 2):
            ctx.log.debug(str(number))

    async def finish(ctx):
        await ctx.log.wait_for_capacity()
        finished.set()

    await run_with(late := Late(), {"t": Task(log_messages), "end": Task(finish, after=["t"])})
    lines = [event.message for event in late.events if event.event == "log"]
    numbers = [int(line) for line in lines if line.isdigit()]
    assert numbers == sorted(numbers)
    assert (len(numbers) == QUEUE_SIZE * 2) == (policy == "wait")
    assert any(line.endswith("events were dropped") for line in lines) == (policy == "drop")
    assert late.events[-1].event == "run_finished"


async def test_context_of_finished_task_rejects_new_work(runtime, tmp_path):
    kept = []

    async def keep(ctx):
        kept.append(ctx)

    connections = {"dw": f"sqlite:///{tmp_path}/dw.db"}
    await runtime.run(Package(name="p", connections=connections, tasks={"t": Task(keep)}))
    with pytest.raises(TaskError, match="task that has ended"):
        await kept[0].stage_file(tmp_path / "late.txt")
    with pytest.raises(TaskError, match="task that has ended"):
        await kept[0].connection("dw").__aenter__()
    assert not list(tmp_path.glob(".*"))
