"""Every use of a member of `distributed` that its documented API does not cover.

Dask has no public way to open a stream to a worker, or for a task to learn that it is cancelled.
`pyproject.toml` has an upper bound on `distributed` because of this module.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Client, Worker
from distributed.comm.core import Comm, connect


def get_scheduler_stream(client: Client) -> object:
    """Return an object that is replaced whenever `client` reconnects to its scheduler."""
    return client.scheduler_comm


async def open_worker_stream(
    client: Client, address: str, handler_name: str, key: str, connect_timeout: float
) -> Comm:
    """Connect to the worker at `address`, and call its handler `handler_name` with `key`.

    The connection uses the TLS settings of `client`.
    """
    comm: Comm = await connect(address, timeout=connect_timeout, **client.connection_args)
    await comm.write({"op": handler_name, "key": key, "reply": False})
    return comm


def get_event_loop(worker: Worker) -> asyncio.AbstractEventLoop:
    """Return the event loop on which `worker` serves its connections."""
    loop: asyncio.AbstractEventLoop = worker.loop.asyncio_loop  # type: ignore[attr-defined]
    return loop


def get_extension(worker: Worker, name: str) -> Any:
    """Return the extension that `add_extension` registered as `name`, or None."""
    return worker.extensions.get(name)


def add_extension(
    worker: Worker, name: str, extension: object, handler: Callable[[Comm, str], Awaitable[None]]
) -> None:
    """Register `handler(comm, key)` as `name`. A closing `worker` awaits `extension.close()`."""
    worker.extensions[name] = extension
    worker.handlers[name] = handler


def is_task_cancelled(worker: Worker, key: str) -> bool:
    """Return whether the running task `key` is cancelled. Dask marks it, but does not stop it."""
    return worker.state.tasks[key].state == "cancelled"
