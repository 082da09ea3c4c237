"""Pools, which limit tasks and jobs across runs and processes."""

import asyncio
import subprocess

import pytest

from packtrain import DefinitionError, Foreach, Package, Project, Runtime, Sequence, Task
from support.project_directory import COMMAND
from support.runs import wait_for_event, wait_for_status

POOL_MESSAGE = "waiting for a slot of the pool 'dw'"


class ConcurrencyMeter:
    """An action that records how many calls of it overlap."""

    def __init__(self):
        self.count = 0
        self.max_count = 0

    async def measure_concurrency(self, ctx):
        self.count += 1
        self.max_count = max(self.max_count, self.count)
        await asyncio.sleep(0.15)
        self.count -= 1


class Gate:
    """An action that blocks until `is_open` is set."""

    def __init__(self):
        self.is_reached = asyncio.Event()
        self.is_open = asyncio.Event()

    async def block_until_released(self, ctx):
        self.is_reached.set()
        await self.is_open.wait()


def create_project(packages, jobs=None, **pools):
    return Project(name="shop", packages=packages, jobs=jobs or {}, pools=pools)


@pytest.mark.parametrize("has_state_file", [True, False])
async def test_pool_limits_the_tasks_of_all_runs(tmp_path, has_state_file):
    meter = ConcurrencyMeter()
    package = Package(
        "load", tasks={name: Task(meter.measure_concurrency, pool="dw") for name in "abc"}
    )
    project = create_project([package], dw=2)
    async with Runtime(state=tmp_path / "s.db" if has_state_file else None) as runtime:
        results = await asyncio.gather(*(runtime.run(project, "load") for _ in range(2)))
    assert [result.status for result in results] == ["succeeded"] * 2
    assert meter.max_count == 2


async def test_jobs_of_several_runtimes_are_queued_in_order(tmp_path, call_recorder):
    gate = Gate()
    packages = [Package("first", tasks={"block": Task(gate.block_until_released)})]
    packages += [Package(name, tasks={name: Task(call_recorder)}) for name in "cab"]
    jobs = {package.name: {"package": package.name, "pool": "dw"} for package in packages}
    project = create_project(packages, jobs, dw=1)
    async with Runtime(state=tmp_path / "s.db") as one, Runtime(state=tmp_path / "s.db") as two:
        runs = [await one.start(project, "first")]
        await gate.is_reached.wait()
        for runtime, name in ((two, "c"), (one, "a"), (two, "b")):
            runs.append(await runtime.start(project, name))
            await wait_for_status(runs[-1], "queued")
        assert [run.status for run in await one.runs()] == ["queued"] * 3 + ["running"]
        runs[2].cancel()
        assert (await runs[2].wait()).status == "cancelled"
        gate.is_open.set()
        await asyncio.gather(*(run.wait() for run in runs))
    assert call_recorder.names == ["c", "b"]


async def test_slot_is_freed_when_its_holder_is_killed(project_directory):
    project_directory.write("project.yaml", "{name: shop, pools: {dw: 1}}")
    project_directory.write("packages/hold.yaml", "tasks: {hold: {wait: 1h, pool: dw}}")
    project_directory.write("packages/load.yaml", "tasks: {load: {log: done, pool: dw}}")
    command = [*COMMAND, "run", "hold", "--json"]
    with subprocess.Popen(command, cwd=project_directory.path, stdout=subprocess.PIPE) as process:
        try:
            assert any(b"task_started" in line for line in process.stdout)
            async with Runtime(state=project_directory / ".packtrain/state.db") as runtime:
                run = await runtime.start(project_directory.path, "load")
                await wait_for_event(run, "log", message=POOL_MESSAGE)
                process.kill()
                assert (await run.wait()).status == "succeeded"
        finally:
            process.kill()


@pytest.mark.parametrize("size", [1, 2])
async def test_children_share_the_slot_of_their_parent(persistent_runtime, size):
    meter = ConcurrencyMeter()
    child = Package("child", tasks={"work": Task(meter.measure_concurrency, pool="dw")})
    loop = Foreach(items=[1, 2, 3], parallel=3, tasks={"call": Task(child, pool="dw")})
    jobs = {"nightly": {"package": "load", "pool": "dw"}}
    project = create_project([Package("load", tasks={"loop": Task(loop)})], jobs, dw=size)
    assert (await persistent_runtime.run(project, "nightly")).status == "succeeded"
    assert meter.max_count == size


async def test_waiting_run_gives_up_its_slot_and_queues_again(persistent_runtime, call_recorder):
    gate = Gate()
    tasks = {"ask": Task(approval={}), "publish": Task(call_recorder, after="ask")}
    packages = [
        Package("month", tasks=tasks),
        Package("load", tasks={"block": Task(gate.block_until_released)}),
    ]
    jobs = {name: {"package": name, "pool": "dw"} for name in ("month", "load")}
    project = create_project(packages, jobs, dw=1)
    month = await persistent_runtime.start(project, "month")
    await wait_for_status(month, "waiting")
    await persistent_runtime.start(project, "load")
    await gate.is_reached.wait()
    await persistent_runtime.approve(month.id)
    await wait_for_event(month, "log", message=POOL_MESSAGE, path="month/ask")
    assert call_recorder.names == []
    gate.is_open.set()
    assert (await month.wait()).status == "succeeded"


async def test_waiting_container_gives_its_slot_to_a_sibling(runtime):
    tasks = {
        "group": Task(Sequence({"wait": Task(wait={"signal": "ready"})}), pool="dw"),
        "send": Task(signal="ready", pool="dw"),
    }
    result = await runtime.run(create_project([Package("p", tasks=tasks)], dw=1), "p")
    assert result.status == "succeeded"


async def test_pools_nested_in_opposite_orders_fail_one_task(runtime, call_recorder):
    barrier = asyncio.Barrier(2)

    async def wait_at_barrier(ctx):
        await barrier.wait()

    def create_group(outer_pool, inner_pool):
        tasks = {
            "meet": Task(wait_at_barrier),
            "work": Task(call_recorder, pool=inner_pool, after="meet"),
        }
        return Task(Sequence(tasks), pool=outer_pool)

    package = Package("p", tasks={"one": create_group("a", "b"), "two": create_group("b", "a")})
    result = await runtime.run(create_project([package], a=1, b=1), "p")
    assert "deadlock: every slot of the pool" in result.error.message
    assert call_recorder.names == ["work"]


@pytest.mark.parametrize("is_in_child", [False, True])
async def test_transaction_holds_no_lock_while_it_waits_for_a_pool(tmp_path, runtime, is_in_child):
    gate = Gate()

    def create_table(name, **task_keys):
        return Task(sql={"connection": "dw", "query": f"CREATE TABLE {name} (n INT)"}, **task_keys)

    late_task = Task(log="late", pool="dw", after="early")
    if is_in_child:
        late_task = Task(
            Package("child", tasks={"late": Task(log="late", pool="dw")}), after="early"
        )
    packages = [
        Package(
            "holder",
            tasks={
                "block": Task(gate.block_until_released),
                "save": create_table("a", after="block"),
            },
        ),
        Package(
            "load", tasks={"early": create_table("b"), "late": late_task}, transaction="required"
        ),
    ]
    project = Project(
        "shop",
        packages=packages,
        jobs={"holder": {"package": "holder", "pool": "dw"}},
        pools={"dw": 1},
        connections={"dw": f"sqlite:///{tmp_path}/dw.db"},
    )
    holder = await runtime.start(project, "holder")
    await gate.is_reached.wait()
    load = await runtime.start(project, "load")
    await wait_for_event(load, "log", message=POOL_MESSAGE, path="load")
    gate.is_open.set()
    assert [(await run.wait()).status for run in (holder, load)] == ["succeeded"] * 2


async def test_unknown_pool_is_rejected_before_anything_runs(project_directory):
    project_directory.write("project.yaml", "{name: shop, pools: {warehouse: 1}}")
    package = "tasks: {first: {log: a}, load: {log: b, after: first, pool: warehous}}"
    message = await project_directory.expect_failure(package)
    assert "unknown pool 'warehous'; did you mean 'warehouse'?" in message
    assert project_directory.started == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("pools: {dw: 0}", "pools.dw"),
        ("jobs: {nightly: {package: load, pool: dw}}", "unknown pool 'dw'"),
    ],
)
async def test_bad_pool_definition_is_rejected(project_directory, runtime, keys, message):
    project_directory.write("project.yaml", f"name: shop\n{keys}")
    with pytest.raises(DefinitionError, match=message):
        await runtime.load(project_directory.path, "load")
