"""The interface through which the engine waits for signals, approvals and the slots of pools."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from packtrain.events import SignalSent, WaitEnded, WaitStarted


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The answer to an approval, which was given at `time`."""

    is_approved: bool
    comment: str
    time: datetime


class TimedOut:
    """The outcome of a wait whose deadline passed first."""


type WaitOutcome = Mapping[str, Any] | Decision | TimedOut
"""A mapping is a signal's payload, in which a value that contains a secret is a `Secret`."""


class Waits(Protocol):
    """The stored waits. A `WaitStarted` event creates the one with its `wait_id`."""

    async def find_outcome(self, wait_id: str) -> WaitOutcome | None:
        """Return the outcome of `wait_id`, or None if it is pending."""

    async def wait_for_outcome(self, wait_id: str, deadline: float | None) -> WaitOutcome:
        """Return the outcome of `wait_id` once it has one, at the latest at the time `deadline`."""


class PoolRequest(Protocol):
    """A position in the queue of a pool."""

    id: str
    granted: asyncio.Future[None]
    """Done once it holds a slot. It has an exception if it never can."""

    def release(self) -> None:
        """Free the slot, or leave the queue."""


class Pools(Protocol):
    """The queues of all pools."""

    def request_slot(
        self, pool: str, size: int, run_id: str, path: str, blocked_holders: Sequence[str]
    ) -> PoolRequest:
        """Queue the task `path` for one of the `size` slots of `pool`.

        `blocked_holders` are the ids of the requests that stay granted until this one is.
        """


class Coordinator(Protocol):
    """Connects runs with each other, and with the senders of signals and decisions."""

    is_durable: bool
    """True if it reads the run's stored events, and its waits outlast the process."""

    async def get_waits(self) -> Waits: ...

    async def get_pools(self) -> Pools: ...

    def apply(self, event: SignalSent | WaitStarted | WaitEnded) -> None:
        """Take note of `event`, unless `is_durable`. Later calls see its effect."""
