"""`max_parallel` holds whatever a task does with its slot."""

import asyncio
from contextlib import suppress

import pytest

from packtrain import Package, Task


@pytest.mark.parametrize("error_class", [ValueError, TimeoutError])
async def test_idle_reacquires_slot_when_body_raises(runtime, error_class):
    active_counts = [0]

    async def do_work(ctx):
        with suppress(error_class):
            async with asyncio.timeout(0 if error_class is TimeoutError else None), ctx.idle():
                await asyncio.sleep(0)
                raise ValueError
        active_counts.append(active_counts[-1] + 1)
        for _ in range(50):
            await asyncio.sleep(0)
        active_counts.append(active_counts[-1] - 1)

    tasks = {f"t{number}": Task(do_work) for number in range(4)}
    (await runtime.run(Package(name="p", max_parallel=1, tasks=tasks))).raise_for_status()
    assert (max(active_counts), len(active_counts)) == (1, 9)
