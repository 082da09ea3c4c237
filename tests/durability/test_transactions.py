"""Transactions across tasks, containers and children, on SQLite and PostgreSQL."""

import asyncio

import pytest

from packtrain import Child, Expr, Foreach, Package, Sequence, Task, TaskType
from packtrain.engine.sessions import deadlock_detector
from support.actions import fail

executors = pytest.mark.parametrize("executor", ["coroutine", "process"])


@pytest.fixture(params=["sqlite", "postgres"])
def dw(request):
    database = request.getfixturevalue(f"{request.param}_database")
    database.run_sql("CREATE TABLE t (name TEXT)")
    return database


def read_names(database):
    return "".join(sorted(name for (name,) in database.run_sql("SELECT name FROM t")))


def insert(name, connection="dw", **keys):
    query = "INSERT INTO t VALUES (?)"
    return Task(sql={"connection": connection, "query": query, "parameters": [name]}, **keys)


def build_package(dw, tasks, **keys):
    return Package(name="p", connections={"dw": dw.url}, tasks=tasks, **{"order": "serial"} | keys)


def build_sequence(tasks, **keys):
    return Task(Sequence(tasks=tasks), **keys)


async def test_task_commits_independently_by_default(persistent_runtime, dw):
    script = "INSERT INTO t VALUES ('x'); INSERT INTO missing VALUES (1)"
    await persistent_runtime.run(
        build_package(
            dw, {"a": insert("a"), "half": Task(sql={"connection": "dw", "query": script})}
        )
    )
    assert read_names(dw) == "a"


@executors
@pytest.mark.parametrize(("failing", "kept"), [("", "abc"), ("parent", ""), ("child", "")])
async def test_parent_and_child_commit_or_roll_back_together(
    persistent_runtime, dw, executor, failing, kept
):
    child = Package(
        name="child", tasks={"b": insert("b"), "bad": Task(fail, disabled=failing != "child")}
    )
    tasks = {
        "a": insert("a"),
        "call": Task(Child(child, executor=executor)),
        "c": insert("c"),
        "bad": Task(fail, disabled=failing != "parent"),
    }
    result = await persistent_runtime.run(build_package(dw, tasks, transaction="required"))
    assert (read_names(dw), result.status) == (kept, "failed" if failing else "succeeded")


@executors
@pytest.mark.parametrize(
    ("failing", "kept"),
    [("", "ABCDEF"), ("A", "CEF"), ("D", "CEF"), ("E", "CEF"), ("C", "ABDE"), ("F", "ABDE")],
)
async def test_transaction_inheritance_follows_task_options(
    persistent_runtime, dw, executor, failing, kept
):
    """A owns one with B and D, C owns another with F, and E has none."""

    def build_named_task(name, calls, **keys):
        tasks = calls | {"write": insert(name), "bad": Task(fail, disabled=name != failing)}
        return {"name": name, "tasks": tasks, "order": "serial", **keys}

    def call(definition, **keys):
        return Task(Child(Package(**definition), executor=executor), **keys)

    apart = {"transaction": "not_supported"}
    b = build_named_task(
        "B",
        {
            "e": call(build_named_task("E", {}, **apart), **apart),
            "d": call(build_named_task("D", {})),
        },
    )
    c = build_named_task("C", {"f": call(build_named_task("F", {}))}, transaction="required")
    a = build_named_task(
        "A", {"c": call(c, allow_failure=True, **apart), "b": call(b)}, transaction="required"
    )
    await persistent_runtime.run(Package(connections={"dw": dw.url}, **a))
    assert read_names(dw) == kept


@pytest.mark.parametrize("excuse", [{"allow_failure": True}, {}])
async def test_transaction_with_failed_participant_never_commits(persistent_runtime, dw, excuse):
    tasks = {"a": insert("a"), "bad": Task(fail, **excuse)}
    result = await persistent_runtime.run(
        build_package(dw, tasks, transaction="required", max_errors=0)
    )
    assert (read_names(dw), result.status) == ("", "failed")


@pytest.mark.parametrize(("on_loop", "kept"), [(True, ""), (False, "ab")])
async def test_transaction_covers_loop_or_each_pass(persistent_runtime, dw, on_loop, kept):
    body = {"write": insert(Expr("@item")), "bad": Task(fail, disabled='@item != "c"')}
    iteration = build_sequence(body, transaction="supported" if on_loop else "required")
    loop = Task(
        Foreach(items=list("abc"), tasks={"each": iteration}),
        transaction="required" if on_loop else "supported",
    )
    await persistent_runtime.run(build_package(dw, {"loop": loop}))
    assert read_names(dw) == kept


async def test_parallel_participants_are_serialized_and_isolated(persistent_runtime, dw):
    def record_state(ctx):
        assert read_names(dw) == ""

    loop = Task(Foreach(items=list("abcdefgh"), parallel=8, tasks={"w": insert(Expr("@item"))}))
    tasks = {"loop": loop, "look": Task(record_state, after=["loop"])}
    result = await persistent_runtime.run(
        build_package(dw, tasks, transaction="required", order="execution_number")
    )
    assert (result.status, read_names(dw)) == ("succeeded", "abcdefgh")


@executors
async def test_task_is_validated_on_the_transactions_connection(
    persistent_runtime, dw, executor, tmp_path
):
    steps = {
        "r": {"read": {"connection": "dw", "table": "fresh"}},
        "w": {"write": {"file": tmp_path / "o.csv"}},
    }
    child = Package(name="child", tasks={"copy": Task(flow=steps)})
    script = "CREATE TABLE fresh (n INT); INSERT INTO fresh VALUES (7)"
    tasks = {
        "create": Task(sql={"connection": "dw", "query": script}),
        "call": Task(Child(child, executor=executor)),
    }
    (
        await persistent_runtime.run(build_package(dw, tasks, transaction="required"))
    ).raise_for_status()
    assert (tmp_path / "o.csv").read_text().split() == ["n", "7"]


@pytest.mark.parametrize("by", ["retry", "resume"])
async def test_resume_repeats_rolled_back_work_but_not_committed_work(
    persistent_runtime, dw, call_recorder, tmp_path, by
):
    async def append(ctx):
        (await ctx.stage_file(tmp_path / "lines", append=True)).write_text("once\n")

    inner = {
        "apart": build_sequence(
            {"x": insert("x", transaction="required")}, transaction="not_supported"
        ),
        "a": insert("a"),
        "count": Task(set={"n": "@n + 1"}),
        "append": Task(append),
        "flaky": Task(call_recorder.create_failing_action(1)),
    }
    tasks = {"tx": build_sequence(inner, transaction="required", retries=int(by == "retry"))}
    result = await persistent_runtime.run(build_package(dw, tasks, variables={"n": 0}))
    if by == "resume":
        assert (read_names(dw), result.variables["n"], (tmp_path / "lines").exists()) == (
            "x",
            0,
            False,
        )
        result = await persistent_runtime.resume()
    assert (read_names(dw), result.variables["n"]) == ("ax", 1)
    assert (tmp_path / "lines").read_text() == "once\n"


async def test_error_handler_records_the_failure_in_the_database_that_rolled_back(
    persistent_runtime, dw
):
    handlers = {"error": {"tasks": {"note": insert("e")}}}
    inner = {"a": insert("a"), "bad": Task(fail, handlers=handlers)}
    await persistent_runtime.run(
        build_package(dw, {"tx": build_sequence(inner, transaction="required")}, handlers=handlers)
    )
    assert read_names(dw) == "ee"


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_interrupted_transaction_rolls_back(persistent_runtime, dw, how):
    reached = asyncio.Event()

    async def block_forever(ctx):
        reached.set()
        await asyncio.Event().wait()

    tasks = {"a": insert("a"), "hang": Task(block_forever)}
    timeout = 0.3 if how == "timeout" else None
    run = await persistent_runtime.start(
        build_package(dw, tasks, transaction="required", timeout=timeout)
    )
    if how == "cancel":
        await reached.wait()
        run.cancel()
    assert ((await run.wait()).status, read_names(dw)) == (
        "cancelled" if how == "cancel" else "failed",
        "",
    )


@pytest.mark.parametrize("is_delayed", [False, True])
async def test_second_writer_and_participant_retry_are_rejected(runtime, dw, tmp_path, is_delayed):
    other = {"other": f"sqlite:///{tmp_path}/other.db"}
    for second, connections, message in [
        (insert("b", "other"), other, "writes to one database"),
        (insert("b", retries=1), {}, "cannot be retried alone"),
    ]:
        keys = {"transaction": "required", "delay_validation": is_delayed}
        result = await runtime.run(
            build_package(dw, {"a": insert("a"), "b": second}, **keys), connections=connections
        )
        assert message in result.error.message
        assert (result.error.type == "ValidationError", read_names(dw)) == (not is_delayed, "")


async def test_read_only_connection_does_not_join(runtime, dw, tmp_path):
    (tmp_path / "other.db").touch()
    other = {"url": f"sqlite:///{tmp_path}/other.db", "read_only": True}
    tasks = {"a": insert("a"), "read": Task(sql={"connection": "other", "query": "SELECT 1"})}
    await runtime.run(
        build_package(dw, tasks, transaction="required"), connections={"other": other}
    )
    assert read_names(dw) == "a"


async def test_sqlite_writers_queue_and_an_endless_wait_is_an_error(runtime, sqlite_database):
    sqlite_database.run_sql("CREATE TABLE t (name TEXT)")
    pair = {"a": insert("a"), "b": insert("b", after=["a"])}
    tasks = {f"tx{n}": build_sequence(pair, transaction="required") for n in range(10)}
    await runtime.run(
        build_package(sqlite_database, tasks, order="execution_number", max_parallel=1)
    )
    assert read_names(sqlite_database) == "a" * 10 + "b" * 10
    tasks = {"a": insert("a"), "apart": insert("x", transaction="not_supported")}
    result = await runtime.run(build_package(sqlite_database, tasks, transaction="required"))
    assert "would wait for ever" in result.error.message


async def test_transaction_owner_sets_isolation_level(runtime, postgres_database):
    query = "SELECT current_setting('transaction_isolation') AS level"
    ask = Task(
        sql={"connection": "dw", "query": query, "into": {"level": "level"}},
        isolation="read_committed",
    )
    keys = {"transaction": "required", "isolation": "serializable", "variables": {"level": ""}}
    result = await runtime.run(build_package(postgres_database, {"ask": ask}, **keys))
    assert result.variables["level"] == "serializable"


async def test_rejected_commit_fails_transaction_owner(persistent_runtime, dw):
    dw.run_sql("CREATE TABLE parent (id INT PRIMARY KEY)")
    dw.run_sql("CREATE TABLE kid (id INT REFERENCES parent DEFERRABLE INITIALLY DEFERRED)")
    tasks = {
        "count": Task(set={"n": "@n + 1"}),
        "orphan": Task(sql={"connection": "dw", "query": "INSERT INTO kid VALUES (1)"}),
    }
    failed = await persistent_runtime.run(
        build_package(dw, {"tx": build_sequence(tasks, transaction="required")}, variables={"n": 0})
    )
    assert (failed.error.path, failed.variables["n"]) == ("p/tx", 0)
    dw.run_sql("INSERT INTO parent VALUES (1)")
    assert (
        (await persistent_runtime.resume()).variables["n"],
        dw.run_sql("SELECT * FROM kid"),
    ) == (1, [(1,)])


@pytest.mark.parametrize("by", ["retry", "resume"])
async def test_work_outside_transaction_stays_done_when_predecessor_fails_later(
    persistent_runtime, call_recorder, by
):
    calls = []

    async def fail_on_second_call(ctx):
        calls.append(ctx.path)
        assert len(calls) != 2

    tasks = {
        "first": Task(fail_on_second_call),
        "apart": Task(call_recorder, after="first", transaction="not_supported"),
        "around": build_sequence(
            {"inner": Task(call_recorder, transaction="not_supported")}, after="first"
        ),
        "last": Task(call_recorder.create_failing_action(1), after=["apart", "around"]),
    }
    tx = build_sequence(tasks, transaction="required", retries=2 * (by == "retry"))
    result = await persistent_runtime.run(Package(name="p", order="serial", tasks={"tx": tx}))
    for _ in range(2 * (by == "resume")):
        result = await persistent_runtime.resume()
    assert (result.status, call_recorder.names) == ("succeeded", ["apart", "inner", "last", "last"])


async def test_child_waiting_for_validation_lock_holds_no_slot(runtime, dw, tmp_path):
    steps = {"r": {"read": {"connection": "dw", "table": "t"}}, "w": {"write": {"variable": "v"}}}
    child = Package(name="child", variables={"v": []}, tasks={"copy": Task(flow=steps)})
    writers = {name: insert(name, after="a") for name in "bcde"}
    calls = {f"call_{name}": Task(Child(child), after=name) for name in "bcd"}
    keys = {"transaction": "required", "order": "execution_number", "max_parallel": 2, "timeout": 9}
    result = await runtime.run(build_package(dw, {"a": insert("a"), **calls, **writers}, **keys))
    assert (result.error, read_names(dw)) == (None, "abcde")


async def test_cancel_during_validation_releases_lock(runtime, dw):
    checking = asyncio.Event()

    class Slow(TaskType):
        async def check(self, ctx):
            async with ctx.connection("dw", writes=False):
                checking.set()
                await asyncio.Event().wait()

        async def run(self, ctx):
            pass

    call = Task(Child(Package(name="child", tasks={"slow": Task(Slow())})))
    run = await runtime.start(
        build_package(dw, {"a": insert("a"), "c": call}, transaction="required")
    )
    await checking.wait()
    run.cancel()
    assert ((await run.wait()).status, read_names(dw)) == ("cancelled", "")


def build_read_task(connection, **keys):
    read = {"read": {"connection": connection, "table": "t"}}
    return Task(flow={"r": read, "w": {"write": {"variable": "v"}}}, variables={"v": []}, **keys)


@pytest.mark.parametrize(
    "blocked",
    [
        build_read_task("dw", transaction="not_supported"),
        Task(Child(Package(name="child", tasks={"r": build_read_task("again")}))),
        build_sequence({"own": insert("x", transaction="required")}, transaction="not_supported"),
    ],
)
async def test_lock_wait_on_enclosing_transaction_is_error(runtime, postgres_database, blocked):
    (dw := postgres_database).run_sql("CREATE TABLE t AS SELECT 'kept' AS name")
    tasks = {"empty": Task(sql={"connection": "dw", "query": "TRUNCATE t"}), "blocked": blocked}
    connections = {"dw": dw.url, "again": {"url": dw.url, "read_only": True}}
    keys = {"transaction": "required", "order": "serial", "connections": connections}
    result = await runtime.run(Package(name="p", tasks=tasks, **keys))
    assert "would wait for ever for a lock that the transaction of p holds" in result.error.message
    assert read_names(dw) == "kept"


async def test_lock_wait_on_unrelated_session_is_not_error(runtime, postgres_database):
    (dw := postgres_database).run_sql("CREATE TABLE t (name TEXT)")
    query = "SELECT pg_advisory_xact_lock(1)"
    apart = Task(sql={"connection": "dw", "query": query}, transaction="not_supported", timeout=0.6)
    with dw.connect() as other:
        other.execute("SELECT pg_advisory_lock(1)")
        tasks = {"a": insert("a"), "apart": apart}
        result = await runtime.run(build_package(dw, tasks, transaction="required"))
    assert result.error.message == "timed out after 0.6s"


async def test_validation_concurrent_with_transaction_has_timeout(
    runtime, odbc_database, monkeypatch
):
    monkeypatch.setattr(deadlock_detector, "VALIDATION_SECONDS", 0.1)
    (dw := odbc_database).run_sql("CREATE TABLE t (name TEXT)")
    call = Task(
        Child(Package(name="c", tasks={"r": build_read_task("dw")})), transaction="not_supported"
    )
    tasks = {"empty": Task(sql={"connection": "dw", "query": "TRUNCATE t"}), "call": call}
    result = await runtime.run(build_package(dw, tasks, transaction="required"))
    assert "validating p/call/c/r took over 0.1s" in result.error.message


@pytest.mark.parametrize("on_package", [False, True])
async def test_history_shows_what_was_rolled_back(persistent_runtime, call_recorder, on_package):
    async def get_displayed_state():
        view = await persistent_runtime.build_view((await persistent_runtime.runs())[0])
        return [task["status"] for task in view.describe_tasks()][1:]

    tasks = {
        "joined": Task(call_recorder),
        "apart": Task(call_recorder, transaction="not_supported"),
        "flaky": Task(call_recorder.create_failing_action(1)),
    }
    outer = {"transaction": "required"} if on_package else {}
    tx = build_sequence(tasks, transaction="required")
    await persistent_runtime.run(Package(name="p", order="serial", tasks={"tx": tx}, **outer))
    assert await get_displayed_state() == ["rolled_back", "succeeded", "failed"]
    await persistent_runtime.resume()
    assert await get_displayed_state() == ["succeeded", "restored", "succeeded"]


async def test_commit_status_is_polled_until_server_is_available(
    persistent_runtime, postgres, postgres_database
):
    (dw := postgres_database).run_sql("CREATE TABLE t (name TEXT)")

    def set_answer(answer):
        with postgres.connect() as server:
            server.execute(f"ALTER DATABASE {dw.url.rpartition('/')[2]} ALLOW_CONNECTIONS {answer}")

    async def write(ctx):
        async def commit_and_disconnect():
            await commit()
            set_answer(False)
            asyncio.get_running_loop().call_later(0.1, set_answer, True)
            raise ConnectionResetError

        async with ctx.connection("dw") as session:
            await session.execute("INSERT INTO t VALUES ('a')")
            commit, session.commit = session.commit, commit_and_disconnect

    result = await persistent_runtime.run(build_package(dw, {"write": Task(write, retries=1)}))
    assert (result.status, read_names(dw)) == ("succeeded", "a")
