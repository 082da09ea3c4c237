"""Running a task whose type a plugin provides."""

from packtrain.contracts import TaskType
from packtrain.engine.cancellation import FrameStopped
from packtrain.engine.context import TaskContext
from packtrain.engine.control.effects import warn_of_pending_removals
from packtrain.engine.control.lifecycle import fire_pre_execute
from packtrain.engine.control.task_events import start_work
from packtrain.engine.frame import Frame
from packtrain.engine.planning.source_files import load_source_file
from packtrain.engine.planning.task_loader import find_loaded_template, load_template, run_phase
from packtrain.engine.scope import evaluation
from packtrain.model import Action, Template


async def run_action(action: Action, frame: Frame) -> None:
    """The body of a task with the plugin `action`: evaluate its settings, check it and run it."""
    if frame.handler_scope:
        await fire_pre_execute(frame)
    with frame.interruptible():
        template = find_loaded_template(frame, action)
        await start_with_slot(frame, defers_journal_wait=can_defer_journal_wait(template))
        template = template or await load_template(frame, action)
        task = template.ready or await evaluation.instantiate_template(frame, template)
        task = await load_source_file(task, frame)
        if frame.transaction:
            warn_of_pending_removals(frame)
        context = TaskContext(frame)
        if task.needs_check and not task.checks_in_run:
            await run_phase(task, "check", context)
        await run_phase(task, "run", context)


def can_defer_journal_wait(template: Template[TaskType] | None) -> bool:
    """Return True if `SessionAcquirer` precedes every effect of a task with `template`."""
    return template is not None and template.settings_class.writes_only_through_sessions


async def start_with_slot(frame: Frame, *, defers_journal_wait: bool = False) -> None:
    """Acquire a slot and start `frame`, or raise `FrameStopped` if it was halted meanwhile.

    The events that let it start are stored first, unless it `defers_journal_wait` to the first
    session that needs that.
    """
    run = frame.run
    bus = run.bus
    sequence_number = bus.last_result_number
    if not defers_journal_wait:
        bus.flush_results()  # the write overlaps the wait for a slot
    await frame.acquire_slot()
    if run.slots.limit == 1:
        sequence_number = bus.last_result_number
    if defers_journal_wait:
        frame.attempt.required_sequence_number = sequence_number
        await bus.wait_for_capacity()
    else:
        await bus.wait_until_stored(sequence_number)
    if frame.is_blocked:
        raise FrameStopped
    start_work(frame)
