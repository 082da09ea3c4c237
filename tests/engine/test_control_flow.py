"""Constraints, failures, limits and handlers."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import Expr, For, Foreach, Package, Runtime, Sequence, Task
from support.actions import fail, get_statuses


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("succeeds", {"success", "completion"}),
        ("fails", {"failure", "completion"}),
        ("is disabled", {"success", "completion"}),
    ],
)
async def test_edge_follows_its_outcome(runtime, call_recorder, first, expected):
    tasks = {
        "first": Task(fail if first == "fails" else call_recorder, disabled=first == "is disabled")
    }
    for outcome in ("success", "failure", "completion"):
        tasks[outcome] = Task(call_recorder, after=[{"task": "first", "outcome": outcome}])
    result = await runtime.run(Package(name="p", tasks=tasks))
    assert set(call_recorder.names) - {"first"} == expected
    assert result.status == ("failed" if first == "fails" else "succeeded")


async def test_successors_of_skipped_task_do_not_run(runtime, call_recorder):
    tasks = {
        "a": Task(call_recorder),
        "skipped": Task(call_recorder, after=[{"task": "a", "when": "1 > 2"}]),
        "behind": Task(call_recorder, after=[{"task": "skipped", "outcome": "completion"}]),
        "either": Task(call_recorder, after=["skipped", "a"], join="any"),
    }
    result = await runtime.run(Package(name="p", tasks=tasks))
    assert result.status == "succeeded"
    assert get_statuses(result) == {
        "a": "succeeded",
        "either": "succeeded",
        "skipped": "not_run",
        "behind": "not_run",
    }


async def test_join_any_starts_at_first_edge_and_runs_once(runtime, call_recorder):
    joined = asyncio.Event()

    async def run_slowly(ctx):
        await joined.wait()

    async def join(ctx):
        await call_recorder(ctx)
        joined.set()

    tasks = {
        "quick": Task(call_recorder),
        "slow": Task(run_slowly),
        "join": Task(join, after=["quick", "slow"], join="any"),
    }
    await runtime.run(Package(name="p", tasks=tasks))
    assert call_recorder.names == ["quick", "join"]


async def test_when_and_disabled_use_current_values(project_directory):
    result = await project_directory.expect_success("""
        variables: {n: 0}
        tasks:
          count: {set: {n: "3"}}
          some: {after: [{task: count, when: "@n > 0"}], set: {n: "@n * 2"}}
          off: {after: [some], disabled: {expr: "@n == 6"}, set: {n: "0"}}
          last: {after: [off], set: {n: "@n + 1"}}
    """)
    assert result.variables["n"] == 7
    assert result.tasks["main/off"].status == "disabled"


async def test_null_condition_is_an_error(project_directory):
    message = await project_directory.expect_failure("""
        tasks:
          a: {wait: 0}
          b: {after: [{task: a, when: "NULL(DT_BOOL)"}], wait: 0}
    """)
    assert "not NULL" in message


async def test_task_failure_fails_run_without_stopping_other_branches(runtime, call_recorder):
    tasks = {
        "bad": Task(fail),
        "recover": Task(call_recorder, after=[{"task": "bad", "outcome": "failure"}]),
        "other": Task(call_recorder),
        "more": Task(call_recorder, after=["other"]),
    }
    result = await runtime.run(Package(name="p", max_parallel=1, tasks=tasks))
    assert call_recorder.names == ["recover", "other", "more"]
    assert (result.status, result.error.path) == ("failed", "p/bad")
    assert result.error.message == "RuntimeError: broken"
    assert "actions.py" in result.error.traceback


async def test_allowed_failure_fails_only_itself(runtime, call_recorder):
    tasks = {"bad": Task(fail, allow_failure=True), "next": Task(call_recorder, after=["bad"])}
    handlers = {"error": {"tasks": {"page": Task(call_recorder)}}}
    result = await runtime.run(Package(name="p", tasks=tasks, handlers=handlers))
    assert result.status == "succeeded"
    assert get_statuses(result) == {"bad": "failed", "next": "not_run"}


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [(5, 1, ("succeeded", "failed")), (1, 5, ("failed", "succeeded")), (0, 0, ("succeeded",) * 2)],
)
async def test_error_counts_against_each_ancestors_own_limit(runtime, inner, outer, expected):
    group = Task(Sequence(tasks={"a": Task(fail), "b": Task(fail)}), max_errors=inner)
    result = await runtime.run(Package(name="p", max_errors=outer, tasks={"group": group}))
    assert (result.tasks["group"].status, result.status) == expected


async def test_fail_package_on_failure_lets_running_tasks_finish_and_starts_none(
    runtime, call_recorder
):
    failed = asyncio.Event()

    async def raise_error(ctx):
        failed.set()
        raise RuntimeError

    async def occupy_slot(ctx):
        await failed.wait()
        await call_recorder(ctx)

    inner = {"busy": Task(occupy_slot), "then": Task(call_recorder, after=["busy"])}
    tasks = {
        "group": Task(Sequence(tasks=inner)),
        "bad": Task(raise_error, fail_package_on_failure=True),
        "queued": Task(call_recorder),
        "cleanup": Task(call_recorder, after=[{"task": "bad", "outcome": "completion"}]),
    }
    result = await runtime.run(Package(name="p", max_errors=0, max_parallel=2, tasks=tasks))
    assert (result.status, call_recorder.names) == ("failed", ["busy"])
    assert result.tasks["group"].status == "cancelled"
    assert {result.tasks[name].status for name in ("queued", "cleanup", "group/then")} == {
        "not_run"
    }


async def test_fail_parent_on_failure_overrides_the_parents_limit(runtime, call_recorder):
    inner = {"bad": Task(fail, fail_parent_on_failure=True), "later": Task(call_recorder)}
    tasks = {"group": Task(Sequence(tasks=inner), max_errors=0), "outside": Task(call_recorder)}
    result = await runtime.run(Package(name="p", max_errors=0, max_parallel=1, tasks=tasks))
    assert (result.tasks["group"].status, result.status) == ("failed", "succeeded")
    assert call_recorder.names == ["outside"]


async def test_handlers_run_innermost_first_and_know_the_source(runtime):
    heard = []

    def build_handler(owner):
        async def record_call(ctx):
            names = ("System::SourceName", "System::ErrorDescription")
            heard.append((owner, *(ctx.variables[name] for name in names)))

        return {"error": {"tasks": {"note": Task(record_call)}}}

    group = Sequence(tasks={"bad": Task(fail, handlers=build_handler("task"))})
    tasks = {"group": Task(group, handlers=build_handler("group"))}
    await runtime.run(
        Package(name="p", max_parallel=1, tasks=tasks, handlers=build_handler("package"))
    )
    assert heard == [(who, "bad", "RuntimeError: broken") for who in ("task", "group", "package")]


@pytest.mark.parametrize(
    "handler",
    [{"propagate": False}, {"tasks": {"stop": Task(set={"System::Propagate": False})}}],
)
async def test_handler_can_stop_error_propagation(runtime, call_recorder, handler):
    loop = Foreach(items=[1, 2], tasks={"bad": Task(fail, handlers={"error": handler})})
    handlers = {"error": {"tasks": {"page": Task(call_recorder)}}}
    result = await runtime.run(Package(name="p", tasks={"loop": Task(loop)}, handlers=handlers))
    assert (result.status, call_recorder.names) == ("succeeded", [])
    assert result.tasks["loop[2]/bad"].status == "failed"


async def test_handlers_receive_every_event_type(runtime):
    heard = []

    def build_handler(event):
        async def record_call(ctx):
            ctx.log.warning("this starts no handler")
            heard.append((event, ctx.variables["System::SourceName"]))

        return {"tasks": {"note": Task(record_call)}}

    async def do_work(ctx):
        ctx.log.info("hello")
        ctx.log.warning("careful")
        raise RuntimeError

    events = ["pre_execute", "information", "warning", "error", "task_failed", "post_execute"]
    handlers = {event: build_handler(event) for event in events}
    await runtime.run(Package(name="p", tasks={"work": Task(do_work)}, handlers=handlers))
    inner = [(event, "work") for event in events]
    assert heard == [("pre_execute", "p"), *inner, ("post_execute", "p")]


async def test_failing_handler_fails_the_run_and_does_not_handle_itself(runtime, call_recorder):
    handlers = {
        "post_execute": {"tasks": {"audit": Task(fail)}},
        "error": {"tasks": {"x": Task(fail)}},
    }
    result = await runtime.run(
        Package(name="p", tasks={"a": Task(call_recorder)}, handlers=handlers)
    )
    assert (result.status, result.tasks["a"].status) == ("failed", "succeeded")
    assert result.error.path == "p/a/on:post_execute/audit"


async def test_retry_that_succeeds_leaves_no_error_and_no_stale_write(runtime, call_recorder):
    async def fail_transiently(ctx):
        ctx.variables.update("n", lambda n: n + 1)
        if ctx.attempt < 3:
            raise RuntimeError

    handlers = {"error": {"tasks": {"page": Task(call_recorder)}}}
    tasks = {"flaky": Task(fail_transiently, retries=Expr("1 + 1"))}
    result = await runtime.run(
        Package(name="p", variables={"n": 0}, tasks=tasks, handlers=handlers)
    )
    assert (result.status, result.variables, call_recorder.names) == ("succeeded", {"n": 1}, [])
    assert result.tasks["flaky"].attempts == 3


async def test_container_retry_resumes_from_failed_task(runtime, call_recorder):
    inner = {
        "first": Task(call_recorder),
        "flaky": Task(call_recorder.create_failing_action(1), after=["first"]),
        "count": Task(set={"n": "@n + 1"}, after=[{"task": "flaky", "outcome": "completion"}]),
    }
    tasks = {"group": Task(Sequence(tasks=inner), retries=1)}
    result = await runtime.run(Package(name="p", variables={"n": 0}, tasks=tasks))
    assert (result.status, call_recorder.names) == ("succeeded", ["first", "flaky", "flaky"])
    assert result.variables["n"] == 1


async def test_retry_delay_releases_slot(runtime, call_recorder):
    tasks = {
        "flaky": Task(call_recorder.create_failing_action(1), retries=1, retry_wait="20ms"),
        "other": Task(call_recorder),
    }
    await runtime.run(Package(name="p", max_parallel=1, tasks=tasks))
    assert call_recorder.names == ["flaky", "other", "flaky"]


async def test_timeout_fails_even_a_task_that_swallows_it(runtime):
    async def suppress_cancellation(ctx):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0)

    result = await runtime.run(
        Package(name="p", tasks={"t": Task(suppress_cancellation, timeout="10ms", retries=1)})
    )
    assert (result.error.message, result.tasks["t"].attempts) == ("timed out after 0.01s", 2)


async def test_container_timeout_stops_nested_tasks_and_runs_handlers(runtime, call_recorder):
    group = Sequence(tasks={"slow": Task(wait="1h"), "then": Task(call_recorder, after=["slow"])})
    handlers = {"error": {"tasks": {"page": Task(call_recorder)}}}
    tasks = {"group": Task(group, timeout=0.05, handlers=handlers)}
    result = await runtime.run(Package(name="p", tasks=tasks))
    assert (result.error.path, call_recorder.names) == ("p/group", ["page"])
    assert result.tasks["group/slow"].status == "cancelled"


async def test_endless_loop_with_no_tasks_can_be_stopped(runtime):
    loop = Task(For(while_="true"), timeout="50ms")
    assert "timed out" in (await runtime.run(Package(name="p", tasks={"loop": loop}))).error.message


async def test_unexpected_cancellation_fails_only_its_task(runtime, call_recorder):
    async def raise_cancellation(ctx):
        raise asyncio.CancelledError

    result = await runtime.run(
        Package(name="p", tasks={"stray": Task(raise_cancellation), "other": Task(call_recorder)})
    )
    assert get_statuses(result) == {"stray": "failed", "other": "succeeded"}


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("serial", ["plain", "dim", "big", "after_dim"]),
        ("execution_number", ["plain", "dim", "big", "after_dim"]),
        ("classification", ["big", "dim", "after_dim", "plain"]),
        ("critical_path", ["dim", "plain", "big", "after_dim"]),
    ],
)
async def test_order_picks_among_ready_tasks(runtime, call_recorder, order, expected):
    tasks = {
        "plain": Task(call_recorder),
        "dim": Task(call_recorder, classification="dimension"),
        "big": Task(call_recorder, classification="large_fact"),
        "after_dim": Task(call_recorder, after=["dim"], classification="fact"),
    }
    await runtime.run(Package(name="p", order=order, max_parallel=1, tasks=tasks))
    assert call_recorder.names == expected


@st.composite
def generate_graphs(draw):
    count = draw(st.integers(1, 9))
    outcome = st.sampled_from(["success", "success", "failure", "completion"])
    return [
        {
            "after": draw(st.dictionaries(st.integers(0, n - 1), outcome, max_size=3)) if n else {},
            "fails": draw(st.booleans()),
            "join": draw(st.sampled_from(["all", "any"])),
            "turns": draw(st.integers(0, 4)),
        }
        for n in range(count)
    ]


@given(generate_graphs(), st.integers(1, 3))
def test_random_graph_satisfies_constraints_and_parallel_limit(graph, limit):
    working, peak = set(), []

    def create_action(node):
        async def do_work(ctx):
            working.add(ctx.path)
            peak.append(len(working))
            for _ in range(node["turns"]):
                await asyncio.sleep(0)
            working.remove(ctx.path)
            if node["fails"]:
                raise RuntimeError

        return do_work

    expected, tasks = {}, {}
    for number, node in enumerate(graph):
        holds = {
            "success": ["succeeded"],
            "failure": ["failed"],
            "completion": ["succeeded", "failed"],
        }
        edges = [expected[f"t{n}"] in holds[outcome] for n, outcome in node["after"].items()]
        runs = not edges or (all if node["join"] == "all" else any)(edges)
        expected[f"t{number}"] = ("failed" if node["fails"] else "succeeded") if runs else "not_run"
        after = [{"task": f"t{n}", "outcome": outcome} for n, outcome in node["after"].items()]
        tasks[f"t{number}"] = Task(create_action(node), after=after, join=node["join"])

    async def main():
        async with Runtime() as runtime:
            return await runtime.run(Package(name="p", max_parallel=limit, tasks=tasks))

    result = asyncio.run(main())
    assert get_statuses(result) == expected
    assert (result.status == "failed") == ("failed" in expected.values())
    assert max(peak) <= limit


async def test_exception_of_any_class_fails_its_task(runtime):
    class Odd(BaseException):
        pass

    async def raise_custom_error(ctx):
        raise Odd

    assert (
        await runtime.run(Package(name="p", tasks={"t": Task(raise_custom_error)}))
    ).error.type == "Odd"


async def test_or_when_satisfies_edge_after_another_outcome(runtime, call_recorder):
    def build_successor(source, or_when):
        return Task(call_recorder, after=[{"task": source, "when": "false", "or_when": or_when}])

    tasks = {
        "good": Task(call_recorder),
        "bad": Task(fail),
        "rescued": build_successor("bad", "true"),
        "left": build_successor("bad", "false"),
        "unwanted": build_successor("good", "true"),
    }
    await runtime.run(Package(name="p", tasks=tasks))
    assert call_recorder.names == ["good", "rescued"]


async def test_timeout_reaches_a_task_that_has_survived_a_task_group(runtime):
    async def do_work(ctx):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail(ctx))
        except* RuntimeError:
            pass
        await asyncio.Event().wait()

    result = await runtime.run(Package(name="p", tasks={"t": Task(do_work, timeout="50ms")}))
    assert result.error.type == "TimeoutError"


async def test_log_and_fail_tasks(project_directory):
    message = await project_directory.expect_failure("""
        tasks:
          report: {log: {message: {expr: '"rows: " + "0"'}, level: warning}}
          guard: {after: [report], fail: the extract is empty}
    """)
    assert (project_directory.log, message) == (["rows: 0"], "the extract is empty")


async def test_loop_extracts_file_name_parts_and_uses_environment_paths(
    project_directory,
):
    project_directory.write("mnt/In/a.b.csv", "")
    project_directory.write(
        "project.yaml",
        r"{map_paths: {'X:': gone}, environments: {here: {map_paths: {'X:': mnt}}}}",
    )
    package = r"""
        variables: {last: ""}
        tasks:
          each:
            foreach:
              files: 'x:\in\*.CSV'
              as: {short: stem, whole: path}
              into: {last: name}
              tasks:
                say: {log: {expr: '@short + " " + @whole'}}
    """
    project_directory.write("packages/main.yaml", package)
    done = project_directory.run_cli("run", "--env", "here")
    assert "say: a.b x:\\in\\a.b.csv" in done.stdout
