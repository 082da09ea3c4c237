"""What firings, manual starts, backfills and shutdowns do with a job's unfinished run."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio.to_thread
import pytest

from packtrain import Runtime, UnfinishedRunError
from packtrain.errors import StateError
from packtrain.model.job import MAX_RESUMES
from packtrain.runtime.services.operations import Operations
from packtrain.subscribers.journal_writer import JournalWriter
from support.servers import smtp_server

WAIT = {"wait": {"file": "go", "every": "5ms", "stable_for": 0}}
RELEASE_DIRECTORY = Path(__file__).parents[1] / "releases" / "0.1.0"


async def wait_for_last_task(run):
    async for event in run.events():
        if event.event == "task_started" and event.path == "load/last":
            return


async def test_firing_first_finishes_failed_run_with_writes(
    load_project, scheduled, project_directory
):
    async with smtp_server() as server:
        load_project(mail_server=server)
        async with scheduled("01T09:30") as advance:
            await advance("01T10:00", "01T11:00")
            assert load_project.get_rows() == ["a"]
            project_directory.write("open", "")
            await advance("01T12:00")
    assert scheduled.runs == [("01T10:00", "succeeded"), ("01T12:00", "succeeded")]
    assert load_project.get_rows() == ["a", "a"]
    [(skipped_time, _, reason)] = scheduled.skips
    assert (skipped_time, reason[-26:]) == ("01T11:00", "its resume ended as failed")
    bodies = [message.get_content() for message in server.messages]
    [skip_body] = [body for body in bodies if "skipped its firing of 2027-01-01 11:00" in body]
    assert "packtrain abandon" in skip_body


async def test_firing_starts_fresh_after_failure_without_writes(project, scheduled):
    project({"t": {"python": "steps:gate"}}, {"schedules": {"every": "1h", "timezone": "UTC"}})
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00", "01T11:00")
    assert scheduled.runs == [("01T10:00", "failed"), ("01T11:00", "failed")]
    assert scheduled.skips == []


async def test_firing_is_skipped_and_notified_if_resume_is_rejected(
    load_project, scheduled, project_directory
):
    async with smtp_server() as server:
        load_project(mail_server=server)
        async with scheduled("01T09:30") as advance:
            await advance("01T10:00")
            project_directory.write("packages/load.yaml", "taks: {}")
            await advance("01T11:00")
    assert scheduled.runs == [("01T10:00", "failed")]
    assert "its resume was rejected" in scheduled.skips[0][2]
    assert "did you mean 'tasks'" in server.messages[-1].get_content()


@pytest.mark.parametrize("later_run", ["rejected_start", "other_parameters"])
async def test_firing_finishes_run_behind_later_run(
    load_project, scheduled, project_directory, later_run
):
    target = load_project()
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00")
        runtime = advance.runtime
        [failed_run] = await runtime.runs()
        project_directory.write("open", "")
        if later_run == "rejected_start":
            operations = Operations(runtime.launcher)
            await operations.record_rejected_start(
                await operations.load_project(target), "nightly", "bad", {}
            )
        else:
            await runtime.run(target, parameters={"source": "b"}, fresh=True)
        history = runtime.launcher.repository.history
        assert failed_run in await history.search(9, None, None, None, None, unresolved=True)
        await advance("01T11:00")
    assert (scheduled.runs[0], scheduled.runs[-1]) == (
        ("01T10:00", "succeeded"),
        ("01T11:00", "succeeded"),
    )
    assert load_project.get_rows().count("a") == 2


@pytest.mark.parametrize("after_failure", ["resume_if_committed", "resume", "hold"])
async def test_manual_start_requires_fresh(
    load_project, scheduled, project_directory, after_failure
):
    target = load_project({"after_failure": after_failure})
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00")
        project_directory.write("open", "")
        for parameters in ({}, {"source": "b"}):
            with pytest.raises(UnfinishedRunError, match=r"resume \w+.*abandon \w+.*--fresh"):
                await advance.runtime.run(target, parameters=parameters)
        assert load_project.get_rows() == ["a"]
        await advance.runtime.run(target, fresh=True)
        await advance("01T11:00")
    assert [status for _, status in scheduled.runs] == ["failed", "succeeded", "succeeded"]


async def test_after_failure_fresh_ignores_committed_writes(load_project, scheduled):
    target = load_project({"after_failure": "fresh"})
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00", "01T11:00")
        await advance.runtime.run(target)
    assert load_project.get_rows() == ["a", "a", "a"]


async def test_manual_start_resumes_from_checkpoint(
    load_project, persistent_runtime, project_directory
):
    target = load_project(checkpoint={"usage": "if_exists"})
    failed = await persistent_runtime.run(target)
    project_directory.write("open", "")
    assert (await persistent_runtime.run(target)).id == failed.id
    assert load_project.get_rows() == ["a"]


async def test_scheduler_exit_interrupts_run_and_restart_resumes_it(
    load_project, scheduled, project_directory
):
    load_project(last_task=WAIT)
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00", wait=False)
        await wait_for_last_task(await advance.get_latest_run())
    async with Runtime(state=project_directory / "state.db") as runtime:
        assert [run.status for run in await runtime.runs()] == ["interrupted"]
    project_directory.write("go", "")
    async with scheduled("01T10:30"):
        pass
    assert (scheduled.runs, load_project.get_rows()) == ([("01T10:00", "succeeded")], ["a"])


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([], "interrupted"),
        (["cancel"], "cancelled"),
        (["cancel", "drain"], "cancelled"),
        (["drain", "cancel"], "cancelled"),
    ],
)
async def test_runtime_exit_is_distinct_from_cancel(
    load_project, project_directory, actions, expected
):
    async with Runtime(state=project_directory / "state.db") as runtime:
        run = await runtime.start(load_project(last_task=WAIT))
        await wait_for_last_task(run)
        for action in actions:
            runtime.cancel_all(grace=60 if action == "drain" else 0)
    assert (await run.wait()).status == expected


@pytest.mark.parametrize(
    ("job", "interruption_count"), [({"on_interrupt": "stop"}, 1), ({}, MAX_RESUMES + 1)]
)
async def test_interrupted_run_waits_for_firing(
    load_project, scheduled, project_directory, job, interruption_count
):
    target = load_project(job, WAIT)
    for index in range(interruption_count):
        async with Runtime(state=project_directory / "state.db") as runtime:
            if index == 0:
                run = await runtime.start(target)
            else:
                run = await runtime.start_resume()
            await wait_for_last_task(run)
    project_directory.write("go", "")
    async with scheduled("01T09:30") as advance:
        assert [run.status for run in await advance.runtime.runs()] == ["interrupted"]
        await advance("01T10:00")
    assert [status for _, status in scheduled.runs] == ["succeeded", "succeeded"]
    assert load_project.get_rows() == ["a", "a"]


@pytest.mark.parametrize("grace", [None, 0.01])
async def test_shutdown_during_retry_wait_interrupts_run(load_project, project_directory, grace):
    target = load_project({"on_failure": "retry_step", "retry_wait": "1h"})
    async with Runtime(state=project_directory / "state.db") as runtime:
        run = await runtime.start(target)
        await anext(event async for event in run.events() if event.event == "task_retrying")
        if grace:
            runtime.cancel_all(grace=grace)
            await run.wait()
    assert (await run.wait()).status == "interrupted"


async def test_rejected_resume_of_interrupted_run_is_notified(
    load_project, scheduled, project_directory
):
    async with smtp_server() as server:
        target = load_project(last_task=WAIT, mail_server=server)
        async with Runtime(state=project_directory / "state.db") as runtime:
            await wait_for_last_task(await runtime.start(target))
        project_directory.write("packages/load.yaml", "taks: {}")
        for _ in range(2):
            async with scheduled("01T09:30"):
                pass
    headlines = [message.get_content().splitlines()[0] for message in server.messages]
    assert headlines == [
        "The job nightly of dw was interrupted.",
        "The job nightly of dw could not be resumed.",
    ]


async def test_backfill_continues_without_repeating_firings(load_project, project_directory):
    day = {"expr": "(DT_WSTR, 2)DAY(@[System::ScheduledTime])"}
    last_task = {"disabled": {"expr": '@source != "2"'}, "python": "steps:gate"}
    load_project({"schedules": {"at": "02:00"}, "parameters": {"source": day}}, last_task)
    command = ["backfill", ".", "nightly", "--from", "2026-12-01", "--to", "2026-12-03"]
    assert (await anyio.to_thread.run_sync(project_directory.run_cli, *command)).returncode == 1
    project_directory.write("open", "")
    completed = await anyio.to_thread.run_sync(project_directory.run_cli, *command)
    assert (completed.returncode, load_project.get_rows()) == (0, ["1", "2", "3"])
    assert "has already succeeded" in completed.stderr
    await anyio.to_thread.run_sync(project_directory.run_cli, *command, "--fresh")
    assert load_project.get_rows() == ["1", "2", "3"] * 2


@pytest.mark.parametrize(
    ("later_runs", "expected"),
    [
        ([], ["original"]),
        (["succeeded"], []),
        (["succeeded", "failed"], ["1"]),
        (["failed", "failed"], ["original", "1"]),
        (["committed"], ["0"]),
    ],
)
async def test_migration_supersedes_old_failures(project_directory, later_runs, expected):
    """The later runs have other inputs, and are duplicates of the original run's firing."""
    for name in ("state.db", "state.db-key"):
        shutil.copyfile(RELEASE_DIRECTORY / name, project_directory / name)
    with closing(sqlite3.connect(project_directory / "state.db")) as state, state:
        state.execute("UPDATE runs SET trigger = 'schedule'")
        for index, outcome in enumerate(later_runs):
            state.execute(
                "INSERT INTO runs (id, project, package, job, identity, inputs, trigger, "
                "scheduled, owner, attempt, started, finished, status) SELECT ?1, project, "
                "package, job, identity, ?1, trigger, scheduled, owner, 1, started, finished, ?2 "
                "FROM runs LIMIT 1",
                (str(index), "succeeded" if outcome == "succeeded" else "failed"),
            )
            if outcome == "committed":
                query = "INSERT INTO journal (run, event, body) VALUES (?, 'commit_started', '{}')"
                state.execute(query, (str(index),))
    async with Runtime(state=project_directory / "state.db", keep_history=None) as runtime:
        assert len(await runtime.runs()) == 1 + len(later_runs)
        open_runs = await runtime.launcher.repository.history.list_open_runs()
    assert [run.id if len(run.id) == 1 else "original" for run in open_runs] == expected


async def test_run_whose_end_is_not_stored_is_interrupted_and_resumable(
    load_project, project_directory, monkeypatch
):
    store_batch = JournalWriter.handle_batch

    async def fail_at_end(journal, events):
        if any(event.event == "run_finished" for event in events):
            raise StateError("disk I/O error")
        await store_batch(journal, events)

    load_project()
    async with Runtime(state=project_directory / "state.db") as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(JournalWriter, "handle_batch", fail_at_end)
            await runtime.run(project_directory.path, "nightly")
        assert [run.status for run in await runtime.runs()] == ["interrupted"]
        project_directory.write("open", "")
        assert (await runtime.resume()).status == "succeeded"
    assert load_project.get_rows() == ["a"]
