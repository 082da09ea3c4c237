"""A host's psycopg pool as a connection."""

import pytest
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from packtrain import Package, RefusedError, Task
from packtrain.steps import Read, Write
from packtrain.tasks import Flow, Sql


@pytest.fixture
async def pool(postgres):
    url = postgres.get_url(postgres.create_database())
    options = {"min_size": 1, "max_size": 1, "timeout": 20, "kwargs": {"row_factory": dict_row}}
    async with AsyncConnectionPool(url, open=False, **options) as pool:
        await fetch_rows(pool, "CREATE TABLE orders (id INT, details JSONB)")
        yield pool


async def fetch_rows(pool, query, *parameters):
    async with pool.connection() as connection:
        assert not connection.autocommit
        cursor = await connection.execute(query, parameters)
        return await cursor.fetchall() if cursor.description else None


def create_insert(order_id, **task_keys):
    query = "INSERT INTO orders VALUES (?, ?)"
    return Task(Sql(connection="dw", query=query, parameters=[order_id, {"a": 1}]), **task_keys)


async def test_parallel_tasks_share_one_connection_and_restore_it(persistent_runtime, pool):
    [before] = await fetch_rows(pool, "SELECT pg_backend_pid()")
    load = Flow({"source": Read(rows=[{"id": 3}]), "save": Write(connection="dw", table="orders")})
    tasks = {"first": create_insert(1), "second": create_insert(2), "load": Task(load)}
    result = await persistent_runtime.run(Package("p", connections={"dw": pool}, tasks=tasks))
    result.raise_for_status()
    rows = await fetch_rows(pool, "SELECT id FROM orders WHERE id > %s ORDER BY id", 0)
    assert rows == [{"id": 1}, {"id": 2}, {"id": 3}]
    assert await fetch_rows(pool, "SELECT pg_backend_pid()") == [before]


async def test_changed_session_is_not_returned_to_the_host(runtime, pool):
    task = Task(Sql(connection="dw", query="SET search_path = elsewhere"))
    result = await runtime.run(Package("p", tasks={"set": task}), connections={"dw": pool})
    result.raise_for_status()
    assert await fetch_rows(pool, "SHOW search_path") == [{"search_path": '"$user", public'}]


async def test_failed_transaction_is_rolled_back_and_resumed(
    persistent_runtime, pool, call_recorder
):
    tasks = {
        "save": create_insert(1),
        "flaky": Task(call_recorder.create_failing_action(1), after="save"),
    }
    package = Package("p", tasks=tasks, transaction="required")
    assert (await persistent_runtime.run(package, connections={"dw": pool})).status == "failed"
    assert await fetch_rows(pool, "SELECT id FROM orders") == []
    with pytest.raises(RefusedError, match="the connection 'dw' was not kept; give it again"):
        await persistent_runtime.resume()
    assert (await persistent_runtime.resume(connections={"dw": pool})).status == "succeeded"
    assert await fetch_rows(pool, "SELECT id FROM orders") == [{"id": 1}]


async def test_blocking_pool_is_rejected(runtime):
    package = Package("p", tasks={"save": create_insert(1)})
    result = await runtime.run(package, connections={"dw": ConnectionPool(open=False)})
    assert "expected an AsyncConnectionPool, not a ConnectionPool" in result.error.message
