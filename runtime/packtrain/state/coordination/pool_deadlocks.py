"""Detection of runs that each hold a pool's slot while they wait for the other's pool."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class QueuedRequest(NamedTuple):
    """A request for a slot of `pool`. It blocks the requests with the ids `blocked_holders`."""

    id: str
    pool: str
    size: int
    blocked_holders: Sequence[str]


def find_deadlocked_request(requests: Sequence[QueuedRequest]) -> QueuedRequest | None:
    """Return the newest of `requests`, which are in queue order, that is part of a deadlock."""
    counts_by_pool = Counter[str]()
    holders = []
    blocking_requests = []
    for request in requests:
        counts_by_pool[request.pool] += 1
        if counts_by_pool[request.pool] <= request.size:
            holders.append(request)
        elif request.blocked_holders:
            blocking_requests.append(request)
    # A pool's queue advances if one of its holders is not blocked. That unblocks further holders.
    while True:
        blocked_ids = {
            holder_id for request in blocking_requests for holder_id in request.blocked_holders
        }
        advancing_pools = {holder.pool for holder in holders if holder.id not in blocked_ids}
        remaining = [
            request for request in blocking_requests if request.pool not in advancing_pools
        ]
        if len(remaining) == len(blocking_requests):
            break
        blocking_requests = remaining
    # A request that only waits behind the cycle holds no slot that the cycle needs.
    awaited_pools = {request.pool for request in blocking_requests}
    awaited_ids = {holder.id for holder in holders if holder.pool in awaited_pools}
    for request in reversed(blocking_requests):
        if awaited_ids.intersection(request.blocked_holders):
            return request
    return None
