"""Several schedulers on one state file."""

import asyncio
import signal
import sys
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import pytest

from packtrain import DuplicateFiringError, Runtime, Scheduler
from support.servers import smtp_server

HOURLY = {"every": "1h", "timezone": "UTC"}

# Fires the 10:00 firing, skips `argv[1]` later firings as overlapping, and dies before the start.
DYING_SCHEDULER = """
import asyncio, os, signal, sys
from datetime import UTC, datetime, timedelta
from packtrain import Runtime, Scheduler

class Clock:
    time = datetime(2027, 1, 1, 9, 0, tzinfo=UTC)
    is_claimed = asyncio.Event()

    def now(self):
        return self.time

    async def sleep(self, seconds):
        if self.time.hour >= 10:
            await self.is_claimed.wait()
        if self.time.hour == 10 + int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        self.time += timedelta(hours=1)

async def block_forever(request):
    Clock.is_claimed.set()
    await asyncio.Future()

async def main():
    async with Runtime(state="state.db") as runtime:
        async with Scheduler(runtime, ".", clock=Clock(), request_executor=block_forever):
            await asyncio.Future()

asyncio.run(main())
"""


@pytest.mark.parametrize("overlap", ["skip", "queue"])
async def test_firing_starts_one_run_and_survives_owner_exit(project, scheduled, overlap):
    project(job={"schedules": HOURLY, "overlap": overlap})
    async with AsyncExitStack() as first_stack:
        advance_first = await first_stack.enter_async_context(scheduled("01T09:30"))
        async with scheduled("01T09:30") as advance_second:
            await asyncio.gather(advance_first("01T10:00"), advance_second("01T10:00"))
            await advance_second("01T11:00")
            await advance_first("01T11:00")
            await advance_second("01T12:00")
            await first_stack.aclose()
            await advance_second("01T12:01", "01T13:00")
    assert scheduled.fired == ["01T10:00", "01T11:00", "01T12:00", "01T13:00"]
    assert (len(project.notes()), scheduled.skips) == (4, [])


@pytest.mark.parametrize("skip_count", [0, 1])
async def test_firing_survives_kill_between_claim_and_start(
    project, scheduled, project_directory, skip_count
):
    project(job={"schedules": HOURLY})
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DYING_SCHEDULER, str(skip_count), cwd=project_directory.path
    )
    assert await process.wait() == -signal.SIGKILL
    for _ in range(2):
        async with scheduled(f"01T{10 + skip_count}:30"):
            pass
    assert scheduled.runs == [("01T10:00", "succeeded")]
    assert [first for first, _, _ in scheduled.skips] == ["01T11:00"] * skip_count


async def test_duplicate_firing_is_rejected_at_start(project, persistent_runtime):
    request = {"trigger": "schedule", "scheduled_time": datetime(2027, 1, 1, tzinfo=UTC)}
    await persistent_runtime.run(project(), **request)
    with pytest.raises(DuplicateFiringError):
        await persistent_runtime.run(project(), **request)


async def test_interrupted_run_is_resumed_and_notified_once(load_project, project_directory):
    async def run_scheduler():
        async with (
            Runtime(state=project_directory / "state.db") as runtime,
            Scheduler(runtime, project_directory.path),
        ):
            while (await runtime.runs())[0].status != "succeeded":  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return await runtime.runs()

    async with smtp_server() as server:
        load_project({"schedules": []}, {"python": "steps:crash_once"}, server)
        project_directory.run_cli("run", "--state", "state.db")
        [run], *_ = await asyncio.gather(*(run_scheduler() for _ in range(3)))
    assert (run.attempt, load_project.get_rows(), len(server.messages)) == (2, ["a"], 1)
