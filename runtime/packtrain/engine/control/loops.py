"""The bodies of the `for` and `foreach` containers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from packtrain.engine.context import FrameLogger
from packtrain.engine.control import lifecycle
from packtrain.engine.control.graph_scheduler import GraphScheduler
from packtrain.engine.control.task_events import start_work
from packtrain.engine.frame import PLAIN_SCOPE, Frame
from packtrain.engine.ledger.record import UNFINISHED_STATUSES
from packtrain.engine.ledger.run_ledger import FILES_KEY, ITEMS_KEY
from packtrain.engine.ledger.write_history import MISSING
from packtrain.engine.planning.foreach_items import enumerate_items, select_columns, unpack_item
from packtrain.engine.scope import evaluation, variables
from packtrain.engine.scope.name_resolution import read_cell
from packtrain.engine.transactions.variable_commits import commit_variables, discard_changes
from packtrain.engine.values.variable_cell import Value, VariableCell, VariableChange
from packtrain.errors import TaskError
from packtrain.events import Decided, Write
from packtrain.model import Container, For, Foreach, Task
from packtrain.model.base.field_types import Deferred
lazy from packtrain.engine.planning.loop_files import record_pass_input


class _Binding(NamedTuple):
    """The variables that one `item` of a foreach loop sets."""

    pass_number: int
    item: Any
    private_values: Mapping[str, Any]
    """From `as`: variables of the pass."""
    shared_values: Mapping[str, Any]
    """From `into`: variables outside the loop."""


async def run_for(loop: For, frame: Frame) -> None:
    """Run passes of `loop` while its condition holds. A resume replays each test and step."""
    start_work(frame)
    await lifecycle.fire_pre_execute(frame)
    await _assign_once(frame, "init", loop.init)
    compute = partial(_evaluate_next_counters, loop, frame)
    for number in count(1):
        decision = await evaluation.get_or_record_decision(frame, f"while {number}", compute)
        if decision.content is None or not _may_continue(frame):
            return
        # A pass that is repeated after the loop has advanced needs its recorded counters.
        counters = decision.content if _has_decision(frame, f"step {number}") else {}
        await _run_pass(frame, loop, number, counters, decision.sensitive)
        if frame.attempt.is_incomplete or frame.has_failed:
            return
        await _assign_once(frame, f"step {number}", loop.step)


async def run_foreach(loop: Foreach, frame: Frame) -> None:
    """Run one pass of `loop` for each item. A resume replays the list of items."""
    key = ITEMS_KEY if loop.files is None else FILES_KEY
    is_edited = _is_edited_before_any_work(frame)
    start_work(frame)
    await lifecycle.fire_pre_execute(frame)
    if is_edited:
        evaluation.record_decision(frame, key, await _find_items(loop, frame))
    is_replayed = not is_edited and _has_decision(frame, key)
    items = await evaluation.get_or_record_decision(frame, key, partial(_find_items, loop, frame))
    concurrency = await _get_concurrency(loop, frame)
    bindings = []
    for number, item in enumerate(items.content, 1):
        private_values = unpack_item(loop, item)
        shared_values = select_columns(loop, item, loop.into)
        bindings.append(_Binding(number, item, private_values, shared_values))
        await frame.run.yield_periodically(number)
    queue = iter(bindings)
    run_passes = partial(_run_passes, frame, loop, queue, items.sensitive, is_replayed)
    worker_count = min(concurrency, len(bindings))
    frame.run.activity_count += 1
    if worker_count == 1:
        await run_passes()
    else:
        await _run_workers(frame, run_passes, worker_count)


async def _run_workers(
    frame: Frame, run_passes: Callable[[], Awaitable[None]], worker_count: int
) -> None:
    """Call `run_passes` in each of `worker_count` asyncio tasks, and wait for them."""

    async def run_worker() -> None:
        await run_passes()
        frame.await_children(max(frame.awaited_child_count - 1, 1))

    frame.await_children(max(worker_count, 1))
    workers = []
    for number in range(1, worker_count + 1):
        workers.append(frame.run.loop.create_task(run_worker()))
        await frame.run.yield_periodically(number, interval=32)
    await asyncio.gather(*workers)


def _has_decision(frame: Frame, key: str) -> bool:
    return frame.run.ledger.get_decision(frame.path, key) is not MISSING


async def _evaluate_next_counters(loop: For, frame: Frame) -> Value:
    """Return the counters of the next pass by name, or `Value(None)` if the loop has ended."""
    condition = await evaluation.evaluate_condition(frame, loop.while_)
    if not condition.content:
        return Value(None)
    cells = {name: variables.get_writable_cell(frame, name) for name in loop.step}
    return Value({name: read_cell(cell).content for name, cell in cells.items()})


async def _assign_once(frame: Frame, key: str, assignments: Mapping[str, Deferred]) -> None:
    if assignments and not _has_decision(frame, key):
        pending_changes = (
            variables.assign_variable(frame, name, formula) for name, formula in assignments.items()
        )
        await _commit_loop_writes(frame, key, pending_changes)


async def _commit_loop_writes(
    frame: Frame, key: str, pending_changes: Iterable[VariableChange]
) -> None:
    """Make all of `pending_changes` or none, and commit them whatever becomes of the next pass."""
    run = frame.run
    changes: list[VariableChange] = []
    try:
        changes.extend(pending_changes)
    except BaseException:
        discard_changes(run, changes)
        raise
    writes: tuple[Write, ...] = ()
    if frame.transaction:
        frame.transaction.changes += changes
    else:
        writes = await commit_variables(run, changes)
    run.publish(Decided(run=run.id, path=frame.path, key=key, value=True, writes=writes))


def _is_edited_before_any_work(frame: Frame) -> bool:
    assert isinstance(frame.definition, Task)
    record = frame.run.ledger.records.get(frame.path)
    if record is None or record.fingerprint in (None, frame.definition.fingerprint):
        return False
    return not any(descendant.is_done for descendant in record.walk())


async def _find_items(loop: Foreach, frame: Frame) -> Value:
    """Enumerate the items of `loop`, and apply its `if_empty` setting."""
    with frame.interruptible():
        items = await enumerate_items(frame, loop)
    if items.content or loop.if_empty == "ignore":
        return items
    message = "the loop has no items"
    if loop.files is not None:
        message = f"no file matches {await evaluation.evaluate_setting(frame, loop.files)}"
    if loop.if_empty == "fail":
        raise TaskError(message)
    FrameLogger(frame).warning(message)
    return items


async def _get_concurrency(loop: Foreach, frame: Frame) -> int:
    parallel = await evaluation.evaluate_setting(frame, loop.parallel)
    if "serial" in (frame.run.order, frame.package.definition.order):
        return 1
    if parallel is True:
        return frame.run.slots.limit
    return max(1, parallel)


async def _run_passes(
    frame: Frame, loop: Foreach, queue: Iterator[_Binding], sensitive: bool, is_replayed: bool
) -> None:
    """Run passes one after another. The workers of a parallel loop share `queue`."""
    for number, item, private_values, shared_values in queue:
        if not _may_continue(frame):
            return
        if shared_values:
            key = _get_item_key(frame, number)
            if not (is_replayed and _has_decision(frame, key)):
                pending_changes = (
                    _write_shared_variable(frame, number, name, Value(content, sensitive))
                    for name, content in shared_values.items()
                )
                await _commit_loop_writes(frame, key, pending_changes)
            elif frame.transaction and _has_decision(frame, _get_item_key(frame, number + 1)):
                # The ledger has no writes of an open transaction to rewind to.
                private_values = {**shared_values, **private_values}
        if loop.files is not None:
            await record_pass_input(frame, number, item)
        await _run_pass(frame, loop, number, private_values, sensitive)


def _get_item_key(frame: Frame, number: int) -> str:
    """Return the key of the decision that pass `number` has set its `into` variables."""
    assert isinstance(frame.definition, Task)
    return f"item {number} {frame.definition.fingerprint}"


def _write_shared_variable(frame: Frame, number: int, name: str, value: Value) -> VariableChange:
    """Write in the name of pass `number`, so that a repeated earlier pass does not see `value`."""
    cell = variables.get_writable_cell(frame, name)
    change = variables.write_variable(frame, cell, lambda _: value, pure=False)
    change.writer = f"{frame.path}[{number}]"
    change.is_overwrite = True
    return change


def _may_continue(frame: Frame) -> bool:
    """Return whether the next pass may start. A loop that is stopped is marked incomplete."""
    if not frame.may_start_work or frame.is_blocked:
        frame.attempt.mark_incomplete()
        return False
    return not frame.has_failed


async def _run_pass(
    loop_frame: Frame, loop: Container, number: int, values: Mapping[str, Any], sensitive: bool
) -> None:
    """Run pass `number`, with `values` as its own variables."""

    async def run_tasks(frame: Frame) -> None:
        start_work(frame)
        await GraphScheduler(frame, loop).run()

    frame = loop_frame.create_child(PLAIN_SCOPE, "pass", f"[{number}]", number)
    for name, content in values.items():
        cell = VariableCell(name, Value(content, sensitive), scope=frame.path)
        frame.variables[name] = cell
        variables.restore_variable(frame, cell)
    record = frame.run.ledger.records.get(frame.path)
    is_restored = record is not None and record.is_done
    if record and not is_restored:
        variables.rewind_variables(frame)
    if not loop.tasks:
        await asyncio.sleep(0)  # lets a cancel reach an endless loop without tasks
    frame.register()
    if await lifecycle.execute(frame, run_tasks) in UNFINISHED_STATUSES:
        loop_frame.attempt.mark_incomplete()
    if is_restored:
        async with frame.run.restore_throttle:
            await asyncio.sleep(0)  # a restore awaits nothing
