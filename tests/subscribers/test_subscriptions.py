"""`Runtime.subscribe`, with and without a state file and a name."""

import asyncio
import sqlite3
import sys
import time
from contextlib import closing

import pytest

from packtrain import Foreach, Package, RefusedError, Runtime, Subscriber, Task
from packtrain.events import Decided, Log, RunFinished, RunStarted, TaskFinished

LOAD = Package("load", tasks={"a": Task(log="a"), "b": Task(log="b", after=["a"])})
KILLED_PROGRAM = """
import asyncio, os, sys
from packtrain import Package, Runtime, Task
from packtrain.events import TaskFinished

async def main():
    async def exit_process(event):
        os._exit(9)

    package = Package("load", tasks={"a": Task(log="a"), "b": Task(wait="1m", after=["a"])})
    async with Runtime(state=sys.argv[1]) as runtime:
        async with runtime.subscribe(exit_process, TaskFinished, name="audit"):
            await runtime.run(package)

asyncio.run(main())
"""


class Recorder(list):
    """A handler that records its events."""

    async def __call__(self, event):
        self.append(event)

    def get_outcomes(self):
        return [(event.path, event.status) for event in self]


@pytest.fixture
def state_file(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture(params=["memory", "journal"])
async def any_runtime(request, state_file):
    async with Runtime(state=state_file if request.param == "journal" else None) as runtime:
        yield runtime


async def run_killed_program(state_file):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED_PROGRAM, state_file)
    assert await process.wait() == 9


async def create_cursor(runtime, name="audit"):
    async with runtime.subscribe(Recorder(), name=name):
        pass


def execute_sql(state_file, statement):
    with closing(sqlite3.connect(state_file, autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize(
    ("pattern", "expected_paths"),
    [
        ("p/each/t", ["p/each[1]/t", "p/each[2]/t"]),
        ("p/each[1]/*", ["p/each[1]/t"]),
        ("*/?", ["p/each[1]/t", "p/each[2]/t"]),
        ("other/*", []),
    ],
)
async def test_subscribe_filters_by_class_and_path(any_runtime, pattern, expected_paths):
    loop = Foreach(items=["x", "y"], as_="item", tasks={"t": Task(log="t")})
    events = Recorder()
    async with any_runtime.subscribe(events, TaskFinished, path=pattern):
        await any_runtime.run(Package("p", tasks={"each": Task(loop)}))
    assert [event.path for event in events] == expected_paths


async def test_subscription_is_added_and_removed_during_a_run(any_runtime):
    started = {name: asyncio.Event() for name in "abc"}
    released = {name: asyncio.Event() for name in "abc"}

    async def wait_for_release(ctx):
        started[ctx.path[-1]].set()
        await released[ctx.path[-1]].wait()

    tasks = {
        "a": Task(wait_for_release),
        "b": Task(wait_for_release, after=["a"]),
        "c": Task(wait_for_release, after=["b"]),
    }
    run = asyncio.create_task(any_runtime.run(Package("p", tasks=tasks)))
    await started["a"].wait()
    events = Recorder()
    async with any_runtime.subscribe(events, TaskFinished):
        released["a"].set()
        await started["b"].wait()
    released["b"].set()
    released["c"].set()
    await run
    assert events.get_outcomes() == [("p/a", "succeeded")]


async def test_handler_can_start_a_run_and_its_error_skips_only_one_event(any_runtime):
    statuses = []

    async def run_report(event):
        if not statuses:
            statuses.append("raised")
            raise ConnectionError
        statuses.append((await any_runtime.run(Package("report"))).status)

    async with any_runtime.subscribe(run_report, TaskFinished) as subscription:
        await any_runtime.run(LOAD)
        await subscription.flush()
        assert statuses == ["raised", "succeeded"]


async def test_handler_can_close_its_subscription(any_runtime):
    paths = []

    async def handle_once(event):
        paths.append(event.path)
        await subscription.close()

    async with any_runtime.subscribe(handle_once, TaskFinished) as subscription:
        await any_runtime.run(LOAD)
    assert paths == ["load/a"]


@pytest.mark.parametrize("max_wait", [10, 0])
async def test_full_queue_blocks_the_run_then_drops_and_reports(runtime, monkeypatch, max_wait):
    module = "packtrain.subscribers.subscriptions.memory_subscription"
    monkeypatch.setattr(f"{module}.QUEUE_SIZE", 5)
    monkeypatch.setattr(f"{module}._BACKPRESSURE_TIMEOUT", max_wait)
    events = []
    gaps = Recorder()
    released = asyncio.Event()

    async def handle_event(event):
        if not max_wait:
            await released.wait()
        events.append(event)

    async def write_lines(ctx):
        for index in range(50):
            ctx.log.info(str(index))

    async with runtime.subscribe(handle_event, Log, on_gap=gaps):
        await runtime.run(Package("p", tasks={"t": Task(write_lines)}))
        released.set()
    dropped_count = sum(int(gap.reason.split()[0]) for gap in gaps)
    assert (len(events) + dropped_count, events[-1].message) == (50, "49")
    assert bool(dropped_count) == (not max_wait)


async def test_subscribe_rejects_invalid_arguments(runtime):
    with pytest.raises(RefusedError, match="need a state file"):
        runtime.subscribe(Recorder(), name="audit")
    for event_class in ("task_finished", Decided):
        with pytest.raises(TypeError, match="expected a public class"):
            runtime.subscribe(Recorder(), event_class)
    with pytest.raises(TypeError, match="expected an async function"):
        runtime.subscribe(TaskFinished)


async def test_sequence_is_equal_for_live_stored_and_replayed_events(persistent_runtime):
    runs = [await persistent_runtime.start(LOAD) for _ in range(3)]
    live_events = [event for run in runs async for event in run.events()]
    stored_events = [event for run in runs async for event in persistent_runtime.history(run.id)]
    replayed_events = Recorder()
    async with persistent_runtime.subscribe(replayed_events, after=0):
        pass
    expected = [(event.sequence, event.run, event.event) for event in live_events]
    assert [(event.sequence, event.run, event.event) for event in stored_events] == expected
    assert [(event.sequence, event.run, event.event) for event in replayed_events] == sorted(
        expected
    )


async def test_named_subscriber_retries_in_order_and_continues_after_a_restart(state_file):
    attempts = []

    async def fail_twice(event):
        attempts.append(event.path)
        if len(attempts) < 3:
            raise ConnectionError

    async with Runtime(state=state_file) as runtime:
        await runtime.run(LOAD)  # before the cursor exists
        async with runtime.subscribe(fail_twice, TaskFinished, name="audit"):
            await runtime.run(LOAD)
        missed_run = await runtime.run(LOAD)
        [cursor] = await runtime.list_subscriptions()
    assert attempts == ["load/a", "load/a", "load/a", "load/b"]
    assert (cursor.name, cursor.lag > 0, cursor.is_active) == ("audit", True, False)
    events = Recorder()
    async with Runtime(state=state_file) as runtime:
        await runtime.subscribe(events, TaskFinished, name="audit").open()
    assert [event.run for event in events] == [missed_run.id] * 2


async def test_named_subscriber_keeps_its_position_when_closed_while_failing(persistent_runtime):
    async def fail_at_b(event):
        assert event.path != "load/b"

    async with persistent_runtime.subscribe(fail_at_b, TaskFinished, name="audit"):
        await persistent_runtime.run(LOAD)
    events = Recorder()
    async with persistent_runtime.subscribe(events, TaskFinished, name="audit"):
        pass
    assert events.get_outcomes() == [("load/b", "succeeded")]


async def test_name_has_one_consumer_and_the_standby_takes_over(state_file):
    first_events = Recorder()
    second_events = Recorder()
    async with Runtime(state=state_file) as first, Runtime(state=state_file) as second:
        active = first.subscribe(first_events, RunFinished, name="audit")
        await active.open()
        async with second.subscribe(second_events, RunFinished, name="audit") as standby:
            first_run = await second.run(LOAD)
            await standby.flush()
            with pytest.raises(RefusedError, match="a process consumes it"):
                await second.remove_subscription("audit")
            await active.close()
            second_run = await first.run(LOAD)
        await second.remove_subscription("audit")
        assert await second.list_subscriptions() == []
    assert [event.run for event in first_events] == [first_run.id]
    assert [event.run for event in second_events] == [second_run.id]


@pytest.mark.parametrize("is_resumed_first", [False, True])
async def test_named_subscriber_receives_the_events_and_end_of_a_killed_run(
    state_file, is_resumed_first
):
    await run_killed_program(state_file)
    events = Recorder()
    async with Runtime(state=state_file) as runtime:
        if is_resumed_first:
            await runtime.resume(target=LOAD)
        async with runtime.subscribe(events, TaskFinished, RunFinished, name="audit"):
            pass
    outcomes = events.get_outcomes()
    assert outcomes[:2] == [("load/a", "succeeded"), ("load", "interrupted")]
    assert outcomes.count(("load", "interrupted")) == 1


async def prune_history(state_file):
    """Open a runtime whose maintenance prunes before it closes."""
    async with Runtime(state=state_file, keep_history=0) as runtime:
        runtime.launcher.start_maintenance()


async def create_expired_run(runtime):
    result = await runtime.run(Package("old", tasks={"t": Task(fail="expected")}))
    await runtime.abandon(result.id)


async def test_retention_waits_for_a_cursor_then_reports_a_gap(state_file):
    async with Runtime(state=state_file) as runtime:
        await create_cursor(runtime)
        await create_expired_run(runtime)
    [(last_sequence,)] = execute_sql(state_file, "SELECT max(id) FROM journal")
    await prune_history(state_file)
    assert execute_sql(state_file, "SELECT status FROM runs") == [("abandoned",)]

    execute_sql(state_file, f"UPDATE runs SET finished = {time.time() - 31 * 86400}")
    await prune_history(state_file)
    assert execute_sql(state_file, "SELECT status FROM runs") == []
    events = Recorder()
    async with (
        Runtime(state=state_file) as runtime,
        runtime.subscribe(events, RunStarted, name="audit", on_gap=events),
    ):
        await runtime.run(LOAD)
    gap, started = events
    assert (gap.first_sequence, gap.last_sequence) == (1, last_sequence)
    assert started.sequence == last_sequence + 1  # no number is reused


async def test_retention_prunes_what_every_cursor_has_passed(state_file):
    async with Runtime(state=state_file) as runtime, runtime.subscribe(Recorder(), name="audit"):
        await create_expired_run(runtime)
    await prune_history(state_file)
    assert execute_sql(state_file, "SELECT status FROM runs") == []


async def test_durable_subscriber_receives_unacknowledged_events_on_resume(state_file):
    received = []

    class Audit(Subscriber):
        durable = True
        is_down: bool

        async def handle(self, event):
            if isinstance(event, TaskFinished):
                if self.is_down and event.path == "load/b":
                    raise ConnectionError("audit is down")
                received.append((event.path, event.status))

    async with Runtime(state=state_file, subscribers=[Audit(is_down=True)]) as runtime:
        package = Package("load", tasks={**LOAD.tasks, "c": Task(log="c", after=["b"])})
        result = await runtime.run(package)
    assert result.error.message == "Audit could not record the run: audit is down"
    async with Runtime(state=state_file, subscribers=[Audit(is_down=False)]) as runtime:
        (await runtime.resume(target=package)).raise_for_status()
    succeeded_paths = [path for path, status in received if status == "succeeded"]
    assert succeeded_paths == ["load/a", "load/b", "load/c"]
