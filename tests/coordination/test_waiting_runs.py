"""Approvals, and runs that wait without a process."""

import asyncio
import signal
import subprocess
from datetime import UTC, datetime

import pytest

from packtrain import Foreach, Package, RefusedError, Runtime, Sequence, Task
from support.actions import fail, get_statuses
from support.project_directory import COMMAND
from support.runs import wait_for_event, wait_for_status

SUSPEND = frozendict(suspend_when_waiting=True)


def create_publisher(call_recorder, **task_keys):
    tasks = {
        "load": Task(call_recorder),
        "sign_off": Task(approval="Publish?", after="load", **task_keys),
        "publish": Task(call_recorder, after="sign_off"),
    }
    return Package("month", tasks=tasks)


async def list_events(runtime, run_id, name):
    return [event async for event in runtime.history(run_id) if event.event == name]


async def wait_for_deadline(runtime):
    [wait] = await runtime.list_waits()
    await asyncio.sleep((wait.deadline - datetime.now(UTC)).total_seconds() + 0.01)


async def test_approval_records_its_comment_and_time(persistent_runtime, call_recorder):
    run = await persistent_runtime.start(create_publisher(call_recorder))
    assert (await wait_for_event(run, "approval_requested")).message == "Publish?"
    earliest_time = datetime.now(UTC)
    assert await persistent_runtime.approve(run.id, "sign_off", comment="ok") == "month/sign_off"
    assert (await run.wait()).status == "succeeded"
    [decided] = await list_events(persistent_runtime, run.id, "approval_decided")
    assert (decided.is_approved, decided.comment) == (True, "ok")
    assert earliest_time <= decided.decision_time <= decided.time
    with pytest.raises(RefusedError, match="does not wait for an approval"):
        await persistent_runtime.reject(run.id)


async def test_rejection_fails_the_task_and_a_resume_asks_again(persistent_runtime, call_recorder):
    run = await persistent_runtime.start(create_publisher(call_recorder))
    await wait_for_status(run, "waiting")
    await persistent_runtime.reject(run.id, comment="totals differ")
    assert (await run.wait()).error.message == "rejected: totals differ"
    assert (await persistent_runtime.resume(run.id, **SUSPEND)).status == "waiting"
    await persistent_runtime.approve(run.id)
    assert (await persistent_runtime.resume(run.id)).status == "succeeded"
    assert call_recorder.names == ["load", "publish"]
    assert len(await list_events(persistent_runtime, run.id, "approval_requested")) == 2


async def test_approval_needs_a_path_if_several_are_pending(runtime):
    run = await runtime.start(Package("p", tasks={name: Task(approval={}) for name in "ab"}))
    await wait_for_status(run, "waiting")
    with pytest.raises(RefusedError, match="pending approvals are: p/a, p/b"):
        await runtime.approve(run.id)
    await runtime.approve(run.id, "p/b")
    await runtime.reject(run.id)
    assert get_statuses(await run.wait()) == {"a": "failed", "b": "succeeded"}


async def test_waiting_run_survives_its_runtime(tmp_path, call_recorder):
    package = create_publisher(call_recorder)
    async with Runtime(state=tmp_path / "s.db") as runtime:
        run = await runtime.start(package)
        await wait_for_status(run, "waiting")
    async with Runtime(state=tmp_path / "s.db") as runtime:
        assert (await runtime.summary(run.id)).status == "waiting"
        assert (await runtime.resume(run.id, package, **SUSPEND)).status == "waiting"
        await runtime.approve(run.id)
        assert (await runtime.resume(run.id, package)).status == "succeeded"
        assert len(await list_events(runtime, run.id, "approval_requested")) == 1
    assert call_recorder.names == ["load", "publish"]


async def test_waiting_run_survives_a_kill(project_directory):
    project_directory.write("main.yaml", "tasks: {sign_off: {approval: Publish?}}")
    command = [*COMMAND, "run", "main.yaml", "--json"]
    with subprocess.Popen(command, cwd=project_directory.path, stdout=subprocess.PIPE) as process:
        assert any(b'"waiting"' in line for line in process.stdout)
        process.send_signal(signal.SIGKILL)
    async with Runtime(state=project_directory / ".packtrain/state.db") as runtime:
        [run] = await runtime.runs()
        assert run.status == "waiting"
        assert "approval: Publish?" in project_directory.run_cli("waits").stdout
        completed = project_directory.run_cli("approve", run.id[:8], "sign_off", "--comment", "ok")
        assert completed.stdout == "Approved main/sign_off\n"
        assert (await runtime.resume(run.id)).status == "succeeded"


async def test_wait_holds_no_slot(runtime):
    tasks = {"wait": Task(wait={"signal": "ready"}), "send": Task(signal="ready")}
    assert (await runtime.run(Package("p", tasks=tasks, max_parallel=1))).status == "succeeded"


async def test_run_is_suspended_only_after_its_other_work(persistent_runtime, call_recorder):
    async def is_due(ctx):
        await asyncio.sleep(0.1)  # longer than the engine takes to notice a wait
        return True

    loop = Foreach(items=[1, 2, 3], parallel=2, tasks={"pause": Task(wait=0.05)})
    tasks = {
        "wait": Task(wait={"signal": "ready"}),
        "loop": Task(loop),
        "last": Task(call_recorder, after={"task": "loop", "when": is_due}),
    }
    result = await persistent_runtime.run(Package("p", tasks=tasks), **SUSPEND)
    assert (result.status, call_recorder.names) == ("waiting", ["last"])


@pytest.mark.parametrize("parallel", [False, 2])
async def test_loop_is_suspended_in_each_pass(persistent_runtime, call_recorder, parallel):
    tasks = {"wait": Task(wait={"signal": "ready"}), "work": Task(call_recorder, after="wait")}
    child = Package("child", tasks=tasks)
    loop = Foreach(items=[1, 2, 3], parallel=parallel, tasks={"call": Task(child)})
    result = await persistent_runtime.run(Package("p", tasks={"loop": Task(loop)}), **SUSPEND)
    for count in range(3):
        assert (result.status, len(call_recorder.paths)) == ("waiting", count)
        await persistent_runtime.send_signal("ready")
        result = await persistent_runtime.resume(result.id, **SUSPEND)
    assert result.status == "succeeded"
    assert len(set(call_recorder.paths)) == len(call_recorder.paths) == 3


async def test_timeout_and_retries_continue_across_suspensions(persistent_runtime, call_recorder):
    package = create_publisher(call_recorder, timeout=1, retries=1)
    result = await persistent_runtime.run(package, **SUSPEND)
    for _ in range(2):
        assert result.status == "waiting"
        await wait_for_deadline(persistent_runtime)
        with pytest.raises(RefusedError, match="does not wait for an approval"):
            await persistent_runtime.approve(result.id)
        result = await persistent_runtime.resume(result.id, **SUSPEND)
    assert result.error.message == "timed out after 1s while waiting for an approval"


async def test_timeout_of_a_container_continues_across_a_suspension(persistent_runtime):
    group = Task(Sequence({"sign_off": Task(approval={})}), timeout=1)
    result = await persistent_runtime.run(Package("p", tasks={"group": group}), **SUSPEND)
    await wait_for_deadline(persistent_runtime)
    result = await persistent_runtime.resume(result.id, **SUSPEND)
    assert (result.error.path, result.error.type) == ("p/group", "TimeoutError")


async def test_answer_before_the_deadline_counts_after_it(persistent_runtime, call_recorder):
    result = await persistent_runtime.run(create_publisher(call_recorder, timeout=1), **SUSPEND)
    [wait] = await persistent_runtime.list_waits()
    await persistent_runtime.approve(result.id)
    await asyncio.sleep((wait.deadline - datetime.now(UTC)).total_seconds() + 0.01)
    assert (await persistent_runtime.resume(result.id)).status == "succeeded"


async def test_wait_that_is_marked_done_takes_no_signal(persistent_runtime):
    tasks = {
        "first": Task(wait={"signal": "ready"}),
        "second": Task(approval={}, after="first"),
    }
    package = Package("p", tasks=tasks)
    result = await persistent_runtime.run(package, **SUSPEND)
    await persistent_runtime.resume(result.id, done="first", **SUSPEND)
    assert [wait.path for wait in await persistent_runtime.list_waits()] == ["p/second"]


async def test_abandoned_run_waits_no_more(persistent_runtime, call_recorder):
    result = await persistent_runtime.run(create_publisher(call_recorder), **SUSPEND)
    await persistent_runtime.abandon(result.id)
    assert await persistent_runtime.list_waits() == []


async def test_failure_that_stops_the_package_ends_its_waits(runtime):
    tasks = {
        "ask": Task(approval={}),
        "arrived": Task(wait={"signal": "ready"}),
        "load": Task(fail, after="arrived", fail_package_on_failure=True),
    }
    run = await runtime.start(Package("p", tasks=tasks))
    await wait_for_status(run, "waiting")
    await runtime.send_signal("ready")
    statuses = get_statuses(await run.wait())
    assert statuses == {"ask": "cancelled", "arrived": "succeeded", "load": "failed"}


async def test_run_with_a_failure_is_not_suspended(persistent_runtime):
    ask = Task(approval={}, after={"task": "load", "outcome": "failure"})
    package = Package("p", tasks={"load": Task(fail), "ask": ask}, max_errors=1)
    run = await persistent_runtime.start(package, **SUSPEND)
    await wait_for_status(run, "waiting")
    await persistent_runtime.approve(run.id)
    assert get_statuses(await run.wait()) == {"load": "failed", "ask": "succeeded"}


@pytest.mark.parametrize(
    "task",
    [
        "{approval: Publish?}",
        "{wait: {signal: ready}}",
        "{approval: Publish?, transaction: not_supported}",
    ],
)
async def test_wait_inside_a_transaction_is_a_validation_error(project_directory, task):
    package = f"{{transaction: required, tasks: {{wait: {task}}}}}"
    [problem] = await project_directory.validate(package, offline=True)
    assert problem.path == "main/wait"
    assert "inside the transaction of main" in problem.message


async def test_unknown_notification_is_a_validation_error(project_directory):
    [problem] = await project_directory.validate("tasks: {ask: {approval: {notify: chat}}}")
    assert "unknown notification 'chat'" in problem.message


async def test_approval_is_logged_without_a_secret_in_its_comment(tmp_path):
    parameters = {"password": {"default": "s3cret-value", "sensitive": True}}
    package = Package("p", parameters=parameters, tasks={"ask": Task(approval="Publish?")})
    async with Runtime(state=tmp_path / "s.db") as runtime:
        result = await runtime.run(package, **SUSPEND)
        await runtime.approve(result.id, comment="checked with s3cret-value \udce9")
        assert (await runtime.resume(result.id)).status == "succeeded"
        messages = [event.message for event in await list_events(runtime, result.id, "log")]
    assert messages == ["waiting for an approval: Publish?", "approved: checked with *** \udce9"]
    assert b"s3cret-value" not in (tmp_path / "s.db").read_bytes()
