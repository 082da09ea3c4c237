"""The parent's side of a cluster: requesting reservations from the scheduler, and claiming them."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from distributed import Client, Future, Security
from distributed.client import FutureCancelledError
from distributed.comm.core import Comm

from packtrain import TaskError
from packtrain.contracts import Logger
from packtrain.executors import Launched, Launcher
from packtrain_dask import dask_internals
from packtrain_dask.client.process_proxy import ProcessProxy
from packtrain_dask.protocol import PLUGIN_NAME, MessageStream, get_versions
from packtrain_dask.settings import ClusterSettings
from packtrain_dask.worker.reservation import ReservationRequest, hold_reservation

_WAIT_LOG_DELAY = 10.0
_CONNECT_ATTEMPT_TIMEOUT = 1.0


class Cluster:
    """The Dask client for `settings`. TLS files are relative to `project_directory`."""

    def __init__(self, settings: ClusterSettings, project_directory: Path) -> None:
        self.settings = settings
        self._project_directory = project_directory
        self.offer_callbacks: dict[str, Callable[[str], object]] = {}
        """By reservation key, the function to call with the address of a worker that offers it."""
        self._client: Client | None = None
        self._scheduler_stream: object = None
        self._connect_lock = anyio.Lock()

    def create_launcher(self, log: Logger, is_waiting: Callable[[], bool]) -> Launcher:
        """Return a launcher for one child, which is idle whenever `is_waiting` returns True."""
        return _ReservationLauncher(self, log, is_waiting)

    async def get_client(self) -> Client:
        """Return a client that is subscribed to offers, connecting first if necessary."""
        async with self._connect_lock:
            # A client that has reconnected automatically has lost its subscription.
            if (
                not self._client
                or dask_internals.get_scheduler_stream(self._client) is not self._scheduler_stream
            ):
                await self.close()
                self._client = await self._connect()
                self._scheduler_stream = dask_internals.get_scheduler_stream(self._client)
            return self._client

    async def _connect(self) -> Client:
        settings = self.settings
        client = Client(
            settings.address,
            asynchronous=True,
            set_as_default=False,
            security=self._create_security(),
            timeout=settings.connect_timeout,
            name=PLUGIN_NAME,
        )
        try:
            async with asyncio.timeout(settings.connect_timeout + _CONNECT_ATTEMPT_TIMEOUT):
                await client
        except BaseException as error:
            await client.close()
            if not isinstance(error, Exception):
                raise
            reason = _describe_error(error)
            raise TaskError(
                f"cannot connect to the Dask scheduler at {settings.address}: {reason}"
            ) from None
        for topic in ("print", "warn"):  # the output of all tasks on the cluster
            client.unsubscribe_topic(topic)
        client.subscribe_topic(PLUGIN_NAME, self._handle_offer)
        return client

    def _create_security(self) -> Security:
        tls = self.settings.tls
        if not tls:
            return Security(require_encryption=False)
        ca, certificate, key = (
            str(self._project_directory / Path(file).expanduser())
            for file in (tls.ca, tls.certificate, tls.key or tls.certificate)
        )
        security = Security(
            require_encryption=True, tls_ca_file=ca, tls_client_cert=certificate, tls_client_key=key
        )
        try:
            security.get_connection_args("client")
        except OSError as error:
            files = ", ".join(dict.fromkeys((ca, certificate, key)))
            raise TaskError(f"cannot load the TLS files {files}: {error}") from None
        return security

    def _handle_offer(self, event: tuple[float, tuple[str, str]]) -> None:
        key, address = event[1]
        if callback := self.offer_callbacks.get(key):
            callback(address)

    async def close(self) -> None:
        client = self._client
        self._client = None
        if client:
            await client.close()


@dataclass
class _ReservationLauncher:
    cluster: Cluster
    log: Logger
    is_waiting: Callable[[], bool]

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Launched]:
        cluster = self.cluster
        settings = cluster.settings
        client = await cluster.get_client()
        key = f"{PLUGIN_NAME}-{uuid.uuid4().hex}"
        request = ReservationRequest(key, get_versions(), settings.preload, settings.lost_after)
        async with AsyncExitStack() as exit_stack:
            future = client.submit(hold_reservation, request, key=key, retries=0)
            exit_stack.callback(future.release)
            exit_stack.callback(cluster.offer_callbacks.pop, key)
            address, comm, scratch = await self._claim_reservation(client, future)
            # Another offer means that Dask has rerun the task, which is no longer needed.
            cluster.offer_callbacks[key] = lambda address: future.release()
            proxy = ProcessProxy(MessageStream(comm), address, settings.lost_after, self.is_waiting)
            exit_stack.push_async_callback(proxy.disconnect)
            yield proxy.to_launched(scratch)

    async def _claim_reservation(
        self, client: Client, future: Future[None]
    ) -> tuple[str, Comm, str]:
        """Return the address, connection and scratch directory of the worker that runs `future`.

        An unclaimed reservation can move, since Dask reruns it if its worker is lost.
        """
        offers: asyncio.Queue[str | None] = asyncio.Queue()
        self.cluster.offer_callbacks[str(future.key)] = offers.put_nowait
        failure_task = asyncio.create_task(_wait_for_failure(future))
        failure_task.add_done_callback(lambda _: offers.put_nowait(None))
        log_timer = asyncio.get_running_loop().call_later(
            _WAIT_LOG_DELAY, self.log.info, "waiting for a free thread on the Dask cluster"
        )
        try:
            address = await offers.get()
            reason = "the worker's offer did not arrive in time"
            while address:
                try:
                    return address, *await self._connect_worker(client, address, str(future.key))
                except OSError as error:
                    reason = f"cannot connect to its worker at {address}: {_describe_error(error)}"
                    await asyncio.sleep(0.05)
                if not offers.empty():
                    address = offers.get_nowait()
            raise TaskError(
                f"the Dask cluster cannot run this child: {await failure_task or reason}"
            )
        finally:
            log_timer.cancel()
            failure_task.cancel()

    async def _connect_worker(self, client: Client, address: str, key: str) -> tuple[Comm, str]:
        settings = self.cluster.settings
        try:
            settings.validate_encryption(address)
        except ValueError as error:
            raise TaskError(f"the Dask worker {error}") from None
        async with asyncio.timeout(settings.connect_timeout):
            comm = await dask_internals.open_worker_stream(
                client, address, PLUGIN_NAME, key, _CONNECT_ATTEMPT_TIMEOUT
            )
            return comm, await comm.read()


async def _wait_for_failure(future: Future[Any]) -> str | None:
    """Wait for `future`, and return why it failed, or None if it succeeded."""
    try:
        await future
    except FutureCancelledError as error:
        return f"Dask cancelled its request for a thread ({error.reason})"
    except Exception as error:
        return _describe_error(error)
    return None


def _describe_error(error: BaseException) -> str:
    """Return the root cause, without the timeout and object address that Dask adds to it."""
    while isinstance(error.__cause__, OSError):
        error = error.__cause__
    return str(error).rpartition(">: ")[2] or "no answer"
