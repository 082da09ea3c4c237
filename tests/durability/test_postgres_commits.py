"""Commits and parallel loads on a PostgreSQL server that is slow, silent or federated."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from packtrain import RefusedError
from packtrain.engine.resources import session_watchdog
from support.servers import HOST, raw_server

INSERT = {"sql": {"connection": "dw", "query": "INSERT INTO t VALUES (1)"}}


def write_package(project_directory, connection, tasks):
    return project_directory.write(
        "p.yaml", json.dumps({"connections": {"dw": connection}, "tasks": tasks})
    )


@asynccontextmanager
async def open_faulty_proxy(postgres, database, marker, failure):
    """Yield a URL, and an event that is set at the first request that contains `marker`.

    That request is forwarded if `failure` is "mute reply". Its connection then stays silent, or is
    closed if `failure` is "close".
    """
    triggered = asyncio.Event()

    async def relay_connection(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(HOST, postgres.port)

        async def relay_replies():
            while data := await server_reader.read(65536):
                client_writer.write(data)

        replies = asyncio.create_task(relay_replies())
        try:
            while data := await client_reader.read(65536):
                if marker in data and not triggered.is_set():
                    triggered.set()
                    replies.cancel()
                    if failure == "mute reply":
                        server_writer.write(data)
                    if failure != "close":
                        await client_reader.read()
                    return
                server_writer.write(data)
        finally:
            replies.cancel()
            server_writer.close()

    async with raw_server(relay_connection) as port:
        url = database.url.replace(str(postgres.port), str(port))
        yield f"{url}?sslmode=disable", triggered


@pytest.mark.parametrize("stop", ["timeout", "cancel"])
@pytest.mark.parametrize(
    ("marker", "failure", "is_committed"),
    [(b"COMMIT", "mute reply", True), (b"COMMIT", "drop", False), (b"INSERT", "drop", False)],
)
async def test_stop_does_not_wait_for_unresponsive_server(
    project_directory,
    persistent_runtime,
    postgres,
    postgres_database,
    monkeypatch,
    stop,
    marker,
    failure,
    is_committed,
):
    monkeypatch.setattr(session_watchdog, "GRACE_PERIOD", 0.1)
    postgres_database.run_sql("CREATE TABLE t (n INT)")
    async with open_faulty_proxy(postgres, postgres_database, marker, failure) as (url, triggered):
        task = INSERT | ({"timeout": "1s"} if stop == "timeout" else {})
        run = await persistent_runtime.start(write_package(project_directory, url, {"load": task}))
        await triggered.wait()
        if stop == "cancel":
            run.cancel()
        result = await run.wait()
        assert (result.tasks["load"].status == "succeeded") == is_committed
        assert postgres_database.run_sql("SELECT count(*) FROM t") == [(int(is_committed),)]
        if not is_committed:
            write_package(project_directory, url, {"load": INSERT})
            (await persistent_runtime.resume(run.id)).raise_for_status()
    assert postgres_database.run_sql("SELECT n FROM t") == [(1,)]


@pytest.mark.parametrize("table", ["t", "through_view"])
async def test_lost_commit_through_foreign_table_has_unknown_status(
    project_directory, persistent_runtime, postgres, postgres_database, table
):
    name = postgres_database.url.rpartition("/")[2]
    postgres_database.run_sql(f"""
        CREATE EXTENSION postgres_fdw;
        CREATE TABLE remote (n INT);
        CREATE SERVER loopback FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{HOST}', port '{postgres.port}', dbname '{name}');
        CREATE USER MAPPING FOR postgres SERVER loopback OPTIONS (user 'postgres');
        CREATE FOREIGN TABLE t (n INT) SERVER loopback OPTIONS (table_name 'remote');
        CREATE VIEW through_view AS SELECT * FROM t
    """)
    task = {"sql": {"connection": "dw", "query": f"INSERT INTO {table} VALUES (1)"}}
    async with open_faulty_proxy(postgres, postgres_database, b"COMMIT", "close") as (url, _):
        result = await persistent_runtime.run(write_package(project_directory, url, {"load": task}))
        assert "cannot tell whether the commit on 'dw' went through" in result.error.message
        with pytest.raises(RefusedError, match="--done 'p/load'"):
            await persistent_runtime.resume(result.id)
        (await persistent_runtime.resume(result.id, redo=["load"])).raise_for_status()
    assert postgres_database.run_sql("SELECT n FROM remote") == [(1,)]


@pytest.mark.parametrize("kind", ["postgres", "odbc"])
@pytest.mark.parametrize(
    "destination",
    [
        {"dimension": {"connection": "dw", "table": "t", "keys": "code", "type1": "city"}},
        {"write": {"connection": "dw", "table": "t", "mode": "upsert", "keys": "code"}},
        {"write": {"connection": "dw", "table": "t", "mode": "replace"}},
    ],
    ids=["dimension", "upsert", "replace"],
)
async def test_parallel_passes_insert_each_member_once(
    project_directory, persistent_runtime, request, kind, destination
):
    database = request.getfixturevalue(f"{kind}_database")
    database.run_sql("CREATE TABLE t (code TEXT, city TEXT)")
    project_directory.write(
        "in.csv", "code,city\n" + "".join(f"{code},Oslo\n" for code in range(50))
    )
    tasks = {
        "load": {"flow": {"source": {"read": "in.csv"}, "save": destination}},
        "hold": {"after": "load", "wait": "50ms"},
    }
    body = {"transaction": "required", "sequence": {"tasks": tasks}}
    loop = {"foreach": {"items": [1, 2, 3, 4], "parallel": 4, "tasks": {"body": body}}}
    package = write_package(project_directory, database.url, {"each": loop})
    (await persistent_runtime.run(package, max_threads=2)).raise_for_status()
    assert database.run_sql("SELECT count(*), count(DISTINCT code) FROM t") == [(50, 50)]


@pytest.mark.parametrize("kind", ["create", "changes"])
async def test_parallel_passes_agree_on_what_exists(
    project_directory, persistent_runtime, postgres_database, kind
):
    project_directory.write("in.csv", "code,city\n1,Oslo\n2,Bergen\n")
    table = {"connection": "dw", "table": "t"}
    steps = {"save": {"write": table | {"mode": "upsert", "keys": "code", "create": True}}}
    if kind == "changes":
        postgres_database.run_sql("CREATE TABLE t (code TEXT, city TEXT)")
        steps = {
            "route": {"changes": table | {"keys": "code"}},
            "save": {"input": "route.new", "write": table},
        }
    load = {"flow": {"source": {"read": "in.csv"}, **steps}}
    loop = {"foreach": {"items": [1, 2, 3], "parallel": 3, "tasks": {"load": load}}}
    package = write_package(project_directory, postgres_database.url, {"each": loop})
    (await persistent_runtime.run(package)).raise_for_status()
    assert postgres_database.run_sql("SELECT code FROM t ORDER BY code") == [("1",), ("2",)]


@pytest.mark.parametrize(
    "setting", ["SET search_path = other", "SELECT set_config('search_path', 'other', false)"]
)
@pytest.mark.parametrize("interruption", ["resume", "failed task"])
async def test_retained_session_restores_its_settings(
    project_directory, persistent_runtime, postgres_database, setting, interruption
):
    postgres_database.run_sql(
        "CREATE SCHEMA other; CREATE TABLE other.t (n INT); CREATE TABLE t (n INT)"
    )
    gate = {"process": ["test", "-e", "ready"]}
    if interruption == "failed task":
        query = "SET search_path = public; SELECT 1 / 0"
        gate = {"sql": {"connection": "dw", "query": query}, "allow_failure": True}
    tasks = {
        "configure": {"sql": {"connection": "dw", "query": setting}},
        "gate": {"after": "configure", **gate},
        "load": {"after": {"task": "gate", "outcome": "completion"}, **INSERT},
    }
    if interruption == "resume":
        tasks["load"]["after"] = "gate"
    connection = {"url": postgres_database.url, "retain": True}
    result = await persistent_runtime.run(write_package(project_directory, connection, tasks))
    if interruption == "resume":
        project_directory.write("ready", "")
        result = await persistent_runtime.resume(result.id)
    result.raise_for_status()
    counts = "SELECT (SELECT count(*) FROM other.t), (SELECT count(*) FROM public.t)"
    assert postgres_database.run_sql(counts) == [(1, 0)]


async def test_retained_session_does_not_mistake_a_table_for_its_lost_temporary_one(
    project_directory, persistent_runtime, postgres_database
):
    postgres_database.run_sql("CREATE TABLE t (n INT)")
    tasks = {
        "create": {"sql": {"connection": "dw", "query": "CREATE TEMP TABLE t (n INT)"}},
        "gate": {"after": "create", "process": ["test", "-e", "ready"]},
        "load": {"after": "gate", **INSERT},
    }
    connection = {"url": postgres_database.url, "retain": True}
    result = await persistent_runtime.run(write_package(project_directory, connection, tasks))
    project_directory.write("ready", "")
    assert "the temporary table t" in (await persistent_runtime.resume(result.id)).error.message
    (await persistent_runtime.resume(result.id, redo=["create"])).raise_for_status()
    assert postgres_database.run_sql("SELECT n FROM t") == []
