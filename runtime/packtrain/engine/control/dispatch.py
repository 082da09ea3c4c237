"""Selecting the body that a frame runs."""

from collections.abc import Coroutine
from functools import partial
from typing import Any

from packtrain.engine.control import child_package, graph_scheduler, lifecycle, loops, task_action
from packtrain.engine.frame import Frame
from packtrain.events import TaskStatus
from packtrain.model import Action, Child, For, Foreach, Sequence, Task


def execute_frame(frame: Frame) -> Coroutine[Any, Any, TaskStatus]:
    """Run the task or handler of `frame` to its end. Implements `Run.execute_frame`."""
    return lifecycle.execute(frame, _get_body(frame))


def _get_body(frame: Frame) -> lifecycle.Body:
    if not isinstance(frame.definition, Task):
        return graph_scheduler.run_container
    action = frame.definition.action
    match action:
        case Action():
            return partial(task_action.run_action, action)
        case Sequence():
            return graph_scheduler.run_container
        case For():
            return partial(loops.run_for, action)
        case Foreach():
            return partial(loops.run_foreach, action)
        case Child():
            return partial(child_package.run_child, action)
