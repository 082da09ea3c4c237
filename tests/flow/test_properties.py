"""Random flows over random files: no row is lost, and the size of a batch changes nothing."""

import asyncio
import random
import tempfile
import threading

import pytest

from packtrain import Package, Task
from packtrain_flow.execution import queries
from packtrain_flow.task import Flow

CELLS = {
    "n": ["1", "2", "3", "0", "-4", "", "x", "1.5"],
    "price": ["0.10", "2.50", "99.99", "", "1.234"],
    "code": ["a", "b", "B", "c ", "007", "", '"x,\ny"'],
}
LOOKUP = {"connection": "dw", "table": "ref", "keys": "code", "columns": "rank"}
# Each step, and the outputs other than its main one through which rows can leave.
STEPS = [
    ({"derive": {"share": "price / n"}, "on_error": "redirect"}, ["errors"]),
    ({"derive": {"code": "UPPER(code)", "m": "(DT_I4)code"}, "on_error": "ignore"}, []),
    ({"convert": {"whole": {"from": "price", "type": "int"}}, "on_error": "redirect"}, ["errors"]),
    ({"filter": "n != 2", "on_error": "redirect"}, ["dropped", "errors"]),
    (
        {"split": {"low": "n < 0", "odd": "6 / n == 2"}, "on_error": "redirect"},
        ["low", "odd", "errors"],
    ),
    ({"lookup": {**LOOKUP, "on_miss": "redirect", "ignore_case": True}}, ["misses"]),
    ({"lookup": LOOKUP, "on_error": "redirect"}, ["errors"]),
    ({"sort": ["n desc", "code"]}, []),
    ({"sort": {"by": ["n", "price", "code"], "unique": True}}, ["duplicates"]),
    (
        {
            "write": {"connection": "dw", "table": "t", "columns": ["id", "n"]},
            "on_error": "redirect",
        },
        ["errors"],
    ),
]


def generate_csv(rng, row_count):
    rows = [[str(row), *map(rng.choice, CELLS.values())] for row in range(row_count)]
    truncated_rows = [row[: 2 if rng.random() < 0.02 else None] for row in rows]
    return "\n".join(map(",".join, [["id", *CELLS], *truncated_rows])) + "\n"


def generate_steps(rng):
    """The steps after the source, and every output that none of them reads."""
    steps, unread_outputs = {}, ["source"]
    for number in range(rng.randint(1, 5)):
        name = f"s{number}"
        main_outputs = [output for output in unread_outputs if not output.endswith("errors")]
        inputs = rng.sample(main_outputs, min(len(main_outputs), rng.choice([1, 1, 1, 2])))
        if len(inputs) > 1:
            steps[name], other_outputs = {"union": inputs}, []
        else:
            step, other_outputs = rng.choice(STEPS)
            steps[name] = {"input": inputs[0], **step}
        unread_outputs = [output for output in unread_outputs if output not in inputs] + [
            name,
            *(f"{name}.{o}" for o in other_outputs),
        ]
    return steps, [*unread_outputs, "source.errors"]


async def run_and_collect(runtime, project_directory, steps, unread_outputs, batch_rows):
    project_directory.run_sql("DROP TABLE IF EXISTS t")
    project_directory.run_sql("CREATE TABLE t (id INT, n INT NOT NULL CHECK (n != 3))")
    columns = {"id": "int", "n": "int", "price": "decimal(4,2)"}
    read = {"file": project_directory / "in.csv", "columns": columns, "batch_rows": batch_rows}
    flow = {"source": {"read": read, "on_error": "redirect"}, **steps}
    flow |= {
        f"v{i}": {"input": output, "write": {"variable": f"v{i}"}}
        for i, output in enumerate(unread_outputs)
    }
    package = Package(
        name="random",
        connections={"dw": f"sqlite:///{project_directory / 'dw.db'}"},
        variables={f"v{index}": {"type": "object"} for index in range(len(unread_outputs))},
        tasks={"flow": Task(Flow.using(**flow))},
    )
    result = await runtime.run(package)
    result.raise_for_status()
    return dict(result.variables), project_directory.run_sql("SELECT * FROM t")


@pytest.mark.parametrize("seed", range(20))
async def test_random_flow_emits_each_row_once_for_any_batch_size(runtime, project_directory, seed):
    rng = random.Random(seed)
    row_count = rng.choice([0, 1, 40, 40, 2400])
    project_directory.write("in.csv", generate_csv(rng, row_count).encode())
    project_directory.run_sql(
        "CREATE TABLE ref AS SELECT 'a' AS code, 1 AS rank UNION ALL SELECT 'b', 2"
    )
    steps, unread_outputs = generate_steps(rng)
    expected = await run_and_collect(runtime, project_directory, steps, unread_outputs, None)
    assert sorted(int(row["id"]) for rows in expected[0].values() for row in rows) == [
        *range(row_count)
    ]
    assert (
        await run_and_collect(
            runtime,
            project_directory,
            steps,
            unread_outputs,
            rng.randint(1, row_count // 4 + 2) + row_count // 20,
        )
        == expected
    )


async def test_spill_files_are_used_and_removed(flow, project_directory, monkeypatch):
    (temporary_directory := project_directory / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    project_directory.write("in.csv", "id\n" + "".join(f"{n}\n" for n in range(20_000)))
    rows = await flow.run("""
        a: {read: {file: in.csv, columns: {id: int}, batch_rows: 5000}}
        wide: {derive: {pad: 'REPLICATE((DT_WSTR,1)(id % 10), 2000)'}}
        twice: {union: [wide, wide]}
        sorted: {sort: {by: id desc, unique: true}}
        checked: {filter: 'pad == REPLICATE((DT_WSTR,1)(id % 10), 2000)'}
        save: {write: {variable: out, columns: id}}
    """)
    assert rows == [(n,) for n in reversed(range(20_000))]
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize(
    "slow_step",
    [
        {"join": {"with": "source", "keys": "key", "columns": []}},
        {"derive": {"slow": 'FINDSTRING(REPLICATE("a", 900000), "a", 900000 - (DT_I4)key)'}},
    ],
    ids=["in DuckDB", "in Python"],
)
async def test_cancel_interrupts_long_step_and_releases_resources(
    runtime, project_directory, monkeypatch, slow_step
):
    (temporary_directory := project_directory / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    thread_count, loop, has_started = (
        threading.active_count(),
        asyncio.get_running_loop(),
        asyncio.Event(),
    )
    flow = Flow(
        source={"read": project_directory.write("in.csv", "key\n" + "1\n" * 60_000)},
        slow_step=slow_step,
        save={"write": project_directory / "scratch" / "out.csv"},
        signal={
            "input": "source",
            "python": lambda _: loop.call_soon_threadsafe(has_started.set) and None,
        },
    )
    run = await runtime.start(Package(name="p", tasks={"flow": Task(flow)}))
    await has_started.wait()
    run.cancel()
    assert (await run.wait()).status == "cancelled"
    assert not list(temporary_directory.iterdir())
    assert threading.active_count() <= thread_count + 1  # the runtime keeps one for loading


async def test_aggregate_result_is_independent_of_partitioning(
    flow, project_directory, monkeypatch
):
    project_directory.write(
        "in.csv", "id,key\n" + "".join(f"{n},{n % 37 or ''}\n" for n in range(500))
    )
    steps = """
        a: {read: {file: in.csv, columns: {id: int, key: int}}}
        groups: {aggregate: {by: key, columns: {n: count(*), last: last(id), ids: count(distinct id)}}}
        save: {write: {variable: out}}
    """
    expected = await flow.run(steps)
    monkeypatch.setattr(queries, "_PARTITION_COUNTS", (4,))  # as for millions of groups
    assert await flow.run(steps) == expected
    assert (len(expected), expected[0]) == (37, (None, 14, 481, 14))
