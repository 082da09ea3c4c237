"""The undocumented members of `distributed` still behave as `dask_internals` assumes."""

import asyncio

import pytest
from distributed import Client, Event, Scheduler, Worker

from packtrain_dask import dask_internals
from support.processes import wait_until


@pytest.fixture
async def client_and_worker(tmp_path):
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with (
        Scheduler(dashboard=False, **addresses) as scheduler,
        Worker(scheduler.address, nthreads=1, local_directory=tmp_path, **addresses) as worker,
        Client(scheduler.address, asynchronous=True, set_as_default=False) as client,
    ):
        yield client, worker


async def test_extension_receives_streams_and_is_closed_with_the_worker(client_and_worker):
    client, worker = client_and_worker

    class Extension:
        is_closed = False

        async def close(self):
            self.is_closed = True

    async def echo_key(comm, key):
        await comm.write(key)

    extension = Extension()
    dask_internals.add_extension(worker, "echo", extension, echo_key)
    assert dask_internals.get_extension(worker, "echo") is extension
    assert dask_internals.get_event_loop(worker) is asyncio.get_running_loop()
    comm = await dask_internals.open_worker_stream(client, worker.address, "echo", "a key", 30)
    assert await comm.read() == "a key"
    await comm.close()
    await worker.close()
    assert extension.is_closed


async def test_is_task_cancelled_detects_a_released_future(client_and_worker):
    client, worker = client_and_worker
    started = Event("started", client)
    finish = Event("finish", client)

    def block(started, finish):
        started.set()
        finish.wait()

    future = client.submit(block, started, finish, key="blocked")
    try:
        await started.wait()
        assert not dask_internals.is_task_cancelled(worker, "blocked")
        future.release()
        await asyncio.to_thread(
            wait_until, lambda: dask_internals.is_task_cancelled(worker, "blocked")
        )
    finally:
        await finish.set()


async def test_scheduler_stream_is_replaced_by_a_reconnect(client_and_worker):
    client, _ = client_and_worker
    stream = dask_internals.get_scheduler_stream(client)
    assert dask_internals.get_scheduler_stream(client) is stream
    stream.comm.abort()
    await asyncio.to_thread(
        wait_until, lambda: dask_internals.get_scheduler_stream(client) not in (stream, None)
    )
