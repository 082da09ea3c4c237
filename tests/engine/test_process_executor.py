"""Behaviour specific to child packages under the process executor."""

import json
import os
import signal
import subprocess
import threading
import time

import pytest

from packtrain import Child, Foreach, Package, Project, Runtime, Task
from support.processes import is_alive, wait_until
from support.project_directory import COMMAND


def build_process_child(action, **keys):
    return Task(Child(Package(name="child", tasks={"t": Task(action)}), executor="process"), **keys)


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
@pytest.mark.parametrize(
    ("die", "ending"),
    [
        (lambda: os._exit(7), "exited with status 7"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
    ],
)
async def test_child_crash_fails_only_calling_task(
    runtime, call_recorder, start_method, die, ending
):
    def crash_process(ctx):
        os.write(2, b"last words\n")
        die()

    tasks = {
        "call": build_process_child(crash_process),
        "after": Task(call_recorder, after=[{"task": "call", "outcome": "failure"}]),
        "beside": build_process_child(lambda ctx: None),
    }
    executors = {"process": {"start_method": start_method}}
    project = Project(name="x", executors=executors, packages=[Package(name="p", tasks=tasks)])
    result = await runtime.run(project)
    assert (
        result.tasks["call"].error.message
        == f"the child process {ending}; its last output:\nlast words"
    )
    assert (call_recorder.names, result.tasks["beside"].status) == (["after"], "succeeded")


async def test_child_prints_are_logged_without_errors(runtime):
    def print_output(ctx):
        os.write(1, bytes(range(256)) * 2000 + b"\n")
        print("the end")
        ctx.variables["n"] = 1

    run = await runtime.start(
        Package(name="p", variables={"n": 0}, tasks={"call": build_process_child(print_output)})
    )
    lines = [event async for event in run.events() if event.event == "log"]
    assert (lines[-1].path, lines[-1].message) == ("p/call/child/t", "the end")
    assert (await run.wait()).variables["n"] == 1


async def test_blocking_call_that_outlives_its_timeout_is_killed_before_the_retry(
    runtime, tmp_path
):
    def block_process(ctx):
        if (tmp_path / "pid").exists():
            assert not is_alive(int((tmp_path / "pid").read_text()))
            return
        (tmp_path / "pid").write_text(str(os.getpid()))
        time.sleep(3600)

    tasks = {
        "warm": build_process_child(lambda ctx: None),
        "call": build_process_child(block_process, timeout=1, retries=1, after=["warm"]),
    }
    project = Project(
        name="x", executors={"process": {"grace": 0}}, packages=[Package(name="p", tasks=tasks)]
    )
    result = await runtime.run(project)
    assert (result.status, result.tasks["call"].attempts) == ("succeeded", 2)


async def test_child_count_is_bounded_while_waiting_for_database(runtime, sqlite_database):
    async def write(ctx):
        async with ctx.connection("dw") as session:
            await session.execute("CREATE TABLE IF NOT EXISTS t (n INT)")

    tasks = {f"c{n}": build_process_child(write) for n in range(12)}
    run = await runtime.start(
        Package(name="p", max_parallel=2, connections={"dw": sqlite_database.url}, tasks=tasks)
    )
    alive = most = 0
    async for event in run.events():
        if getattr(event, "kind", "") == "child":
            alive += 1 if event.event == "task_started" else -1
            most = max(most, alive)
    assert ((await run.wait()).status, most) == ("succeeded", 2)


async def test_serialization_error_names_value(tmp_path):
    package = Package(
        name="p",
        variables={"lock": threading.Lock()},
        tasks={
            "variable": build_process_child(lambda ctx: ctx.variables["lock"]),
            "resource": build_process_child(lambda ctx: ctx.resources["pool"]),
        },
    )
    async with Runtime(resources={"pool": 1}) as runtime:
        result = await runtime.run(package)
    assert "cannot be sent to another process" in result.tasks["variable"].error.message
    assert "stays in the host's process" in result.tasks["resource"].error.message


async def test_runtime_close_leaves_no_process():
    def record_call(ctx):
        ctx.variables.update("pids", lambda pids: [*pids, os.getpid(), os.getppid()])

    loop = Task(
        Foreach(items=[1, 2, 3], parallel=True, tasks={"call": build_process_child(record_call)})
    )
    async with Runtime() as runtime:
        result = await runtime.run(Package(name="p", variables={"pids": []}, tasks={"loop": loop}))
    assert len(pids := set(result.variables["pids"])) == 4
    assert os.getpid() not in pids  # the host was not forked
    assert not any(map(is_alive, pids))


def test_child_process_exits_with_parent_while_holding_gil(project_directory):
    project_directory.write(
        "steps.py",
        """
        import os, re, time
        def spin(ctx):
            ctx.log.info("pids", pids=[os.getpid(), os.getppid()])
            ctx.variables.get("round trip")
            re.match("(a*)*b", "a" * 99)
        """,
    )
    project_directory.write("child.yaml", "tasks: {t: {python: 'steps:spin'}}")
    file = project_directory.write(
        "p.yaml", "tasks: {call: {package: {name: child, executor: process}}}"
    )
    with subprocess.Popen([*COMMAND, "run", file, "--json"], stdout=subprocess.PIPE) as parent:
        pids = next(e for e in map(json.loads, parent.stdout) if e["event"] == "log")["fields"][
            "pids"
        ]
        parent.kill()
    wait_until(lambda: not any(map(is_alive, pids)))


async def test_concurrent_child_failures_leave_capacity_for_handler_child(runtime):
    handlers = {"error": {"tasks": {"alert": build_process_child(lambda ctx: None)}}}
    tasks = {name: build_process_child(lambda ctx: 1 / 0) for name in "ab"}
    result = await runtime.run(Package(name="p", max_parallel=1, tasks=tasks, handlers=handlers))
    assert [t.status for path, t in result.tasks.items() if path.endswith("/alert")] == [
        "succeeded"
    ] * 2
