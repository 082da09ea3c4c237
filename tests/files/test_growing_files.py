import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports writers")


@contextmanager
def open_in_another_process(file):
    """Yield a process that appends its standard input to `file`."""
    with file.open("ab") as stream:
        process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=stream)
    with process:
        yield process


def build_copy_task(target="out.csv", **read):
    return {"flow": {"source": {"read": {"file": "in.csv", **read}}, "target": {"write": target}}}


@linux_only
async def test_wait_continues_until_writer_closes_file(project_directory, runtime):
    tasks = {
        "arrive": {"wait": {"file": "in.csv", "every": "5ms", "stable_for": 0}},
        "load": {"after": ["arrive"], **build_copy_task()},
    }
    with open_in_another_process(project_directory.write("in.csv", "id\n1\n")) as writer:
        run = await runtime.start(
            project_directory.write("main.yaml", json.dumps({"tasks": tasks}))
        )
        log_event = await anext(event async for event in run.events() if event.event == "log")
        assert "in.csv to close it" in log_event.message
        writer.communicate(b"2\n3\n")
    (await run.wait()).raise_for_status()
    assert project_directory.read("out.csv") == "id\n1\n2\n3\n"


async def test_wait_with_allow_open_ignores_writer(project_directory):
    with open_in_another_process(project_directory.write("in.csv", "id\n")):
        await project_directory.expect_success(
            "tasks: {a: {wait: {file: in.csv, stable_for: 0, allow_open: true}}}"
        )
    assert project_directory.log == []


async def test_wait_delays_new_copy_that_preserves_old_modification_time(project_directory):
    os.utime(project_directory.write("in.csv", "id\n"), (0, 0))
    assert "timed out" in await project_directory.expect_failure(
        "tasks: {a: {timeout: 100ms, wait: {file: in.csv}}}"
    )


async def test_wait_accepts_old_file_at_once(project_directory):
    wait = {"file": os.__file__, "stable_for": "1m", "every": "1h"}
    result = await project_directory.run(
        json.dumps({"tasks": {"a": {"timeout": 20, "wait": wait}}})
    )
    assert result.status == "succeeded"


@linux_only
async def test_read_rejects_file_open_for_writing_unless_live(project_directory):
    with open_in_another_process(project_directory.write("in.csv", "id\n1\n")):
        message = await project_directory.expect_failure(
            json.dumps({"tasks": {"load": build_copy_task()}})
        )
        assert "in.csv is open for writing by another process" in message
        assert not (project_directory / "out.csv").exists()
        await project_directory.expect_success(
            json.dumps({"tasks": {"load": build_copy_task(live=True)}})
        )
    assert project_directory.read("out.csv") == "id\n1\n"


async def test_read_accepts_file_that_host_process_has_open(project_directory):
    with project_directory.write("in.csv", "id\n1\n").open("a"):
        await project_directory.expect_success(json.dumps({"tasks": {"load": build_copy_task()}}))
    assert project_directory.read("out.csv") == "id\n1\n"


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("os.truncate(file, 100)", "in.csv changed while it was read: its size went from"),
        ("os.utime(file, (0, 0))", "in.csv changed while it was read: it was modified"),
        ("os.replace(shutil.copy2(file, f'{file}2'), file)", "it was replaced"),
        ("file.unlink(missing_ok=True)", "in.csv was removed while it was read"),
    ],
)
async def test_read_fails_if_file_changes_midway(project_directory, statement, expected_message):
    project_directory.write("in.csv", "id\n" + "1\n" * 500)
    project_directory.write(
        "steps.py",
        f"""
        import os, shutil
        from functools import cache

        @cache
        def change_file(file):
            {statement}

        def interfere(batch, ctx):
            change_file(ctx.folder / "in.csv")
            return batch
        """,
    )
    message = await project_directory.expect_failure("""
        tasks:
          load:
            flow:
              source: {read: {file: in.csv, batch_rows: 1}}
              interfere: {python: "steps:interfere"}
              target: {write: out.csv}
    """)
    assert expected_message in message
    assert not (project_directory / "out.csv").exists()


@pytest.mark.parametrize(("mode", "expected"), [("append", "id\n1\n1\n"), ("replace", "id\n1\n")])
async def test_flow_can_write_the_file_that_it_reads(project_directory, mode, expected):
    project_directory.write("in.csv", "id\n1\n")
    task = build_copy_task({"file": "in.csv", "mode": mode})
    await project_directory.expect_success(json.dumps({"tasks": {"load": task}}))
    assert project_directory.read("in.csv") == expected
