"""One suite of child behaviour, under every executor."""

import asyncio
import os
import threading
from pathlib import Path

import pytest

from packtrain import Child, Expr, Foreach, Package, Project, Runtime, Sequence, Task
from support.actions import fail
from support.processes import is_alive


@pytest.fixture
def call(executor):
    def call(package, parameters=None, **keys):
        return Task(Child(package, executor=executor, parameters=parameters), **keys)

    return call


async def collect(runtime, package, **request):
    run = await runtime.start(package, **request)
    return [event async for event in run.events()], await run.wait()


async def test_child_package_is_found_by_name_or_file(project_directory, runtime, executor):
    child = "parameters: {word: ''}\ntasks: {add: {python: 'actions:add'}}"
    project_directory.write("project/project.yaml", "main: parent")
    project_directory.write("project/packages/inside.yaml", child)
    project_directory.write("elsewhere/outside.yaml", child)
    for location in ("project", "elsewhere"):
        project_directory.write(
            f"{location}/actions.py",
            f"def add(ctx): ctx.variables.update('seen', lambda s: s + ctx.parameters['word'] + '{location}')",
        )
    project_directory.write(
        "project/packages/parent.yaml",
        f"""
        variables: {{seen: "", next: ../elsewhere/outside.yaml}}
        tasks:
          a: {{package: {{name: inside, parameters: {{word: "1"}}, executor: {executor}}}}}
          b:
            after: [a]
            package: {{file: {{expr: "@next"}}, parameters: {{word: "2"}}, executor: {executor}}}
        """,
    )
    result = await runtime.run(project_directory / "project")
    assert result.variables["seen"] == "1project2elsewhere"
    assert result.tasks["parent/b/outside/add"].status == "succeeded"


async def test_caller_receives_child_result_and_first_cause(runtime, call, call_recorder):
    child = Package(name="child", tasks={"bad": Task(fail)})
    handlers = {
        event: {"tasks": {event: Task(call_recorder)}} for event in ("error", "task_failed")
    }
    tasks = {"call": call(child), "then": Task(call_recorder, after=["call"])}
    result = await runtime.run(Package(name="p", tasks=tasks, handlers=handlers))
    assert (result.tasks["call"].status, result.error.path) == ("failed", "p/call/child/bad")
    assert result.error.message == "RuntimeError: broken"
    assert "actions.py" in result.error.traceback
    assert call_recorder.names == ["error", "task_failed", "task_failed"]


async def test_binding_is_a_copy_of_the_nearest_variable(runtime, call):
    child = Package(
        name="child",
        parameters={"days": 0, "unbound": "kept"},
        tasks={"t": Task(set={"seen": "(DT_WSTR,9)@days + @unbound"})},
    )
    tasks = {"call": call(child, {"days": Expr("@n")}, variables={"n": 31})}
    result = await runtime.run(Package(name="p", variables={"n": 1, "seen": ""}, tasks=tasks))
    assert result.variables == {"n": 1, "seen": "31kept"}


@pytest.mark.parametrize(
    ("parent_sensitive", "child_sensitive", "runs"),
    [(True, True, True), (False, True, True), (False, False, True), (True, False, False)],
)
async def test_sensitive_value_needs_a_sensitive_parameter(
    runtime, call, parent_sensitive, child_sensitive, runs
):
    def record_state(ctx):
        assert ctx.parameters["key"] == "HUNTER2"

    child = Package(
        name="child",
        parameters={"key": {"sensitive": child_sensitive}},
        tasks={"t": Task(record_state)},
    )
    parent = Package(
        name="p",
        parameters={"password": {"default": "hunter2", "sensitive": parent_sensitive}},
        variables={"loud": ""},
        tasks={
            "derive": Task(set={"loud": "UPPER(@password)"}),
            "call": call(child, {"key": Expr("@loud")}, after=["derive"]),
        },
    )
    result = await runtime.run(parent)
    assert result.status == ("succeeded" if runs else "failed")
    assert runs or "plain parameter 'key'" in result.error.message


async def test_child_shares_copies_or_shadows_its_callers_variables(runtime, call):
    def change_variable(ctx):
        for name in ("undeclared", "inherited", "shadowed", "copy"):
            ctx.variables[name] += 1
        ctx.variables["report"] = [ctx.variables["shadowed"], ctx.variables["copy"]]

    variables = {
        "inherited": {"value": 0, "inherit": True},
        "shadowed": 0,
        "copy": {"type": "int", "from_parent": "original"},
    }
    child = Package(name="child", variables=variables, tasks={"t": Task(change_variable)})
    shared = dict.fromkeys(("undeclared", "inherited", "shadowed", "original"), 10)
    parent = Package(name="p", variables=shared | {"report": []}, tasks={"call": call(child)})
    result = await runtime.run(parent)
    assert result.variables == shared | {"undeclared": 11, "inherited": 11, "report": [1, 11]}


async def test_child_repeats_task_by_count_from_parent(project_directory, executor):
    project_directory.write(
        "child.yaml",
        """
        variables: {days: {type: int, from_parent: days_in_month}, day: 0}
        tasks:
          each:
            for: {while: "@day < @days", step: "@day = @day + 1", tasks: {t: {set: {done: "@done + 1"}}}}
        """,
    )
    result = await project_directory.expect_success(f"""
        variables: {{days_in_month: 0, done: 0}}
        tasks:
          count: {{set: {{days_in_month: 'DAY(DATEADD("d", -1, (DT_DBDATE)"2028-03-01"))'}}}}
          call: {{after: [count], package: {{name: child, executor: {executor}}}}}
    """)
    assert result.variables["done"] == 29


async def test_child_works_on_rows_that_its_parent_extracted(project_directory, executor):
    project_directory.write(
        "child.yaml",
        "tasks: {each: {foreach: {rows: rows, as: [n], tasks: {add: {set: {total: '@total + @n'}}}}}}",
    )
    result = await project_directory.expect_success(f"""
        connections: {{dw: "sqlite:///dw.db"}}
        variables: {{rows: {{type: object}}, total: 0}}
        tasks:
          extract: {{sql: {{connection: dw, query: SELECT 3 AS n UNION SELECT 4, rows: rows}}}}
          call: {{after: [extract], package: {{name: child, executor: {executor}}}}}
    """)
    assert result.variables["total"] == 7


@pytest.mark.parametrize(
    ("child_logs", "caller_logs", "recorded"),
    [("disabled", "inherit", True), ("enabled", "disabled", False), ("inherit", "enabled", True)],
)
async def test_child_log_is_recorded_if_caller_logs(
    runtime, call, child_logs, caller_logs, recorded
):
    speak = Task(lambda ctx: ctx.log.info("hello", n=1))
    child = Package(name="child", logging=child_logs, tasks={"t": speak})
    events, _ = await collect(
        runtime, Package(name="p", tasks={"call": call(child, logging=caller_logs)})
    )
    lines = [(e.path, e.message, e.fields) for e in events if e.event == "log"]
    assert lines == [("p/call/child/t", "hello", {"n": 1})] * recorded


async def test_updates_are_atomic_across_children(runtime, call):
    def count(ctx):
        for _ in range(50):
            ctx.variables.update("n", lambda n: n + 1)
        if ctx.variables["item"] == 3:
            raise RuntimeError

    child = Package(name="child", tasks={"a": Task(count), "b": Task(set={"n": "@n + 1000"})})
    loop = Foreach(
        items=[1, 2, 3, 4], parallel=True, tasks={"call": call(child, allow_failure=True)}
    )
    result = await runtime.run(Package(name="p", variables={"n": 0}, tasks={"loop": Task(loop)}))
    assert result.variables["n"] == 4150


async def test_children_nest_within_a_limit_of_one(runtime, call):
    package = Package(name="leaf", tasks={"t": Task(set={"n": "@n + 1"})})
    for name in ("inner", "outer"):
        package = Package(name=name, tasks={"a": call(package), "b": call(package)})
    top = Package(name="p", max_parallel=1, variables={"n": 0}, tasks={"call": call(package)})
    assert (await runtime.run(top)).variables["n"] == 4


async def test_child_can_lower_the_limit_and_starts_only_when_it_can_work(runtime, call):
    child = Package(name="child", max_parallel=1, tasks={n: Task(wait="5ms") for n in "abc"})
    parent = Package(name="p", max_parallel=2, tasks={f"c{n}": call(child) for n in range(8)})
    events, result = await collect(runtime, parent)
    open_paths, peaks = set(), []
    for event in events:
        if event.event in ("task_started", "task_finished"):
            open_paths ^= {(event.kind, event.path)}
            working = [path.rpartition("/")[0] for kind, path in open_paths if kind == "wait"]
            assert len(working) == len(set(working)) <= 2
            peaks.append(sum(kind == "child" for kind, _ in open_paths))
    assert result.status == "succeeded"
    assert max(peaks) <= 4


async def test_child_retry_resumes_from_failed_task(runtime, call, tmp_path):
    def fail_transiently(ctx):
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise RuntimeError

    tasks = {"count": Task(set={"n": "@n + 1"}), "flaky": Task(fail_transiently, after=["count"])}
    child = Package(name="child", tasks=tasks)
    result = await runtime.run(
        Package(name="p", variables={"n": 0}, tasks={"call": call(child, retries=1)})
    )
    assert (result.status, result.variables["n"]) == ("succeeded", 1)


async def test_cancel_reaches_every_descendant(runtime, call, tmp_path):
    async def block_forever(ctx):
        try:
            ctx.log.info("hanging")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            (tmp_path / "cleaned").touch()

    inner = Package(name="inner", tasks={"hang": Task(block_forever)})
    outer = Package(name="outer", tasks={"call": call(inner)})
    run = await runtime.start(Package(name="p", tasks={"call": call(outer)}))
    async for event in run.events():
        if event.event == "log":
            run.cancel()
    result = await run.wait()
    assert {result.status, *(task.status for task in result.tasks.values())} == {"cancelled"}
    assert (tmp_path / "cleaned").exists()


async def test_child_is_validated_when_it_is_called(project_directory, executor):
    project_directory.write(
        "child.yaml", "tasks: {first: {wait: 0}, bad: {after: [first], process: [no-such]}}"
    )
    message = await project_directory.expect_failure(
        f"tasks: {{call: {{package: {{name: child, executor: {executor}}}}}}}"
    )
    assert "validation failed: the program 'no-such'" in message
    assert project_directory.started == ["main/call", "main/call/child"]


async def test_child_runs_in_parent_process_only_with_coroutine_executor(runtime, call, executor):
    def record_call(ctx):
        ctx.variables.update("pids", lambda pids: [*pids, os.getpid()])

    nested = Task(Child(Package(name="nested", tasks={"t": Task(record_call)})))
    child = Package(name="child", tasks={"t": Task(record_call), "nested": nested})
    result = await runtime.run(
        Package(name="p", variables={"pids": []}, tasks={"call": call(child)})
    )
    (pid,) = set(result.variables["pids"])
    assert (pid == os.getpid()) == is_alive(pid) == (executor == "coroutine")


def build_recursive_package(work, **keys):
    """Build a package that pops one item and recurses while it processes that item."""

    def fill(ctx):
        ctx.variables["queue"] = list(range(ctx.parameters["count"]))

    def pop(ctx):
        queue = ctx.variables["queue"]
        ctx.variables["is_empty"] = not queue
        ctx.variables["item"] = queue[0] if queue else None
        ctx.variables["queue"] = queue[1:]

    both = {"again": Task(Child("worklist", parameters={"first": False})), "work": Task(work)}
    return Package(
        name="worklist",
        parameters={"first": True, "count": 0},
        variables={"queue": {"value": [], "inherit": True}, "item": 0, "is_empty": False},
        tasks={
            "fill": Task(fill, disabled="!@first"),
            "pop": Task(pop, after=["fill"]),
            "both": Task(Sequence(tasks=both), after=["pop"], disabled="@is_empty"),
        },
        **keys,
    )


async def test_recursive_package_starts_all_work_without_waiting(persistent_runtime):
    all_started, seen = asyncio.Barrier(500), []

    async def do_work(ctx):
        await all_started.wait()
        seen.append(ctx.variables["item"])

    result = await persistent_runtime.run(
        build_recursive_package(do_work, max_parallel=501), parameters={"count": 500}
    )
    assert (result.status, sorted(seen)) == ("succeeded", list(range(500)))


@pytest.mark.parametrize("count", [5, 6])
async def test_live_child_count_is_bounded(monkeypatch, count):
    monkeypatch.setattr("packtrain.engine.control.child_package.MAX_LIVE_CHILDREN", 5)
    everyone, arrived = asyncio.Event(), []

    async def keep_running(ctx):
        arrived.append(ctx.path)
        ctx.log.info("here")
        async with ctx.idle():
            await everyone.wait()

    async def release(event):
        if len(arrived) == count or event.event == "task_finished":
            everyone.set()

    call = Task(Child(Package(name="child", tasks={"stay": Task(keep_running)})))
    async with Runtime(subscribers=[release]) as runtime:
        result = await runtime.run(Package(name="p", tasks={f"c{n}": call for n in range(count)}))
    assert ("5 child packages are alive" in str(result.error)) == (count == 6)
    assert result.status == ("failed" if count == 6 else "succeeded")


async def test_children_at_depth_1000_can_be_cancelled(runtime):
    deepest = asyncio.Event()

    async def run_deepest_child(ctx):
        deepest.set()
        await asyncio.Event().wait()

    tasks = {
        "down": Task(
            Child("p", parameters={"depth": Expr("@depth + 1")}), disabled="@depth == 1000"
        ),
        "bottom": Task(run_deepest_child, disabled="@depth < 1000"),
    }
    run = await runtime.start(Package(name="p", parameters={"depth": 0}, tasks=tasks))
    await deepest.wait()
    run.cancel()
    assert (await run.wait()).status == "cancelled"


@pytest.mark.parametrize("calls", [1, 2])
async def test_endless_recursion_ends_in_a_clear_error(calls):
    tasks = {f"again{n}": Task(Child("p"), retries=1, allow_failure=True) for n in range(calls)}
    threads = threading.active_count()
    async with Runtime() as runtime:
        result = await runtime.run(Package(name="p", tasks=tasks))
    assert result.status == "failed"
    assert "nested 1,000 deep" in result.error.message
    assert threading.active_count() == threads


async def test_child_file_is_found_in_a_relative_project_directory(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "etl").mkdir()
    (tmp_path / "etl" / "child.yaml").write_text("tasks: {pause: {wait: 0}}")
    package = Package("top", tasks={"call": Task(Child(file="child.yaml"))})
    result = await runtime.run(Project(name="etl", folder=Path("etl"), packages=[package]))
    assert result.status == "succeeded"
