"""The subscription that follows the journal, and so receives the events of all processes."""

import asyncio
from time import monotonic
from typing import Any

from packtrain.errors import StateError
from packtrain.events import RunFinished
from packtrain.log import get_logger
from packtrain.state.interruptions import record_interrupted_runs
from packtrain.state.repository import StateRepository
from packtrain.state.subscription_store import Page, SubscriptionStore
from packtrain.subscribers.subscriptions.receiver import Receiver
from packtrain.subscribers.subscriptions.subscription import Subscription

_LIVENESS_CHECK_INTERVAL = 1.0
_STATE_ERROR_DELAY = 5.0


class JournalSubscription(Subscription):
    """Reads the journal of `repository` past the sequence number `after`, by default its end."""

    def __init__(
        self,
        receiver: Receiver,
        open_subscriptions: list[Any],
        repository: StateRepository,
        after: int | None,
    ) -> None:
        super().__init__(receiver, open_subscriptions)
        self._repository = repository
        self._store = SubscriptionStore(repository)
        self._after = after
        self._next_liveness_check_time = 0.0

    async def _prepare(self) -> None:
        self._position = await self._get_first_position()
        await self._record_interruptions_if_due()

    async def _get_first_position(self) -> int:
        last_sequence = await self._store.get_last_sequence()
        if self._after is None:
            return last_sequence
        return min(self._after, last_sequence)

    async def _get_end_position(self) -> int:
        return await self._store.get_last_sequence()

    async def _deliver_events(self) -> None:
        while True:
            try:
                await self._follow_journal()
            except (StateError, OSError) as error:
                get_logger().error(
                    "subscription cannot use the state file",
                    subscriber=self._receiver.label,
                    error=str(error),
                )
                self._is_stalled = True
                self._report_progress()
                await asyncio.sleep(_STATE_ERROR_DELAY)
                self._is_stalled = False

    async def _follow_journal(self) -> None:
        changes = self._repository.changes
        while True:
            await self._record_interruptions_if_due()
            version = changes.version
            page = await self._read_page()
            if page.end == self._position:
                await changes.wait(version, self._get_idle_timeout())
            for event in page.events:
                assert event.sequence
                if self._receiver.event_filter.matches_event(event):
                    await self._deliver_event(event)
                await self._advance(event.sequence)
            await self._advance(page.end)

    async def _read_page(self) -> Page:
        event_names = self._receiver.event_filter.event_names
        return await self._store.read_page(self._position, event_names, None, None)

    def _get_idle_timeout(self) -> float:
        return _LIVENESS_CHECK_INTERVAL

    async def _advance(self, position: int) -> None:
        self._position = position
        self._report_progress()

    async def _record_interruptions_if_due(self) -> None:
        """The death of a process changes nothing in the state file, so it must be polled for."""
        needs_run_ends = RunFinished.event in self._receiver.event_filter.event_names
        if needs_run_ends and monotonic() >= self._next_liveness_check_time:
            self._next_liveness_check_time = monotonic() + _LIVENESS_CHECK_INTERVAL
            await record_interrupted_runs(self._repository)
