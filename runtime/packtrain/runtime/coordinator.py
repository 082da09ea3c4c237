"""A runtime's access to signals, waits and pools, with or without a state file."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from packtrain.errors import RefusedError
from packtrain.events import Event, SignalSent, WaitEnded, WaitStarted
from packtrain.state.repository import StateRepository
from packtrain.subscribers.journal_writer import JournalWriter
lazy from packtrain.concurrency import run_in_thread
lazy from packtrain.model.signals import encode_payload, validate_signal_key, validate_signal_name
lazy from packtrain.state.coordination.payload_rules import check_payload
lazy from packtrain.state.coordination.pools import PoolStore
lazy from packtrain.state.coordination.waits import PendingWait, WaitStore
lazy from packtrain.temporary import TemporaryDirectory


class RuntimeCoordinator:
    """Implements `contracts.coordination.Coordinator` on `repository`.

    Without one, it opens a temporary state file on first use, whose journal gets only the events
    passed to `apply`. So there is one implementation of the rules.
    """

    def __init__(self, repository: StateRepository | None) -> None:
        self.is_durable = repository is not None
        self._repository = repository
        self._unapplied_events: list[Event] = []
        self._apply_task: asyncio.Task[StateRepository] | None = None
        self._exit_stack = AsyncExitStack()

    async def get_waits(self) -> WaitStore:
        return (await self._get_repository()).waits

    async def get_pools(self) -> PoolStore:
        return (await self._get_repository()).pools

    async def send_signal(self, name: str, payload: Mapping[str, Any], key: str | None) -> bool:
        """See `SignalStore.send`. Raise RefusedError if `payload` cannot start a triggered job."""
        repository = await self._get_repository()
        try:
            validate_signal_name(name)
            validate_signal_key(key)
            encoded_payload = encode_payload(payload)
        except ValueError as error:
            raise RefusedError(str(error)) from None
        check_payload(name, payload, await repository.triggers.list_payload_rules(name))
        return await repository.signals.send(name, encoded_payload, key)

    async def decide(
        self, id_prefix: str, path: str | None, *, is_approved: bool, comment: str
    ) -> str:
        """See `WaitStore.decide`."""
        waits = await self.get_waits()
        run_id = await self._expand_run_id(id_prefix)
        return await waits.decide(run_id, path, is_approved=is_approved, comment=comment)

    async def list_waits(self, id_prefix: str | None) -> list[PendingWait]:
        """See `WaitStore.list_pending`."""
        waits = await self.get_waits()
        return await waits.list_pending(id_prefix and await self._expand_run_id(id_prefix))

    def apply(self, event: SignalSent | WaitStarted | WaitEnded) -> None:
        if not self.is_durable:
            self._unapplied_events.append(event)
            self._start_applying()

    async def close(self) -> None:
        """Remove the temporary state file, if there is one."""
        if self._apply_task:
            await asyncio.wait([self._apply_task])
        await self._exit_stack.aclose()

    async def _expand_run_id(self, id_prefix: str) -> str:
        if self._repository and self.is_durable:
            return (await self._repository.history.find(id_prefix)).id
        return id_prefix

    async def _get_repository(self) -> StateRepository:
        if self._repository and self.is_durable:
            return self._repository
        return await asyncio.shield(self._start_applying())

    def _start_applying(self) -> asyncio.Task[StateRepository]:
        if self._apply_task is None or self._apply_task.done():
            self._apply_task = asyncio.create_task(self._apply_events())
        return self._apply_task

    async def _apply_events(self) -> StateRepository:
        if self._repository is None:
            directory = await run_in_thread(TemporaryDirectory)
            self._exit_stack.push_async_callback(run_in_thread, directory.close)
            self._repository = await StateRepository.open(directory.path / "state.db", None)
            self._exit_stack.push_async_callback(self._repository.close)
        while self._unapplied_events:
            events = self._unapplied_events
            self._unapplied_events = []
            await JournalWriter(self._repository).handle_batch(events)
        return self._repository
