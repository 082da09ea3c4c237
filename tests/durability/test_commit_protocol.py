"""Databases, appends and workbooks commit together, whatever interrupts them."""

import json
import resource
import signal
import subprocess
import sys

import openpyxl
import pytest

from support.project_directory import REPOSITORY

STEPS = """
    import asyncio, os, resource, signal

    async def insert_after_failed_append(ctx):
        while not list(ctx.folder.glob(".log.csv.*.pending")):
            await asyncio.sleep(0.01)
        async with ctx.connection("dw") as session:
            await session.execute("CREATE TABLE others (n INT)")

    async def append_with_slow_commit(ctx):
        (await ctx.stage_file("log.csv", append=True)).write_text("slow\\n")
        async with ctx.connection("dw") as session:
            await session.execute("INSERT INTO facts VALUES (1)")
            commit = session.commit

            async def commit_and_hang():
                await commit()
                ctx.locate("committed").touch()
                await asyncio.Future()

            session.commit = commit_and_hang

    async def append_until_killed(ctx):
        while not ctx.locate("committed").exists():
            await asyncio.sleep(0.01)
        rows = "".join(f"row {number}\\n" for number in range(100_000))
        (await ctx.stage_file("log.csv", append=True)).write_text(rows)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (700_003, 700_003))

    async def append_line(ctx):
        (await ctx.stage_file("log.csv", append=True)).write_text("other\\n")
"""
ROWS = [f"row {number}" for number in range(100_000)]
TORN_APPEND = """
    connections: {dw: "sqlite:///dw.db"}
    tasks:
      slow: {python: "steps:append_with_slow_commit"}
      large: {python: "steps:append_until_killed"}
"""


def list_hidden_files(directory):
    return [path.name for path in directory.path.glob(".*") if path.name != ".packtrain"]


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_commit_marker_survives_a_later_commit(project_directory, kind, request):
    database = request.getfixturevalue(f"{kind}_database")
    project_directory.write("steps.py", STEPS)
    project_directory.write("in.csv", "id\n1\n2\n3\n")
    project_directory.write("log.csv", "id\n" + "0\n" * 1_499_998)
    steps = {
        "source": {"read": "in.csv"},
        "save": {"write": {"connection": "dw", "table": "sales", "create": True}},
        "log": {"write": {"file": "log.csv", "mode": "append"}},
    }
    tasks = {"load": {"flow": steps}, "other": {"python": "steps:insert_after_failed_append"}}
    project_directory.write(
        "p.yaml", json.dumps({"connections": {"dw": database.url}, "tasks": tasks})
    )

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))

    failed = project_directory.run_cli("run", "p.yaml", preexec_fn=limit_file_size)
    assert "p/other: succeeded" in failed.stdout
    assert "File too large" in failed.stdout
    assert project_directory.run_cli("resume").returncode == 0
    assert database.run_sql("SELECT id FROM sales ORDER BY id") == [("1",), ("2",), ("3",)]
    assert project_directory.read("log.csv").endswith("0\n1\n2\n3\n")


@pytest.fixture
def torn_append(project_directory):
    """A run that was killed in mid-append, while an earlier commit had yet to append."""
    project_directory.write("steps.py", STEPS)
    project_directory.run_sql("CREATE TABLE facts (n INT)")
    assert (
        project_directory.run_cli("run", project_directory.write("p.yaml", TORN_APPEND)).returncode
        == -signal.SIGXFSZ
    )
    assert not project_directory.read("log.csv").endswith("\n")
    return project_directory


def test_torn_append_is_completed_before_an_earlier_commit_appends(torn_append):
    assert torn_append.run_cli("resume").returncode == 0
    assert torn_append.read("log.csv").splitlines() == [*ROWS, "slow"]
    assert torn_append.run_sql("SELECT n FROM facts") == [(1,)]
    assert list_hidden_files(torn_append) == []


def test_torn_append_is_completed_by_another_package(torn_append):
    other = torn_append.write("other.yaml", 'tasks: {t: {python: "steps:append_line"}}')
    assert torn_append.run_cli("run", other).returncode == 0
    assert torn_append.run_cli("resume").returncode == 0
    assert torn_append.read("log.csv").splitlines() == [*ROWS, "other", "slow"]


def test_torn_append_followed_by_another_program_stops_the_resume(torn_append):
    with (torn_append / "log.csv").open("a") as log:
        log.write("outside\n")
    before = torn_append.read("log.csv")
    rejected = torn_append.run_cli("resume")
    assert "another program wrote after the part that begins at byte 0" in rejected.stderr
    assert torn_append.read("log.csv") == before
    [pending] = torn_append.path.glob(".log.csv.*.pending")
    pending.replace(torn_append / "log.csv")
    assert torn_append.run_cli("resume").returncode == 0
    assert torn_append.read("log.csv").splitlines() == [*ROWS, "slow"]


def test_abandon_completes_unresolved_commits(torn_append):
    [run] = json.loads(torn_append.run_cli("runs", "--json").stdout)
    assert torn_append.run_cli("abandon", run["id"]).returncode == 0
    assert torn_append.read("log.csv").splitlines() == [*ROWS, "slow"]
    assert list_hidden_files(torn_append) == []


def test_new_run_completes_the_commits_of_a_killed_run(torn_append):
    torn_append.write("p.yaml", 'tasks: {t: {python: "steps:append_line"}}')
    assert torn_append.run_cli("run", "p.yaml").returncode == 0
    assert torn_append.read("log.csv").splitlines() == [*ROWS, "slow", "other"]
    assert list_hidden_files(torn_append) == []


@pytest.mark.parametrize("command", [("resume",), ("run", "p.yaml")])
def test_staged_files_of_a_killed_run_are_removed(project_directory, command):
    project_directory.write(
        "steps.py",
        """
        import os

        async def write(ctx):
            if not ctx.locate("killed").exists():
                (await ctx.stage_file("out.csv")).write_text("partial")
                ctx.locate("killed").touch()
                os.kill(os.getpid(), 9)
        """,
    )
    project_directory.write("p.yaml", 'tasks: {t: {python: "steps:write"}}')
    assert project_directory.run_cli("run", "p.yaml").returncode == -9
    assert len(list_hidden_files(project_directory)) == 1
    assert project_directory.run_cli(*command).returncode == 0
    assert list_hidden_files(project_directory) == []


def read_sheet(file):
    return [row[0] for row in openpyxl.load_workbook(file).active.values]


APPEND_TO_WORKBOOK = "{flow: {r: {read: in.csv}, w: {write: {file: out.xlsx, mode: append}}}}"


async def test_workbook_append_is_rolled_back_with_its_transaction(
    project_directory, persistent_runtime
):
    project_directory.write("in.csv", "id\n1\n2\n")
    package = f"""
        transaction: required
        tasks:
          first: {APPEND_TO_WORKBOOK}
          second: {APPEND_TO_WORKBOOK}
          check: {{after: [first, second], process: [test, -e, ready]}}
    """
    failed = await persistent_runtime.run(project_directory.write("p.yaml", package))
    assert (failed.status, (project_directory / "out.xlsx").exists()) == ("failed", False)
    assert list_hidden_files(project_directory) == []
    project_directory.write("ready", "")
    (await persistent_runtime.resume(failed.id)).raise_for_status()
    assert read_sheet(project_directory / "out.xlsx") == ["id", "1", "2", "1", "2"]
    assert list_hidden_files(project_directory) == []


async def test_workbook_appends_of_parallel_tasks_all_arrive(project_directory):
    project_directory.write("in.csv", "id\n1\n")
    loop = f"{{items: [1, 2, 3, 4, 5, 6], parallel: true, tasks: {{add: {APPEND_TO_WORKBOOK}}}}}"
    await project_directory.expect_success(f"tasks: {{each: {{foreach: {loop}}}}}")
    assert read_sheet(project_directory / "out.xlsx") == ["id", *["1"] * 6]


async def test_workbook_append_that_cannot_be_merged_rolls_the_database_back(project_directory):
    project_directory.write("in.csv", "id\n1\n")
    workbook = openpyxl.Workbook()
    workbook.active.append(["name"])
    workbook.save(project_directory / "out.xlsx")
    project_directory.run_sql("CREATE TABLE facts (id TEXT)")
    message = await project_directory.expect_failure("""
        connections: {dw: "sqlite:///dw.db"}
        tasks:
          load:
            flow:
              source: {read: in.csv}
              save: {write: {connection: dw, table: facts}}
              log: {write: {file: out.xlsx, mode: append}}
    """)
    assert "unknown column 'id'" in message
    assert (
        project_directory.run_sql("SELECT * FROM facts"),
        read_sheet(project_directory / "out.xlsx"),
    ) == ([], ["name"])


def test_commit_protocol_matches_baseline_runs_under_injected_failures(postgres):
    script = REPOSITORY / "benchmarks" / "commit_protocol.py"
    command = [sys.executable, script, "--scenarios", "24", "--scenarios-per-project", "8"]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert "fault: kill at" in completed.stdout
    assert "fault: error at" in completed.stdout
