"""Workers and parents that are killed, retired or suspended."""

import asyncio
import json
import os
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from packtrain import Child, Package, Project, Task
from support.cluster import get_worker_name
from support.processes import is_alive, wait_until
from support.project_directory import COMMAND

CALL = "{package: {name: child, executor: dask}, retries: 1}"


def signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def suspend_processes(pids):
    signal_all(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(pids, signal.SIGCONT)


async def test_loop_completes_once_despite_killed_and_retired_workers(
    write_project, project_directory, cluster, persistent_runtime
):
    cluster.scale_to(3)
    project_directory.run_sql("CREATE TABLE t (item INT)")
    target = write_project(
        f"""
        max_parallel: 8
        tasks:
          each: {{foreach: {{items: {list(range(200))}, parallel: true, tasks: {{call: {CALL}}}}}}}
        """,
        """
        tasks:
          first: {python: "steps:work"}
          second: {after: [first], python: "steps:work"}
        """,
        """
        import asyncio

        async def work(ctx):
            item, task = ctx.variables["item"], ctx.path.rpartition("/")[2]
            with ctx.locate("starts.txt").open("a") as starts:
                starts.write(f"{item} {task}\\n")
            if task == "first":
                return
            if item in (40, 120) and not ctx.locate(f"{item}.seen").exists():
                from support.cluster import get_worker_name

                ctx.locate(f"{item}.seen").touch()
                ctx.log.info("kill" if item == 40 else "retire", on=get_worker_name())
                while item == 40 or not ctx.locate("retired").exists():
                    await asyncio.sleep(0.01)
            (await ctx.stage_file("lines.txt", append=True)).write_text(f"{item}\\n")
            async with ctx.connection("dw") as session:
                await session.execute("INSERT INTO t VALUES (?)", [item])
        """,
        preload=["packtrain_sql.sqlite"],
    )
    run = await persistent_runtime.start(target)
    events = []
    async for event in run.events():
        events.append(event)
        if event.event == "log" and event.message == "kill":
            cluster.kill(event.fields["on"])
        elif event.event == "log" and event.message == "retire":
            async with cluster.open_client() as client:
                await client.retire_workers(names=[retired := event.fields["on"]])
            (project_directory / "retired").touch()
    (await run.wait()).raise_for_status()
    cluster.workers[retired].wait(60)

    assert project_directory.run_sql("SELECT item FROM t ORDER BY item") == [
        (item,) for item in range(200)
    ]
    assert sorted(map(int, project_directory.read("lines.txt").split())) == list(range(200))
    finished = set()
    starts = Counter()
    for event in (event for event in events if getattr(event, "kind", "") == "python"):
        if event.event == "task_started":
            assert event.path not in finished
            starts[event.path] += 1
        elif event.status == "succeeded":
            finished.add(event.path)
    start_counts = Counter(project_directory.read("starts.txt").splitlines())
    assert (len(finished), len(start_counts)) == (400, 400)
    assert [
        start_counts[f"{item} {task}"] for item in (40, 120) for task in ("first", "second")
    ] == [
        1,
        2,
        1,
        1,
    ]
    for line, start_count in start_counts.items():
        item, task = line.split()
        assert (
            start_count <= starts[f"main/each[{int(item) + 1}]/call/child/{task}"]
        )  # Dask added none
    causes = [event.error.message for event in events if event.event == "task_retrying"]
    assert len(set(causes)) == 1  # those on the retired worker had time to finish
    assert causes[0].endswith("was lost: its connection closed")
    assert not list(project_directory.path.glob(".lines*"))


async def test_lost_child_without_retries_is_resumable(
    write_project, project_directory, cluster, persistent_runtime
):
    target = write_project(
        "tasks: {call: {package: {name: child, executor: dask}}}",
        "tasks: {one: {python: 'steps:record_task'}, two: {after: [one], python: 'steps:hang'}}",
        """
        import os, time
        from support.cluster import get_worker_name

        def record_task(ctx):
            with ctx.locate("ran.txt").open("a") as ran:
                ran.write(ctx.path[-3:] + " ")

        def hang(ctx):
            record_task(ctx)
            ctx.log.info(get_worker_name(), pid=os.getpid())
            time.sleep(3600)
        """,
    )
    run = await persistent_runtime.start(target)
    log_event = await anext(event async for event in run.events() if event.event == "log")
    cluster.kill(log_event.message)
    error = (await run.wait()).error
    assert error.path == "main/call/child/two"
    assert error.message.startswith("the Dask worker tcp://127.0.0.1:")
    wait_until(lambda: not is_alive(log_event.fields["pid"]))

    project_directory.write("steps.py", project_directory.read("steps.py").replace("3600", "0"))
    (await persistent_runtime.resume(run.id)).raise_for_status()
    assert project_directory.read("ran.txt") == "one two two "


async def unregister_worker(cluster, name):
    """Remove the worker `name`, as the scheduler does when its `worker-ttl` expires."""
    async with cluster.open_client() as client:
        workers = (await client.scheduler.identity())["workers"]
        (address,) = [address for address, info in workers.items() if info["name"] == name]
        await client.scheduler.unregister(address=address, stimulus_id="silent")


async def test_lost_worker_commits_nothing_after_sigcont(
    write_project, project_directory, cluster, runtime
):
    project_directory.run_sql("CREATE TABLE t (who TEXT)")
    target = write_project(
        f"variables: {{who: ''}}\ntasks: {{call: {CALL}}}",
        "tasks: {t: {python: 'steps:work'}}",
        """
        import asyncio, os
        from support.cluster import get_worker_name

        async def wait_for_file(file):
            while not file.exists():
                await asyncio.sleep(0.01)

        async def work(ctx):
            who = "retry" if ctx.locate("begun").exists() else "zombie"
            ctx.locate("begun").touch()
            async with ctx.connection("dw") as session:
                await session.execute("INSERT INTO t VALUES (?)", [who])
            (staged := await ctx.stage_file("out.txt")).write_text(who)
            ctx.log.info(who, on=get_worker_name(), pid=os.getpid())
            await wait_for_file(ctx.locate("woke" if who == "retry" else "wake"))
            if who == "zombie":
                staged.write_text("zombie again")
                ctx.locate("woke").touch()
            ctx.variables["who"] += who
        """,
        lost_after=2,
    )
    run = await runtime.start(target)
    events = run.events()
    zombie = await anext(event async for event in events if event.event == "log")
    with suspend_processes(cluster.list_worker_processes(name := zombie.fields["on"])):
        await unregister_worker(cluster, name)
        retrying = await anext(event async for event in events if event.event == "task_retrying")
        await anext(event async for event in events if event.event == "log")
        (project_directory / "wake").touch()
        os.kill(zombie.fields["pid"], signal.SIGCONT)
        await asyncio.to_thread(wait_until, (project_directory / "woke").exists)
    result = await run.wait()
    assert retrying.error.message.endswith("was lost: it was silent for 2s")
    assert (result.variables["who"], project_directory.read("out.txt")) == ("retry", "retry")
    assert project_directory.run_sql("SELECT * FROM t") == [("retry",)]
    wait_until(lambda: not is_alive(zombie.fields["pid"]))
    cluster.kill(name)


async def test_lost_worker_starts_no_task_after_sigcont(cluster, runtime, tmp_path):
    """The request for its second task waits in the socket of a suspended process."""
    location = {}

    async def run_first_task(ctx):
        ctx.variables["location"] = {"pid": os.getpid(), "on": get_worker_name()}

    async def suspend_child(ctx):
        location.update(ctx.variables["location"])
        os.kill(location["pid"], signal.SIGSTOP)

    async def run_second_task(ctx):
        (tmp_path / "started").touch()

    tasks = {
        "one": Task(run_first_task),
        "two": Task(run_second_task, after=["one"], disabled=suspend_child),
    }
    call = Task(Child(Package(name="child", tasks=tasks), executor="dask"))
    main = Package(name="p", variables={"location": {"type": "object"}}, tasks={"call": call})
    executors = {"dask": {"address": cluster.address, "lost_after": 2}}
    run = await runtime.start(Project(name="x", executors=executors, packages=[main]))
    await anext(event async for event in run.events() if event.path.endswith("two"))
    await asyncio.sleep(0.1)  # too short a wait here or below could only hide a bug
    with suspend_processes([cluster.workers[location["on"]].pid]):
        assert "was silent" in (await run.wait()).error.message
        os.kill(location["pid"], signal.SIGCONT)
        await asyncio.sleep(0.2)
    wait_until(lambda: not is_alive(location["pid"]))
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_child_exits_when_parent_is_killed_or_suspended(write_project, signal_number):
    target = write_project(
        "tasks: {call: {package: {name: child, executor: dask}}}",
        "tasks: {t: {python: 'steps:spin'}}",
        """
        import os, re

        def spin(ctx):
            ctx.log.info("spinning", pid=os.getpid())
            ctx.variables.get("round trip")
            re.match("(a*)*b", "a" * 99)
        """,
        lost_after=2 if signal_number == signal.SIGSTOP else 3600,
    )
    with subprocess.Popen([*COMMAND, "run", target, "--json"], stdout=subprocess.PIPE) as parent:
        try:
            log_event = next(
                event for event in map(json.loads, parent.stdout) if event["event"] == "log"
            )
            parent.send_signal(signal_number)
            wait_until(lambda: not is_alive(log_event["fields"]["pid"]))
        finally:
            parent.kill()
