"""The bounded queue between two steps."""

import asyncio
from collections.abc import AsyncIterator

import pyarrow as pa

from packtrain_flow.data.batch import Batch

_MAX_QUEUED_BATCHES = 32


class BatchQueue:
    """Passes batches of `schema` from one output of a step to one consumer, with back-pressure.

    The consumer sets the capacity, in bytes. A memory object stream could only limit the number
    of batches, whose sizes differ by orders of magnitude.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self._capacity_bytes = 0
        self._batches: list[Batch] = []
        self._is_closed = False
        self._condition = asyncio.Condition()

    async def put(self, batch: Batch) -> None:
        """Wait until the queue has capacity, and then append `batch`."""
        async with self._condition:
            await self._condition.wait_for(self._has_capacity)
            self._batches.append(batch)
            self._condition.notify_all()

    async def close(self) -> None:
        """End the consumer's iteration after the queued batches."""
        async with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _has_capacity(self) -> bool:
        if len(self._batches) >= _MAX_QUEUED_BATCHES:
            return False
        byte_count = sum(batch.rows.get_total_buffer_size() for batch in self._batches)
        return bool(byte_count <= self._capacity_bytes)

    async def iterate_backlogs(self, capacity_bytes: int) -> AsyncIterator[list[Batch]]:
        """Yield all queued batches at once, repeatedly, until the queue is closed.

        Between two iterations, the queue accepts batches until it exceeds `capacity_bytes`.
        """
        self._capacity_bytes = capacity_bytes
        while True:
            async with self._condition:
                await self._condition.wait_for(lambda: self._batches or self._is_closed)
                backlog = self._batches
                self._batches = []
                self._condition.notify_all()
            if not backlog:
                return
            yield backlog

    async def __aiter__(self) -> AsyncIterator[Batch]:
        async for backlog in self.iterate_backlogs(0):
            for batch in backlog:
                yield batch
