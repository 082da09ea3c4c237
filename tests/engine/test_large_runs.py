"""Large runs start their tasks in batches, and never block the event loop for long."""

import asyncio
import selectors
import sys

import pytest

from packtrain import Foreach, Package, Runtime, Sequence, Task
from packtrain.events import TaskStarted

TASK_COUNT = 1_500
WIDE_TASK_COUNT = 300
MAX_CALLS_PER_ITERATION = 15_000
"""Python function calls. This many take about 15 ms."""


class CallCountingSelector(selectors.DefaultSelector):
    """Counts the function calls of the event loop's thread between two calls of `select`."""

    call_count = 0
    max_call_count = 0

    def count_call(self, frame, event, argument):
        self.call_count += event == "call"

    def select(self, timeout=None):
        self.max_call_count = max(self.max_call_count, self.call_count)
        self.call_count = 0
        return super().select(timeout)


async def do_nothing(ctx):
    pass


def create_tasks(count, action=do_nothing, **keys):
    return {f"t{index}": Task(action, **keys) for index in range(count)}


def create_fan_out(last_action):
    tasks = create_tasks(TASK_COUNT)
    return tasks | {"last": Task(last_action, after=list(tasks))}


def create_successors(first_action):
    return {"first": Task(first_action)} | create_tasks(TASK_COUNT, after=["first"])


def create_parallel_loop(last_action):
    async def run_if_last(ctx):
        if ctx.variables["item"] == TASK_COUNT - 1:
            await last_action(ctx)

    items = list(range(TASK_COUNT))
    loop = Foreach(items=items, parallel=TASK_COUNT, tasks={"work": Task(run_if_last)})
    return {"loop": Task(loop)}


@pytest.mark.parametrize("create_graph", [create_fan_out, create_successors, create_parallel_loop])
def test_run_and_resume_bound_the_work_of_each_loop_iteration(tmp_path, create_graph):
    errors = [ValueError("the first attempt fails")]

    async def fail_once(ctx):
        if errors:
            raise errors.pop()

    package = Package(name="large", tasks=create_graph(fail_once))
    selector = CallCountingSelector()

    async def run_and_resume():
        async with Runtime(state=tmp_path / "state.db") as runtime:
            await runtime.run(Package(name="imports", tasks=create_tasks(1)))
            sys.setprofile(selector.count_call)
            try:
                failed = await runtime.run(package)
                resumed = await runtime.resume(failed.id, package)
            finally:
                sys.setprofile(None)
        return failed.status, resumed.status

    statuses = asyncio.run(
        run_and_resume(), loop_factory=lambda: asyncio.SelectorEventLoop(selector)
    )
    assert statuses == ("failed", "succeeded")
    assert 0 < selector.max_call_count < MAX_CALLS_PER_ITERATION


async def test_order_holds_across_batches_and_containers(runtime):
    started_paths = []

    def record_start(event):
        if event.kind == "python":
            started_paths.append(event.path.removeprefix("wide/"))

    first_tasks = create_tasks(WIDE_TASK_COUNT)
    first_tasks["t3"] = Task(do_nothing, after=["t200"])
    first_tasks["t299"] = Task(do_nothing, classification="fact")
    tasks = {
        "first": Task(Sequence(first_tasks)),
        "second": Task(Sequence(create_tasks(WIDE_TASK_COUNT))),
    }
    package = Package(name="wide", max_parallel=1, order="classification", tasks=tasks)
    async with runtime.subscribe(record_start, TaskStarted):
        (await runtime.run(package)).raise_for_status()
    first_indices = [299, 0, 1, 2, *range(4, 201), 3, *range(201, 299)]
    assert started_paths == [
        *(f"first/t{index}" for index in first_indices),
        *(f"second/t{index}" for index in range(WIDE_TASK_COUNT)),
    ]


async def test_timeout_ends_a_wide_container_that_has_no_slot(runtime):
    has_timed_out = asyncio.Event()

    async def hold_slot(ctx):
        await has_timed_out.wait()

    tasks = {
        "holder": Task(hold_slot),
        "wide": Task(Sequence(create_tasks(WIDE_TASK_COUNT)), timeout=0.05),
    }
    run = await runtime.start(Package(name="main", max_parallel=1, tasks=tasks))
    async for event in run.events():
        if (event.event, event.path) == ("task_finished", "main/wide"):
            has_timed_out.set()
    result = await run.wait()
    statuses = {result.tasks[f"wide/t{index}"].status for index in range(WIDE_TASK_COUNT)}
    assert statuses == {"not_run"}


async def test_waiting_tasks_do_not_delay_later_batches(runtime):
    barrier = asyncio.Barrier(WIDE_TASK_COUNT)

    async def wait_for_all(ctx):
        async with ctx.idle():
            await barrier.wait()

    package = Package(name="wide", tasks=create_tasks(WIDE_TASK_COUNT, wait_for_all))
    assert (await runtime.run(package)).status == "succeeded"


async def test_long_variable_value_is_stored_unchanged(persistent_runtime):
    rows = [{"id": index, "name": f"é{index}", "parts": (index, None)} for index in range(2_500)]

    async def assign_rows(ctx):
        ctx.variables["rows"] = rows

    variables = {"rows": {"type": "object"}}
    package = Package(name="main", variables=variables, tasks={"assign": Task(assign_rows)})
    result = await persistent_runtime.run(package)
    *_, finished = [event async for event in persistent_runtime.history(result.id)]
    assert finished.variables["rows"] == rows
