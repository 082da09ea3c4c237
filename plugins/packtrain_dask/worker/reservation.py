"""The only task that Dask runs for packtrain: a reservation of a worker's thread for a child.

A reservation runs nothing until the parent claims it, and a parent claims one for each child.
However often Dask reruns this task, it therefore never reruns a child.
"""

import asyncio
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from distributed import Worker, get_worker
from distributed.comm.core import Comm

from packtrain import TaskError
from packtrain.executors import LocalLauncher, local_launcher
from packtrain_dask import dask_internals
from packtrain_dask.protocol import PLUGIN_NAME, MessageStream, get_versions
from packtrain_dask.worker.pool_thread import PoolThread
from packtrain_dask.worker.relay import Relay

_POLL_INTERVAL = 0.05
_SHUTDOWN_TIMEOUT = 30.0


class _Claim(NamedTuple):
    """The parent's connection, and an event to set when it is no longer in use."""

    comm: Comm
    finished: asyncio.Event


class ReservationRequest(NamedTuple):
    """The argument of the Dask task, and so all that the scheduler learns about a child."""

    key: str
    versions: str
    preload: tuple[str, ...]
    lost_after: float


def hold_reservation(request: ReservationRequest) -> None:
    """Occupy this worker thread until the child of `request` ends, or nobody claims it."""
    worker = get_worker()
    thread = PoolThread()
    if request.versions != get_versions():
        raise TaskError(
            f"{worker.address} has {get_versions()}, but the parent has {request.versions}"
        )

    async def host_child() -> None:
        extension = dask_internals.get_extension(worker, PLUGIN_NAME) or ReservationExtension(
            worker
        )
        await extension.host_child(request, thread)

    host_future = asyncio.run_coroutine_threadsafe(
        host_child(), dask_internals.get_event_loop(worker)
    )
    host_future.add_done_callback(lambda _: thread.stop())
    thread.apply_requests()
    host_future.result()


class ReservationExtension:
    """Offers a worker's reservations and accepts claims. The first reservation installs it."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._launchers: dict[tuple[str, ...], LocalLauncher] = {}
        self._open_offers: dict[str, asyncio.Future[_Claim]] = {}
        self._host_tasks: set[asyncio.Task[Any]] = set()
        self._is_closing = False
        dask_internals.add_extension(worker, PLUGIN_NAME, self, self._handle_claim)

    async def host_child(self, request: ReservationRequest, thread: PoolThread) -> None:
        """Start a process, offer it for `request`, and relay it to the parent that claims it."""
        if self._is_closing:
            return
        task = asyncio.current_task()
        assert task
        self._host_tasks.add(task)
        task.add_done_callback(self._host_tasks.discard)
        launcher = self._launchers.setdefault(request.preload, local_launcher(request.preload))
        async with AsyncExitStack() as exit_stack:
            # If no parent claims it, the process exits when its channel is closed.
            process = await exit_stack.enter_async_context(launcher.launch())
            if claim := await self._offer_reservation(request):
                exit_stack.callback(claim.finished.set)
                await claim.comm.write(self._worker.local_directory)
                await Relay(MessageStream(claim.comm), process, thread, request.lost_after).run()

    async def _offer_reservation(self, request: ReservationRequest) -> _Claim | None:
        """Publish the offer, and return the claim, or None after a timeout or cancellation."""
        loop = asyncio.get_running_loop()
        claim_future = loop.create_future()
        self._open_offers[request.key] = claim_future
        self._worker.log_event(PLUGIN_NAME, (request.key, self._worker.address))
        deadline = loop.time() + request.lost_after
        while (
            not claim_future.done() and loop.time() < deadline and self._is_requested(request.key)
        ):
            await asyncio.wait([claim_future], timeout=_POLL_INTERVAL)
        self._open_offers.pop(request.key, None)
        return claim_future.result() if claim_future.done() else None

    def _is_requested(self, key: str) -> bool:
        return not self._is_closing and not dask_internals.is_task_cancelled(self._worker, key)

    async def _handle_claim(self, comm: Comm, key: str) -> None:
        """Pass `comm` to the reservation `key`. Dask does not read it until this returns."""
        if claim_future := self._open_offers.pop(key, None):
            claim = _Claim(comm, asyncio.Event())
            claim_future.set_result(claim)
            await claim.finished.wait()
        comm.abort()

    async def close(self) -> None:
        """Wait for the children as long as Dask waits for its tasks. A retiring worker calls it."""
        self._is_closing = True
        if self._host_tasks:
            await asyncio.wait(self._host_tasks, timeout=_SHUTDOWN_TIMEOUT)
        for task in self._host_tasks:
            task.cancel()
        await asyncio.gather(*self._host_tasks, return_exceptions=True)
        for launcher in self._launchers.values():
            await launcher.close()
