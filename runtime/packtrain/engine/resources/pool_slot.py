"""One frame's slot in a pool."""

import asyncio
from collections.abc import Callable

from packtrain.contracts.coordination import PoolRequest

_REPORT_DELAY = 0.1


class PoolSlot:
    """A slot of the pool `name`, which can be released and acquired again.

    If an ancestor of the frame has a slot of that pool, that is the `lender`. Its descendants use
    its slot in turn, besides any that are free, so they never wait for their own ancestor.
    """

    def __init__(self, name: str, size: int, lender: PoolSlot | None) -> None:
        self.name = name
        self.size = size
        self.lender = lender
        self.request: PoolRequest | None = None
        """Set while the frame holds a slot of its own."""
        self._is_borrowed = False
        self._acquire_lock = asyncio.Lock()
        self._lend_lock = asyncio.Lock()

    @property
    def is_held(self) -> bool:
        return self._is_borrowed or self.request is not None

    async def acquire(
        self, create_request: Callable[[], PoolRequest], on_delay: Callable[[], None]
    ) -> None:
        """Wait for a slot, unless one is held. Call `on_delay` if it is not granted promptly."""
        async with self._acquire_lock:
            if self.is_held:
                return
            timer = asyncio.get_running_loop().call_later(_REPORT_DELAY, on_delay)
            try:
                await self._acquire_first_available(create_request)
            finally:
                timer.cancel()

    def release(self) -> None:
        """Free the slot, if one is held."""
        if self.request:
            self.request.release()
            self.request = None
        if self._is_borrowed and self.lender:
            self.lender._lend_lock.release()
            self._is_borrowed = False

    async def _acquire_first_available(self, create_request: Callable[[], PoolRequest]) -> None:
        request = create_request()
        loan = asyncio.create_task(self.lender._lend_lock.acquire()) if self.lender else None
        candidates: list[asyncio.Future[None] | asyncio.Task[bool]] = [request.granted]
        if loan:
            candidates.append(loan)
        try:
            await asyncio.wait(candidates, return_when=asyncio.FIRST_COMPLETED)
        finally:
            # After a cancellation too, so that `release` frees whatever was granted.
            self._is_borrowed = bool(loan and not loan.cancel())
            is_granted = request.granted.done() and not request.granted.exception()
            if is_granted and not self._is_borrowed:
                self.request = request
            else:
                request.release()
        if not self._is_borrowed:
            request.granted.result()
