"""Finds the items that make an operation on a whole batch fail."""

from collections.abc import Awaitable, Callable
from typing import Protocol, Self

from packtrain_flow.data.batch import RowError


class Sliceable(Protocol):
    """A sequence whose slices have its own type, such as a list or a batch."""

    def __len__(self) -> int: ...
    def __getitem__(self, item_range: slice, /) -> Self: ...


async def isolate_errors[S: Sliceable](
    items: S,
    attempt: Callable[[S], Awaitable[RowError | None]],
    *,
    stop_at_first_error: bool = False,
) -> dict[int, RowError]:
    """Call `attempt` on consecutive slices of `items`, and return the items' errors by index.

    `attempt` returns None on success, and otherwise an error. A slice that fails is retried in
    smaller slices, down to a single item. The slices grow again after each success.
    """
    errors: dict[int, RowError] = {}
    start = 0
    slice_size = len(items)
    while start < len(items) and not (errors and stop_at_first_error):
        current_slice = items[start : start + slice_size]
        error = await attempt(current_slice)
        if error is None:
            start += len(current_slice)
            slice_size += slice_size // 2 + 1
        elif len(current_slice) > 1:
            slice_size = max(1, len(current_slice) // 4)
        else:
            errors[start] = error
            start += 1
            slice_size = 1
    return errors
