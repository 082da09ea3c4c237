"""Resume with handlers, absorbed failures, transactions and edited definitions."""

import asyncio
import json

import pytest

from packtrain import Child, Expr, For, Foreach, Package, Runtime, Sequence, Task
from packtrain.errors import RefusedError
from support.actions import fail

AFTER_ANYWAY = {"outcome": "completion"}


async def test_rolled_back_loop_misses_files_that_it_moved(project_directory, persistent_runtime):
    for name in "ab":
        project_directory.write(f"in/{name}", "")
    file = project_directory.write(
        "p.yaml",
        """
        transaction: required
        tasks:
          each:
            foreach:
              files: in
              tasks:
                load: {process: [cat, {expr: "@item"}]}
                check: {after: load, process: [test, -e, in/a]}
                archive: {after: check, process: [rm, {expr: "@item"}]}
        """,
    )
    assert (await persistent_runtime.run(file)).error.path == "p/each[2]/check"
    assert (await persistent_runtime.resume()).error.path == "p/each[1]/load"


async def test_failure_absorbed_by_a_container_that_could_have_retried_is_final(
    persistent_runtime, call_recorder
):
    inner = {
        "bad": Task(fail),
        "then": Task(call_recorder, after=[{"task": "bad", **AFTER_ANYWAY}]),
    }
    group = Task(Sequence(tasks=inner), retries=1, max_errors=0, allow_failure=True)
    await persistent_runtime.run(
        Package(
            name="p",
            tasks={"g": group, "flaky": Task(call_recorder.create_failing_action(1), after="g")},
        )
    )
    assert (await persistent_runtime.resume()).status == "succeeded"
    assert call_recorder.names == ["then", "flaky", "flaky"]


async def test_absorbed_failure_still_rolls_back_its_transaction(
    persistent_runtime, sqlite_database
):
    write = Task(sql={"connection": "dw", "query": "CREATE TABLE t (n)"})
    tasks = {
        "write": write,
        "g": Task(Sequence(tasks={"bad": Task(fail)}), retries=1, max_errors=0),
    }
    keys = {"transaction": "required", "max_errors": 0, "connections": {"dw": sqlite_database.url}}
    assert (await persistent_runtime.run(Package(name="p", tasks=tasks, **keys))).status == "failed"
    assert sqlite_database.run_sql("SELECT name FROM sqlite_master") == []


@pytest.mark.parametrize("executor", ["coroutine", "process"])
async def test_resume_reverts_updates_of_repeated_tasks_first(
    persistent_runtime, call_recorder, executor
):
    def increment_counter(ctx):
        item = ctx.variables["item"]
        ctx.variables.update("seen", lambda seen: [*seen, item])
        ctx.variables.update("most", lambda most: max(most, item))

    child = Package(
        name="c", tasks={"tally": Task(increment_counter), "count": Task(set={"n": "@n + 1"})}
    )
    tasks = {
        "flaky": Task(
            call_recorder.create_failing_action(1, lambda ctx: ctx.variables["item"] == 2)
        ),
        "note": Task(Child(child, executor=executor), after=[{"task": "flaky", **AFTER_ANYWAY}]),
    }
    loop = Task(Foreach(items=[1, 2, 3], tasks=tasks), max_errors=0)
    await persistent_runtime.run(
        Package(name="p", variables={"n": 0, "most": 0, "seen": []}, tasks={"l": loop})
    )
    assert (await persistent_runtime.resume()).variables == {"n": 3, "most": 3, "seen": [1, 3, 2]}


async def test_task_that_recomputes_unsaved_value_changes_nothing_else(
    persistent_runtime, call_recorder, sqlite_database
):
    async def set_up(ctx):
        ctx.variables["client"], ctx.variables["n"] = object(), 1
        async with ctx.connection("dw") as session:
            await session.execute("CREATE TABLE IF NOT EXISTS t (n); INSERT INTO t VALUES (1)")

    tasks = {
        "set_up": Task(set_up),
        "count": Task(set={"n": 5}, after="set_up"),
        "flaky": Task(call_recorder.create_failing_action(1), after="count"),
    }
    keys = {
        "variables": {"client": {"type": "object"}, "n": 0},
        "connections": {"dw": sqlite_database.url},
    }
    await persistent_runtime.run(Package(name="p", tasks=tasks, **keys))
    variables = (await persistent_runtime.resume()).variables
    assert (type(variables["client"]), variables["n"]) == (object, 5)
    assert sqlite_database.run_sql("SELECT * FROM t") == [(1,)]


@pytest.mark.parametrize("owner", ["task", "package"])
async def test_interrupted_handler_is_finished_by_resume(persistent_runtime, call_recorder, owner):
    reached = asyncio.Event()

    async def block_forever(ctx):
        if not reached.is_set() and (owner == "task" or ctx.variables["System::SourceName"] == "p"):
            reached.set()
            await asyncio.Event().wait()

    handlers = {
        "post_execute": {
            "tasks": {"hang": Task(block_forever), "audit": Task(call_recorder, after="hang")}
        }
    }
    task = Task(call_recorder, handlers=handlers if owner == "task" else {})
    run = await persistent_runtime.start(
        Package(name="p", tasks={"t": task}, handlers=handlers if owner == "package" else {})
    )
    await reached.wait()
    run.cancel()
    assert (await run.wait()).status == "cancelled"
    call_recorder.names.clear()
    assert ((await persistent_runtime.resume()).status, call_recorder.names) == (
        "succeeded",
        ["audit"],
    )


async def test_package_handlers_run_at_end_of_each_attempt(persistent_runtime, call_recorder):
    note = Task(call_recorder, disabled='@[System::SourceName] != "p"')
    handlers = {"post_execute": {"tasks": {"ended": note}}}
    await persistent_runtime.run(
        Package(
            name="p",
            tasks={"flaky": Task(call_recorder.create_failing_action(1))},
            handlers=handlers,
        )
    )
    await persistent_runtime.resume()
    assert call_recorder.names == ["flaky", "ended", "flaky", "ended"]


@pytest.mark.parametrize("event", ["information", "post_execute"])
async def test_handler_that_failed_runs_again_without_its_source(
    persistent_runtime, call_recorder, event
):
    async def do_work(ctx):
        ctx.log.info("hello")
        await call_recorder(ctx)

    task = Task(
        do_work,
        handlers={event: {"tasks": {"flaky": Task(call_recorder.create_failing_action(1))}}},
    )
    assert (
        await persistent_runtime.run(Package(name="p", tasks={"work": task}))
    ).status == "failed"
    assert ((await persistent_runtime.resume()).status, call_recorder.names) == (
        "succeeded",
        ["work", "flaky", "flaky"],
    )


async def test_condition_that_failed_is_tried_again(persistent_runtime, call_recorder):
    answers = iter([0, 0, 1])
    inner = {
        "a": Task(call_recorder),
        "b": Task(call_recorder, after=[{"task": "a", "when": lambda ctx: 1 / next(answers)}]),
    }
    await persistent_runtime.run(
        Package(name="p", tasks={"g": Task(Sequence(tasks=inner), max_errors=0)})
    )
    assert [(await persistent_runtime.resume()).status for _ in range(2)] == ["failed", "succeeded"]
    assert call_recorder.names == ["a", "b"]


FIXABLE = """
    variables: {{n: {{value: {{expr: "{n}"}}}}}}
    tasks:
      each:
        foreach:
          items: {items}
          tasks:
            t: {{disabled: {{expr: "{off}"}}, set: {{n: "1 / (@n + @item)"}}}}
"""


@pytest.mark.parametrize("fix", [{"n": 1}, {"items": [1]}, {"off": "1 == 1"}])
async def test_decision_with_corrected_definition_is_reevaluated(
    project_directory, persistent_runtime, fix
):
    broken = {"n": 0, "items": [0], "off": "1 == 2"}
    await persistent_runtime.run(project_directory.write("p.yaml", FIXABLE.format(**broken)))
    project_directory.write("p.yaml", FIXABLE.format(**broken | fix))
    assert (await persistent_runtime.resume()).status == "succeeded"


async def test_audit_handler_can_share_a_file_with_a_transaction(
    persistent_runtime, sqlite_database
):
    sqlite_database.run_sql("CREATE TABLE t (name)")

    def insert(name):
        return Task(
            sql={"connection": "dw", "query": "INSERT INTO t VALUES (?)", "parameters": [name]}
        )

    group = Task(Sequence(tasks={"a": insert("row"), "b": insert("row")}), transaction="required")
    audit = {"tasks": {"audit": insert(Expr("@[System::SourceName]"))}}
    keys = {"connections": {"dw": sqlite_database.url}, "order": "serial"}
    handlers = {"pre_execute": audit, "post_execute": audit}
    (
        await persistent_runtime.run(
            Package(name="p", tasks={"g": group}, handlers=handlers, **keys)
        )
    ).raise_for_status()
    assert sorted(name for (name,) in sqlite_database.run_sql("SELECT * FROM t")) == [
        *"aabbggpp",
        "row",
        "row",
    ]


async def test_rolled_back_transaction_decides_again_what_is_disabled(
    persistent_runtime, call_recorder
):
    rows = iter([0, 1])
    tasks = {
        "copy": Task(call_recorder, disabled=lambda ctx: not next(rows)),
        "flaky": Task(call_recorder.create_failing_action(1), after="copy"),
    }
    await persistent_runtime.run(Package(name="p", transaction="required", tasks=tasks))
    await persistent_runtime.resume()
    assert call_recorder.names == ["flaky", "copy", "flaky"]


async def test_run_in_one_environment_is_never_resumed_in_another(
    project_directory, persistent_runtime
):
    project_directory.write("project.yaml", "environments: {prod: {}}")
    project_directory.write(
        "packages/p.yaml", "checkpoint: {usage: if_exists}\ntasks: {t: {process: [false]}}"
    )
    failed = await persistent_runtime.run(project_directory.path)
    with pytest.raises(RefusedError, match="the environment was none and is now prod"):
        await persistent_runtime.resume(env="prod")
    assert (await persistent_runtime.run(project_directory.path, env="prod")).id != failed.id


async def test_checkpoint_file_newer_than_journal_takes_precedence(tmp_path, call_recorder):
    tasks = {
        "a": Task(call_recorder.create_failing_action(1)),
        "b": Task(call_recorder.create_failing_action(1), after="a"),
    }
    package = Package(
        name="p", checkpoint={"usage": "if_exists", "file": tmp_path / "ck"}, tasks=tasks
    )
    for state in ("here", "there", "here"):
        async with Runtime(state=tmp_path / state) as runtime:
            await runtime.run(package)
    assert call_recorder.names == ["a", "a", "b", "b"]


async def test_loop_task_status_is_overridden_per_pass(persistent_runtime, call_recorder):
    loop = Task(Foreach(items=[1, 2], tasks={"t": Task(call_recorder)}), after="flaky")
    await persistent_runtime.run(
        Package(
            name="p", tasks={"flaky": Task(call_recorder.create_failing_action(1)), "loop": loop}
        )
    )
    with pytest.raises(RefusedError, match="with its pass"):
        await persistent_runtime.resume(done=["loop/t"])
    await persistent_runtime.resume(done=["loop[1]/t"])
    assert call_recorder.paths == ["flaky", "flaky", "loop[2]/t"]


async def test_journal_grows_linearly_with_work(persistent_runtime, tmp_path):
    async def record_call(ctx):
        ctx.variables.update("seen", lambda seen: [*seen, "a name"])

    child = Package(
        name="c", parameters={"all": {"type": "object"}}, tasks={"note": Task(record_call)}
    )
    loop = Foreach(
        rows="rows", tasks={"call": Task(Child(child, parameters={"all": Expr("@rows")}))}
    )
    variables = {"rows": ["a name"] * 300, "seen": []}
    await persistent_runtime.run(Package(name="p", variables=variables, tasks={"loop": Task(loop)}))
    ((size,),) = await persistent_runtime.launcher.repository.database.execute(
        "SELECT sum(length(body)) FROM journal"
    )
    assert size < 300 * 2000


async def test_appends_cannot_create_one_file_with_different_columns(project_directory):
    project_directory.write("in.csv", "a,b\n1,2\n")
    tasks = {
        name: {
            "flow": {
                "r": {"read": {"file": "in.csv"}},
                "w": {"write": {"file": "out.csv", "mode": "append", "columns": [*name]}},
            }
        }
        for name in ("ab", "ba")
    }
    assert "other columns" in await project_directory.expect_failure(
        json.dumps({"transaction": "required", "tasks": tasks})
    )
    assert not (project_directory / "out.csv").exists()


@pytest.mark.parametrize("by", ["resume", "retry"])
async def test_repeated_pass_sees_its_original_variable_values(persistent_runtime, by):
    loaded = []

    async def load(ctx):
        loaded.append(ctx.variables["name"])
        assert loaded != ["a!", "b!"]
        ctx.variables["count"] += 1

    tasks = {"derive": Task(set={"name": '@item + "!"'}), "load": Task(load, after="derive")}
    loop = Task(Foreach(items=list("abc"), tasks=tasks), max_errors=0)
    group = Task(Sequence(tasks={"loop": loop}), retries=int(by == "retry"))
    result = await persistent_runtime.run(
        Package(name="p", variables={"name": "", "count": 0}, tasks={"g": group})
    )
    result = await persistent_runtime.resume() if by == "resume" else result
    assert (loaded, result.variables) == (["a!", "b!", "c!", "b!"], {"name": "c!", "count": 3})


async def test_retry_inside_a_transaction_keeps_its_variables(runtime, call_recorder):
    flaky = Task(call_recorder.create_failing_action(1, lambda ctx: ctx.variables["i"] == 1))
    loop = For(while_="@i < 2", step="@i = @i + 1", tasks={"t": flaky})
    tasks = {"loop": Task(loop, variables={"i": 0}, retries=1)}
    assert (
        await runtime.run(Package(name="p", transaction="required", tasks=tasks))
    ).status == "succeeded"
    assert call_recorder.paths == ["loop[1]/t", "loop[2]/t", "loop[2]/t"]


async def test_run_failure_cause_is_never_final(persistent_runtime):
    group = Task(
        Sequence(tasks={"bad": Task(fail, fail_package_on_failure=True)}), allow_failure=True
    )
    await persistent_runtime.run(Package(name="p", tasks={"g": group}))
    assert (await persistent_runtime.resume()).status == "failed"


async def test_failure_with_retries_unused_is_not_final(persistent_runtime, call_recorder):
    tasks = {
        "patient": Task(
            call_recorder.create_failing_action(1), retries=3, retry_wait="20ms", allow_failure=True
        ),
        "fatal": Task(call_recorder.create_failing_action(1), fail_package_on_failure=True),
    }
    await persistent_runtime.run(Package(name="p", max_parallel=1, tasks=tasks))
    assert (await persistent_runtime.resume()).tasks["patient"].status == "succeeded"


async def test_resume_rejects_task_added_to_finished_child(project_directory, persistent_runtime):
    project_directory.write("c.yaml", "tasks: {a: {wait: 0}}")
    await persistent_runtime.run(
        project_directory.write("p.yaml", "tasks: {call: {package: c}, bad: {process: [false]}}")
    )
    project_directory.write("c.yaml", "tasks: {a: {wait: 0}, b: {wait: 0}}")
    with pytest.raises(RefusedError, match="p/call/c had finished"):
        await persistent_runtime.resume()


@pytest.mark.parametrize(
    "provided",
    [
        {"replace": {"t": fail}},
        {"parameters": {"thing": object()}},
        {"connections": {"dw": "sqlite:///x"}},
    ],
)
async def test_unstored_override_is_requested_again(tmp_path, provided):
    package = Package(name="p", parameters={"thing": {"type": "object"}}, tasks={"t": Task(fail)})
    async with Runtime(state=tmp_path / "s") as runtime:
        await runtime.run(package, **provided)
    (tmp_path / "s-key").unlink(missing_ok=True)
    async with Runtime(state=tmp_path / "s") as runtime:
        with pytest.raises(RefusedError, match="again"):
            await runtime.resume(None, package)
        assert (await runtime.resume(None, package, **provided)).status == "failed"
