"""Delivers one run's events to its subscribers, in order.

Each batch of events goes first to the durable subscribers and then to the observers, so an
observer never receives an event that a crash could still undo.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from traceback import format_exc
from typing import Protocol

from packtrain.errors import StateError
from packtrain.events import Bookkeeping, Event, Log, RunFinished, RunStarted, TaskFinished
from packtrain.log import get_logger

QUEUE_SIZE = 10_000
"""The capacity of a queue, in events. A long log line counts as several."""

_LOG_CHARACTERS_PER_EVENT = 500
_EVENTS_PER_ITERATION = 100

# The events that must be stored before a successor starts.
_RESULT_EVENTS = (TaskFinished, Bookkeeping, RunStarted)

# The seconds for which an event is held for batching, if no task is waiting for it.
_RESULT_FLUSH_DELAY = 0.002
_DEFAULT_FLUSH_DELAY = 0.05


def _get_weight(event: Event) -> int:
    if type(event) is Log:
        return 1 + len(event.message) // _LOG_CHARACTERS_PER_EVENT
    return 1


class Listener(Protocol):
    """What the bus requires of a subscriber. `packtrain.contracts.Subscriber` documents it."""

    @property
    def durable(self) -> bool: ...
    @property
    def when_full(self) -> str: ...
    @property
    def deadline(self) -> float: ...
    async def handle(self, event: Event) -> None: ...
    async def handle_batch(self, events: Sequence[Event]) -> None: ...


class SharedQueue(Protocol):
    """A queue that receives the public events of every run. `put` may apply backpressure."""

    async def put(self, events: Sequence[Event]) -> None: ...


def create_recording_error(listener: Listener, error: Exception) -> StateError:
    """Return the error that fails a run because its durable `listener` raised `error`."""
    if isinstance(error, StateError):
        return error
    return StateError(f"{type(listener).__name__} could not record the run: {error}")


class _SharedTimer:
    """Runs each scheduled callback after `delay` seconds, using one event-loop timer for all."""

    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._due_times: dict[Callable[[], None], float] = {}  # in chronological order
        self._is_armed = False

    def schedule(self, callback: Callable[[], None]) -> None:
        self._due_times.setdefault(callback, monotonic() + self._delay)
        if not self._is_armed:
            self._is_armed = True
            asyncio.get_running_loop().call_later(self._delay, self._run_due_callbacks)

    def cancel(self, callback: Callable[[], None]) -> None:
        self._due_times.pop(callback, None)

    def _run_due_callbacks(self) -> None:
        now = monotonic()
        for callback, due_time in list(self._due_times.items()):
            if due_time > now:
                asyncio.get_running_loop().call_later(due_time - now, self._run_due_callbacks)
                return
            del self._due_times[callback]
            callback()
        self._is_armed = False


class FlushTimers:
    """The flush timers that all buses of a runtime share.

    Most flushes happen before their timer expires. With one event-loop timer for each flush, the
    `small_runs` benchmark executes 9% more instructions.
    """

    def __init__(self) -> None:
        self.result_timer = _SharedTimer(_RESULT_FLUSH_DELAY)
        self.default_timer = _SharedTimer(_DEFAULT_FLUSH_DELAY)


class EventBus:
    """Batches the events of one run. Events are dropped until `connect` is called.

    Here an event's sequence number is its position in this run, from 1, in the order of
    publication. `Event.sequence` is its position in the journal instead.
    """

    _timers: FlushTimers
    shared_queues: Sequence[SharedQueue] = ()
    """The runtime's list, which may change during the run."""
    on_publish: Callable[[Event], None] | None = None
    """Called with each event in the asyncio task that publishes it, before it is stored."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._durable_listeners: Sequence[Listener] = ()
        self._observer_queues: Sequence[_ObserverQueue] = ()
        self._on_failure: Callable[[StateError], None] | None = None
        self._failure: StateError | None = None
        self._pending_events: list[Event] = []
        self._undelivered_weight = 0
        self._published_count = 0
        self._stored_count = 0
        self.last_result_number = 0
        """The sequence number of the last event that must be stored before a task starts."""
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self._is_flush_requested = False
        self._delivery_task: asyncio.Task[None] | None = None

    def connect(
        self,
        listeners: Sequence[Listener],
        on_failure: Callable[[StateError], None],
        timers: FlushTimers,
    ) -> None:
        """Deliver to `listeners`, and call `on_failure` once if a durable one raises."""
        self._durable_listeners = [listener for listener in listeners if listener.durable]
        self._observer_queues = [
            _ObserverQueue(listener) for listener in listeners if not listener.durable
        ]
        self._on_failure = on_failure
        self._timers = timers

    @property
    def is_durable(self) -> bool:
        """True if the run has a durable subscriber."""
        return bool(self._durable_listeners)

    @property
    def is_over_capacity(self) -> bool:
        """True if the undelivered events exceed `QUEUE_SIZE`."""
        return self._undelivered_weight > QUEUE_SIZE

    def publish(self, event: Event) -> None:
        """Queue `event` for delivery, without blocking."""
        if self.on_publish:
            self.on_publish(event)
        if not (self._durable_listeners or self._observer_queues or self.shared_queues):
            return
        self._pending_events.append(event)
        self._published_count += 1
        self._undelivered_weight += _get_weight(event)
        if not self._durable_listeners:
            self._request_flush()
        elif isinstance(event, _RESULT_EVENTS):
            self.last_result_number = self._published_count
            self._timers.result_timer.schedule(self._request_flush)
        elif len(self._pending_events) == 1:  # later events join its batch
            self._timers.default_timer.schedule(self._request_flush)

    def flush_results(self) -> None:
        """Start storing the result events so far."""
        if self.last_result_number > self._stored_count:
            self._request_flush()

    async def wait_until_stored(self, sequence_number: int | None = None) -> None:
        """Wait until the events up to `sequence_number`, by default all, are stored.

        Raise StateError if a durable subscriber has failed.
        """
        if sequence_number is None:
            sequence_number = self._published_count
        if sequence_number > self._stored_count:
            await self._wait_for_delivery(sequence_number)
        if self._failure:
            raise StateError(str(self._failure))

    async def wait_for_capacity(self) -> None:
        """Apply backpressure: if the queue is over capacity, wait until it is delivered."""
        if self.is_over_capacity:
            await self._wait_for_delivery(self._published_count)

    def end(self) -> None:
        """Flush the queue. Call this after publishing the run's last event."""
        self._request_flush()

    async def close(self) -> None:
        """Wait until every subscriber has handled every event."""
        self.end()
        await self._wait_for_delivery(self._published_count)
        if self._delivery_task:
            await self._delivery_task
        for queue in self._observer_queues:
            await queue.join()
        self._on_failure = None

    async def _wait_for_delivery(self, sequence_number: int) -> None:
        if sequence_number > self._stored_count:
            self._request_flush()
            waiter = self._loop.create_future()
            self._waiters.append((sequence_number, waiter))
            await waiter

    def _request_flush(self) -> None:
        self._is_flush_requested = bool(self._pending_events)
        if self._is_flush_requested and self._delivery_task is None:
            self._delivery_task = self._loop.create_task(self._deliver_batches())

    async def _deliver_batches(self) -> None:
        try:
            while self._is_flush_requested:
                await self._deliver_batch()
        finally:
            self._delivery_task = None

    async def _deliver_batch(self) -> None:
        batch = self._pending_events
        batch_weight = self._undelivered_weight
        self._pending_events = []
        self._is_flush_requested = False
        self._timers.result_timer.cancel(self._request_flush)
        self._timers.default_timer.cancel(self._request_flush)
        # After a failure nothing more is stored, since a journal with a gap would resume wrongly.
        if not self._failure:
            for listener in self._durable_listeners:
                try:
                    await listener.handle_batch(batch)
                except Exception as error:
                    self._record_failure(listener, error)
                    break
        if self._observer_queues or self.shared_queues:
            public_events = [
                self._apply_failure(event) for event in batch if not isinstance(event, Bookkeeping)
            ]
            for queue in self._observer_queues:
                await queue.put(public_events)
            for shared_queue in list(self.shared_queues):
                await shared_queue.put(public_events)
        self._stored_count += len(batch)
        self._undelivered_weight -= batch_weight
        waiters = self._waiters
        self._waiters = []
        for sequence_number, waiter in waiters:
            if sequence_number > self._stored_count:
                self._waiters.append((sequence_number, waiter))
            elif not waiter.done():
                waiter.set_result(None)

    def _apply_failure(self, event: Event) -> Event:
        """Report a run as failed if its events could not be stored."""
        if self._failure and isinstance(event, RunFinished):
            return event.with_failure(self._failure)
        return event

    def _record_failure(self, listener: Listener, error: Exception) -> None:
        self._failure = create_recording_error(listener, error)
        if self._on_failure:
            self._on_failure(self._failure)


class _ObserverQueue:
    """A bounded queue for one observer. The observer's errors are logged and never fail the run."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._events: deque[Event] = deque()
        self._weight = 0
        self._dropped_count = 0
        self._has_capacity = asyncio.Event()
        self._drain_task: asyncio.Task[None] | None = None
        self._is_disabled = False
        self._has_logged_error = False

    async def put(self, events: list[Event]) -> None:
        for event in events:
            while self._weight >= QUEUE_SIZE and not self._is_disabled:
                if self._listener.when_full == "drop":
                    self._pop_event()  # the oldest, so that the end of the run is never lost
                    self._dropped_count += 1
                else:
                    self._has_capacity.clear()
                    await self._has_capacity.wait()
            if self._is_disabled:
                return
            self._events.append(event)
            self._weight += _get_weight(event)
            if self._drain_task is None:
                self._drain_task = asyncio.create_task(self._drain())

    async def join(self) -> None:
        if self._drain_task:
            await self._drain_task

    def _pop_event(self) -> Event:
        event = self._events.popleft()
        self._weight -= _get_weight(event)
        return event

    def _get_next_event(self) -> Event:
        """Return the oldest event or, if events were dropped before it, a warning about them."""
        self._has_capacity.set()
        if not self._dropped_count:
            return self._pop_event()
        message = f"{self._dropped_count} events were dropped"
        self._dropped_count = 0
        oldest_event = self._events[0]
        return Log(run=oldest_event.run, path=oldest_event.path, level="warning", message=message)

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = self._listener.deadline
        last_reschedule_time = -inf
        handled_count = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                while self._events and not timeout.expired():
                    # The timeout is extended at most ten times per `deadline`, with a 10% margin,
                    # so that a burst of events does not leave one cancelled timer each.
                    now = loop.time()
                    if now - last_reschedule_time > deadline / 10:
                        last_reschedule_time = now
                        timeout.reschedule(now + deadline * 1.1)
                    await self._call_listener(self._get_next_event())
                    handled_count += 1
                    if handled_count % _EVENTS_PER_ITERATION == 0:
                        await asyncio.sleep(0)  # the listener may await nothing
        if timeout.expired():
            subscriber_name = type(self._listener).__name__
            get_logger().error("subscriber timed out and is disabled", subscriber=subscriber_name)
            self._is_disabled = True
            self._events.clear()
        self._has_capacity.set()
        self._drain_task = None

    async def _call_listener(self, event: Event) -> None:
        try:
            await self._listener.handle(event)
        except Exception:
            if not self._has_logged_error:
                get_logger().error(
                    "subscriber failed",
                    subscriber=type(self._listener).__name__,
                    event_name=event.event,
                    traceback=format_exc(),
                )
            self._has_logged_error = True
