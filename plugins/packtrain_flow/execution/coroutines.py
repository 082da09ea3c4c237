"""Runs the coroutines of a flow concurrently.

These use asyncio's task group, which cancels each child once. A cancelled anyio scope cancels
every later wait too, including those with which a session cleans up after an interrupted write.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any


async def run_concurrently(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run `coroutines` until all finish. The first error cancels the others and is raised alone."""
    try:
        async with asyncio.TaskGroup() as task_group:
            for coroutine in coroutines:
                task_group.create_task(coroutine)
    except ExceptionGroup as errors:
        first_error = errors.exceptions[0]
    else:
        return
    raise first_error  # outside the handler, so that the group does not become its context


async def consume_with_prefetch[T](
    items: AsyncIterator[T], max_prefetched: int, consume: Callable[[Iterator[T]], Awaitable[None]]
) -> None:
    """Call `consume` until it has taken all `items`, producing up to `max_prefetched` meanwhile.

    `consume` receives an iterator over the items that are ready, and must take at least one.
    """
    ready_items: deque[T] = deque()
    capacity = asyncio.Semaphore(max_prefetched)
    has_changed = asyncio.Event()
    is_exhausted = False

    async def produce_items() -> None:
        nonlocal is_exhausted
        await capacity.acquire()
        async for item in items:
            ready_items.append(item)
            has_changed.set()
            await capacity.acquire()
        is_exhausted = True
        has_changed.set()

    def take_ready_items() -> Iterator[T]:
        while ready_items:
            capacity.release()
            yield ready_items.popleft()

    async def consume_items() -> None:
        while ready_items or not is_exhausted:
            has_changed.clear()
            if ready_items:
                await consume(take_ready_items())
            else:
                await has_changed.wait()

    await run_concurrently(produce_items(), consume_items())
