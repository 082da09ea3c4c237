"""Variables, parameters, expressions in settings, and loops."""

import asyncio
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import Foreach, Package, Runtime, Task
from packtrain.errors import RefusedError
from support.actions import fail


async def test_variable_resolves_to_nearest_declaration(project_directory):
    result = await project_directory.expect_success("""
        parameters: {x: parameter, only: parameter}
        variables: {x: outer, seen: ""}
        tasks:
          group:
            variables: {x: inner}
            sequence:
              tasks:
                look: {set: {x: '@x + "!"', seen: '@x + @[$Package::x] + @only'}}
    """)
    assert result.variables == {"x": "outer", "seen": "inner!parameterparameter"}


async def test_computed_variable_is_evaluated_at_every_read(project_directory):
    result = await project_directory.expect_success("""
        variables: {n: 1, twice: {expr: "@n * 2"}, a: 0, b: 0}
        tasks:
          t: {set: {a: "@twice", n: "5", b: "@twice"}}
    """)
    assert (result.variables["a"], result.variables["b"]) == (2, 10)


async def test_variable_cycle_error_names_variable(project_directory):
    message = await project_directory.expect_failure(
        "variables: {a: {expr: '@b'}, b: {expr: '@a'}}\ntasks: {}"
    )
    assert "depends on itself" in message


async def test_parameters_take_their_declared_types_from_text(project_directory):
    package = """
        parameters:
          day: {type: date, required: true}
          at: {type: datetime}
          rate: {type: decimal, default: 1.10}
          code: {type: string, default: 007}
          on: false
        variables: {day2: {type: date}, at2: {type: datetime}, cost: {type: decimal}, text: ""}
        tasks:
          t:
            set:
              day2: (DT_DBDATE)DATEADD("dd", -1, @at)
              at2: DATEADD("hh", 1, @at)
              cost: "@rate * 3"
              text: '@code + (@on ? "+" : "-") + (DT_WSTR,10)@day'
    """
    provided = {"day": "2027-01-02", "at": "2027-03-01T00:30:00.000005+02:00", "on": "yes"}
    result = await project_directory.expect_success(package, parameters=provided)
    assert result.variables == {
        "day2": date(2027, 2, 28),
        "at2": datetime(2027, 3, 1, 1, 30, 0, 5, timezone(timedelta(hours=2))),
        "cost": Decimal("3.30"),
        "text": "007+2027-01-02",
    }


@pytest.mark.parametrize(
    ("provided", "message"),
    [
        ({}, "'day' is required"),
        ({"day": "02/01/2027"}, "'02/01/2027' is not a valid date"),
        ({"day": "2027-01-02", "n": "1.5"}, "'1.5' is not a valid int"),
        ({"dya": "2027-01-02"}, "did you mean 'day'"),
    ],
)
async def test_invalid_parameters_are_rejected_at_start(project_directory, provided, message):
    with pytest.raises(RefusedError, match=message):
        await project_directory.run(
            "parameters: {day: {type: date, required: true}, n: 1}", parameters=provided
        )


async def test_provided_value_overrides_variable_environment_and_default(
    project_directory, runtime, monkeypatch
):
    project_directory.write(
        "project.yaml",
        """
        parameters: {who: {default: default, env: WHO}}
        environments: {prod: {parameters: {who: prod}}}
        """,
    )
    project_directory.write("packages/p.yaml", "variables: {seen: {expr: '@who'}}")

    async def get_values(**request):
        return (await runtime.run(project_directory.path, **request)).variables["seen"]

    assert await get_values() == "default"
    assert await get_values(env="prod") == "prod"
    monkeypatch.setenv("PACKTRAIN_ENV", "prod")
    assert await get_values() == "prod"
    monkeypatch.setenv("WHO", "variable")
    assert await get_values() == "variable"
    assert await get_values(parameters={"who": "given"}) == "given"
    with pytest.raises(RefusedError, match="did you mean 'prod'"):
        await get_values(env="prd")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("n", 1.5, "cannot set n: 1.5 is not a valid int"),
        ("n", True, "not a valid int"),
        ("m", 1, "unknown variable 'm'"),
        ("day", "x", "read-only"),
    ],
)
async def test_invalid_assignment_fails_its_task(runtime, name, value, message):
    def assign(ctx):
        ctx.variables[name] = value

    package = Package(
        name="p", parameters={"day": ""}, variables={"n": 0}, tasks={"t": Task(assign)}
    )
    assert message in (await runtime.run(package)).error.message


async def test_object_value_is_immutable(runtime):
    package = Package(
        name="p",
        variables={"rows": [{"a": [1]}]},
        tasks={"t": Task(lambda ctx: ctx.variables["rows"][0]["a"].append(2))},
    )
    result = await runtime.run(package)
    assert "read-only" in result.error.message
    assert result.variables["rows"] == [{"a": [1]}]


async def test_concurrent_updates_from_threads_are_not_lost(runtime):
    def count(ctx):
        for _ in range(200):
            ctx.variables.update("n", lambda n: n + 1)

    loop = Task(Foreach(items=list(range(16)), parallel=True, tasks={"count": Task(count)}))
    package = Package(name="p", variables={"n": 0}, max_parallel=8, tasks={"loop": loop})
    assert (await runtime.run(package)).variables["n"] == 3200


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 6), st.booleans()), max_size=8))
def test_updates_apply_only_when_task_succeeds(plans):
    def create_action(amount, turns, fails):
        async def do_work(ctx):
            ctx.variables.update("total", lambda n: n + amount)
            ctx.variables.update("most", lambda n: max(n, amount))
            for _ in range(turns * 3):
                await asyncio.sleep(0)
            if fails:
                await fail(ctx)

        return do_work

    async def main():
        tasks = {f"t{n}": Task(create_action(*plan)) for n, plan in enumerate(plans)}
        async with Runtime() as runtime:
            return await runtime.run(
                Package(name="p", variables={"total": 0, "most": 0}, tasks=tasks)
            )

    kept = [amount for amount, _, fails in plans if not fails]
    assert asyncio.run(main()).variables == {"total": sum(kept), "most": max(kept, default=0)}


async def test_function_can_replace_any_expression(runtime, call_recorder):
    async def items(ctx):
        return range(ctx.parameters["n"])

    inner = {
        "add": Task(set={"total": lambda ctx: ctx.variables["total"] + ctx.variables["i"]}),
        "odd": Task(
            call_recorder, after=[{"task": "add", "when": lambda ctx: ctx.variables["i"] % 2}]
        ),
        "never": Task(call_recorder, disabled=lambda ctx: True),
        "pause": Task(wait=lambda ctx: 0),
    }
    tasks = {"loop": Task(Foreach(items=items, as_="i", tasks=inner))}
    result = await runtime.run(
        Package(name="p", parameters={"n": 4}, variables={"total": 0}, tasks=tasks)
    )
    assert (result.variables["total"], call_recorder.paths) == (6, ["loop[2]/odd", "loop[4]/odd"])


async def test_for_loop_counts(project_directory):
    result = await project_directory.expect_success("""
        variables: {i: 9, seen: ""}
        tasks:
          loop:
            for:
              init: "@i = 1"
              while: "@i <= 3"
              step: {i: "@i + 1"}
              tasks:
                note: {set: {seen: "@seen + (DT_WSTR,1)@i"}}
    """)
    assert result.variables == {"i": 4, "seen": "123"}


@pytest.mark.parametrize(
    ("names", "expression"),
    [("[id, name]", "@name"), ("[a, b]", "@b"), ("{who: name}", "@who")],
)
async def test_foreach_unpacks_rows(project_directory, names, expression):
    result = await project_directory.expect_success(f"""
        variables: {{rows: [{{id: 1, name: x}}, {{id: 2, name: y}}], seen: ""}}
        tasks:
          loop:
            foreach: {{rows: rows, as: {names}, tasks: {{note: {{set: {{seen: "@seen + {expression}"}}}}}}}}
    """)
    assert result.variables["seen"] == "xy"


FILES = """
    parameters: {pattern: ""}
    variables: {seen: ""}
    tasks:
      loop:
        foreach:
          files: {expr: "@pattern"}
          as: path
          tasks:
            note: {set: {seen: '@seen + TOKEN(@path, "/", TOKENCOUNT(@path, "/")) + ";"'}}
"""


async def test_foreach_lists_files_from_project_directory_in_order(project_directory):
    for name in ("in [1]/b.csv", "in [1]/a.csv", "in [1]/c.txt", "in [1]/sub/d.csv"):
        project_directory.write(name, "")
    for pattern, seen in [
        ("in [1]/*.csv", "a.csv;b.csv;"),
        ("in [1]/**/?.csv", "a.csv;b.csv;d.csv;"),
    ]:
        assert (
            await project_directory.expect_success(FILES, parameters={"pattern": pattern})
        ).variables["seen"] == seen


async def test_foreach_warns_on_no_files_and_fails_on_missing_directory(project_directory):
    await project_directory.expect_success(FILES, parameters={"pattern": "*.csv"})
    assert project_directory.log == ["no file matches *.csv"]
    assert "gone does not exist" in await project_directory.expect_failure(
        FILES, parameters={"pattern": "gone/*.csv"}
    )


async def test_parallel_passes_overlap_with_isolated_items(runtime):
    together, seen = asyncio.Barrier(3), []

    async def wait_for_peers(ctx):
        await together.wait()
        seen.append(ctx.variables["item"])

    loop = Foreach(items=list("abcdef"), parallel=3, tasks={"meet": Task(wait_for_peers)})
    await runtime.run(Package(name="p", max_parallel=9, tasks={"loop": Task(loop)}))
    assert (set(seen[:3]), set(seen[3:])) == (set("abc"), set("def"))


@pytest.mark.parametrize(("limit", "passes"), [(1, 1), (2, 2), (0, 4)])
async def test_loop_stops_at_its_error_limit(runtime, call_recorder, limit, passes):
    loop = Task(
        Foreach(items=[1, 2, 3, 4], tasks={"t": Task(call_recorder.create_failing_action(9))}),
        max_errors=limit,
    )
    await runtime.run(Package(name="p", tasks={"loop": loop}))
    assert len(call_recorder.names) == passes
