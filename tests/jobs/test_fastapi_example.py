"""The FastAPI example under two uvicorn workers, whose leader is killed."""

import asyncio
import os
import shutil
import signal
import socket
import sys
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from itertools import pairwise

import aiohttp

from packtrain import Runtime
from support.project_directory import REPOSITORY
from support.servers import HOST

ROWS_PER_FILE = 50
FILES_PER_BATCH = 10
GENERATED_FILES = shutil.ignore_patterns(".packtrain", "*.db", "*.csv", "__pycache__")


async def wait_until(get_value):
    """Return the first true result of the async function `get_value`."""
    async with asyncio.timeout(120):
        while not (value := await get_value()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return value


@asynccontextmanager
async def serve_example(directory):
    """Yield a client session. Each request has a new connection, so any worker may answer it."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = f"-m uvicorn app:app --workers 2 --host {HOST} --port {port} --no-access-log"
    server = await asyncio.create_subprocess_exec(
        sys.executable, *arguments.split(), "--timeout-worker-healthcheck", "60", cwd=directory
    )
    try:
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(f"http://{HOST}:{port}", connector=connector) as session:
            yield session
    finally:
        server.terminate()
        await server.wait()


async def find_worker(session, *, is_leader):
    with suppress(aiohttp.ClientConnectionError):
        async with session.get("/worker") as response:
            worker = await response.json()
        if worker["is_leader"] == is_leader:
            return worker["pid"]
    return None


async def start_publication(session, month):
    headers = {"Idempotency-Key": month}
    async with session.post("/publications", json={"month": month}, headers=headers) as response:
        assert response.status == 202
        return (await response.json())["run"]


def write_order_files(inbox, batch_index):
    for file_index in range(batch_index * FILES_PER_BATCH, (batch_index + 1) * FILES_PER_BATCH):
        order_ids = range(file_index * ROWS_PER_FILE, (file_index + 1) * ROWS_PER_FILE)
        lines = ["id,quantity", *(f"{order_id},1" for order_id in order_ids)]
        (inbox / f"{file_index}.csv").write_text("\n".join(lines))


async def test_killing_leader_loses_and_repeats_nothing(project_directory):
    directory = project_directory / "app"
    shutil.copytree(REPOSITORY / "examples/fastapi_app", directory, ignore=GENERATED_FILES)
    project_file = directory / "shop/project.yaml"
    project_file.write_text(project_file.read_text().replace("every: 1m", "every: 2s"))
    inbox = directory / "shop/inbox"

    async with (
        Runtime(state=directory / "shop/.packtrain/state.db", keep_history=None) as runtime,
        serve_example(directory) as session,
    ):

        async def list_runs(package):
            return [run for run in await runtime.runs(1000) if run.package == package]

        leader_pid = await wait_until(lambda: find_worker(session, is_leader=True))
        await wait_until(lambda: find_worker(session, is_leader=False))
        january_id = await start_publication(session, "2027-01")
        async with session.ws_connect(f"/runs/{january_id}/events") as websocket:
            events = [await websocket.receive_json()]
            while events[-1]["event"] != "run_finished":
                events.append(await websocket.receive_json())
        assert events[-1]["status"] == "waiting"
        await wait_until(lambda: list_runs("snapshot"))

        write_order_files(inbox, 0)
        [ingest_run] = await wait_until(lambda: list_runs("ingest"))
        february_id = await start_publication(session, "2027-02")
        async for event in runtime.history(ingest_run.id, follow=True):
            if event.event == "task_finished" and event.path.endswith("/copy"):
                break
        os.kill(leader_pid, signal.SIGKILL)
        kill_time = datetime.now().astimezone()
        write_order_files(inbox, 1)
        assert await wait_until(lambda: find_worker(session, is_leader=True)) != leader_pid

        assert await start_publication(session, "2027-02") == february_id
        for run_id in (january_id, february_id):
            await wait_until(lambda run_id=run_id: runtime.list_waits(run_id))
            async with session.post(f"/runs/{run_id}/approval", json={"approved": True}) as answer:
                assert answer.status == 204
        path = f"/runs/{january_id}/events?after={events[-1]['sequence']}"
        async with session.ws_connect(path) as websocket:
            events += [message.json() async for message in websocket]
        assert [event["sequence"] for event in events] == [
            event.sequence async for event in runtime.history(january_id)
        ]
        assert events[-1]["status"] == "succeeded"

        def query(statement):
            return project_directory.run_sql(statement, database="app/shop/shop.db")

        async def is_caught_up():
            runs = await list_runs("ingest") + await list_runs("publish")
            snapshots = [run for run in await list_runs("snapshot") if run.status == "succeeded"]
            return (
                all(run.status == "succeeded" for run in runs)
                and any(run.scheduled > kill_time + timedelta(seconds=2) for run in snapshots)
                and (2 * FILES_PER_BATCH * ROWS_PER_FILE - 1,) in query("SELECT id FROM orders")
            )

        await wait_until(is_caught_up)
        assert len(await list_runs("publish")) == 2

    expected_ids = range(2 * FILES_PER_BATCH * ROWS_PER_FILE)
    assert query("SELECT id FROM orders ORDER BY id") == [(order_id,) for order_id in expected_ids]
    assert query("SELECT month FROM publications ORDER BY month") == [("2027-01",), ("2027-02",)]
    fire_times = [
        datetime.fromisoformat(text) for (text,) in query("SELECT scheduled_time FROM snapshots")
    ]
    assert {later - earlier for earlier, later in pairwise(fire_times)} == {timedelta(seconds=2)}
