"""Triggered runs that fail, are rejected, or stay in the queue."""

import os
import sys
from pathlib import Path

import pytest

from packtrain import Package, Project, RefusedError, Runtime, Scheduler, Task
from packtrain.errors import StateError
from packtrain.state.journal.retention import prune_run_batch


class Loader:
    """A job's action, which fails for the days in `failing_days`."""

    def __init__(self):
        self.failing_days = set()
        self.loaded = []

    async def load(self, ctx):
        day = ctx.parameters["day"]
        if day in self.failing_days:
            raise RuntimeError(f"cannot load day {day}")
        self.loaded += [Path(path).name for path in ctx.variables["System::TriggerFiles"]]
        if day:
            self.loaded.append(day)

    def create_project(self, directory, parameters=(), **triggers_by_job):
        parameters = {"day": 0, **dict(parameters)}
        package = Package("load", parameters=parameters, tasks={"load": Task(self.load)})
        jobs = {
            name: {"package": "load", "triggers": triggers}
            for name, triggers in (triggers_by_job or {"load": {"signal": "ready"}}).items()
        }
        return Project("shop", folder=directory, packages=[package], jobs=jobs)


@pytest.fixture
def loader():
    return Loader()


async def run_due_triggers(runtime, project):
    async with Scheduler(runtime, project) as scheduler:
        await scheduler.wait_until_idle()


async def list_unresolved_runs(runtime):
    history = runtime.launcher.repository.history
    return await history.search(99, None, None, None, before=None, unresolved=True)


async def prune_expired_runs(runtime):
    while await prune_run_batch(runtime.launcher.repository.database, retention_seconds=0):
        pass


async def test_failed_occurrence_stays_unresolved_after_later_runs(
    persistent_runtime, loader, tmp_path
):
    runtime = persistent_runtime
    project = loader.create_project(tmp_path)
    loader.failing_days = {1, 2}
    for day in range(1, 14):
        await runtime.send_signal("ready", {"day": day})
    await run_due_triggers(runtime, project)
    await prune_expired_runs(runtime)
    second, first = await list_unresolved_runs(runtime)

    loader.failing_days = set()
    assert (await runtime.resume(first.id, project)).status == "succeeded"
    await runtime.abandon(second.id)
    assert loader.loaded == [*range(3, 14), 1]
    assert await list_unresolved_runs(runtime) == []


async def test_failed_run_keeps_the_payload_of_its_wait(persistent_runtime, call_recorder):
    runtime = persistent_runtime
    tasks = {
        "arrived": Task(wait={"signal": "ready"}),
        "load": Task(call_recorder.create_failing_action(2), after="arrived"),
    }
    project = Project("shop", packages=[Package("load", tasks=tasks)], jobs={"load": "load"})
    results = []
    for payload in ({"day": 1}, {}, {"day": 3}):
        await runtime.send_signal("ready", payload)
        results.append(await runtime.run(project, "load"))
    assert [result.status for result in results] == ["failed", "failed", "succeeded"]
    [run] = await list_unresolved_runs(runtime)
    assert run.id == results[0].id
    assert (await runtime.resume(run.id)).status == "succeeded"


async def test_rejected_occurrence_resumes_with_its_payload(persistent_runtime, loader, tmp_path):
    runtime = persistent_runtime
    project = loader.create_project(tmp_path)
    await runtime.send_signal("ready", {"day": 1, "region": "north"})
    await runtime.send_signal("ready", {"day": 2})
    await run_due_triggers(runtime, project)
    await prune_expired_runs(runtime)
    [run] = await list_unresolved_runs(runtime)
    assert (run.status, run.attempt) == ("failed", 0)
    with pytest.raises(RefusedError, match="unknown parameter 'region'"):
        await runtime.resume(run.id, project)

    fixed_project = loader.create_project(tmp_path, {"region": ""})
    with pytest.raises(RefusedError, match="has not started, so it has no task to mark"):
        await runtime.resume(run.id, fixed_project, done="load")
    result = await runtime.resume(run.id, fixed_project)
    assert (result.id, result.status, loader.loaded) == (run.id, "succeeded", [2, 1])
    assert await list_unresolved_runs(runtime) == []
    with pytest.raises(RefusedError, match="nothing to resume"):
        await runtime.resume(run.id, fixed_project)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
async def test_file_name_that_is_not_utf8_triggers_once(persistent_runtime, loader, tmp_path):
    project = loader.create_project(tmp_path, load={"file": "*.csv", "stable_for": 0})
    names = [os.fsdecode(b"caf\xe9\xe9.csv"), "next.csv"]
    for name in names:
        (tmp_path / name).write_text("id\n")
        await run_due_triggers(persistent_runtime, project)
    assert loader.loaded == names


async def test_error_in_one_file_trigger_delays_no_other(
    persistent_runtime, loader, tmp_path, monkeypatch
):
    triggers = {name: {"file": f"{name}.csv", "stable_for": 0} for name in ("broken", "working")}
    store = persistent_runtime.launcher.repository.triggers
    add_files = store.add_files

    async def fail_for_broken_job(identity, *arguments):
        if identity.endswith("broken"):
            raise StateError("the disk is full")
        await add_files(identity, *arguments)

    monkeypatch.setattr(store, "add_files", fail_for_broken_job)
    for name in triggers:
        (tmp_path / f"{name}.csv").write_text("id\n")
    await run_due_triggers(persistent_runtime, loader.create_project(tmp_path, **triggers))
    assert loader.loaded == ["working.csv"]


async def test_undecryptable_payload_delays_no_other_job(loader, tmp_path):
    project = loader.create_project(tmp_path, old={"signal": "old"}, new={"signal": "new"})
    async with Runtime(state=tmp_path / "state.db") as runtime:
        await run_due_triggers(runtime, project)
        await runtime.send_signal("old", {"day": 1})
    (tmp_path / "state.db-key").unlink()
    async with (
        Runtime(state=tmp_path / "state.db") as runtime,
        Scheduler(runtime, project) as leader,
    ):
        await runtime.send_signal("new", {"day": 2})
        with pytest.raises(StateError, match="cannot be decrypted"):
            await leader.wait_until_idle()
        [run] = await runtime.runs()
        await (await runtime.get(run.id)).wait()
    assert loader.loaded == [2]
