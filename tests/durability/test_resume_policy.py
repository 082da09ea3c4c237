"""Which finished tasks run again when a task that they followed does."""

import json

import pytest

AFTER_PING = {"task": "ping", "outcome": "completion"}


def create_sql(query, **keys):
    return {"sql": {"connection": "dw", "query": query}, **keys}


def create_flow(**write):
    return {"flow": {"source": {"read": "in.csv"}, "save": {"write": write}}}


@pytest.fixture
def run_twice(project_directory, persistent_runtime):
    """Run `tasks` after a `ping` that fails `failure_count` times. Return the last result."""
    project_directory.run_sql("CREATE TABLE t (id TEXT)")
    project_directory.write("in.csv", "id\n1\n")

    async def run(tasks, failure_count=1):
        ping = {"process": ["test", "-e", "ready"]}
        package = {"connections": {"dw": "sqlite:///dw.db"}, "tasks": {"ping": ping, **tasks}}
        result = await persistent_runtime.run(
            project_directory.write("p.yaml", json.dumps(package))
        )
        for _ in range(failure_count - 1):
            result = await persistent_runtime.resume(result.id)
        assert result.status == "failed"
        project_directory.write("ready", "")
        result = await persistent_runtime.resume(result.id)
        result.raise_for_status()
        return result

    return run


@pytest.mark.parametrize(
    ("task", "expected_status"),
    [
        (create_flow(connection="dw", table="t"), "restored"),
        (create_flow(file="out.csv", mode="append"), "restored"),
        (create_flow(file="out.xlsx", mode="append"), "restored"),
        (create_sql("-- audit\nINSERT INTO t VALUES (1)"), "restored"),
        (create_sql("WITH n AS (SELECT 1) INSERT INTO t SELECT * FROM n"), "restored"),
        (create_sql("INSERT INTO t VALUES (1)", transaction="required"), "restored"),
        (create_sql("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (2)"), "restored"),
        (create_sql("DELETE FROM t", on_resume="restore"), "restored"),
        (create_flow(connection="dw", table="t", mode="replace"), "succeeded"),
        (create_flow(connection="dw", table="t", mode="upsert", keys="id"), "succeeded"),
        (create_flow(file="out.csv"), "succeeded"),
        (create_sql("DELETE FROM t; INSERT INTO t VALUES (1)"), "succeeded"),
        (create_sql("DELETE FROM t WHERE id = 'INSERT'"), "succeeded"),
        (create_sql("INSERT INTO t VALUES (1)", on_resume="rerun"), "succeeded"),
        ({"file": {"move": "in.csv", "to": "archive/"}}, "succeeded"),
    ],
)
async def test_completion_edge_restores_tasks_that_added_rows(run_twice, task, expected_status):
    result = await run_twice({"follower": {**task, "after": AFTER_PING}})
    assert result.tasks["follower"].status == expected_status


@pytest.mark.parametrize("failure_count", [1, 3])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_completion_edge_restores_what_prepared_a_load_and_repeats_cleanup(
    project_directory, run_twice, is_nested, failure_count
):
    tasks = {
        "empty": create_sql("DELETE FROM t"),
        "load": create_flow(connection="dw", table="t") | {"after": "empty"},
        "cleanup": {"after": "load", "process": ["sh", "-c", "echo done >> cleanups"]},
    }
    if is_nested:
        tasks = {"group": {"after": AFTER_PING, "sequence": {"tasks": tasks}}}
    else:
        tasks["empty"]["after"] = AFTER_PING
    await run_twice(tasks, failure_count)
    assert project_directory.run_sql("SELECT id FROM t") == [("1",)]
    assert project_directory.read("cleanups").split() == ["done"] * (failure_count + 1)


async def test_failure_edge_records_each_failure(project_directory, run_twice):
    audit = create_sql("INSERT INTO t VALUES (0)", after={"task": "ping", "outcome": "failure"})
    await run_twice({"audit": audit}, failure_count=2)
    assert project_directory.run_sql("SELECT count(*) FROM t") == [(2,)]


async def test_retry_of_a_container_restores_tasks_that_added_rows(project_directory):
    project_directory.run_sql("CREATE TABLE t (id TEXT)")
    tasks = {
        "ping": {"process": ["sh", "-c", "test -e ready || ! touch ready"]},
        "load": create_sql("INSERT INTO t VALUES (1)", after=AFTER_PING),
    }
    package = {"connections": {"dw": "sqlite:///dw.db"}, "retries": 1, "tasks": tasks}
    await project_directory.expect_success(json.dumps(package))
    assert project_directory.run_sql("SELECT id FROM t") == [("1",)]


async def test_completion_edge_restores_a_load_whose_input_is_archived(
    project_directory, run_twice
):
    tasks = {
        "empty": create_sql("DELETE FROM t", after=AFTER_PING),
        "load": create_flow(connection="dw", table="t", mode="upsert", keys="id"),
        "archive": {"after": "load", "file": {"move": "in.csv", "to": "archive/"}},
    }
    tasks["load"]["after"] = "empty"
    await run_twice(tasks)
    assert project_directory.run_sql("SELECT id FROM t") == [("1",)]


async def test_repeated_cleanup_does_not_delete_rows_that_a_restored_task_missed(
    project_directory, persistent_runtime
):
    project_directory.run_sql("CREATE TABLE t (id INT)")
    project_directory.run_sql("CREATE TABLE staging (id INT)")
    tasks = {
        "early": create_sql("INSERT INTO staging VALUES (1)"),
        "ping": create_sql("INSERT INTO staging SELECT id FROM late", after="early"),
        "publish": create_sql("INSERT INTO t SELECT id FROM staging", after=AFTER_PING),
        "cleanup": create_sql("DELETE FROM staging", after="publish"),
    }
    package = {"connections": {"dw": "sqlite:///dw.db"}, "tasks": tasks}
    failed = await persistent_runtime.run(project_directory.write("p.yaml", json.dumps(package)))
    project_directory.run_sql("CREATE TABLE late AS SELECT 2 AS id")
    assert "--redo 'p/publish'" in (await persistent_runtime.resume(failed.id)).error.message
    (await persistent_runtime.resume(failed.id, redo=["publish"])).raise_for_status()
    assert project_directory.run_sql("SELECT id FROM t ORDER BY id") == [(1,), (2,)]
    assert project_directory.run_sql("SELECT id FROM staging") == []
