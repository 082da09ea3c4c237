"""SIGKILL at critical points of a commit, and at random times."""

import json
import re
import subprocess
import sys

import pytest

from support.project_directory import REPOSITORY

# Dies on the last step before, or the first after, the database's own COMMIT.
CRASHING = """
    import os, signal

    async def work(ctx):
        ctx.variables["n"] += 1
        (await ctx.stage_file("lines.txt", append=True)).write_text("once\\n")
        async with ctx.connection("dw") as session:
            await session.execute("INSERT INTO t VALUES (1)")
            if moment := os.environ.get("CRASH"):
                commit = session.commit

                async def crash():
                    if moment == "after":
                        await commit()
                    os.kill(os.getpid(), signal.SIGKILL)

                session.commit = crash
"""
PACKAGE = """
    connections: {{dw: "{url}"}}
    variables: {{n: 0}}
    transaction: {transaction}
    tasks:
      work: {{python: "steps:work"}}
      report: {{after: [work], process: [echo, {{expr: '"n is " + (DT_WSTR,9)@n'}}]}}
"""


def crash_run(project_directory, database, kill_point, monkeypatch, transaction="supported"):
    database.run_sql("CREATE TABLE t (n INT)")
    project_directory.write("steps.py", CRASHING)
    project_directory.write("p.yaml", PACKAGE.format(url=database.url, transaction=transaction))
    monkeypatch.setenv("CRASH", kill_point)
    assert project_directory.run_cli("run", "p.yaml").returncode == -9
    monkeypatch.delenv("CRASH")


def assert_once(project_directory, database):
    assert (database.run_sql("SELECT * FROM t"), project_directory.read("lines.txt")) == (
        [(1,)],
        "once\n",
    )
    assert not list(project_directory.path.glob(".lines*"))


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "duckdb"])
@pytest.mark.parametrize("kill_point", ["before", "after"])
def test_ambiguous_commit_is_resolved_by_querying_database(
    project_directory, request, monkeypatch, kind, kill_point
):
    database = request.getfixturevalue(f"{kind}_database")
    crash_run(project_directory, database, kill_point, monkeypatch)
    resumed = project_directory.run_cli("resume")
    assert "n is 1" in resumed.stdout, resumed.stderr
    assert ("work: restored" in resumed.stdout) == (kill_point == "after")
    assert_once(project_directory, database)


def test_package_that_committed_just_before_the_crash_is_not_repeated(
    project_directory, sqlite_database, monkeypatch
):
    crash_run(project_directory, sqlite_database, "after", monkeypatch, "required")
    assert [
        run["status"] for run in json.loads(project_directory.run_cli("runs", "--json").stdout)
    ] == ["interrupted"]
    assert project_directory.run_cli("resume").returncode == 0
    assert_once(project_directory, sqlite_database)


@pytest.mark.parametrize(("kill_point", "result"), [("before", "--redo"), ("after", "--done")])
def test_unknown_commit_status_requires_user_decision(
    project_directory, odbc_database, monkeypatch, kill_point, result
):
    crash_run(project_directory, odbc_database, kill_point, monkeypatch)
    rejected = project_directory.run_cli("resume")
    assert (rejected.returncode, "--done 'p/work'" in rejected.stderr) == (2, True)
    assert "n is 1" in project_directory.run_cli("resume", result, "p/work").stdout
    assert_once(project_directory, odbc_database)


def test_crash_rolls_back_and_leaves_no_file_for_a_task_that_is_marked_done(project_directory):
    project_directory.write("steps.py", CRASHING)
    package = """
        connections: {dw: "sqlite:///dw.db"}
        variables: {n: 0}
        transaction: required
        order: serial
        tasks:
          create: {sql: {connection: dw, query: CREATE TABLE t (n INT)}}
          work: {python: "steps:work"}
          die: {process: [sh, -c, "test -e spared || kill -9 $PPID"]}
    """
    assert (
        project_directory.run_cli("run", project_directory.write("p.yaml", package)).returncode
        == -9
    )
    assert len(list(project_directory.path.glob(".lines*"))) == 1
    assert re.search(r"↩ work +rolled back", project_directory.run_cli("show").stdout)
    project_directory.write("spared", "")
    assert project_directory.run_cli("resume", "--done", "work").returncode == 0
    assert not list(project_directory.path.glob("*lines*"))


@pytest.mark.parametrize(("database", "seed"), [("sqlite", 0), ("postgresql", 1)])
def test_random_kills_lose_and_repeat_nothing(request, database, seed):
    if database == "postgresql":
        request.getfixturevalue("postgres")
    options = ["--kills", "8", "--seed", str(seed), "--database", database]
    command = [sys.executable, REPOSITORY / "benchmarks/crashes.py", *options]
    trial = subprocess.run(command, capture_output=True, text=True)
    assert trial.returncode == 0, trial.stderr
