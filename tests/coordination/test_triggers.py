"""Jobs that start when a file arrives, other jobs finish or a signal is sent."""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from packtrain import DefinitionError, Package, Project, RefusedError, Runtime, Scheduler, Task
from support.actions import fail


class Workspace:
    """A project whose package `record` stores the job, parameter and files of each of its runs."""

    def __init__(self, directory):
        self.directory = directory
        self.calls = []
        self.gate = asyncio.Event()
        self.gate.set()
        (directory / "in").mkdir()

    async def record(self, ctx):
        await self.gate.wait()
        files = [Path(path).name for path in ctx.variables["System::TriggerFiles"]]
        self.calls.append(files or ctx.parameters["number"])

    def create_project(self, **triggers_by_job):
        parameters = {"number": 0, "token": {"type": "string", "sensitive": True}}
        packages = [
            Package("record", parameters=parameters, tasks={"record": Task(self.record)}),
            Package("empty"),
            Package("broken", tasks={"fail": Task(fail)}),
        ]
        jobs = {"a": "empty", "b": "empty", "broken": "broken"}
        for name, triggers in triggers_by_job.items():
            jobs[name] = {"package": "record", "triggers": triggers}
        return Project("shop", folder=self.directory, packages=packages, jobs=jobs)

    def open_runtime(self):
        return Runtime(state=self.directory / "state.db")

    @asynccontextmanager
    async def open_scheduler(self, project):
        async with self.open_runtime() as runtime, Scheduler(runtime, project) as scheduler:
            yield runtime, scheduler

    async def run_due_triggers(self, project):
        """Start a scheduler, and stop it once it is idle."""
        async with self.open_scheduler(project) as (_, scheduler):
            await scheduler.wait_until_idle()


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


async def test_signals_start_one_run_each_across_restarts(workspace):
    project = workspace.create_project(load={"signal": "ready"})
    async with workspace.open_runtime() as sender:
        await sender.send_signal("ready", {"number": 1})
        await workspace.run_due_triggers(project)
        for number in (2, 3, 3):
            await sender.send_signal("ready", {"number": number}, key=str(number))
        await workspace.run_due_triggers(project)
        await workspace.run_due_triggers(project)
        assert [run.trigger for run in await sender.runs()] == ["signal"] * 3
    assert workspace.calls == [1, 2, 3]


async def test_signals_during_a_run_are_queued_in_order(workspace):
    workspace.gate.clear()
    project = workspace.create_project(load={"signal": "ready"})
    async with workspace.open_scheduler(project) as (runtime, scheduler):
        events = asyncio.Queue()
        async with runtime.subscribe(events.put, path="record/record"):
            await runtime.send_signal("ready", {"number": 0})
            await events.get()  # without `wait_until_idle`, which dispatches by itself
        for number in (1, 2):
            await runtime.send_signal("ready", {"number": number})
        workspace.gate.set()
        await scheduler.wait_until_idle()
    assert workspace.calls == [0, 1, 2]


async def test_two_schedulers_start_one_run_for_each_signal(workspace):
    project = workspace.create_project(load={"signal": "ready"})
    async with (
        workspace.open_scheduler(project) as (_, leader),
        workspace.open_scheduler(project) as (runtime, follower),
    ):
        for number in range(3):
            await runtime.send_signal("ready", {"number": number})
        await asyncio.gather(leader.wait_until_idle(), follower.wait_until_idle())
    assert workspace.calls == [0, 1, 2]


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"numbr": 1}, "cannot start shop/load: unknown parameter 'numbr'; did you mean 'number'"),
        ({"number": "many"}, "the value of the parameter 'number' is not a valid int"),
    ],
)
async def test_bad_payload_is_rejected_by_any_sender(workspace, payload, message):
    await workspace.run_due_triggers(workspace.create_project(load={"signal": "ready"}))
    async with workspace.open_runtime() as sender:
        with pytest.raises(RefusedError, match=message):
            await sender.send_signal("ready", payload)


async def test_each_job_binds_its_own_keys_and_requires_them(workspace, call_recorder):
    packages = [
        Package(name, parameters={name: {"required": True}}, tasks={name: Task(call_recorder)})
        for name in ("day", "region")
    ]
    jobs = {name: {"package": name, "triggers": {"signal": "ready"}} for name in ("day", "region")}
    project = Project("shop", packages=packages, jobs=jobs)
    async with workspace.open_scheduler(project) as (runtime, scheduler):
        with pytest.raises(RefusedError, match="shop/region: the parameter 'region' is required"):
            await runtime.send_signal("ready", {"day": 1})
        await runtime.send_signal("ready", {"day": 1, "region": "north"})
        await scheduler.wait_until_idle()
    assert sorted(call_recorder.names) == ["day", "region"]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("token", None),
        ("number", "a sensitive value cannot be bound to the plain parameter 'number'"),
        ("numbr", "unknown parameter 'numbr'"),
    ],
)
async def test_payload_of_a_task_is_checked_by_the_triggered_run(workspace, key, message):
    signal = {"name": "ready", "payload": {key: {"expr": "@[$Package::secret]"}}}
    parameters = {"secret": {"default": "12345678", "sensitive": True}}
    sender = Package("sender", parameters=parameters, tasks={"send": Task(signal=signal)})
    project = workspace.create_project(load={"signal": "ready"})
    async with workspace.open_scheduler(project) as (runtime, scheduler):
        await runtime.run(sender)
        await scheduler.wait_until_idle()
        [run] = await runtime.runs(1)
    assert (run.job, run.status) == ("load", "failed" if message else "succeeded")
    assert not message or message in run.error.message
    assert b"12345678" not in (workspace.directory / "state.db").read_bytes()


@pytest.mark.parametrize(
    ("trigger", "finished_jobs", "run_count"),
    [
        ({"job": "a"}, "a b a", 2),
        ({"job": ["a", "b"]}, "a a", 0),
        ({"job": ["a", "b"]}, "a a b b", 1),
        ({"job": ["a", "b"]}, "a b b a", 2),
        ({"job": "broken"}, "broken", 0),
        ({"job": "broken", "status": "failed"}, "broken a", 1),
        ({"job": ["a", "broken"], "status": "finished"}, "broken a", 1),
    ],
)
async def test_jobs_that_finish_during_downtime_trigger(
    workspace, trigger, finished_jobs, run_count
):
    project = workspace.create_project(report=trigger)
    async with workspace.open_runtime() as runtime:
        await runtime.run(project, "a")  # before the trigger exists
        await workspace.run_due_triggers(project)
        for name in finished_jobs.split():
            await runtime.run(project, name)
    await workspace.run_due_triggers(project)
    assert len(workspace.calls) == run_count


async def test_files_trigger_once_for_each_version(workspace):
    project = workspace.create_project(ingest={"file": "in/*.csv", "stable_for": 0})
    inbox = workspace.directory / "in"
    for name in ("a.csv", "b.csv", "notes.txt", ".hidden.csv"):
        (inbox / name).write_text("id\n")
    await workspace.run_due_triggers(project)
    (inbox / "a.csv").chmod(0o600)
    await workspace.run_due_triggers(project)
    assert workspace.calls == [["a.csv", "b.csv"]]

    (inbox / "b.csv").write_text("id\n1\n")
    (inbox / "a.csv").rename(workspace.directory / "a.csv")
    await workspace.run_due_triggers(project)
    (workspace.directory / "a.csv").rename(inbox / "a.csv")
    await workspace.run_due_triggers(project)
    assert workspace.calls[1:] == [["b.csv"], ["a.csv"]]


async def test_outage_of_the_directory_repeats_no_file(workspace):
    project = workspace.create_project(ingest={"file": "in/*.csv", "stable_for": 0})
    inbox = workspace.directory / "in"
    (inbox / "a.csv").write_text("id\n")
    await workspace.run_due_triggers(project)
    inbox.rename(workspace.directory / "unmounted")
    await workspace.run_due_triggers(project)
    inbox.mkdir()
    await workspace.run_due_triggers(project)
    (workspace.directory / "unmounted").replace(inbox)
    await workspace.run_due_triggers(project)
    assert workspace.calls == [["a.csv"]]


async def test_file_triggers_only_once_it_is_closed_and_stable(workspace):
    project = workspace.create_project(ingest={"file": "in/*.csv", "stable_for": "500ms"})
    async with workspace.open_scheduler(project) as (runtime, scheduler):
        events = asyncio.Queue()
        async with runtime.subscribe(events.put, path="record/record"):
            with (workspace.directory / "in/open.csv").open("w"):
                (workspace.directory / "in/old.csv").write_text("id\n")
                os.utime(workspace.directory / "in/old.csv", (0, 0))
                await scheduler.wait_until_idle()
                assert workspace.calls == []
                await events.get()
                await scheduler.wait_until_idle()
                assert workspace.calls == [["old.csv"]]
            await scheduler.wait_until_idle()
    assert workspace.calls == [["old.csv"], ["open.csv"]]


async def test_resume_has_the_files_of_its_trigger(workspace, call_recorder):
    tasks = {"flaky": Task(call_recorder.create_failing_action(1))}
    tasks["record"] = Task(workspace.record, after="flaky")
    jobs = {"ingest": {"package": "load", "triggers": {"file": "in", "stable_for": 0}}}
    project = Project(
        "shop", folder=workspace.directory, packages=[Package("load", tasks=tasks)], jobs=jobs
    )
    (workspace.directory / "in/a.csv").write_text("id\n")
    await workspace.run_due_triggers(project)
    async with workspace.open_runtime() as runtime:
        assert (await runtime.resume(target=project)).status == "succeeded"
    assert workspace.calls == [["a.csv"]]


@pytest.mark.parametrize(
    ("triggers_by_job", "message"),
    [
        ({"x": {"job": "y"}, "y": {"job": ["a", "x"]}}, "the triggers form a cycle: y -> x -> y"),
        ({"x": {"job": "x"}}, "cycle: x -> x"),
        ({"x": {"job": "brokn"}}, "unknown job 'brokn'"),
        ({"x": {"file": "in", "signal": "s"}}, "exactly one of file, job, signal"),
        ({"x": {"signal": "s", "stable_for": 1}}, "'stable_for' requires 'file'"),
        ({"x": [{"signal": "s"}, {"signal": "s"}]}, "the trigger 'signal s' is listed twice"),
    ],
)
def test_bad_triggers_are_rejected(workspace, triggers_by_job, message):
    with pytest.raises(DefinitionError, match=message):
        workspace.create_project(**triggers_by_job)


async def test_cycle_through_a_signal_is_a_validation_error(runtime):
    packages = [Package("send", tasks={"send": Task(signal="again")}), Package("empty")]
    jobs = {
        "first": {"package": "empty", "triggers": {"signal": "again"}},
        "second": {"package": "send", "triggers": {"job": "first"}},
    }
    [problem] = await runtime.validate(Project("shop", packages=packages, jobs=jobs))
    assert problem.message == "the triggers and signals form a cycle: first -> second -> first"
