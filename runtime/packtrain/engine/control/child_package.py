"""Running a package: the top one, or a child that a task calls."""

from contextlib import AsyncExitStack

from packtrain.contracts import Worker
from packtrain.engine.context import TaskContext
from packtrain.engine.control import lifecycle
from packtrain.engine.control.graph_scheduler import GraphScheduler
from packtrain.engine.control.task_action import start_with_slot
from packtrain.engine.control.task_events import start_work
from packtrain.engine.frame import Frame
from packtrain.engine.ledger.record import UNFINISHED_STATUSES
from packtrain.engine.planning.child_frames import (
    IN_PROCESS_EXECUTOR,
    check_transaction,
    create_child_package_frame,
    load_executor,
)
from packtrain.engine.resources.priority_semaphore import PrioritySemaphore, WorkerSemaphore
from packtrain.engine.scope import evaluation
from packtrain.engine.validation.first_pass import run_first_pass
from packtrain.model import Child

MAX_DEPTH = 1_000
MAX_LIVE_CHILDREN = 100_000


async def run_package(frame: Frame) -> None:
    """The body of a package: validate it, and run its tasks."""
    package = frame.package.definition
    start_work(frame)
    if frame.parent:
        limit = await evaluation.evaluate_setting(frame, package.max_parallel)
        if limit:
            frame.package.slots = PrioritySemaphore(limit, frame.run.get_activity_count)
    await run_first_pass(frame)
    frame.resources.release_slots()
    await lifecycle.fire_pre_execute(frame)
    await GraphScheduler(frame, package).run()


async def run_child(child: Child, frame: Frame) -> None:
    """The body of a `package` task, which takes the result of `child` whatever its `max_errors`."""
    run = frame.run
    needs_worker = child.executor != IN_PROCESS_EXECUTOR
    await lifecycle.fire_pre_execute(frame)
    async with AsyncExitStack() as exit_stack:
        with frame.interruptible():
            if needs_worker:
                semaphore = _get_worker_semaphore(frame)
                await semaphore.acquire((frame.priority, frame.position_key))
                exit_stack.callback(semaphore.release)
            # The slot is held until the child is validated, which bounds the loaded children.
            await start_with_slot(frame)
            _check_limits(frame)
            child_frame = await create_child_package_frame(child, frame)
            if needs_worker:
                worker = await _start_worker(child, frame, child_frame)
                child_frame.package.worker = worker
                exit_stack.push_async_callback(worker.close)
        frame.resources.transfer_slots(child_frame.resources)
        run.live_child_count += 1
        child_frame.register()
        # In a task of its own, so that nesting does not grow Python's stack.
        status = await run.loop.create_task(lifecycle.execute(child_frame, run_package))
        run.live_child_count -= 1
    frame.attempt.is_incomplete = status in UNFINISHED_STATUSES
    if status == "failed":
        frame.attempt.fail(run.ledger.records[child_frame.path].error)


def _get_worker_semaphore(frame: Frame) -> WorkerSemaphore:
    package = frame.package
    if package.worker_semaphore is None:
        package.worker_semaphore = WorkerSemaphore(frame.run.slots, frame.run.get_activity_count)
    return package.worker_semaphore


async def _start_worker(child: Child, frame: Frame, child_frame: Frame) -> Worker:
    run = frame.run
    executor = await load_executor(child, frame)
    check_transaction(child, executor, child_frame)
    run.slots.pending_count += 1
    try:
        return await executor.start(TaskContext(frame), run)
    finally:
        run.slots.pending_count -= 1


def _check_limits(frame: Frame) -> None:
    if frame.package.depth >= MAX_DEPTH:
        raise lifecycle.RunAbortedError(
            f"child packages are nested {MAX_DEPTH:,} deep, which is the limit; "
            f"does {frame.package.definition.name} call itself without end?"
        )
    if frame.run.live_child_count >= MAX_LIVE_CHILDREN:
        raise lifecycle.RunAbortedError(
            f"{MAX_LIVE_CHILDREN:,} child packages are alive, which is the limit"
        )
