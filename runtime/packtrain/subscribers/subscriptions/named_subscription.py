"""The subscription that stores its position, and delivers each event at least once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any

from packtrain.contracts.subscriber import Gap
from packtrain.errors import StateError
from packtrain.state.file_locks import FileLock
from packtrain.state.repository import StateRepository
from packtrain.state.subscription_store import Page
from packtrain.subscribers.subscriptions.journal_subscription import JournalSubscription
from packtrain.subscribers.subscriptions.receiver import Receiver

# Each save is a synced commit, which competes with those of the runs.
_SAVE_INTERVAL = 0.1
_STANDBY_POLL_INTERVAL = 0.25
_MIN_RETRY_DELAY = 0.1
_MAX_RETRY_DELAY = 60.0
_FAILURES_BEFORE_STALL = 4


class NamedSubscription(JournalSubscription):
    """Continues at the cursor `name`. Only the holder of that name's lock delivers.

    A new cursor starts past `after`. With a `project`, the runs of other projects are omitted.
    """

    def __init__(
        self,
        receiver: Receiver,
        open_subscriptions: list[Any],
        repository: StateRepository,
        after: int | None,
        *,
        name: str,
        project: str | None = None,
    ) -> None:
        super().__init__(receiver, open_subscriptions, repository, after)
        self._name = name
        self._project = project
        self._saved_position = 0
        self._next_save_time = 0.0
        self._reported_gap_end = 0
        self._retry_requested = asyncio.Event()

    async def _get_first_position(self) -> int:
        return await self._load_cursor(await super()._get_first_position())

    async def _load_cursor(self, default_position: int) -> int:
        return await self._store.get_or_create_cursor(self._name, self._project, default_position)

    async def _drain(self) -> None:
        """Try once more at once: the other consumer, or the cause of a failure, may be gone."""
        self._is_stalled = False
        self._retry_requested.set()
        await super()._drain()

    async def _follow_journal(self) -> None:
        lock = await self._wait_for_lock()
        try:
            self._saved_position = await self._load_cursor(self._position)
            self._position = max(self._position, self._saved_position)
            try:
                await super()._follow_journal()
            finally:
                with suppress(StateError):  # the events since the last save are repeated
                    await self._save_cursor()
        finally:
            lock.release()

    async def _wait_for_lock(self) -> FileLock:
        while not (lock := self._store.try_lock(self._name)):
            self._retry_requested.clear()
            self._position = await self._load_cursor(self._position)
            await self._wait_for_retry(_STANDBY_POLL_INTERVAL, is_stalled=True)
        return lock

    async def _read_page(self) -> Page:
        event_names = self._receiver.event_filter.event_names
        page = await self._store.read_page(self._position, event_names, self._project, self._name)
        if page.gap_end > max(self._position, self._reported_gap_end):
            first_sequence = self._position + 1
            reason = f"retention deleted events between {first_sequence} and {page.gap_end}"
            await self._deliver_gap(
                Gap(reason=reason, first_sequence=first_sequence, last_sequence=page.gap_end)
            )
            self._reported_gap_end = page.gap_end
        return page

    def _get_idle_timeout(self) -> float:
        if self._position != self._saved_position:
            return _SAVE_INTERVAL
        return super()._get_idle_timeout()

    async def _advance(self, position: int) -> None:
        await super()._advance(position)
        if monotonic() >= self._next_save_time:
            await self._save_cursor()

    async def _save_cursor(self) -> None:
        if self._position != self._saved_position:
            await self._store.save_cursor(self._name, self._position)
            self._saved_position = self._position
            self._next_save_time = monotonic() + _SAVE_INTERVAL

    async def _call_receiver[T](
        self, function: Callable[[T], Awaitable[object]], argument: T
    ) -> bool:
        """Await `function(argument)` until it succeeds, with exponential backoff."""
        delay = _MIN_RETRY_DELAY
        for failure_count in count(1):
            self._retry_requested.clear()
            if await super()._call_receiver(function, argument):
                break
            await self._save_cursor()
            await self._wait_for_retry(delay, is_stalled=failure_count >= _FAILURES_BEFORE_STALL)
            delay = min(2 * delay, _MAX_RETRY_DELAY)
        return True

    async def _wait_for_retry(self, seconds: float, *, is_stalled: bool) -> None:
        self._is_stalled = is_stalled and not self._retry_requested.is_set()
        self._report_progress()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._retry_requested.wait(), seconds)
        self._is_stalled = False
