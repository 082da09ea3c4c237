"""Creating the frames of tasks and handlers, for execution and for validation."""

from datetime import datetime
from typing import Any

from packtrain.engine.frame import Frame, FrameEvent
from packtrain.engine.ledger.task_paths import is_selected, matches_task_key
from packtrain.engine.scope.variables import restore_variable
from packtrain.engine.values.variable_cell import Value, VariableCell
from packtrain.expressions import infer_type, types
from packtrain.model import Handler, Task
from packtrain.model.graph_validation import HANDLER_PREFIX

PROPAGATE_VARIABLE = "System::Propagate"


def create_task_frame(parent: Frame, name: str, task: Task, position: int) -> Frame:
    """Return the frame of `task`, with the run's `replace`, `only` and `skip` applied."""
    run = parent.run
    path = f"{parent.path}/{name}"
    for key, replacement in run.replacements.items():
        if matches_task_key(path, key):
            task = task.copy_with(action=replacement.action)
    if (run.only or run.skip) and not is_selected(path, run.only, run.skip):
        task = task.copy_with(disabled=True)
    return parent.create_child(task, task.kind, name, position)


def create_handler_frame(handler: Handler, owner: Frame, event: FrameEvent, caller: Frame) -> Frame:
    """Return the frame in which `handler` of `owner` handles `event`, awaited by `caller`.

    Its path is below the event's source, and is numbered from the second handler for that event.
    """
    source = event.source
    handler_number = source.handler_counts.get(event.event, 0) + 1
    source.handler_counts[event.event] = handler_number
    name = f"{HANDLER_PREFIX}{event.event}"
    if handler_number > 1:
        name += f":{handler_number}"
    path = f"{source.path}/{name}"
    frame_class = type(caller)
    frame = frame_class(
        owner.run, owner.package, handler, "handler", name, path, owner, caller=caller
    )
    for key, content in _get_event_variables(event).items():
        frame.variables[f"System::{key}"] = VariableCell(key, Value(content), infer_type(content))
    propagate = VariableCell(PROPAGATE_VARIABLE, Value(handler.propagate), types.BOOL, path)
    frame.variables[PROPAGATE_VARIABLE] = propagate
    restore_variable(frame, propagate)
    return frame


def _get_event_variables(event: FrameEvent) -> dict[str, Any]:
    source = event.source
    values: dict[str, Any] = {
        "SourceID": source.id,
        "SourceName": source.display_name,
        "SourceParentGUID": source.parent.id if source.parent else "",
        "SourcePath": source.path,
        "SourceDescription": source.definition.description,
        "EventHandlerStartTime": datetime.now().astimezone(),
    }
    if event.failure:
        values |= {"ErrorDescription": event.failure.message, "ErrorCode": -1}
    elif event.event not in ("pre_execute", "post_execute"):
        values |= {"ErrorDescription": event.message, "ErrorCode": 0}
    return values
