"""Shared timing code. Each peer script is called with a workload and its size."""

import asyncio
import sys
import time

AT_ONCE = 50
WORKLOAD, SIZE = sys.argv[1], int(sys.argv[2])


async def measure_seconds(go):
    """Time one run after a warm-up run. The parent process times a cold start."""
    await go()
    if WORKLOAD != "cold_start":
        began = time.perf_counter()
        await go()
        print(f"seconds: {time.perf_counter() - began}", flush=True)


async def run_many(run_one):
    async def run_sequentially():
        for _ in range(SIZE // AT_ONCE):
            await run_one()

    await asyncio.gather(*(run_sequentially() for _ in range(AT_ONCE)))
