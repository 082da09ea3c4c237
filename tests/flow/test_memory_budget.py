"""The run's memory budget, and the blocking steps that stream or spill within it."""

import asyncio

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packtrain import Runtime
from packtrain.memory import MemoryBudget, read_cgroup_limits
from packtrain_flow.execution import materialization

SORT = "a: {read: {rows: [{k: 2}, {k: 1}]}}\nb: {sort: k}\nc: {write: {variable: out}}"


def test_budget_grants_half_of_its_remainder(monkeypatch):
    monkeypatch.setenv("PACKTRAIN_MEMORY_BUDGET", "1kB")
    budget = MemoryBudget()
    assert [budget.reserve(200), budget.reserve(900), budget.reserve(900)] == [200, 400, 200]
    budget.release(600)
    assert budget.reserve(900) == 400


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/nightly", {"jobs/nightly/memory.max": "max", "jobs/memory.max": "2000"}),
        ("0::/", {"memory.max": "2000"}),
        ("5:cpu:/\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": "2000"}),
    ],
)
def test_cgroup_limits_include_ancestors(project_directory, membership, files):
    project_directory.write("proc/self/cgroup", f"{membership}\n")
    for name, limit in files.items():
        project_directory.write(f"sys/fs/cgroup/{name}", f"{limit}\n")
    assert list(read_cgroup_limits(project_directory.path)) == [2000]


async def test_invalid_budget_is_named(flow, monkeypatch):
    monkeypatch.setenv("PACKTRAIN_MEMORY_BUDGET", "plenty")
    assert "PACKTRAIN_MEMORY_BUDGET must be a size" in await flow.expect_failure(SORT)


@pytest.mark.parametrize("executor", [None, "process"])
async def test_flow_returns_its_memory_to_the_run(flow, project_directory, monkeypatch, executor):
    reservations = []
    reserve = MemoryBudget.reserve

    def record_reservation(budget, byte_count):
        reservations.append(budget)
        return reserve(budget, byte_count)

    monkeypatch.setenv("PACKTRAIN_MEMORY_BUDGET", "2GB")
    monkeypatch.setattr(MemoryBudget, "reserve", record_reservation)
    monkeypatch.setattr(materialization, "_UNRESERVED_BYTES", 1)
    project_directory.write("child.yaml", flow.build_package(SORT))
    settings = f", executor: {executor}" if executor else ""
    await project_directory.expect_success(
        f"tasks: {{child: {{package: {{file: child.yaml{settings}}}}}}}"
    )
    assert reserve(reservations[0], 2 * 10**9) == 10**9


async def test_join_splits_matches_of_a_skewed_key_into_batches(flow, project_directory):
    pq.write_table(pa.table({"k": [1, 2, 1], "a": [0, 1, 2]}), project_directory / "left.parquet")
    right_rows = pa.table({"k": [1] * 50_000, "b": range(50_000)})
    pq.write_table(right_rows, project_directory / "right.parquet")
    await flow.run("""
        right: {read: right.parquet}
        left: {read: left.parquet}
        joined: {join: {with: right, keys: k, type: left}}
        save: {write: out.parquet}
    """)
    assert pq.read_table(project_directory / "out.parquet", columns=["a", "b"]).to_pydict() == {
        "a": [0] * 50_000 + [1] + [2] * 50_000,
        "b": [*range(50_000), None, *range(50_000)],
    }


async def test_streamed_aggregate_ends_when_its_source_fails(flow, project_directory, monkeypatch):
    """The source fails while DuckDB waits for the next batch."""
    is_waiting = asyncio.Event()
    loop = asyncio.get_running_loop()
    open_reader = materialization.StreamedRows.open_reader

    def signal_open(rows):
        loop.call_soon_threadsafe(is_waiting.set)
        return open_reader(rows)

    monkeypatch.setattr(materialization.StreamedRows, "open_reader", signal_open)
    project_directory.write(
        "source.py",
        """
        async def read_rows(ctx):
            yield {"k": [1]}
            await ctx.resources["is_waiting"].wait()
            raise ValueError("the source is gone")
        """,
    )
    package = flow.build_package("""
        a: {read: {function: "source:read_rows", columns: {k: int}}}
        b: {aggregate: {columns: {mean: avg(k)}}}
        c: {write: {variable: out}}
    """)
    async with Runtime(resources={"is_waiting": is_waiting}) as runtime:
        result = await runtime.run(project_directory.write("main.yaml", package))
    assert "the source is gone" in result.error.message
