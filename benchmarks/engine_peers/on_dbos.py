"""Async steps, with its SQLite file switched to WAL, which is faster than its default."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial

from dbos import DBOS
from timing import SIZE, WORKLOAD, measure_seconds, run_many

with closing(sqlite3.connect("state.db")) as connection:
    connection.execute("PRAGMA journal_mode = WAL")

DBOS(
    config={
        "name": "benchmark",
        "system_database_url": "sqlite:///state.db",
        "enable_otlp": False,
        "log_level": "WARNING",
        # Its default of a second would delay each `recv` that precedes its `send`.
        "notification_listener_polling_interval_sec": 0.005 if WORKLOAD == "signals" else 1.0,
    }
)


@DBOS.step()
async def do_nothing():
    pass


@DBOS.workflow()
async def run_chain(length):
    for _ in range(length):
        await do_nothing()


@DBOS.workflow()
async def fan_out(width):
    await asyncio.gather(*(do_nothing() for _ in range(width)))
    await do_nothing()


@DBOS.workflow()
async def run_children(count):
    for _ in range(count):
        await run_chain(1)


@DBOS.workflow()
async def receive_messages(count):
    for _ in range(count):
        assert await DBOS.recv_async("ready") is not None


async def send_and_receive():
    receiver = await DBOS.start_workflow_async(receive_messages, SIZE)
    for number in range(SIZE):
        await DBOS.send_async(receiver.workflow_id, {"number": number}, "ready")
    await receiver.get_result()


async def main():
    DBOS.launch()
    if WORKLOAD == "signals":
        await measure_seconds(send_and_receive)
        return
    workflow = {"fan_out": fan_out, "children": run_children}.get(WORKLOAD, run_chain)
    small = partial(run_many, partial(run_chain, 3))
    await measure_seconds(small if WORKLOAD == "small_runs" else partial(workflow, SIZE))


asyncio.run(main())
DBOS.destroy()
