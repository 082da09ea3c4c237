"""Acquiring the slots of the pools that a task or a job names."""

from collections.abc import Mapping, Sequence
from functools import partial

from packtrain.engine.frame import Frame
from packtrain.errors import TaskError, format_unknown_name
from packtrain.events import Log, RunStatusChanged
from packtrain.model import Task
lazy from packtrain.engine.resources.pool_slot import PoolSlot


def get_pool_name(frame: Frame) -> str | None:
    """Return the `pool` of the task of `frame`, or that of the job if `frame` is the root."""
    if isinstance(frame.definition, Task):
        return frame.definition.pool
    job = frame.run.options.job
    if job and frame.parent is None:
        return job.pool
    return None


def get_pool_sizes(frame: Frame) -> Mapping[str, int]:
    """Return the pools of the project of `frame`, and those of the run's project."""
    return {**frame.run.root.package.project.pools, **frame.package.project.pools}


def get_pool_size(frame: Frame, name: str) -> int:
    """Return the size of the pool `name`, or raise `TaskError` if `frame` has no such pool."""
    sizes = get_pool_sizes(frame)
    if name not in sizes:
        raise TaskError(format_unknown_name("pool", name, sizes))
    return sizes[name]


async def acquire_pools(frame: Frame, names: Sequence[str] = ()) -> None:
    """Acquire the pools `names` for `frame`, after those that were released during a wait."""
    holders = list(frame.iterate_callers())
    holders.reverse()
    slots = [(holder.path, slot) for holder in holders for slot in holder.resources.pool_slots]
    for name in names:
        lender = next((slot for _, slot in reversed(slots) if slot.name == name), None)
        new_slot = PoolSlot(name, get_pool_size(frame, name), lender)
        frame.resources.pool_slots += (new_slot,)
        frame.run.has_pools = True
        slots.append((frame.path, new_slot))
    held_ids: list[str] = []
    for path, slot in slots:
        if not slot.is_held:
            with frame.interruptible():
                await _acquire_slot(frame, slot, path, held_ids)
        if slot.request:
            held_ids.append(slot.request.id)


async def _acquire_slot(frame: Frame, slot: PoolSlot, path: str, held_ids: list[str]) -> None:
    run = frame.run
    pools = await run.coordinator.get_pools()
    is_queued = False

    def report_delay() -> None:
        nonlocal is_queued
        message = f"waiting for a slot of the pool '{slot.name}'"
        run.publish(Log(run=run.id, path=frame.path, level="info", message=message))
        if frame.parent is None:
            is_queued = True
            run.publish(RunStatusChanged(run=run.id, path=frame.path, status="queued"))

    blocked_holders = () if slot.lender else tuple(held_ids)  # a loan always ends the wait
    create_request = partial(
        pools.request_slot, slot.name, slot.size, run.id, path, blocked_holders
    )
    await slot.acquire(create_request, report_delay)
    if is_queued:
        run.publish(RunStatusChanged(run=run.id, path=frame.path, status="running"))
