"""The state file: concurrent access, size limits, corruption and full disks."""

import asyncio
import resource
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from packtrain import Child, Expr, Package, Runtime, Task
from packtrain.errors import RefusedError, StateError
from packtrain.subscribers import journal_writer as journal

BUSY = """
import asyncio, sys
from packtrain import Package, Runtime, Task

async def speak(ctx):
    ctx.log.info("hello")

async def main():
    package = Package(name="p", tasks={"a": Task(speak), "b": Task(speak, after=["a"])})
    sys.stdin.readline()
    for _ in range(5):
        async with Runtime(state="state.db") as runtime:
            for _ in range(5):
                (await runtime.run(package)).raise_for_status()
                for run in await runtime.runs(5):
                    assert run.status in ("running", "succeeded"), run
                    assert [event async for event in runtime.history(run.id)]

asyncio.run(main())
"""


def test_state_file_supports_eight_concurrent_processes(project_directory):
    command = [sys.executable, project_directory.write("busy.py", BUSY)]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": project_directory.path}
    processes = [subprocess.Popen(command, **pipes) for _ in range(8)]
    for process in processes:
        process.stdin.write(b"go\n")
        process.stdin.flush()
    assert [process.communicate()[1] for process in processes] == [b""] * 8
    counts = project_directory.run_sql(
        "SELECT status, count(*) FROM runs GROUP BY 1", database="state.db"
    )
    assert counts == [("succeeded", 200)]
    assert project_directory.run_sql("PRAGMA integrity_check", database="state.db") == [("ok",)]


async def test_second_runtime_finds_follows_and_cancels_run(tmp_path):
    package = Package(name="p", variables={"n": 1}, tasks={"t": Task(wait="1h")})
    async with Runtime(state=tmp_path / "s.db") as owner, Runtime(state=tmp_path / "s.db") as other:
        run = await owner.start(package)
        await anext(run.events())
        found = await other.get(run.id[:6])
        async for event in found.events():
            if event.event == "task_started":
                found.cancel()
        assert (event.event, event.status) == ("run_finished", "cancelled")
        assert (await found.wait()).variables == {"n": 1}
        with pytest.raises(RefusedError, match="no run 'zz'"):
            await other.get("zz")


async def test_state_file_is_private_to_its_user(tmp_path):
    secret = {"key": {"default": "hunter2", "sensitive": True}}
    async with Runtime(state=tmp_path / "new/state.db") as runtime:
        await runtime.run(Package(name="p", parameters=secret))
        files = [path for path in (tmp_path / "new").rglob("*") if path.is_file()]
        assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}


def create_other_database(file):
    file.unlink()
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("CREATE TABLE sales (n)")


def create_newer_database(file):
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(b"not a database" * 100), "not a state file"),
        (lambda file: file.write_bytes(file.read_bytes()[:5000]), "damaged"),
        (create_other_database, "some other database"),
        (create_newer_database, "newer packtrain"),
    ],
)
async def test_unusable_state_file_is_reported_and_not_modified(tmp_path, spoil, message):
    async with Runtime(state=(file := tmp_path / "state.db")) as runtime:
        await runtime.run(Package(name="p"))
    spoil(file)
    before = file.read_bytes()
    with pytest.raises(StateError, match=message):
        async with Runtime(state=file):
            pass
    assert file.read_bytes() == before


def test_full_disk_stops_the_run_which_then_resumes(project_directory):
    project_directory.write(
        "steps.py", "def note(ctx):\n  with open('notes', 'a') as f: f.write('x')"
    )
    loop = {"items": list(range(100)), "tasks": {"t": {"python": "steps:note"}}}
    project_directory.write("p.yaml", str({"tasks": {"loop": {"foreach": loop}}}))

    project_directory.run_cli("run", project_directory.write("empty.yaml", "tasks: {}"))
    max_size = (project_directory / ".packtrain/state.db").stat().st_size

    def small_disk():  # the write-ahead log may grow to the size of the schema
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, max_size))

    stopped = project_directory.run_cli("run", "p.yaml", preexec_fn=small_disk)
    assert (stopped.returncode, "is the disk full?" in stopped.stdout) == (1, True)
    assert 0 < len(project_directory.read("notes")) < 100
    assert project_directory.run_cli("resume").returncode == 0
    assert (
        len(project_directory.read("notes")) == 101
    )  # the one whose end could not be recorded ran twice


async def test_pruning_retains_timings_and_resumable_runs(project_directory, call_recorder):
    async def log_messages(ctx):
        for _ in range(300):
            ctx.log.info("hello")
        assert ctx.parameters["day"] != "bad"
        await flaky(ctx)

    flaky = call_recorder.create_failing_action(1)
    package = Package(name="p", parameters={"day": "good"}, tasks={"t": Task(log_messages)})
    async with Runtime(state=project_directory / "state.db") as runtime:
        failed = await runtime.run(package, parameters={"day": "bad"})
        ids = [(await runtime.run(package)).id for _ in range(25)]  # the first is made good
    async with Runtime(state=project_directory / "state.db") as runtime:
        await runtime.run(Package(name="other"))
        assert len(await runtime.runs(99)) == 27
    async with Runtime(state=project_directory / "state.db", keep_history=0) as runtime:
        await runtime.run(Package(name="other"))
    kept = project_directory.run_sql(
        "SELECT id FROM runs WHERE package = 'p' ORDER BY number", database="state.db"
    )
    assert [id for (id,) in kept] == [failed.id, *ids[-10:]]
    assert project_directory.run_sql(
        "SELECT count(DISTINCT run) FROM journal", database="state.db"
    ) == [(13,)]


async def test_concurrent_runs_have_separate_histories(persistent_runtime):
    package = Package(
        name="p", parameters={"n": 0}, variables={"m": 0}, tasks={"t": Task(set={"m": "@n"})}
    )
    results = await asyncio.gather(
        *(persistent_runtime.run(package, parameters={"n": n}) for n in range(50))
    )
    stored = [await (await persistent_runtime.get(result.id)).wait() for result in results]
    assert [result.variables["m"] for result in stored] == list(range(50))


async def test_log_over_limit_stores_only_warnings_and_then_nothing(
    persistent_runtime, monkeypatch
):
    async def log_messages(ctx):
        for write in (ctx.log.info, ctx.log.warning):
            for _ in range(40):
                write("x" * 60_000)

    monkeypatch.setattr(journal, "MAX_LOG_SIZE", 1 << 20)
    for _ in range(2):  # each run has its own
        result = await persistent_runtime.run(Package(name="p", tasks={"t": Task(log_messages)}))
        *events, last = [event async for event in persistent_runtime.history(result.id)]
        lines = [(event.level, event.message[:23]) for event in events if event.event == "log"]
        assert lines[16:19] == [
            ("info", "x" * 23),
            ("warning", "the log has passed 1 MB"),
            ("warning", "x" * 23),
        ]
        assert (len(lines), last.status) == (35, "succeeded")


async def test_journal_grows_linearly_with_child_depth(project_directory, call_recorder):
    async def run_deepest_child(ctx):
        ctx.log.info('… "p/down…/p')
        await flaky(ctx)

    flaky, name = call_recorder.create_failing_action(1), 'down… \\ "and further"'
    tasks = {
        "mark": Task(set={"own": "@depth"}),
        name: Task(Child("p", parameters={"depth": Expr("@depth + 1")}), disabled="@depth == 200"),
        "bottom": Task(run_deepest_child, disabled="@depth < 200"),
    }
    package = Package(name="p", parameters={"depth": 0}, variables={"own": 0}, tasks=tasks)
    async with Runtime(state=project_directory / "state.db") as runtime:
        run = await runtime.start(package)
        seen = [event.as_dict() async for event in run.events()]
        await run.wait()
        assert [event.as_dict() async for event in runtime.history(run.id)] == seen
        assert (await runtime.resume()).status == "succeeded"
    assert call_recorder.names == ["bottom", "bottom"]
    assert (project_directory / "state.db").stat().st_size < 200 * 10_000


def test_append_on_full_disk_leaves_no_partial_row(project_directory):
    before = project_directory.write("rows.txt", "x" * 999_990 + "\n").read_text()
    steps = "async def f(ctx): (await ctx.stage_file('rows.txt', append=True)).write_text('y' * 99)"
    project_directory.write("steps.py", steps)

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    file = project_directory.write("p.yaml", "tasks: {t: {python: 'steps:f'}}")
    assert (
        "cannot finish committing the files"
        in project_directory.run_cli("run", file, preexec_fn=small_disk).stdout
    )
    assert project_directory.read("rows.txt") == before
    assert project_directory.run_cli("resume").returncode == 0
    assert project_directory.read("rows.txt") == before + "y" * 99


async def test_failing_runs_leave_no_thread_and_no_open_file(persistent_runtime, sqlite_database):
    tasks = {
        "thread": Task(lambda ctx: 1 / 0),
        "query": Task(sql={"connection": "dw", "query": "SELECT * FROM missing"}),
        "program": Task(process=["false"]),
    }
    package = Package(name="p", connections={"dw": sqlite_database.url}, tasks=tasks)
    held = []
    for _ in range(12):
        assert (await persistent_runtime.run(package)).status == "failed"
        held.append(threading.active_count() + len(list(Path("/dev/fd").iterdir())))
    assert min(held[-4:]) <= max(held[:2])
