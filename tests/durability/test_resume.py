"""A resume neither loses nor repeats work."""

import asyncio
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import Child, Expr, For, Package, Runtime, Sequence, Task
from packtrain.errors import RefusedError
from support.actions import fail, get_statuses


def build_chain(**tasks):
    names = list(tasks)
    return {
        name: Task(tasks[name], after=names[max(0, position - 1) : position])
        for position, name in enumerate(names)
    }


async def fail_then_resume(runtime, package, call_recorder, **request):
    failed = await runtime.run(package)
    assert failed.status == "failed"
    call_recorder.names.clear()
    call_recorder.paths.clear()
    result = await runtime.resume(**request)
    assert (result.id, result.status) == (failed.id, "succeeded")
    return result


async def test_resume_continues_from_failed_task(persistent_runtime, call_recorder):
    tasks = build_chain(
        a=call_recorder,
        b=call_recorder,
        c=call_recorder.create_failing_action(1),
        d=call_recorder,
        e=call_recorder,
    )
    result = await fail_then_resume(
        persistent_runtime, Package(name="p", tasks=tasks), call_recorder
    )
    assert call_recorder.names == ["c", "d", "e"]
    assert list(get_statuses(result).values()) == ["restored"] * 2 + ["succeeded"] * 3


async def test_branch_that_finished_after_the_failure_is_not_repeated(
    persistent_runtime, call_recorder
):
    failed = asyncio.Event()

    async def raise_error(ctx):
        if not failed.is_set():
            failed.set()
            raise RuntimeError

    async def run_slowly(ctx):
        await failed.wait()
        await call_recorder(ctx)

    tasks = {"slow": Task(run_slowly), "bad": Task(raise_error, fail_package_on_failure=True)}
    tasks["then"] = Task(call_recorder, after=["slow"])
    await fail_then_resume(persistent_runtime, Package(name="p", tasks=tasks), call_recorder)
    assert call_recorder.names == ["then"]


@pytest.mark.parametrize("executor", ["coroutine", "process"])
async def test_loops_resume_at_the_failed_item_of_the_list_they_first_saw(
    project_directory, executor
):
    for name in "abc":
        project_directory.write(f"in/{name}.txt", "")
    project_directory.write(
        "steps.py",
        """
        def note(ctx):
            step = f"{ctx.variables['file'][-5]}{ctx.variables['i']}"
            if step == "b1" and not ctx.locate("fixed").exists():
                raise RuntimeError
            with ctx.locate("notes").open("a") as notes:
                notes.write(step + " ")
        """,
    )
    project_directory.write(
        "child.yaml",
        """
        variables: {i: 0}
        tasks:
          twice:
            for: {init: {i: 0}, while: "@i < 2", step: {i: "@i + 1"}, tasks: {t: {python: "steps:note"}}}
        """,
    )
    call = f"{{package: {{name: child, executor: {executor}}}}}"
    project_directory.write(
        "p.yaml", f"tasks: {{each: {{foreach: {{files: in, as: file, tasks: {{c: {call}}}}}}}}}"
    )
    async with Runtime(state=project_directory / "state.db") as runtime:
        assert (await runtime.run(project_directory / "p.yaml")).status == "failed"
    (project_directory / "in/a.txt").rename(project_directory / "in/z.txt")
    project_directory.write("fixed", "")
    async with Runtime(state=project_directory / "state.db") as runtime:
        assert (await runtime.resume()).status == "succeeded"
    assert project_directory.read("notes") == "a0 a1 b0 b1 c0 c1 "


async def test_loop_that_continued_after_failure_repeats_only_failed_pass(
    persistent_runtime, call_recorder
):
    seen = []

    async def record_call(ctx):
        seen.append(ctx.variables["i"])
        if seen == [0, 1]:
            raise RuntimeError

    loop = For(init={"i": 0}, while_="@i < 3", step={"i": "@i + 1"}, tasks={"t": Task(record_call)})
    package = Package(name="p", variables={"i": 0}, tasks={"loop": Task(loop, max_errors=0)})
    result = await fail_then_resume(persistent_runtime, package, call_recorder)
    assert (seen, result.variables["i"]) == ([0, 1, 2, 1], 3)


async def test_decisions_are_replayed(persistent_runtime, call_recorder):
    answers = iter([True, False, 7])

    def decide(ctx):
        return next(answers)

    async def check(ctx):
        assert ctx.parameters["n"] == 7

    inner = build_chain(flaky=call_recorder.create_failing_action(1), check=check)
    child = Child(Package(name="child", parameters={"n": 0}, tasks=inner), parameters={"n": decide})
    tasks = {
        "a": Task(call_recorder),
        "call": Task(child, after=[{"task": "a", "when": decide}], disabled=decide),
    }
    await fail_then_resume(persistent_runtime, Package(name="p", tasks=tasks), call_recorder)
    assert call_recorder.names == ["flaky"]


async def test_failure_successors_run_again_and_are_listed_first(persistent_runtime, call_recorder):
    handlers = {"error": {"tasks": {"count": Task(set={"errors": "@errors + 1"})}}}
    tasks = {
        "flaky": Task(call_recorder.create_failing_action(1), handlers=handlers),
        "alert": Task(call_recorder, after=[{"task": "flaky", "outcome": "failure"}]),
        "cleanup": Task(call_recorder, after=[{"task": "flaky", "outcome": "completion"}]),
        "excused": Task(call_recorder.create_failing_action(9), allow_failure=True),
    }
    failed = await persistent_runtime.run(Package(name="p", variables={"errors": 0}, tasks=tasks))
    call_recorder.names.clear()
    run = await persistent_runtime.start_resume()
    listing = [event async for event in run.events()][1].message
    result = await run.wait()
    assert (failed.variables, result.variables) == ({"errors": 1}, {"errors": 0})
    assert (result.status, call_recorder.names) == ("succeeded", ["flaky", "cleanup"])
    assert all(name in listing for name in ("p/alert", "p/cleanup", "p/flaky/on:error/count"))


async def test_absorbed_failures_still_count_after_a_resume(persistent_runtime, call_recorder):
    tasks = {name: Task(call_recorder.create_failing_action(9)) for name in "ab"}
    await persistent_runtime.run(Package(name="p", max_errors=2, order="serial", tasks=tasks))
    assert (await persistent_runtime.resume()).status == "failed"
    assert call_recorder.names == ["a", "b", "b"]


async def test_restart_point_in_a_sequence_fails_its_parent_and_the_package(
    persistent_runtime, call_recorder
):
    inner = build_chain(a=call_recorder)
    inner["b"] = Task(
        call_recorder.create_failing_action(1), after=["a"], fail_parent_on_failure=True
    )
    tasks = {"group": Task(Sequence(tasks=inner), max_errors=0, fail_package_on_failure=True)}
    tasks["end"] = Task(call_recorder, after=[{"task": "group", "outcome": "completion"}])
    await fail_then_resume(
        persistent_runtime, Package(name="p", max_errors=0, tasks=tasks), call_recorder
    )
    assert call_recorder.names == ["b", "end"]


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters())
    | st.binary()
    | st.decimals(allow_nan=False)
    | st.dates()
    | st.times().map(lambda time: time.replace(fold=0))  # with no zone, a fold means nothing
    | st.timedeltas()
    | st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda at: at.replace(fold=0))
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner)
        | st.dictionaries(st.sampled_from(["a", "$date", 1, date.min]), inner)
    ),
    max_leaves=8,
)
AWKWARD = [
    datetime(2027, 10, 31, 3, 30, fold=1, tzinfo=ZoneInfo("Europe/Vilnius")),
    Decimal("1.10"),
    UUID(int=7),
    frozenset({1}),
    "\ud800\x00",
    10**30,
]


@settings(max_examples=25)
@given(values=st.lists(VALUES, min_size=4))
def test_object_values_are_restored_exactly(tmp_path_factory, values):
    values = [*values, *AWKWARD]

    async def produce_value(ctx):
        ctx.variables["rows"] = values

    async def main(last):
        package = Package(
            name="p", variables={"rows": []}, tasks=build_chain(produce=produce_value, last=last)
        )
        async with Runtime(state=state) as runtime:
            return await (runtime.run(package) if last is fail else runtime.resume(None, package))

    state = tmp_path_factory.mktemp("values") / "state.db"
    asyncio.run(main(fail))
    result = asyncio.run(main(lambda ctx: None))
    assert result.tasks["produce"].status == "restored"
    assert repr(result.variables["rows"]) == repr(values)


async def test_value_that_cannot_be_saved_warns_and_its_producer_runs_again(
    persistent_runtime, call_recorder
):
    async def produce_value(ctx):
        await call_recorder(ctx)
        ctx.variables["handle"] = object()

    tasks = build_chain(
        produce=produce_value, between=call_recorder, flaky=call_recorder.create_failing_action(1)
    )
    package = Package(name="p", variables={"handle": {"type": "object"}}, tasks=tasks)
    result = await fail_then_resume(persistent_runtime, package, call_recorder)
    assert (call_recorder.names, type(result.variables["handle"])) == (["produce", "flaky"], object)
    log = [
        event.message
        async for event in persistent_runtime.history(result.id)
        if event.event == "log"
    ]
    assert "cannot be saved" in log[0]


async def test_resume_keeps_the_parameters_and_start_time(persistent_runtime, call_recorder):
    seen = []

    async def fail_transiently(ctx):
        seen.append((*ctx.parameters.values(), ctx.variables["System::StartTime"]))
        assert len(seen) > 1

    parameters = {"day": "", "now": {"default": Expr("GETDATE()")}}
    package = Package(name="p", parameters=parameters, tasks={"t": Task(fail_transiently)})
    await persistent_runtime.run(package, parameters={"day": "monday"})
    with pytest.raises(RefusedError, match="day was 'monday' and is now 'tuesday'"):
        await persistent_runtime.resume(parameters={"day": "tuesday"})
    assert (await persistent_runtime.resume()).status == "succeeded"
    assert seen[0] == seen[1]


EDITABLE = """
    variables: {{n: 0}}
    tasks:
      {name}: {{set: {{n: "{first}"}}}}
      second: {{after: [{name}], set: {{n: "@n / {divisor}"}}}}
"""


@pytest.mark.parametrize("edit", [{"first": 8}, {"name": "renamed"}])
async def test_resume_rejects_edited_finished_task_but_accepts_edited_failed_task(
    project_directory, persistent_runtime, edit
):
    broken = {"name": "first", "first": 6, "divisor": 0}
    await persistent_runtime.run(project_directory.write("p.yaml", EDITABLE.format(**broken)))
    project_directory.write("p.yaml", EDITABLE.format(**broken | {"divisor": 2} | edit))
    with pytest.raises(RefusedError, match="p/first had finished"):
        await persistent_runtime.resume()
    assert (await persistent_runtime.resume(force=True)).variables["n"] == 3


async def test_task_can_be_marked_done_or_to_be_done_again(persistent_runtime, call_recorder):
    tasks = build_chain(a=call_recorder, b=call_recorder, bad=fail, last=call_recorder) | {
        "aside": Task(call_recorder)
    }
    package = Package(name="p", tasks=tasks)
    await fail_then_resume(persistent_runtime, package, call_recorder, done=["p/bad"])
    assert call_recorder.names == ["last"]
    (run,) = await persistent_runtime.runs()
    with pytest.raises(RefusedError, match="nothing to resume"):
        await persistent_runtime.resume(run.id)
    with pytest.raises(RefusedError, match="did you mean 'p/aside'"):
        await persistent_runtime.resume(run.id, redo=["p/asdie"])
    await persistent_runtime.resume(run.id, redo=["b"])
    assert call_recorder.names == ["last", "b"]


async def test_resume_is_rejected_after_later_success(persistent_runtime, call_recorder):
    package = Package(name="p", tasks={"t": Task(call_recorder.create_failing_action(1))})
    failed, later = await persistent_runtime.run(package), await persistent_runtime.run(package)
    with pytest.raises(RefusedError, match=f"later run {later.id}"):
        await persistent_runtime.resume(failed.id)
    assert (await persistent_runtime.resume(failed.id, force=True)).status == "succeeded"


async def test_cancelled_run_resumes_and_a_running_one_does_not(persistent_runtime, call_recorder):
    reached = asyncio.Event()

    async def block_forever(ctx):
        if not reached.is_set():
            reached.set()
            await asyncio.Event().wait()

    run = await persistent_runtime.start(
        Package(name="p", tasks=build_chain(a=call_recorder, hang=block_forever, c=call_recorder))
    )
    await reached.wait()
    with pytest.raises(RefusedError, match="still running"):
        await persistent_runtime.resume(run.id)
    run.cancel()
    assert (await run.wait()).status == "cancelled"
    assert (await persistent_runtime.resume(run.id)).status == "succeeded"
    assert call_recorder.names == ["a", "c"]


async def test_finished_work_is_not_validated_again(project_directory, persistent_runtime):
    tool = project_directory.write("tool", "#!/bin/sh\n")
    tool.chmod(0o755)
    package = "tasks: {a: {process: [./tool]}, b: {after: [a], process: [test, -e, fixed]}}"
    await persistent_runtime.run(project_directory.write("p.yaml", package))
    tool.rename(project_directory / "fixed")
    assert (await persistent_runtime.resume()).status == "succeeded"


@pytest.mark.parametrize("order", ["execution_time", "critical_path"])
async def test_order_uses_the_timings_of_earlier_runs(persistent_runtime, call_recorder, order):
    async def run_slowly(ctx):
        await call_recorder(ctx)
        await asyncio.sleep(0.1)

    package = Package(
        name="p",
        order=order,
        max_parallel=1,
        tasks={"quick": Task(call_recorder), "slow": Task(run_slowly)},
    )
    await persistent_runtime.run(package)
    await persistent_runtime.run(package)
    assert call_recorder.names == ["quick", "slow", "slow", "quick"]
