"""The `Retry-After` header, which delays the task's next attempt, also after a resume."""

import asyncio
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

from aiohttp import ClientResponse

from packtrain import Context

_MAX_DELAY_SECONDS = 900.0
_NOTE_KEY = "retry_time"


async def record_retry_time(ctx: Context, response: ClientResponse) -> None:
    """Store the time before which the failed `response` asks not to repeat the request."""
    delay = _parse_delay(response)
    if delay > 0:
        await ctx.remember({_NOTE_KEY: time.time() + min(delay, _MAX_DELAY_SECONDS)})


async def wait_for_retry_time(ctx: Context) -> None:
    """Sleep until the time that an earlier attempt passed to `record_retry_time`, if any."""
    note = await ctx.recall() or {}
    delay = min(note.get(_NOTE_KEY, 0) - time.time(), _MAX_DELAY_SECONDS)
    if delay > 0:
        ctx.log.info(f"waiting {delay:.1f}s, as the server requested with Retry-After")
        await asyncio.sleep(delay)


def _parse_delay(response: ClientResponse) -> float:
    """Return the seconds in `Retry-After`, or 0 if the header is missing or invalid."""
    raw_value = response.headers.get("Retry-After", "").strip()
    if raw_value.replace(".", "", 1).isdecimal():
        return float(raw_value)
    retry_time = _parse_date(raw_value)
    if retry_time is None:
        return 0
    # The server's own `Date` makes the delay independent of the difference between the clocks.
    return retry_time - (_parse_date(response.headers.get("Date", "")) or time.time())


def _parse_date(raw_value: str) -> float | None:
    try:
        timestamp = parsedate_to_datetime(raw_value)
    except ValueError, OverflowError:
        return None
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
