"""The entry point of a worker process, which executes one run request."""

import asyncio
from collections.abc import Collection
from pathlib import Path

from packtrain.daemon.scheduling.run_request import RunRequest, execute_request
from packtrain.engine.values.secret_registry import observe_secrets
from packtrain.executors.rpc.context_proxy import ParentClient
from packtrain.executors.rpc.messages import Message
from packtrain.runtime import Runtime


# The messages that a worker sends to the daemon. `workers.pool` handles them.
class AddSecrets(Message[None]):
    """Mask `secrets` in the worker's output, as `Masker.add_secrets` does."""

    secrets: Collection[str]
    public_text: str


class RunLaunched(Message[None]):
    """The run has an id, but its start may not be in the journal yet."""

    run_id: str


class RunRecorded(Message[None]):
    """The start of the run is in the journal."""

    run_id: str


class WaitForDrain(Message[float]):
    """The reply is the grace period in seconds, and comes when the daemon drains."""


async def run_worker(daemon: ParentClient, state_file: Path, request: RunRequest) -> str:
    """Execute `request` against `state_file`, report to `daemon`, and return the final status."""
    # The daemon masks this process's output. The call blocks until the daemon has the secret, so
    # that even the last output before a crash is masked.
    with observe_secrets(lambda secrets, text: daemon.call_blocking(AddSecrets(secrets, text))):
        async with Runtime(state=state_file, keep_history=None) as runtime:
            return await _execute_until_drained(daemon, runtime, request)


async def _execute_until_drained(
    daemon: ParentClient, runtime: Runtime, request: RunRequest
) -> str:
    started = asyncio.Event()

    def report_launch(run_id: str) -> None:
        daemon.notify(RunLaunched(run_id))

    def report_start(run_id: str) -> None:
        daemon.notify(RunRecorded(run_id))
        started.set()

    async def cancel_on_drain() -> None:
        await started.wait()
        grace_seconds = await daemon.call(WaitForDrain())
        runtime.cancel_all(grace=grace_seconds)

    drain_listener = asyncio.create_task(cancel_on_drain())
    try:
        result = await execute_request(
            runtime, request, on_launch=report_launch, on_start=report_start
        )
    finally:
        drain_listener.cancel()
    return result.status
