"""Stored signals: who receives them, and when a task's signal takes effect."""

import asyncio
import datetime
import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import Package, RefusedError, Runtime, Task
from support.actions import fail
from support.runs import wait_for_status


def create_receiver(name="receiver", signal="ready", **task_keys):
    wait = Task(wait={"signal": signal, "into": "payload"}, **task_keys)
    return Package(name, variables={"payload": {"type": "object"}}, tasks={"arrived": wait})


@pytest.fixture(params=["state_file", "no_state_file"])
async def any_runtime(request, tmp_path):
    state_file = tmp_path / "state.db" if request.param == "state_file" else None
    async with Runtime(state=state_file) as runtime:
        yield runtime


async def test_signal_sent_before_the_wait_keeps_its_values(any_runtime):
    payload = {"day": datetime.date(2027, 1, 8), "amount": Decimal("1.10"), "$id": 2**63}
    assert await any_runtime.send_signal("ready", payload)
    result = await any_runtime.run(create_receiver())
    assert result.variables["payload"] == payload


async def test_signal_continues_a_waiting_run(any_runtime):
    run = await any_runtime.start(create_receiver())
    await wait_for_status(run, "waiting")
    [wait] = await any_runtime.list_waits(run.id)
    assert (wait.path, wait.signal) == ("receiver/arrived", "ready")
    await any_runtime.send_signal("other")
    await any_runtime.send_signal("ready", {"n": 1})
    assert (await run.wait()).variables["payload"] == {"n": 1}
    assert await any_runtime.list_waits() == []


async def test_signal_from_another_runtime_continues_a_waiting_run(tmp_path):
    async with Runtime(state=tmp_path / "s.db") as host, Runtime(state=tmp_path / "s.db") as other:
        run = await host.start(create_receiver())
        await wait_for_status(run, "waiting")
        assert (await other.summary(run.id)).status == "waiting"
        await other.send_signal("ready", {"n": 1})
        assert (await run.wait()).status == "succeeded"


async def test_signal_with_a_repeated_key_is_ignored(any_runtime):
    assert await any_runtime.send_signal("ready", {"n": 1}, key="batch-1")
    assert not await any_runtime.send_signal("ready", {"n": 2}, key="batch-1")
    assert await any_runtime.send_signal("other", key="batch-1")
    assert (await any_runtime.run(create_receiver())).variables["payload"] == {"n": 1}
    result = await any_runtime.run(create_receiver(timeout=0.05))
    assert result.error.type == "TimeoutError"
    assert result.error.message == "timed out after 0.05s while waiting for the signal 'ready'"


async def test_signal_reaches_each_package_but_only_one_run_of_each(any_runtime):
    runs = []
    for name in ("first", "first", "second"):
        runs.append(await any_runtime.start(create_receiver(name)))
        await wait_for_status(runs[-1], "waiting")
    await any_runtime.send_signal("ready", {"n": 1})
    assert [wait.run for wait in await any_runtime.list_waits()] == [runs[1].id]
    await any_runtime.send_signal("ready", {"n": 2})
    assert [(await run.wait()).variables["payload"]["n"] for run in runs] == [1, 2, 1]


async def test_new_package_skips_the_signals_that_others_received_before_it(any_runtime):
    await any_runtime.send_signal("ready", {"n": 1})
    await any_runtime.run(create_receiver("old"))
    await any_runtime.send_signal("ready", {"n": 2})
    assert (await any_runtime.run(create_receiver("new"))).variables["payload"] == {"n": 2}


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_ended_wait_takes_no_signal(any_runtime, ending):
    run = await any_runtime.start(create_receiver(timeout=0.2 if ending == "timeout" else None))
    if ending == "cancel":
        await wait_for_status(run, "waiting")
        run.cancel()
    assert (await run.wait()).status != "succeeded"
    await any_runtime.send_signal("ready", {"n": 1})
    assert (await any_runtime.run(create_receiver())).variables["payload"] == {"n": 1}


@settings(max_examples=15)
@given(operations=st.lists(st.sampled_from(["send", "start"]), max_size=10))
async def test_each_signal_is_received_once_and_in_order(tmp_path_factory, operations):
    async with Runtime(state=tmp_path_factory.mktemp("state") / "s.db") as runtime:
        count = max(operations.count("send"), operations.count("start"))
        for operation in ("send", "start"):
            operations = operations + [operation] * (count - operations.count(operation))
        runs = []
        sent_count = 0
        for operation in operations:
            if operation == "send":
                await runtime.send_signal("ready", {"n": sent_count})
                sent_count += 1
                continue
            runs.append(await runtime.start(create_receiver()))
            await (
                runs[-1].wait() if len(runs) <= sent_count else wait_for_status(runs[-1], "waiting")
            )
        assert [(await run.wait()).variables["payload"]["n"] for run in runs] == list(range(count))


async def test_signal_task_takes_effect_when_its_transaction_commits(any_runtime):
    is_sent = asyncio.Event()
    may_commit = asyncio.Event()

    async def hold(ctx):
        is_sent.set()
        await may_commit.wait()

    tasks = {
        "announce": Task(signal={"name": "ready", "payload": {"n": {"expr": "1 + 1"}}}),
        "hold": Task(hold, after="announce"),
    }
    receiver = await any_runtime.start(create_receiver())
    await wait_for_status(receiver, "waiting")
    sender = await any_runtime.start(Package("sender", tasks=tasks, transaction="required"))
    await is_sent.wait()
    assert len(await any_runtime.list_waits()) == 1
    may_commit.set()
    assert (await receiver.wait()).variables["payload"] == {"n": 2}
    assert (await sender.wait()).status == "succeeded"


async def test_rolled_back_signal_is_not_sent(any_runtime):
    async def send_and_fail(ctx):
        await ctx.send_signal("ready")
        raise RuntimeError("broken")

    tasks = {"announce": Task(signal="ready"), "broken": Task(fail, after="announce")}
    await any_runtime.run(Package("sender", tasks=tasks, transaction="required"))
    await any_runtime.run(Package("sender", tasks={"send": Task(send_and_fail, retries=1)}))
    assert (await any_runtime.run(create_receiver(timeout=0.05))).status == "failed"


async def test_resume_does_not_repeat_a_signal(persistent_runtime, call_recorder):
    tasks = {
        "load": Task(call_recorder.create_failing_action(1)),
        "announce": Task(signal="ready", after={"task": "load", "outcome": "completion"}),
    }
    assert (await persistent_runtime.run(Package("sender", tasks=tasks))).status == "failed"
    assert (await persistent_runtime.resume()).status == "succeeded"
    assert (await persistent_runtime.run(create_receiver())).status == "succeeded"
    assert (await persistent_runtime.run(create_receiver(timeout=0.05))).status == "failed"


async def test_child_process_sends_and_receives_signals(project_directory):
    project_directory.write(
        "child.yaml",
        """
        tasks:
          send: {signal: {name: ready, payload: {n: 7}}}
          receive: {wait: {signal: ready, into: {n: n}}}
        """,
    )
    result = await project_directory.expect_success(
        """
        variables: {n: 0}
        tasks:
          call: {package: {file: child.yaml, executor: process}}
        """
    )
    assert result.variables["n"] == 7


@pytest.mark.parametrize(
    ("name", "payload", "message"),
    [
        ("", {}, "not empty"),
        ("a\nb", {}, "control characters"),
        ("x" * 201, {}, "at most 200 characters"),
        ("ready", [1], "must be a mapping, not a list"),
        ("ready", {"day": object()}, "the payload's 'day' is a object"),
        ("ready", {"text": "x" * (1 << 20)}, "at most 1,048,576 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_signal_is_rejected(persistent_runtime, name, payload, message):
    with pytest.raises(RefusedError, match=message):
        await persistent_runtime.send_signal(name, payload)


async def test_payload_without_the_bound_key_names_it(runtime):
    wait = Task(wait={"signal": "ready", "into": {"day": "date"}})
    await runtime.send_signal("ready", {"month": 1})
    result = await runtime.run(Package("p", variables={"day": ""}, tasks={"wait": wait}))
    assert "has no key 'date' for the variable day; its keys are: month" in result.error.message


async def test_secret_in_a_payload_is_neither_stored_nor_logged(project_directory):
    sender = project_directory.write(
        "sender.yaml",
        """
        parameters: {token: {type: string, sensitive: true}}
        tasks:
          send: {signal: {name: ready, payload: {token: {expr: "@[$Package::token]"}}}}
        """,
    )
    receiver = project_directory.write(
        "receiver.yaml",
        """
        variables: {token: ""}
        tasks:
          receive: {wait: {signal: ready, into: {token: token}}}
          show: {after: receive, log: {expr: '"token " + @token'}}
        """,
    )
    async with Runtime(state=project_directory / "state/s.db") as runtime:
        await runtime.send_signal("external", {"password": "another-password"})
        await runtime.run(sender, parameters={"token": "correct-horse"})
        run = await runtime.start(receiver)
        messages = [event.message async for event in run.events() if event.event == "log"]
    assert messages == ["token ***"]
    stored_bytes = (project_directory / "state/s.db").read_bytes()
    assert b"correct-horse" not in stored_bytes
    assert b"another-password" not in stored_bytes


def test_signal_command_stores_a_signal_before_the_first_run(project_directory):
    project_directory.write("project.yaml", "name: shop\n")
    project_directory.write(
        "packages/load.yaml",
        """
        variables: {day: "", count: 0}
        tasks:
          arrived: {wait: {signal: ready, into: {day: day, count: count}}}
          show: {after: arrived, log: {expr: '@day + " " + (DT_WSTR, 9)(@count + 1)'}}
        """,
    )
    arguments = ["signal", "ready", "-p", "day=monday", "--payload", json.dumps({"count": 4})]
    assert "stored" in project_directory.run_cli(*arguments, "--key", "k").stdout
    assert "ignored" in project_directory.run_cli(*arguments, "--key", "k").stdout
    completed = project_directory.run_cli("run", "load")
    assert "monday 5" in completed.stdout + completed.stderr


@pytest.mark.parametrize("key", ["", "\ud800", 17])
async def test_invalid_key_is_rejected(persistent_runtime, key):
    with pytest.raises(RefusedError, match="a signal's key must be printable text"):
        await persistent_runtime.send_signal("ready", key=key)


async def test_empty_key_fails_the_sending_task(runtime):
    send = Task(signal={"name": "ready", "key": {"expr": '""'}})
    result = await runtime.run(Package("p", tasks={"send": send}))
    assert "a signal's key must be printable text" in result.error.message
