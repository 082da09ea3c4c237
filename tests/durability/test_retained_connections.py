"""A connection with `retain: true`, whose one session lasts for the run."""

import pytest

from packtrain import Child, Expr, Foreach, Package, Sequence, Task


@pytest.fixture(params=["sqlite", "postgres"])
def dw(request):
    database = request.getfixturevalue(f"{request.param}_database")
    database.run_sql("CREATE TABLE t (n INT)")
    return database


def build_sql_task(query, *parameters, **keys):
    return Task(sql={"connection": "dw", "query": query, "parameters": parameters}, **keys)


def build_package(dw, tasks, **keys):
    fill = build_sql_task("CREATE TEMP TABLE scratch (n INT); INSERT INTO scratch VALUES (1)")
    body = Task(Sequence(tasks=tasks), after="fill", delay_validation=True, **keys)
    connections = {"dw": {"url": dw.url, "retain": True}}
    return Package(name="p", connections=connections, tasks={"fill": fill, "body": body})


def read_numbers(dw):
    return sorted(n for (n,) in dw.run_sql("SELECT n FROM t"))


def copy(**keys):
    steps = {
        "r": {"read": {"connection": "dw", "table": "scratch"}},
        "w": {"write": {"connection": "dw", "table": "t"}},
    }
    return Task(flow=steps, **keys)


transactions = pytest.mark.parametrize("transaction", ["supported", "required"])


@transactions
async def test_retained_session_serializes_parallel_tasks(persistent_runtime, dw, transaction):
    body = {"add": build_sql_task("INSERT INTO t SELECT n + ? FROM scratch", Expr("@item"))}
    loop = Task(Foreach(items=list(range(8)), parallel=4, tasks=body))
    (
        await persistent_runtime.run(build_package(dw, {"loop": loop}, transaction=transaction))
    ).raise_for_status()
    assert read_numbers(dw) == list(range(1, 9))


@transactions
async def test_flow_reads_and_writes_on_retained_session(persistent_runtime, dw, transaction):
    (
        await persistent_runtime.run(build_package(dw, {"copy": copy()}, transaction=transaction))
    ).raise_for_status()
    assert read_numbers(dw) == [1]


@transactions
async def test_task_reads_then_writes_on_retained_session(persistent_runtime, dw, transaction):
    async def double_values(ctx):
        async with ctx.connection("dw", writes=False) as session:
            ((n,),) = (await session.execute("SELECT n FROM scratch")).values
        async with ctx.connection("dw") as session:
            await session.execute("INSERT INTO t SELECT n + ? FROM scratch", [n])

    tasks = {
        "a": Task(double_values),
        "b": Task(double_values),
        "c": Task(double_values, after=["a", "b"]),
    }
    (
        await persistent_runtime.run(build_package(dw, tasks, transaction=transaction))
    ).raise_for_status()
    assert read_numbers(dw) == [2, 2, 2]


@transactions
async def test_transaction_readers_and_writers_share_retained_session(
    persistent_runtime, dw, transaction, tmp_path
):
    def build_export(name):
        read = {"read": {"connection": "dw", "table": "scratch"}}
        return Task(flow={"r": read, "w": {"write": {"file": tmp_path / f"{name}.csv"}}})

    add = build_sql_task("INSERT INTO t SELECT n FROM scratch")
    tasks = {"a": build_export("a"), "b": add, "c": build_export("c"), "d": add}
    (
        await persistent_runtime.run(build_package(dw, tasks, transaction=transaction))
    ).raise_for_status()
    assert (read_numbers(dw), (tmp_path / "c.csv").read_text().split()) == ([1, 1], ["n", "1"])


@transactions
@pytest.mark.parametrize("executor", ["coroutine", "process"])
async def test_child_is_validated_and_run_on_retained_session(
    persistent_runtime, dw, executor, transaction
):
    call = Task(Child(Package(name="child", tasks={"copy": copy()}), executor=executor))
    (
        await persistent_runtime.run(build_package(dw, {"call": call}, transaction=transaction))
    ).raise_for_status()
    assert read_numbers(dw) == [1]


async def test_failure_closes_retained_session_without_partial_writes(persistent_runtime, dw):
    tasks = {
        "bad": build_sql_task(
            "INSERT INTO t VALUES (5); INSERT INTO missing VALUES (1)", allow_failure=True
        ),
        "next": build_sql_task(
            "SELECT * FROM scratch", after=[{"task": "bad", "outcome": "completion"}]
        ),
    }
    result = await persistent_runtime.run(build_package(dw, tasks))
    assert ("scratch" in result.error.message, read_numbers(dw)) == (True, [])
