"""The run queue, idempotency keys and the election of a leader."""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from datetime import date

import pytest

from packtrain import (
    IdempotencyKeyError,
    OverlapError,
    RefusedError,
    Runtime,
    Scheduler,
    UnknownTargetError,
)
from packtrain.runtime.services.queueing import enqueue_job, enqueue_start
from support.actions import get_statuses

NOTE = {"python": "steps:note"}
WAIT = {"wait": {"file": "go", "every": "10ms", "stable_for": 0}}
NUMBERED = {"parameters": {"number": 0}}


@pytest.fixture
def open_scheduler(project_directory):
    """A context manager that yields a runtime and its scheduler, on the project's state file."""

    @asynccontextmanager
    async def open_scheduler(**options):
        async with (
            Runtime(state=project_directory / "state.db") as runtime,
            Scheduler(runtime, project_directory.path, **options) as scheduler,
        ):
            yield runtime, scheduler

    return open_scheduler


async def wait_for_event(run, event_name):
    async with asyncio.timeout(30):
        await anext(event async for event in run.events() if event.event == event_name)


async def enqueue_occurrence(runtime, scheduler, key, **parameters):
    request = {"trigger": "file", "parameters": parameters, "trigger_data": {"files": [key]}}
    return await enqueue_job(runtime.launcher, scheduler.projects["dw"], "nightly", key, request)


@pytest.mark.parametrize("name", ["nightly", "packages/load"])
async def test_queued_runs_survive_restart_and_start_once_in_order(project, open_scheduler, name):
    project(package=NUMBERED)
    async with open_scheduler(is_standby=True) as (runtime, scheduler):
        runs = [
            await scheduler.enqueue("dw", name, parameters={"number": number})
            for number in range(6)
        ]
        runs[2].cancel()
        assert (await runs[2].wait()).status == "cancelled"
        assert [run.attempt for run in await runtime.runs()] == [0] * 6
        assert (await runtime.summary(runs[0].id)).status == "queued"
    async with open_scheduler(max_runs=1) as (runtime, scheduler), open_scheduler():
        await scheduler.wait_until_idle()
        events = [event.event async for event in runtime.history(runs[0].id)]
        with pytest.raises(RefusedError, match="older work could overwrite its results"):
            await runtime.resume(runs[2].id)
    assert project.notes() == ["t 0", "t 1", "t 3", "t 4", "t 5"]
    assert (events[:2], events[-1]) == (["run_queued", "run_started"], "run_finished")


async def test_enqueue_rejects_invalid_request(project, open_scheduler):
    project(package=NUMBERED)
    async with open_scheduler() as (runtime, scheduler):
        with pytest.raises(RefusedError, match="number"):
            await scheduler.enqueue("dw", parameters={"number": "many"})
        with pytest.raises(RefusedError, match="'replace' contains a function"):
            await scheduler.enqueue("dw", replace={"t": lambda ctx: None})
        with pytest.raises(UnknownTargetError, match="unknown project 'other'"):
            await scheduler.enqueue("other")
        assert await runtime.runs() == []


async def test_queue_encrypts_parameters_and_keeps_their_types(
    project, project_directory, open_scheduler
):
    declarations = {"token": {"type": "string", "sensitive": True}, "day": {"type": "date"}}
    project(package={"parameters": declarations})
    async with open_scheduler() as (_, scheduler):
        parameters = {"token": "hunter2-secret", "day": date(2027, 1, 5)}
        run = await scheduler.enqueue("dw", parameters=parameters, idempotency_key="k")
        (await run.wait()).raise_for_status()
    assert project.notes() == ["t hunter2-secret 2027-01-05"]
    with closing(sqlite3.connect(project_directory / "state.db")) as state:
        assert "hunter2" not in "".join(state.iterdump())


async def test_occurrence_is_deduplicated_and_waits_for_running_job(
    project, project_directory, open_scheduler
):
    project({"a": NOTE, "b": {"after": "a", **WAIT}}, package=NUMBERED)
    async with open_scheduler() as (runtime, scheduler):
        manual_run = await runtime.start(project_directory.path)
        run_id = await enqueue_occurrence(runtime, scheduler, "a.csv", number=1)
        assert await enqueue_occurrence(runtime, scheduler, "a.csv", number=2) is None
        await wait_for_event(manual_run, "task_finished")
        await scheduler.wait_until_idle()
        assert (await runtime.summary(run_id)).status == "queued"
        project_directory.write("go", "")
        (await (await runtime.get(run_id)).wait()).raise_for_status()
        started = await runtime.launcher.repository.history.get_last_start(run_id)
        assert started.request["options"]["trigger_data"] == {"files": ["a.csv"]}
    assert project.notes() == ["a 0", "a 1"]


async def test_rejected_occurrence_fails_without_blocking_queue(project, open_scheduler):
    project(package=NUMBERED)
    async with open_scheduler() as (runtime, scheduler):
        run_id = await enqueue_occurrence(runtime, scheduler, "a.csv", number="many")
        await enqueue_occurrence(runtime, scheduler, "b.csv", number=2)
        await scheduler.wait_until_idle()
        run = await runtime.summary(run_id)
    assert (run.status, "number" in run.error.message) == ("failed", True)
    assert project.notes() == ["t 2"]


async def test_queued_run_stays_queued_until_unfinished_run_is_resolved(
    load_project, project_directory, open_scheduler
):
    load_project({"schedules": []})
    async with open_scheduler() as (runtime, scheduler):
        failed = await runtime.run(project_directory.path)
        run = await scheduler.enqueue("dw", parameters={"source": "b"})
        await scheduler.wait_until_idle()
        assert (await runtime.summary(run.id)).status == "queued"
        assert (await runtime.summary(failed.id)).attempt == 2
        project_directory.write("open", "")
        await runtime.resume(failed.id)
        (await run.wait()).raise_for_status()
    assert load_project.get_rows() == ["a", "b"]


async def test_paused_job_keeps_its_runs_queued(project, open_scheduler):
    project()
    async with open_scheduler() as (runtime, scheduler):
        schedules = runtime.launcher.repository.schedules
        await schedules.set_paused("dw/jobs/nightly", True)
        run = await scheduler.enqueue("dw")
        await scheduler.wait_until_idle()
        assert project.notes() == []
        await schedules.set_paused("dw/jobs/nightly", False)
        (await run.wait()).raise_for_status()


async def test_run_that_was_overtaken_in_queue_can_be_resumed(
    project, project_directory, open_scheduler
):
    project({"t": {"python": "steps:gate"}})
    async with open_scheduler(is_standby=True) as (runtime, scheduler):
        run = await scheduler.enqueue("dw", "packages/load")
        await runtime.run(project_directory.path, "packages/load", replace={"t": lambda ctx: None})
        await scheduler.activate()
        assert (await run.wait()).status == "failed"
        await scheduler.wait_until_idle()
        project_directory.write("open", "")
        (await runtime.resume(run.id)).raise_for_status()


async def test_checkpoint_resumes_earlier_run_in_place_of_queued_start(
    project, project_directory, open_scheduler
):
    tasks = {"a": NOTE, "b": {"after": "a", "python": "steps:gate"}}
    project(tasks, package={"checkpoint": {"usage": "if_exists"}})
    async with open_scheduler() as (runtime, scheduler):
        failed = await runtime.run(project_directory.path, "packages/load")
        project_directory.write("open", "")
        result = await (await scheduler.enqueue("dw", "packages/load")).wait()
        await scheduler.wait_until_idle()
        assert (result.status, failed.id in result.error.message) == ("abandoned", True)
        assert (await runtime.summary(failed.id)).status == "succeeded"
    assert project.notes() == ["a", "b", "b"]


async def test_follower_takes_over_queue_and_interrupted_package_run(
    project, project_directory, open_scheduler
):
    project({"a": NOTE, "b": {"after": "a", **WAIT}}, package=NUMBERED)
    async with AsyncExitStack() as leader_stack:
        _, leader = await leader_stack.enter_async_context(open_scheduler(max_runs=1))
        async with open_scheduler(max_runs=1) as (runtime, follower):
            assert (leader.is_leader, follower.is_leader) == (True, False)
            runs = [
                await follower.enqueue("dw", "packages/load", parameters={"number": number})
                for number in range(2)
            ]
            await wait_for_event(runs[0], "task_finished")
            await leader_stack.aclose()
            project_directory.write("go", "")
            (await runs[1].wait()).raise_for_status()
            await follower.wait_until_idle()
            assert [run.status for run in await runtime.runs()] == ["succeeded"] * 2
            assert follower.is_leader
    assert project.notes() == ["a 0", "a 1"]


async def test_idempotency_key_returns_one_run_to_concurrent_callers(project, project_directory):
    project(package=NUMBERED)

    async def run_in_new_runtime():
        async with Runtime(state=project_directory / "state.db") as runtime:
            return await runtime.run(project_directory.path, idempotency_key="request-42")

    results = await asyncio.gather(*(run_in_new_runtime() for _ in range(4)))
    assert len({(result.id, result.status) for result in results}) == 1
    repeated = project_directory.run_cli(
        "run", "--state", "state.db", "--idempotency-key", "request-42"
    )
    assert f"Run {results[0].id} succeeded" in repeated.stdout
    assert project.notes() == ["t 0"]


async def test_idempotency_key_is_shared_by_start_and_enqueue(
    project, project_directory, open_scheduler
):
    project({"w": WAIT}, package={"parameters": {"token": {"default": "", "sensitive": True}}})
    request = {"parameters": {"token": "first"}, "idempotency_key": "k"}
    async with open_scheduler() as (runtime, scheduler):
        run = await runtime.start(project_directory.path, **request)
        assert (await runtime.start(project_directory.path, **request)).id == run.id
        assert (await scheduler.enqueue("dw", **request)).id == run.id
        with pytest.raises(IdempotencyKeyError, match=run.id):
            await scheduler.enqueue("dw", **request | {"parameters": {"token": "second"}})
        with pytest.raises(IdempotencyKeyError):
            await runtime.start(project_directory.path, "packages/load", **request)
        with pytest.raises(OverlapError):
            await runtime.start(project_directory.path, idempotency_key="rejected")
        queued_run = await scheduler.enqueue("dw", idempotency_key="rejected")
        assert (await runtime.summary(queued_run.id)).status == "queued"


@pytest.mark.parametrize("key", ["", "k" * 256, 42, "line\nbreak"])
async def test_invalid_idempotency_key_is_rejected(project, persistent_runtime, key):
    with pytest.raises(RefusedError, match="idempotency_key must be"):
        await persistent_runtime.run(project(), idempotency_key=key)


async def test_idempotency_key_requires_state_file(project):
    async with Runtime() as runtime:
        with pytest.raises(RefusedError, match="needs a state file"):
            await runtime.run(project(), idempotency_key="k")


async def test_waiting_run_fails_if_its_package_was_removed(
    project, project_directory, open_scheduler
):
    project()
    package_file = project_directory.write("packages/wait.yaml", "tasks: {w: {wait: {signal: go}}}")
    async with open_scheduler() as (runtime, scheduler):
        run = await scheduler.enqueue("dw", "wait")
        await scheduler.wait_until_idle()
        assert (await runtime.summary(run.id)).status == "waiting"
        package_file.unlink()
        await runtime.send_signal("go")
        result = await run.wait()
    assert (result.status, result.error.type) == ("failed", "UnknownTargetError")


async def test_waiting_job_skips_firings_and_keeps_its_resume_limit(project, scheduled):
    tasks = {"w0": {"wait": {"signal": "s0"}}}
    for index in range(1, 5):
        tasks[f"w{index}"] = {"after": f"w{index - 1}", "wait": {"signal": f"s{index}"}}
    tasks["last"] = {"after": "w4", **WAIT}
    directory = project(tasks, job={"schedules": {"every": "1h", "timezone": "UTC"}})
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00", "01T11:00")
        for index in range(4):
            await advance.runtime.send_signal(f"s{index}")
            await advance(None)
        await advance.runtime.send_signal("s4")
        events = (await advance.get_latest_run()).events()
        await anext(event async for event in events if event.path == "load/last")
    assert scheduled.runs == [("01T10:00", "running")]
    assert [first for first, _, _ in scheduled.skips] == ["01T11:00"]
    (directory / "go").touch()
    async with scheduled("01T11:30"):
        pass
    assert scheduled.runs == [("01T10:00", "succeeded")]


async def test_run_that_cannot_be_suspended_leaves_capacity(
    project, project_directory, open_scheduler
):
    wait = {"wait": {"signal": "ready"}, "after": {"task": "load", "outcome": "failure"}}
    project({"load": {"fail": "no input"}, "wait": wait}, package={"max_errors": 1})
    project_directory.write("packages/sender.yaml", "tasks: {send: {signal: ready}}")
    async with open_scheduler(max_runs=1) as (_, scheduler):
        receiver = await scheduler.enqueue("dw", "nightly")
        await scheduler.enqueue("dw", "sender")
        assert get_statuses(await receiver.wait())["wait"] == "succeeded"


async def test_start_by_hand_overtakes_the_queue_of_a_job_on_hold(
    project, project_directory, open_scheduler
):
    target = project({"t": {"python": "steps:gate"}}, {"after_failure": "hold"}, NUMBERED)
    async with open_scheduler() as (runtime, scheduler):
        for number in (1, 2):
            await scheduler.enqueue("dw", "nightly", parameters={"number": number})
        await scheduler.wait_until_idle()
        project_directory.write("open", "")
        request = {"parameters": {"number": 3}, "trigger": "api"}
        await enqueue_start(runtime.launcher, target, "nightly", request, is_manual=True)
        await scheduler.wait_until_idle()
    assert project.notes() == ["t 1", "t 3", "t 2"]
