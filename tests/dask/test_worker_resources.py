"""How children share the workers' threads, the project's Python and its files."""

import asyncio
import os
import time
from pathlib import Path

import pytest

from packtrain import Child, Foreach, Package, Task
from support.cluster import get_worker_name
from support.processes import is_alive

pytestmark = pytest.mark.usefixtures("dask_by_default")


def create_dask_call(tasks, **keywords):
    return Task(Child(Package(name="child", tasks=tasks), executor="dask"), **keywords)


def create_loop_package(count, call, **keywords):
    loop = Task(Foreach(items=list(range(count)), parallel=True, tasks={"call": call}))
    return Package(name="p", max_parallel=count, tasks={"each": loop}, **keywords)


async def test_nested_children_do_not_exhaust_worker_threads(runtime):
    count = Task(set={"n": "@n + 1"})
    call = create_dask_call({"count": count})
    for _ in range(4):
        call = create_dask_call({"down": call, "count": Task(set={"n": "@n + 1"}, after=["down"])})
    assert (await runtime.run(create_loop_package(2, call, variables={"n": 0}))).variables[
        "n"
    ] == 10


async def test_idle_children_release_their_threads(runtime, tmp_path):
    """All four must have arrived, on two threads, before any can continue."""

    def arrive(ctx):
        if ctx.variables.update("arrived", lambda n: n + 1) == 4:
            (tmp_path / "all").touch()

    wait = Task(
        wait={"file": str(tmp_path / "all"), "every": "10ms", "stable_for": 0}, after=["arrive"]
    )
    call = create_dask_call({"arrive": Task(arrive), "wait": wait})
    (await runtime.run(create_loop_package(4, call, variables={"arrived": 0}))).raise_for_status()


async def test_resumed_child_reacquires_its_thread(runtime):
    """Two children continue after a wait, on the two threads, and then two more are called."""

    async def work(ctx):
        async with ctx.idle():
            await asyncio.sleep(0.4)
        ctx.variables.update("working", lambda workers: [*workers, get_worker_name()])
        await asyncio.sleep(0.5)
        ctx.variables.update("done", lambda workers: [*workers, get_worker_name()])

    async def wait_for_both_children(ctx):
        while len(ctx.variables["working"]) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def check_thread_is_free(ctx):
        worker_name = get_worker_name()
        assert ctx.variables["working"].count(worker_name) == ctx.variables["done"].count(
            worker_name
        )

    tasks = {f"early{n}": create_dask_call({"t": Task(work)}) for n in "12"} | {
        "both": Task(wait_for_both_children)
    }
    tasks |= {
        f"late{n}": create_dask_call({"t": Task(check_thread_is_free)}, after=["both"])
        for n in "12"
    }
    variables = {"working": [], "done": []}
    result = await runtime.run(Package(name="p", max_parallel=5, variables=variables, tasks=tasks))
    result.raise_for_status()


async def test_children_waiting_for_a_lock_release_threads_to_its_holder(runtime, sqlite_database):
    sqlite_database.run_sql("CREATE TABLE t (n INT)")
    insert = {"connection": "dw", "query": "INSERT INTO t VALUES (1)"}
    helper = create_dask_call({"t": Task(wait=0)}, transaction="not_supported", after=["insert"])
    holder = Package(
        name="holder", transaction="required", tasks={"insert": Task(sql=insert), "helper": helper}
    )
    call = Task(Child(holder, executor="dask"))
    (
        await runtime.run(create_loop_package(3, call, connections={"dw": sqlite_database.url}))
    ).raise_for_status()
    assert sqlite_database.run_sql("SELECT count(*) FROM t") == [(3,)]


async def test_cancel_empties_the_cluster_queue(runtime, cluster):
    async def hang(ctx):
        ctx.log.info("hanging")
        await asyncio.Event().wait()

    run = await runtime.start(create_loop_package(10, create_dask_call({"t": Task(hang)})))
    await anext(event async for event in run.events() if event.event == "log")
    run.cancel()
    assert (await run.wait()).status == "cancelled"
    async with cluster.open_client() as client, asyncio.timeout(20):
        busy = True
        while busy:
            busy = any(
                (await client.run(lambda dask_worker: len(dask_worker.active_keys))).values()
            )


async def test_task_that_ignores_cancel_is_killed_on_its_worker(write_project, runtime):
    target = write_project(
        "tasks: {call: {package: {name: child, executor: dask}}}",
        "tasks: {t: {python: 'steps:stuck'}}",
        "import os, time\ndef stuck(ctx): print(os.getpid()); time.sleep(3600)",
        grace=0,
    )
    run = await runtime.start(target)
    log_event = await anext(event async for event in run.events() if event.event == "log")
    run.cancel()
    assert (await run.wait()).status == "cancelled"
    assert not is_alive(int(log_event.message))


async def test_child_crash_fails_caller_but_not_the_worker(runtime, cluster):
    def crash(ctx):
        os.write(2, b"x" * 300_000 + b"\n" * 20 + b"noise\n" * 9 + b"last words\n")
        os._exit(7)

    message = (
        await runtime.run(create_loop_package(1, create_dask_call({"t": Task(crash)})))
    ).error.message
    assert message.startswith("on the Dask worker tcp://127.0.0.1:")
    assert "the child process exited with status 7; its last output:\nnoise" in message
    assert message.endswith("last words")
    assert all(worker.poll() is None for worker in cluster.workers.values())


async def test_large_values_and_log_bursts_arrive_complete_and_in_order(runtime):
    def work(ctx):
        ctx.variables["text"] += "!"
        for n in range(3_000):
            ctx.log.info(str(n))

    text = os.urandom(5_000_000).hex()
    run = await runtime.start(
        create_loop_package(1, create_dask_call({"t": Task(work)}), variables={"text": text})
    )
    lines = [event.message async for event in run.events() if event.event == "log"]
    assert lines == [str(n) for n in range(3_000)]
    assert (await run.wait()).variables["text"] == text + "!"


async def test_project_python_is_sent_and_cached_by_digest(
    write_project, project_directory, cluster, runtime
):
    target = write_project(
        "variables: {word: '', file: ''}\ntasks: {call: {package: {name: child, executor: dask}}}",
        "tasks: {t: {python: 'steps:report_source'}}",
        """
        from shared import words

        def report_source(ctx):
            ctx.variables["word"], ctx.variables["file"] = words.WORD, __file__
        """,
    )
    copies = []
    for word in ("old", "new", "old"):
        project_directory.write("shared/words.py", f"WORD = '{word}'")
        result = await runtime.run(target)
        assert result.variables["word"] == word
        copies.append(Path(result.variables["file"]).parent)
    assert copies[0].name == copies[2].name != copies[1].name
    assert copies[0].is_relative_to(cluster.directory)
    assert not list(copies[0].rglob("*.yaml"))


async def test_worker_does_not_inherit_parent_environment(runtime, monkeypatch):
    def check_environment(ctx):
        assert "PARENTS_PASSWORD" not in os.environ

    monkeypatch.setenv("PARENTS_PASSWORD", "hunter2")
    (
        await runtime.run(create_loop_package(1, create_dask_call({"t": Task(check_environment)})))
    ).raise_for_status()


async def test_stage_file_keeps_target_without_shared_directory(runtime, tmp_path, monkeypatch):
    async def write(ctx):
        (await ctx.stage_file(tmp_path / "out.txt")).write_text("new")

    # On one file system, this simulates a worker that cannot see the parent's file.
    monkeypatch.setattr(
        "packtrain.executors.parent.remote_worker._create_attempt_file", lambda file: None
    )
    (tmp_path / "out.txt").write_text("old")
    result = await runtime.run(create_loop_package(1, create_dask_call({"t": Task(write)})))
    assert "mount one shared file system" in result.error.message
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


async def test_flow_commits_tables_and_files_in_child_transaction(
    write_project, project_directory, runtime
):
    project_directory.run_sql("CREATE TABLE t (id INT)")
    project_directory.write("in.csv", "id\n1\n2\n")
    target = write_project(
        "tasks: {each: {foreach: {items: [a, b], tasks: {call: {package: {name: child, executor: dask}}}}}}",
        """
        transaction: required
        tasks:
          copy:
            flow:
              rows: {read: {file: in.csv, columns: {id: int}}}
              table: {write: {connection: dw, table: t}}
              file: {input: rows, write: {file: out/all.csv, mode: append}}
          fail: {after: [copy], disabled: {expr: '@item == "a"'}, process: ["false"]}
        """,
    )
    assert (await runtime.run(target)).error.path == "main/each[2]/call/child/fail"
    assert project_directory.run_sql("SELECT id FROM t") == [(1,), (2,)]
    assert [file.read_text().split() for file in (project_directory / "out").iterdir()] == [
        ["id", "1", "2"]
    ]


async def test_children_waiting_for_the_cluster_respect_max_parallel(runtime, cluster):
    def occupy(file):
        while not file.exists():
            time.sleep(0.01)

    tasks = {f"call{n}": create_dask_call({"t": Task(wait=0)}) for n in range(6)}
    async with cluster.open_client() as client:
        blocking_futures = client.map(
            occupy, [release := cluster.directory / "release"] * 2, pure=False
        )
        try:
            run = await runtime.start(Package(name="p", max_parallel=2, tasks=tasks))
            await asyncio.sleep(1)  # too short a wait could only hide a bug
        finally:
            release.touch()
        await client.gather(blocking_futures)
    calls = [event.event async for event in run.events() if getattr(event, "kind", "") == "package"]
    assert ((await run.wait()).status, calls.index("task_finished")) == ("succeeded", 2)
