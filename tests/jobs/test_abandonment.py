"""Abandoning a run, and how history reports abandoned and dead runs."""

import json

import pytest

from packtrain import RefusedError, Runtime, UnknownRunError
from packtrain.state.journal.retention import prune_run_batch

CRASH = {"python": "steps:crash_once"}
STATE_FILE = ".packtrain/state.db"


@pytest.mark.parametrize("after_failure", ["resume_if_committed", "resume", "hold"])
async def test_abandon_unblocks_firings(load_project, scheduled, project_directory, after_failure):
    load_project({"after_failure": after_failure})
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00")
        [failed_run] = await advance.runtime.runs()
        abandoned_run = await advance.runtime.abandon(failed_run.id[:8])
        assert (abandoned_run.finished, abandoned_run.error) == (
            failed_run.finished,
            failed_run.error,
        )
        assert await advance.runtime.abandon(failed_run.id) == abandoned_run
        project_directory.write("open", "")
        await advance("01T11:00")
    assert scheduled.runs == [("01T10:00", "abandoned"), ("01T11:00", "succeeded")]


@pytest.mark.parametrize("checkpoint", [{}, {"file": "load.checkpoint"}])
async def test_abandoned_run_is_never_resumed(
    load_project, persistent_runtime, project_directory, checkpoint
):
    target = load_project(checkpoint={"usage": "if_exists", **checkpoint})
    run_id = (await persistent_runtime.run(target)).id
    assert (project_directory / "load.checkpoint").exists() == bool(checkpoint)
    await persistent_runtime.abandon(run_id)
    assert not (project_directory / "load.checkpoint").exists()
    assert (await (await persistent_runtime.get(run_id)).wait()).status == "abandoned"
    with pytest.raises(RefusedError, match="was abandoned"):
        await persistent_runtime.resume(run_id, force=True)
    with pytest.raises(UnknownRunError):
        await persistent_runtime.resume()
    assert (await persistent_runtime.run(target)).id != run_id


async def test_abandon_rejects_running_and_succeeded_runs(
    project, persistent_runtime, project_directory
):
    run = await persistent_runtime.start(
        project({"t": {"wait": {"file": "go", "every": "5ms", "stable_for": 0}}})
    )
    await anext(run.events())
    with pytest.raises(RefusedError, match="it is running"):
        await persistent_runtime.abandon(run.id)
    project_directory.write("go", "")
    await run.wait()
    with pytest.raises(RefusedError, match="it succeeded"):
        await persistent_runtime.abandon(run.id)


async def test_retention_prunes_abandoned_run_but_not_open_run(load_project, persistent_runtime):
    target = load_project()
    await persistent_runtime.abandon((await persistent_runtime.run(target)).id)
    open_run = await persistent_runtime.run(target)
    await prune_run_batch(persistent_runtime.launcher.repository.database, retention_seconds=0)
    assert [run.id for run in await persistent_runtime.runs()] == [open_run.id]


def test_abandon_command_closes_killed_run(load_project, project_directory):
    load_project(last_task=CRASH)
    project_directory.run_cli("run")
    [run] = json.loads(project_directory.run_cli("runs", "--json").stdout)
    rejected = project_directory.run_cli("run")
    assert (rejected.returncode, f"packtrain abandon {run['id']}" in rejected.stderr) == (2, True)
    assert project_directory.run_cli("abandon", run["id"]).stdout == f"Run {run['id']} abandoned\n"
    shown = project_directory.run_cli("show").stdout
    assert ("⊘ load  abandoned" in shown, "Resume" in shown) == (True, False)


async def test_history_filters_and_counts_dead_runs_as_interrupted(project, project_directory):
    target = project({"t": {"wait": "1h"}})
    project_directory.write("packages/crash.yaml", json.dumps({"tasks": {"t": CRASH}}))
    async with Runtime(state=project_directory / STATE_FILE) as runtime:
        history = runtime.launcher.repository.history
        older_run = await runtime.start(target, "packages/load")
        await anext(older_run.events())
        project_directory.run_cli("run", "crash")
        [running] = await history.search(1, None, None, "running", None, False)
        newer_run = await runtime.start(target, "packages/load")
        await anext(newer_run.events())
        [interrupted] = await history.search(1, None, None, "interrupted", None, False)
        assert (running.id, interrupted.package) == (older_run.id, "crash")
        assert dict(await history.count_by_status()) == {"running": 2, "interrupted": 1}
