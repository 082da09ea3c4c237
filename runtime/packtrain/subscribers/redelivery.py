"""Gives a durable subscriber the events that it missed in an earlier attempt of a run."""

from collections.abc import Sequence

from packtrain.event_bus import Listener, create_recording_error
from packtrain.events import Event, RunFinished, RunStarted
from packtrain.state.repository import StateRepository


class RedeliveringSubscriber:
    """Stores how far `subscriber` has handled one run, under `key`, in `repository`.

    If it raised or its process died, the next attempt starts with the events past that position.
    """

    durable = True
    when_full = "wait"
    deadline = 0.0

    def __init__(self, subscriber: Listener, key: str, repository: StateRepository) -> None:
        self._subscriber = subscriber
        self._key = key
        self._repository = repository

    async def handle(self, event: Event) -> None:
        await self.handle_batch([event])

    async def handle_batch(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, RunStarted):
                await self._redeliver_before(event)
        await self._call_subscriber(events)
        last_event = events[-1]
        if isinstance(last_event, RunFinished):
            await self._repository.database.execute(
                "DELETE FROM acknowledgements WHERE run = ? AND subscriber = ?",
                (last_event.run, self._key),
            )
        elif last_event.sequence:  # a log line beyond the journal's limit has none
            await self._save_position(last_event.run, last_event.sequence)

    async def _redeliver_before(self, started: RunStarted) -> None:
        assert started.sequence
        rows = await self._repository.database.execute(
            "SELECT position FROM acknowledgements WHERE run = ? AND subscriber = ?",
            (started.run, self._key),
        )
        if rows:
            entries = self._repository.history.read_entries(started.run, after=rows[0][0])
            events = [event async for position, event in entries if position < started.sequence]
            if events:
                await self._call_subscriber(events)
        await self._save_position(started.run, started.sequence - 1)

    async def _call_subscriber(self, events: Sequence[Event]) -> None:
        try:
            await self._subscriber.handle_batch(events)
        except Exception as error:
            raise create_recording_error(self._subscriber, error) from None

    async def _save_position(self, run_id: str, position: int) -> None:
        await self._repository.database.execute(
            "INSERT OR REPLACE INTO acknowledgements (run, subscriber, position) VALUES (?, ?, ?)",
            (run_id, self._key, position),
        )
