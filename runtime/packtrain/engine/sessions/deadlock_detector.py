"""Detection of a task that waits for a lock held by a transaction that encloses it.

The database cannot see this deadlock, since the transaction's session is only idle.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from packtrain.contracts import Session
from packtrain.engine.frame import Frame

VALIDATION_SECONDS = 300.0
"""The longest wait of a check, for a database that cannot report which session blocks which."""

_INITIAL_POLL_INTERVAL = 0.25
_MAX_POLL_INTERVAL = 30.0
_HINT = "Use the transaction's own connection and join it, or move this task outside it"


def iterate_outer_owners(frame: Frame, session: Session) -> Iterator[Frame]:
    """Yield the ancestors of `frame` that own a transaction on a session other than `session`."""
    ancestor = frame.caller
    while ancestor:
        if ancestor.owns_transaction and ancestor.unit_of_work.session is not session:
            yield ancestor
        ancestor = ancestor.caller


async def watch_for_deadlock(frame: Frame, session: Session, wait_limit: float | None) -> None:
    """Time `frame` out once `session` is deadlocked, or may be so after `wait_limit` seconds."""
    elapsed = 0.0
    interval = _INITIAL_POLL_INTERVAL
    reason = None
    while reason is None:
        await asyncio.sleep(interval)
        elapsed += interval
        interval = min(2 * interval, _MAX_POLL_INTERVAL)
        is_overdue = wait_limit is not None and elapsed >= wait_limit
        reason = await _detect_deadlock(frame, session, wait_limit if is_overdue else None)
    frame.running_frame.time_out(f"{reason}. {_HINT}")


async def _detect_deadlock(
    frame: Frame, session: Session, exceeded_limit: float | None
) -> str | None:
    """Return the error message if `frame` must stop waiting, and otherwise None."""
    for owner in iterate_outer_owners(frame, session):
        holder = owner.unit_of_work.session
        if holder is None:
            continue
        lock = f"a lock that the transaction of {owner.path} holds"
        if exceeded_limit is not None:
            return f"validating {frame.path} took over {exceeded_limit:g}s; it may wait for {lock}"
        with suppress(Exception):  # a failed lock query must not fail the task
            if await session.waits_for(holder):
                return f"{frame.path} would wait for ever for {lock}"
    return None
